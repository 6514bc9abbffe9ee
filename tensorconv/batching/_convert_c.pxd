from tensorconv._cpython cimport RefStack
from tensorconv.batching._lookup_c cimport Call


cdef object convert_structure(Call call, object structure, RefStack* leaves)
