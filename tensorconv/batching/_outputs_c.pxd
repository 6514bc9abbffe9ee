from tensorconv._cpython cimport RefStack
from tensorconv.batching._lookup_c cimport Call


cdef object finish_batch(Call call, RefStack* outputs, object owned)
