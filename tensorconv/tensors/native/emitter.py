"""Emits the inner loops that give NumPy's results bit for bit."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.tensors.memory import get_address
from tensorconv.tensors.native.instructions import (
    Buffer,
    InnerLoop,
    Instruction,
    Loop,
    Shape,
    Storage,
    UnsupportedError,
    View,
    allocate_view,
    coalesce_axes,
)
from tensorconv.tensors.numpy_functions import parse_names

type DType = np.dtype[Any]
type Operand = View | bool | int | float | complex | WeakFloat

# Their results do not depend on which of NumPy's vector or scalar code paths runs.
_EXACT_UFUNCS = parse_names(
    """add subtract multiply divide sqrt square reciprocal negative positive absolute sign
    floor ceil rint trunc less less_equal greater greater_equal equal not_equal logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert isnan isinf
    isfinite"""
)
# They have separate code for an operand of stride 0, which gives other bits.
_STRIDE_SENSITIVE_UFUNCS = frozenset(["power", "clip"])
_CASTS = frozenset(
    [(source, target) for source in ("b1", "i4", "i8", "f4", "f8") for target in ("f4", "f8")]
    + [("b1", "i8"), ("i4", "i8"), ("f8", "c16")]
)
_PAIRWISE_MINIMUM = 8  # NumPy adds fewer elements than this from left to right.
_MAX_REDUCTION_SIZE = 8192  # NumPy's buffer size, above which it may sum in chunks.


class WeakFloat:
    """A Python float that is not constant. It adopts the precision of the other operands."""

    def __init__(self, view: View) -> None:
        self.view = view


def is_native_dtype(dtype: DType) -> bool:
    """Return whether plans compute in `dtype`."""
    return dtype.isbuiltin == 1 and dtype.char in "?bBhHiIlLqQfdFD"


@functools.lru_cache(maxsize=1024, typed=True)
def _find_loop(ufunc: np.ufunc, *types: Any) -> tuple[InnerLoop, tuple[DType, ...]] | None:
    """Return the inner loop that `ufunc` selects for operands of `types`, and its dtypes."""
    try:
        dtypes = ufunc.resolve_dtypes((*types, None))
    except TypeError:
        return None
    # Integer power reports a negative exponent through Python, which needs the ufunc around it.
    if not all(map(is_native_dtype, dtypes)) or (ufunc is np.power and dtypes[0].kind in "biu"):
        return None
    for index, codes in enumerate(ufunc.types):
        if tuple(map(np.dtype, codes.replace("->", ""))) == dtypes:
            return (ufunc, index), dtypes
    return None


def _require_loop(ufunc: np.ufunc, *types: Any) -> tuple[InnerLoop, tuple[DType, ...]]:
    if (loop := _find_loop(ufunc, *types)) is None:
        raise UnsupportedError
    return loop


def _get_promotion_type(operand: Operand) -> Any:
    if isinstance(operand, View):
        return operand.dtype
    if isinstance(operand, WeakFloat):
        return float
    return np.dtype(bool) if type(operand) is bool else type(operand)


def _compute_bounds(view: View) -> tuple[int, int]:
    extents = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(e, 0) for e in extents), sum(max(e, 0) for e in extents)
    return view.offset + low, view.offset + high + view.dtype.itemsize


def has_hazard(source: View, target: View) -> bool:
    """Return whether writing an element of `target` may change another element of `source`."""
    if source.buffer.alias_group is not target.buffer.alias_group:
        return False
    if source.buffer is not target.buffer:
        return True
    if source.broadcast_to(target.shape) == target.broadcast_to(target.shape):
        return False
    source_low, source_high = _compute_bounds(source)
    target_low, target_high = _compute_bounds(target)
    return source_low < target_high and target_low < source_high


class Emitter:
    """Collects the instructions of one plan. A method raises `UnsupportedError` if it cannot."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.retained: list[Any] = []  # The arrays whose addresses the instructions contain.
        self._constants = Buffer(Storage.CONSTANT)

    def add_constant(self, array: np.ndarray[Any, Any]) -> View:
        """Return the view of an array that never changes."""
        if not (is_native_dtype(array.dtype) and array.flags.aligned and array.size):
            raise UnsupportedError
        self.retained.append(array)
        return View(self._constants, get_address(array), array.shape, array.strides, array.dtype)

    def convert(self, operand: Operand, dtype: DType) -> View:
        """Return the values of `operand` in `dtype`, with no copy if it has that dtype."""
        view = operand.view if isinstance(operand, WeakFloat) else operand
        if not isinstance(view, View):
            try:
                with np.errstate(all="raise"):
                    return self.add_constant(np.array(view, dtype))
            except ArithmeticError, TypeError, ValueError:
                raise UnsupportedError from None
        if view.dtype == dtype:
            return view
        return self.copy(view, allocate_view(view.shape, dtype))

    def _emit_elementwise(
        self, function: InnerLoop, name: str, sources: Sequence[View], target: View
    ) -> View:
        """Emit a loop in the memory order of `target`, on a copy of a source that it overwrites."""
        views = [
            self.copy(view, allocate_view(view.shape, view.dtype))
            if has_hazard(view, target)
            else view
            for view in sources
        ]
        axes = target.sort_axes()
        operands = [view.broadcast_to(target.shape).select_axes(axes) for view in (*views, target)]
        self.instructions.append(Loop(function, name, tuple(operands), is_reorderable=True))
        return target

    def copy(self, operand: Operand, target: View) -> View:
        """Emit `target[...] = operand`, and return `target`."""
        view = operand if isinstance(operand, View) else self.convert(operand, target.dtype)
        if view.dtype == target.dtype:
            if view == target:  # The store that ends `a[1:] += b`.
                return target
            return self._emit_elementwise(f"copy_{view.dtype.itemsize}", "", [view], target)
        codes = view.dtype.str[1:], target.dtype.str[1:]
        if codes not in _CASTS:
            raise UnsupportedError
        return self._emit_elementwise("cast_{}_{}".format(*codes), "cast", [view], target)

    def apply_ufunc(
        self, ufunc: np.ufunc, operands: Sequence[Operand], target: View, name: str = ""
    ) -> View:
        """Emit `ufunc(*operands, out=target)`, and return `target`."""
        function, dtypes = _require_loop(ufunc, *map(_get_promotion_type, operands))
        views = list(map(self.convert, operands, dtypes[:-1], strict=True))
        output = target if target.dtype == dtypes[-1] else allocate_view(target.shape, dtypes[-1])
        is_complex = dtypes[0].kind == "c" and ufunc not in (np.add, np.subtract)
        if is_complex or ufunc.__name__ not in _EXACT_UFUNCS:
            self._check_code_path(views, output)
        self._emit_elementwise(function, name or ufunc.__name__, views, output)
        if is_complex or ufunc.__name__ in _STRIDE_SENSITIVE_UFUNCS:
            loop: Any = self.instructions[-1]
            is_broadcast = any(view.shape not in ((), output.shape) for view in views)
            is_unit_array = output.shape and output.size == 1
            if is_broadcast or is_unit_array or len(coalesce_axes(loop.operands)[0].shape) > 1:
                raise UnsupportedError
        return self.copy(output, target)

    def _check_code_path(self, sources: Sequence[View], target: View) -> None:
        """Reject the layouts for which NumPy may leave its vector code, which rounds otherwise."""
        for view in (*sources, target):
            is_interleaved = view != target and view.buffer.alias_group is target.buffer.alias_group
            if is_interleaved or min(view.strides, default=0) < 0:
                raise UnsupportedError

    def apply_scalar_power(self, base: Operand, exponent: Operand, target: View) -> None:
        """Emit `base ** exponent` of float64 scalars, for which NumPy calls the C library."""
        views = [self.convert(operand, target.dtype) for operand in (base, exponent)]
        self._emit_elementwise("power_f8", "scalar power", views, target)

    def select(self, condition: View, first: Operand, second: Operand, target: View) -> None:
        """Emit `np.where(condition, first, second)` into `target`."""
        if condition.dtype.kind != "b" or target.dtype.itemsize not in (4, 8):
            raise UnsupportedError
        views = [condition, self.convert(first, target.dtype), self.convert(second, target.dtype)]
        self._emit_elementwise(f"select_{target.dtype.itemsize}", "", views, target)

    def reduce(self, ufunc: np.ufunc, source: View, target: View) -> View:
        """Emit `ufunc.reduce` in NumPy's order, over the axes that have length 1 in `target`."""
        if source.dtype.kind != "f":
            source = self.convert(source, target.dtype)
        function, dtypes = _require_loop(ufunc, target.dtype, source.dtype)
        order = source.sort_axes()
        strides = [source.strides[axis] for axis in order]
        is_ambiguous = min(strides, default=0) <= 0 or len(set(strides)) < len(strides)
        is_supported = source.dtype.kind != "c" and set(dtypes) == {source.dtype, target.dtype}
        if is_ambiguous or not is_supported or source.size > _MAX_REDUCTION_SIZE:
            raise UnsupportedError
        repeated = target.broadcast_to(source.shape)
        source, output = coalesce_axes([source.select_axes(order), repeated.select_axes(order)])
        if output.strides.count(0) != 1 or source.dtype != target.dtype:
            raise UnsupportedError
        axis = output.strides.index(0)
        length = source.shape[axis]
        if ufunc.identity is None:
            self.copy(source.slice_axis(axis, 0, 1), output.slice_axis(axis, 0, 1))
            source, output = (view.slice_axis(axis, 1, length - 1) for view in (source, output))
        else:
            self.copy(ufunc.identity, target)
        order = list(range(len(source.shape)))
        is_sequential = ufunc is np.add and length < _PAIRWISE_MINIMUM
        if len(order) > 1 and (axis != order[-1] or is_sequential):
            # Each output still receives its elements in order if the inner axis is another.
            inner = max(order, key=lambda other: (other != axis, source.shape[other]))
            order.append(order.pop(inner))
        operands = tuple([view.select_axes(order) for view in (output, source, output)])
        self.instructions.append(Loop(function, "reduce", operands))
        return target

    def multiply_matrices(self, left: View, right: View, target: View, name: str) -> View:
        """Emit `np.matmul(left, right)` into `target`."""
        function, dtypes = _require_loop(np.matmul, left.dtype, right.dtype)
        if set(dtypes) != {left.dtype} or left.dtype != right.dtype or left.dtype.kind != "f":
            raise UnsupportedError
        output = target
        if len(right.shape) == 1:
            right, output = _insert_axis(right, 0), _insert_axis(output, 0)
        if len(left.shape) == 1:
            left, output = _insert_axis(left, 1), _insert_axis(output, 1)
        views, batch_shape = (left, right, output), output.shape[:-2]
        dimensions = (1, *left.shape[-2:], right.shape[-1])
        steps = (0, 0, 0, *[stride for view in views for stride in view.strides[-2:]])
        batches = [view.select_axes(range(len(view.shape) - 2)) for view in views]
        operands = tuple([batch.broadcast_to(batch_shape) for batch in batches])
        self.instructions.append(Loop(function, name, operands, (dimensions, steps)))
        return target

    def gather(self, source: View, target: View, offsets: Sequence[int]) -> None:
        """Emit a copy of single elements. `offsets` has a source and a target offset for each."""
        if len(offsets) == 2:
            source = View(source.buffer, source.offset + offsets[0], (), (), source.dtype)
            self.copy(source, View(target.buffer, target.offset + offsets[1], (), (), target.dtype))
        elif offsets:
            operands = source.select_axes(()), target.select_axes(())
            core = (len(offsets) // 2,), tuple(offsets)
            self.instructions.append(Loop(f"gather_{target.dtype.itemsize}", "", operands, core))


def _insert_axis(view: View, trailing_count: int) -> View:
    """Return `view` with an axis of length 1 before its last `trailing_count` axes."""
    index = len(view.shape) - trailing_count
    shape = (*view.shape[:index], 1, *view.shape[index:])
    return view._replace(shape=shape, strides=(*view.strides[:index], 0, *view.strides[index:]))


def compute_offsets(shape: Shape, strides: Shape) -> np.ndarray[Any, Any]:
    """Return the offset of each element of a strided array, in C order."""
    indices = np.indices(shape).reshape(len(shape), math.prod(shape))
    return np.array(strides, np.intp) @ indices
