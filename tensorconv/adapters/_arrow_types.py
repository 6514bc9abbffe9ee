"""The meaning of Arrow's fixed-width types and extension types, given their storage."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorconv.adapters.protocols import TIME_ZONE_REASON
from tensorconv.adapters.results import (
    AdapterError,
    Array,
    ListArray,
    ObjectColumn,
    apply_null_mask,
    column_to_list,
    get_shape,
    map_arrays,
    split_first_axis,
    take_rows,
)

__lazy_modules__ = ["decimal", "json", "uuid", "zoneinfo"]
import decimal
import json
import uuid
import zoneinfo

_TIME_UNITS = {"s": "s", "m": "ms", "u": "us", "n": "ns"}
_NANOSECONDS = {"s": 10**9, "m": 10**6, "u": 10**3, "n": 1}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)

FIXED_WIDTH_DTYPES: dict[str, np.dtype[Any]] = {
    **dict(zip("csil", map(np.dtype, ("i1", "i2", "i4", "i8")), strict=True)),
    **dict(zip("CSIL", map(np.dtype, ("u1", "u2", "u4", "u8")), strict=True)),
    **dict(zip("efg", map(np.dtype, ("f2", "f4", "f8")), strict=True)),
    **{f"ts{letter}:": np.dtype(f"M8[{unit}]") for letter, unit in _TIME_UNITS.items()},
    **{f"tD{letter}": np.dtype(f"m8[{unit}]") for letter, unit in _TIME_UNITS.items()},
    "tdm": np.dtype("M8[ms]"),
}
"""The dtype for each format whose buffer NumPy reads as it is."""

# By the first three characters of a format.
_STORAGE_CODES = {
    **dict.fromkeys(["tdD", "tts", "ttm", "tiM"], "i4"),
    **dict.fromkeys(["tss", "tsm", "tsu", "tsn", "ttu", "ttn"], "i8"),
    **dict.fromkeys(["_pl"], "V16"),  # The 128-bit integers of Polars.
    "tiD": "i4,i4",
    "tin": "i4,i4,i8",
}


def get_storage_dtype(format_string: str) -> np.dtype[Any] | None:
    """Return the dtype of the buffer of a fixed-width format, or `None` for an unknown format."""
    if format_string in FIXED_WIDTH_DTYPES:
        return FIXED_WIDTH_DTYPES[format_string]
    kind, _, parameters = format_string.partition(":")
    if kind == "w":
        return np.dtype(f"V{parameters}")
    if kind == "d":
        bit_count = int([*parameters.split(","), "128"][2])
        return np.dtype(f"V{bit_count // 8}")
    code = _STORAGE_CODES.get(format_string[:3])
    return None if code is None else np.dtype(code)


def apply_logical_type(format_string: str, storage: Array, null_mask: Array | None) -> Any:
    """Return the column that the buffer `storage` of a fixed-width format encodes."""
    if format_string in FIXED_WIDTH_DTYPES:
        return apply_null_mask(storage, null_mask)
    if format_string == "tdD":
        return apply_null_mask(storage.astype("M8[D]"), null_mask)
    items = column_to_list(apply_null_mask(storage, null_mask))
    kind, _, parameters = format_string.partition(":")
    if kind == "w":
        return items
    if kind == "d":
        exponent = -int(parameters.split(",")[1])
        return _map_items(lambda data: decimal.Decimal(f"{_read_integer(data)}E{exponent}"), items)
    if kind in ("_pli128", "_plu128"):
        return _map_items(lambda data: _read_integer(data, kind == "_pli128"), items)
    if kind.startswith("ti"):
        return ObjectColumn(items, "a calendar interval has no dtype; convert its parts instead")
    if kind.startswith("tt"):
        reason = "a time of day has no dtype; cast it to an integer or a duration first"
        times = _convert_times(items, kind[2], datetime.datetime.time, reason)
        return ObjectColumn(times, reason)
    zone = _parse_time_zone(parameters)
    times = _convert_times(items, kind[2], lambda time: time.astimezone(zone), TIME_ZONE_REASON)
    return ObjectColumn(times, TIME_ZONE_REASON)


def _map_items(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [None if item is None else function(item) for item in items]


def _read_integer(data: bytes, is_signed: bool = True) -> int:
    return int.from_bytes(data, sys.byteorder, signed=is_signed)


def _parse_time_zone(name: str) -> datetime.tzinfo | None:
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo
    return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)


def _convert_times(
    counts: list[Any], unit: str, convert: Callable[[datetime.datetime], Any], reason: str
) -> list[Any]:
    """Convert `counts` of `unit` since the epoch, or raise if `datetime` cannot represent one."""

    def convert_count(count: int) -> Any:
        microseconds, remainder = divmod(count * _NANOSECONDS[unit], 1000)
        if remainder:
            raise AdapterError(f"datetime cannot represent nanoseconds, and {reason}")
        try:
            return convert(_EPOCH + datetime.timedelta(microseconds=microseconds))
        except OverflowError as error:
            raise AdapterError(f"the year is out of range for datetime, and {reason}") from error

    return _map_items(convert_count, counts)


def apply_extension(name: str, parameters: bytes, storage: Any) -> Any:
    """Return the column of the extension type `name`, given the column of its storage type."""
    if name == "arrow.fixed_shape_tensor":
        return _shape_tensors(json.loads(parameters), storage)
    if name == "arrow.bool8":
        return map_arrays(lambda array: array != 0, storage)
    # The `Array2D` to `Array5D` features of `datasets` are stored as nested lists.
    if name == "arrow.json" or name.startswith("datasets.features.features.Array"):
        return storage
    items = column_to_list(storage)
    if name == "arrow.uuid":
        items = _map_items(lambda data: uuid.UUID(bytes=data), items)
    return ObjectColumn(items, f"the Arrow type {name} has no dtype; convert its .storage instead")


def _shape_tensors(parameters: dict[str, Any], storage: Any) -> Any:
    if type(storage) is ListArray:
        if storage.null_mask is None or isinstance(storage.values, list):
            raise AdapterError("the elements of the Arrow tensors are not numbers")
        row_mask, storage = storage.null_mask, storage.values
        row_count = len(row_mask) - int(np.count_nonzero(row_mask))
    else:
        row_mask, row_count = None, get_shape(storage)[0]
    # `shape` is that of the storage, and axis `i` of a tensor is its axis `permutation[i]`.
    shape = parameters["shape"]
    axes = [0, *(axis + 1 for axis in parameters.get("permutation") or range(len(shape)))]
    tensors = map_arrays(lambda array: array.reshape(row_count, *shape).transpose(axes), storage)
    if row_mask is None:
        return tensors
    rows = split_first_axis(tensors) if shape else tensors
    return take_rows(rows, np.cumsum(~row_mask) - 1, row_mask)
