"""Reading the values of other libraries exactly, and exporting arrays to them.

There is one module per library. It is imported when a value of that library is first seen, or when
`to` names the library, so no library is imported before the caller has imported or named it.
"""

from typing import TYPE_CHECKING

from tensorconv._array_types import NULL_TYPE_NAMES, is_array, is_null
from tensorconv._backend import COMPILED
from tensorconv.adapters.export import Exporter, get_exporter
from tensorconv.adapters.inspection import (
    HOST_DEVICE,
    get_device_name,
    get_writable_view,
    is_immutable,
    is_table_type,
    mark_modified,
    read_column,
    read_table,
    retain_memory,
)
from tensorconv.adapters.lookup import get_adapter
from tensorconv.adapters.metadata import MetadataChecker
from tensorconv.adapters.protocols import (
    SCALAR_TYPES,
    is_object_scalar,
    read_time,
)
from tensorconv.adapters.results import (
    Adapter,
    AdapterError,
    ListArray,
    NullableArray,
    ObjectColumn,
    OversizedError,
    StructArray,
    Table,
    column_to_list,
    make_readonly_view,
)

if TYPE_CHECKING or not COMPILED:
    from tensorconv.adapters._readers_py import read_value
else:
    from tensorconv.adapters._readers_c import read_value

__all__ = [
    "HOST_DEVICE",
    "NULL_TYPE_NAMES",
    "SCALAR_TYPES",
    "Adapter",
    "AdapterError",
    "Exporter",
    "ListArray",
    "MetadataChecker",
    "NullableArray",
    "ObjectColumn",
    "OversizedError",
    "StructArray",
    "Table",
    "column_to_list",
    "get_adapter",
    "get_device_name",
    "get_exporter",
    "get_writable_view",
    "is_array",
    "is_immutable",
    "is_null",
    "is_object_scalar",
    "is_table_type",
    "make_readonly_view",
    "mark_modified",
    "read_column",
    "read_table",
    "read_time",
    "read_value",
    "retain_memory",
]
