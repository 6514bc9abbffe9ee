"""Copies of arrays that keep their strides, on which NumPy's rounding and views depend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

_ALIGNMENT = 64


def get_address(array: np.ndarray[Any, Any]) -> int:
    """Return the address of the first element of `array`."""
    return int(array.__array_interface__["data"][0])


def shares_memory(first: object, second: object) -> bool:
    """Return whether both values are ndarrays, and their address ranges intersect."""
    if type(first) is not np.ndarray or type(second) is not np.ndarray:
        return False
    return first is second or np.may_share_memory(first, second)


def copy_with_strides(array: Any, strides: Sequence[int]) -> np.ndarray[Any, Any]:
    """Return a copy of `array` that has `strides`."""
    extents = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    memory = np.empty(sum(map(abs, extents)) + array.itemsize, np.uint8)
    offset = -sum(extent for extent in extents if extent < 0)
    result = np.ndarray(array.shape, array.dtype, memory, offset, strides)
    result[...] = array
    return result


def copy_inputs(values: Sequence[Any]) -> list[Any]:
    """Copy the ndarrays among `values`, with the same strides, overlaps and read-only flags."""
    arrays = {id(value): value for value in values if type(value) is np.ndarray}
    copies: dict[int, Any] = {}
    regions: list[tuple[int, int, list[Any]]] = []  # Disjoint address ranges, with their arrays.
    for array in sorted(arrays.values(), key=byte_bounds):
        low, high = byte_bounds(array)
        if array.dtype.hasobject or not array.nbytes:
            copies[id(array)] = array.copy("K")
        elif regions and low < regions[-1][1]:
            low, previous_high, members = regions.pop()
            regions.append((low, max(high, previous_high), [*members, array]))
        else:
            regions.append((low, high, [array]))
    for low, high, members in regions:
        memory = np.empty(high - low + _ALIGNMENT, np.uint8)
        start = (low - get_address(memory)) % _ALIGNMENT
        for array in members:
            offset = start + get_address(array) - low
            copies[id(array)] = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
            copies[id(array)][...] = array
    for key, array in arrays.items():
        copies[key].flags.writeable = array.flags.writeable
    return [copies.get(id(value), value) for value in values]
