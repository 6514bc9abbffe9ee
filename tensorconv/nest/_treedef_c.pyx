"""The operations on the nodes of a structure. See `_treedef_py.py`."""

cimport cython
from cpython.dict cimport PyDict_Copy
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    NONE, DictEntry, Vectorcall, free_ref_stack, get_dict_entries, get_dict_size, get_ref_count,
    get_sequence_items, get_vectorcall, grow_buffer, init_ref_stack, is_direct_tuple_subclass,
    move_refs, move_refs_to_sequence, new_list, new_ref, new_tuple, new_tuple_subclass, peek_ref,
    pop_ref, push_owned_ref, push_ref, push_sequence_items, release_ref,
    set_attribute, set_dict_item, truncate_refs,
)
from tensorconv.nest._classify_c cimport (
    DICT, FIELDS, FROZENDICT, LIST, NAMEDTUPLE, NONE_NODE, OTHER, REGISTERED, TUPLE, has_keys,
)
from tensorconv.nest._dict_entries cimport is_same_key
from tensorconv.nest._matching_c cimport is_same_metadata, match_flat_dict, match_nodes
from tensorconv.nest._traversal_c cimport (
    Key, add_keys, add_node, free_treedef_builder, get_metadata, get_node,
    init_treedef_builder, retain_object, traverse_structure,
)

from collections import OrderedDict, defaultdict

from tensorconv.nest import _diagnostics
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._comparison import TREEDEF_MATCHER, is_same_node_type

cdef object new_object = object.__new__, new_namedtuple = tuple.__new__
cdef object ordered_dict = OrderedDict, default_dict = defaultdict
cdef object treedef_matcher = TREEDEF_MATCHER


@cython.no_gc_clear  # The nodes borrow from `owned`.
cdef class TreeDefBase:
    def __cinit__(self):
        self.nodes.num_leaves = 1  # A structure with no nodes is one leaf.

    def __dealloc__(self):
        PyMem_Free(self.nodes.items)  # The keys are in the same allocation.

    @property
    def num_leaves(self):
        """The number of leaves."""
        return self.nodes.num_leaves

    def unflatten(self, leaves):
        """Return a structure with these containers and with `leaves`, which is any iterable."""
        cdef RefStack refs
        init_ref_stack(&refs)
        try:
            push_sequence_items(leaves if type(leaves) is list else tuple(leaves), &refs)
            if refs.size != self.nodes.num_leaves:
                is_nested = self.nodes.size > 0
                raise _diagnostics.make_leaf_count_error(self.num_leaves, refs.size, is_nested)
            return unflatten_nodes(&self.nodes, &refs, False)
        finally:
            free_ref_stack(&refs)

    def flatten_up_to(self, structure):
        """Return the values that `structure` has at the paths of the leaves."""
        if type(values := match_to_list(&self.nodes, structure, 0, treedef_matcher)) is not list:
            raise _diagnostics.make_mismatch_error(list_nodes(&self.nodes, self.nodes.size), values)
        return values

    def __eq__(self, other):
        if not isinstance(other, TreeDefBase):
            return NotImplemented
        return are_same_nodes(&self.nodes, &(<TreeDefBase>other).nodes)

    def __hash__(self):
        cdef size_t total = self.nodes.num_leaves
        cdef Py_ssize_t i, j
        cdef Node* node
        if self.hash == 0:
            for i in range(self.nodes.size):
                node = &self.nodes.items[i]
                total = (total * 1000003 + node.arity) * 1000003 + node.leaves_before
                if has_keys(node.kind):
                    for j in range(node.first_key, node.first_key + node.arity):
                        total = total * 1000003 + <size_t>hash(<object>self.nodes.keys[j].key)
                elif node.kind == OTHER and (<object>node.handler).has_keys:
                    for key in <object>node.metadata:  # The proxy of a dict equals the dict.
                        total = total * 1000003 + <size_t>hash(key)
            self.hash = <Py_hash_t>(total >> 1)
        return self.hash


cdef bint are_same_nodes(Nodes* left, Nodes* right) except -1:
    cdef Py_ssize_t i, j
    cdef Node* a
    cdef Node* b
    cdef PyObject* key
    cdef PyObject* other_key
    if left.size != right.size or left.num_leaves != right.num_leaves:
        return False
    for i in range(left.size):
        a, b = &left.items[i], &right.items[i]
        if a.arity != b.arity or a.leaves_before != b.leaves_before:
            return False
        if a.cls != b.cls:
            if a.kind != NAMEDTUPLE or not is_same_node_type(get_node(left, a), get_node(right, b)):
                return False
        if has_keys(a.kind) and has_keys(b.kind):
            for j in range(a.arity):
                key, other_key = left.keys[a.first_key + j].key, right.keys[b.first_key + j].key
                if not (is_same_key(key, other_key) or are_equal(<object>key, <object>other_key)):
                    return False
        elif a.metadata != b.metadata or has_keys(a.kind) or has_keys(b.kind):
            if not is_same_metadata(get_metadata(left, a), get_metadata(right, b)):
                return False
    return True


cdef TreeDefBase create_treedef(object cls, TreeDefBuilder* builder):
    """Return an instance of `cls` with a copy of the nodes. `builder` remains valid."""
    cdef Py_ssize_t i
    cdef tuple owned = new_tuple(builder.owned.size)
    for i in range(builder.owned.size):
        get_sequence_items(<PyObject*>owned)[i] = new_ref(builder.owned.items[i])
    return copy_nodes(cls, &builder.nodes, owned)


cdef TreeDefBase copy_nodes(object cls, Nodes* nodes, tuple owned):
    cdef tuple no_arguments = ()
    cdef TreeDefBase treedef = (<PyTypeObject*>TreeDefBase).tp_new(
        <type>cls, <PyObject*>no_arguments, NULL
    )
    cdef size_t node_bytes = nodes.size * sizeof(Node), key_bytes = nodes.key_count * sizeof(Key)
    cdef char* block = <char*>grow_buffer(
        nodes.items, nodes.items, node_bytes, node_bytes + key_bytes
    )
    memcpy(block + node_bytes, nodes.keys, key_bytes)
    treedef.owned, treedef.nodes = owned, nodes[0]
    treedef.nodes.items, treedef.nodes.keys = <Node*>block, <Key*>(block + node_bytes)
    return treedef


def flatten_structure(cls, structure, int mode, is_leaf):
    cdef RefStack leaves
    cdef TreeDefBuilder builder
    init_ref_stack(&leaves)
    init_treedef_builder(&builder)
    try:
        traverse_structure(structure, mode, is_leaf, &leaves, &builder)
        owned = move_refs_to_sequence(&builder.owned, new_tuple(builder.owned.size))
        treedef = copy_nodes(cls, &builder.nodes, <tuple>owned)
        return move_refs_to_sequence(&leaves, new_list(leaves.size)), treedef
    finally:
        free_ref_stack(&leaves)
        free_treedef_builder(&builder)


def build_treedef(cls, nodes, Py_ssize_t num_leaves):
    cdef TreeDefBuilder builder
    cdef Node* node
    init_treedef_builder(&builder)
    try:
        for handler, node_class, arity, metadata, template, leaves_before in nodes:
            node = add_node(&builder)
            node.kind, node.arity, node.leaves_before = handler.kind, arity, leaves_before
            node.handler = retain_object(&builder, handler)
            node.cls = retain_object(&builder, node_class)
            node.metadata = retain_object(&builder, metadata)
            node.template = retain_object(&builder, template)
            if has_keys(node.kind):
                add_keys(&builder, metadata)
        builder.nodes.num_leaves = num_leaves
        return create_treedef(cls, &builder)
    finally:
        free_treedef_builder(&builder)


def get_nodes(TreeDefBase treedef not None):
    return list_nodes(&treedef.nodes, treedef.nodes.size)


cdef list list_nodes(Nodes* nodes, Py_ssize_t count):
    return [get_node(nodes, &nodes.items[i]) for i in range(count)]


def flatten_up_to(TreeDefBase treedef not None, structure, int mode, matcher):
    return match_to_list(&treedef.nodes, structure, mode, matcher)


cdef object match_to_list(Nodes* nodes, object structure, int mode, object matcher):
    cdef RefStack values
    init_ref_stack(&values)
    try:
        if not match_flat_dict(nodes, <PyObject*>structure, &values):
            if (mismatch := match_nodes(nodes, structure, mode, matcher, &values)) is not None:
                return mismatch
        return move_refs_to_sequence(&values, new_list(values.size))
    finally:
        free_ref_stack(&values)


cdef inline object pop_children(RefStack* built, Py_ssize_t arity, object sequence):
    """Pop `arity` children into `sequence`, a new list or tuple of that length, and return it."""
    cdef Py_ssize_t i
    cdef PyObject** slots = get_sequence_items(<PyObject*>sequence)
    for i in range(arity):
        slots[i] = built.items[built.size - 1 - i]
    built.size -= arity
    return sequence


cdef inline Py_ssize_t swap_values(
    object mapping, Key* keys, Py_ssize_t count, PyObject** children, Py_ssize_t step
) noexcept:
    """Swap children with the values of a private dict while `keys` match. Return how many did."""
    cdef DictEntry* entries = get_dict_entries(<PyObject*>mapping)
    cdef DictEntry* entry
    cdef Py_ssize_t i
    if entries == NULL or get_dict_size(<PyObject*>mapping) != count:
        return 0
    for i in range(count):
        entry = &entries[keys[i].position]
        if entry.key != keys[i].key:
            return i
        entry.value, children[i * step] = children[i * step], entry.value
    return count


cdef inline int store_values(
    object mapping, Key* keys, Py_ssize_t count, PyObject** children, Py_ssize_t step
) except -1:
    """Store `children[i * step]` under each key in a private dict that has these keys."""
    cdef Py_ssize_t i
    for i in range(swap_values(mapping, keys, count, children, step), count):
        set_dict_item(mapping, keys[i].key, children[i * step])
    if get_dict_size(<PyObject*>mapping) != count:
        raise _diagnostics.make_mutation_error()
    return 0


cdef object build_frozendict(Node* node, Key* keys, PyObject** children):
    cdef Py_ssize_t i, stored_count = 0
    # Unlike a call of the class, `tp_new` copies a frozendict. The copy has no cached hash.
    arguments = (<object>node.template,)
    container = (<PyTypeObject*>node.cls).tp_new(<type>node.cls, <PyObject*>arguments, NULL)
    if get_ref_count(<PyObject*>container) == 1:
        stored_count = swap_values(container, keys, node.arity, children, -1)
    if stored_count == node.arity:
        return container
    items = dict(container)
    for i in range(stored_count, node.arity):
        set_dict_item(items, keys[i].key, children[-i])
    return (<object>node.cls)(items)


cdef object build_mapping(Node* node, Key* keys, PyObject** children):
    """Return any container with keys other than a dict or a frozendict."""
    template, cls = <object>node.template, <object>node.cls
    key_order, spec = (template, None) if type(template) is dict else template
    items = PyDict_Copy(key_order)
    store_values(items, keys, node.arity, children, -1)
    if cls is ordered_dict and spec is None:
        container = ordered_dict()  # Its constructor would look up each key again.
        for key, value in (<dict>items).items():
            container[key] = value
        return container
    if cls is default_dict:
        return default_dict(spec[1], items)
    return (<object>node.handler).reconstruct(cls, spec, items)


cdef inline object build_node(Nodes* nodes, Node* node, RefStack* built, bint consumes_templates):
    """Pop the children of `node`, and return its container or `NotImplemented`."""
    cdef Py_ssize_t i, arity = node.arity
    cdef PyObject** top = built.items + built.size - 1
    cdef int kind = node.kind
    if kind == TUPLE:
        return pop_children(built, arity, new_tuple(arity))
    if kind == LIST:
        return pop_children(built, arity, new_list(arity))
    if kind == DICT:
        container = <object>node.template
        if not consumes_templates:
            container = PyDict_Copy(container)
        store_values(container, nodes.keys + node.first_key, arity, top, -1)
    elif kind == FROZENDICT:
        container = build_frozendict(node, nodes.keys + node.first_key, top)
    elif has_keys(kind):
        container = build_mapping(node, nodes.keys + node.first_key, top)
    elif kind == NAMEDTUPLE and node.template == NONE:
        if is_direct_tuple_subclass(<object>node.cls):
            return pop_children(built, arity, new_tuple_subclass(<PyTypeObject*>node.cls, arity))
        return new_namedtuple(<object>node.cls, pop_children(built, arity, new_tuple(arity)))
    elif kind == FIELDS and node.template == NONE and node.metadata == NONE:
        container = new_object(<object>node.cls)
        fields = (<object>node.handler).fields
        for i in range(arity):
            set_attribute(container, get_sequence_items(<PyObject*>fields)[i], top[-i])
    elif kind == REGISTERED:
        children = pop_children(built, arity, new_tuple(arity))
        return (<object>node.handler).unflatten(<object>node.metadata, children)
    elif kind == NONE_NODE:
        return None
    else:
        children = pop_children(built, arity, new_list(arity))
        return (<object>node.handler).rebuild(
            <object>node.cls, <object>node.metadata, <object>node.template, children
        )
    truncate_refs(built, built.size - arity)
    return container


cdef object unflatten_nodes(Nodes* nodes, RefStack* leaves, bint consumes_templates):
    """Pop all `leaves` into new containers. `consumes_templates` reuses each dict's template."""
    cdef RefStack built  # The first child of the next node is on top.
    cdef Py_ssize_t index, leaf_count = leaves.size
    if leaf_count != nodes.num_leaves:
        raise _diagnostics.make_mutation_error()
    if nodes.size == 1 and nodes.items[0].kind == DICT:  # A flat record needs no stack.
        template = <object>nodes.items[0].template
        container = template if consumes_templates else PyDict_Copy(template)
        store_values(container, nodes.keys, leaf_count, leaves.items, 1)
        truncate_refs(leaves, 0)
        return container
    for index in range(nodes.size):
        leaf_count -= nodes.items[index].leaves_before
    init_ref_stack(&built)
    try:
        for index in reversed(range(nodes.size)):
            move_refs(leaves, &built, leaf_count)
            container = build_node(nodes, &nodes.items[index], &built, consumes_templates)
            if container is NotImplemented:
                # The keys of later nodes may be borrowed from templates that were consumed.
                path = _diagnostics.get_node_path(list_nodes(nodes, index + 1), index)
                raise _diagnostics.make_reconstruction_error(<object>nodes.items[index].cls, path)
            push_ref(&built, container)
            leaf_count = nodes.items[index].leaves_before
        return pop_ref(&built if nodes.size else leaves)
    finally:
        free_ref_stack(&built)


cdef int push_child_keys(Nodes* nodes, Node* node, RefStack* pending) except -1:
    """Push the path step of each child of `node`, last child first."""
    cdef Py_ssize_t i
    keys = None
    if node.kind == NAMEDTUPLE or node.kind == FIELDS:
        keys = (<object>node.handler).fields
    if node.kind >= NAMEDTUPLE and (keys is None or len(keys) != node.arity):
        keys = (<object>node.handler).get_keys(<object>node.metadata, node.arity)
    for i in reversed(range(node.arity)):
        if has_keys(node.kind):
            push_ref(pending, <object>nodes.keys[node.first_key + i].key)
        else:
            push_ref(pending, <object>i if keys is None else keys[i])
    return 0


cdef inline int advance_path(RefStack* pending, RefStack* steps) except -1:
    """Move the next key to `steps`. In `pending`, NULL precedes the keys of each open node."""
    while peek_ref(pending) == NULL:
        pending.size -= 1
        truncate_refs(steps, steps.size - 1)
    return move_refs(pending, steps, 1)


cdef int push_path_results(
    Nodes* nodes, RefStack* results, object func, RefStack* cells, Py_ssize_t column_count
) except -1:
    """Push the path of each leaf, or with `cells` the result of `func(path, *row)`.

    `cells` holds consecutive columns, and has capacity for one more row and a path.
    Each path is passed while it is new, so that the garbage collector never sees them all.
    """
    cdef RefStack pending, steps  # The first step stands for the root, which has no key.
    cdef Py_ssize_t index, i, leaf_count, row = 0
    cdef PyObject** arguments
    cdef Vectorcall call = get_vectorcall(func)
    init_ref_stack(&pending)
    init_ref_stack(&steps)
    try:
        push_ref(&pending, None)
        for index in range(nodes.size + 1):
            leaf_count = nodes.num_leaves - row
            if index < nodes.size:
                leaf_count = nodes.items[index].leaves_before
            for _ in range(leaf_count):
                advance_path(&pending, &steps)
                result = new_tuple(steps.size - 1)
                for i in range(1, steps.size):
                    get_sequence_items(<PyObject*>result)[i - 1] = new_ref(steps.items[i])
                steps.size -= 1
                release_ref(steps.items[steps.size])
                if cells != NULL:
                    arguments = cells.items + cells.size
                    arguments[0] = <PyObject*>result
                    for i in range(column_count):
                        arguments[1 + i] = cells.items[i * nodes.num_leaves + row]
                    result = call(func, arguments, 1 + column_count, NULL)
                push_ref(results, result)
                row += 1
                if row & 0xFFF == 0:
                    PyErr_CheckSignals()
            if index < nodes.size:
                advance_path(&pending, &steps)
                push_owned_ref(&pending, NULL)
                push_child_keys(nodes, &nodes.items[index], &pending)
        return 0
    finally:
        free_ref_stack(&pending)
        free_ref_stack(&steps)


cdef int push_paths(Nodes* nodes, RefStack* paths) except -1:
    """Push the path of each leaf."""
    return push_path_results(nodes, paths, None, NULL, 0)


def get_leaf_paths(TreeDefBase treedef not None):
    cdef RefStack paths
    init_ref_stack(&paths)
    try:
        push_paths(&treedef.nodes, &paths)
        return move_refs_to_sequence(&paths, new_list(paths.size))
    finally:
        free_ref_stack(&paths)
