"""Queries on a value of any library: its kind, its columns, and where its memory is."""

from typing import Any

import numpy as np

from tensorconv._array_types import is_array
from tensorconv.adapters._readers_py import call_adapter, read_value
from tensorconv.adapters.lookup import get_adapter
from tensorconv.adapters.protocols import get_buffer
from tensorconv.adapters.results import (
    AdapterError,
    Array,
    ListArray,
    NullableArray,
    ObjectColumn,
    StructArray,
    Table,
    get_shape,
)

HOST_DEVICE = "cpu"
_DLPACK_HOST_TYPES = (1, 3, 11)  # Pageable memory, and memory pinned by CUDA or ROCm.
_DLPACK_GPU_TYPES = (2, 13)  # CUDA device memory and managed memory.


def is_table_type(cls: type) -> bool:
    """Return whether `cls` holds labelled columns, so that iterating an instance gives no rows."""
    return get_adapter(cls).is_table or hasattr(cls, "__dataframe__")


def read_table(value: Any) -> Table | None:
    """Return the columns of a table of any library, or `None` if `value` is not a table."""
    function = get_adapter(type(value)).read_table
    return None if function is None else call_adapter(function, value)


def read_column(value: Any) -> Any:
    """Return an array of one or more axes as a temporary column, or `None` for another value."""
    adapter = get_adapter(type(value))
    if not adapter.is_array and (isinstance(value, bytes) or get_buffer(value) is None):
        return None
    column = call_adapter(adapter.read, value) if adapter.is_library else adapter.read(value)
    if type(column) in (ListArray, StructArray, ObjectColumn):
        return column
    column = read_value(column, True)
    if type(column) in (np.ndarray, NullableArray):
        return column if get_shape(column) else None
    return column if type(column) is list else None


def retain_memory(value: Any) -> None:
    """Keep the library of `value` from reallocating memory that a temporary view shares."""
    if (function := get_adapter(type(value)).retain_memory) is not None:
        call_adapter(function, value)


def get_writable_view(value: Any) -> Array | None:
    """Return a temporary ndarray that writes to the memory of `value`, or `None` if none can."""
    if type(value) is np.ndarray:
        return value if value.flags.writeable else None
    if not is_array(value) or hasattr(value, "mask"):
        return None
    try:
        first, second = read_value(value, True), read_value(value, True)
    except AdapterError:
        return None
    if type(first) is not np.ndarray or not first.flags.writeable:
        return None
    # Two results that do not overlap are copies.
    return first if not first.size or np.may_share_memory(first, second) else None


def mark_modified(value: Any) -> None:
    """Tell the library of `value` that it was written through `get_writable_view`."""
    if (function := get_adapter(type(value)).mark_modified) is not None:
        function(value)


def get_device_name(value: Any) -> str:
    """Return the name of the device of an array of any library, such as `"gpu:0"`."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return HOST_DEVICE
    try:
        device_type, index = value.__dlpack_device__()
    except BufferError, TypeError, ValueError:  # DLPack cannot describe a sharded array.
        return str(getattr(value, "device", HOST_DEVICE))
    if device_type in _DLPACK_HOST_TYPES:
        return HOST_DEVICE
    if device_type in _DLPACK_GPU_TYPES:
        return f"gpu:{index}"
    return f"dlpack-{int(device_type)}:{index}"


def is_immutable(array: Any) -> bool:
    """Return whether `array` and every base down to the owner of its memory are read-only."""
    while isinstance(array, np.ndarray | memoryview):
        if array.flags.writeable if isinstance(array, np.ndarray) else not array.readonly:
            return False
        array = array.base if isinstance(array, np.ndarray) else array.obj
    if array is None or str(type(array).__module__).startswith("tensorconv.tensors."):
        return True
    buffer = get_buffer(array)
    return buffer is not None and buffer.readonly
