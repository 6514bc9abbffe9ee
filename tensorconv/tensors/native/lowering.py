"""The native form of each NumPy call that has one.

A rule takes the call being lowered, and then the kernel's own arguments as `Value` objects. It
emits what NumPy's implementation computes, or raises `UnsupportedError`. A call with an
argument that the rule has no parameter for is not lowered.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy._core.umath import clip  # type: ignore[attr-defined]
from numpy.lib.array_utils import normalize_axis_tuple

from tensorconv.tensors import tables
from tensorconv.tensors.memory import get_address
from tensorconv.tensors.native.emitter import Emitter, Operand, compute_offsets, is_native_dtype
from tensorconv.tensors.native.instructions import (
    UnsupportedError,
    View,
    allocate_view,
    coalesce_axes,
)
from tensorconv.tensors.native.values import Value

_MAX_GATHER_SIZE = 1024  # Above it, NumPy's block copies outweigh its overhead.
_MAX_PRODUCT_SIZE = 1 << 18  # In multiplications. A larger product should release the GIL.
_SPECIAL_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_FLOAT_SCALAR_OPERATORS = np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute
_NONE = Value(None)
_NONE.is_constant = True


class Lowering:
    """One call that is being lowered.

    Attributes:
        sample: The result of the call in the planning run.
        result: The memory of the result, once a rule has requested it.
    """

    def __init__(self, emitter: Emitter, kernel: Any, sample: Any) -> None:
        self.emitter, self.kernel, self.sample = emitter, kernel, sample
        self.result: View | None = None

    def allocate_result(self) -> View:
        """Return new memory with the layout that NumPy gave the result."""
        if type(self.sample) is not np.ndarray and not isinstance(self.sample, np.generic):
            raise UnsupportedError
        sample = np.asarray(self.sample)
        self.result = allocate_view(sample.shape, sample.dtype, sample.strides)
        is_supported = is_native_dtype(sample.dtype) and sample.size and sample.flags.writeable
        if not is_supported or not self.result.is_dense():
            raise UnsupportedError
        return self.result

    def get_view(self, value: Value) -> View:
        """Return the memory of an argument."""
        return value.get_view(self.emitter)

    def get_operands(self, *values: Value) -> list[Operand]:
        """Return arguments as the operands of a ufunc."""
        return [value.get_operand(self.emitter) for value in values]


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def _lower_ufunc(call: Lowering, *values: Value, out: Value | None = None) -> None:
    ufunc = call.kernel
    _require(len(values) == ufunc.nin)
    target = call.allocate_result() if out is None else call.get_view(out.get_leaves()[0])
    call.emitter.apply_ufunc(ufunc, call.get_operands(*values), target)


def _lower_operator(ufunc: np.ufunc, is_in_place: bool, call: Lowering, *values: Value) -> None:
    operands = call.get_operands(*values)
    target = call.get_view(values[0]) if is_in_place else call.allocate_result()
    if any(type(value.sample) is np.ndarray for value in values):
        if ufunc is np.power:
            ufunc, operands = _select_power(values[0].sample, values[1], operands)
        call.emitter.apply_ufunc(ufunc, operands, target)
    elif ufunc is np.power and target.dtype == np.float64:
        call.emitter.apply_scalar_power(operands[0], operands[1], target)
    else:
        # Scalar arithmetic differs from the ufuncs in integer overflow and for complex numbers.
        is_float = target.dtype.kind == "f" and ufunc in _FLOAT_SCALAR_OPERATORS
        _require(is_float or target.dtype.kind == "b")
        _require(not any(np.iscomplexobj(value.sample) for value in values))
        call.emitter.apply_ufunc(ufunc, operands, target, f"scalar {ufunc.__name__}")


def _select_power(base: Any, exponent: Value, operands: list[Operand]) -> tuple[Any, list[Operand]]:
    """Return the ufunc that `ndarray.__pow__` calls, and its operands."""
    if type(base) is np.ndarray and type(exponent.sample) in (int, float):
        ufunc = _SPECIAL_POWERS.get((type(exponent.sample), exponent.get_constant()))
        if ufunc is not None and (ufunc is np.square or base.dtype.kind in "fc"):
            return ufunc, operands[:1]
    return np.power, operands


def _locate_index(call: Lowering, array: Value, index: Value) -> View:
    """Return the memory that a constant basic index selects."""
    _require(type(array.sample) is np.ndarray)
    parts = index.get_constant()
    parts = parts if type(parts) is tuple else (parts,)
    is_basic = (int, np.int64, slice, type(None), type(...))
    _require(all(type(part) in is_basic for part in parts))
    view = call.get_view(array)
    selection = array.sample[parts if any(part is ... for part in parts) else (*parts, ...)]
    _require(selection.size)
    offset = view.offset + get_address(selection) - get_address(array.sample)
    return View(view.buffer, offset, selection.shape, selection.strides, view.dtype)


def _lower_getitem(call: Lowering, array: Value, index: Value) -> None:
    try:
        element = _locate_index(call, array, index)
    except UnsupportedError:
        _lower_movement(call, array, index)
    else:
        call.emitter.copy(element, call.allocate_result())


def _lower_setitem(call: Lowering, array: Value, index: Value, value: Value) -> None:
    call.emitter.copy(value.get_operand(call.emitter), _locate_index(call, array, index))


def _lower_fill(call: Lowering, array: Value, value: Value) -> None:
    call.emitter.copy(value.get_operand(call.emitter), call.get_view(array))


def _lower_fill_diagonal(call: Lowering, array: Value, value: Value) -> None:
    view = call.get_view(array)
    _require(np.ndim(value.sample) == 0)
    diagonal = view._replace(shape=(min(view.shape),), strides=(sum(view.strides),))
    call.emitter.copy(value.get_operand(call.emitter), diagonal)


def _lower_copy(call: Lowering, array: Value, /, *args: Value, **kwargs: Value) -> None:
    """Lower a copy or a cast. The other arguments only determine the layout and the dtype."""
    _require(all(value.is_constant for value in (*args, *kwargs.values())))
    call.emitter.copy(call.get_view(array), call.allocate_result())


def lower_constant(call: Lowering, *args: Value, **kwargs: Value) -> None:
    """Lower a call whose result does not depend on the elements of its first argument."""
    _require(all(value.is_constant for value in (*args[1:], *kwargs.values())))
    target = call.allocate_result()
    _require(target.size <= _MAX_GATHER_SIZE)
    if call.kernel not in (np.empty, np.empty_like):
        call.emitter.copy(call.emitter.add_constant(np.array(call.sample)), target)


def _lower_array(call: Lowering, data: Value, dtype: Value = _NONE, **kwargs: Value) -> None:
    _require(dtype.is_constant)
    if data.get_items() is None:
        _lower_copy(call, data, **kwargs)
    else:
        _lower_movement(call, data, **kwargs)


def _lower_movement(call: Lowering, data: Value, /, *args: Value, **kwargs: Value) -> None:
    """Lower a function that only rearranges the elements of `data`, and fills the rest with 0.

    Applying the function to arrays of element numbers shows where each element goes.
    """
    options = {name: value.get_constant() for name, value in kwargs.items()}
    settings = [value.get_constant() for value in args]
    # An `order` would make the result depend on strides, which the element numbers do not have.
    _require(not any(isinstance(setting, str) for setting in (*settings, *options.values())))
    target = call.allocate_result()
    _require(target.size <= _MAX_GATHER_SIZE)
    sources: list[tuple[int, View]] = []

    def number_elements(value: Value) -> Any:
        if (items := value.get_items()) is not None:
            return type(value.sample)(map(number_elements, items))
        if value.is_constant and type(value.sample) in (list, tuple):
            view = call.emitter.add_constant(np.array(value.sample))
            _require(view.dtype.kind != "c")
        else:
            view = value.get_operand(call.emitter)  # type: ignore[assignment]
        view = call.emitter.convert(view, target.dtype)
        _require(view.size <= _MAX_GATHER_SIZE)
        start = sources[-1][0] + sources[-1][1].size if sources else 1
        sources.append((start, view))
        return np.arange(start, start + view.size).reshape(view.shape)

    numbers = np.ravel(call.kernel(number_elements(data), *settings, **options))
    _require(numbers.dtype == np.intp and numbers.size == target.size)
    if not numbers.all():
        call.emitter.copy(0, target)
    target_offsets = compute_offsets(target.shape, target.strides)
    for start, view in sources:
        is_selected = (numbers >= start) & (numbers < start + view.size)
        source_offsets = compute_offsets(view.shape, view.strides)[numbers[is_selected] - start]
        pairs = np.column_stack([source_offsets, target_offsets[is_selected]])
        call.emitter.gather(view, target, pairs.ravel().tolist())


def _lower_pad(call: Lowering, array: Value, pad_width: Value, mode: Value = _NONE) -> None:
    if mode.get_constant() is not None:
        _require(mode.sample in ("constant", "edge", "wrap", "reflect", "symmetric"))
        call.kernel = functools.partial(np.pad, mode=mode.sample)
    _lower_movement(call, array, pad_width)


def _lower_where(call: Lowering, condition: Value, first: Value, second: Value) -> None:
    operands = call.get_operands(first, second)
    call.emitter.select(call.get_view(condition), operands[0], operands[1], call.allocate_result())


def _lower_clip(call: Lowering, array: Value, low: Value, high: Value) -> None:
    view = call.get_view(array)
    _require(view.dtype.kind == "f")
    bounds = [value for value in (low, high) if value.sample is not None]
    ufunc = clip if len(bounds) == 2 else np.minimum if low.sample is None else np.maximum
    _require(bounds)
    call.emitter.apply_ufunc(ufunc, [view, *call.get_operands(*bounds)], call.allocate_result())


def _lower_diff(call: Lowering, array: Value, *, axis: Value = _NONE) -> None:
    view = call.get_view(array)
    _require(view.dtype.kind != "b")
    index = (-1 if axis.get_constant() is None else axis.sample) % len(view.shape)
    operands = [view.slice_axis(index, start, view.shape[index] - 1) for start in (1, 0)]
    call.emitter.apply_ufunc(np.subtract, operands, call.allocate_result())


def _lower_outer(call: Lowering, first: Value, second: Value) -> None:
    left, right = call.get_view(first), call.get_view(second)
    _require(len(left.shape) == len(right.shape) == 1)
    column = left._replace(shape=(*left.shape, 1), strides=(*left.strides, 0))
    call.emitter.apply_ufunc(np.multiply, [column, right], call.allocate_result())


def _lower_cross(call: Lowering, first: Value, second: Value) -> None:
    left, right, target = call.get_view(first), call.get_view(second), call.allocate_result()
    _require(left.shape[-1] == right.shape[-1] == 3 and left.dtype == right.dtype)

    def get_component(view: View, index: int) -> View:
        return view.slice_axis(len(view.shape) - 1, index % 3, 1)

    for index in range(3):
        output = get_component(target, index)
        products = output, allocate_view(output.shape, output.dtype)
        for shift, product in enumerate(products):
            factors = (
                get_component(left, index + 1 + shift),
                get_component(right, index + 2 - shift),
            )
            call.emitter.apply_ufunc(np.multiply, factors, product)
        call.emitter.apply_ufunc(np.subtract, products, output)


def _lower_matmul(call: Lowering, first: Value, second: Value) -> None:
    left, right, target = call.get_view(first), call.get_view(second), call.allocate_result()
    _require(left.shape and target.size * left.shape[-1] <= _MAX_PRODUCT_SIZE)
    call.emitter.multiply_matrices(left, right, target, "matmul")


def _lower_dot(call: Lowering, first: Value, second: Value) -> None:
    """Lower `dot` for the operands that it passes to the same BLAS routine as `matmul`."""
    if getattr(first.sample, "size", None) == 0:  # As in the first iteration over `a[:i]`.
        call.emitter.copy(0, call.allocate_result())
        return
    views = call.get_view(first), call.get_view(second)
    are_vectors = all(len(view.shape) == 1 and view.strides[0] > 0 for view in views)
    for view in views:
        _require(len(view.shape) in (1, 2) and 1 not in view.shape)
        _require(are_vectors or view.is_dense())
    target = call.allocate_result()
    _require(target.size * views[0].shape[-1] <= _MAX_PRODUCT_SIZE)
    call.emitter.multiply_matrices(*views, target, "dot")


class _Reduction:
    """The operand, the axes and the result of a reduction. `target` keeps the reduced axes."""

    def __init__(self, call: Lowering, array: Value, axis: Value, keepdims: Value) -> None:
        self.emitter, self.source = call.emitter, call.get_view(array)
        rank = len(self.source.shape)
        _require(rank)
        axes = range(rank) if axis.get_constant() is None else axis.sample
        self.axes = normalize_axis_tuple(axes, rank)
        self.count = math.prod(self.source.shape[index] for index in self.axes)
        self.target = result = call.allocate_result()
        if not keepdims.get_constant():
            strides = iter(result.strides)
            self.target = result._replace(
                shape=tuple(1 if i in self.axes else n for i, n in enumerate(self.source.shape)),
                strides=tuple(0 if i in self.axes else next(strides) for i in range(rank)),
            )

    def emit_mean(self, source: View, divisor: int, target: View) -> View:
        """Emit the sum of `source` over the axes, divided by `divisor` in float64."""
        _require(source.dtype.kind in "bf" and divisor > 0)
        self.emitter.reduce(np.add, source, target)
        count = self.emitter.add_constant(np.array(float(divisor)))
        return self.emitter.apply_ufunc(np.divide, [target, count], target)

    def allocate_like_source(self) -> View:
        """Return memory with the layout that NumPy gives an elementwise function of the source."""
        source = self.source
        _require(source.dtype.kind == "f")
        order = source.sort_axes()
        is_c_order = order == sorted(order) and min(source.strides) > 0
        _require(is_c_order or source.is_dense())
        return allocate_view(source.shape, source.dtype, None if is_c_order else source.strides)


def _lower_reduction(
    ufunc: np.ufunc, call: Lowering, array: Value, axis: Value = _NONE, *, keepdims: Value = _NONE
) -> None:
    reduction = _Reduction(call, array, axis, keepdims)
    call.emitter.reduce(ufunc, reduction.source, reduction.target)


def _lower_mean(
    call: Lowering, array: Value, axis: Value = _NONE, *, keepdims: Value = _NONE
) -> None:
    reduction = _Reduction(call, array, axis, keepdims)
    reduction.emit_mean(reduction.source, reduction.count, reduction.target)


def _lower_variance(
    takes_root: bool,
    call: Lowering,
    array: Value,
    axis: Value = _NONE,
    *,
    ddof: Value = _NONE,
    keepdims: Value = _NONE,
) -> None:
    reduction, emitter = _Reduction(call, array, axis, keepdims), call.emitter
    source, target = reduction.source, reduction.target
    mean = reduction.emit_mean(source, reduction.count, target)
    deviations = emitter.apply_ufunc(np.subtract, [source, mean], reduction.allocate_like_source())
    emitter.apply_ufunc(np.square, [deviations], deviations)
    reduction.emit_mean(deviations, reduction.count - (ddof.get_constant() or 0), target)
    if takes_root:
        emitter.apply_ufunc(np.sqrt, [target], target)


def _lower_norm(
    call: Lowering, array: Value, *, axis: Value = _NONE, keepdims: Value = _NONE
) -> None:
    reduction, emitter = _Reduction(call, array, axis, keepdims), call.emitter
    source, target = reduction.source, reduction.target
    temporary = reduction.allocate_like_source()
    if axis.sample is None:
        dense = source if source.is_dense() else emitter.copy(source, temporary)
        _require(dense.size > 1 and dense.size <= _MAX_PRODUCT_SIZE)
        (flat,) = coalesce_axes([dense.select_axes(dense.sort_axes())])
        emitter.multiply_matrices(flat, flat, target.select_axes(()), "dot")
    else:
        emitter.reduce(
            np.add, emitter.apply_ufunc(np.multiply, [source, source], temporary), target
        )
    emitter.apply_ufunc(np.sqrt, [target], target)


def _build_rules() -> dict[Any, Callable[..., None]]:
    partial = functools.partial
    rules_by_name: dict[str, Callable[..., None]] = {
        "sum": partial(_lower_reduction, np.add),
        "prod": partial(_lower_reduction, np.multiply),
        "max amax": partial(_lower_reduction, np.maximum),
        "min amin": partial(_lower_reduction, np.minimum),
        "any": partial(_lower_reduction, np.logical_or),
        "all": partial(_lower_reduction, np.logical_and),
        "mean": _lower_mean,
        "var": partial(_lower_variance, False),
        "std": partial(_lower_variance, True),
        "matmul": _lower_matmul,
        "dot": _lower_dot,
        "outer": _lower_outer,
        "cross": _lower_cross,
        "where": _lower_where,
        "clip": _lower_clip,
        "diff": _lower_diff,
        "pad": _lower_pad,
        "fill copyto": _lower_fill,
        "fill_diagonal": _lower_fill_diagonal,
        "copy astype": _lower_copy,
        "array asarray": _lower_array,
        "zeros_like ones_like full_like empty_like": lower_constant,
        "concatenate stack hstack vstack column_stack block roll tile repeat take": _lower_movement,
        "diag triu tril reshape ravel flatten": _lower_movement,
    }
    rules: dict[Any, Callable[..., None]] = {
        getattr(namespace, name): rule
        for names, rule in rules_by_name.items()
        for name in names.split()
        for namespace in (np, np.ndarray)
        if hasattr(namespace, name)
    }
    for name, ufunc in (tables.BINARY_OPERATORS | tables.UNREFLECTED_OPERATORS).items():
        if ufunc.nout == 1 and ufunc.signature is None:
            rules[getattr(operator, f"__{name}__")] = partial(_lower_operator, ufunc, False)
            if name in tables.BINARY_OPERATORS:
                rules[getattr(operator, f"__i{name}__")] = partial(_lower_operator, ufunc, True)
    return rules | {
        operator.getitem: _lower_getitem,
        operator.setitem: _lower_setitem,
        operator.matmul: _lower_matmul,
        np.linalg.norm: _lower_norm,
        tables.astype: _lower_copy,
    }


_RULES = _build_rules()


@functools.lru_cache(maxsize=1024)
def accepts_arguments(rule: Callable[..., None], count: int, keywords: tuple[str, ...]) -> bool:
    """Return whether `rule` has parameters for `count` positional arguments and `keywords`."""
    try:
        inspect.signature(rule).bind(*[None] * (1 + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def get_rule(kernel: Any) -> Callable[..., None] | None:
    """Return the function that lowers calls of `kernel`."""
    if type(kernel) is np.ufunc and kernel.signature is None and kernel.nout == 1:
        # The inner loops of other libraries may need the ufunc machinery.
        return _lower_ufunc if getattr(np, kernel.__name__, None) is kernel else None
    return _RULES.get(kernel)
