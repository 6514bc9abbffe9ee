"""The hit path of a cached call. `_cache_py.py` is the specification."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from tensorconv._cpython cimport (
    DictEntry, RefStack, Vectorcall, call_vector, call_with_tuple, enable_vectorcall,
    free_ref_stack, get_dict_entries, get_dict_item, get_dict_size, get_float_value,
    get_instance_dict, get_positional_count, get_sequence_item, get_sequence_items,
    get_sequence_length, get_type, get_type_version, init_ref_stack, is_context_var_set,
    is_uniquely_referenced, move_refs_to_sequence, new_bound_method, new_list, new_ref, new_tuple,
    next_dict_item, peek_ref, pop_ref, push_owned_ref, push_ref, push_sequence_items, release_ref,
    reserve_refs, steal_ref, truncate_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray
from tensorconv.adapters._readers_c cimport TensorView, view_tensor
from tensorconv.nest._classify_c cimport (
    COMPOSITES, DICT_SUBCLASS, FIELDS, FROZENDICT, LEAF, MAX_DEPTH, NAMEDTUPLE, NAMESPACE, RECORDS,
    KindCache, get_handler_of_kind, get_node_kind, init_kind_cache,
)
from tensorconv.nest._traversal_c cimport (
    FIRST_CHECKPOINT, has_instance_attributes, push_children, push_items,
)
from tensorconv.signatures._binding_c cimport FunctionWrapper, copy_to_list
from tensorconv.tensors._eager_c cimport get_tensor_array, is_variable, wrap_result
from tensorconv.tensors._replay_c cimport Program
from tensorconv.tracing._key_builder cimport (
    DICT_TAG, DTYPE, DTYPE_TAG, FLOAT_TAG, LIST_TAG, NODE_TAG, NUMPY_SCALAR_TAG, OTHER_DTYPE,
    TENSOR_TAG, TUPLE_TAG, UNKNOWN_RANK, ALIAS_TAG, KeyBuilder, add_array, add_identity, add_object,
    add_scalar, add_shape, add_word, compute_hash, free_key_builder, get_type_number, has_contents,
    init_key_builder,
)

import sys
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np

from tensorconv.adapters import HOST_DEVICE
from tensorconv.conversion.context import GRAPH
from tensorconv.nest._expansion import check_expansion
from tensorconv.tracing import _cache_py, checks, monitoring, results, tokens
from tensorconv.tracing.defaults import snapshot_defaults

cdef extern from "Python.h":
    """
    /* In a module this large GCC stops inlining the functions that a hit calls for each leaf. */
    #if defined(__GNUC__) && defined(__OPTIMIZE__)
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    #endif
    """
    bint PyFunction_Check(object)
    bint PyMethod_Check(object)
    PyObject* PyFunction_GET_DEFAULTS(object)
    PyObject* PyFunction_GET_KW_DEFAULTS(object)
    bint PyType_Check(object)
    PyObject* PyFunction_GET_CODE(object)
    PyObject* PyFunction_GET_CLOSURE(object)
    PyObject* PyCell_Get(PyObject*)
    dict PyType_GetDict(PyTypeObject*)

cdef extern from "numpy/arrayobject.h":
    cnp.dtype PyArray_DescrFromScalar(object)

cnp.import_array()

# These repeat the constants of the Python modules, and are compared with them below.
cdef enum:
    DESCRIBE, TRACE, PROMOTE

cdef enum:
    UNKNOWN, BY_IDENTITY, FOREIGN_ARRAY

cdef enum:
    READ_ROOT, READ_CONSTANT, READ_SELF, READ_ITEM, READ_INDEX, READ_ATTRIBUTE, READ_NAMESPACE
    READ_CLASS, READ_CODE, READ_CELL, READ_FIELD, READ_APPLY

cdef enum:
    TEST_ANY, TEST_IDENTITY, TEST_EQUAL, TEST_SAME, TEST_LENGTH, TEST_KEYS, TEST_ARRAY

cdef enum:
    STEP_OUTPUT, STEP_TENSOR, STEP_CONSTANT, STEP_REGISTER, STEP_TUPLE, STEP_LIST, STEP_DICT
    STEP_CALL, STEP_ARGUMENT

if (DTYPE, PROMOTE, FOREIGN_ARRAY, READ_APPLY, TEST_ARRAY, STEP_ARGUMENT) != (
    tokens.DTYPE, tokens.PROMOTE, tokens.FOREIGN_ARRAY, checks.APPLY, checks.ARRAY, results.ARGUMENT
):
    raise ImportError("the extensions were built from another version of tensorconv")

cdef enum:
    MAX_RESULT_DEPTH = 16

cdef object absent = checks.ABSENT, graph_variable = GRAPH, host_device = HOST_DEVICE
cdef object ordered_dict = OrderedDict, default_dict = defaultdict, namespace_type = SimpleNamespace
cdef object may_share_memory = np.may_share_memory, numpy_bool = np.bool_
cdef tuple builtin_dtypes = tuple(
    [cnp.PyArray_DescrFromType(number) for number in range(cnp.NPY_CLONGDOUBLE + 1)]
)
cdef dict listeners = monitoring.LISTENERS
cdef Py_ssize_t max_countdown_count = _cache_py.MAX_COUNTDOWN_COUNT
cdef uint64_t[256] class_kinds  # The version tag of a class, and in the low two bits its kind.


@cython.final
cdef class Key:
    cdef bytes words
    cdef tuple objects
    cdef Py_hash_t hash

    def __hash__(self):
        return self.hash

    def __eq__(self, other):
        if type(other) is not Key:
            return NotImplemented
        return self.words == (<Key>other).words and self.objects == (<Key>other).objects


cdef struct Traversal:
    KeyBuilder key
    RefStack leaves
    RefStack roots
    int detail
    int mode
    bint is_converted
    Py_ssize_t max_value_count
    Py_ssize_t value_count  # Of the items of containers.
    PyObject* alias_indices  # An owned dict, or NULL.


cdef inline void init_traversal(Traversal* state, int detail, int mode, Py_ssize_t limit) noexcept:
    init_key_builder(&state.key, get_sequence_items(<PyObject*>builtin_dtypes))
    init_ref_stack(&state.leaves)
    init_ref_stack(&state.roots)
    state.detail, state.mode, state.max_value_count = detail, mode, limit
    state.is_converted = False
    state.value_count, state.alias_indices = 0, NULL


cdef inline void free_traversal(Traversal* state) noexcept:
    free_key_builder(&state.key)
    free_ref_stack(&state.leaves)
    free_ref_stack(&state.roots)
    release_ref(state.alias_indices)


cdef inline int get_class_kind(object value) except -1:
    cdef uint64_t tag = get_type_version(get_type(<PyObject*>value)), word = class_kinds[tag & 255]
    if word >> 2 != tag or tag == 0:
        word = tokens.get_class_kind(value)
        tag = get_type_version(get_type(<PyObject*>value))
        class_kinds[tag & 255] = tag << 2 | word
    return word & 3


cdef inline bint add_builtin(Traversal* state, object value) except -1:
    """Add an ndarray or a scalar, and return whether `value` is one."""
    if is_exact_ndarray(value):
        if state.mode != DESCRIBE:
            if cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.NPY_OBJECT:
                return False
            push_ref(&state.leaves, value)
        add_array(&state.key, <cnp.ndarray>value, state.detail)
        return True
    if type(value) is float and state.mode != DESCRIBE:
        add_word(&state.key, FLOAT_TAG, 0)
        push_ref(&state.roots, value)
        return True
    return add_scalar(&state.key, value)


cdef int add_alias_index(Traversal* state, object value) except -1:
    """Add the index of `value` among the objects for which `tokens.has_identity` holds."""
    if state.alias_indices == NULL:
        indices = {}
        state.alias_indices = new_ref(<PyObject*>indices)
    indices = <dict>state.alias_indices
    index = indices.setdefault(<size_t><PyObject*>value, len(indices))
    return add_word(&state.key, ALIAS_TAG, index)


cdef bint add_library_value(Traversal* state, object value) except -1:
    """Add a host tensor or variable, or a numeric NumPy scalar or dtype, if `value` is one."""
    cdef int number
    if (array := get_tensor_array(value)) is not None:
        if state.mode != DESCRIBE:
            add_word(&state.key, TENSOR_TAG, 0)
        return add_builtin(state, array)
    if is_variable(value):
        if (array := get_tensor_array(value._value)) is None:
            return False
        add_array(&state.key, array, state.detail)
        add_alias_index(state, value)
        return push_ref(&state.leaves, value) == 0
    if isinstance(value, cnp.dtype):
        number = get_type_number(<PyObject*>value)
        return number != OTHER_DTYPE and add_word(&state.key, DTYPE_TAG, number) == 0
    if not cnp.PyArray_CheckAnyScalar(value) or not isinstance(value, cnp.generic):
        return False
    dtype = PyArray_DescrFromScalar(value)
    if (number := get_type_number(<PyObject*>dtype)) == OTHER_DTYPE:
        return False
    add_shape(&state.key, number, 0, NULL, state.detail)
    if state.mode != DESCRIBE:
        add_word(&state.key, NUMPY_SCALAR_TAG, 0)
        push_ref(&state.leaves, value)
    return True


cdef inline bint flatten_dict(Traversal* state, object mapping, RefStack* pending) except -1:
    """Add the keys in insertion order and push the values, if the keys are strings or ints."""
    cdef DictEntry* entries = get_dict_entries(<PyObject*>mapping)
    cdef Py_ssize_t i, count = get_dict_size(<PyObject*>mapping)
    if entries == NULL:
        mapping = (<dict>mapping).copy()
        if not all([type(key) is str or type(key) is int for key in mapping]):
            return False
        add_word(&state.key, DICT_TAG, len(mapping))
        push_sequence_items(tuple(mapping), &state.key.objects)
        return push_items(tuple(mapping.values()), pending) == 0
    add_word(&state.key, DICT_TAG, count)
    reserve_refs(&state.key.objects, count)
    reserve_refs(pending, count)
    for i in range(count):
        push_owned_ref(&state.key.objects, new_ref(entries[i].key))
        push_owned_ref(pending, new_ref(entries[count - 1 - i].value))
    return True


cdef bint flatten_standard_mapping(
    Traversal* state, object mapping, int kind, RefStack* pending
) except -1:
    """Add a mapping or a namespace of the standard library, if it has only string keys."""
    if type(mapping) is namespace_type:
        items = vars(mapping).copy()
    elif kind == FROZENDICT or type(mapping) is default_dict or (
        type(mapping) is ordered_dict and not vars(mapping)
    ):
        items = dict(mapping.items())
    else:
        return False
    if get_dict_entries(<PyObject*>items) == NULL:
        return False
    add_object(&state.key, type(mapping))
    add_word(&state.key, DICT_TAG, len(items))
    push_sequence_items(tuple(items), &state.key.objects)
    for key in sorted(items, reverse=True):
        push_ref(pending, items[key])
    if type(mapping) is default_dict:
        push_ref(&state.roots, mapping.default_factory)
    return True


cdef bint flatten_record(
    Traversal* state, object value, int kind, KindCache* kinds, RefStack* pending
) except -1:
    """Add a namedtuple or a dataclass that has no attributes besides its children."""
    cdef Py_ssize_t base = pending.size
    handler = get_handler_of_kind(value, kind, kinds)
    fields = handler.declared_fields if kind == FIELDS else ()
    if has_instance_attributes(value, fields) or handler.static_fields:
        return False
    if get_type(<PyObject*>value).tp_finalize != NULL:
        return False
    if get_type(<PyObject*>value).tp_richcompare == (<PyTypeObject*>object).tp_richcompare:
        add_alias_index(state, value)
    push_children(value, kind, handler, pending)
    add_word(&state.key, NODE_TAG, pending.size - base)
    add_object(&state.key, type(value))
    return True


cdef int add_spec(Traversal* state, tuple spec) except -1:
    cdef cnp.npy_intp[64] sizes
    dtype, shape, device = spec
    cdef int axis, number = get_type_number(<PyObject*><cnp.dtype?>dtype)
    cdef int rank = UNKNOWN_RANK if shape is None else min(len(shape), 64)
    for axis in range(rank % UNKNOWN_RANK):
        sizes[axis] = -1 if shape[axis] is None else shape[axis]
    add_shape(&state.key, number, rank, sizes, state.detail)
    if number == OTHER_DTYPE:
        add_object(&state.key, dtype)
    return 0 if device == host_device else add_object(&state.key, device)


cdef enum:
    NO_KEY, ADDED_LEAF, ADDED_CONTAINER


cdef int add_described(Traversal* state, object value, RefStack* pending) except -1:
    """Add any value, as `tokens.describe_argument` describes it."""
    if (description := tokens.describe_argument(value, state.mode)) is None:
        return NO_KEY
    if description.spec is not None:
        add_spec(state, description.spec)
        state.is_converted |= <bint>description.is_converted
        push_ref(&state.leaves, description.leaf)
    if tokens.has_identity(value, description):
        add_alias_index(state, value)
    if description.token is not None:
        add_object(&state.key, description.token)
    if description.root is not absent:
        push_ref(&state.roots, description.root)
    push_items(tuple(description.children), pending)
    return ADDED_CONTAINER if description.is_container else ADDED_LEAF


cdef int add_other(Traversal* state, object value, KindCache* kinds, RefStack* pending) except -1:
    cdef TensorView view
    cdef int kind
    if add_library_value(state, value):
        return ADDED_LEAF
    elif PyMethod_Check(value):
        add_identity(&state.key, value.__func__)
        add_identity(&state.key, value.__self__)
        push_ref(&state.roots, value)
        return ADDED_LEAF
    elif (kind := get_node_kind(value, kinds)) != LEAF and state.max_value_count == 0:
        return NO_KEY
    elif kind == NAMEDTUPLE or kind == FIELDS:
        if flatten_record(state, value, kind, kinds, pending):
            return ADDED_CONTAINER
    elif kind == DICT_SUBCLASS or kind == FROZENDICT or kind == NAMESPACE:
        if flatten_standard_mapping(state, value, kind, pending):
            return ADDED_CONTAINER
    elif kind == LEAF:
        if (kind := get_class_kind(value)) == BY_IDENTITY:
            add_identity(&state.key, value)
            push_ref(&state.roots, value)
            return ADDED_LEAF
        if kind == FOREIGN_ARRAY and state.mode == TRACE:
            return NO_KEY
        if state.mode == DESCRIBE and view_tensor(value, &view) and view.type_number >= 0:
            add_shape(
                &state.key, view.type_number, view.ndim, <cnp.npy_intp*>view.shape, state.detail
            )
            return ADDED_LEAF
    return add_described(state, value, pending)


cdef inline int add_value(
    Traversal* state, object value, KindCache* kinds, RefStack* pending
) except -1:
    """Add a value that is not an ndarray or a scalar, and push its children."""
    cdef Py_ssize_t base = pending.size
    if type(value) is dict:
        if get_dict_size(<PyObject*>value) > state.max_value_count:
            return NO_KEY
        if flatten_dict(state, value, pending):
            return ADDED_CONTAINER
        return add_described(state, value, pending)
    if type(value) is not list and type(value) is not tuple:
        try:
            return add_other(state, value, kinds, pending)
        except Exception:
            return NO_KEY  # `_handle_miss` reports it, with its path.
    if get_sequence_length(<PyObject*>value) > state.max_value_count:
        return NO_KEY
    push_items(value, pending)
    add_word(&state.key, LIST_TAG if type(value) is list else TUPLE_TAG, pending.size - base)
    return ADDED_CONTAINER


cdef bint add_structure(Traversal* state, object structure) except -1:
    cdef RefStack pending
    cdef KindCache kinds = init_kind_cache(COMPOSITES | RECORDS)
    cdef Py_ssize_t base, depth = 0, checkpoint = FIRST_CHECKPOINT
    cdef unsigned int step_count = 0
    cdef int outcome
    value = structure
    init_ref_stack(&pending)
    try:
        while True:
            if not add_builtin(state, value):
                reserve_refs(&pending, 1)
                push_owned_ref(&pending, NULL)  # It lies below the children of each container.
                depth, step_count, base = depth + 1, step_count + 1, pending.size
                outcome = add_value(state, value, &kinds, &pending)
                state.value_count += pending.size - base
                if outcome == NO_KEY or state.value_count > state.max_value_count:
                    return False
                if outcome == ADDED_CONTAINER and depth > MAX_DEPTH:
                    return False
                if state.value_count > checkpoint:
                    check_expansion([structure], COMPOSITES, None, state.value_count // 4096)
                    checkpoint = 2 * state.value_count
                if step_count & 0xFFF == 0:
                    PyErr_CheckSignals()
            while pending.size and peek_ref(&pending) == NULL:
                pending.size -= 1
                depth -= 1
            if pending.size == 0:
                return True
            value = pop_ref(&pending)
    finally:
        free_ref_stack(&pending)


cdef inline bint add_arguments(
    Traversal* state, PyObject** values, Py_ssize_t count, tuple dynamic_indices
) except -1:
    cdef Py_ssize_t i
    cdef bint has_dynamic = get_sequence_length(<PyObject*>dynamic_indices)
    for i in range(count):
        if has_dynamic and i in dynamic_indices:
            add_object(&state.key, type(<object>values[i]))
        elif not add_builtin(state, <object>values[i]):
            if not add_structure(state, <object>values[i]):
                return False
    return True


def build_key(values, dynamic_indices, detail, mode, max_value_count=sys.maxsize):
    cdef Traversal state
    cdef Key key = Key.__new__(Key)
    items = tuple(values)
    init_traversal(&state, detail, mode, max_value_count)
    try:
        if not add_arguments(
            &state, get_sequence_items(<PyObject*>items), len(items), dynamic_indices
        ):
            return None
        key.hash = compute_hash(&state.key)
        key.words = (<char*>state.key.words)[:8 * state.key.size]
        key.objects = move_refs_to_sequence(&state.key.objects, new_tuple(state.key.objects.size))
        leaves = move_refs_to_sequence(&state.leaves, new_list(state.leaves.size))
        roots = move_refs_to_sequence(&state.roots, new_list(state.roots.size))
        return key, leaves, roots, state.is_converted
    finally:
        free_traversal(&state)


cdef struct Check:
    int read
    int test
    Py_ssize_t source
    Py_ssize_t index  # `argument`, if that is an index.
    size_t number  # `expected`, if that is an address, a length or a register.
    PyObject* argument  # Borrowed from `Guard.checks`, as is `expected`.
    PyObject* expected


cdef inline object get_item(object mapping, PyObject* key):
    cdef PyObject* item = get_dict_item(<PyObject*>mapping, key)
    return absent if item == NULL else steal_ref(item)


cdef inline object get_namespace(object holder):
    if PyType_Check(holder):
        return PyType_GetDict(<PyTypeObject*>holder)
    if get_type(<PyObject*>holder).tp_dictoffset == 0:
        return {}
    return get_instance_dict(holder, NULL)


cdef inline object read_value(Check* check, object holder):
    cdef PyObject* item
    if holder is absent or check.read == READ_SELF:
        return holder
    if check.read == READ_ATTRIBUTE:
        return get_item(get_namespace(holder), check.argument)
    if check.read == READ_CLASS:
        return type(holder)
    if check.read == READ_ITEM:
        return get_item(holder, check.argument) if type(holder) is dict else absent
    if check.read == READ_NAMESPACE:
        return get_namespace(holder)
    if check.read == READ_FIELD:
        return getattr(holder, <object>check.argument, absent)
    if check.read == READ_APPLY:
        return checks.apply_reader(holder, <object>check.argument)
    if check.read == READ_INDEX:
        if type(holder) is not list and type(holder) is not tuple:
            return absent
        item = get_sequence_item(<PyObject*>holder, check.index)
    elif not PyFunction_Check(holder):
        return absent
    elif check.read == READ_CODE:
        return <object>PyFunction_GET_CODE(holder)
    else:
        item = PyFunction_GET_CLOSURE(holder)
        if item == NULL or check.index >= get_sequence_length(item):
            return absent
        item = PyCell_Get(get_sequence_items(item)[check.index])
    return absent if item == NULL else steal_ref(item)


cdef inline bint is_same_value(object left, object right) except -1:
    cdef double first, second
    if left is right or type(left) is not type(right):
        return left is right
    if type(left) is float:
        first, second = get_float_value(<PyObject*>left), get_float_value(<PyObject*>right)
        return memcmp(&first, &second, 8) == 0 or (first != first and second != second)
    if type(left) is int or type(left) is str:
        return left == right
    return checks.is_same_value(left, right)


cdef bint has_keys(object mapping, tuple keys) except -1:
    cdef Py_ssize_t i, position = 0
    cdef PyObject* key
    if not isinstance(mapping, dict) or get_dict_size(<PyObject*>mapping) != len(keys):
        return False
    with cython.critical_section(mapping):
        for i in range(len(keys)):
            if not next_dict_item(<PyObject*>mapping, &position, &key, NULL):
                return False
            if not is_same_value(<object>key, keys[i]):
                return False
    return True


cdef bint matches_snapshot(object value, object snapshot) except -1:
    if not is_exact_ndarray(value):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef PyObject** fields = get_sequence_items(<PyObject*>snapshot)
    cdef tuple shape = <tuple>fields[1], strides = <tuple>fields[2]
    cdef bytes data = <bytes>fields[3]
    cdef int axis
    if get_descr(array) != fields[0] and <object>get_descr(array) != <object>fields[0]:
        return False
    if cnp.PyArray_NDIM(array) != len(shape):
        return False
    for axis in range(len(shape)):
        if cnp.PyArray_DIM(array, axis) != <Py_ssize_t>shape[axis]:
            return False
        if cnp.PyArray_STRIDE(array, axis) != <Py_ssize_t>strides[axis]:
            return False
    if not cnp.PyArray_ISONESEGMENT(array) or cnp.PyArray_NBYTES(array) != len(data):
        return array.tobytes("A") == data
    return memcmp(cnp.PyArray_DATA(array), <char*>data, len(data)) == 0


cdef inline bint passes_test(Check* check, object value, RefStack* registers) except -1:
    if check.test == TEST_IDENTITY:
        return <size_t><PyObject*>value == check.number
    if check.test == TEST_ANY:
        return True
    if check.test == TEST_EQUAL:
        return is_same_value(value, <object>check.expected)
    if check.test == TEST_SAME:
        return <PyObject*>value == registers.items[check.number]
    if check.test == TEST_ARRAY:
        return matches_snapshot(value, <object>check.expected)
    if check.test == TEST_KEYS:
        return has_keys(value, <tuple>check.expected)
    return type(value) in (list, tuple, dict) and <size_t>len(value) == check.number


@cython.final
@cython.no_gc_clear
cdef class Guard:
    cdef readonly tuple checks
    cdef Check* items
    cdef Py_ssize_t count

    def __cinit__(self, guard_checks):
        cdef Check* item
        self.checks = tuple(guard_checks)
        self.items = <Check*>PyMem_Malloc((len(self.checks) + 1) * sizeof(Check))
        if self.items == NULL:
            raise MemoryError
        for read, source, argument, test, expected in self.checks:
            item = self.items + self.count
            item.read, item.source, item.test = read, source, test
            item.argument, item.expected = <PyObject*>argument, <PyObject*>expected
            item.index = argument if item.read == READ_INDEX or item.read == READ_CELL else 0
            item.number = expected if item.test in (TEST_IDENTITY, TEST_SAME, TEST_LENGTH) else 0
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.items)

    cdef inline bint run_checks(self, RefStack* roots, RefStack* registers) except -1:
        cdef Check* check
        cdef Py_ssize_t i
        truncate_refs(registers, 0)
        reserve_refs(registers, self.count)
        for i in range(self.count):
            check = self.items + i
            if check.read == READ_CONSTANT:
                value = <object>check.argument
            elif check.read != READ_ROOT:
                value = read_value(check, <object>registers.items[check.source])
            elif check.source < roots.size:
                value = <object>roots.items[check.source]
            else:
                return False
            if not passes_test(check, value, registers):
                return False
            push_owned_ref(registers, new_ref(<PyObject*>value))
        return True

    def evaluate_checks(self, list roots not None):
        cdef RefStack root_stack, registers
        init_ref_stack(&root_stack)
        init_ref_stack(&registers)
        try:
            push_sequence_items(roots, &root_stack)
            if not self.run_checks(&root_stack, &registers):
                return None
            return move_refs_to_sequence(&registers, new_list(registers.size))
        finally:
            free_ref_stack(&root_stack)
            free_ref_stack(&registers)


cdef inline bint may_overlap(object left, object right) except -1:
    """Do as `np.may_share_memory`, which two arrays with different owners need not call."""
    if is_exact_ndarray(left) and is_exact_ndarray(right) and left is not right:
        if cnp.PyArray_FLAGS(left) & cnp.PyArray_FLAGS(right) & cnp.NPY_ARRAY_OWNDATA:
            return False
    return may_share_memory(left, right)


@cython.final
@cython.internal
cdef class Step:
    cdef int kind
    cdef Py_ssize_t index  # `argument`, if that is an index.
    cdef object argument
    cdef tuple children

    def __cinit__(self, step):
        self.kind, self.argument, self.children = step
        if self.kind in (STEP_OUTPUT, STEP_TENSOR, STEP_REGISTER):
            self.index = self.argument

    cdef object build_container(self, RefStack* built):
        cdef Py_ssize_t i, count = len(self.children)
        cdef PyObject** values = built.items
        if self.kind == STEP_DICT:
            keys = <tuple>self.argument
            return {keys[i]: <object>values[<Py_ssize_t>self.children[i]] for i in range(count)}
        items = new_tuple(count) if self.kind == STEP_TUPLE else new_list(count)
        for i in range(count):
            get_sequence_items(<PyObject*>items)[i] = new_ref(values[<Py_ssize_t>self.children[i]])
        return self.argument(items) if self.kind == STEP_CALL else items


cdef inline object wrap_output(object output):
    cdef bint is_storable = type(output) is not int
    if is_exact_ndarray(output):
        is_storable = cnp.PyArray_ISNOTSWAPPED(output) and not cnp.PyArray_ISOBJECT(output)
    return wrap_result(output) if is_storable else results.convert_result(output)


@cython.final
cdef class Replay:
    cdef Program program
    cdef tuple steps, float_indices, disjoint_pairs, required_strides

    def __init__(self, program, steps, float_indices, disjoint_pairs, required_strides):
        self.program, self.steps = program, tuple([Step(step) for step in steps])
        self.float_indices, self.disjoint_pairs = tuple(float_indices), tuple(disjoint_pairs)
        self.required_strides = tuple(required_strides)

    cdef inline bint accepts(self, RefStack* leaves, RefStack* registers) except -1:
        cdef Py_ssize_t leaf_index, register
        for leaf_index, strides in self.required_strides:
            if (<object>leaves.items[leaf_index]).strides != strides:
                return False
        for leaf_index, register in self.disjoint_pairs:
            if may_overlap(<object>leaves.items[leaf_index], <object>registers.items[register]):
                return False
        return True

    cdef object execute(
        self, PyObject** values, Py_ssize_t count, RefStack* leaves, RefStack* registers
    ):
        """`leaves` becomes the slots of the program, and then holds the value of each step."""
        cdef RefStack outputs
        cdef Py_ssize_t i
        for i in self.float_indices:
            push_ref(leaves, <object>registers.items[i])
        init_ref_stack(&outputs)
        try:
            self.program.execute(leaves, &outputs)
            truncate_refs(leaves, 0)
            for i in range(len(self.steps)):
                step = <Step>get_sequence_items(<PyObject*>self.steps)[i]
                if step.kind == STEP_OUTPUT:
                    push_ref(leaves, <object>outputs.items[step.index])
                elif step.kind == STEP_TENSOR:
                    push_ref(leaves, wrap_output(<object>outputs.items[step.index]))
                elif step.kind == STEP_CONSTANT:
                    push_ref(leaves, step.argument)
                elif step.kind == STEP_REGISTER:
                    push_ref(leaves, <object>registers.items[step.index])
                elif step.kind == STEP_ARGUMENT:
                    push_ref(leaves, step.argument(copy_to_list(values, count)))
                else:
                    push_ref(leaves, step.build_container(leaves))
            return pop_ref(leaves)
        finally:
            free_ref_stack(&outputs)

    def run(self, values, list leaves not None, list registers not None):
        cdef RefStack leaf_stack, register_stack
        items = tuple(values)
        init_ref_stack(&leaf_stack)
        init_ref_stack(&register_stack)
        try:
            push_sequence_items(leaves, &leaf_stack)
            push_sequence_items(registers, &register_stack)
            return self.execute(
                get_sequence_items(<PyObject*>items), len(items), &leaf_stack, &register_stack
            )
        finally:
            free_ref_stack(&leaf_stack)
            free_ref_stack(&register_stack)


cdef object convert_result(PyObject* result, bint is_private, int depth):
    """Do as `results.convert_result`, without a copy of an array that nothing else refers to."""
    cdef Py_ssize_t i, position = 0
    cdef PyObject* key
    cdef PyObject* item
    is_private = is_private and is_uniquely_referenced(result)
    value = <object>result
    if is_exact_ndarray(value) and get_type_number(get_descr(value)) != OTHER_DTYPE:
        is_private = is_private and cnp.PyArray_FLAGS(value) & cnp.NPY_ARRAY_OWNDATA
        return wrap_result(value if is_private else cnp.PyArray_NewCopy(value, cnp.NPY_KEEPORDER))
    if isinstance(value, cnp.number) or type(value) is numpy_bool:
        return wrap_result(value)
    if value is None or type(value) in (int, float, bool, str):
        return value
    if get_tensor_array(value) is not None:
        return value
    # The items of a private container can be borrowed, since no other code can change it.
    if depth < MAX_RESULT_DEPTH and is_private and type(value) in (tuple, list):
        items = [
            convert_result(get_sequence_items(result)[i], True, depth + 1)
            for i in range(len(value))
        ]
        return items if type(value) is list else tuple(items)
    if depth < MAX_RESULT_DEPTH and is_private and type(value) is dict:
        converted = {}
        while next_dict_item(result, &position, &key, &item):
            converted[<object>key] = convert_result(item, True, depth + 1)
        return converted
    return results.convert_result(value)


@cython.final
cdef class Entry:
    cdef readonly Key key
    cdef readonly Guard guard
    cdef readonly object target, record
    cdef public long long last_use

    def __init__(self, Key key not None, Guard guard not None, target, record):
        self.key, self.guard, self.target, self.record = key, guard, target, record

    cdef inline bint matches_call(self, Traversal* state, RefStack* registers) except -1:
        return (
            self.last_use >= 0
            and has_contents(&state.key, self.key.words, self.key.objects)
            and self.guard.run_checks(&state.roots, registers)
            and (state.mode == DESCRIBE or (<Replay>self.target).accepts(&state.leaves, registers))
        )


@cython.final
cdef class BoundCachedMethod:
    cdef Vectorcall vectorcall
    cdef object method

    def __cinit__(self, method):
        self.method, self.vectorcall = method, call_bound_method
        enable_vectorcall(self, <PyTypeObject*>BoundCachedMethod, &self.vectorcall, False)

    def __call__(self, /, *args, **kwargs):
        return call_with_tuple(self, args, kwargs)

    def __getattr__(self, name):
        return self.method.__func__._get_bound_attribute(self.method, name)

    @property
    def __doc__(self):
        return self.method.__doc__

    def __repr__(self):
        return repr(self.method)

    def __eq__(self, other):
        return type(other) is BoundCachedMethod and self.method == (<BoundCachedMethod>other).method

    def __hash__(self):
        return hash(self.method)

    def __reduce__(self):
        return self.method.__reduce__()


cdef object call_bound_method(object bound, PyObject** args, size_t flags, PyObject* names):
    return call_vector((<BoundCachedMethod>bound).method, args, flags, names)


cdef inline bint is_current(object snapshot) except -1:
    """Do as `DefaultsSnapshot.is_current`."""
    cdef PyObject** fields = get_sequence_items(<PyObject*>snapshot)
    cdef PyObject* positional = PyFunction_GET_DEFAULTS(<object>fields[0])
    if (<PyObject*>None if positional == NULL else positional) != fields[1]:
        return False
    if PyFunction_GET_KW_DEFAULTS(<object>fields[0]) == NULL:
        return get_sequence_length(fields[2]) == 0
    current = (<object>fields[0]).__kwdefaults__ or {}
    for name, value in <tuple>fields[2]:
        if get_item(current, <PyObject*>name) is not value:
            return False
    return len(current) == get_sequence_length(fields[2])


cdef object call_cache(object wrapper, PyObject** args, size_t flags, PyObject* names):
    cdef Cache cache = <Cache>wrapper
    cdef Py_ssize_t i, count = get_positional_count(flags)
    if names == NULL and count == cache.positional_count == cache.parameter_count:
        return cache.invoke(args)
    cdef bint is_variadic = cache.has_args and cache.has_kwargs and cache.parameter_count == 2
    if not is_variadic and is_current(cache._initial_defaults):
        return cache.inherited_vectorcall(wrapper, args, flags, names)
    keywords = () if names == NULL else <tuple>names
    kwargs = {keywords[i]: <object>args[count + i] for i in range(len(keywords))}
    if is_variadic:
        values = tuple(copy_to_list(args, count)), kwargs
    else:
        values = tuple(cache._get_current_parameters().bind(copy_to_list(args, count), kwargs))
    return cache.invoke(get_sequence_items(<PyObject*>values))


cdef class Cache(FunctionWrapper):
    cdef Vectorcall inherited_vectorcall
    cdef readonly object _initial_defaults
    cdef readonly object _body
    cdef readonly tuple _dynamic_indices
    cdef readonly int _detail, _mode
    cdef readonly bint _returns_tensors, _has_input_signature
    cdef readonly dict _table, _countdowns
    cdef public long long _hit_count, _miss_count
    cdef public Py_ssize_t _default_countdown, _max_value_count
    cdef list recent  # Holds the entry of the last hit. A list is safe to share between threads.

    def __cinit__(self):
        self.inherited_vectorcall = self.vectorcall

    def __init__(
        self, body, parameters, dynamic_indices, detail, mode, returns_tensors, has_input_signature
    ):
        FunctionWrapper.__init__(self, parameters)
        self._body, self._dynamic_indices, self._detail = body, dynamic_indices, detail
        self._mode, self._returns_tensors = mode, returns_tensors
        self._has_input_signature = has_input_signature
        self._table, self._countdowns, self.recent = {}, {}, [None]
        self._max_value_count = sys.maxsize
        self._initial_defaults = snapshot_defaults(body)
        self.vectorcall = call_cache if self._initial_defaults else self.inherited_vectorcall

    def __get__(self, instance, owner):
        if instance is None:
            return self
        return BoundCachedMethod.__new__(BoundCachedMethod, new_bound_method(self, instance))

    cdef object invoke(self, PyObject** values):
        if (self._mode != DESCRIBE and is_context_var_set(graph_variable, None)) or (
            get_dict_size(<PyObject*>listeners)
            and <unsigned long>PyThread_get_thread_ident() in listeners
        ):
            return self._call_nested(copy_to_list(values, self.parameter_count))
        return self.dispatch(values, self._has_input_signature)

    cdef object dispatch(self, PyObject** values, bint needs_conversion):
        cdef Traversal state
        cdef RefStack registers
        cdef Entry entry
        cdef Py_hash_t key_hash = -1
        init_traversal(&state, self._detail, self._mode, self._max_value_count)
        init_ref_stack(&registers)
        try:
            if (entry := self.find_entry(values, &state, &registers, &key_hash)) is not None:
                self.count_hit(entry)
                if self._mode == DESCRIBE:
                    return self.call_function(entry.target, values, True)
                return (<Replay>entry.target).execute(
                    values, self.parameter_count, &state.leaves, &registers
                )
        finally:
            free_traversal(&state)
            free_ref_stack(&registers)
        if needs_conversion:
            converted = tuple(self._convert_arguments(copy_to_list(values, self.parameter_count)))
            return self.dispatch(get_sequence_items(<PyObject*>converted), False)
        if not self.count_down(key_hash):
            return self._handle_miss(copy_to_list(values, self.parameter_count))
        if self._mode == PROMOTE if key_hash == -1 else state.is_converted:
            return self._call_converted(copy_to_list(values, self.parameter_count))
        result = self.call_function(self._body, values, False)
        return convert_result(<PyObject*>result, True, 0) if self._returns_tensors else result

    cdef inline Entry find_entry(
        self, PyObject** values, Traversal* state, RefStack* registers, Py_hash_t* key_hash
    ):
        cdef Entry entry
        if not add_arguments(state, values, self.parameter_count, self._dynamic_indices):
            return None
        recent = <Entry>self.recent[0]
        if recent is not None and recent.matches_call(state, registers):
            return recent
        key_hash[0] = compute_hash(&state.key)
        if not self._table:
            return None
        for entry in <tuple>self._table.get(key_hash[0], ()):
            if entry is not recent and entry.matches_call(state, registers):
                self.recent[0] = entry
                return entry
        return None

    cdef inline void count_hit(self, Entry entry) noexcept:
        with cython.critical_section(self):
            self._hit_count += 1
            if entry.last_use >= 0:
                entry.last_use = self._hit_count + self._miss_count

    cdef bint count_down(self, object key_hash) except -1:
        found = self._countdowns.get(key_hash)
        cdef Py_ssize_t remaining = self._default_countdown if found is None else found
        if remaining == 0:
            return False
        if len(self._countdowns) > max_countdown_count:
            self._countdowns.clear()
        self._countdowns[key_hash] = remaining - 1
        with cython.critical_section(self):
            self._miss_count += 1
        return True

    def _forget_recent_entry(self):
        self.recent[0] = None
