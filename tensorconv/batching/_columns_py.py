"""Presenting a table, or a mapping of columns, to the executor as records.

A column that is one field becomes a `FieldColumn`, which every record shares. Only a column whose
rows are containers is split into rows. If there is no such column, one record stands for all.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tensorconv.adapters import (
    AdapterError,
    ListArray,
    MetadataChecker,
    NullableArray,
    StructArray,
    Table,
    column_to_list,
    read_column,
    read_table,
)
from tensorconv.adapters.results import get_shape, insert_nulls, split_first_axis
from tensorconv.batching._options import ALWAYS_LEAF, SEQUENCE_IS_LEAF, SPLIT_LIST, Guide, Options
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.errors import (
    ArgumentError,
    NestingError,
    Path,
    StructureError,
    describe,
    format_path,
    make_error,
    type_name,
)
from tensorconv.nest import _classify
from tensorconv.nest._value_kinds import NODE

_ROOT = "columns"
_MAX_DEPTH = 64
_TEXT_KINDS = "OSTU"


class FieldColumn:
    """The values of one field in all rows, as an adapter's column. It is a leaf of a record."""

    __slots__ = ("column",)

    def __init__(self, column: Any) -> None:
        self.column = column


def split_columns(columns: Any, options: Options, has_is_leaf: bool) -> list[Any]:
    """Return records that give the batch of `columns`, a table or a mapping of columns."""
    return split_records(read_columns(columns, options.keep), options, has_is_leaf)


def split_records(column: Any, options: Options, has_is_leaf: bool) -> list[Any]:
    """Return records that give the batch of the rows of `column`, an adapter's column."""
    if not len(column):
        return []
    if has_is_leaf or options.keep is True:
        # The predicate, or the result, needs each record's own values.
        return get_column_rows(column, options.keep)
    records = _split_column(column, options.guide, options.keep, options.optional is not None)
    return records if type(records) is list else [records]


def read_columns(columns: Any, keep: Any) -> StructArray:
    """Return `columns` as one column of records. `keep` is that option, in normal form."""
    if type(struct := _ColumnReader().read_value(columns, (), keep)) is StructArray:
        return struct
    hint = "pass records to stack"
    if hasattr(columns, "column_names"):
        hint = "pass a slice of it, such as dataset[:32]"
    reason = f"columns must be a table or a mapping of columns, got a {type_name(columns)}"
    raise ArgumentError(f"{reason}; {hint}", ())


class _ColumnReader:
    """Reads the columns of one call, and checks that they describe the same rows."""

    def __init__(self) -> None:
        self._first: tuple[Path, int] | None = None
        self._checker = MetadataChecker(only_axis=0)

    def read_value(self, value: Any, path: Path, keep: Any) -> Any:
        """Return `value`, which is at `path` in the columns, as a column, or else `None`."""
        if type(value) is list:
            column: Any = value.copy()
        elif isinstance(value, Mapping):
            return self._read_mapping(value, path, keep)
        elif (column := _read_array(value, path, keep is True)) is None:
            return None
        elif path and (conflict := self._checker.add(value, 0, path)) is not None:
            reason = conflict.format_reason(format_path(conflict.first_location, _ROOT))
            raise ErrorLocation(_ROOT).make_error(path, reason)
        first_path, row_count = self._first = self._first or (path, len(column))
        if len(column) != row_count:
            first = format_path(first_path, _ROOT)
            reason = f"it has {len(column)} rows, but {first} has {row_count}"
            raise make_error(StructureError, _ROOT, path, reason)
        return column

    def _read_mapping(self, mapping: Mapping[Any, Any], path: Path, keep: Any) -> StructArray:
        if len(path) == _MAX_DEPTH:
            reason = f"the mappings contain themselves, or are nested over {_MAX_DEPTH} levels deep"
            raise make_error(NestingError, _ROOT, path[:1], reason)
        keys, fields = [], []
        for key, value in list(mapping.items()):
            column = self.read_value(value, (*path, key), _get_entry(keep, key))
            if column is None:
                reason = f"expected a column with one value per row, got {describe(value)}"
                raise make_error(ArgumentError, _ROOT, (*path, key), reason)
            keys.append(key)
            fields.append(column)
        struct = StructArray(keys, fields, 0)
        if self._first is not None:
            _set_length(struct, self._first[1])
        return struct


def _set_length(struct: StructArray, row_count: int) -> None:
    """Set the length of `struct`, and of empty mappings that were read before the first column."""
    struct.length = row_count
    for field in struct.fields:
        if type(field) is StructArray and not field.length:
            _set_length(field, row_count)


def read_located_table(value: Any, path: Path) -> Table | None:
    """Return `read_table(value)`, or raise its error with `path`."""
    try:
        return read_table(value)
    except AdapterError as error:
        raise ErrorLocation(_ROOT).wrap_adapter_error(error, path) from error.__cause__


def _read_array(value: Any, path: Path, is_kept: bool) -> Any:
    """Return a table, an array or a sequence as a column, or `None` for any other value."""
    if type(value) is ListArray:
        return value
    if is_kept and getattr(value, "ndim", None) and hasattr(value, "__dlpack__"):
        return list(value)  # The rows of a tensor stay tensors.
    if (table := read_located_table(value, path)) is not None:
        return StructArray(table.column_names, table.columns, table.row_count)
    try:
        column = read_column(value)
    except AdapterError as error:
        raise ErrorLocation(_ROOT).wrap_adapter_error(error, path) from error.__cause__
    if column is None and isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return column


def _get_entry(keep: Any, key: Any) -> Any:
    return keep.get(key) if type(keep) is dict else keep


def split_field(key: Any, column: Any, guide: Guide | None, keep: Any, has_optional: bool) -> Any:
    """Return a list with the value of each row, or one value that stands for all rows.

    `guide` and `keep` are the entries of those options for the struct that has `key`.
    """
    if (keep := _get_entry(keep, key)) is True:
        return FieldColumn(column_to_list(column))
    return _split_column(column, guide and guide.children.get(key), keep, has_optional)


def _split_column(column: Any, guide: Guide | None, keep: Any, has_optional: bool) -> Any:
    rule = None if guide is None else guide.rule
    if type(column) is StructArray:
        if column.null_mask is not None or rule == ALWAYS_LEAF:
            return get_column_rows(column, keep)
        pairs = zip(column.field_names, column.fields, strict=True)
        children = [split_field(*pair, guide, keep, has_optional) for pair in pairs]
        return join_children(column, children)
    if rule == SPLIT_LIST:
        return column_to_list(column)
    if not isinstance(column, list):
        if rule == SEQUENCE_IS_LEAF or is_numeric(column):
            return FieldColumn(column)
        column = get_column_rows(column, keep)
    # The first record determines the structure, unless `optional` replaces its `None`.
    if _classify.get_value_kinds(column[:1]) == NODE or (has_optional and column[0] is None):
        return list(column)
    return FieldColumn(column)


def join_children(struct: StructArray, children: list[Any]) -> Any:
    """Return the result of `split_field` for `struct`, given the results for its fields."""
    keys = struct.field_names
    if len(record := dict(zip(keys, children, strict=True))) != len(keys):
        repeated = next(key for key in record if keys.count(key) > 1)
        raise ArgumentError(f"two columns have the name {describe(repeated)}; rename one", ())
    if list not in map(type, children):
        return record
    records = list(map(dict.copy, repeat(record, struct.length)))
    for key, child in record.items():
        if type(child) is list:
            for row, value in zip(records, child, strict=True):
                row[key] = value
    return records


def is_numeric(column: Any) -> bool:
    """Return whether the innermost items of `column` are the elements of a non-text array."""
    while type(column) is ListArray:
        column = column.values
    values = column.values if type(column) is NullableArray else column
    return type(values) is np.ndarray and values.dtype.kind not in _TEXT_KINDS


def _get_items(column: Any) -> list[Any]:
    """Return the rows of `column` with no array in them, which would make a list a container."""
    if type(column) is not ListArray and is_numeric(column) and len(get_shape(column)) > 1:
        column = split_first_axis(column)
    if type(column) is ListArray:
        return column.split_values(_get_items(column.values))
    return get_column_rows(column)


def get_column_rows(column: Any, keep: Any = None) -> list[Any]:
    """Return the value of each row of `column`. Numbers keep the column's dtype unless kept."""
    if keep is True or isinstance(column, list):
        return column_to_list(column)
    if type(column) is StructArray:
        pairs = zip(column.field_names, column.fields, strict=True)
        fields = [get_column_rows(field, _get_entry(keep, key)) for key, field in pairs]
        rows = join_children(column, fields) if fields else [{} for _ in range(column.length)]
        return insert_nulls(rows, column.null_mask)
    if type(column) is ListArray:
        if type(column.values) is np.ndarray and is_numeric(column):
            return list(column)
        return column.split_values(_get_items(column.values))
    if not is_numeric(column):
        return column_to_list(column)
    if type(column) is NullableArray and column.values.ndim == 1:
        return insert_nulls(list(column.values), column.null_mask)
    if type(column) is NullableArray:
        return [column[row] for row in range(len(column))]
    return list(column)
