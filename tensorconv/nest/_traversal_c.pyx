"""The traversal that splits a structure into its leaves and its nodes. See `_traversal_py.py`."""

cimport cython
from cpython.dict cimport PyDict_Copy
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free

from tensorconv._cpython cimport (
    NONE, DictEntry, PyDict_Type, PyList_Type, PyTuple_Type, free_ref_stack, get_dict_entries,
    get_dict_size, get_instance_dict, get_sequence_items, get_sequence_length, get_type,
    grow_buffer, has_instance_dict, init_ref_stack, move_refs, new_ref, new_tuple, next_dict_item,
    peek_ref, push_owned_ref, push_ref, release_ref, reserve_refs,
)
from tensorconv.nest._classify_c cimport (
    DICT, DICT_SUBCLASS, FIELDS, FLAT, FROZENDICT, LEAF, LIST, NAMEDTUPLE, NONE_NODE, OTHER,
    RECORDS, REGISTERED, TEMPLATES, TRANSIENT, TUPLE, get_handler_of_kind, get_node_kind, has_keys,
    init_kind_cache, is_dict_kind, is_known_leaf,
)
from tensorconv.nest._dict_entries cimport are_keys_sortable, read_entries, sort_entries

from collections import defaultdict

from tensorconv.nest import _diagnostics, _handlers, _key_order, _reconstruction, _registry
from tensorconv.nest._expansion import check_expansion
from tensorconv.nest._record_handlers import DuplicateKeyError

cdef object default_dict = defaultdict, with_factory = _reconstruction.WITH_FACTORY
cdef object node_class = _handlers.Node, new_namedtuple = tuple.__new__
cdef object unordered_keys = _key_order.UnorderedKeys
cdef tuple builtin_handlers = (None, *_registry.BUILTIN_HANDLERS.values())  # By kind.


cdef int poll_guard(ExpansionGuard* guard, RefStack* ancestors, int mode, object is_leaf) except -1:
    PyErr_CheckSignals()
    guard.next_poll = guard.visited_count + POLL_INTERVAL
    if guard.visited_count > guard.checkpoint:
        guard.checkpoint = 2 * guard.visited_count
        check_expansion(copy_refs(ancestors), mode, is_leaf, guard.visited_count // 8192)
    return 0


cdef list copy_refs(RefStack* refs):
    return [<object>refs.items[i] for i in range(refs.size)]


cdef void init_treedef_builder(TreeDefBuilder* builder) noexcept:
    builder.nodes = Nodes(&builder.local[0], 0, &builder.local_keys[0], 0, 0)
    builder.capacity, builder.key_capacity = 16, 32
    init_ref_stack(&builder.owned)


cdef void free_treedef_builder(TreeDefBuilder* builder) noexcept:
    free_ref_stack(&builder.owned)
    if builder.nodes.items != builder.local:
        PyMem_Free(builder.nodes.items)
    if builder.nodes.keys != builder.local_keys:
        PyMem_Free(builder.nodes.keys)


cdef PyObject* retain_object(TreeDefBuilder* builder, object value) except NULL:
    """Keep `value` alive as long as `builder`, and return a borrowed reference."""
    if value is not None:
        push_ref(&builder.owned, value)
    return <PyObject*>value


cdef Node* add_node(TreeDefBuilder* builder) except NULL:
    """Append a node, of which only `first_key` is initialized."""
    cdef Nodes* nodes = &builder.nodes
    cdef size_t used = nodes.size * sizeof(Node)
    if nodes.size == builder.capacity:
        nodes.items = <Node*>grow_buffer(nodes.items, builder.local, used, 2 * used)
        builder.capacity *= 2
    nodes.size += 1
    nodes.items[nodes.size - 1].first_key = nodes.key_count
    return &nodes.items[nodes.size - 1]


cdef inline Key* allocate_keys(TreeDefBuilder* builder, Py_ssize_t count) except NULL:
    cdef Nodes* nodes = &builder.nodes
    if nodes.key_count + count > builder.key_capacity:
        nodes.keys = <Key*>grow_buffer(
            nodes.keys, builder.local_keys, nodes.key_count * sizeof(Key),
            2 * (nodes.key_count + count) * sizeof(Key),
        )
        builder.key_capacity = 2 * (nodes.key_count + count)
    nodes.key_count += count
    return nodes.keys + nodes.key_count - count


cdef int add_keys(TreeDefBuilder* builder, object keys) except -1:
    """Append the items of the tuple `keys`, which the builder must retain."""
    cdef Py_ssize_t i, count = get_sequence_length(<PyObject*>keys)
    cdef Key* added = allocate_keys(builder, count)
    for i in range(count):
        added[i] = Key(get_sequence_items(<PyObject*>keys)[i], i)
    return 0


cdef object get_metadata(Nodes* nodes, Node* node):
    cdef Py_ssize_t i
    if node.metadata != NONE or not has_keys(node.kind):
        return <object>node.metadata
    keys = new_tuple(node.arity)
    for i in range(node.arity):
        get_sequence_items(<PyObject*>keys)[i] = new_ref(nodes.keys[node.first_key + i].key)
    return keys


cdef object get_node(Nodes* nodes, Node* node):
    """Return `node` as a `_handlers.Node`."""
    return new_namedtuple(node_class, (
        <object>node.handler, <object>node.cls, node.arity, get_metadata(nodes, node),
        <object>node.template, node.leaves_before,
    ))


cdef bint has_instance_attributes(object value, tuple ignored) except -1:
    """Return whether the names in the `__dict__` of `value` are not a prefix of `ignored`."""
    cdef Py_ssize_t position = 0, i = 0
    cdef PyObject* name
    if not has_instance_dict(get_type(<PyObject*>value)):
        return False
    attributes = get_instance_dict(value, NULL)
    with cython.critical_section(attributes):
        while next_dict_item(<PyObject*>attributes, &position, &name, NULL):
            if i == len(ignored) or name != get_sequence_items(<PyObject*>ignored)[i]:
                return True
            i += 1
    return False


cdef object get_mapping_items(object value, int kind, object handler):
    """Return an object whose dict table holds the items of a container that has keys."""
    if is_dict_kind(kind):
        return value
    items = handler.read_items(value)
    return items if type(items) is dict else dict(items)


cdef inline int push_items_unlocked(PyObject* sequence, RefStack* pending) except -1:
    cdef Py_ssize_t i, length = get_sequence_length(sequence)
    reserve_refs(pending, length)
    cdef PyObject** items = get_sequence_items(sequence)
    cdef PyObject** slots = pending.items + pending.size
    for i in range(length):
        slots[length - 1 - i] = new_ref(items[i])
    pending.size += length
    return 0


cdef int push_items(object sequence, RefStack* pending) except -1:
    """Push the items of a list or a tuple, last item first."""
    with cython.critical_section(sequence):
        return push_items_unlocked(<PyObject*>sequence, pending)


cdef inline int push_sorted_entries(
    DictEntry* entries, Py_ssize_t count, RefStack* pending, TreeDefBuilder* builder
) except -1:
    """Push the values, last key first, and append the keys to `builder`. No Python code runs."""
    cdef Py_ssize_t i
    cdef Key* keys
    reserve_refs(pending, 3 * count)  # The sort uses the capacity beyond the values.
    cdef PyObject** slots = pending.items + pending.size
    cdef DictEntry** order = <DictEntry**>(slots + count)
    sort_entries(entries, count, order)
    for i in range(count):
        slots[count - 1 - i] = new_ref(order[i].value)
    pending.size += count
    if builder != NULL:
        keys = allocate_keys(builder, count)
        for i in range(count):
            keys[i] = Key(order[i].key, order[i] - entries)
    return 0


cdef object push_copied_entries(object mapping, RefStack* pending, TreeDefBuilder* builder):
    """Handle a dict whose table cannot be read in place, as `push_dict_values` does."""
    cdef RefStack entries
    cdef Py_ssize_t i
    init_ref_stack(&entries)
    try:
        read_entries(mapping, &entries)
        if are_keys_sortable(<DictEntry*>entries.items, entries.size >> 1):
            for i in range(0, entries.size if builder != NULL else 0, 2):
                retain_object(builder, <object>entries.items[i])
            push_sorted_entries(<DictEntry*>entries.items, entries.size >> 1, pending, builder)
            return None
    finally:
        free_ref_stack(&entries)
    keys = push_children(mapping, OTHER, builtin_handlers[DICT], pending)
    if builder != NULL:
        add_keys(builder, keys)
    return keys


cdef inline object push_dict_values(
    PyObject* mapping, RefStack* pending, TreeDefBuilder* builder, bint is_retained
):
    """Push the values of a dict, last key first. Return the keys if Python sorted them.

    `is_retained` says that `builder` retains `mapping`, so that it can borrow the keys.
    """
    cdef DictEntry* entries = get_dict_entries(mapping)
    cdef Py_ssize_t i, count = get_dict_size(mapping)
    if entries == NULL:
        return push_copied_entries(<object>mapping, pending, builder)
    if builder != NULL and not is_retained:
        reserve_refs(&builder.owned, count)
        for i in range(count):
            push_owned_ref(&builder.owned, new_ref(entries[i].key))
    push_sorted_entries(entries, count, pending, builder)
    return None


cdef object push_children(object value, int kind, object handler, RefStack* pending):
    """Push the children of a container, last child first, and return its metadata."""
    if kind == TUPLE or kind == LIST or kind == NAMEDTUPLE:
        push_items(value, pending)
        return None
    if kind == FIELDS and not handler.static_fields:
        for name in reversed(<tuple>handler.fields):
            push_ref(pending, getattr(value, name))
        return None
    if kind == NONE_NODE:
        return None
    children, metadata = handler.flatten(value)
    push_items(children if type(children) is list else tuple(children), pending)
    return metadata


cdef inline object create_template(object value, int kind, int mode, object handler):
    """Return `handler.create_template(value, mode)`, with no call for the common cases."""
    if type(value) is default_dict and kind == DICT_SUBCLASS:
        return dict.fromkeys(value), (with_factory, value.default_factory, {}, {})
    if kind == REGISTERED or kind == NONE_NODE:
        return None
    if kind == NAMEDTUPLE and not has_instance_attributes(value, ()):
        return None
    if kind == FIELDS and not has_instance_attributes(value, handler.declared_fields):
        return None
    return handler.create_template(value, mode)


cdef int clear_values(object template) except -1:
    """Set the values of a private dict to `None`. Each has another owner, so no finalizer runs."""
    cdef DictEntry* entries = get_dict_entries(<PyObject*>template)
    cdef Py_ssize_t i
    if entries == NULL:
        template.update(dict.fromkeys(template))
        return 0
    for i in range(get_dict_size(<PyObject*>template)):
        release_ref(entries[i].value)
        entries[i].value = new_ref(NONE)
    return 0


cdef inline void init_builtin_node(
    Node* node, PyObject* value, int kind, Py_ssize_t arity
) noexcept:
    node.kind, node.arity, node.cls = kind, arity, <PyObject*>get_type(value)
    node.handler = get_sequence_items(<PyObject*>builtin_handlers)[kind]
    node.metadata = node.template = NONE


cdef inline bint open_sequence(
    PyObject* value, int kind, RefStack* pending, TreeDefBuilder* builder
) except -1:
    """Do `open_node` for an exact list or tuple, or with no builder for a namedtuple."""
    cdef Py_ssize_t base = pending.size
    sequence = <object>value
    with cython.critical_section(sequence):
        push_items_unlocked(value, pending)
    if builder != NULL:
        init_builtin_node(add_node(builder), value, kind, pending.size - base)
    return True


cdef inline bint open_dict(
    PyObject* value, int kind, int mode, RefStack* pending, TreeDefBuilder* builder
) except -1:
    """Do `open_node` for an exact dict or frozendict, or with no builder for a subclass."""
    cdef Py_ssize_t base = pending.size
    cdef Node* node = NULL if builder == NULL else add_node(builder)
    cdef PyObject* source = value
    cdef bint has_template = builder != NULL and mode & TEMPLATES
    if has_template:
        if kind == DICT:
            source = retain_object(builder, PyDict_Copy(<object>value))
        else:
            template = <object>value if mode & TRANSIENT else dict(<object>value)
            source = retain_object(builder, template)
    keys = push_dict_values(source, pending, builder, has_template)
    if builder != NULL:
        init_builtin_node(node, value, kind, pending.size - base)
        if keys is not None:
            node.metadata = retain_object(builder, keys)
        if has_template:
            node.template = source
            if not mode & TRANSIENT:
                clear_values(<object>source)
    return keys is None or not (mode & FLAT and type(keys) is unordered_keys)


cdef bint open_node(
    object value, int kind, int mode, KindCache* kinds, RefStack* pending, TreeDefBuilder* builder
) except -1:
    """Push the children of a container, last child first, and append its node to `builder`.

    The caller sets `leaves_before`. Return false if `mode` has FLAT and the keys have no order.
    """
    if kind <= LIST:
        return open_sequence(<PyObject*>value, kind, pending, builder)
    if kind <= FROZENDICT or (builder == NULL and kind == DICT_SUBCLASS):
        return open_dict(<PyObject*>value, kind, mode, pending, builder)
    cdef Py_ssize_t base = pending.size
    cdef Node* node = NULL if builder == NULL else add_node(builder)
    handler = get_handler_of_kind(value, kind, kinds)
    template = create_template(value, kind, mode, handler) if mode & TEMPLATES else None
    if has_keys(kind):
        items = get_mapping_items(value, kind, handler)
        metadata = push_dict_values(<PyObject*>items, pending, builder, False)
    else:
        metadata = push_children(value, kind, handler, pending)
    if builder != NULL:
        node.kind, node.arity = kind, pending.size - base
        node.metadata = retain_object(builder, metadata)
        node.template = retain_object(builder, template)
        node.handler = retain_object(builder, handler)
        node.cls = retain_object(builder, value.__class__ if kind == OTHER else type(value))
    return not (mode & FLAT and type(metadata) is unordered_keys)


cdef object make_traversal_error(RefStack* ancestors, RefStack* pending, int mode):
    cdef list remaining_counts = []
    cdef Py_ssize_t i, start = 0
    for i in range(1, pending.size):
        if pending.items[i] == NULL:
            remaining_counts.append(i - start - 1)
            start = i
    return _diagnostics.make_traversal_error(copy_refs(ancestors), remaining_counts, mode)


cdef int traverse_structure(
    object structure, int mode, object is_leaf, RefStack* leaves, TreeDefBuilder* builder
) except -1:
    """Push the leaves of `structure`, and append its nodes to `builder` unless that is NULL."""
    cdef RefStack pending, ancestors  # In `pending`, NULL precedes the children of each ancestor.
    cdef KindCache kinds = init_kind_cache(mode)
    cdef ExpansionGuard guard = init_expansion_guard()
    cdef Py_ssize_t base, list_length, previous_leaf_count = leaves.size
    cdef PyObject* value
    cdef int kind
    cdef bint is_ordered
    list_cache = None
    init_ref_stack(&pending)
    init_ref_stack(&ancestors)
    try:
        push_ref(&pending, structure)
        while pending.size:
            value = peek_ref(&pending)
            if value == NULL:
                pending.size -= 1
                ancestors.size -= 1
                release_ref(ancestors.items[ancestors.size])
                continue
            list_length = -1
            if is_leaf is not None and is_leaf(<object>value):
                kind = LEAF
            elif get_type(value) == &PyTuple_Type:
                kind = TUPLE
            elif get_type(value) == &PyDict_Type:
                kind = DICT
            elif get_type(value) == &PyList_Type and not mode & RECORDS:
                kind = LIST
            elif is_leaf is None and is_known_leaf(value, &kinds):
                base = pending.size - 1
                while base and pending.items[base - 1] != NULL:
                    if not is_known_leaf(pending.items[base - 1], &kinds):
                        break
                    base -= 1
                move_refs(&pending, leaves, pending.size - base)
                continue
            else:
                if mode & RECORDS and isinstance(<object>value, list):
                    # The list rule can run user code, which may resize the list.
                    list_length = get_sequence_length(value)
                    if ancestors.size >= 8 and list_cache is None:
                        list_cache = {}
                        kinds.list_cache = <PyObject*>list_cache
                kind = get_node_kind(<object>value, &kinds)
            move_refs(&pending, leaves if kind == LEAF else &ancestors, 1)
            if kind == LEAF:
                continue
            push_owned_ref(&pending, NULL)
            base = pending.size
            if kind <= LIST or (builder == NULL and kind == NAMEDTUPLE):
                is_ordered = open_sequence(value, kind, &pending, builder)
            elif kind <= FROZENDICT:
                is_ordered = open_dict(value, kind, mode, &pending, builder)
            else:
                try:
                    is_ordered = open_node(<object>value, kind, mode, &kinds, &pending, builder)
                except DuplicateKeyError as error:
                    raise _diagnostics.locate_duplicate_key(error, structure, mode) from None
            if list_length >= 0 and list_length != get_sequence_length(value):
                raise _diagnostics.make_mutation_error()
            if not (is_ordered and is_within_depth_limit(&ancestors)):
                raise make_traversal_error(&ancestors, &pending, mode)
            if builder != NULL:
                builder.nodes.items[builder.nodes.size - 1].leaves_before = (
                    leaves.size - previous_leaf_count
                )
                previous_leaf_count = leaves.size
            count_visited(&guard, pending.size - base, &ancestors, mode, is_leaf)
        if builder != NULL:
            builder.nodes.num_leaves = leaves.size
    finally:
        free_ref_stack(&pending)
        free_ref_stack(&ancestors)
    return 0
