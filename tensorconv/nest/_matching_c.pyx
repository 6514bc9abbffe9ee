"""Matching a structure against nodes or another structure. See `_matching_py.py`."""

cimport cython

from tensorconv._cpython cimport (
    NONE, free_ref_stack, get_dict_item, get_instance_dict, get_sequence_items,
    get_sequence_length, init_ref_stack, move_refs, next_dict_item, peek_ref, pop_ref,
    push_owned_ref, push_ref, steal_ref, truncate_refs,
)
from tensorconv.nest._classify_c cimport (
    FIELDS, LEAF, LIST, MAPPING, NAMEDTUPLE, OTHER, RECORDS, TUPLE, KindCache, get_cached_kind,
    get_handler_of_kind, get_node_kind, has_keys, init_kind_cache, is_dict_kind, is_known_leaf,
)
from tensorconv.nest._dict_entries cimport is_same_key, read_entries
from tensorconv.nest._traversal_c cimport (
    ExpansionGuard, Node, count_visited, get_mapping_items, get_node, has_instance_attributes,
    init_expansion_guard, is_within_depth_limit, push_children, push_items,
)

from tensorconv.nest import _comparison, _diagnostics
from tensorconv.nest._record_handlers import DuplicateKeyError
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._registry import flatten_one_level

cdef object same_structure = _comparison.SameStructure
cdef object shallow_structure = _comparison.ShallowStructure


cdef bint is_same_metadata(object left, object right) except -1:
    """Return `are_equal(left, right)`, with no call for tuples of identical items."""
    cdef Py_ssize_t i
    if left is right:
        return True
    if type(left) is type(right) is tuple and len(<tuple>left) == len(<tuple>right):
        for i in range(len(<tuple>left)):
            if not is_same_key(
                get_sequence_items(<PyObject*>left)[i], get_sequence_items(<PyObject*>right)[i]
            ):
                break
        else:
            return True
    return are_equal(left, right)


cdef inline bint are_compatible_kinds(int left, int right, bint by_position) noexcept:
    """Return whether containers of different classes are paired as if they had one class."""
    if DICT <= left <= MAPPING:
        return DICT <= right <= MAPPING
    return by_position and left in (TUPLE, LIST, NAMEDTUPLE) and right in (TUPLE, LIST, NAMEDTUPLE)


cdef inline object read_dict_table(object value, int kind, KindCache* kinds):
    """Return `get_mapping_items` for a container whose handler has not been looked up."""
    if is_dict_kind(kind):
        return value
    return get_mapping_items(value, kind, get_handler_of_kind(value, kind, kinds))


cdef inline bint push_values_by_key(
    object mapping, Key* keys, Py_ssize_t count, RefStack* pending
) except -1:
    """Push the values of a dict for `keys`, last first. Return whether it has exactly those."""
    cdef DictEntry* entries = get_dict_entries(<PyObject*>mapping)
    cdef PyObject* child
    cdef Py_ssize_t i
    if get_dict_size(<PyObject*>mapping) != count:
        return False
    reserve_refs(pending, count)
    for i in reversed(range(count)):
        if entries != NULL and is_same_key(entries[keys[i].position].key, keys[i].key):
            child = new_ref(entries[keys[i].position].value)
        else:
            # A lookup can run the code of a key, which can reallocate the table.
            child, entries = get_dict_item(<PyObject*>mapping, keys[i].key), NULL
            if child == NULL:
                return False
        push_owned_ref(pending, child)
    return True


cdef inline bint push_field_values(object value, tuple fields, RefStack* pending) except -1:
    """Push the values in `__dict__`, last first, if its names are exactly `fields` in order."""
    cdef Py_ssize_t i, position = 0, count = len(fields)
    cdef DictEntry entry
    attributes = get_instance_dict(value, NULL)
    reserve_refs(pending, count)
    cdef PyObject** slots = pending.items + pending.size
    with cython.critical_section(attributes):
        if get_dict_size(<PyObject*>attributes) != count:
            return False
        for i in range(count):
            next_dict_item(<PyObject*>attributes, &position, &entry.key, &slots[count - 1 - i])
            if entry.key != get_sequence_items(<PyObject*>fields)[i]:
                return False
        for i in range(count):
            new_ref(slots[i])
    pending.size += count
    return True


cdef bint has_same_attributes(Node* node, object value) except -1:
    """Return whether neither `node` nor `value` has an attribute that records must agree on."""
    handler, template = <object>node.handler, <object>node.template
    if (ignored := handler.ignored_attributes) is None:
        return True
    if handler.has_slots:
        return False
    if has_keys(node.kind):
        if type(template) is tuple and (<tuple>(<tuple>template)[1])[2]:
            return False
    elif template is not None and handler.get_attributes(template):
        return False
    return not has_instance_attributes(value, ignored) or get_instance_dict(value, NULL) is value


cdef inline bint match_same_class(
    Nodes* nodes, Node* node, object value, KindCache* kinds, RefStack* pending
) except -1:
    """Push the children of an instance of the node's class. Return false if it needs a matcher."""
    cdef Py_ssize_t base = pending.size
    cdef int kind = node.kind
    if kind == DICT or kind == FROZENDICT:
        return push_values_by_key(value, nodes.keys + node.first_key, node.arity, pending)
    handler = <object>node.handler
    if kind == OTHER and (handler.has_keys or (kinds.mode & RECORDS and isinstance(value, list))):
        return False
    if kinds.mode & RECORDS and kind != TUPLE:
        if kind == FIELDS and node.template == NONE:
            fields = handler.dict_fields
            if fields is not None and push_field_values(value, <tuple>fields, pending):
                return True
        if kind == LIST:
            if get_node_kind(value, kinds) != LIST:
                return False
        elif not has_same_attributes(node, value):
            return False
    if has_keys(kind):
        items = get_mapping_items(value, kind, handler)
        return push_values_by_key(items, nodes.keys + node.first_key, node.arity, pending)
    metadata = push_children(value, kind, handler, pending)
    return pending.size - base == node.arity and is_same_metadata(<object>node.metadata, metadata)


cdef bint match_other_class(
    Nodes* nodes, Node* node, object value, object matcher, RefStack* pending
) except -1:
    """Push the children of a container that a matcher of `nest` treats like the node's class."""
    cdef Py_ssize_t base = pending.size
    cdef bint is_strict = type(matcher) is same_structure
    if not (is_strict or type(matcher) is shallow_structure):
        return False
    cdef KindCache kinds = init_kind_cache(matcher.mode)
    cdef int kind = get_node_kind(value, &kinds)
    if not are_compatible_kinds(node.kind, kind, is_strict and not matcher.check_types):
        return False
    if has_keys(kind):
        items = read_dict_table(value, kind, &kinds)
        return push_values_by_key(items, nodes.keys + node.first_key, node.arity, pending)
    push_items(value, pending)
    return pending.size - base == node.arity


cdef object match_nodes(Nodes* nodes, object structure, int mode, object matcher, RefStack* values):
    """Push the values at the leaves of `nodes` and return `None`, or return the `Mismatch`."""
    cdef RefStack pending
    cdef KindCache kinds = init_kind_cache(mode)
    cdef Py_ssize_t index, base
    cdef Node* node
    list_cache = None
    init_ref_stack(&pending)
    try:
        push_ref(&pending, structure)
        for index in range(nodes.size):
            node = &nodes.items[index]
            move_refs(&pending, values, node.leaves_before)
            value = pop_ref(&pending)
            base = pending.size
            if node.kind == LIST and mode & RECORDS and index >= 8 and list_cache is None:
                list_cache = {}
                kinds.list_cache = <PyObject*>list_cache
            if <PyObject*>get_type(<PyObject*>value) == node.cls:
                if match_same_class(nodes, node, value, &kinds, &pending):
                    continue
            elif match_other_class(nodes, node, value, matcher, &pending):
                continue
            truncate_refs(&pending, base)
            children = matcher(get_node(nodes, node), value)
            if type(children) is not list:
                children.index = index
                return children
            push_items(children, &pending)
            if pending.size - base != node.arity:
                raise _diagnostics.make_mutation_error()
        move_refs(&pending, values, pending.size)
        return None
    except DuplicateKeyError as error:
        raise _diagnostics.locate_duplicate_key(error, structure, mode) from None
    finally:
        free_ref_stack(&pending)


cdef struct PairStack:
    RefStack refs  # Pairs, with the left value on top. NULL precedes the children of an ancestor.
    KindCache kinds
    Py_ssize_t child_count  # The number of children of the current pair, leaves included.


cdef inline int push_pair(PyObject* left, PyObject* right, PairStack* pairs) except -1:
    """Push two values unless both are known leaves. No Python code runs."""
    if not (is_known_leaf(left, &pairs.kinds) and is_known_leaf(right, &pairs.kinds)):
        reserve_refs(&pairs.refs, 2)
        push_owned_ref(&pairs.refs, new_ref(right))
        push_owned_ref(&pairs.refs, new_ref(left))
    return 0


cdef bint pair_items(object left, object right, PairStack* pairs) except -1:
    """Pair the items of two lists or tuples. Return whether their lengths are equal."""
    cdef Py_ssize_t i
    cdef PyObject** left_items
    cdef PyObject** right_items
    with cython.critical_section(left, right):
        pairs.child_count = get_sequence_length(<PyObject*>left)
        if pairs.child_count != get_sequence_length(<PyObject*>right):
            return False
        left_items = get_sequence_items(<PyObject*>left)
        right_items = get_sequence_items(<PyObject*>right)
        for i in reversed(range(pairs.child_count)):
            push_pair(left_items[i], right_items[i], pairs)
    return True


cdef bint pair_entries(object left, object right, PairStack* pairs) except -1:
    """Pair the values of two dicts. Return whether their keys are equal."""
    cdef Py_ssize_t i, left_position = 0, right_position = 0, base = pairs.refs.size
    cdef DictEntry a, b
    cdef DictEntry* left_entries = get_dict_entries(<PyObject*>left)
    cdef DictEntry* right_entries = get_dict_entries(<PyObject*>right)
    with cython.critical_section(left, right):
        pairs.child_count = get_dict_size(<PyObject*>left)
        if pairs.child_count != get_dict_size(<PyObject*>right):
            return False
        for i in range(pairs.child_count):
            if left_entries != NULL and right_entries != NULL:
                a, b = left_entries[i], right_entries[i]
            else:
                next_dict_item(<PyObject*>left, &left_position, &a.key, &a.value)
                next_dict_item(<PyObject*>right, &right_position, &b.key, &b.value)
            if not is_same_key(a.key, b.key):
                break
            push_pair(a.value, b.value, pairs)
        else:
            return True
    truncate_refs(&pairs.refs, base)
    return pair_entries_by_key(left, right, pairs)


cdef bint pair_entries_by_key(object left, object right, PairStack* pairs) except -1:
    cdef RefStack entries
    cdef PyObject* item
    init_ref_stack(&entries)
    try:
        read_entries(left, &entries)
        while entries.size:
            item = get_dict_item(<PyObject*>right, entries.items[entries.size - 2])
            if item == NULL:
                return False
            value = steal_ref(item)
            push_pair(peek_ref(&entries), <PyObject*>value, pairs)
            truncate_refs(&entries, entries.size - 2)
        return True
    finally:
        free_ref_stack(&entries)


cdef inline bint pair_children(
    object left, object right, int kind, bint check_types, PairStack* pairs
) except -1:
    """Pair the children of two containers. Return false if that needs a matcher."""
    cdef KindCache* kinds = &pairs.kinds
    cdef int right_kind = kind
    if type(left) is not type(right):
        right_kind = get_node_kind(right, kinds)
        if not are_compatible_kinds(kind, right_kind, not check_types):
            return False
    if kind == TUPLE or kind == LIST or kind == NAMEDTUPLE:
        return pair_items(left, right, pairs)
    if is_dict_kind(kind) and is_dict_kind(right_kind):
        return pair_entries(left, right, pairs)
    if has_keys(kind):
        items = read_dict_table(left, kind, kinds)
        return pair_entries(items, read_dict_table(right, right_kind, kinds), pairs)
    if kind == OTHER and get_cached_kind(get_type(<PyObject*>left), kinds) != OTHER:
        return False  # Either may be a proxy.
    handler = get_handler_of_kind(left, kind, kinds)
    if kind != FIELDS:
        left_children, left_metadata = handler.flatten(left)
        right_children, right_metadata = handler.flatten(right)
        return is_same_metadata(left_metadata, right_metadata) and pair_items(
            tuple(left_children), tuple(right_children), pairs
        )
    fields = <tuple>handler.fields
    pairs.child_count = len(fields)
    for name in fields:
        left_child, right_child = getattr(left, name), getattr(right, name)
        push_pair(<PyObject*>left_child, <PyObject*>right_child, pairs)
    for name in <tuple>handler.static_fields:
        if getattr(left, name) is not getattr(right, name):
            return False
    return True


cdef bint is_same_structure(object first, object second, bint check_types, int mode) except -1:
    cdef PairStack pairs
    cdef RefStack ancestors
    cdef ExpansionGuard guard = init_expansion_guard()
    cdef Py_ssize_t base
    cdef int kind
    pairs.kinds = init_kind_cache(mode)
    init_ref_stack(&pairs.refs)
    init_ref_stack(&ancestors)
    try:
        push_pair(<PyObject*>first, <PyObject*>second, &pairs)
        while pairs.refs.size:
            if peek_ref(&pairs.refs) == NULL:
                pairs.refs.size -= 1
                truncate_refs(&ancestors, ancestors.size - 1)
                continue
            left = pop_ref(&pairs.refs)
            right = pop_ref(&pairs.refs)
            kind = get_node_kind(left, &pairs.kinds)
            if kind == LEAF:
                if get_node_kind(right, &pairs.kinds) != LEAF:
                    return False
                continue
            push_ref(&ancestors, left)
            if not is_within_depth_limit(&ancestors):
                return False
            push_owned_ref(&pairs.refs, NULL)
            base = pairs.refs.size
            if not pair_children(left, right, kind, check_types, &pairs):
                truncate_refs(&pairs.refs, base)
                node, children = flatten_one_level(left, mode)
                matched = _comparison.SAME_STRUCTURE[check_types][mode](node, right)
                if type(matched) is not list or not pair_items(children, matched, &pairs):
                    return False
            count_visited(&guard, pairs.child_count, &ancestors, mode, None)
        return True
    finally:
        free_ref_stack(&pairs.refs)
        free_ref_stack(&ancestors)


cpdef check_same_structure(first, second, bint check_types, int mode):
    if not is_same_structure(first, second, check_types, mode):
        _diagnostics.check_same_structure(first, second, check_types, mode)
        raise _diagnostics.make_mutation_error()
