"""Reading one value through its adapter, in a form that an `ArrayBuilder` can write.

Each function returns `NotImplemented` for a value that needs the pure implementation.
"""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from tensorconv._cpython cimport (
    get_sequence_length, is_list_or_tuple, read_compact_int, replace_ref,
)
from tensorconv._ndarray cimport is_exact_ndarray
from tensorconv.adapters._readers_c cimport (
    BFLOAT16_TYPE_NUMBER, HAS_DEVICES, HAS_METADATA, IS_ARRAY, IS_LIBRARY_TYPE, IS_TORCH_TENSOR,
    get_adapter_flags, read_value, view_tensor,
)
from tensorconv.conversion._builder_c cimport (
    MAX_UNINTERRUPTED_SIZE, BuildContext, flush_copies, get_scalar_code, get_source_cache,
)
from tensorconv.conversion._cast_c cimport (
    BFLOAT16, INT64, UNKNOWN, codes_by_type_number, get_array_code, get_dtype, keeps_dtype,
    load_bfloat16, new_array,
)

from tensorconv import _array_types, adapters
from tensorconv.adapters.device_lookup import find_device
from tensorconv.conversion import _cast_py, _scalars, _sources_py, dtypes, registry

cnp.import_array()

cdef list registrations = registry.REGISTRATIONS
cdef object read_registered = registry.read_registered, AdapterError = adapters.AdapterError
cdef object NullableArray = adapters.NullableArray, Table = adapters.Table


cdef object read_cached(ArrayBuilder* builder, object value, int flags, bint keeps_result):
    """Return what the adapter of `value` gives, or `NotImplemented`."""
    cdef BuildContext* context = builder.context
    if context.source_cache != NULL:
        if (entry := (<dict>context.source_cache).get(<size_t><PyObject*>value)) is not None:
            source = (<tuple>entry)[1]
            return NotImplemented if isinstance(source, AdapterError) else source
    flush_copies(context)  # User code may overwrite the source of a queued copy.
    if flags & HAS_DEVICES and find_device(value) is not None:
        return NotImplemented  # The caller decides whether it stays there.
    try:
        source = read_value(value, True, read_registered if registrations else None)
    except AdapterError as error:
        get_source_cache(context)[<size_t><PyObject*>value] = value, error.with_traceback(None)
        return NotImplemented
    if keeps_result or not flags & IS_LIBRARY_TYPE and (
        flags & IS_ARRAY or is_exact_ndarray(source) or type(source) is NullableArray
    ):
        get_source_cache(context)[<size_t><PyObject*>value] = value, source
    return source


cdef bint is_nested_number(object value) except -1:
    """Return whether the list rule counts `value`, an item of a list, as data."""
    if registrations and _array_types.has_registered_converter(type(value)):
        return False
    is_number = isinstance(value, (int, float, complex, cnp.generic, range))
    return is_number or _array_types.is_null(value)


cdef object normalize_source(ArrayBuilder* builder, object value, int flags, bint keeps_result):
    """Read `value` as a list, a tuple, a number, `None`, an array, or `NotImplemented`."""
    cdef Py_ssize_t length
    if not builder.reads_adapters or isinstance(value, (str, bytes)) and not registrations:
        return NotImplemented
    source = read_cached(builder, value, flags, keeps_result)
    if is_exact_ndarray(source):
        return convert_rare_array(builder, source)
    if source is NotImplemented or source is None or is_list_or_tuple(source):
        return source
    if type(source) is NullableArray or get_scalar_code(source) != UNKNOWN:
        return source
    if type(source) is range:
        return expand_range(source)
    if type(source) is Table or isinstance(source, (str, bytes)):
        return NotImplemented
    if isinstance(source, cnp.generic):
        return convert_rare_array(builder, cnp.PyArray_FROM_O(source))
    if not isinstance(source, (tuple, list)) and adapters.is_object_scalar(source):
        return convert_rare_number(builder, source)
    if (length := len(source)) > MAX_UNINTERRUPTED_SIZE:
        return NotImplemented  # A lazy sequence is not read before its array is allocated.
    if isinstance(source, (tuple, list)) and len(items := tuple(source)) == length:
        return items
    items = _sources_py.read_items(source, length)
    if keeps_result:
        get_source_cache(builder.context)[<size_t><PyObject*>value] = value, items
    return items


cdef object expand_range(object numbers):
    cdef int64_t start = 0, stop = 0, step = 0, i
    bounds = numbers.start, numbers.stop, numbers.step
    if not (
        read_compact_int(<PyObject*>bounds[0], &start)
        and read_compact_int(<PyObject*>bounds[1], &stop)
        and read_compact_int(<PyObject*>bounds[2], &step)
    ):
        return NotImplemented
    cdef cnp.npy_intp count = len(numbers)
    if not 0 < count <= 16 * MAX_UNINTERRUPTED_SIZE:
        return NotImplemented if count else ()
    cdef cnp.ndarray array = new_array(INT64, 1, &count)
    cdef int64_t* out = <int64_t*>cnp.PyArray_DATA(array)
    cdef int64_t number = start, increment = step
    for i in range(len(numbers)):
        out[i] = number
        number += increment
    return array


cdef object convert_rare_number(ArrayBuilder* builder, object number):
    """Convert a big int, a Decimal or a Fraction for the requested dtype, if there is one."""
    if builder.infers_dtype or builder.dtype_code == UNKNOWN:
        return NotImplemented
    if isinstance(number, _scalars.TIME_TYPES):
        return NotImplemented
    scalar = _scalars.round_number(number, get_dtype(builder.dtype_code))
    return NotImplemented if scalar is None else scalar


cdef object convert_rare_array(ArrayBuilder* builder, cnp.ndarray array):
    """Return `array` in a dtype that has a code and gives the same result, or `NotImplemented`."""
    if get_array_code(array) != UNKNOWN:
        return array
    if builder.seen_dtypes == 0 or builder.dtype_code == UNKNOWN:
        return NotImplemented
    if cnp.PyArray_SIZE(array) > MAX_UNINTERRUPTED_SIZE:
        return NotImplemented
    if dtypes.is_extension_dtype(array.dtype):
        return array.astype(dtypes.get_compute_dtype(array.dtype))
    if builder.infers_dtype:
        return NotImplemented
    result = _cast_py.cast_checked(array, get_dtype(builder.dtype_code), True)
    return NotImplemented if result is None else result


cdef bint check_metadata(ArrayBuilder* builder, object value, int first_axis) except -1:
    if builder.metadata_checker == NULL:
        joined_axis = None if builder.joined_axis < 0 else builder.joined_axis
        replace_ref(&builder.metadata_checker, adapters.MetadataChecker(joined_axis))
    return (<object>builder.metadata_checker).add(value, first_axis, None) is None


cdef inline bint is_builtin_source(object value) noexcept:
    if is_exact_ndarray(value):
        return get_array_code(<cnp.ndarray>value) != UNKNOWN
    return is_list_or_tuple(value) or value is None or get_scalar_code(value) != UNKNOWN


cdef int get_source_flags(ArrayBuilder* builder, object value) except -1:
    """Return the adapter flags of `value`. A conversion function takes precedence over a view."""
    if not builder.reads_adapters:
        return 0
    if registrations and _array_types.has_registered_converter(type(value)):
        return IS_ARRAY
    return get_adapter_flags(value)


cdef bint is_field_data(ArrayBuilder* builder, object value, int flags) except -1:
    return not builder.is_record_field or flags & IS_ARRAY or type(value) is NullableArray or (
        is_nested_number(value) or _array_types.is_array(value)
    )


cdef object read_source(ArrayBuilder* builder, object value, int first_axis):
    """Return `value` in a form that is written without an adapter, or `NotImplemented`.

    `first_axis` is the axis of the result on which axis 0 of `value` lies.
    """
    cdef TensorView tensor
    if is_builtin_source(value):
        return value
    cdef int flags = get_source_flags(builder, value)
    if not is_field_data(builder, value, flags):
        return NotImplemented
    if flags & HAS_METADATA:
        source = normalize_source(builder, value, flags, False)
        is_valid = source is not NotImplemented and check_metadata(builder, value, first_axis)
        return source if is_valid else NotImplemented
    if flags & IS_TORCH_TENSOR and get_tensor_code(value, &tensor) != UNKNOWN:
        return value
    return normalize_source(builder, value, flags, False)


cdef object read_root_source(ArrayBuilder* builder, object value, bint copies):
    """Read a whole value, in a form whose memory the result may share unless `copies` is set."""
    cdef TensorView tensor
    cdef int code, flags = get_source_flags(builder, value)
    if not is_field_data(builder, value, flags):
        return NotImplemented
    if flags & IS_TORCH_TENSOR:
        # A view that outlives the call would keep the tensor from being resized.
        if (code := get_tensor_code(value, &tensor)) != UNKNOWN and (
            copies or not keeps_dtype(code, builder.dtype_code, builder.float_code)
        ):
            return value
    if not flags & IS_LIBRARY_TYPE:
        return read_cached(builder, value, flags, True)
    try:
        return read_value(value, copies, read_registered if registrations else None)
    except AdapterError:
        return NotImplemented


cdef int get_tensor_code(object value, TensorView* tensor) except -3:
    """Fill in `tensor` for a PyTorch tensor, and return its dtype code, or UNKNOWN."""
    if not view_tensor(value, tensor):
        return UNKNOWN
    if tensor.type_number == BFLOAT16_TYPE_NUMBER:
        return BFLOAT16 if load_bfloat16() else UNKNOWN
    return codes_by_type_number[tensor.type_number]


cdef inline void copy_tensor_view(TensorView* tensor, int code, ArrayView* view) noexcept:
    cdef int axis
    view.data, view.dtype_code, view.rank, view.is_swapped = tensor.data, code, tensor.ndim, False
    for axis in range(tensor.ndim):
        view.shape[axis] = tensor.shape[axis]
        view.strides[axis] = tensor.strides[axis] * tensor.itemsize


cdef bint get_array_view(object source, ArrayView* view) except -1:
    """Describe an ndarray or a PyTorch tensor. The view is valid until Python code runs."""
    cdef TensorView tensor
    cdef int axis, code
    if not is_exact_ndarray(source):
        if (code := get_tensor_code(source, &tensor)) != UNKNOWN:
            copy_tensor_view(&tensor, code, view)
        return code != UNKNOWN
    view.data = cnp.PyArray_BYTES(<cnp.ndarray>source)
    view.rank = cnp.PyArray_NDIM(<cnp.ndarray>source)
    view.dtype_code = get_array_code(<cnp.ndarray>source)
    view.is_swapped = cnp.PyArray_ISBYTESWAPPED(<cnp.ndarray>source)
    for axis in range(view.rank):
        view.shape[axis] = cnp.PyArray_DIM(<cnp.ndarray>source, axis)
        view.strides[axis] = cnp.PyArray_STRIDE(<cnp.ndarray>source, axis)
    return view.dtype_code != UNKNOWN


cdef Py_ssize_t get_row_length(object source) except -2:
    """Return the length of a result of `read_source`, or -1 if it has no axis."""
    cdef TensorView tensor
    if is_list_or_tuple(source):
        return get_sequence_length(<PyObject*>source)
    if type(source) is NullableArray:
        source = source.values
    if is_exact_ndarray(source):
        return cnp.PyArray_DIM(<cnp.ndarray>source, 0) if cnp.PyArray_NDIM(source) else -1
    return tensor.shape[0] if view_tensor(source, &tensor) and tensor.ndim else -1
