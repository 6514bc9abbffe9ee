"""Parsed specs of inputs, outputs and attrs, and their canonical text."""

import json
from typing import Any, NamedTuple

import numpy as np

from tensorconv.conversion.dtypes import TEXT, DType
from tensorconv.tensors.shapes import Dims, TensorShape

NO_DEFAULT: Any = ...
ELLIPSIS = "..."
WILDCARD = "_"

type Size = int | str
"""A fixed size, the name of a size, or `WILDCARD`."""


class ShapeSpec(NamedTuple):
    """A shape pattern.

    Attributes:
        leading: The sizes before the variadic axes, or all sizes if there are none.
        variadic: `ELLIPSIS`, the name after `*`, or `None` if the rank is fixed.
        trailing: The sizes after the variadic axes.
    """

    leading: tuple[Size, ...]
    variadic: str | None = None
    trailing: tuple[Size, ...] = ()

    @property
    def dims(self) -> Dims:
        """The static shape that the pattern guarantees."""
        if self.variadic is not None:
            return None
        return tuple([size if isinstance(size, int) else None for size in self.leading])

    def enumerate_sizes(self) -> list[tuple[int, Size]]:
        """Return each size with its axis, which is negative for a trailing size."""
        return [*enumerate(self.leading), *enumerate(self.trailing, -len(self.trailing))]

    def accepts(self, dims: Dims) -> bool:
        """Return whether `dims` is compatible with the rank and the fixed sizes."""
        if dims is None or (dims == self.leading and not self.trailing):
            return True
        variadic_rank = len(dims) - len(self.leading) - len(self.trailing)
        if variadic_rank < 0 or (variadic_rank > 0 and self.variadic is None):
            return False
        return all(
            isinstance(size, str) or dims[axis] in (size, None)
            for axis, size in self.enumerate_sizes()
        )

    def __str__(self) -> str:
        variadic = {None: [], ELLIPSIS: [ELLIPSIS]}.get(self.variadic, [f"*{self.variadic}"])
        return f"[{', '.join(map(str, [*self.leading, *variadic, *self.trailing]))}]"


class InputSpec(NamedTuple):
    """An input or an output. `element` is a dtype, or the name of a type or type list attr."""

    element: DType | str
    number_attr: str | None = None
    shape: ShapeSpec | None = None
    is_optional: bool = False

    def __str__(self) -> str:
        text = self.element if isinstance(self.element, str) else format_dtype(self.element)
        text = text if self.number_attr is None else f"{self.number_attr} * {text}"
        return f"{text}{self.shape or ''}{'?' * self.is_optional}"


class AttrSpec(NamedTuple):
    """An attr. `allowed` holds dtypes or strings, and is empty if the value is unrestricted."""

    base: str
    is_list: bool = False
    allowed: tuple[Any, ...] = ()
    minimum: int | None = None
    default: Any = NO_DEFAULT
    is_optional: bool = False

    @property
    def type(self) -> str:
        """The type as TensorFlow names it, such as `"list(int)"`."""
        return f"list({self.base})" if self.is_list else self.base

    def __str__(self) -> str:
        text = "{" + ", ".join(map(format_value, self.allowed)) + "}" if self.allowed else self.base
        text = (f"list({text})" if self.is_list else text) + "?" * self.is_optional
        text += "" if self.minimum is None else f" >= {self.minimum}"
        if self.default is NO_DEFAULT or self.default is None:
            return text
        return f"{text} = {format_value(self.default)}"


def format_dtype(dtype: DType) -> str:
    """Return the name of `dtype` in the spec grammar."""
    return "string" if dtype == TEXT else dtype.name


def format_value(value: Any) -> str:
    """Return `value` as a literal of the spec grammar."""
    if isinstance(value, np.dtype):
        return format_dtype(value)
    if isinstance(value, TensorShape):
        if value.ndims is None:
            return "{ unknown_rank: true }"
        return format_value([-1 if size is None else size for size in value])
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_value, value)) + "]"
    if isinstance(value, complex) and not value.imag:
        return repr(value.real)
    if hasattr(value, "dtype"):
        return f"{{ dtype: {format_dtype(value.dtype)} value: {format_value(value.tolist())} }}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else repr(value)
