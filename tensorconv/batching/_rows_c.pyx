"""Padding, packing and concatenating the rows of one field.

A function returns `None` or false if the field needs `finish_field`.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memchr, memcpy, memset

from tensorconv._cpython cimport get_sequence_items, get_sequence_length, is_list_or_tuple, new_ref
from tensorconv._ndarray cimport multiply_sizes
from tensorconv.batching._boxes cimport (
    PATTERN_BYTES, Box, BoxQueue, BoxTarget, fill_padding, flush_boxes, init_box_queue, pad_line,
    submit_box,
)
from tensorconv.batching._derived_c cimport store_derived_arrays
from tensorconv.batching._layout_c cimport (
    get_vector_length, is_copyable, is_flat_empty, measure_field, read_item, set_sizes,
)
from tensorconv.batching._lookup_c cimport CONCAT, MAX_ROW_RANK, Field, get_field
from tensorconv.conversion._builder_c cimport (
    ArrayBuilder, allocate_array, finish_array, free_builder, init_builder, record_dtype,
    set_pad_value, write_buffer, write_masked, write_padding, write_view,
)
from tensorconv.conversion._cast_c cimport (
    INFERRED, INT64, NOGIL_BYTES, UNKNOWN, ArrayView, get_array_code, get_dtype, get_itemsize,
    new_array,
)
from tensorconv.conversion._items cimport read_ints
from tensorconv.conversion._kernels cimport repeat_element
from tensorconv.conversion._promote_c cimport promote_builtin
from tensorconv.conversion._reader_c cimport write_items, write_value
from tensorconv.conversion._sources_c cimport get_array_view, get_row_length

from tensorconv.nest._diagnostics import make_mutation_error

cdef extern from "numpy/arrayobject.h":
    """
    #define tc_new_zeros(rank, shape, dtype) PyArray_Zeros(rank, shape, (PyArray_Descr *)(dtype), 0)
    """
    # It steals the reference to the dtype.
    object new_zeros "tc_new_zeros"(int, cnp.npy_intp*, PyObject*)

cnp.import_array()

cdef enum:
    MIN_FRESH_PAGE_BYTES = 1 << 25  # The allocator maps zeroed pages for so large an array.
    CLEARED_BLOCK_BYTES = 1 << 15  # It stays in the cache until its rows are copied.
    MAX_SHORT_LINE_BYTES = 128


cdef object write_rows(Call call, Py_ssize_t index, object rows):
    """Return the array of the field at `index`, or a `RowLayout` that stands for it.

    `rows` is a list of row values, or a `ListArray`.
    """
    cdef Field* field = get_field(call, index)
    cdef ArrayBuilder builder
    cdef RowLayout layout
    if field.dtype_code == UNKNOWN or call.options.float_code == UNKNOWN:
        return None
    init_builder(
        &builder, call.build_context, field.dtype_code, call.options.float_code,
        <object>field.missing,
    )
    try:
        if (layout := measure_field(call, field, &builder, rows)) is None:
            return None
        lengths = None if field.group_index < 0 else call.group_lengths.get(field.group_index)
        if not set_sizes(layout, lengths):
            return None
        if layout.is_uniform and cast_pad_value(layout):
            is_deferred = field.buffer_index >= 0 or call.allocate is not None
            is_deferred = is_deferred and not call.options.axis and (
                get_byte_count(layout) >= MIN_DEFERRED_BYTES
            )
            array = layout if is_deferred else create_array(layout)
        else:
            array = build_rows(layout, &builder, rows)
        if array is not None and field.has_derived and call.options.operation != CONCAT:
            store_derived_arrays(call, index, layout)
        return array
    except MemoryError:
        return None  # `finish_field` raises it with the shape and the path.
    finally:
        free_builder(&builder)


cdef object build_rows(RowLayout layout, ArrayBuilder* builder, object rows):
    """Write rows that may need a cast or a wider dtype."""
    cdef Py_ssize_t row
    cdef Py_ssize_t* lengths
    cdef PyObject* source
    if layout.pad is not None:
        set_pad_value(builder, layout.pad.value)
    if not allocate_array(builder, layout.dtype_code, layout.shape, layout.rank):
        return None
    if layout.rows is None:
        return finish_array(builder) if write_column(layout, builder, rows) else None
    if layout.has_vectors and layout.dtype_code == INT64:
        # The measured int is written unless it is truncated, so `write_int_list` can start at once.
        if layout.pad is None or not layout.pad.truncates:
            if not record_dtype(builder, INT64):
                return None
            if layout.pad is not None and not write_padding(builder, 0):
                return None
    for row in range(layout.row_count):
        lengths = layout.lengths + row * layout.axis_count
        source = get_sequence_items(<PyObject*>layout.rows)[row]
        if not (layout.has_vectors and write_int_list(layout, builder, source, lengths[0])):
            if not write_source(layout, builder, <object>source, 0, lengths):
                return None
        if row & 0xFF == 0xFF:
            PyErr_CheckSignals()
    return finish_array(builder)


cdef inline bint write_int_list(
    RowLayout layout, ArrayBuilder* builder, PyObject* row, Py_ssize_t length
) noexcept:
    """Write a list of `length` ints to an int64 array, or return false and write nothing."""
    cdef Py_ssize_t padding_count = get_padding_count(layout, 0, length)
    cdef int64_t* start = <int64_t*>builder.cursor
    cdef int64_t* target = start + padding_count if padding_count and layout.pad.is_left else start
    if builder.dtype_code != INT64 or not builder.seen_dtypes >> INT64 & 1:
        return False
    if padding_count and (not builder.padding.is_cast or builder.padding.is_deferred):
        return False
    if type(<object>row) is not list or not length:
        return False
    with cython.critical_section(<object>row):
        if get_sequence_length(row) != length:
            return False
        if type(<object>get_sequence_items(row)[0]) is not int:
            return False
        if read_ints(get_sequence_items(row), length, target) != length:
            return False
    target = target + length if target == start else start
    if padding_count and builder.padding.element[0]:
        repeat_element(<char*>target, padding_count, builder.padding.element, 8)
    elif padding_count:
        memset(target, 0, 8 * padding_count)
    builder.cursor = <char*>(start + length + padding_count)
    return True


cdef bint write_column(RowLayout layout, ArrayBuilder* builder, object column) except -1:
    """Write the rows of a `ListArray`, which `measure_column` has checked."""
    cdef bint has_nulls = (items := column.values) is not layout.values
    cdef uint8_t* nulls = <uint8_t*>cnp.PyArray_DATA(items.null_mask) if has_nulls else NULL
    cdef cnp.int64_t* bounds = <cnp.int64_t*>cnp.PyArray_DATA(layout.offsets)
    cdef Py_ssize_t row, start, length, padding, item_size = layout.item_sizes[0]
    if layout.is_joined:
        start = bounds[0] * item_size
        return write_span(builder, layout, nulls, start, layout.shape[0] * item_size)
    for row in range(layout.row_count):
        length = layout.lengths[row]
        start = bounds[row + 1] - length if layout.pad.truncates_left else bounds[row]
        padding = (layout.sizes[0] - length) * item_size
        if not (
            (not layout.pad.is_left or write_padding(builder, padding))
            and write_span(builder, layout, nulls, start * item_size, length * item_size)
            and (layout.pad.is_left or write_padding(builder, padding))
        ):
            return False
    return True


cdef inline bint write_span(
    ArrayBuilder* builder, RowLayout layout, uint8_t* nulls, Py_ssize_t start, Py_ssize_t count
) except -1:
    cdef char* data = cnp.PyArray_BYTES(layout.values) + start * get_itemsize(layout.dtype_code)
    if nulls != NULL and memchr(nulls + start, 1, count) != NULL:
        return write_masked(builder, layout.dtype_code, data, nulls + start, count)
    return write_buffer(builder, layout.dtype_code, data, count)


cdef inline Py_ssize_t get_kept_count(
    RowLayout layout, int axis, Py_ssize_t size, Py_ssize_t* lengths
) noexcept:
    """Return how many of `size` items on `axis` are written, or -1 if that was not measured."""
    cdef int i = layout.axis_indices[axis]
    if i < 0 or layout.is_joined and not axis:
        return size if size == (layout.sizes[axis] if i < 0 else lengths[i]) else -1
    size = min(size, layout.pad.limits[i])
    # Sizes may differ within a row only if every outer axis is padded, and so is in the mask.
    if size == lengths[i] or size < lengths[i] and axis and layout.axis_count == layout.depth:
        return size if size == lengths[i] or not layout.is_joined else -1
    return -1


cdef inline Py_ssize_t get_padding_count(RowLayout layout, int axis, Py_ssize_t kept) noexcept:
    """Return the elements of padding beside `kept` items on `axis`."""
    if layout.is_joined and not axis:
        return 0
    return (layout.sizes[axis] - kept) * layout.item_sizes[axis]


cdef bint write_source(
    RowLayout layout, ArrayBuilder* builder, object source, int axis, Py_ssize_t* lengths
) except -1:
    cdef ArrayView view
    cdef cnp.npy_intp[MAX_ROW_RANK] shape
    cdef Py_ssize_t i, start, size = get_row_length(source)
    cdef int inner_rank = layout.row_rank - axis - 1
    if not layout.depth:
        return write_value(builder, source, layout.sizes, layout.row_rank)
    i = layout.axis_indices[0]
    if size == 0 and not axis and (i < 0 or not lengths[i]):
        return layout.is_joined or write_padding(builder, get_padding_count(layout, 0, 0))
    cdef Py_ssize_t kept = -1 if size < 0 else get_kept_count(layout, axis, size, lengths)
    cdef Py_ssize_t padding = get_padding_count(layout, axis, kept)
    cdef bint is_left = padding and layout.pad.is_left, is_written = True
    if kept < 0 or is_left and not write_padding(builder, padding):
        return False
    start = size - kept if size > kept and layout.pad.truncates_left else 0
    if is_list_or_tuple(source) and axis + 1 == layout.depth:
        is_written = write_items(
            builder, source, start, start + kept, layout.sizes + axis + 1, inner_rank
        )
    elif is_list_or_tuple(source):
        for i in range(start, start + kept):
            item = read_item(builder, source, i, axis + 1 + layout.rank - layout.row_rank)
            if not write_source(layout, builder, item, axis + 1, lengths):
                return False
    elif axis + 1 == layout.depth and kept == size and kept:
        memcpy(shape, layout.sizes + axis, (inner_rank + 1) * sizeof(cnp.npy_intp))
        shape[0] = kept
        is_written = write_value(builder, source, shape, inner_rank + 1)
    elif kept:
        is_written = get_array_view(source, &view) and trim_view(layout, &view, axis, lengths) and (
            write_box(layout, builder, &view, view.data, 0, axis)
        )
    return is_written and (is_left or not padding or write_padding(builder, padding))


cdef bint trim_view(RowLayout layout, ArrayView* view, int axis, Py_ssize_t* lengths) noexcept:
    """Truncate `view`, the part of a row from `axis` on. Return whether it fits the layout."""
    cdef Py_ssize_t kept
    cdef int i
    if view.rank != layout.row_rank - axis:
        return False
    for i in range(view.rank):
        if (kept := get_kept_count(layout, axis + i, view.shape[i], lengths)) < 0:
            return False
        if kept < view.shape[i] and layout.pad.truncates_left:
            view.data += (view.shape[i] - kept) * view.strides[i]
        view.shape[i] = kept
    return True


cdef bint write_box(
    RowLayout layout, ArrayBuilder* builder, ArrayView* view, char* data, int view_axis, int axis
) except -1:
    """Write the items of `view` on `view_axis`, each with its padding on the axes after `axis`."""
    cdef Py_ssize_t i, padding
    cdef char* item
    if axis + 1 == layout.depth:
        return write_view(builder, view, data, view_axis)
    padding = get_padding_count(layout, axis + 1, view.shape[view_axis + 1])
    for i in range(view.shape[view_axis]):
        item = data + i * view.strides[view_axis]
        if not (
            (not layout.pad.is_left or write_padding(builder, padding))
            and write_box(layout, builder, view, item, view_axis + 1, axis + 1)
            and (layout.pad.is_left or write_padding(builder, padding))
        ):
            return False
    return True


cdef inline Py_ssize_t get_byte_count(RowLayout layout) noexcept:
    return multiply_sizes(layout.shape, layout.rank) * get_itemsize(layout.dtype_code)


cdef bint cast_pad_value(RowLayout layout) except -1:
    """Set `layout.pad_element`, and return whether the pad value fits the dtype of the rows."""
    if layout.pad is None:
        return True
    element = (<list>layout.pad.element_cache)[0]
    if element is None or get_array_code(element) != layout.dtype_code:
        element = promote_builtin(layout.pad.value, layout.dtype_code, INFERRED)
        (<list>layout.pad.element_cache)[0] = element
    layout.pad_element = element
    return element is not None


cdef inline bint has_zero_padding(RowLayout layout) noexcept:
    cdef uint64_t[2] bits = [0, 0]
    if layout.pad is None:
        return False
    memcpy(bits, cnp.PyArray_DATA(<cnp.ndarray>layout.pad_element), get_itemsize(layout.dtype_code))
    return not bits[0] | bits[1]


cdef object create_array(RowLayout layout):
    """Return a new array with the rows of a uniform `layout`."""
    cdef bint is_zeroed = get_byte_count(layout) >= MIN_FRESH_PAGE_BYTES
    is_zeroed = is_zeroed and has_zero_padding(layout)
    if is_zeroed:
        dtype = get_dtype(layout.dtype_code)
        array = new_zeros(layout.rank, layout.shape, new_ref(<PyObject*>dtype))
    else:
        array = new_array(layout.dtype_code, layout.rank, layout.shape)
    copy_rows(layout, cnp.PyArray_BYTES(<cnp.ndarray>array), is_zeroed)
    return array


cdef void copy_column(RowLayout layout, BoxTarget* box_target, char* target) noexcept nogil:
    cdef cnp.int64_t* bounds = <cnp.int64_t*>cnp.PyArray_DATA(layout.offsets)
    cdef char* values = cnp.PyArray_BYTES(layout.values)
    cdef Py_ssize_t row, start, used, step = box_target.steps[0], size = layout.sizes[0] * step
    if layout.is_joined:
        memcpy(target, values + bounds[0] * step, size)
        return
    for row in range(layout.row_count):
        used = layout.lengths[row] * step
        start = bounds[row + 1] * step - used if layout.pad.truncates_left else bounds[row] * step
        memcpy(pad_line(box_target, target, used, size - used), values + start, used)
        target += size


cdef inline bint copy_vectors(
    RowLayout layout, BoxTarget* box_target, char* target, Py_ssize_t row_bytes
) noexcept:
    """Write a small padded array, or return false if a row is no untruncated 1-D ndarray."""
    cdef PyObject** rows = get_sequence_items(<PyObject*>layout.rows)
    cdef Py_ssize_t i, used, itemsize = box_target.steps[0]
    fill_padding(box_target, target, row_bytes * layout.row_count)
    for i in range(layout.row_count):
        if get_vector_length(rows[i], layout.vector_type_number) != layout.lengths[i]:
            return False
        used = layout.lengths[i] * itemsize
        source = cnp.PyArray_DATA(<cnp.ndarray>rows[i])
        memcpy(target + i * row_bytes + (row_bytes - used) * box_target.is_left, source, used)
    return True


cdef bint has_short_runs(RowLayout layout) noexcept:
    """Return whether clearing whole blocks is faster than clearing each run of padding."""
    cdef Py_ssize_t row, item_count = 0, axis = layout.depth - 1
    cdef Py_ssize_t line_bytes = layout.sizes[axis] * layout.item_sizes[axis]
    line_bytes *= get_itemsize(layout.dtype_code)
    if line_bytes <= MAX_SHORT_LINE_BYTES or axis or line_bytes >= NOGIL_BYTES:
        return line_bytes <= MAX_SHORT_LINE_BYTES
    for row in range(layout.row_count):
        item_count += layout.lengths[row]
    return 2 * item_count < layout.row_count * layout.sizes[0]


cdef int copy_rows(RowLayout layout, char* target, bint is_zeroed) except -1:
    """Write the rows of a uniform `layout`, with their padding, to the array at `target`."""
    cdef ArrayView view
    cdef BoxTarget box_target
    cdef BoxQueue queue
    cdef Box* box
    cdef Py_ssize_t i, size, used, itemsize = get_itemsize(layout.dtype_code)
    cdef Py_ssize_t* lengths
    cdef PyObject* item
    cdef int axis
    box_target.depth, box_target.is_zeroed = max(layout.depth, 1), is_zeroed
    box_target.is_left = layout.pad is not None and layout.pad.is_left
    box_target.is_zero = has_zero_padding(layout)
    for i in range(0 if layout.pad is None or box_target.is_zero else PATTERN_BYTES // itemsize):
        memcpy(box_target.pattern + i * itemsize, cnp.PyArray_DATA(layout.pad_element), itemsize)
    for axis in range(layout.row_rank):
        box_target.steps[axis] = layout.item_sizes[axis] * itemsize
    if layout.rows is None:
        if get_byte_count(layout) < NOGIL_BYTES:
            copy_column(layout, &box_target, target)
        else:
            with nogil:
                copy_column(layout, &box_target, target)
        return 0
    init_box_queue(&queue, &box_target)
    size = layout.sizes[0] * itemsize
    if layout.has_vectors and not layout.is_joined and size * layout.row_count < NOGIL_BYTES:
        if copy_vectors(layout, &box_target, target, size):
            return 0
    cdef char* end = target + get_byte_count(layout)
    cdef char* cleared_end = end
    if box_target.is_zero and not is_zeroed and has_short_runs(layout):
        cleared_end, box_target.is_zeroed = target, True
    for i in range(layout.row_count):
        item = get_sequence_items(<PyObject*>layout.rows)[i]
        lengths = layout.lengths + i * layout.axis_count
        size = lengths[layout.axis_count - 1] if layout.is_joined else layout.sizes[0]
        size *= box_target.steps[0]
        if target + size > cleared_end:
            used = min(max(target + size - cleared_end, CLEARED_BLOCK_BYTES), end - cleared_end)
            memset(cleared_end, 0, used)
            cleared_end += used
        if size < NOGIL_BYTES and layout.has_vectors and (
            get_vector_length(item, layout.vector_type_number) == lengths[0]
        ):
            used = lengths[0] * itemsize
            source = cnp.PyArray_DATA(<cnp.ndarray>item)
            memcpy(pad_line(&box_target, target, used, size - used), source, used)
        elif is_list_or_tuple(row := <object>item) or size == 0 or (
            (is_array := get_array_view(row, &view)) and is_flat_empty(layout, &view)
        ):
            fill_padding(&box_target, target, size)
        elif is_array and trim_view(layout, &view, 0, lengths) and is_copyable(layout, &view):
            box = &queue.boxes[queue.count]
            box.source, box.target = view.data, target
            for axis in range(box_target.depth):
                box.shape[axis], box.strides[axis] = view.shape[axis], view.strides[axis]
                box.padding_bytes[axis] = get_padding_count(layout, axis, view.shape[axis])
                box.padding_bytes[axis] *= itemsize
            submit_box(&queue, size)
        else:
            raise make_mutation_error()
        target += size
    flush_boxes(&queue)
    return 0


cdef bint overlaps_rows(RowLayout layout, list buffers) except -1:
    """Return whether a row of a uniform `layout` may share memory with one of `buffers`."""
    cdef ArrayView view
    cdef char* start
    cdef char* end
    cdef int axis
    for row in [layout.values] if layout.rows is None else layout.rows:
        if is_list_or_tuple(row) or not get_array_view(row, &view):
            continue
        start, end = view.data, view.data + get_itemsize(view.dtype_code)
        for axis in range(view.rank):
            start += min(view.strides[axis], 0) * (view.shape[axis] - 1)
            end += max(view.strides[axis], 0) * (view.shape[axis] - 1)
        for _, target in buffers:
            if start < cnp.PyArray_BYTES(target) + cnp.PyArray_NBYTES(target):
                if cnp.PyArray_BYTES(target) < end:
                    return True
    return False
