"""`finish_field`: converts any one field, or raises the error that explains why it cannot."""

import copy
import functools
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from tensorconv.batching import _outputs_py, _rows_py
from tensorconv.batching._columns_layout import (
    get_field_rows,
    measure_column,
    split_struct_lists,
    stack_column,
)
from tensorconv.batching._columns_py import FieldColumn
from tensorconv.batching._containers import is_mapping
from tensorconv.batching._context import BatchContext
from tensorconv.batching._derived_py import store_item_layout
from tensorconv.batching._device_rows import (
    find_field_device,
    finish_device_field,
    make_placeholder,
)
from tensorconv.batching._layout_py import measure_rows, suggest_pad, truncate_rows
from tensorconv.batching._lookup_py import FLATTEN_MODES
from tensorconv.batching._options import CONCAT, CONVERT, STACK
from tensorconv.batching._plan import BatchPlan, FieldPlan, compile_plan
from tensorconv.batching._records import (
    FIRST_RECORD,
    make_row_error,
    match_children,
)
from tensorconv.conversion import convert_value
from tensorconv.conversion.dtypes import TEXT
from tensorconv.errors import (
    Path,
    StructureError,
    StructureTypeError,
    TensorconvError,
    describe,
    format_path,
    make_error,
    type_name,
)
from tensorconv.nest import _classify, _treedef
from tensorconv.nest._comparison import Mismatch
from tensorconv.nest._diagnostics import get_node_path, make_mutation_error
from tensorconv.nest._handlers import RECORDS
from tensorconv.nest._registry import flatten_one_level, get_content_kinds
from tensorconv.nest._value_kinds import ARRAY, LIST, NODE, NONE, NUMBER, OBJECT


def finish_field(context: BatchContext, index: int, values: Any) -> Any:
    """Return the output for the field at `index`.

    `values` is the field's value for `convert`. Otherwise it is a list with the value of each
    row, or a `FieldColumn`.
    """
    field = context.plan.get_field(index)
    if context.options.operation == CONVERT:
        return _convert_leaf(context, index, field, values)
    finish_rows = _concat_field if context.options.operation == CONCAT else _stack_field
    if type(values) is FieldColumn:
        if (output := finish_column(context, index, values.column)) is not None:
            return output
        values = get_field_rows(field, values.column)
    elif not field.is_kept and (device := find_field_device(context, index, values)):
        finish_on_host = functools.partial(finish_rows, context, index, field)
        return finish_device_field(context, index, values, device, finish_on_host)
    return finish_rows(context, index, field, values)


def finish_column(context: BatchContext, index: int, column: Any) -> Any:
    """Return the output for an adapter's column, or `None` if it must be split into rows."""
    if isinstance(column, list):
        return None
    field = context.plan.get_field(index)
    if (item := split_struct_lists(field, column)) is None:
        return stack_column(context, index, column)
    leaves, treedef = _treedef.flatten_structure(
        _treedef.TreeDefBase, item, FLATTEN_MODES[CONVERT], None
    )
    columns = [leaf.column if type(leaf.column) is list else leaf for leaf in leaves]
    return _finish_item_fields(context, index, treedef, columns, np.diff(column.offsets).tolist())


def measure_field(context: BatchContext, index: int, values: Any) -> list[int] | None:
    """Return the greatest row length on each axis of the field's `Pad`, if the field is padded."""
    rows = values
    if type(values) is FieldColumn:
        if lengths := measure_column(context.plan.get_field(index), values.column):
            return lengths
        rows = get_field_rows(context.plan.get_field(index), values.column)
    if not context.plan.get_field(index).is_ragged and _classify.get_value_kinds(rows) & OBJECT:
        return None
    if find_field_device(context, index, rows):
        rows = [None if row is None else make_placeholder(tuple(row.shape), bool) for row in rows]
    return measure_rows(context, index, rows)


def _convert_leaf(context: BatchContext, index: int, field: FieldPlan, value: Any) -> Any:
    kind = _classify.get_value_kinds((value,))
    if kind == NONE and field.keeps_none:
        return value
    if not field.is_named and (kind & OBJECT or (kind == NODE and not _holds_data(value))):
        return value
    shape: Any = (field.spec_shape or ()) if kind == NONE else None
    return convert_value(
        value,
        context.make_request(index),
        context.get_location(index),
        shape=None if shape and None in shape else shape,
        source_cache=context.source_cache,
    )


def _stack_field(context: BatchContext, index: int, field: FieldPlan, rows: list[Any]) -> Any:
    if field.is_kept:
        return rows
    if field.is_placeholder and all(row is None for row in rows):
        return None
    if not rows:
        dtype = TEXT if field.dtype is None else field.dtype
        return _rows_py.make_empty_field(context, index, dtype)
    if field.is_ragged:
        if _are_mapping_lists(rows):
            return _stack_mapping_lists(context, index, field, rows)
        if field.item_options:
            reason = "it matches nothing: the data has one field there"
            raise context.make_option_error(index, next(iter(field.item_options)), reason)
    else:
        kinds = _classify.get_value_kinds(rows)
        if kinds & NODE and (field.pad or field.pack):
            kinds = functools.reduce(int.__or__, map(_get_padded_kind, rows))
        if kinds == NONE and field.keeps_none:
            return None
        if kinds & NODE and not field.is_named:
            if context.is_leaf is None or not any(map(context.is_leaf, rows)):
                if _are_mixed_lists(rows):
                    return _stack_mixed_lists(context, index, field, rows)
                _check_containers(context, index, rows, kinds)
            for row in rows:
                if _classify.get_value_kinds((row,)) == NODE:
                    kinds |= ARRAY if _holds_data(row) else OBJECT
        if kinds & OBJECT and not kinds & (NUMBER | ARRAY) and not field.is_named:
            return rows
    if field.pad or field.pack:
        write_rows = _rows_py.pad_rows if field.pad else _rows_py.pack_rows
        if (array := write_rows(context, index, rows)) is not None:
            return array
    if rows[0] is None and field.missing is ...:
        rows = rows[:1]  # The error is about this null, whatever the shape of the other rows.
    row_shape = context.get_row_shape(index)
    is_shapeless = row_shape and None not in row_shape and _classify.get_value_kinds(rows) == NONE
    return convert_value(
        rows,
        context.make_request(index),
        context.get_location(index, functools.partial(suggest_pad, context, index, rows)),
        shape=(len(rows), *row_shape) if is_shapeless else None,  # type: ignore[misc]
        source_cache=context.source_cache,
    )


def _concat_field(context: BatchContext, index: int, field: FieldPlan, parts: list[Any]) -> Any:
    if field.is_kept:
        return _concat_lists(context, index, parts, 0)
    kinds = _classify.get_value_kinds(parts)
    if kinds & NODE and field.is_ragged:
        kinds = ARRAY
    elif kinds & NODE and context.is_leaf is not None and any(map(context.is_leaf, parts)):
        kinds = ARRAY if all(map(_is_data, parts)) else OBJECT
    elif kinds & NODE:
        _check_containers(context, index, parts, kinds)
    if kinds == NONE:
        return None
    if kinds & OBJECT and not kinds & (NUMBER | ARRAY):
        return _concat_lists(context, index, parts, context.options.axis)
    return _rows_py.concat_rows(context, index, parts)


def _concat_lists(context: BatchContext, index: int, parts: list[Any], axis: int) -> list[Any]:
    items = []
    for row, part in enumerate(parts):
        if part is None:
            # `stack` returns None for a field that is None in every row. Other fields count them.
            others = [column[row] for column in context.columns]
            lengths = {len(each) for each in others if getattr(each, "ndim", type(each) is list)}
            part = [None] * lengths.pop() if len(lengths) == 1 else None
        if not isinstance(part, list) or axis != 0:
            reason = f"{describe(part)} has no axis {axis} to join along"
            raise context.get_location(index).make_error((row,), reason)
        items += part
    return items


def _holds_data(container: Any) -> bool:
    """Return whether `container` is a sequence that holds only numbers, nulls and arrays."""
    flattened = flatten_one_level(container, RECORDS)
    if flattened is None or flattened[0].handler.has_keys:
        return False
    is_sequence = flattened[0].handler.form not in ("fields", "registered")
    return is_sequence and not get_content_kinds(flattened[1]) & (NODE | OBJECT)


def _is_data(value: Any) -> bool:
    kind = _classify.get_value_kinds((value,))
    return _holds_data(value) if kind == NODE else not kind & OBJECT


def _get_padded_kind(value: Any) -> int:
    """Return the kind of `value`, where a list of arrays is one array."""
    kind: int = _classify.get_value_kinds((value,))
    return ARRAY if kind == NODE and isinstance(value, list) and _holds_data(value) else kind


def _check_containers(context: BatchContext, index: int, values: list[Any], kinds: int) -> None:
    """Raise if some rows hold a container where others hold a field, unless all of it is data."""
    if kinds & ARRAY and not any(isinstance(value, Mapping) for value in values):
        return
    container_rows = [
        row for row, value in enumerate(values) if _classify.get_value_kinds((value,)) == NODE
    ]
    if not container_rows:
        raise make_mutation_error()
    is_data = all(_holds_data(values[row]) for row in container_rows)
    if is_data and kinds & LIST and all(each is None or isinstance(each, list) for each in values):
        return
    path = context.get_path(index)
    mismatch = context.forced_leaves.get(path)
    row = mismatch.row if mismatch else container_rows[0]
    value, first = values[row], values[0]
    are_lists = isinstance(value, list) and isinstance(first, list)
    cls: type[TensorconvError]
    if are_lists and len(value) == len(first):
        cls, reason = StructureError, f"it holds other kinds of item than {FIRST_RECORD}"
    elif are_lists:
        cls = StructureError
        reason = f"it has {len(value)} items, but {FIRST_RECORD} has {len(first)}"
    elif mismatch:
        cls, reason = mismatch.error, mismatch.reason
    else:
        cls = StructureTypeError if isinstance(first, list) else StructureError
        reason = f"it is a {type_name(value)}, but {FIRST_RECORD} is a {type_name(first)}"
    if context.options.operation == STACK and (are_lists or type(value) is type(first)):
        reason += (
            "; name it in `pad` if it is ragged data"
            if is_data
            else "; name it in `keep`, or point at it with `is_leaf`, to keep each row's value"
        )
        reason += ", or in `pad` for an array per key" * _are_mapping_lists(values)
    elif context.options.operation == STACK and is_data and kinds & NONE:
        reason += "; give it a `spec` to make it one array, whose null rows `missing` fills"
    raise make_row_error(cls, context.root, row, path, reason)


def _are_mixed_lists(rows: list[Any]) -> bool:
    """Return whether all rows are equally long lists, of which some hold text beside numbers."""
    if not all(type(row) is list and len(row) == len(rows[0]) for row in rows):
        return False
    kinds = [_classify.get_value_kinds(row) for row in rows]
    has_text_and_data = any(kind & OBJECT and kind & (NUMBER | ARRAY) for kind in kinds)
    return has_text_and_data and not any(kind & NODE for kind in kinds)


def _stack_mixed_lists(context: BatchContext, index: int, field: FieldPlan, rows: list[Any]) -> Any:
    """Stack lists by position, as tuples are, where nulls hide that some are containers."""
    items: list[dict[Any, Any]] = [{}] * len(
        rows[0]
    )  # Dicts make the list a container, and `is_leaf` stops at them.
    _, treedef = _treedef.flatten_structure(
        _treedef.TreeDefBase, items, FLATTEN_MODES[STACK], dict.__instancecheck__
    )
    plan = BatchPlan((FieldPlan(field.dtype, field.missing, pad=field.pad),), is_uniform=True)
    columns = [list(column) for column in zip(*rows, strict=True)]
    prefix = context.get_path(index)
    return _finish_nested_fields(
        context, treedef, plan, columns, lambda path, at: (*at[:1], *prefix, *path, *at[1:])
    )


def _are_mapping_lists(rows: list[Any]) -> bool:
    """Return whether the first item of the first row that has one is a mapping."""
    first = next((row[0] for row in rows if type(row) in (list, tuple) and row), None)
    return first is not None and is_mapping(first)


def _stack_mapping_lists(
    context: BatchContext, index: int, field: FieldPlan, rows: list[Any]
) -> Any:
    """Return one padded or packed array for each key of the mappings in `rows`."""
    location, prefix = context.get_location(index), context.get_path(index)
    rows = [() if row is None and field.allows_null_rows else row for row in rows]
    for row, items in enumerate(rows):
        if type(items) not in (list, tuple):
            raise location.make_error((row,), f"expected a list of mappings, got {describe(items)}")
    first_row = next(row for row, items in enumerate(rows) if items)
    mode = FLATTEN_MODES[CONVERT]
    _, treedef = _treedef.flatten_structure(
        _treedef.TreeDefBase, rows[first_row][0], mode, context.is_leaf
    )
    columns: list[list[Any]] = [[] for _ in range(treedef.num_leaves)]
    for row, items in enumerate(rows):
        matches = [_treedef.flatten_up_to(treedef, item, RECORDS, match_children) for item in items]
        for position, mismatch in enumerate(matches):
            if isinstance(mismatch, Mismatch):
                path = get_node_path(_treedef.get_nodes(treedef), mismatch.index)
                first = format_path((first_row, *prefix, 0, *path), context.root)
                reason = mismatch.reason.replace(FIRST_RECORD, first)
                path = (row, *prefix, position, *path)
                raise make_error(mismatch.error, context.root, path, reason)
        for column, values in zip(columns, list(zip(*matches)) or [()] * len(columns)):  # noqa: B905
            column.append(list(values))
    return _finish_item_fields(context, index, treedef, columns, list(map(len, rows)))


def _finish_item_fields(
    context: BatchContext,
    index: int,
    treedef: _treedef.TreeDefBase,
    columns: list[Any],
    lengths: list[int],
) -> Any:
    """Return the output for lists of `lengths` items, given a column for each leaf of an item."""
    field, prefix = context.plan.get_field(index), context.get_path(index)
    options = copy.copy(context.options)
    options.dtype, options.missing = field.dtype, None if field.missing is ... else field.missing
    options.spec = options.out = options.pad = options.pack = options.keep = options.optional = None
    vars(options).update(field.item_options or {})
    item_fields = [
        item._replace(
            pad=field.pad,
            pack=field.pack,
            group_index=field.group_index,
            is_ragged=item.is_named
            or type(column) is FieldColumn
            or not _classify.get_value_kinds(chain.from_iterable(column)) & OBJECT,
        )
        for item, column in zip(
            compile_plan(options, _treedef.get_nodes(treedef)).fields, columns, strict=True
        )
    ]
    # The mask, lengths or offsets of the list are those of any array with as many items per row.
    store_item_layout(context, index, lengths)
    for position, item in enumerate(item_fields):
        if field.pad is not None and not item.is_ragged:
            # Text stays in lists, which must lose the same items.
            columns[position] = truncate_rows(columns[position], field.pad)
    return _finish_nested_fields(
        context,
        treedef,
        BatchPlan(tuple(item_fields)),
        columns,
        lambda path, at: (*at[:1], *prefix, *at[1:2], *(path if at[1:] else ()), *at[2:]),
    )


def _finish_nested_fields(
    context: BatchContext,
    treedef: _treedef.TreeDefBase,
    plan: BatchPlan,
    columns: list[Any],
    relocate: Callable[[Path, Path], Path],
) -> Any:
    """Return the exported container of arrays that one field of the records expands to."""
    nested = BatchContext(
        context.options, plan, treedef, None, context.exporter, [], context.source_cache, []
    )
    nested.relocate, nested.group_lengths = relocate, context.group_lengths
    outputs = [finish_field(nested, index, column) for index, column in enumerate(columns)]
    return _outputs_py.finish_batch(nested, outputs, True, None)
