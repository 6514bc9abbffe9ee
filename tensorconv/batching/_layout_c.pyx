"""Measuring the rows of a field that is padded, packed or concatenated.

A function returns `None` or false if the field needs `finish_field`.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    get_sequence_item, get_sequence_items, get_sequence_length, is_list_or_tuple, steal_ref,
)
from tensorconv._ndarray cimport is_exact_ndarray, multiply_sizes
from tensorconv.batching._lookup_c cimport CONCAT, PACKED, STACKED
from tensorconv.conversion._builder_c cimport free_builder, init_builder
from tensorconv.conversion._cast_c cimport (
    BOOL, INFERRED, MAX_RANK, UNKNOWN, get_array_code, get_dtype, is_float_code,
)
from tensorconv.conversion._reader_c cimport measure_value
from tensorconv.conversion._sources_c cimport get_array_view, get_row_length, read_source

from tensorconv.adapters import ListArray, NullableArray

cnp.import_array()


cdef class RowLayout:
    def __dealloc__(self):
        PyMem_Free(self.lengths)


cdef RowLayout create_layout(
    Call call, Field* field, Py_ssize_t row_count, cnp.npy_intp* row_shape, int row_rank, int code
):
    """Return a layout for rows like one that has `row_shape`, with no lengths yet."""
    cdef RowLayout layout = RowLayout.__new__(RowLayout)
    cdef int i, axis
    cdef bint is_concat = call.options.operation == CONCAT
    layout.is_joined, layout.allows_flat_empty = is_concat or field.method == PACKED, not is_concat
    if not 1 <= row_rank <= MAX_ROW_RANK:
        return None
    layout.row_count, layout.row_rank, layout.dtype_code = row_count, row_rank, code
    layout.rank, layout.shape[0] = row_rank + 1 - layout.is_joined, row_count
    layout.sizes = layout.shape + 1 - layout.is_joined
    for axis in range(row_rank):
        layout.sizes[axis], layout.axis_indices[axis] = row_shape[axis], -1
    if <object>field.pad is not None and not (is_concat and row_rank == 1):
        layout.pad = <CompiledPad>field.pad
        layout.axis_count = layout.pad.axis_count
    for i in range(layout.axis_count):
        axis = layout.pad.axes[i]
        axis += row_rank if axis < 0 else is_concat
        if not is_concat <= axis < row_rank or layout.axis_indices[axis] >= 0:
            return None
        layout.axis_indices[axis], layout.depth = i, max(layout.depth, axis + 1)
    if layout.is_joined:
        layout.axis_indices[0], layout.depth = layout.axis_count, max(layout.depth, 1)
        layout.axis_count += 1
    layout.lengths = <Py_ssize_t*>PyMem_Calloc(row_count * layout.axis_count, sizeof(Py_ssize_t))
    if layout.lengths == NULL:
        raise MemoryError
    return layout


cdef inline Py_ssize_t record_length(
    RowLayout layout, int axis, Py_ssize_t size, Py_ssize_t* lengths
) noexcept:
    """Note that a value has `size` items on `axis`. Return how many remain, or -1 if invalid."""
    cdef int i = layout.axis_indices[axis]
    if i < 0:
        return size if size == layout.sizes[axis] else -1
    if (axis or not layout.is_joined) and size > layout.pad.limits[i]:
        if layout.is_joined or not layout.pad.truncates:
            return -1
        size = layout.pad.limits[i]
    lengths[i], layout.longest[i] = max(lengths[i], size), max(layout.longest[i], size)
    return size


cdef bint measure_source(
    RowLayout layout, ArrayBuilder* builder, object source, int axis, Py_ssize_t* lengths
) except -1:
    """Record the lengths of `source`, which is the part of a row from `axis` on."""
    cdef ArrayView view
    cdef Py_ssize_t i, size, start
    if not is_list_or_tuple(source) and get_array_view(source, &view):
        if is_flat_empty(layout, &view) and layout.depth:
            return not axis or record_length(layout, axis, 0, lengths) == 0
        if view.rank != layout.row_rank - axis:
            return False
        for i in range(view.rank):
            if record_length(layout, axis + i, view.shape[i], lengths) < 0:
                return False
        layout.is_uniform = layout.is_uniform and is_copyable(layout, &view)
        return True
    if not layout.depth or (size := get_row_length(source)) < 0:
        return False
    if size == 0 and not is_list_or_tuple(source):
        return False  # No item of it is written, so nothing else would check its other axes.
    if size == 0 and not axis:
        return True
    layout.is_uniform, start = False, size
    if (size := record_length(layout, axis, size, lengths)) < 0:
        return False
    if axis + 1 == layout.depth or not is_list_or_tuple(source):
        return axis + 1 == layout.depth
    start = start - size if layout.pad.truncates_left else 0
    for i in range(start, start + size):
        item = read_item(builder, source, i, axis + 1 + layout.rank - layout.row_rank)
        if not measure_source(layout, builder, item, axis + 1, lengths):
            return False
    PyErr_CheckSignals()
    return True


cdef object read_item(ArrayBuilder* builder, object sequence, Py_ssize_t i, int first_axis):
    cdef PyObject* owned = get_sequence_item(<PyObject*>sequence, i)
    if owned == NULL:
        return NotImplemented
    item = steal_ref(owned)
    if is_list_or_tuple(item) or is_exact_ndarray(item) and not builder.is_record_field:
        return item
    return NotImplemented if builder.is_record_field else read_source(builder, item, first_axis)


cdef list read_rows(ArrayBuilder* builder, Field* field, list rows, bint is_joined):
    """Return `rows` with each other library's array replaced by what its adapter returns."""
    cdef Py_ssize_t i
    cdef PyObject* item
    cdef list sources = rows
    for i in range(len(rows)):
        item = get_sequence_items(<PyObject*>rows)[i]
        if type(<object>item) is list or is_exact_ndarray(<object>item):
            continue
        if (row := <object>item) is None:
            source = () if field.allows_null_rows and field.method != STACKED else NotImplemented
        elif type(row) is tuple:
            source = row if field.is_ragged else NotImplemented
        else:
            source = read_source(builder, row, not is_joined)
        if source is NotImplemented:
            return None
        if source is not row:
            sources = rows.copy() if sources is rows else sources
            sources[i] = source
    return sources


cdef RowLayout measure_values(Call call, Field* field, ArrayBuilder* builder, list rows):
    cdef cnp.npy_intp[MAX_RANK] shape
    cdef cnp.npy_intp[MAX_ROW_RANK] row_shape
    cdef int rank, row_rank = 0, code = INFERRED
    cdef Py_ssize_t i, size
    cdef Py_ssize_t* lengths
    cdef PyObject* item
    cdef bint is_joined = call.options.operation == CONCAT or field.method == PACKED
    builder.joined_axis = 0 if is_joined else -1
    builder.is_record_field = not field.is_ragged
    if (rows := read_rows(builder, field, rows, is_joined)) is None:
        return None
    for row in rows:
        if get_row_length(row) <= 0:
            continue
        if type(row) is list and field.method != STACKED and is_exact_ndarray((<list>row)[0]):
            builder.is_record_field = False  # A pad for all fields makes a list of arrays one.
        rank = 0
        if (code := measure_value(builder, row, shape, &rank)) == UNKNOWN or rank > MAX_ROW_RANK:
            return None
        if rank > row_rank or code != INFERRED:
            row_rank = rank
            memcpy(row_shape, shape, rank * sizeof(cnp.npy_intp))
        if code != INFERRED:
            break
    cdef RowLayout layout = create_layout(call, field, len(rows), row_shape, row_rank, code)
    if layout is None:
        return None
    layout.rows = rows
    layout.is_uniform = code > BOOL and get_result_code(call, field, code) == code
    layout.has_vectors, layout.vector_type_number = layout.row_rank == layout.depth == 1, -1
    if layout.has_vectors and layout.is_uniform:
        layout.vector_type_number = (<cnp.dtype>get_dtype(code)).type_num
    for i in range(layout.row_count):
        item = get_sequence_items(<PyObject*>rows)[i]  # Only this call refers to `rows`.
        lengths = layout.lengths + i * layout.axis_count
        if layout.has_vectors and type(<object>item) is list:
            size = get_sequence_length(item)
            layout.is_uniform = layout.is_uniform and not size
        elif (size := get_vector_length(item, layout.vector_type_number)) < 0:
            if not measure_source(layout, builder, <object>item, 0, lengths):
                return None
            continue
        if record_length(layout, 0, size, lengths) < 0:
            return None
    return layout


cdef inline int get_result_code(Call call, Field* field, int source_code) noexcept:
    if field.dtype_code != INFERRED:
        return field.dtype_code
    cdef int float_code = call.options.float_code
    return float_code if float_code != INFERRED and is_float_code(source_code) else source_code


cdef RowLayout measure_column(Call call, Field* field, object column):
    """Return the layout of a `ListArray` that has contiguous values of a core dtype."""
    cdef Py_ssize_t i
    values, offsets = column.values, column.offsets
    values = values.values if type(values) is NullableArray else values
    if not (is_exact_ndarray(values) and cnp.PyArray_ISCARRAY_RO(values) and len(values)):
        return None
    if column.null_mask is not None and not field.allows_null_rows or field.method == STACKED:
        return None
    cdef int code = get_array_code(values), rank = cnp.PyArray_NDIM(values)
    cdef RowLayout layout = create_layout(
        call, field, len(offsets) - 1, cnp.PyArray_DIMS(values), rank, code
    )
    if layout is None or layout.depth != 1 or code == UNKNOWN:
        return None
    if not (cnp.PyArray_ISCARRAY_RO(<cnp.ndarray?>offsets) and cnp.PyArray_ITEMSIZE(offsets) == 8):
        return None
    cdef cnp.int64_t* bounds = <cnp.int64_t*>cnp.PyArray_DATA(offsets)
    if bounds[0] < 0 or bounds[layout.row_count] > len(values):
        return None
    for i in range(layout.row_count):
        if record_length(layout, 0, bounds[i + 1] - bounds[i], layout.lengths + i) < 0:
            return None
    layout.values, layout.offsets = values, offsets
    layout.is_uniform = (
        values is column.values and code > BOOL and get_result_code(call, field, code) == code
    )
    return layout


cdef RowLayout measure_field(Call call, Field* field, ArrayBuilder* builder, object rows):
    if type(rows) is list:
        return measure_values(call, field, builder, <list>rows)
    return measure_column(call, field, rows) if type(rows) is ListArray else None


cdef list measure_rows(Call call, Field* field, object rows):
    """Return the greatest length of `rows` on each axis of the field's `Pad`."""
    cdef ArrayBuilder builder
    cdef RowLayout layout
    if call.options.operation == CONCAT and call.options.axis:
        return None
    init_builder(&builder, call.build_context, INFERRED, INFERRED, <object>field.missing)
    try:
        if (layout := measure_field(call, field, &builder, rows)) is None or layout.pad is None:
            return None
        return [layout.longest[i] for i in range(layout.pad.axis_count)]
    finally:
        free_builder(&builder)


cdef bint set_sizes(RowLayout layout, list group_lengths) except -1:
    """Complete the shape of `layout`. Return whether the array has elements, and some are real."""
    cdef Py_ssize_t row, size, total = 0
    cdef int i, axis
    for axis in range(layout.is_joined, layout.depth):
        if (i := layout.axis_indices[axis]) >= 0:
            if not layout.longest[i]:
                return False  # The pad value then decides the dtype.
            size = layout.longest[i] if group_lengths is None else group_lengths[i]
            size = max(size, layout.longest[i])
            if size > PY_SSIZE_T_MAX // 2:
                return False
            size = (size + layout.pad.multiples[i] - 1) // layout.pad.multiples[i]
            size *= layout.pad.multiples[i]
            layout.sizes[axis] = size if layout.pad.lengths[i] < 0 else layout.pad.lengths[i]
    if layout.is_joined:
        for row in range(1, layout.row_count + 1):
            if (size := layout.lengths[row * layout.axis_count - 1]) > PY_SSIZE_T_MAX - total:
                return False
            total += size
        layout.shape[0] = total
    if not 0 < multiply_sizes(layout.shape, layout.rank) < PY_SSIZE_T_MAX // 16:
        return False
    size = 1
    for axis in reversed(range(layout.row_rank)):
        layout.item_sizes[axis], size = size, size * layout.sizes[axis]
    return True
