from tensorconv._cpython cimport RefStack
from tensorconv.nest._traversal_c cimport Node, Nodes, TreeDefBuilder


cdef class TreeDefBase:
    cdef Nodes nodes
    cdef tuple owned  # The objects that the nodes borrow.
    cdef Py_hash_t hash  # 0 until it is computed.


cdef TreeDefBase create_treedef(object cls, TreeDefBuilder* builder)
cdef list list_nodes(Nodes* nodes, Py_ssize_t count)
cdef object unflatten_nodes(Nodes* nodes, RefStack* leaves, bint consumes_templates)
cdef int push_child_keys(Nodes* nodes, Node* node, RefStack* pending) except -1
cdef int push_path_results(
    Nodes* nodes, RefStack* results, object func, RefStack* cells, Py_ssize_t column_count
) except -1
cdef int push_paths(Nodes* nodes, RefStack* paths) except -1
