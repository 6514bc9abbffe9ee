"""Immutable, hashable snapshots of option values, from which plans are compiled and looked up.

A key is `None` (not given), an exact `str` or `int`, or a tuple that starts with a tag. Two keys
are equal only if the values have the same type and bits, so `0`, `-0.0` and `False` differ. A plan
is compiled from the key alone: it cannot depend on a later change to a mutable option.
"""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorconv.adapters import get_writable_view
from tensorconv.conversion.dtypes import BYTES, as_dtype
from tensorconv.errors import describe
from tensorconv.nest._handlers import MAX_DEPTH, RECORDS
from tensorconv.nest._registry import flatten_one_level

# Tags. PARTIAL is followed by alternating container keys and option keys.
PARTIAL, LITERAL, BOOL, FLOAT, SCALAR, SPEC, BUFFER, PAD, PACK, INVALID, UNCACHEABLE = range(11)

# What the leaves of an option are.
VALUES, DTYPES, SPECS, BUFFERS, FLAGS = range(5)

type Buffer = tuple[Any, np.ndarray[Any, Any]]
"""An array of `out`, and a writable ndarray over its memory."""


class RaggedOption:
    """The base of `Pad` and `Pack`, which compute their option key once."""

    __slots__ = ("_key",)
    _key: tuple[Any, ...]


class Uncacheable:
    """A value that has no exact key. It equals no other key, and its plan is not cached."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def is_spec(option: object) -> bool:
    """Return whether `option` describes one array. Gymnasium's composite spaces have no dtype."""
    if isinstance(option, Mapping) and not ("shape" in option and "dtype" in option):
        return False  # Its attributes may be its keys, so that reading one raises or inserts it.
    return hasattr(option, "shape") and getattr(option, "dtype", None) is not None


def get_option_items(option: Any) -> dict[Any, Any] | None:
    """Return the children of a partial structure by key, or `None` if `option` is one value."""
    if type(option) is dict:
        return option.copy()
    if type(option) in (list, tuple):
        return dict(enumerate(option))
    if isinstance(option, RaggedOption | type | str) or is_spec(option):
        return None
    flattened = flatten_one_level(option, RECORDS)
    return None if flattened is None else dict(zip(flattened[0].keys, flattened[1], strict=True))


def freeze_option(option: Any, leaf_kind: int, buffers: list[Buffer], depth: int = 0) -> Any:
    """Return the key of `option`, and append the arrays of `out` to `buffers`."""
    if option is None or option is ...:
        return None
    if leaf_kind == FLAGS and isinstance(option, set | frozenset):
        option = dict.fromkeys(option, True)
    items = get_option_items(option)
    if leaf_kind == BUFFERS and type(option) is list and items and np.isscalar(items[0]):
        return INVALID, f"{describe(option)} matches nothing: expected an array"
    if items is None:
        return freeze_leaf(option, leaf_kind, buffers)
    if depth >= MAX_DEPTH // 4:
        return INVALID, "the option contains itself, or is nested too deeply"
    key: list[Any] = [PARTIAL]
    for name, child in items.items():
        key += name, freeze_option(child, leaf_kind, buffers, depth + 1)
    return tuple(key)


def freeze_leaf(option: Any, leaf_kind: int, buffers: list[Buffer]) -> Any:
    """Return the key of an option value that is no container."""
    if leaf_kind == DTYPES:
        return LITERAL, as_dtype(option)
    if leaf_kind == SPECS:
        return _freeze_spec(option)
    if leaf_kind == BUFFERS:
        return _freeze_buffer(option, buffers)
    if leaf_kind == FLAGS:
        if type(option) is bool:
            return (BOOL, True) if option else None
        return INVALID, f"expected True or a set of keys, got {describe(option)}"
    return freeze_value(option)


def freeze_value(value: Any) -> Any:
    """Return the key of a fill value, a `Pad` or a `Pack`."""
    cls = type(value)
    if cls is int or cls is str:
        return value
    if cls is bool:
        return BOOL, value
    if cls is float:
        return FLOAT, struct.pack("d", value)
    if cls is bytes:
        return LITERAL, value
    if isinstance(value, RaggedOption):
        return value._key
    if cls is complex:
        value = np.complex128(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
        return SCALAR, value.dtype, value.tobytes()
    return UNCACHEABLE, Uncacheable(value)


def _freeze_spec(spec: Any) -> Any:
    if not is_spec(spec):
        if hasattr(spec, "shape") and hasattr(spec, "sample"):
            return INVALID, f"a {type(spec).__name__} space has no shape and dtype"
        return INVALID, f"{describe(spec)} has no shape and dtype"
    # Specs use "object" or "string" for text and bytes alike, so neither sets the dtype.
    is_string = getattr(spec.dtype, "name", None) == "string"
    dtype = BYTES if is_string else as_dtype(spec.dtype, "spec")
    shape = spec.shape
    if shape is not None and getattr(shape, "ndims", 0) is not None:
        shape = tuple([None if size is None or size == -1 else int(size) for size in shape])
    else:
        shape = None
    return SPEC, None if dtype.kind == "O" else dtype, shape


def _freeze_buffer(array: Any, buffers: list[Buffer]) -> Any:
    view = array if type(array) is np.ndarray else get_writable_view(array)
    if view is None or not view.flags.writeable:
        return INVALID, f"expected an array that can be written, got {describe(array)}"
    if not view.flags.forc and _overlaps_itself(view):
        return INVALID, "its entries overlap in memory, so it cannot hold different values"
    buffers.append((array, view))
    dtype = view.dtype if view.dtype.isnative else view.dtype.newbyteorder()
    return BUFFER, dtype, len(buffers) - 1


def _overlaps_itself(view: np.ndarray[Any, Any]) -> bool:
    """Return whether the stride of some axis is less than the extent of the axes inside it."""
    extent = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
