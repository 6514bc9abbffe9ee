"""Cached lookup of node kinds, handlers and value kinds.

See `_classify_py.py` and `_registry.py`.
"""

cimport cython
from cpython.buffer cimport PyObject_CheckBuffer

from tensorconv._cpython cimport (
    PyBytes_Type, PyDict_Type, PyList_Type, PyTuple_Type, get_ref_count, get_sequence_item,
    get_sequence_items, get_sequence_length, new_ref, release_ref, steal_ref,
)

import abc

import numpy as np

from tensorconv.nest import _handlers, _registry, _value_kinds
from tensorconv.nest._diagnostics import make_mutation_error
from tensorconv.nest._reconstruction import FROZENDICT_TYPES

if (
    (
        LEAF, TUPLE, LIST, DICT, FROZENDICT, DICT_SUBCLASS, MAPPING, NAMESPACE, NAMEDTUPLE, FIELDS,
        REGISTERED, NONE_NODE, OTHER, ASK,
    ) != _handlers.KINDS
    or (COMPOSITES, RECORDS, FLAT, TEMPLATES, TRANSIENT, NONE_IS_NODE) != _handlers.MODES
    or MAX_DEPTH != _handlers.MAX_DEPTH
):
    raise ImportError("the extensions were built from another version of tensorconv")

cdef enum:
    MAX_SCAN_DEPTH = 32  # Deeper lists are scanned in Python, which caches the nested results.

cdef object get_cache_token = abc.get_cache_token, ndarray = np.ndarray
ndarray_type = <PyTypeObject*>ndarray
for builtin_type in FROZENDICT_TYPES:
    frozendict_type = <PyTypeObject*>builtin_type

cdef tuple builtin_handlers = (None, *_registry.BUILTIN_HANDLERS.values())  # By kind.
cdef object none_handler = _registry.NONE_HANDLER
cdef list handler_table = [(0, None)] * (4 * 256)  # Each entry of `kind_table`, with its handler.

cdef int NONE_VALUE = _value_kinds.NONE, NUMBER = _value_kinds.NUMBER
cdef int OBJECT = _value_kinds.OBJECT, ARRAY = _value_kinds.ARRAY, NODE = _value_kinds.NODE
cdef int[32] list_kinds = [_value_kinds.apply_list_rule(contents) for contents in range(32)]
# By type version: the version, the ABC token, and `classify_leaf_type` in the low six bits.
cdef uint64_t[256] leaf_kind_table


cdef int get_node_kind(object value, KindCache* kinds) except -1:
    """Return the node kind of `value`, which is never ASK."""
    cdef PyTypeObject* cls = get_type(<PyObject*>value)
    cdef uint64_t kind, version, entry
    if cls == &PyTuple_Type:
        return TUPLE
    if cls == &PyDict_Type:
        return DICT
    if cls == &PyList_Type:
        if kinds.mode & RECORDS and get_list_kind(value, <object>kinds.list_cache) != NODE:
            return LEAF
        return LIST
    if cls == frozendict_type:
        return FROZENDICT
    if is_known_leaf(<PyObject*>value, kinds):
        return LEAF
    if value is None:
        return NONE_NODE
    if not kinds.abc_token & 16:
        kinds.abc_token = (<uint64_t>get_cache_token() & 0x7FFFFFF) << 5 | 16
    kind = get_cached_kind(cls, kinds)
    if kind > 15:
        value_type = type(value)  # An owned reference, as user code may assign `__class__`.
        handler = _registry.get_class_handler(value_type, kinds.mode)
        kind, version = handler.kind, get_type_version(<PyTypeObject*>value_type)
        if version:
            entry = version << 32 | kinds.abc_token | kind
            kind_table[kinds.mode][version & 255] = entry
            handler_table[kinds.mode << 8 | <int>(version & 255)] = entry, handler
    if kind == ASK:
        handler = _registry.get_handler(value, kinds.mode, <object>kinds.list_cache)
        return LEAF if handler.kind == LEAF else OTHER
    return <int>kind


cdef object get_handler_of_kind(object value, int kind, KindCache* kinds):
    """Return the handler of a container for which `get_node_kind` has just returned `kind`."""
    if kind <= FROZENDICT:
        return builtin_handlers[kind]
    if kind == NONE_NODE:
        return none_handler
    cdef uint64_t version = get_type_version(get_type(<PyObject*>value))
    entry, handler = <tuple>handler_table[kinds.mode << 8 | <int>(version & 255)]
    if <uint64_t>entry == version << 32 | kinds.abc_token | kind:
        return handler
    handler = _registry.get_handler(value, kinds.mode, <object>kinds.list_cache)
    if handler.kind == LEAF or (kind != OTHER and handler.kind != kind):
        raise make_mutation_error()
    return handler


cdef inline int get_builtin_value_kind(PyObject* value) noexcept:
    """Return the value kind for the most common exact types, and 0 for all others."""
    cdef PyTypeObject* cls = get_type(value)
    if cls == &PyLong_Type or cls == &PyFloat_Type or cls == &PyBool_Type:
        return NUMBER
    if cls == &PyUnicode_Type or cls == &PyBytes_Type:
        return OBJECT
    if cls == ndarray_type:
        return ARRAY
    return NONE_VALUE if value == NONE else NODE if cls == &PyDict_Type else 0


cdef int get_object_kind(object value) except -1:
    """Return the value kind of any value but an exact list."""
    cdef KindCache kinds = init_kind_cache(RECORDS)
    cdef PyTypeObject* cls = get_type(<PyObject*>value)
    cdef int node_kind = get_node_kind(value, &kinds)
    if node_kind != LEAF and node_kind != OTHER:
        return NODE
    if node_kind == OTHER or get_cached_kind(cls, &kinds) != LEAF:
        return _registry.get_value_kind(value)
    cdef uint64_t version = get_type_version(cls), entry = leaf_kind_table[version & 255]
    cdef uint64_t key = version << 32 | kinds.abc_token >> 5 << 6 & 0xFFFFFFFFu
    if entry & ~<uint64_t>63 != key:
        entry = key | <uint64_t>_value_kinds.classify_leaf_type(type(value))
        leaf_kind_table[version & 255] = entry
    if entry & 63:
        return entry & 63
    may_be_array = PyObject_CheckBuffer(value) or hasattr(value, "__array_interface__")
    return _registry.get_value_kind(value) if may_be_array else OBJECT


cdef struct ListScan:
    Py_ssize_t cost  # About the number of items that have been read.
    PyObject* scanned  # An owned dict of the expensive sequences by address, or NULL.


cdef int scan_shared_sequence(object sequence, int depth, ListScan* scan) except -2:
    """Call `scan_sequence` unless `sequence` was scanned before, as sharing multiplies the cost."""
    cdef Py_ssize_t initial_cost = scan.cost
    if scan.scanned != NULL and <size_t><PyObject*>sequence in <dict>scan.scanned:
        return 0
    cdef int kinds = scan_sequence(sequence, depth, scan)
    if scan.cost - initial_cost > 256:
        if scan.scanned == NULL:
            scanned = {}
            scan.scanned = new_ref(<PyObject*>scanned)
        (<dict>scan.scanned)[<size_t><PyObject*>sequence] = sequence
    return kinds


cdef int scan_sequence(object sequence, int depth, ListScan* scan) except -2:
    """Return enough content kinds to apply the list rule, or -1 to fall back to Python."""
    cdef int kinds = 0, item_kind
    cdef Py_ssize_t i = 0
    cdef PyObject* item
    scan.cost += get_sequence_length(<PyObject*>sequence) + 8
    if depth == MAX_SCAN_DEPTH:
        return -1
    while not kinds & (ARRAY | NODE):
        with cython.critical_section(sequence):
            while i < get_sequence_length(<PyObject*>sequence) and not kinds & (ARRAY | NODE):
                item_kind = get_builtin_value_kind(get_sequence_items(<PyObject*>sequence)[i])
                if not item_kind:
                    break
                kinds |= item_kind
                i += 1
        item = NULL if kinds & (ARRAY | NODE) else get_sequence_item(<PyObject*>sequence, i)
        if item == NULL:
            break
        value = steal_ref(item)
        i += 1
        if type(value) is list or type(value) is tuple:
            # `sequence` and `value` account for two references.
            if scan.cost > 1 << 20 and get_ref_count(item) > 2:
                kinds |= scan_shared_sequence(value, depth + 1, scan)
            else:
                kinds |= scan_sequence(value, depth + 1, scan)
        elif isinstance(value, list):
            return -1
        else:
            kinds |= get_object_kind(value)
    return kinds if kinds < 0 else kinds & 31


cdef int get_list_kind(object value, object list_cache) except -1:
    """Apply the list rule to an exact list."""
    cdef ListScan scan = ListScan(0, NULL)
    cdef int kinds
    try:
        kinds = scan_sequence(value, 0, &scan)
    finally:
        release_ref(scan.scanned)
    return list_kinds[kinds] if kinds >= 0 else _registry.get_value_kind(value, list_cache)


cdef int get_value_kind(object value) except -1:
    """Return the kind that `value` has in a record, as flags of `_value_kinds`."""
    cdef int kind = get_builtin_value_kind(<PyObject*>value)
    if kind:
        return kind
    return get_list_kind(value, None) if type(value) is list else get_object_kind(value)


cpdef int get_value_kinds(values) except -1:
    cdef int combined, kinds = 0
    cdef list lists = []
    for value in values:
        if type(value) is list:
            lists.append(value)
        else:
            kinds |= get_value_kind(value)
    if len(lists) > 1:
        combined = get_value_kind(lists)
        if combined != NODE:
            return kinds | combined
        lists = list({<size_t><PyObject*>value: value for value in lists}.values())
    for value in lists:
        kinds |= get_value_kind(value)
    return kinds
