"""The arrays that describe ragged rows: masks, lengths, offsets, positions and segments."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX
from libc.string cimport memcmp, memset

from tensorconv._cpython cimport is_list_or_tuple
from tensorconv.batching._lookup_c cimport MAX_ROW_RANK, Field, get_field
from tensorconv.conversion._cast_c cimport BOOL, INT32, INT64, new_array

from tensorconv.batching import _plan

cnp.import_array()

cdef int MASK = _plan.MASK, OFFSETS = _plan.OFFSETS, POSITIONS = _plan.POSITIONS


cdef int store_derived_arrays(Call call, Py_ssize_t index, RowLayout layout) except -1:
    """Store the mask and lengths, or the offsets, positions and segments, of a field."""
    cdef Field* field = get_field(call, index)
    cdef Py_ssize_t derived_index
    cdef int kind
    for kind in range(3):
        if (derived_index := field.derived_indices[kind]) < 0:
            continue
        if layout.is_joined:
            array = make_offsets(layout) if kind == OFFSETS else make_item_indices(layout, kind)
        else:
            array = make_mask(layout) if kind == MASK else make_lengths(layout)
        if (previous := call.derived_arrays[derived_index]) is None:
            call.derived_arrays[derived_index] = index, array
        elif not have_same_bytes(previous[1], array):
            call.get_context().store_derived(index, kind, array.view)
    return 0


cdef inline bint have_same_bytes(cnp.ndarray first, cnp.ndarray second) noexcept:
    if not (cnp.PyArray_SAMESHAPE(first, second) and cnp.PyArray_EquivArrTypes(first, second)):
        return False
    return not memcmp(cnp.PyArray_DATA(first), cnp.PyArray_DATA(second), cnp.PyArray_NBYTES(first))


cdef struct MaskAxes:
    int count
    bint is_left
    int[MAX_ROW_RANK] indices  # For each axis of the mask after the first: its index in `lengths`.
    cnp.npy_intp* sizes
    cnp.npy_intp* strides


cdef object make_mask(RowLayout layout):
    cdef cnp.npy_intp[MAX_ROW_RANK + 1] shape
    cdef MaskAxes axes
    cdef Py_ssize_t row
    cdef int axis
    shape[0], axes.count, axes.is_left = layout.row_count, 0, layout.pad.is_left
    for axis in range(layout.depth):
        if layout.axis_indices[axis] >= 0:
            axes.indices[axes.count] = layout.axis_indices[axis]
            axes.count += 1
            shape[axes.count] = layout.sizes[axis]
    cdef cnp.ndarray mask = new_array(BOOL, axes.count + 1, shape)
    memset(cnp.PyArray_DATA(mask), 0, cnp.PyArray_NBYTES(mask))
    axes.sizes, axes.strides = shape + 1, cnp.PyArray_STRIDES(mask) + 1
    cdef bint may_be_nested = 1 < layout.depth == axes.count and not layout.is_uniform
    cdef char* target = cnp.PyArray_BYTES(mask)
    cdef Py_ssize_t length, width = shape[1]
    if axes.count == 1:
        for row in range(layout.row_count):
            length = layout.lengths[row]
            memset(target + row * width + (width - length) * axes.is_left, 1, length)
        return mask
    for row in range(layout.row_count):
        target = cnp.PyArray_BYTES(mask) + row * cnp.PyArray_STRIDE(mask, 0)
        if may_be_nested and is_list_or_tuple(layout.rows[row]):
            mark_nested(layout, &axes, layout.rows[row], target, 0)
        else:
            mark_box(&axes, layout.lengths + row * layout.axis_count, target, 0)
    return mask


cdef void mark_box(MaskAxes* axes, Py_ssize_t* lengths, char* target, int axis) noexcept:
    cdef Py_ssize_t i, length = lengths[axes.indices[axis]]
    target += (axes.sizes[axis] - length) * axes.strides[axis] * axes.is_left
    if axis + 1 == axes.count:
        memset(target, 1, length)
    else:
        for i in range(length):
            mark_box(axes, lengths, target + i * axes.strides[axis], axis + 1)


cdef int mark_nested(
    RowLayout layout, MaskAxes* axes, object value, char* target, int axis
) except -1:
    """Mark the items of `value`, whose own items may differ in length."""
    cdef Py_ssize_t i, size = len(value), length = min(size, axes.sizes[axis])
    cdef Py_ssize_t start = size - length if layout.pad.truncates_left else 0
    target += (axes.sizes[axis] - length) * axes.strides[axis] * axes.is_left
    if axis + 1 == axes.count:
        memset(target, 1, length)
    else:
        for i in range(length):
            mark_nested(layout, axes, value[start + i], target + i * axes.strides[axis], axis + 1)
    return 0


cdef object make_lengths(RowLayout layout):
    cdef cnp.npy_intp[2] shape = [layout.row_count, layout.axis_count]
    cdef Py_ssize_t i
    array = new_array(INT64, 1 + layout.pad.has_axis_tuple, shape)
    cdef cnp.int64_t* target = <cnp.int64_t*>cnp.PyArray_DATA(array)
    for i in range(layout.row_count * layout.axis_count):
        target[i] = layout.lengths[i]
    return array


cdef object make_offsets(RowLayout layout):
    cdef cnp.npy_intp size = layout.row_count + 1
    cdef Py_ssize_t row, offset = 0
    cdef bint is_wide = layout.shape[0] > INT32_MAX
    cdef cnp.ndarray array = new_array(INT64 if is_wide else INT32, 1, &size)
    for row in range(size):
        if is_wide:
            (<cnp.int64_t*>cnp.PyArray_DATA(array))[row] = offset
        else:
            (<cnp.int32_t*>cnp.PyArray_DATA(array))[row] = offset
        offset += layout.lengths[row] if row < layout.row_count else 0
    return array


cdef object make_item_indices(RowLayout layout, int kind):
    """Return the position of each packed item within its row, or the index of that row."""
    cdef Py_ssize_t row, i, length
    array = new_array(INT64, 1, layout.shape)
    cdef cnp.int64_t* target = <cnp.int64_t*>cnp.PyArray_DATA(array)
    for row in range(layout.row_count):
        length = layout.lengths[row]
        if kind == POSITIONS:
            for i in range(length):
                target[i] = i
        else:
            for i in range(length):
                target[i] = row
        target += length
    return array
