"""Measuring a nested value, and writing it to an `ArrayBuilder`.

A value of another library goes to its adapter, and writing resumes with the result.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint8_t, uint64_t

from tensorconv._cpython cimport (
    NONE, PyBool_Type, PyFloat_Type, PyLong_Type, copy_bytes, get_float_value, get_sequence_item,
    get_sequence_items, get_sequence_length, get_type, is_list_or_tuple, read_compact_int,
    release_ref, steal_ref,
)
from tensorconv._ndarray cimport count_nonzero, get_descr, is_exact_ndarray
from tensorconv.adapters._readers_c cimport HAS_METADATA, IS_TORCH_TENSOR, TensorView
from tensorconv.conversion._builder_c cimport (
    ABOVE_INT64, MAX_UNINTERRUPTED_SIZE, MISSING_BIT, RUN_SIZE, accept_dtype, append_buffer,
    enqueue_copy, get_position, get_scalar_code, read_number, record_dtype, write_buffer,
    write_masked, write_nulls, write_view,
)
from tensorconv.conversion._cast_c cimport (
    BOOL, FLOAT64, INFERRED, INT64, MAX_RANK, NOGIL_BYTES, UINT64, UNKNOWN, ArrayView,
    get_array_code, get_dtype, get_itemsize, is_float_code,
)
from tensorconv.conversion._items cimport (
    hash_addresses, read_bools, read_floats, read_floats_and_ints, read_ints, read_scalars,
    read_unsigned_ints,
)
from tensorconv.conversion._sources_c cimport (
    check_metadata, convert_rare_number, get_array_view, get_source_flags, get_tensor_code,
    is_field_data, is_nested_number, normalize_source,
)

from tensorconv import adapters

cnp.import_array()

cdef object NullableArray = adapters.NullableArray


cdef int measure_value(
    ArrayBuilder* builder, object value, cnp.npy_intp* shape, int* rank
) except -3:
    """Append the shape that the first items of `value` indicate to `shape`, at `rank`.

    Return their dtype code, INFERRED if there is no number among them, or UNKNOWN.
    """
    cdef TensorView tensor
    cdef PyObject* item
    cdef Py_ssize_t i
    cdef int axis, code, flags
    while True:
        if is_list_or_tuple(value):
            if rank[0] == MAX_RANK:
                return UNKNOWN
            shape[rank[0]], i = get_sequence_length(<PyObject*>value), 0
            rank[0] += 1
            while (item := get_sequence_item(<PyObject*>value, i)) == NONE:
                i += 1
                release_ref(item)
            if item == NULL:
                return INFERRED
            value = steal_ref(item)
            if builder.is_record_field and not is_list_data(value):
                return UNKNOWN
        elif is_exact_ndarray(value) and (code := get_array_code(<cnp.ndarray>value)) != UNKNOWN:
            if rank[0] + cnp.PyArray_NDIM(<cnp.ndarray>value) > MAX_RANK:
                return UNKNOWN
            for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>value)):
                shape[rank[0]] = cnp.PyArray_DIM(<cnp.ndarray>value, axis)
                rank[0] += 1
            return code
        elif (code := get_scalar_code(value)) != UNKNOWN:
            return code
        elif value is None:
            return UNKNOWN if builder.missing.value == NULL else INFERRED
        elif type(value) is NullableArray:
            axis, null_rows, value = rank[0], value.null_rows, value.stored
            if get_array_code(value) == UNKNOWN:
                return UNKNOWN
            if (code := measure_value(builder, value, shape, rank)) != UNKNOWN:
                if null_rows is not None:
                    shape[axis] += len(null_rows)
            return code
        else:
            flags = get_source_flags(builder, value)
            if flags & IS_TORCH_TENSOR and (code := get_tensor_code(value, &tensor)) != UNKNOWN:
                if rank[0] + tensor.ndim > MAX_RANK:
                    return UNKNOWN
                for axis in range(tensor.ndim):
                    shape[rank[0]] = tensor.shape[axis]
                    rank[0] += 1
                return code
            if not is_field_data(builder, value, flags):
                return UNKNOWN
            if (value := normalize_source(builder, value, flags, True)) is NotImplemented:
                return UNKNOWN


cdef inline bint is_list_data(object item) except -1:
    return is_list_or_tuple(item) or item is None or get_scalar_code(item) != UNKNOWN or (
        is_nested_number(item)
    )


cdef inline bint has_shape(cnp.ndarray array, cnp.npy_intp* shape, int rank) noexcept:
    cdef int axis
    if cnp.PyArray_NDIM(array) != rank:
        return False
    for axis in range(rank):
        if cnp.PyArray_DIM(array, axis) != shape[axis]:
            return False
    return True


cdef inline Py_ssize_t count_elements(cnp.npy_intp* shape, int rank) noexcept:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(rank):
        count *= shape[axis]
    return count


cdef bint write_strided(ArrayBuilder* builder, object source) except -1:
    cdef ArrayView view
    return get_array_view(source, &view) and write_view(builder, &view, view.data, 0)


cdef inline bint write_array(
    ArrayBuilder* builder, cnp.ndarray array, int code, cnp.npy_intp* shape, int rank
) except -1:
    if not has_shape(array, shape, rank):
        return False
    if not cnp.PyArray_ISCARRAY_RO(array):
        return write_strided(builder, array)
    cdef Py_ssize_t count = count_elements(shape, rank), size = count * get_itemsize(code)
    if size == 0 or not accept_dtype(builder, code):
        return size == 0 and write_buffer(builder, code, NULL, 0)
    if size < NOGIL_BYTES:
        return append_buffer(builder, code, cnp.PyArray_DATA(array), count)
    if code != builder.dtype_code or code == BOOL:
        return write_buffer(builder, code, cnp.PyArray_DATA(array), count)
    enqueue_copy(builder.context, builder.cursor, array)
    builder.cursor += size
    return True


cdef bint write_row_runs(
    ArrayBuilder* builder, cnp.ndarray stored, cnp.ndarray null_rows, cnp.npy_intp* shape, int rank
) except -1:
    """Write the rows of the contiguous array `stored`, with a null row at each of `null_rows`."""
    cdef Py_ssize_t i, stop, start = 0, null_count = cnp.PyArray_DIM(null_rows, 0)
    cdef int axis, code = get_array_code(stored)
    if code == UNKNOWN or cnp.PyArray_NDIM(stored) != rank:
        return False
    for axis in range(rank):
        if cnp.PyArray_DIM(stored, axis) + (0 if axis else null_count) != shape[axis]:
            return False
    cdef Py_ssize_t row_size = count_elements(shape + 1, rank - 1)
    for i in range(null_count + 1):
        stop = (<int64_t*>cnp.PyArray_DATA(null_rows))[i] if i < null_count else shape[0]
        data = cnp.PyArray_BYTES(stored) + (start - i) * row_size * get_itemsize(code)
        if not write_buffer(builder, code, data, (stop - start) * row_size):
            return False
        if i < null_count and not write_nulls(builder, row_size):
            return False
        start = stop + 1
    return True


cdef bint write_nullable(
    ArrayBuilder* builder, object source, cnp.npy_intp* shape, int rank
) except -1:
    if (null_rows := source.null_rows) is not None and cnp.PyArray_ISCARRAY_RO(source.stored):
        return write_row_runs(builder, source.stored, null_rows, shape, rank)
    cdef cnp.ndarray values = source.values, null_mask = source.null_mask
    cdef int code = get_array_code(values)
    if code == UNKNOWN or not has_shape(values, shape, rank):
        return False
    if not has_shape(null_mask, shape, rank):
        return False
    cdef Py_ssize_t count = count_elements(shape, rank), null_count = count_nonzero(null_mask)
    if null_count == 0:
        return write_array(builder, values, code, shape, rank)
    if null_count == count:
        # An array of nulls counts as an empty array of its dtype, and a null scalar as `None`.
        return (rank == 0 or write_buffer(builder, code, NULL, 0)) and write_nulls(builder, count)
    if not cnp.PyArray_ISCARRAY_RO(values):
        values = values.astype(get_dtype(code), "C")
    null_mask = cnp.PyArray_GETCONTIGUOUS(null_mask)
    return write_masked(
        builder, code, cnp.PyArray_BYTES(values), <uint8_t*>cnp.PyArray_DATA(null_mask), count
    )


cdef Py_ssize_t write_run(ArrayBuilder* builder, PyObject** items, Py_ssize_t count) noexcept:
    """Write the leading numbers of one type, whose dtype is recorded. Return their count, or -1."""
    cdef double[2 * RUN_SIZE] buffer
    cdef PyTypeObject* cls = get_type(items[0])
    cdef int code = get_scalar_code(<object>items[0]), target_code = builder.dtype_code
    cdef int64_t integer = 0
    if code == UNKNOWN or not builder.seen_dtypes >> code & 1:
        return 0
    if cls == &PyLong_Type and is_float_code(target_code) and builder.seen_dtypes >> FLOAT64 & 1:
        # If a float follows, ints and floats are read together. Ints alone have a faster loop.
        if count > 1 and get_type(items[1]) == &PyFloat_Type:
            if read_compact_int(items[0], &integer):
                cls, code = &PyFloat_Type, FLOAT64
    cdef bint is_int = code == INT64 and isinstance(<object>items[0], int) and cls != &PyFloat_Type
    if is_int and builder.seen_dtypes >> ABOVE_INT64 and (
        target_code == UINT64 or not read_ints(items, 1, &integer)
    ):
        code = UINT64
    cdef bint is_direct = code == target_code
    cdef void* run = builder.cursor if is_direct else <void*>buffer
    count = min(count, MAX_UNINTERRUPTED_SIZE if is_direct else RUN_SIZE)
    if cls == &PyFloat_Type and builder.seen_dtypes >> INT64 & 1:
        count = read_floats_and_ints(items, count, <double*>run)
    elif cls == &PyFloat_Type:
        count = read_floats(items, count, <double*>run)
    elif cls == &PyBool_Type:
        count = read_bools(items, count, <uint8_t*>run)
    elif not is_int:
        count = read_scalars(items, count, get_itemsize(code), <char*>run)
    elif code == INT64:
        count = read_ints(items, count, <int64_t*>run)
    else:
        count = read_unsigned_ints(items, count, <uint64_t*>run)
    if not is_direct:
        return count if append_buffer(builder, code, run, count) else -1
    builder.cursor += count * get_itemsize(code)
    return count


cdef inline bint write_number(ArrayBuilder* builder, object value, int code) except -1:
    cdef uint64_t[2] number
    if not accept_dtype(builder, code):
        return False
    if code == builder.dtype_code == FLOAT64 and type(value) is float:
        (<double*>builder.cursor)[0] = get_float_value(<PyObject*>value)
    elif not (
        code == builder.dtype_code == INT64 and type(value) is int
        and read_compact_int(<PyObject*>value, <int64_t*>builder.cursor)
    ):
        if (code := read_number(value, number)) == UNKNOWN:  # An int of more than 64 bits.
            value = convert_rare_number(builder, value) if type(value) is int else NotImplemented
            code = read_number(value, number)
        elif code == UINT64 and isinstance(value, int) and not accept_dtype(builder, ABOVE_INT64):
            return False
        return code != UNKNOWN and append_buffer(builder, code, number, 1)
    builder.cursor += 8
    return True


cdef bint write_adapted(
    ArrayBuilder* builder, object value, cnp.npy_intp* shape, int rank
) except -1:
    """Write a value that is not a builtin sequence, a number or an ndarray of a core dtype."""
    cdef TensorView tensor
    cdef int axis, code
    if value is None:
        return write_nulls(builder, count_elements(shape, rank))
    if type(value) is NullableArray:
        return write_nullable(builder, value, shape, rank)
    cdef int flags = get_source_flags(builder, value)
    if flags & IS_TORCH_TENSOR and not flags & HAS_METADATA:
        if (code := get_tensor_code(value, &tensor)) != UNKNOWN:
            for axis in range(rank if tensor.ndim == rank else 0):
                if tensor.shape[axis] != shape[axis]:
                    return False
            if tensor.ndim != rank:
                return False
            if tensor.size and not builder.seen_dtypes >> code & 1:
                # This can run Python code, which invalidates the view.
                return record_dtype(builder, code) and write_adapted(builder, value, shape, rank)
            if tensor.is_contiguous and <size_t>tensor.data & (tensor.itemsize - 1) == 0:
                return write_buffer(builder, code, tensor.data, tensor.size)
            return write_strided(builder, value)
    if not is_field_data(builder, value, flags):
        return False
    if (source := normalize_source(builder, value, flags, False)) is NotImplemented:
        return False
    if flags & HAS_METADATA and not check_metadata(builder, value, builder.rank - rank):
        return False
    return write_value(builder, source, shape, rank)


cdef bint write_value(ArrayBuilder* builder, object value, cnp.npy_intp* shape, int rank) except -1:
    """Write `value`, which must have `shape`. `None` fills the whole shape with `missing`."""
    cdef int code
    if is_list_or_tuple(value):
        return rank and get_sequence_length(<PyObject*>value) == shape[0] and write_items(
            builder, value, 0, shape[0], shape + 1, rank - 1
        )
    if is_exact_ndarray(value):
        if (code := get_array_code(<cnp.ndarray>value)) != UNKNOWN:
            return write_array(builder, <cnp.ndarray>value, code, shape, rank)
    elif (code := get_scalar_code(value)) != UNKNOWN:
        return rank == 0 and write_number(builder, value, code)
    return write_adapted(builder, value, shape, rank)


cdef inline Py_ssize_t write_numbers(
    ArrayBuilder* builder, object sequence, Py_ssize_t i, Py_ssize_t stop, Py_ssize_t length
) noexcept:
    """Write items from index `i` until one needs Python code. Return its index, or -1."""
    cdef Py_ssize_t count = 1, itemsize
    cdef PyObject** items
    with cython.critical_section(sequence):
        if get_sequence_length(<PyObject*>sequence) != length:
            return -1
        items = get_sequence_items(<PyObject*>sequence)
        while i < stop and count > 0:
            if items[i] == NONE and builder.missing.is_cast:
                itemsize = get_itemsize(builder.dtype_code)
                if builder.missing.is_deferred:
                    builder.deferred_mask[get_position(builder)] = MISSING_BIT
                copy_bytes(builder.cursor, builder.missing.element, itemsize)
                builder.cursor, count = builder.cursor + itemsize, 1
            else:
                count = write_run(builder, items + i, stop - i)
            i += count
    return -1 if count < 0 else i


cdef Py_ssize_t write_small_arrays(
    ArrayBuilder* builder, object sequence, Py_ssize_t i, Py_ssize_t stop, cnp.npy_intp* shape,
    int rank, int code,
) noexcept:
    """Write contiguous ndarrays of `code` from index `i` on. Return the next index, or -1."""
    cdef uint64_t[2 * RUN_SIZE] buffer
    cdef Py_ssize_t count = count_elements(shape, rank), size = count * get_itemsize(code)
    cdef bint is_direct = code == builder.dtype_code != BOOL
    cdef char* start = builder.cursor if is_direct else <char*>buffer
    cdef char* out = start
    cdef PyObject* row
    dtype = get_dtype(code)
    if not 0 < count <= RUN_SIZE // 2:
        return i
    with cython.critical_section(sequence):
        stop = min(stop, get_sequence_length(<PyObject*>sequence), i + RUN_SIZE // count)
        while i < stop:
            row = get_sequence_items(<PyObject*>sequence)[i]
            if not is_exact_ndarray(<object>row) or get_descr(<cnp.ndarray>row) != <PyObject*>dtype:
                break
            if not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>row):
                break
            if not has_shape(<cnp.ndarray>row, shape, rank):
                break
            copy_bytes(out, cnp.PyArray_DATA(<cnp.ndarray>row), size)
            out, i = out + size, i + 1
    if is_direct:
        builder.cursor = out
        return i
    return i if append_buffer(builder, code, buffer, (out - start) // get_itemsize(code)) else -1


cdef inline size_t hash_items(object sequence) noexcept:
    if type(sequence) is tuple:
        return 0
    with cython.critical_section(sequence):
        return hash_addresses(
            get_sequence_items(<PyObject*>sequence), get_sequence_length(<PyObject*>sequence)
        )


cdef bint write_items(
    ArrayBuilder* builder, object sequence, Py_ssize_t start, Py_ssize_t stop,
    cnp.npy_intp* item_shape, int item_rank,
) except -1:
    """Write `sequence[start:stop]`, from an exact list or tuple."""
    cdef Py_ssize_t i = start, length = get_sequence_length(<PyObject*>sequence)
    cdef PyObject* item
    cdef size_t position, checksum = 0
    cdef bint has_checksum = False
    cdef int code
    if stop > length:
        return False
    if item_rank == 0 and not 0 <= (i := write_numbers(builder, sequence, i, stop, length)) < stop:
        return i >= 0
    while i < stop:
        if (item := get_sequence_item(<PyObject*>sequence, i)) == NULL:
            break
        value, position = steal_ref(item), <size_t>builder.cursor
        if not (has_checksum or value is None or get_scalar_code(value) != UNKNOWN):
            # From here on, user code can run and modify the list.
            checksum, has_checksum = hash_items(sequence), True
        if builder.is_record_field and not is_list_data(value):
            return False
        if not write_value(builder, value, item_shape, item_rank):
            return False
        i += 1
        if is_exact_ndarray(value) and (code := get_array_code(<cnp.ndarray>value)) != UNKNOWN:
            i = write_small_arrays(builder, sequence, i, stop, item_shape, item_rank, code)
        elif item_rank == 0:
            i = write_numbers(builder, sequence, i, stop, length)
        if i < 0:
            return False
        if (position ^ <size_t>builder.cursor) >> 16:  # Once in 64 KiB, however short the rows are.
            PyErr_CheckSignals()
    return i == stop and (not has_checksum or hash_items(sequence) == checksum)
