from cpython.object cimport PyObject

from tensorconv._cpython cimport NONE, RefStack, get_sequence_items, new_list
from tensorconv.batching._lookup_c cimport Call


cdef int read_records(Call call, object sequence, RefStack* outputs) except -1


cdef inline list create_none_list(Py_ssize_t count):
    cdef Py_ssize_t i
    cdef list rows = new_list(count)
    for i in range(count):
        get_sequence_items(<PyObject*>rows)[i] = NONE  # It is immortal.
    return rows
