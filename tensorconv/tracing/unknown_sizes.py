"""The graph of a trace that covers several shapes. It has no values, and infers shapes by rules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.conversion.context import GRAPH
from tensorconv.tensors.graphs import Graph
from tensorconv.tensors.shapes import Dims, TensorShape, make_shape


def is_covered(general: Dims, dims: Dims) -> bool:
    """Tell whether every array of shape `dims` has the shape `general`."""
    if general is None or dims is None:
        return general is None
    pairs = zip(general, dims, strict=False)
    return len(general) == len(dims) and all(size in (None, other) for size, other in pairs)


def generalize_dims(old: Dims, new: Dims) -> Dims:
    """Return `new` with `None` for each size that differs from `old`."""
    if old is None or new is None or len(old) != len(new):
        return new
    return tuple(left if left == right else None for left, right in zip(old, new, strict=True))


def _mark_size_read() -> None:
    if isinstance(graph := GRAPH.get(), SymbolicTrace):
        graph.reads_unknown_sizes = True


class PartialShape(TensorShape):
    """A shape with unknown sizes, which tells the trace when the body depends on one."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if item is None or (isinstance(index, slice) and not item.is_fully_defined()):
            _mark_size_read()
        return item

    def __add__(self, other: Any) -> Any:
        return (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self)


def _make_marking_method(name: str) -> Callable[..., Any]:
    def method(shape: PartialShape, *args: Any) -> Any:
        _mark_size_read()
        return getattr(TensorShape, name)(shape, *args)

    return method


_SPECIAL_METHODS = "iter eq ne lt le gt ge hash contains mul rmul repr str"
for _name in ("count", "index", *[f"__{name}__" for name in _SPECIAL_METHODS.split()]):
    setattr(PartialShape, _name, _make_marking_method(_name))


class SymbolicTrace(Graph):
    """A graph that records whether the body read an unknown size or had a floating-point error."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_unknown_sizes = self.has_float_error = False
        self._error_modes = dict.fromkeys(np.geterr(), "log")

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Graph]:
        """Record in this thread or task, for the duration of a `with` block."""
        with super().as_default(), np.errstate(all="log", call=self):
            yield self

    def write(self, message: str) -> None:
        """Receive NumPy's log of an error in a constant, which a replay would not compute."""
        self.has_float_error = True

    def _make_shape(self, dims: Dims) -> TensorShape:
        self.reads_unknown_sizes |= dims is None
        return tuple.__new__(PartialShape, dims) if dims and None in dims else make_shape(dims)

    def _init_variable(self, variable: Any) -> None:
        variable.assign(variable._value)  # Each call of the body would create it anew.
