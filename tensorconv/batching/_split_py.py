"""`unstack`: splitting a batch into records."""

import copy as copy_module
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.adapters import MetadataChecker, get_adapter
from tensorconv.adapters.device_lookup import download_arrays, find_device
from tensorconv.batching._lookup_py import (
    FLATTEN_MODES,
    flatten_record,
    get_options,
    get_plan,
    parse_axis,
)
from tensorconv.batching._options import UNSTACK
from tensorconv.batching._unpad import restore_rows
from tensorconv.conversion import ConversionRequest, convert_value
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.errors import Path, StructureError, describe, format_path, make_error
from tensorconv.nest import _classify, _treedef
from tensorconv.nest._diagnostics import IsLeaf, make_mutation_error
from tensorconv.nest._value_kinds import ARRAY

FLATTEN_MODE = FLATTEN_MODES[UNSTACK]


def unstack(
    batch: Any,
    *,
    axis: int = 0,
    pad: Any = None,
    pack: Any = None,
    keep: Any = None,
    optional: Any = None,
    copy: bool = False,
    is_leaf: IsLeaf = None,
) -> list[Any]:
    """Split `batch` into one record for each row: the inverse of `stack`.

    A row of an array is a view. A 1-D array gives NumPy scalars, a list gives its items, and
    `None` gives `None`.

    Args:
        batch: A structure whose fields all have the same number of rows.
        axis: The index of the batch axis in each array.
        pad: The option that built the batch. Each row is cut by the mask or lengths that it names.
        pack: Likewise, with the offsets that it names.
        keep: The lists whose items are rows, whatever those hold.
        optional: The keys that the other options may name although the batch lacks them.
        copy: Whether each row gets memory of its own.
        is_leaf: Returns whether a container is one field.

    >>> tc.unstack({"obs": np.eye(2), "name": ["a", "b"]})
    [{'obs': array([1., 0.]), 'name': 'a'}, {'obs': array([0., 1.]), 'name': 'b'}]
    """
    return split_rows(*read_columns(batch, axis, pad, pack, keep, optional, copy, is_leaf))


def read_columns(
    batch: Any, axis: Any, pad: Any, pack: Any, keep: Any, optional: Any, copy: Any, is_leaf: IsLeaf
) -> tuple[_treedef.TreeDefBase, list[Any], int]:
    """Return the structure of a record, an indexable column for each field, and the row count."""
    axis = parse_axis(axis)
    restored: dict[Path, list[Any]] = {}
    if pad is not None or pack is not None:
        batch, restored = restore_rows(batch, axis, (pad, pack, keep, optional), is_leaf)
    options = get_options(UNSTACK, 0, None, (*[None] * 6, keep, optional), [])
    changes_axes = axis != 0 or bool(restored)
    columns, treedef = flatten_record(batch, options.guide, UNSTACK, is_leaf, changes_axes)
    if keep is not None:
        get_plan(options, treedef)  # It raises for a key that matches nothing.
    paths = _treedef.get_leaf_paths(treedef)
    checker = MetadataChecker(only_axis=0)
    first_index, row_count = None, 0
    for index, path in enumerate(paths):
        if path in restored:
            column: Any = restored[path]
        elif (column := columns[index]) is None:
            continue
        else:
            column = _read_column(column, path, axis, bool(copy), checker)
        if first_index is None:
            first_index, row_count = index, len(column)
        elif len(column) != row_count:
            other = format_path(paths[first_index], "batch")
            reason = f"it has {len(column)} rows, but {other} has {row_count}"
            raise make_error(StructureError, "batch", path, reason)
        if copy and not isinstance(column, np.ndarray):
            column = [_copy_row(row) for row in list(column)]
        elif copy and (column.ndim > 1 or column.dtype.names):
            column = [row.copy() for row in list(column)]
        columns[index] = column
    if first_index is None:
        raise StructureError("batch: it has no array or list to count the rows by", ())
    return treedef, columns, row_count


def _read_column(column: Any, path: Path, axis: int, copies: bool, checker: MetadataChecker) -> Any:
    location = ErrorLocation("batch", lambda steps: (*path, *steps), has_options=False)
    if (device := find_device(column)) is not None:
        if device.get_dtype(column) is not None and -column.ndim <= axis < column.ndim:
            return list(device.move_axis(column, axis, 0))
        (column,) = download_arrays([column], [device])
    if not isinstance(column, np.ndarray | list) and _classify.get_value_kinds((column,)) == ARRAY:
        has_labels = not axis and get_adapter(type(column)).get_metadata is not None
        if has_labels and (conflict := checker.add(column, 0, path)):
            other = format_path(conflict.first_location, "batch")
            raise location.make_error((), conflict.format_reason(other))
        column = convert_value(column, ConversionRequest(copy=copies or None), location)
    if isinstance(column, np.ndarray) and -column.ndim <= axis < column.ndim:
        return np.moveaxis(column, axis, 0) if axis else column
    if isinstance(column, Sequence) and not isinstance(column, str | bytes):
        return column
    raise location.make_error((), f"{describe(column)} has no batch axis" + f" {axis}" * bool(axis))


def _copy_row(row: Any) -> Any:
    if not isinstance(row, list | np.ndarray):
        return row if (device := find_device(row)) is None else device.copy_array(row)
    # `deepcopy` recurses once for each level, so its memo gets the copy of each list in advance.
    memo: dict[int, Any] = {}
    contents, pending = [], [row]
    while pending:
        if type(value := pending.pop()) is list and id(value) not in memo:
            memo[id(value)], items = [], value.copy()
            contents.append((value, items))
            pending += items
    for value, items in contents:
        memo[id(value)] += [copy_module.deepcopy(item, memo) for item in items]
    return copy_module.deepcopy(row, memo)


def split_rows(treedef: _treedef.TreeDefBase, columns: list[Any], row_count: int) -> list[Any]:
    """Return a record for each row of `columns`. Each row of a column that is `None` is `None`."""
    records: list[Any] = [None] * row_count  # Too many rows fail here, before any is built.
    columns = [tuple(column) if type(column) is list else column for column in columns]
    if any(column is not None and len(column) != row_count for column in columns):
        raise make_mutation_error()
    for row in range(row_count):
        leaves = [None if column is None else column[row] for column in columns]
        records[row] = treedef.unflatten(leaves)
    return records
