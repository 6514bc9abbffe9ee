from tensorconv.batching._layout_c cimport RowLayout
from tensorconv.batching._lookup_c cimport Call

cdef enum:
    MIN_DEFERRED_BYTES = 1 << 15  # A smaller field is built first, and then copied to its target.


cdef object write_rows(Call call, Py_ssize_t index, object rows)
cdef object create_array(RowLayout layout)
cdef int copy_rows(RowLayout layout, char* target, bint is_zeroed) except -1
cdef bint overlaps_rows(RowLayout layout, list buffers) except -1
