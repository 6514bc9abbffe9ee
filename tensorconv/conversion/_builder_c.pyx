"""Writing values into a new array, with dtype inference and the checked cast.

A `write_*` function returns false if the array needs the pure implementation, which converts the
remaining cases and raises every error.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc
from cpython.object cimport Py_TPFLAGS_HAVE_GC, PyTypeObject
from libc.stdint cimport int8_t, int64_t
from libc.string cimport memcpy, memset

from tensorconv._cpython cimport (
    PyBool_Type, PyComplex_Type, PyFloat_Type, copy_bytes, get_type, has_heap_type,
    new_ref, replace_ref,
)
from tensorconv.adapters._parallel_copy cimport copy_buffers
from tensorconv.conversion._cast_c cimport (
    COMPLEX128, NOGIL_BYTES, UINT64, cast_strided, get_dtype, is_bfloat16_type,
    is_float_code, new_array,
)
from tensorconv.conversion._items cimport read_bools, read_ints, read_scalars, read_unsigned_ints
from tensorconv.conversion._kernels cimport fill_where, repeat_element

import numpy as np

from tensorconv.conversion import dtypes, registry


cdef extern from "numpy/arrayobject.h":
    """
    #define tc_get_descr_slot(array) ((PyObject **)&((PyArrayObject_fields *)(array))->descr)
    """
    PyObject** get_descr_slot "tc_get_descr_slot"(cnp.ndarray)

cnp.import_array()

cdef list registrations = registry.REGISTRATIONS
cdef object long_long = np.longlong, unsigned_long_long = np.ulonglong, zero = 0
cdef int8_t[2 << BFLOAT16] promoted_codes  # For each set of dtype bits: the result plus 1, or 0.
cdef PyTypeObject* scalar_types[BFLOAT16]
for code, scalar_type in enumerate([dtype.type for dtype in dtypes.CORE_DTYPES]):
    scalar_types[code] = <PyTypeObject*>scalar_type


cdef int find_scalar_code(object value) noexcept:
    cdef PyTypeObject* cls = get_type(<PyObject*>value)
    cdef int code
    if cls == &PyBool_Type:
        return BOOL
    if isinstance(value, int):
        return UNKNOWN if registrations else INT64
    if cls.tp_base == &PyFloat_Type and has_heap_type(value):
        return UNKNOWN if registrations else FLOAT64
    if cls.tp_flags & Py_TPFLAGS_HAVE_GC:  # As most arrays and containers have, and no scalar.
        return UNKNOWN
    for code in range(BFLOAT16):
        if cls == scalar_types[code]:
            return code
    if type(value) is long_long or type(value) is unsigned_long_long:
        return INT64 if type(value) is long_long else UINT64
    if is_bfloat16_type(cls):
        return BFLOAT16
    return COMPLEX128 if cls == &PyComplex_Type else UNKNOWN


cdef dict get_source_cache(BuildContext* context):
    if context.source_cache == NULL:
        replace_ref(&context.source_cache, {})
    return <dict>context.source_cache


cdef void flush_copies(BuildContext* context) noexcept:
    cdef size_t[COPY_QUEUE_SIZE] sizes
    cdef char* sources[COPY_QUEUE_SIZE]
    cdef int i, count = context.copy_count
    if count == 0:
        return
    for i in range(count):
        sources[i] = cnp.PyArray_BYTES(<cnp.ndarray>context.copy_sources[i])
        sizes[i] = cnp.PyArray_NBYTES(<cnp.ndarray>context.copy_sources[i])
    copy_buffers(context.copy_targets, sources, sizes, count)
    context.copy_count = 0
    for i in range(count):
        release_ref(context.copy_sources[i])


cdef void enqueue_copy(BuildContext* context, char* target, cnp.ndarray array) noexcept:
    """Copy a contiguous array: at once if it is small, and otherwise in `flush_copies`."""
    if cnp.PyArray_NBYTES(array) < NOGIL_BYTES:
        memcpy(target, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
        return
    if context.copy_count == COPY_QUEUE_SIZE:
        flush_copies(context)
    context.copy_sources[context.copy_count] = new_ref(<PyObject*>array)
    context.copy_targets[context.copy_count] = target
    context.copy_count += 1


cdef inline int promote_codes(ArrayBuilder* builder, unsigned int code_bits) except -1:
    """Return the dtype code for sources of `code_bits`, and set `allows_rounding` for it."""
    cdef bint is_above_int64 = code_bits >> ABOVE_INT64
    code_bits = code_bits & ~(1u << ABOVE_INT64) | is_above_int64 << UINT64
    if promoted_codes[code_bits] == 0:
        promoted_codes[code_bits] = dtypes.promote_dtype_codes(code_bits) + 1
    cdef int code = promoted_codes[code_bits] - 1
    builder.allows_rounding = builder.float_code != INFERRED and is_float_code(code)
    if builder.allows_rounding:
        return builder.float_code
    return UINT64 if is_above_int64 and code == INT64 else code


cdef bint allocate_array(
    ArrayBuilder* builder, int source_code, cnp.npy_intp* shape, int rank
) except -1:
    """Allocate the result. `source_code`, from `measure_value`, only predicts the dtype."""
    cdef double row_count = 1
    cdef int axis
    if UNKNOWN in (source_code, builder.dtype_code, builder.float_code):
        return False
    for axis in range(rank):
        if shape[axis] == 0 and row_count > MAX_UNINTERRUPTED_SIZE:
            return False  # Shared references can encode any number of empty rows.
        builder.shape[axis] = shape[axis]
        row_count *= shape[axis]
    builder.rank = rank
    if builder.infers_dtype:
        builder.dtype_code = promote_codes(builder, 1u << source_code if source_code >= 0 else 0)
    return replace_array(builder)


cdef inline bint replace_array(ArrayBuilder* builder) except -1:
    try:
        array = new_array(builder.dtype_code, builder.rank, builder.shape)
    except (MemoryError, ValueError):
        return False
    replace_ref(&builder.array, array)
    builder.cursor = cnp.PyArray_BYTES(<cnp.ndarray>array)
    return True


cdef bint record_dtype(ArrayBuilder* builder, int source_code) except -1:
    """Include `source_code` in the inference. If the dtype changes, cast the written elements."""
    if builder.seen_dtypes >> source_code & 1:
        return True
    cdef uint64_t[2 * RUN_SIZE] buffer
    cdef int old_code = builder.dtype_code
    cdef bint may_have_rounded = builder.allows_rounding and builder.seen_dtypes != 0
    builder.seen_dtypes |= 1u << source_code
    builder.missing.is_cast = builder.padding.is_cast = False
    cdef int new_code = promote_codes(builder, builder.seen_dtypes)
    if may_have_rounded and not builder.allows_rounding:
        return False
    if new_code == old_code:
        return True
    flush_copies(builder.context)
    cdef Py_ssize_t size, count = get_position(builder)
    cdef cnp.ndarray old_array = <cnp.ndarray>builder.array
    cdef char* data = cnp.PyArray_BYTES(old_array)
    builder.dtype_code = new_code
    if get_itemsize(new_code) != get_itemsize(old_code):
        return replace_array(builder) and append_buffer(builder, old_code, data, count)
    # In place, so that the peak memory stays that of the result.
    dtype = get_dtype(new_code)
    replace_ref(get_descr_slot(old_array), dtype)
    builder.cursor = data
    while count:
        size = min(count, RUN_SIZE)
        memcpy(buffer, builder.cursor, size * get_itemsize(old_code))
        if not append_buffer(builder, old_code, buffer, size):
            return False
        count -= size
    return True


cdef bint write_buffer(
    ArrayBuilder* builder, int source_code, void* data, Py_ssize_t count
) except -1:
    """Write `count` contiguous, aligned elements in native byte order."""
    cdef bint fits
    if count == 0:
        builder.empty_dtypes |= 1u << source_code
        return True
    if not accept_dtype(builder, source_code):
        return False
    if count * get_itemsize(source_code) < NOGIL_BYTES:
        return append_buffer(builder, source_code, data, count)
    with nogil:
        fits = append_buffer(builder, source_code, data, count)
    return fits


cdef bint write_view(ArrayBuilder* builder, ArrayView* view, char* data, int first_axis) except -1:
    """Write the axes of `view` from `first_axis` on, starting at `data`."""
    cdef Py_ssize_t length, count = 1, itemsize = get_itemsize(view.dtype_code)
    cdef bint fits, is_contiguous = not view.is_swapped and <size_t>data & (itemsize - 1) == 0
    cdef int axis
    for axis in reversed(range(first_axis, view.rank)):
        is_contiguous &= view.shape[axis] == 1 or view.strides[axis] == count * itemsize
        count *= view.shape[axis]
    if is_contiguous or count == 0:
        return write_buffer(builder, view.dtype_code, data, count)
    if count > 16 * MAX_UNINTERRUPTED_SIZE:
        axis = first_axis
        while view.shape[axis] == 1:
            axis += 1
        length, view.shape[axis] = view.shape[axis], view.shape[axis] // 2
        fits = write_view(builder, view, data, axis)
        data, view.shape[axis] = data + length // 2 * view.strides[axis], length - length // 2
        PyErr_CheckSignals()
        fits = fits and write_view(builder, view, data, axis)
        view.shape[axis] = length
        return fits
    if not accept_dtype(builder, view.dtype_code):
        return False
    cdef char* target = builder.cursor
    cdef int code = builder.dtype_code
    builder.cursor += count * get_itemsize(code)
    if count * itemsize < NOGIL_BYTES:
        return cast_strided(view, data, first_axis, code, target, builder.allows_rounding)
    with nogil:
        fits = cast_strided(view, data, first_axis, code, target, builder.allows_rounding)
    return fits


cdef int read_number(object value, void* out) noexcept:
    """Store a number in the 16 bytes at `out`, and return its dtype code, or UNKNOWN."""
    cdef PyObject* item = <PyObject*>value
    cdef int code = get_scalar_code(value)
    if code == UNKNOWN:
        return UNKNOWN
    if not isinstance(value, int):
        read_scalars(&item, 1, get_itemsize(code), <char*>out)
    elif code == BOOL:
        read_bools(&item, 1, <uint8_t*>out)
    elif not read_ints(&item, 1, <int64_t*>out):
        return UINT64 if read_unsigned_ints(&item, 1, <uint64_t*>out) else UNKNOWN
    return code


cdef inline int read_fill_value(FillValue* fill, void* out) noexcept:
    return read_number(zero if fill.value == NULL else <object>fill.value, out)


cdef bint cast_fill_value(ArrayBuilder* builder, FillValue* fill) noexcept:
    """Cast `fill` to the present dtype, or defer it if a later dtype could need another value."""
    cdef uint64_t[2] number
    cdef int code = builder.dtype_code
    cdef int source_code = read_fill_value(fill, number)
    if source_code == UNKNOWN or is_complex_code(source_code) and not is_complex_code(code):
        return False
    cdef bint is_final = builder.allows_rounding and builder.seen_dtypes != 0
    # An integer dtype would lose the sign of -0.0.
    cdef bint is_lossy = is_float_code(source_code) and code <= UINT64 and not is_final
    fill.is_cast = True
    fill.is_deferred = is_lossy or not cast_buffer(
        source_code, number, code, fill.element, 1, is_final
    )
    if fill.is_deferred:
        fill.element[0] = fill.element[1] = 0
    return builder.infers_dtype or not fill.is_deferred


cdef uint8_t* get_deferred_mask(ArrayBuilder* builder, FillValue* fill) except NULL:
    """Return the entry of `deferred_mask` at the cursor, for elements that will need `fill`."""
    if builder.deferred_mask == NULL:
        size = cnp.PyArray_SIZE(<cnp.ndarray>builder.array)
        builder.deferred_mask = <uint8_t*>PyMem_Calloc(size, 1)
        if builder.deferred_mask == NULL:
            raise MemoryError
    fill.has_deferred_elements = True
    return builder.deferred_mask + get_position(builder)


cdef inline bint write_fill_value(
    ArrayBuilder* builder, FillValue* fill, Py_ssize_t count
) except -1:
    cdef Py_ssize_t itemsize = get_itemsize(builder.dtype_code)
    cdef uint8_t mask_bit = MISSING_BIT if fill == &builder.missing else PADDING_BIT
    cdef char* target = builder.cursor
    if not (fill.is_cast or cast_fill_value(builder, fill)):
        return False
    if fill.is_deferred:
        memset(get_deferred_mask(builder, fill), mask_bit, count)
    builder.cursor += count * itemsize
    if count == 1:
        copy_bytes(target, fill.element, itemsize)
    else:
        repeat_element(target, count, fill.element, itemsize)
    return True


cdef bint write_padding(ArrayBuilder* builder, Py_ssize_t count) except -1:
    """Write `count` elements of the pad value, which does not affect the inferred dtype."""
    return write_fill_value(builder, &builder.padding, count)


cdef bint write_nulls(ArrayBuilder* builder, Py_ssize_t count) except -1:
    builder.has_nulls = True
    return builder.missing.value != NULL and write_fill_value(builder, &builder.missing, count)


cdef bint write_masked(
    ArrayBuilder* builder, int source_code, char* data, uint8_t* null_mask, Py_ssize_t count
) except -1:
    """Like `write_buffer`, with `missing` wherever `null_mask` is nonzero."""
    cdef uint64_t[2 * RUN_SIZE] buffer
    cdef uint64_t[2] zeros = [0, 0]
    cdef Py_ssize_t i, size, itemsize = get_itemsize(source_code)
    cdef uint8_t* deferred_mask
    cdef char* source
    cdef char* target
    if not (accept_dtype(builder, source_code) and write_nulls(builder, 0)):
        return False
    if builder.missing.is_deferred:
        deferred_mask = get_deferred_mask(builder, &builder.missing)
        for i in range(count):
            deferred_mask[i] = MISSING_BIT if null_mask[i] else 0
    while count:
        size, source, target = min(count, RUN_SIZE), data, builder.cursor
        if source_code != builder.dtype_code:  # The value under a null may not fit.
            source = <char*>memcpy(buffer, data, size * itemsize)
            fill_where(source, null_mask, 0xFF, size, zeros, itemsize)
        if not append_buffer(builder, source_code, source, size):
            return False
        fill_where(
            target, null_mask, 0xFF, size, builder.missing.element, get_itemsize(builder.dtype_code)
        )
        data, null_mask, count = data + size * itemsize, null_mask + size, count - size
    return True


cdef bint apply_deferred_fill(ArrayBuilder* builder, FillValue* fill, uint8_t mask_bit) noexcept:
    """Cast `fill` to the final dtype, and store it where `deferred_mask` has `mask_bit`."""
    cdef uint64_t[2] number
    cdef int source_code = read_fill_value(fill, number)
    cdef bint allows_rounding = builder.allows_rounding or mask_bit == PADDING_BIT
    if source_code == UNKNOWN or not cast_buffer(
        source_code, number, builder.dtype_code, fill.element, 1, allows_rounding
    ):
        return False
    if fill.has_deferred_elements:
        fill_where(
            cnp.PyArray_BYTES(<cnp.ndarray>builder.array), builder.deferred_mask, mask_bit,
            get_position(builder), fill.element, get_itemsize(builder.dtype_code),
        )
    return True


cdef bint record_fill_dtype(ArrayBuilder* builder, FillValue* fill) except -1:
    cdef uint64_t[2] number
    cdef int code = read_fill_value(fill, number)
    return code != UNKNOWN and record_dtype(builder, code)


cdef object finish_array(ArrayBuilder* builder):
    """Return the array, or `None` if a fill value does not fit its final dtype."""
    cdef int code
    cdef bint is_padded = builder.padding.value != NULL or builder.padding.is_cast
    cdef bint fits = True
    flush_copies(builder.context)
    if builder.seen_dtypes == 0:
        if builder.empty_dtypes:
            for code in range(ABOVE_INT64):
                if builder.empty_dtypes >> code & 1:
                    fits = fits and record_dtype(builder, code)
        elif builder.has_nulls:
            fits = record_fill_dtype(builder, &builder.missing)
        elif is_padded:
            fits = record_fill_dtype(builder, &builder.padding)
        else:
            fits = record_dtype(builder, FLOAT64)
    if fits and builder.has_nulls and builder.infers_dtype:
        if builder.seen_dtypes >> ABOVE_INT64 and builder.missing.has_deferred_elements:
            return None  # The fill value must be tried as int64 first.
        # The fill value affects the dtype only if it does not fit that of the other values.
        fits = apply_deferred_fill(builder, &builder.missing, MISSING_BIT) or (
            record_fill_dtype(builder, &builder.missing)
            and apply_deferred_fill(builder, &builder.missing, MISSING_BIT)
        )
    if fits and is_padded:
        fits = apply_deferred_fill(builder, &builder.padding, PADDING_BIT)
    return <object>builder.array if fits else None
