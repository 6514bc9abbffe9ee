from tensorconv.batching._layout_c cimport RowLayout
from tensorconv.batching._lookup_c cimport Call


cdef int store_derived_arrays(Call call, Py_ssize_t index, RowLayout layout) except -1
