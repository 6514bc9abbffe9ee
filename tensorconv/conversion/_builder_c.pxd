cimport numpy as cnp
from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from tensorconv._cpython cimport release_ref
from tensorconv.conversion._cast_c cimport (
    BFLOAT16, BOOL, FLOAT64, INFERRED, INT64, MAX_RANK, UNKNOWN, ArrayView, cast_buffer,
    get_itemsize, get_itemsize_log2, is_complex_code,
)


cdef enum:
    ABOVE_INT64 = BFLOAT16 + 1  # The code of a Python int that only uint64 represents.
    COPY_QUEUE_SIZE = 128
    RUN_SIZE = 512  # The numbers that are read into a buffer before they are cast.
    MAX_UNINTERRUPTED_SIZE = 1 << 20  # The elements between two checks for signals.


cdef enum:  # The values of `deferred_mask`.
    MISSING_BIT = 1
    PADDING_BIT = 2


cdef struct BuildContext:
    # The state that all builders of one call share.
    int copy_count  # Large copies are queued, so that they share one release of the GIL.
    PyObject* copy_sources[COPY_QUEUE_SIZE]  # Owned, contiguous ndarrays.
    char* copy_targets[COPY_QUEUE_SIZE]
    PyObject* source_cache  # An owned `SourceCache`, or NULL.


cdef struct FillValue:
    PyObject* value  # Borrowed, or NULL.
    bint is_cast  # `element` and `is_deferred` are valid for the builder's present dtype.
    bint is_deferred  # Writing `value` must wait for the final dtype, and `element` is zero.
    bint has_deferred_elements
    uint64_t[2] element


cdef struct ArrayBuilder:
    # Writes one array in C order. When a value needs a wider dtype, it casts what it has written.
    BuildContext* context
    PyObject* array  # Owned, or NULL.
    char* cursor  # The next element to write.
    int dtype_code
    int float_code  # The `float_dtype` option.
    bint infers_dtype
    bint allows_rounding
    bint has_nulls
    bint has_cast_failure  # A real number was found not to fit the dtype.
    bint reads_adapters  # If false, only builtin values and ndarrays are accepted.
    bint is_record_field  # If true, the list rule applies: a list of arrays is not data.
    int joined_axis  # The axis along which labels may differ, or -1.
    unsigned int seen_dtypes  # One bit for each dtype code. All bits, if no dtype is inferred.
    unsigned int empty_dtypes  # The same for empty arrays, which count only if nothing else does.
    FillValue missing, padding
    uint8_t* deferred_mask  # For each element, the deferred fill value that it needs. Or NULL.
    PyObject* metadata_checker  # Owned, or NULL.
    int rank
    cnp.npy_intp[MAX_RANK] shape


cdef int find_scalar_code(object value) noexcept
cdef dict get_source_cache(BuildContext* context)
cdef void flush_copies(BuildContext* context) noexcept
cdef void enqueue_copy(BuildContext* context, char* target, cnp.ndarray array) noexcept
cdef bint allocate_array(
    ArrayBuilder* builder, int source_code, cnp.npy_intp* shape, int rank
) except -1
cdef bint record_dtype(ArrayBuilder* builder, int source_code) except -1
cdef bint write_buffer(
    ArrayBuilder* builder, int source_code, void* data, Py_ssize_t count
) except -1
cdef bint write_view(ArrayBuilder* builder, ArrayView* view, char* data, int first_axis) except -1
cdef int read_number(object value, void* out) noexcept
cdef bint write_padding(ArrayBuilder* builder, Py_ssize_t count) except -1
cdef bint write_nulls(ArrayBuilder* builder, Py_ssize_t count) except -1
cdef bint write_masked(
    ArrayBuilder* builder, int source_code, char* data, uint8_t* null_mask, Py_ssize_t count
) except -1
cdef object finish_array(ArrayBuilder* builder)


cdef inline void init_context(BuildContext* context) noexcept:
    context.copy_count, context.source_cache = 0, NULL


cdef inline void free_context(BuildContext* context) noexcept:
    """Release `context`, and discard the copies that are still queued."""
    while context.copy_count:
        context.copy_count -= 1
        release_ref(context.copy_sources[context.copy_count])
    release_ref(context.source_cache)
    context.source_cache = NULL


cdef inline void init_fill_value(FillValue* fill, PyObject* value) noexcept:
    fill.value, fill.is_cast, fill.has_deferred_elements = value, False, False


cdef inline void init_builder(
    ArrayBuilder* builder, BuildContext* context, int dtype_code, int float_code, object missing
) noexcept:
    """Prepare `builder`. It borrows `missing`, for which `None` and `...` mean no fill value."""
    builder.context, builder.array, builder.cursor = context, NULL, NULL
    builder.dtype_code, builder.float_code = dtype_code, float_code
    builder.infers_dtype = dtype_code == INFERRED
    builder.allows_rounding = builder.reads_adapters = True
    builder.has_nulls = builder.has_cast_failure = builder.is_record_field = False
    builder.joined_axis = -1
    builder.seen_dtypes = 0 if builder.infers_dtype else ~<unsigned int>0
    builder.empty_dtypes = 0
    builder.deferred_mask, builder.metadata_checker = NULL, NULL
    init_fill_value(
        &builder.missing, NULL if missing is None or missing is ... else <PyObject*>missing
    )
    init_fill_value(&builder.padding, NULL)


cdef inline void set_pad_value(ArrayBuilder* builder, object value) noexcept:
    """Set the value that `write_padding` writes, which is 0 by default. It is borrowed."""
    init_fill_value(&builder.padding, <PyObject*>value)


cdef inline void free_builder(ArrayBuilder* builder) noexcept:
    """Release `builder`. A second call does nothing."""
    if builder.array != NULL and builder.context.copy_count:
        flush_copies(builder.context)  # A queued copy may target the array.
    release_ref(builder.array)
    release_ref(builder.metadata_checker)
    if builder.deferred_mask != NULL:
        PyMem_Free(builder.deferred_mask)
    builder.array, builder.metadata_checker, builder.deferred_mask = NULL, NULL, NULL


cdef inline int get_scalar_code(object value) noexcept:
    """Return the dtype code of a number that is read without running Python code, or UNKNOWN."""
    if type(value) is float:
        return FLOAT64
    return INT64 if type(value) is int else find_scalar_code(value)


cdef inline Py_ssize_t get_position(ArrayBuilder* builder) noexcept:
    cdef char* start = cnp.PyArray_BYTES(<cnp.ndarray>builder.array)
    return <size_t>(builder.cursor - start) >> get_itemsize_log2(builder.dtype_code)


cdef inline bint accept_dtype(ArrayBuilder* builder, int source_code) except -1:
    return builder.seen_dtypes >> source_code & 1 or record_dtype(builder, source_code)


cdef inline bint append_buffer(
    ArrayBuilder* builder, int source_code, void* data, Py_ssize_t count
) noexcept nogil:
    cdef char* target = builder.cursor
    builder.cursor += count * get_itemsize(builder.dtype_code)
    if source_code == builder.dtype_code != BOOL:
        memcpy(target, data, builder.cursor - target)
    elif not cast_buffer(
        source_code, data, builder.dtype_code, target, count, builder.allows_rounding
    ):
        builder.has_cast_failure = not is_complex_code(source_code)
        return False
    return True
