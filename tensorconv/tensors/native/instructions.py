"""The intermediate representation of a native plan: buffers, strided views and instructions."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

type Shape = tuple[int, ...]
type InnerLoop = str | tuple[np.ufunc, int]
"""The name of a loop in `_loops.h`, or a ufunc and an index into its `types`."""


class UnsupportedError(Exception):
    """A call has no native form, so the plan calls its kernel."""


class Storage(enum.Enum):
    """Who provides the memory of a buffer."""

    OBJECT = enum.auto()  # An input, or the result of a kernel.
    LOCAL = enum.auto()  # The plan: a part of its arena, or an ndarray that it allocates.
    CONSTANT = enum.auto()  # An array that the plan keeps alive. Offsets are absolute addresses.


class Buffer:
    """A register of a plan. It holds a Python object, a block of memory, or both.

    Attributes:
        alias_group: Identical for buffers whose memory may overlap.
        layout: For local storage, the array that it was allocated for.
        needs_object: For local storage, whether a kernel or the caller receives that array.
    """

    __slots__ = ("alias_group", "layout", "needs_object", "storage")

    layout: View

    def __init__(self, storage: Storage, alias_group: object = None) -> None:
        self.storage, self.needs_object = storage, False
        self.alias_group = object() if alias_group is None else alias_group


class View(NamedTuple):
    """A strided array in a buffer. `offset` and `strides` are in bytes."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def broadcast_to(self, shape: Shape) -> Self:
        """Return the view with `shape`, and with stride 0 on each axis that is repeated."""
        strides = [0] * len(shape)
        for axis in range(-min(len(shape), len(self.shape)), 0):
            strides[axis] = 0 if self.shape[axis] == 1 else self.strides[axis]
        return self._replace(shape=shape, strides=tuple(strides))

    def select_axes(self, axes: Sequence[int]) -> Self:
        """Return the view with only `axes`, in that order, at index 0 of the other axes."""
        shape = tuple([self.shape[axis] for axis in axes])
        return self._replace(shape=shape, strides=tuple([self.strides[axis] for axis in axes]))

    def slice_axis(self, axis: int, start: int, length: int) -> Self:
        """Return `length` items from index `start` along `axis`."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)

    def sort_axes(self) -> list[int]:
        """Return the axes that are longer than 1, by decreasing stride."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    def is_dense(self) -> bool:
        """Return whether some order of the axes is C-contiguous."""
        view = self.select_axes(self.sort_axes())
        return view.strides == compute_strides(view.shape, self.dtype)


def compute_strides(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    """Return the strides of a C-contiguous array."""
    return tuple([math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))])


def allocate_view(shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> View:
    """Return an array in a new local buffer. It is C-contiguous unless `strides` is given."""
    buffer = Buffer(Storage.LOCAL)
    strides = compute_strides(shape, dtype) if strides is None else strides
    buffer.layout = View(buffer, 0, shape, strides, dtype)
    return buffer.layout


def coalesce_axes(views: Sequence[View]) -> list[View]:
    """Merge each pair of adjacent axes that all of `views`, of one shape, step through evenly."""
    if len(views[0].shape) < 2:
        return list(views)
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if columns and columns[-1] == [stride * size for stride in strides]:
            shape[-1], columns[-1] = shape[-1] * size, strides
        else:
            shape.append(size)
            columns.append(strides)
    rows = zip(views, zip(*columns, strict=True), strict=True)
    return [view._replace(shape=tuple(shape), strides=strides) for view, strides in rows]


class Constant(NamedTuple):
    """An argument or an output that is the same object at every run."""

    value: Any


class Invoke(NamedTuple):
    """Call a kernel on objects, as `steps.Call` does."""

    kernel: Callable[..., Any]
    arguments: tuple[Buffer | Constant, ...]
    keywords: tuple[str, ...]
    results: tuple[Buffer, ...]


class Bind(NamedTuple):
    """Take the address of the ndarray in `view.buffer`, which must have the layout of `view`."""

    view: View


class Unbox(NamedTuple):
    """Copy the value of the scalar in `register`, of class `scalar_type`, to `view`."""

    register: Buffer
    view: View
    scalar_type: type


class Box(NamedTuple):
    """Put a NumPy scalar with the value at `view` in `register`."""

    register: Buffer
    view: View


class Loop(NamedTuple):
    """Run an inner loop over operands of one shape. The last operand is the output.

    Attributes:
        name: The operation that a floating-point error is reported for, or "" if none can occur.
        core: For a loop that is not elementwise, its `dimensions` and `steps` arguments. It is
            then called once per element of the operands' shape.
        is_reorderable: Whether the elements may be computed in any order, and in blocks.
        ignored_errors: NumPy's flags for the floating-point errors that are not reported.
    """

    function: InnerLoop
    name: str
    operands: tuple[View, ...]
    core: tuple[Shape, Shape] | None = None
    is_reorderable: bool = False
    ignored_errors: int = 0


class BlockedLoops(NamedTuple):
    """Run `loops` in turn, `block_count` times. Operands move by `advances` bytes per block."""

    loops: list[Loop]
    advances: list[Shape]
    block_count: int


type Instruction = Invoke | Bind | Unbox | Box | Loop | BlockedLoops
