cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject

from tensorconv._ndarray cimport is_exact_ndarray
from tensorconv.batching._lookup_c cimport MAX_ROW_RANK, Call, CompiledPad, Field
from tensorconv.conversion._builder_c cimport ArrayBuilder
from tensorconv.conversion._cast_c cimport ArrayView, get_itemsize


@cython.final
@cython.no_gc
cdef class RowLayout:
    # Where the rows of one field go in its array. If `is_uniform`, writing them cannot fail, so
    # the layout can stand for the array until its memory is known.
    cdef list rows  # Or `None` for a list column, which has `values` and `offsets`.
    cdef cnp.ndarray values, offsets
    cdef CompiledPad pad
    cdef Py_ssize_t row_count
    cdef bint is_joined  # The rows' first axis is the array's first axis.
    cdef bint is_uniform  # All rows are arrays of the result's dtype, contiguous from `depth - 1`.
    cdef bint allows_flat_empty  # An empty 1-D array is an empty row of any rank.
    cdef int dtype_code  # That of the first row that has a number.
    cdef int rank  # Of the array.
    cdef int row_rank
    cdef int depth  # One more than the last axis of a row that is padded or joined.
    cdef int axis_count  # The padded axes, and then the joined axis.
    cdef int[MAX_ROW_RANK] axis_indices  # For each axis of a row: its index among those, or -1.
    cdef cnp.npy_intp[MAX_ROW_RANK + 1] shape  # Of the array.
    cdef cnp.npy_intp* sizes  # The part of `shape` that corresponds to the axes of a row.
    cdef Py_ssize_t[MAX_ROW_RANK] item_sizes  # For each axis of a row: the elements per index.
    cdef Py_ssize_t[MAX_ROW_RANK] longest
    cdef Py_ssize_t* lengths  # Owned. For each row, its `axis_count` lengths after truncation.
    cdef bint has_vectors  # Whether a row has one axis, which is padded or joined.
    cdef int vector_type_number  # That of `dtype_code` if `has_vectors` and `is_uniform`, or -1.
    cdef object pad_element  # The pad value as a 0-d array of the result's dtype, if `is_uniform`.


cdef object read_item(ArrayBuilder* builder, object sequence, Py_ssize_t i, int first_axis)
cdef RowLayout measure_field(Call call, Field* field, ArrayBuilder* builder, object rows)
cdef list measure_rows(Call call, Field* field, object rows)
cdef bint set_sizes(RowLayout layout, list group_lengths) except -1


cdef inline Py_ssize_t get_vector_length(PyObject* row, int type_number) noexcept:
    """Return the length of a native, contiguous 1-D ndarray of `type_number`, or else -1."""
    if not is_exact_ndarray(<object>row) or cnp.PyArray_TYPE(<cnp.ndarray>row) != type_number:
        return -1
    if cnp.PyArray_NDIM(<cnp.ndarray>row) != 1 or not cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>row):
        return -1
    return cnp.PyArray_DIM(<cnp.ndarray>row, 0)


cdef inline bint is_flat_empty(RowLayout layout, ArrayView* view) noexcept:
    return view.rank == 1 and view.shape[0] == 0 and layout.allows_flat_empty


cdef inline bint is_copyable(RowLayout layout, ArrayView* view) noexcept:
    """Return whether `copy_box` can write `view`, which has the rank of a row."""
    cdef Py_ssize_t stride = get_itemsize(layout.dtype_code)
    cdef int axis
    if view.dtype_code != layout.dtype_code or view.is_swapped:
        return False
    for axis in reversed(range(max(layout.depth - 1, 0), view.rank)):
        if view.strides[axis] != stride and view.shape[axis] > 1:
            return False
        stride *= view.shape[axis]
    return True
