from cpython.object cimport PyObject

from tensorconv._cpython cimport (
    DictEntry, RefStack, get_dict_entries, get_dict_size, get_type, new_ref, reserve_refs,
)
from tensorconv.nest._classify_c cimport DICT, FROZENDICT
from tensorconv.nest._traversal_c cimport Key, Nodes


cdef inline bint match_flat_dict(Nodes* nodes, PyObject* record, RefStack* values) except -1:
    """The fast path of `match_nodes` for one dict or frozendict node with identical keys.

    Return false, with nothing pushed, if it does not apply. No Python code runs.
    """
    cdef Py_ssize_t i, count = nodes.num_leaves
    cdef Key* keys = nodes.keys
    if nodes.size != 1 or not DICT <= nodes.items[0].kind <= FROZENDICT:
        return False
    if <PyObject*>get_type(record) != nodes.items[0].cls:
        return False
    cdef DictEntry* entries = get_dict_entries(record)
    if entries == NULL or get_dict_size(record) != count:
        return False
    for i in range(count):
        if entries[keys[i].position].key != keys[i].key:
            return False
    reserve_refs(values, count)
    for i in range(count):
        values.items[values.size + i] = new_ref(entries[keys[i].position].value)
    values.size += count
    return True


cdef bint is_same_metadata(object left, object right) except -1
cdef object match_nodes(Nodes* nodes, object structure, int mode, object matcher, RefStack* values)
cpdef check_same_structure(first, second, bint check_types, int mode)
