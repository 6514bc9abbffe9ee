"""Converting the fields of one structure."""

cimport numpy as cnp
from cpython.dict cimport PyDict_Copy
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject

from tensorconv._cpython cimport (
    DictEntry, get_dict_entries, get_dict_size, get_sequence_items, get_sequence_length,
    get_type, is_builtin_number, is_direct_tuple_subclass, new_list, new_ref, new_tuple,
    new_tuple_subclass, replace_ref,
)
from tensorconv.batching._lookup_c cimport Field, flatten_record, get_field, get_plan
from tensorconv.batching._outputs_c cimport finish_batch
from tensorconv.conversion._cast_c cimport INFERRED
from tensorconv.conversion._promote_c cimport build_array, is_result_array
from tensorconv.nest._classify_c cimport (
    DICT, LEAF, LIST, NAMEDTUPLE, RECORDS, TUPLE, KindCache, get_node_kind, get_value_kind,
    init_kind_cache, is_known_leaf,
)
from tensorconv.nest._traversal_c cimport has_instance_attributes

from tensorconv.batching import _device_rows, _fields, _lookup_py
from tensorconv.errors import NestingError
from tensorconv.nest import _value_kinds
from tensorconv.nest._diagnostics import make_mutation_error

cnp.import_array()

cdef enum:
    MAX_MAP_DEPTH = 16
    MAX_MAP_COUNT = 1 << 17  # Of containers. Beyond these limits `flatten_record` checks the size.

cdef int NONE_KIND = _value_kinds.NONE, OBJECT_KIND = _value_kinds.OBJECT


cdef struct MapState:
    # One pass of `map_containers`.
    Field* field
    KindCache kind_cache
    Py_ssize_t container_count
    bint is_complete  # Whether no value was left for `flatten_record`.


cdef object convert_structure(Call call, object structure, RefStack* leaves):
    cdef Py_ssize_t index
    cdef MapState state
    original = structure
    call.plan = call.options.uniform_plan
    if call.plan is not None and call.exporter is call.copy is call.is_leaf is None:
        # With one plan for all fields their order is irrelevant, so no keys are sorted.
        state = MapState(call.plan.fields, init_kind_cache(RECORDS), 0, True)
        converted = map_containers(call, structure, &state, 0)
        if state.is_complete:
            return converted
        if state.container_count <= MAX_MAP_COUNT:
            structure = converted  # Its finished fields are kept.
    try:
        flatten_record(call, structure, leaves)
    except NestingError:
        if structure is not original:
            _lookup_py.check_nesting(original, None)  # In the copy, a cycle starts at another path.
        raise
    call.plan = get_plan(call)
    owned = True
    if call.exporter is not None and call.copy is not True:
        owned = [
            type(leaf := <object>leaves.items[index]) is list or is_builtin_number(leaf)
            for index in range(leaves.size)
        ]
    cdef set finished_indices = None
    if call.exporter is not None and call.exporter.device is not None:
        values = [<object>leaves.items[index] for index in range(leaves.size)]
        finished_indices = _device_rows.download_leaves(call.get_context(), values)
        for index in range(leaves.size):
            replace_ref(leaves.items + index, values[index])
    for index in range(leaves.size):
        if finished_indices and index in finished_indices:
            continue
        leaf = <object>leaves.items[index]
        if (output := convert_leaf(call, get_field(call, index), leaf)) is NotImplemented:
            output = _fields.finish_field(call.get_context(), index, leaf)
        replace_ref(leaves.items + index, output)
        if index & 0xFFF == 0xFFF:
            PyErr_CheckSignals()
    return finish_batch(call, leaves, owned)


cdef inline object convert_leaf(Call call, Field* field, object leaf):
    """Return the output for `leaf`, or `NotImplemented` if it needs `finish_field`."""
    cdef int float_code = call.options.float_code
    if call.copy is not True and is_result_array(leaf, field.dtype_code, float_code):
        return leaf
    if leaf is None and field.keeps_none or type(leaf) is str and not field.is_named:
        return leaf
    if call.copy is not False and (
        <object>field.missing is ... or type(leaf) is list or get_value_kind(leaf) != NONE_KIND
    ):
        if (array := build_array(
            leaf, field.dtype_code, float_code, <object>field.missing, call.copy is True,
            call.build_context, not field.is_named,
        )) is not None:
            return array
    return leaf if not field.is_named and get_value_kind(leaf) & OBJECT_KIND else NotImplemented


cdef inline object map_value(Call call, object value, MapState* state, int depth):
    if not is_known_leaf(<PyObject*>value, &state.kind_cache):
        return map_containers(call, value, state, depth)
    if (output := convert_leaf(call, state.field, value)) is NotImplemented:
        state.is_complete = False
        return value
    return output


cdef object map_containers(Call call, object value, MapState* state, int depth):
    """Return a copy of builtin containers, with those fields converted that need no fallback."""
    cdef Py_ssize_t i, count = -1
    if isinstance(value, list):  # The list rule can run user code, which may resize the list.
        count = get_sequence_length(<PyObject*>value)
    cdef int kind = DICT if type(value) is dict else get_node_kind(value, &state.kind_cache)
    cdef DictEntry* entries
    if kind == LEAF and (depth or state.field.dtype_code == INFERRED):  # A dtype names the root.
        if (output := convert_leaf(call, state.field, value)) is not NotImplemented:
            return output
    elif kind != LEAF and count >= 0 and count != get_sequence_length(<PyObject*>value):
        raise make_mutation_error()
    state.container_count += MAX_MAP_COUNT if depth == MAX_MAP_DEPTH else 1
    if state.container_count > MAX_MAP_COUNT:
        kind = LEAF
    if kind == DICT:
        result = PyDict_Copy(value)
        if (entries := get_dict_entries(<PyObject*>result)) == NULL:
            state.is_complete = state.is_complete and not result
            return result
        for i in range(get_dict_size(<PyObject*>result)):
            child = map_value(call, <object>entries[i].value, state, depth + 1)
            if <PyObject*>child != entries[i].value:
                replace_ref(&entries[i].value, child)
        return result
    if kind == NAMEDTUPLE and (
        not is_direct_tuple_subclass(type(value)) or has_instance_attributes(value, ())
    ) or kind not in (TUPLE, LIST, NAMEDTUPLE):
        state.is_complete = False
        return value
    value = tuple(value) if kind == LIST else value
    count = get_sequence_length(<PyObject*>value)
    if kind == NAMEDTUPLE:
        result = new_tuple_subclass(get_type(<PyObject*>value), count)
    else:
        result = new_list(count) if kind == LIST else new_tuple(count)
    for i in range(count):
        child = map_value(call, <object>get_sequence_items(<PyObject*>value)[i], state, depth + 1)
        get_sequence_items(<PyObject*>result)[i] = new_ref(<PyObject*>child)
    return result
