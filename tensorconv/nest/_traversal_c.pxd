from cpython.object cimport PyObject

from tensorconv._cpython cimport RefStack
from tensorconv.nest._classify_c cimport MAX_DEPTH, KindCache

cdef enum:
    FIRST_CHECKPOINT = 262144  # The visited count at the first call of `check_expansion`.
    POLL_INTERVAL = 16384  # The number of visited values between checks for signals.


cdef struct Key:
    PyObject* key  # Borrowed from the node's template, or from the owner of the node.
    Py_ssize_t position  # The index in the dict table: a hint for other dicts with these keys.


cdef struct Node:
    int kind
    Py_ssize_t arity
    Py_ssize_t leaves_before  # The number of leaves between the previous node and this one.
    Py_ssize_t first_key  # The index in `Nodes.keys`, if `has_keys(kind)`.
    # Borrowed from the builder or the `TreeDefBase` that owns the node.
    PyObject* handler
    PyObject* cls
    PyObject* metadata  # May be `None` if `has_keys(kind)`; `get_metadata` then creates it.
    PyObject* template


cdef struct Nodes:
    Node* items  # In pre-order.
    Py_ssize_t size
    Key* keys  # The sorted keys of each node that has keys.
    Py_ssize_t key_count
    Py_ssize_t num_leaves


cdef struct TreeDefBuilder:
    Nodes nodes
    Py_ssize_t capacity
    Py_ssize_t key_capacity
    RefStack owned  # The objects that the nodes borrow.
    Node local[16]  # The initial storage, which avoids allocation for small structures.
    Key local_keys[32]


cdef struct ExpansionGuard:
    Py_ssize_t visited_count
    Py_ssize_t next_poll  # The visited count at which `poll_guard` is called.
    Py_ssize_t checkpoint  # The visited count at which it calls `check_expansion`.


cdef int poll_guard(ExpansionGuard* guard, RefStack* ancestors, int mode, object is_leaf) except -1


cdef inline ExpansionGuard init_expansion_guard() noexcept:
    return ExpansionGuard(0, POLL_INTERVAL, FIRST_CHECKPOINT)


cdef inline int count_visited(
    ExpansionGuard* guard, Py_ssize_t count, RefStack* ancestors, int mode, object is_leaf
) except -1:
    """Add `count` visited values. Handle signals, and raise if the structure is too large."""
    guard.visited_count += count
    if guard.visited_count > guard.next_poll:
        poll_guard(guard, ancestors, mode, is_leaf)
    return 0


cdef inline bint is_within_depth_limit(RefStack* ancestors) noexcept:
    """Check the depth of the last ancestor. A cycle is detected at every 16th level."""
    cdef Py_ssize_t i, depth = ancestors.size - 1
    if depth & 15 == 0:
        for i in range(depth):
            if ancestors.items[i] == ancestors.items[depth]:
                return False
    return depth < MAX_DEPTH


cdef void init_treedef_builder(TreeDefBuilder* builder) noexcept
cdef void free_treedef_builder(TreeDefBuilder* builder) noexcept
cdef PyObject* retain_object(TreeDefBuilder* builder, object value) except NULL
cdef Node* add_node(TreeDefBuilder* builder) except NULL
cdef int add_keys(TreeDefBuilder* builder, object keys) except -1
cdef object get_metadata(Nodes* nodes, Node* node)
cdef object get_node(Nodes* nodes, Node* node)
cdef bint has_instance_attributes(object value, tuple ignored) except -1
cdef object get_mapping_items(object value, int kind, object handler)
cdef int push_items(object sequence, RefStack* pending) except -1
cdef object push_children(object value, int kind, object handler, RefStack* pending)
cdef bint open_node(
    object value, int kind, int mode, KindCache* kinds, RefStack* pending, TreeDefBuilder* builder
) except -1
cdef int traverse_structure(
    object structure, int mode, object is_leaf, RefStack* leaves, TreeDefBuilder* builder
) except -1
