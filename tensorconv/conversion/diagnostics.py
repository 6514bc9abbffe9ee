"""The errors of a conversion, and their location in the caller's data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.adapters import AdapterError, OversizedError
from tensorconv.conversion.dtypes import MAX_RANK, DType, Shape, get_dtype_category
from tensorconv.errors import (
    AllocationError,
    ConversionError,
    Path,
    StateError,
    TensorconvError,
    describe,
    format_path,
    make_error,
    type_name,
)


class ErrorLocation(NamedTuple):
    """The location of the converted value in an argument.

    Attributes:
        root: The name of the argument.
        locate: Maps an index into the value to a path from the root.
        ragged_hint: The suffix of the message for rows that differ in length, or a function
            that returns it.
        has_options: Whether the public function accepts `dtype` and `missing`.
    """

    root: str
    locate: Callable[[Path], Path] = tuple
    ragged_hint: str | Callable[[], str] = ""
    has_options: bool = True

    def filter_hint(self, hint: str) -> str:
        """Return `hint`, which suggests an option, or "" if the public function has no options."""
        return hint if self.has_options else ""

    def format_path(self, index: Path) -> str:
        """Return the path of the element at `index` as a Python expression."""
        return format_path(self.locate(index), self.root)

    def make_error(self, index: Path, reason: str) -> ConversionError:
        """Return the error for the element at `index`."""
        return make_error(ConversionError, self.root, self.locate(index), reason)

    def descend(self, path: Path) -> ErrorLocation:
        """Return the location of the nested value at `path`."""
        return self._replace(locate=lambda index: self.locate((*path, *index)))

    def wrap_adapter_error(self, error: AdapterError, path: Path = ()) -> TensorconvError:
        """Return the public error for an adapter's failure on the value at `path`."""
        if isinstance(error, OversizedError):
            return make_allocation_error(self.descend(path), error.shape, None)
        hint = self.filter_hint(f"; {error.hint}") if error.hint else ""
        return self.make_error(
            (*path, *error.path), error.reason + (hint() if callable(hint) else hint)
        )


def make_ragged_error(
    location: ErrorLocation,
    path: Path,
    actual_shape: Shape,
    expected_shape: Shape,
    reference_path: Path,
) -> ConversionError:
    """Return the error for an item whose shape differs from the item's along `reference_path`."""
    actual, expected = _describe_shape(actual_shape), _describe_shape(expected_shape)
    other_path = reference_path[: len(path)] + (0,) * (len(path) - len(reference_path))
    if other_path == path:
        return location.make_error(path, f"expected {expected}, got {actual}")
    reason = f"ragged: it is {actual}, but {location.format_path(other_path)} is {expected}"
    hint = location.ragged_hint if len(actual_shape) == len(expected_shape) else ""
    return location.make_error(path, reason + (hint() if callable(hint) else hint))


def _describe_shape(shape: Shape) -> str:
    return f"of shape {shape}" if shape else "a scalar"


def make_rank_error(
    location: ErrorLocation, ancestors: Sequence[Any], path: Path
) -> ConversionError:
    """Return the error for a value that has too many axes, or whose `ancestors` form a cycle."""
    depths: dict[int, int] = {}
    for depth, sequence in enumerate(ancestors, len(path) + 1 - len(ancestors)):
        if (first_depth := depths.setdefault(id(sequence), depth)) != depth:
            first = location.format_path(path[:first_depth])
            reason = f"a cycle; this {type_name(sequence)} is {first} again"
            return location.make_error(path[:depth], reason)
    reason = f"an array has at most {MAX_RANK} dimensions, and this has more"
    return location.make_error(path, reason)


def make_allocation_error(
    location: ErrorLocation, shape: Shape, dtype: DType | None
) -> AllocationError:
    """Return the error for an array that cannot be allocated. `None` stands for every dtype."""
    byte_count = math.prod(shape) * (1 if dtype is None else dtype.itemsize)
    size = f"{byte_count:,}" if byte_count < 10**30 else f"over {10**30:.0e}"
    dtype_text = "any dtype" if dtype is None else f"dtype {dtype}"
    reason = f"cannot allocate {size} bytes for shape {describe(shape)} and {dtype_text}"
    return make_error(AllocationError, location.root, location.locate(()), reason)


def make_sequence_mutation_error() -> StateError:
    """Return the error for a sequence that was modified during its conversion."""
    return StateError("a sequence changed while it was being converted", ())


def describe_cast_failure(value: Any, dtype: DType) -> str:
    """Return the reason why `dtype` cannot represent `value`."""
    category = get_dtype_category(value.dtype) if isinstance(value, np.generic) else None
    if category in ("numbers", "dates", "durations"):
        text = str(value)
    else:
        value = value if category is None else value.item()
        text = describe(value)
    if dtype.kind == "O":
        return f"{text} is not bytes, and no other object array is made"
    target_category = get_dtype_category(dtype)
    if isinstance(value, str | bytes) and category in (None, "text", "bytes"):
        category = "text" if isinstance(value, str) else "bytes"
    if category in (None, target_category):
        return f"{text} does not fit {dtype}"
    return f"{text} does not fit {dtype}: it is {_TYPE_PHRASES.get(category, 'a record')}"


_TYPE_PHRASES: dict[str | None, str] = {
    "text": "a str, and text is never parsed or encoded",
    "bytes": "bytes, which are never parsed or decoded",
    "numbers": "a number",
    "dates": "a date",
    "durations": "a duration",
}
