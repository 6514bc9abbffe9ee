"""Reading one value through its adapter, so that user code runs once per call."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv import adapters
from tensorconv._array_types import has_registered_converter
from tensorconv.adapters import SCALAR_TYPES, AdapterError, NullableArray, Table
from tensorconv.adapters.results import get_shape
from tensorconv.conversion.diagnostics import ErrorLocation, make_sequence_mutation_error
from tensorconv.conversion.dtypes import Array, Shape
from tensorconv.conversion.registry import REGISTRATIONS, read_registered
from tensorconv.errors import AllocationError, describe, make_error

type SourceCache = dict[int, tuple[Any, Any]]
"""Maps the `id` of a value to that value and what its adapter returned or raised."""

BUILTIN_TYPES = SCALAR_TYPES | {list, tuple}
"""The types that need no adapter."""

ARRAY_TYPES = frozenset([np.ndarray, NullableArray, Table])
"""The results of an adapter that have a shape."""


def read_source(
    value: Any, cache: SourceCache, keeps_result: bool, location: ErrorLocation, path: Shape
) -> Any:
    """Return a scalar, a sequence or one of `ARRAY_TYPES` for `value`, which is at `path`.

    The result is added to `cache` if `keeps_result` is set, or if user code produced it.
    """
    cls = type(value)
    if cls in BUILTIN_TYPES or (cls is np.ndarray and value.dtype.kind not in "OT"):
        return value
    if entry := cache.get(id(value)):
        source = entry[1]
    else:
        try:
            source = adapters.read_value(value, True, read_registered if REGISTRATIONS else None)
        except AdapterError as error:
            source, keeps_result = error.with_traceback(None), True
        if keeps_result or _is_user_result(value, source):
            cache[id(value)] = value, source
    if isinstance(source, AdapterError):
        raise location.wrap_adapter_error(source, path) from source.__cause__
    if type(source) is range and source[sys.maxsize :]:
        reason = f"no array can hold {describe(source)}"
        raise make_error(AllocationError, location.root, location.locate(path), reason)
    return source


def _is_user_result(value: Any, source: Any) -> bool:
    """Return whether `source` is an array that user code produced from `value`."""
    adapter = adapters.get_adapter(type(value))
    if adapter.is_library:
        return bool(REGISTRATIONS) and has_registered_converter(type(value))
    return adapter.is_array or type(source) in ARRAY_TYPES


def get_source_shape(source: Array | NullableArray | Table) -> Shape:
    """Return the shape of an array or a table that an adapter returned."""
    if isinstance(source, Table):
        return source.row_count, len(source.columns)
    return get_shape(source)


def read_items(sequence: Any, length: int) -> tuple[Any, ...]:
    """Return a snapshot of `sequence`, which must have `length` items."""
    is_iterable = isinstance(sequence, Sequence)
    items = tuple(sequence if is_iterable else [sequence[index] for index in range(length)])
    if len(items) != length:
        raise make_sequence_mutation_error()
    return items
