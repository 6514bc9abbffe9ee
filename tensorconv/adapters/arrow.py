"""The adapters for PyArrow, and for any class that implements the Arrow PyCapsule interface."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

from tensorconv._array_types import ARRAY_PROTOCOLS
from tensorconv._backend import COMPILED
from tensorconv.adapters._readers_py import call_adapter
from tensorconv.adapters.results import (
    Adapter,
    AdapterError,
    Attribute,
    Labels,
    ObjectColumn,
    StructArray,
    Table,
)
from tensorconv.errors import type_name

if TYPE_CHECKING or not COMPILED:
    from tensorconv.adapters._arrow_py import read_column
else:
    from tensorconv.adapters._arrow_c import read_column

__all__ = ["ADAPTERS", "read_column", "select_adapter"]

_SHORT_CHUNK_LENGTH = 64


def _read_table(table: Any) -> Table:
    records = read_column(table)
    if type(records) is not StructArray:
        raise AdapterError(f"expected a table, but this {type_name(table)} exports one column")
    return Table(records.fields, records.length, records.field_names)


def _read_pyarrow_table(table: Any) -> Table:
    # A table of selected rows has a chunk per row. To export a chunk takes five times as long as
    # to copy a short one.
    chunk_count = table.column(0).num_chunks if table.num_columns else 0
    if chunk_count > 2 and table.num_rows < _SHORT_CHUNK_LENGTH * chunk_count:
        with contextlib.suppress(sys.modules["pyarrow"].ArrowException):
            table = table.combine_chunks()  # It cannot join every type of dictionary.
    return _read_table(table)


def _read_scalar(scalar: Any) -> Any:
    pyarrow = sys.modules["pyarrow"]
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.ListScalar) and not isinstance(scalar, pyarrow.MapScalar):
        return read_column(scalar.values)
    if isinstance(scalar, pyarrow.ExtensionScalar):
        array = pyarrow.ExtensionArray.from_storage(scalar.type, pyarrow.repeat(scalar.value, 1))
    else:
        array = pyarrow.repeat(scalar, 1)
    column = read_column(array)
    return column if type(column) is ObjectColumn else column[0]


def _get_column_names(table: Any) -> list[Labels]:
    names = getattr(table, "column_names", None)
    return [Labels(1, table.schema.names if names is None else names)]


def _get_dimension_names(tensor: Any) -> list[Attribute]:
    if not (names := tensor.type.dim_names):
        return []
    names = tuple(names[axis] for axis in tensor.type.permutation or range(len(names)))
    return [Attribute("dimension names", names, "give the tensors the same dimensions")]


def select_adapter(cls: type) -> Adapter:
    """Return the adapter for any class that exports Arrow data, possibly only once."""
    has_names = hasattr(cls, "column_names") or cls.__name__ == "RecordBatchReader"
    is_table = has_names or hasattr(cls, "columns") or hasattr(cls, "__dataframe__")
    read = functools.partial(call_adapter, _read_table if is_table else read_column)
    return Adapter(
        read,
        _get_column_names if has_names else None,
        read if is_table else None,
        is_array=any(hasattr(cls, name) for name in ARRAY_PROTOCOLS),
        is_library=False,
    )


ADAPTERS = {
    "Array": Adapter(read_column),
    "ChunkedArray": Adapter(read_column),
    "FixedShapeTensorArray": Adapter(read_column, _get_dimension_names),
    "FixedShapeTensorScalar": Adapter(_read_scalar, _get_dimension_names),
    "RecordBatchReader": select_adapter,
    "Scalar": Adapter(_read_scalar),
    "Table": Adapter(_read_pyarrow_table, _get_column_names, _read_pyarrow_table),
    "RecordBatch": Adapter(_read_table, _get_column_names, _read_table),
}
