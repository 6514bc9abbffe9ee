"""Flattening the first record, and the cache that finds its plan."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mapping cimport PyMapping_Check
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, PyTypeObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.string cimport memcmp

from tensorconv._cpython cimport (
    NONE, DictEntry, PyDict_Type, PyUnicode_Type, free_ref_stack, get_dict_entries, get_dict_size,
    get_sequence_items, get_type, init_ref_stack, is_builtin_number, move_refs_to_sequence,
    new_tuple, pop_ref, push_ref, push_sequence_items, truncate_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray
from tensorconv.conversion._builder_c cimport get_source_cache
from tensorconv.conversion._cast_c cimport (
    BFLOAT16, MAX_RANK, get_descr_code, get_dtype, get_dtype_code, is_float_code,
)
from tensorconv.nest._classify_c cimport (
    FIELDS, LEAF, LIST, MAX_DEPTH, NAMEDTUPLE, KindCache, get_node_kind, has_keys,
    init_kind_cache, is_known_leaf,
)
from tensorconv.nest._traversal_c cimport Node, get_node, open_node, traverse_structure
from tensorconv.nest._treedef_c cimport TreeDefBase, create_treedef

import functools

from tensorconv.batching import _lookup_py, _option_keys, _options, _plan, _ragged_options
from tensorconv.batching._context import BatchContext
from tensorconv.conversion.dtypes import as_float_dtype
from tensorconv.errors import NestingError, StructureError

cnp.import_array()

cdef enum:
    OPTION_COUNT = 8
    MAX_TOKEN_COUNT = 48
    RECENT_OPTIONS_COUNT = 31
    MAX_OPTION_DEPTH = 16  # Deeper options are frozen in Python, which also reports cycles.

cdef int VALUES = _option_keys.VALUES, DTYPES = _option_keys.DTYPES, SPECS = _option_keys.SPECS
cdef int BUFFERS = _option_keys.BUFFERS, FLAGS = _option_keys.FLAGS
cdef int ALWAYS_LEAF = _options.ALWAYS_LEAF, SEQUENCE_IS_LEAF = _options.SEQUENCE_IS_LEAF
cdef int ARRAY_LIST_IS_LEAF = _options.ARRAY_LIST_IS_LEAF, SPLIT_LIST = _options.SPLIT_LIST
cdef int[OPTION_COUNT] leaf_kinds = _lookup_py.LEAF_KINDS
cdef object PARTIAL = _option_keys.PARTIAL, FLOAT = _option_keys.FLOAT
cdef object SPEC = _option_keys.SPEC, BUFFER = _option_keys.BUFFER
cdef object Pad = _ragged_options.Pad, Pack = _ragged_options.Pack
cdef object true_key = _option_keys.freeze_value(True)
cdef tuple dtype_keys = tuple(
    [(_option_keys.LITERAL, get_dtype(code)) for code in range(<int>BFLOAT16)]
)
cdef object inherited_guide = _lookup_py.INHERITED_GUIDE, zero = 0
cdef dict options_cache = {}
cdef list recent_options = [((), None)] * RECENT_OPTIONS_COUNT  # Each has its tokens and options.
cdef tuple option_markers = tuple([object() for _ in range(<int>OPTION_COUNT)])
cdef object dict_start = object(), dict_end = object()


cdef class CompiledPad:
    def __init__(self, pad):
        rules = _ragged_options.get_axis_rules(pad)
        self.value, self.is_left = pad.value, pad.side == "left"
        self.element_cache = [None]
        self.truncates, self.truncates_left = bool(pad.truncate), pad.truncate == "left"
        self.has_axis_tuple = isinstance(pad.axis, tuple)
        sizes = [abs(size or 0) for rule in rules for size in rule]
        self.axis_count = len(rules) if len(rules) <= MAX_ROW_RANK and max(sizes) < 1 << 30 else 0
        for i, rule in enumerate(rules[: self.axis_count]):
            self.axes[i], self.multiples[i] = rule.axis, rule.multiple_of
            self.lengths[i] = -1 if rule.length is None else rule.length
            self.limits[i] = PY_SSIZE_T_MAX if rule.limit is None else rule.limit


cdef class CompiledPlan:
    def __init__(self, plan):
        cdef Field* field
        cdef Py_ssize_t index
        self.source, self.derived_count, self.pads = plan, len(plan.derived), []
        self.field_count, self.stride = len(plan.fields), not plan.is_uniform
        self.fields = <Field*>PyMem_Malloc(self.field_count * sizeof(Field))
        self.derived = <Derived*>PyMem_Malloc(self.derived_count * sizeof(Derived))
        if self.fields == NULL or self.derived == NULL:
            raise MemoryError
        for index, source in enumerate(plan.derived):
            key, has_error = source.key, bool(source.error_reason)
            self.derived[index] = Derived(source.output_index, <PyObject*>key, has_error)
            self.has_nested_keys |= bool(source.parent_path)
        for index, source in enumerate(plan.fields):
            field = &self.fields[index]
            self.pads.append(pad := source.pad and CompiledPad(source.pad))
            field.method = KEPT if source.is_kept else PACKED if source.pack else STACKED
            if pad is not None:
                field.method = PADDED if (<CompiledPad>pad).axis_count else UNSUPPORTED
            if source.item_options or source.pack and (source.spec_shape or (None,))[0] is not None:
                field.method = UNSUPPORTED
            field.dtype_code = get_dtype_code(source.dtype)
            field.is_named, field.is_ragged = source.is_named, source.is_ragged
            field.is_placeholder, field.keeps_none = source.is_placeholder, source.keeps_none
            field.allows_null_rows = source.allows_null_rows
            field.moves_batch_axis = source.moves_batch_axis
            field.buffer_index, field.group_index = source.buffer_index, source.group_index
            field.derived_indices = source.derived_indices
            field.has_derived = max(source.derived_indices) >= 0
            missing, expected_shape = source.missing, source.expected_shape
            field.missing, field.expected_shape = <PyObject*>missing, <PyObject*>expected_shape
            field.pad = <PyObject*>pad
            self.has_groups |= field.group_index >= 0
            self.has_shapes |= expected_shape is not None

    def __dealloc__(self):
        PyMem_Free(self.fields)
        PyMem_Free(self.derived)


cdef class CompiledOptions:
    def __init__(self, options):
        self.source, self.guide, self.optional = options, options.guide, options.optional
        self.operation, self.mode = options.operation, _lookup_py.FLATTEN_MODES[options.operation]
        self.is_cacheable = options.is_cacheable
        self.mode |= _lookup_py.OTHER_AXIS if options.axis else 0
        self.float_code = get_dtype_code(options.float_dtype)
        self.axis = max(min(options.axis, MAX_RANK + 1), -MAX_RANK - 1)
        self.plans, self.recent_plan = {}, [((None,), None)]
        if options.is_uniform and (options.pad is None or options.pack is None):
            self.uniform_plan = CompiledPlan(_plan.compile_uniform_plan(options))


cdef class Call:
    cdef object get_treedef(self):
        if self.treedef is None:
            self.treedef = create_treedef(TreeDefBase, self.builder)
        return self.treedef

    cdef object get_context(self):
        if self.context is None:
            self.context = context = BatchContext(
                self.options.source, self.plan.source, self.get_treedef(), self.is_leaf,
                self.exporter, self.buffers or [], get_source_cache(self.build_context),
                [] if self.derived_arrays is None else self.derived_arrays,
            )
            context.copy, context.columns = self.copy, self.columns or []
            context.forced_leaves = self.forced_leaves or {}
            if self.group_lengths is not None:
                context.group_lengths = self.group_lengths
        return self.context


cdef object freeze_option(object option, int leaf_kind, list buffers, int depth):
    """Return the key that `_option_keys.freeze_option` returns."""
    cdef RefStack parts
    if option is None or option is ...:
        return None
    cdef bint is_set = type(option) is set and leaf_kind == FLAGS
    if depth == MAX_OPTION_DEPTH or not (type(option) is dict or type(option) is tuple or is_set):
        if (key := freeze_leaf(option, leaf_kind, buffers)) is None:
            return _option_keys.freeze_option(option, leaf_kind, buffers, depth)
        return key
    init_ref_stack(&parts)
    try:
        push_ref(&parts, PARTIAL)
        if type(option) is dict:
            for name, child in (<dict>option).items():
                push_ref(&parts, name)
                push_ref(&parts, freeze_option(child, leaf_kind, buffers, depth + 1))
        else:
            for index, child in enumerate(option):
                push_ref(&parts, child if is_set else index)
                push_ref(
                    &parts,
                    true_key if is_set else freeze_option(child, leaf_kind, buffers, depth + 1),
                )
        return move_refs_to_sequence(&parts, new_tuple(parts.size))
    finally:
        free_ref_stack(&parts)


cdef inline object freeze_leaf(object option, int leaf_kind, list buffers):
    """Return the key of a common option value, or `None`."""
    cdef double number
    cdef int code
    if option is True and (leaf_kind == VALUES or leaf_kind == FLAGS):
        return true_key
    if leaf_kind == VALUES:
        if type(option) is int or type(option) is str:
            return option
        if type(option) is float:
            number = option
            return FLOAT, PyBytes_FromStringAndSize(<char*>&number, 8)
        return option._key if type(option) is Pad or type(option) is Pack else None
    if leaf_kind == DTYPES:
        code = get_dtype_code(option)
        return dtype_keys[code] if 0 <= code < BFLOAT16 else None
    if leaf_kind == SPECS:
        return freeze_spec(option)
    if leaf_kind == BUFFERS and is_exact_ndarray(option) and cnp.PyArray_ISCARRAY(option):
        buffers.append((option, option))
        return BUFFER, <object>get_descr(option), len(buffers) - 1
    return None


cdef object freeze_spec(object spec):
    if PyMapping_Check(spec) and not (is_exact_ndarray(spec) or isinstance(spec, tuple)):
        return None
    dtype, shape = getattr(spec, "dtype", None), getattr(spec, "shape", None)
    if not (isinstance(dtype, cnp.dtype) and isinstance(shape, tuple)):
        return None
    cdef int code = get_descr_code(<cnp.dtype>dtype)
    if code < 0 or type(shape) is not tuple and getattr(shape, "ndims", 0) is None:
        return None
    for size in (shape := tuple(shape)):
        if size is not None and (type(size) is not int or size < 0):
            return None
    return SPEC, get_dtype(code), shape


cdef struct Tokens:
    Py_ssize_t size  # Above MAX_TOKEN_COUNT if the options are too large, or have mutable values.
    PyObject* items[MAX_TOKEN_COUNT + 1]  # Borrowed: no Python code runs while they are compared.


cdef inline void push_token(Tokens* tokens, PyObject* token) noexcept:
    if tokens.size <= MAX_TOKEN_COUNT:
        tokens.items[tokens.size] = token
        tokens.size += 1


cdef void push_option_tokens(Tokens* tokens, PyObject* option) noexcept:
    """Push the immutable objects that `option` consists of, with markers around each dict."""
    cdef DictEntry* entries
    cdef Py_ssize_t i
    cdef PyTypeObject* cls = get_type(option)
    push_token(tokens, <PyObject*>dict_start if cls == &PyDict_Type else option)
    if cls == &PyDict_Type and (entries := get_dict_entries(option)) != NULL:
        for i in range(get_dict_size(option)):
            if tokens.size <= MAX_TOKEN_COUNT:
                push_token(tokens, entries[i].key)
                push_option_tokens(tokens, entries[i].value)
        push_token(tokens, <PyObject*>dict_end)
    elif not (
        option == NONE or <object>option is ... or cls == <PyTypeObject*>Pad
        or cls == <PyTypeObject*>Pack or cls == &PyUnicode_Type or is_builtin_number(<object>option)
        or cls == <PyTypeObject*>type and not (<PyTypeObject*>option).tp_flags & Py_TPFLAGS_HEAPTYPE
    ):
        tokens.size = MAX_TOKEN_COUNT + 1


cdef inline void collect_tokens(Tokens* tokens, axis, float_dtype, PyObject** values) noexcept:
    """Replace `tokens` by those of each given option, after the marker of its index."""
    cdef Py_ssize_t i
    tokens.size = 0
    push_option_tokens(tokens, <PyObject*>axis)
    if float_dtype is not None:
        push_option_tokens(tokens, <PyObject*>float_dtype)
    for i in range(OPTION_COUNT):
        if values[i] != NONE and <object>values[i] is not ...:
            push_token(tokens, get_sequence_items(<PyObject*>option_markers)[i])
            push_option_tokens(tokens, values[i])


cdef inline bint are_same_objects(tuple first, PyObject** second, Py_ssize_t count) noexcept:
    return len(first) == count and not memcmp(
        get_sequence_items(<PyObject*>first), second, count * sizeof(PyObject*)
    )


cdef CompiledOptions get_options(int operation, axis, float_dtype, PyObject** values, list buffers):
    """Return the options. A loop that passes the same immutable values needs no key."""
    cdef Tokens tokens
    cdef Py_ssize_t i
    cdef size_t slot = operation
    collect_tokens(&tokens, axis, float_dtype, values)
    if tokens.size > MAX_TOKEN_COUNT:
        return find_options(operation, axis, float_dtype, values, buffers)
    for i in range(tokens.size):
        slot = slot * 31 + (<size_t>tokens.items[i] >> 4)
    slot %= RECENT_OPTIONS_COUNT
    objects, options = <tuple>recent_options[slot]
    if are_same_objects(<tuple>objects, tokens.items, tokens.size):
        if (<CompiledOptions>options).operation == operation:
            return <CompiledOptions>options
    # These references keep the addresses unique, and show whether Python code changes an option.
    cdef RefStack owned
    init_ref_stack(&owned)
    for i in range(tokens.size):
        push_ref(&owned, <object>tokens.items[i])
    objects = move_refs_to_sequence(&owned, new_tuple(owned.size))
    options = find_options(operation, axis, float_dtype, values, buffers)
    collect_tokens(&tokens, axis, float_dtype, values)
    if are_same_objects(objects, tokens.items, tokens.size):
        if (<CompiledOptions>options).is_cacheable:
            recent_options[slot] = objects, options
    return <CompiledOptions>options


cdef CompiledOptions find_options(
    int operation, axis, float_dtype, PyObject** values, list buffers
):
    cdef Py_ssize_t i
    cdef int code
    if type(axis) is not int:
        axis = _lookup_py.parse_axis(axis)
    if float_dtype is not None:
        code = get_dtype_code(float_dtype)
        float_dtype = get_dtype(code) if is_float_code(code) else as_float_dtype(float_dtype)
    cdef RefStack parts
    init_ref_stack(&parts)
    try:
        push_ref(&parts, operation)
        push_ref(&parts, axis)
        push_ref(&parts, float_dtype)
        for i in range(OPTION_COUNT):
            push_ref(&parts, freeze_option(<object>values[i], leaf_kinds[i], buffers, 0))
        key = move_refs_to_sequence(&parts, new_tuple(parts.size))
    finally:
        free_ref_stack(&parts)
    if (options := options_cache.get(key)) is None:
        options = CompiledOptions(source := _options.Options(key))
        if source.is_cacheable:
            _lookup_py.store_bounded(options_cache, key, options, _lookup_py.MAX_CACHED_OPTIONS)
    return <CompiledOptions>options


cdef inline int push_key(RefStack* parts, object key, CompiledOptions options) except -1:
    if type(key) is not str and type(key) is not int:
        key = options.source.named_keys.get(key, _lookup_py.UNNAMED_KEY)
    return push_ref(parts, key)


cdef CompiledPlan get_plan(Call call):
    cdef CompiledOptions options = call.options
    cdef Nodes* nodes = call.nodes
    cdef RefStack parts
    cdef Node* node
    cdef Py_ssize_t i, j
    if options.uniform_plan is not None and nodes.size:
        return options.uniform_plan
    init_ref_stack(&parts)
    try:
        for i in range(nodes.size):
            node = &nodes.items[i]
            push_ref(&parts, node.kind)
            push_ref(&parts, node.leaves_before)
            push_ref(&parts, node.arity)
            if has_keys(node.kind):
                for j in range(node.first_key, node.first_key + node.arity):
                    push_key(&parts, <object>nodes.keys[j].key, options)
            elif node.kind == NAMEDTUPLE or node.kind == FIELDS:
                push_ref(&parts, (<object>node.handler).fields)
            elif node.kind > LIST:
                push_ref(&parts, (source := get_node(nodes, node)).is_mapping)
                for key in source.keys:
                    push_key(&parts, key, options)
        structure_key, plan = <tuple>options.recent_plan[0]
        if are_same_objects(<tuple>structure_key, parts.items, parts.size):
            return <CompiledPlan>plan
        structure_key = move_refs_to_sequence(&parts, new_tuple(parts.size))
    finally:
        free_ref_stack(&parts)
    if (plan := options.plans.get(structure_key)) is None:
        sources = [get_node(nodes, &nodes.items[i]) for i in range(nodes.size)]
        plan = CompiledPlan(source := _plan.compile_plan(options.source, sources))
        if not source.is_cacheable:
            return <CompiledPlan>plan
        _lookup_py.store_bounded(options.plans, structure_key, plan, _lookup_py.MAX_CACHED_PLANS)
    options.recent_plan[0] = structure_key, plan
    return <CompiledPlan>plan


cdef struct Flattening:
    RefStack* leaves
    TreeDefBuilder* builder
    Py_ssize_t counted_leaves  # The leaves that precede the last node.
    int mode
    KindCache kind_cache


cdef int use_treedef(Call call, object treedef) except -1:
    """Make `treedef` the structure of the records of `call`."""
    call.treedef, call.nodes = treedef, &(<TreeDefBase?>treedef).nodes
    return 0


cdef int flatten_record(Call call, object record, RefStack* leaves) except -1:
    """Push the fields of `record`, and set the structure of `call` to that of `record`."""
    cdef int mode = call.options.mode
    cdef Flattening state = Flattening(leaves, call.builder, 0, mode, init_kind_cache(mode))
    call.nodes = &call.builder.nodes
    if call.options.guide is None:
        return traverse_structure(record, mode, call.is_leaf, leaves, call.builder)
    try:
        if flatten_guided(record, call.options.guide, call.is_leaf, &state):
            call.nodes.num_leaves = leaves.size
            if call.nodes.size > MAX_DEPTH:
                _lookup_py.check_nesting(record, call.is_leaf)
            return 0
    except (NestingError, StructureError):
        pass  # Its path lacks the guided steps, so the pure implementation raises it again.
    truncate_refs(leaves, 0)
    fields, treedef = _lookup_py.flatten_record(
        record, call.options.guide, call.options.operation, call.is_leaf, call.options.axis != 0
    )
    push_sequence_items(fields, leaves)
    return use_treedef(call, treedef)


cdef int flatten_subtree(object value, object is_leaf, Flattening* state) except -1:
    cdef Nodes* nodes = &state.builder.nodes
    cdef Py_ssize_t i, first_node = nodes.size
    cdef Py_ssize_t uncounted = state.leaves.size - state.counted_leaves
    traverse_structure(value, state.mode, is_leaf, state.leaves, state.builder)
    if nodes.size > first_node:
        nodes.items[first_node].leaves_before = uncounted
    for i in range(first_node, nodes.size):
        state.counted_leaves += nodes.items[i].leaves_before
    return 0


cdef bint flatten_guided(object value, object guide, object is_leaf, Flattening* state) except -1:
    """Flatten `value` as `guide` says. Return false if that needs the pure implementation."""
    cdef int rule = -1 if guide is None else (<tuple>guide)[0], kind = LEAF
    if rule == ALWAYS_LEAF or is_known_leaf(<PyObject*>value, &state.kind_cache):
        return push_ref(state.leaves, value) == 0
    if guide is None:
        return flatten_subtree(value, is_leaf, state) == 0
    if not (rule == SEQUENCE_IS_LEAF and (type(value) is list or type(value) is tuple)):
        if guide is inherited_guide or is_leaf is None or not is_leaf(value):
            kind = get_node_kind(value, &state.kind_cache)
    if kind == LEAF:
        if rule == SPLIT_LIST and type(value) is list:
            return False
        return push_ref(state.leaves, value) == 0
    if guide is inherited_guide:
        predicate = functools.partial(_lookup_py.is_padded_leaf, is_leaf)
        return flatten_subtree(value, is_array_list if is_leaf is None else predicate, state) == 0
    if rule == ARRAY_LIST_IS_LEAF and is_array_list(value):
        return push_ref(state.leaves, value) == 0
    if rule == SEQUENCE_IS_LEAF and not has_keys(kind):
        return False
    return flatten_children(value, kind, <tuple>guide, is_leaf, state)


def is_array_list(value):
    return isinstance(value, list) and _lookup_py.is_array_list(value)


cdef bint flatten_children(
    object container, int kind, tuple guide, object is_leaf, Flattening* state
) except -1:
    cdef RefStack children
    cdef Nodes* nodes = &state.builder.nodes
    cdef Py_ssize_t i
    default = inherited_guide if guide[2] else None
    init_ref_stack(&children)
    try:
        open_node(container, kind, state.mode, &state.kind_cache, &children, state.builder)
        node = &nodes.items[nodes.size - 1]  # Valid until another node is added.
        node.leaves_before = state.leaves.size - state.counted_leaves
        state.counted_leaves, first_key = state.leaves.size, node.first_key
        keys = None if has_keys(node.kind) else get_node(nodes, node).keys
        for i in range(children.size):
            key = <object>nodes.keys[first_key + i].key if keys is None else keys[i]
            child_guide = (<dict>guide[1]).get(key, default)
            if not flatten_guided(pop_ref(&children), child_guide, is_leaf, state):
                return False
        return True
    finally:
        free_ref_stack(&children)
