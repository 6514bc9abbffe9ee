"""The executor of `stack`, `concat` and `convert`."""

cimport numpy as cnp
from cpython.object cimport PyObject

from tensorconv._cpython cimport (
    RefStack, copy_docstrings, free_ref_stack, get_sequence_items, init_ref_stack, is_list_or_tuple,
    replace_ref,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray
from tensorconv.adapters._readers_c cimport IS_TABLE, get_adapter_flags
from tensorconv.batching._columns_c cimport split_columns, stack_column
from tensorconv.batching._convert_c cimport convert_structure
from tensorconv.batching._gather_c cimport create_none_list, read_records
from tensorconv.batching._layout_c cimport measure_rows
from tensorconv.batching._lookup_c cimport (
    CONCAT, CONVERT, KEPT, STACK, STACKED, UNSUPPORTED, Call, CompiledOptions, Field, get_field,
    get_options,
)
from tensorconv.batching._outputs_c cimport finish_batch
from tensorconv.batching._rows_c cimport write_rows
from tensorconv.conversion._builder_c cimport BuildContext, free_context, init_context
from tensorconv.conversion._cast_c cimport MAX_RANK, get_descr_code, get_dtype
from tensorconv.conversion._promote_c cimport build_array
from tensorconv.nest._classify_c cimport get_value_kinds
from tensorconv.nest._traversal_c cimport TreeDefBuilder, free_treedef_builder, init_treedef_builder

from collections.abc import Mapping

from tensorconv.adapters import get_exporter
from tensorconv.batching import _batch_py, _columns_py, _fields, _records
from tensorconv.batching._columns_layout import get_field_rows
from tensorconv.conversion import as_copy_mode
from tensorconv.errors import ArgumentError
from tensorconv.nest import _value_kinds

cnp.import_array()

cdef int NONE_KIND = _value_kinds.NONE, NUMBER_KIND = _value_kinds.NUMBER
cdef int OBJECT_KIND = _value_kinds.OBJECT, ARRAY_KIND = _value_kinds.ARRAY
cdef int NODE_KIND = _value_kinds.NODE
cdef object FieldColumn = _columns_py.FieldColumn
cdef object zero = 0
cdef tuple default_options = tuple(
    [look_up_options(operation, zero, None, (None,) * 8, None) for operation in range(3)]
)


cdef inline CompiledOptions look_up_options(
    int operation, axis, float_dtype, tuple values, list buffers
):
    return get_options(operation, axis, float_dtype, get_sequence_items(<PyObject*>values), buffers)


cdef inline Call create_call(CompiledOptions options, to, device, is_leaf):
    cdef Call call = Call.__new__(Call)
    call.options, call.is_leaf = options, is_leaf
    if device is not None or type(to) is not str or to != "numpy":
        call.exporter = get_exporter(to, device)
        call.exports_views = device is None and type(to) is str and to == "torch"
        if call.exporter is not None and options.operation != CONVERT:
            call.allocate = call.exporter.allocate
    return call


cdef object execute_call(Call call, object data):
    """Run `call` on a structure for `convert`, or on a sequence of records."""
    cdef TreeDefBuilder builder
    cdef BuildContext build_context
    cdef RefStack outputs
    call.builder, call.build_context = &builder, &build_context
    init_treedef_builder(&builder)
    init_context(&build_context)
    init_ref_stack(&outputs)
    try:
        if call.options.operation == CONVERT:
            return convert_structure(call, data, &outputs)
        read_records(call, data, &outputs)
        finish_columns(call, &outputs)
        return finish_batch(call, &outputs, True)
    finally:
        free_ref_stack(&outputs)
        free_context(&build_context)
        free_treedef_builder(&builder)


def convert(
    structure, *, dtype=None, float_dtype=None, spec=None, missing=..., to="numpy", device=None,
    copy=None, is_leaf=None,
):
    if dtype is float_dtype is spec is None and missing is ...:
        options = default_options[CONVERT]
    else:
        values = dtype, spec, None, missing, None, None, None, None
        options = look_up_options(CONVERT, zero, float_dtype, values, None)
    cdef Call call = create_call(<CompiledOptions>options, to, device, is_leaf)
    call.copy = copy if copy is None or type(copy) is bool else as_copy_mode(copy)
    return execute_call(call, structure)


def stack(
    records, *, dtype=None, float_dtype=None, pad=None, pack=None, keep=None, optional=None,
    axis=0, spec=None, missing=..., out=None, to="numpy", device=None, is_leaf=None,
):
    cdef list buffers = None if out is None else []
    if (
        dtype is float_dtype is pad is pack is keep is optional is spec is out is None
        and missing is ... and axis is zero
    ):
        options = default_options[STACK]
    else:
        values = dtype, spec, out, missing, pad, pack, keep, optional
        options = look_up_options(STACK, axis, float_dtype, values, buffers)
    cdef Call call = create_call(<CompiledOptions>options, to, device, is_leaf)
    call.buffers = buffers
    return stack_records(call, records, spec)


def stack_columns(columns, **options):
    cdef Call call = parse_keywords(options, None)
    records = split_columns(columns, call.options.source, call.is_leaf is not None)
    return stack_records(call, records, options.get("spec"))


cdef object stack_records(Call call, object records, object spec):
    if not is_list_or_tuple(records) and get_adapter_flags(records) & IS_TABLE:
        records = split_columns(records, call.options.source, call.is_leaf is not None)
    elif not is_list_or_tuple(records):
        has_is_leaf = call.is_leaf is not None
        records = _records.snapshot_records(records, "records", call.options.source, has_is_leaf)
    if not records:
        buffers = call.buffers or []
        return _batch_py.stack_no_records(call.options.source, spec, call.exporter, buffers)
    if call.options.optional is not None:
        keep = call.options.source.keep
        records = _records.fill_absent_keys(tuple(records), call.options.optional, keep)
    return execute_call(call, records)


cdef Call parse_keywords(dict keywords, object allocate):
    cdef list buffers = []
    if not _batch_py.STACK_KEYWORDS.issuperset(keywords):
        _batch_py.check_options(**keywords)
    values = tuple([keywords.get(name) for name in _batch_py.OPTION_NAMES])
    axis, float_dtype = keywords.get("axis", zero), keywords.get("float_dtype")
    cdef Call call = create_call(
        look_up_options(STACK, axis, float_dtype, values, buffers),
        keywords.get("to", "numpy"), keywords.get("device"), keywords.get("is_leaf"),
    )
    call.buffers, call.allocate = buffers, call.allocate if allocate is None else allocate
    return call


def stack_into(data, allocate, /, **keywords):
    cdef Call call = parse_keywords(keywords, allocate)
    if not is_list_or_tuple(data) and isinstance(data, Mapping):
        data = split_columns(data, call.options.source, call.is_leaf is not None)
    return stack_records(call, data, keywords.get("spec"))


def concat(batches, *, axis=0, pad=None, keep=None, to="numpy", device=None, is_leaf=None):
    if not is_list_or_tuple(batches):
        batches = _records.snapshot_records(batches, "batches")
    if not batches:
        raise ArgumentError("there are no batches to join", ())
    if axis is zero and pad is keep is None:
        options = default_options[CONCAT]
    else:
        values = None, None, None, None, pad, None, keep, None
        options = look_up_options(CONCAT, axis, None, values, None)
    return execute_call(create_call(<CompiledOptions>options, to, device, is_leaf), batches)


cdef int finish_columns(Call call, RefStack* outputs) except -1:
    """Replace each list of row values, or each `FieldColumn`, by the output of its field."""
    cdef Py_ssize_t index
    if call.plan.derived_count:
        call.derived_arrays = create_none_list(call.plan.derived_count)
    if call.options.operation == CONCAT:
        call.columns = [<object>outputs.items[index] for index in range(outputs.size)]
    for index in range(outputs.size):
        if type(values := <object>outputs.items[index]) is list and type(values[0]) is FieldColumn:
            column = values[0].column
            replace_ref(outputs.items + index, column if type(column) is list else values[0])
    if call.plan.has_groups:
        measure_groups(call, outputs)
    for index in range(outputs.size):
        if is_exact_ndarray(values := <object>outputs.items[index]):
            continue
        if type(values) is FieldColumn:
            if (output := finish_column(call, index, values.column)) is not None:
                replace_ref(outputs.items + index, output)
                continue
            values = get_field_rows(call.plan.source.get_field(index), values.column)
        if get_field(call, index).method == UNSUPPORTED:
            output = NotImplemented
        elif call.options.operation == CONCAT:
            output = concat_field(call, index, <list>values)
        else:
            output = stack_field(call, index, <list>values)
        if output is NotImplemented:
            output = _fields.finish_field(call.get_context(), index, values)
        replace_ref(outputs.items + index, output)
    return 0


cdef int measure_groups(Call call, RefStack* outputs) except -1:
    cdef Py_ssize_t index
    cdef Field* field
    call.group_lengths = {}
    for index in range(outputs.size):
        field, values = get_field(call, index), <object>outputs.items[index]
        if field.group_index < 0 or is_exact_ndarray(values):
            continue
        rows = values if type(values) is list else values.column
        if field.method == UNSUPPORTED or (lengths := measure_rows(call, field, rows)) is None:
            lengths = _fields.measure_field(call.get_context(), index, values)
        if lengths is not None:
            previous = call.group_lengths.get(field.group_index, lengths)
            call.group_lengths[field.group_index] = [max(a, b) for a, b in zip(previous, lengths)]
    return 0


cdef object stack_field(Call call, Py_ssize_t index, list rows):
    """Return the output of a field that was not streamed, or `NotImplemented`."""
    cdef Field* field = get_field(call, index)
    if field.method == KEPT:
        return rows
    if not rows:
        return NotImplemented
    if type(first := rows[0]) is not str and (first is not None or field.method != STACKED):
        if field.method != STACKED or field.buffer_index >= 0 or call.allocate is not None:
            if (array := write_rows(call, index, rows)) is not None:
                return array
    if field.is_ragged:
        return NotImplemented
    cdef int kinds = get_value_kinds(rows)
    if kinds == NONE_KIND:
        return None if field.keeps_none or field.is_placeholder else NotImplemented
    if kinds & OBJECT_KIND:
        is_text = not (field.is_named or kinds & (NUMBER_KIND | ARRAY_KIND | NODE_KIND))
        return rows if is_text else NotImplemented
    if field.method != STACKED and kinds & ~(NONE_KIND | NUMBER_KIND):
        return NotImplemented
    if kinds & NODE_KIND and not field.is_named:
        if call.is_leaf is None or not (is_list_or_tuple(first) and call.is_leaf(first)):
            return NotImplemented
    array = build_array(
        rows, field.dtype_code, call.options.float_code, <object>field.missing, True,
        call.build_context, False,
    )
    return NotImplemented if array is None else array


cdef object finish_column(Call call, Py_ssize_t index, object column):
    if get_field(call, index).method != UNSUPPORTED:
        if (array := stack_column(call, index, column)) is not None:
            return array
    return _fields.finish_column(call.get_context(), index, column)


cdef object concat_field(Call call, Py_ssize_t index, list parts):
    """Return the joined parts of a field, or `NotImplemented`."""
    cdef Field* field = get_field(call, index)
    cdef Py_ssize_t derived_index
    if field.method == KEPT:
        return NotImplemented
    for derived_index in field.derived_indices:
        if derived_index >= 0:
            output_index = call.plan.derived[derived_index].output_index
            if output_index >= len(call.columns) or call.columns[output_index][0] is None:
                return NotImplemented  # The batches lack the mask or the lengths.
    if call.options.axis and field.moves_batch_axis:
        if field.method != STACKED:
            return NotImplemented
        return concatenate_arrays(parts, call.options.axis)
    if (array := write_rows(call, index, parts)) is not None:
        return array
    cdef int kinds = get_value_kinds(parts)
    if kinds == NONE_KIND:
        return None
    if not kinds & OBJECT_KIND or kinds & (NUMBER_KIND | ARRAY_KIND | NODE_KIND):
        return NotImplemented
    cdef list items = []
    for part in parts:
        if type(part) is not list:
            return NotImplemented
        items += <list>part
    return items


cdef object concatenate_arrays(list parts, int axis):
    """Join ndarrays of one core dtype along `axis`, or return `NotImplemented`."""
    for part in parts:
        if not is_exact_ndarray(part) or get_descr(part) != get_descr(parts[0]):
            return NotImplemented
    cdef int code = get_descr_code(<cnp.dtype>get_descr(parts[0]))
    if code < 0 or <object>get_descr(parts[0]) is not get_dtype(code) or abs(axis) >= MAX_RANK:
        return NotImplemented
    try:
        return cnp.PyArray_GETCONTIGUOUS(cnp.PyArray_Concatenate(parts, axis))
    except (MemoryError, ValueError):
        return NotImplemented


copy_docstrings(globals(), _batch_py)
