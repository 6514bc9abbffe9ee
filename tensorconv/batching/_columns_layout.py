"""Stacking, padding and packing an adapter's column, with no Python object per row.

A function returns `None` for a column that it does not handle, which includes any invalid one. The
column is then split into rows, so that its result or error is that of `stack`.
"""

from typing import Any

import numpy as np

from tensorconv.adapters import ListArray, NullableArray, StructArray
from tensorconv.adapters.results import densify_lists, gather_lists, get_shape, split_first_axis
from tensorconv.batching._columns_py import FieldColumn, get_column_rows, is_numeric
from tensorconv.batching._context import BatchContext
from tensorconv.batching._derived_py import store_item_layout, store_pad_layout
from tensorconv.batching._layout_py import get_padded_sizes
from tensorconv.batching._plan import FieldPlan
from tensorconv.batching._ragged_options import Pad, get_axis_rules, resolve_axes
from tensorconv.batching._rows_py import cast_pad_value
from tensorconv.conversion import allocate_array, convert_value
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import ConversionError


def stack_column(context: BatchContext, index: int, column: Any) -> Array | None:
    """Return the output of the field at `index`, whose rows are those of `column`."""
    field = context.plan.get_field(index)
    if field.item_options or not is_numeric(column):
        return None
    is_scalar = type(column) is not ListArray and len(get_shape(column)) == 1
    if not (field.pad or field.pack) or (is_scalar and not field.is_ragged):
        return _convert_values(context, index, column, True)
    if (lists := _get_lists(column, field.allows_null_rows)) is None:
        return None
    if field.pad is not None:
        return _pad_lists(context, index, lists, field.pad)
    if field.has_spec or (array := _convert_values(context, index, lists.values, True)) is None:
        return None
    store_item_layout(context, index, np.diff(lists.offsets).tolist())
    return array


def measure_column(field: FieldPlan, column: Any) -> list[int] | None:
    """Return the greatest row length of a list column that is padded on its first axis."""
    if field.pad is None or field.pad.axis != 0 or type(column) is not ListArray:
        return None
    longest, limit = int(np.diff(column.offsets).max()), get_axis_rules(field.pad)[0].limit
    return [longest if limit is None else min(longest, limit)]


def get_field_rows(field: FieldPlan, column: Any) -> list[Any]:
    """Return the rows of `column`. The innermost lists of a padded or packed field are arrays."""
    if field.is_ragged and type(column) is ListArray and type(column.values) is ListArray:
        return column.split_values(get_field_rows(field, column.values))
    return get_column_rows(column)


def split_struct_lists(field: FieldPlan, column: Any) -> dict[Any, Any] | None:
    """Return a column of lists of structs as one item whose leaves are `FieldColumn`s of lists."""
    if not field.is_ragged or (lists := _get_lists(column, field.allows_null_rows)) is None:
        return None

    def split_items(items: Any) -> Any:
        if type(items) is not StructArray:
            leaf = ListArray(lists.offsets, items)
            if is_numeric(items):
                return FieldColumn(leaf)
            is_text = type(items) is list and type(items[0]) is str
            return FieldColumn(get_column_rows(leaf)) if is_text else None
        record = dict(zip(items.field_names, map(split_items, items.fields), strict=True))
        is_complete = len(record) == len(items.fields) and None not in record.values()
        return record if is_complete and items.null_mask is None else None

    has_structs = type(lists.values) is StructArray and len(lists.values)
    return split_items(lists.values) if has_structs else None


def _get_lists(column: Any, allows_null_rows: bool) -> ListArray | None:
    if type(column) is ListArray:
        return column if column.null_mask is None or allows_null_rows else None
    return split_first_axis(column) if len(get_shape(column)) > 1 else None


def _convert_values(context: BatchContext, index: int, values: Any, copy: bool) -> Array | None:
    """Return a dense column in the dtype of the field. Unless `copy`, it may be a view."""
    if type(values := densify_lists(values) if type(values) is ListArray else values) is ListArray:
        return None
    if 0 in get_shape(values) or (type(values) is NullableArray and values.null_mask.all()):
        return None
    request = context.make_request(index)._replace(copy=copy or None)
    try:
        array = convert_value(values, request, context.get_location(index))
    except ConversionError:
        return None
    return np.ascontiguousarray(array) if copy else array


def _get_row_rank(column: Any) -> int:
    if type(column) is ListArray:
        return 1 + _get_row_rank(column.values)
    return len(get_shape(column)) - 1


def _pad_lists(context: BatchContext, index: int, lists: ListArray, pad: Pad) -> Array | None:
    """Return `lists` padded, if the axes of `pad` are the leading axes of a row."""
    axes = resolve_axes(pad, _get_row_rank(lists))
    if axes is None or max(axes) >= len(axes):
        return None
    rules, values, lengths_by_axis = get_axis_rules(pad), lists, []
    for axis in range(len(axes)):
        if (level := _get_lists(values, axis == 0)) is None or not len(level.values):
            return None
        lengths, limit = np.diff(level.offsets), rules[axes.index(axis)].limit
        if limit is not None and lengths.max() > limit:
            if not pad.truncate:
                return None
            lengths = np.minimum(lengths, limit)
            starts = level.offsets[1:] - lengths if pad.truncate == "left" else level.offsets[:-1]
            level = gather_lists(level.values, starts, lengths, None)
        values = level.values
        lengths_by_axis.append(lengths)
    if (items := _convert_values(context, index, values, False)) is None:
        return None
    sizes = get_padded_sizes(context, index, [int(lengths_by_axis[axis].max()) for axis in axes])
    shape = len(lists), *[sizes[axes.index(axis)] for axis in range(len(axes))]
    location = context.get_location(index)
    array = allocate_array((*shape, *items.shape[1:]), items.dtype, location)
    array[...] = cast_pad_value(pad, array.dtype, location)
    mask, row_lengths = np.ones(len(lists), bool), []
    for size, lengths in zip(shape[1:], lengths_by_axis, strict=True):
        padded_lengths = np.zeros(mask.shape, np.int64)
        padded_lengths[mask] = lengths
        row_lengths.append(padded_lengths.reshape(len(lists), -1).max(axis=1))
        mask = np.arange(size)[:: -1 if pad.side == "left" else 1] < padded_lengths[..., None]
    array[mask] = items
    store_pad_layout(context, index, mask, np.stack([row_lengths[axis] for axis in axes], 1))
    return array
