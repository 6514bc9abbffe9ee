"""The shape and the dtype of each NumPy function's result, for tensors that have no values.

A shape function takes the NumPy function and then that function's arguments. NumPy itself gives the
dtype, by running on a one-element sample of each operand.
"""

import contextlib
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorconv.conversion.dtypes import TEXT, DType
from tensorconv.errors import ShapeError, SymbolicError
from tensorconv.tensors import devices, tables
from tensorconv.tensors.graphs import OWNED, SCALAR, VIEW, SymbolicTensor
from tensorconv.tensors.indexing import broadcast_dims, get_dims
from tensorconv.tensors.shapes import Dims, count_elements, merge_dims

ResultType = tuple[Dims, DType]


def has_shape(value: Any) -> bool:
    """Return whether `value` is a tensor, or a NumPy or CuPy array or scalar."""
    return hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type)


def make_sample(value: Any, rank: int = 1) -> Any:
    """Return a one-element array with the dtype of an array, and any other `value` unchanged."""
    is_array = has_shape(value) and not isinstance(value, np.generic)
    return np.ones((1,) * rank, value.dtype) if is_array else value


def call_on_samples(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on a sample of each operand."""
    with np.errstate(all="ignore"):
        return function(
            *map(make_sample, args), **{key: make_sample(v) for key, v in kwargs.items()}
        )


def _infer_dtype(function: Any, *args: Any, **kwargs: Any) -> DType:
    return _get_result_dtype(call_on_samples(function, *args, **kwargs), args)


def _get_result_dtype(result: Any, operands: Any) -> DType:
    """Return the dtype of `result` for any values, which a single string does not show."""
    if has_shape(result) and not isinstance(result, str | bytes):
        return np.dtype(np.asarray(result).dtype)
    dtypes: list[DType] = [value.dtype for value in operands if has_shape(value)]
    fallback = TEXT if isinstance(result, str) else np.asarray(result).dtype
    return next((dtype for dtype in dtypes if dtype.kind in "OSTU"), fallback)


def _parse_sizes(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple) or np.ndim(shape) else (shape,)
    if any(size is None for size in sizes):
        raise SymbolicError(f"the shape {sizes} has a size that is not known; try -1 there", ())
    return tuple(map(operator.index, sizes))


def _reject_out(out: Any) -> None:
    if out is not None:
        raise SymbolicError("a symbolic tensor cannot be written to `out`; use the result", ())


def _infer_elementwise(function: Any, *args: Any, **kwargs: Any) -> ResultType:
    if function is np.where and len(args) != 3:
        raise SymbolicError("the shape of np.where(x) depends on values; give it x and y too", ())
    _reject_out(args[3] if function is np.clip and len(args) > 3 else None)
    _reject_out(kwargs.get("out"))
    operands = filter(has_shape, (*args, *kwargs.values()))
    return broadcast_dims(*map(get_dims, operands)), _infer_dtype(function, *args, **kwargs)


def _infer_like(function: Any, a: Any, *args: Any, shape: Any = None, **kwargs: Any) -> ResultType:
    shape_index = 4 if function is np.full_like else 3
    if len(args) > shape_index:
        args, shape = args[:shape_index], args[shape_index]
    return get_dims(a) if shape is None else _parse_sizes(shape), _infer_dtype(
        function, a, *args, **kwargs
    )


def _infer_cast(function: Any, a: Any, dtype: Any, *args: Any, **kwargs: Any) -> ResultType:
    target_dtype = np.dtype(dtype)
    lacks_width = target_dtype.kind in "SU" and not target_dtype.itemsize and a.dtype.kind in "OT"
    lacks_unit = target_dtype.name in ("datetime64", "timedelta64") and a.dtype.kind in "OSTU"
    if lacks_width or lacks_unit:
        hint = "give it a width or a unit, as in 'U8' or 'M8[s]'"
        raise SymbolicError(
            f"astype({target_dtype.name}) of {a.dtype} depends on values; {hint}", ()
        )
    return get_dims(a), _infer_dtype(function, a, dtype, *args, **kwargs)


def _infer_round(function: Any, a: Any, decimals: Any = 0, out: Any = None) -> ResultType:
    _reject_out(out)
    return get_dims(a), _infer_dtype(function, a, decimals)


def _infer_unchanged(function: Any, a: Any, *args: Any, **kwargs: Any) -> ResultType:
    return get_dims(a), a.dtype


def infer_product(function: Any, a: Any, b: Any, out: Any = None, **kwargs: Any) -> ResultType:
    """The shape function of `matmul` and `dot`."""
    _reject_out(out)
    left, right, dtype = get_dims(a), get_dims(b), _infer_dtype(function, a, b, **kwargs)
    if left == () or right == ():
        if function is np.matmul:
            raise ShapeError("matmul: an operand has rank 0; use * for a scalar", ())
        return broadcast_dims(left, right), dtype
    if left is None or right is None:
        return None, dtype
    inner = right[-2 if len(right) > 1 else 0]
    if None not in (inner, left[-1]) and inner != left[-1]:
        raise ShapeError(f"{function.__name__}: the shapes {left} and {right} are not aligned", ())
    columns = right[-1:] if len(right) > 1 else ()
    if function is np.dot:
        return (*left[:-1], *right[:-2], *columns), dtype
    return (*(broadcast_dims(left[:-2], right[:-2]) or ()), *left[-2:-1], *columns), dtype


def infer_gufunc(function: np.ufunc, *args: Any, **kwargs: Any) -> ResultType:
    """The shape function of a ufunc with a signature, such as `(m,n),(n)->(m)`, and one output."""
    signature = function.signature or ""
    *cores, output_names = [re.findall(r"\w+", part) for part in re.findall(r"\(.*?\)", signature)]
    names = {name for _eager in cores for name in _eager}
    is_simple = (
        "?" not in signature and all(map(str.isidentifier, names)) and names >= set(output_names)
    )
    if not is_simple or kwargs.keys() & {"axis", "axes", "keepdims"}:
        return infer_on_zeros(function, *args, **kwargs)
    samples = [
        make_sample(value, len(_eager) + 1) for value, _eager in zip(args, cores, strict=True)
    ]
    with np.errstate(all="ignore"):
        dtype = function(*samples, **kwargs).dtype
    shapes: list[Any] = list(map(get_dims, args))
    if None in shapes:
        return None, dtype
    sizes: dict[str, int] = {}
    batches = []
    for dims, _eager in zip(shapes, cores, strict=True):
        rank = len(dims) - len(_eager)
        known_sizes = [
            (n, size) for n, size in zip(_eager, dims[rank:], strict=False) if size is not None
        ]
        if rank < 0 or any(sizes.setdefault(name, size) != size for name, size in known_sizes):
            raise ShapeError(f"{function.__name__}: the shapes {shapes} do not fit {signature}", ())
        batches.append(dims[:rank])
    return (*(broadcast_dims(*batches) or ()), *map(sizes.get, output_names)), dtype


def _remove_axes(dims: Dims, axis: Any, keepdims: Any) -> Dims:
    if dims is None:
        return () if axis is None and not keepdims else None
    if axis is None or (dims == () and axis in (0, -1)):
        axis = range(len(dims))
    axes = normalize_axis_tuple(axis, len(dims))
    return tuple(
        1 if i in axes else size for i, size in enumerate(dims) if keepdims or i not in axes
    )


def _make_reduction_function(*names: str) -> Callable[..., ResultType]:
    """Return the shape function of a reduction that has the parameters `names` after its array."""

    def infer_reduction(function: Any, a: Any, *args: Any, **kwargs: Any) -> ResultType:
        bound = dict(zip(names, args, strict=False), **kwargs)
        _reject_out(bound.get("out"))
        axis = bound.get("axis", 0 if function.__name__ == "reduce" else None)
        dtype_options = {name: bound[name] for name in ("dtype", "initial") if name in bound}
        return _remove_axes(get_dims(a), axis, bound.get("keepdims")), _infer_dtype(
            function, a, **dtype_options
        )

    return infer_reduction


def _infer_cumulative(
    function: Any, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> ResultType:
    _reject_out(out)
    dims = get_dims(a)
    if axis is None or dims == ():
        dims = (count_elements(dims),)
    elif dims is not None:
        normalize_axis_index(axis, len(dims))
    return dims, _infer_dtype(function, a, dtype=dtype)


def _infer_reshape(
    function: Any, a: Any, shape: Any = None, order: Any = "C", **kwargs: Any
) -> ResultType:
    sizes, count = _parse_sizes(kwargs.get("newshape", shape)), count_elements(get_dims(a))
    unknown_count, known_sizes = (
        sum(size < 0 for size in sizes),
        math.prod(size for size in sizes if size >= 0),
    )
    if unknown_count:
        is_valid = (
            unknown_count == 1 and known_sizes > 0 and (count is None or count % known_sizes == 0)
        )
    else:
        is_valid = count in (None, known_sizes)
    if not is_valid:
        raise ShapeError(f"cannot reshape a tensor of shape {get_dims(a)} to {sizes}", ())
    inferred_size = None if count is None or not unknown_count else count // known_sizes
    return tuple(inferred_size if size < 0 else size for size in sizes), a.dtype


def _infer_ravel(function: Any, a: Any, order: Any = "C") -> ResultType:
    return (count_elements(get_dims(a)),), a.dtype


def _infer_permutation(function: Any, a: Any, *args: Any, **kwargs: Any) -> ResultType:
    """For a function that only moves or adds axes. An empty axis shows where it is moved."""
    dims = get_dims(a)
    if dims is None:
        return None, a.dtype
    sizes = list(function(np.empty((1,) * len(dims), bool), *args, **kwargs).shape)
    for axis, size in enumerate(dims):
        probe = np.empty([int(other != axis) for other in range(len(dims))], bool)
        sizes[function(probe, *args, **kwargs).shape.index(0)] = size
    return tuple(sizes), a.dtype


def _infer_squeeze(function: Any, a: Any, axis: Any = None) -> ResultType:
    dims = get_dims(a)
    if dims is None or (axis is None and None in dims):
        return None, a.dtype
    if axis is None or (dims == () and axis in (0, -1)):
        return tuple(size for size in dims if size != 1), a.dtype
    if any(dims[i] not in (1, None) for i in normalize_axis_tuple(axis, len(dims))):
        raise ShapeError(f"cannot squeeze axis {axis} of a tensor of shape {dims}", ())
    return _remove_axes(dims, axis, False), a.dtype


def _infer_broadcast_to(function: Any, array: Any, shape: Any, subok: bool = False) -> ResultType:
    sizes, dims = _parse_sizes(shape), get_dims(array)
    known_sizes = tuple(1 if size is None else size for size in dims or ())
    if min(sizes, default=0) < 0 or broadcast_dims(known_sizes, sizes) != sizes:
        raise ShapeError(f"cannot broadcast a tensor of shape {dims} to {sizes}", ())
    return sizes, array.dtype


def _make_join_sample(function: Any, value: Any) -> Any:
    """A Python number adapts to the arrays in `concatenate`, and has its own dtype in `stack`."""
    return make_sample(np.asarray(value) if function is np.stack and np.isscalar(value) else value)


def _infer_join(
    function: Any, arrays: Any, axis: Any = 0, out: Any = None, **kwargs: Any
) -> ResultType:
    _reject_out(out)
    dtype = np.concatenate([_make_join_sample(function, a) for a in arrays], None, **kwargs).dtype
    shapes: list[Any] = [
        (count_elements(get_dims(a)),) if axis is None else get_dims(a) for a in arrays
    ]
    rank = next((len(shape) for shape in shapes if shape is not None), None)
    if rank is None:
        return None, dtype
    is_stack = function is np.stack
    join_axis = normalize_axis_index(axis or 0, rank + is_stack)
    common_dims: Any = (None,) * rank
    for shape in shapes:
        if shape is not None:
            common_dims = merge_dims(
                common_dims,
                shape if is_stack else (*shape[:join_axis], None, *shape[join_axis + 1 :]),
            )
    if is_stack:
        return (*common_dims[:join_axis], len(shapes), *common_dims[join_axis:]), dtype
    lengths: list[Any] = [None if shape is None else shape[join_axis] for shape in shapes]
    return (
        *common_dims[:join_axis],
        None if None in lengths else sum(lengths),
        *common_dims[join_axis + 1 :],
    ), dtype


def infer_on_zeros(function: Any, *args: Any, **kwargs: Any) -> ResultType:
    """Call `function` on zeros. Where a size is unknown, only the rank of the result is known."""
    _reject_out(kwargs.get("out"))
    operands: list[Any] = []
    for value in (*args, *kwargs.values()):
        operands += value if type(value) is tuple else [value]
    shapes: list[Any] = [value._dims for value in operands if type(value) is SymbolicTensor]
    if None in shapes:
        raise SymbolicError(f"{function.__name__} needs tensors of known rank", ())
    sizes = {size for shape in shapes for size in shape}
    is_known = None not in sizes
    sizes |= {size for value in operands if type(value) is np.ndarray for size in value.shape}

    def make_zeros(value: Any, trial_size: int) -> Any:
        if type(value) is tuple:
            return tuple(make_zeros(item, trial_size) for item in value)
        if type(value) is not SymbolicTensor:
            return devices.to_host(value) if devices.is_on_gpu(value) else value
        shape = [trial_size if size is None else size for size in value._dims or ()]
        return np.zeros(shape, value.dtype)

    def call_on_zeros(trial_size: int) -> Any:
        with np.errstate(all="ignore"):
            return function(
                *make_zeros(args, trial_size),
                **{k: make_zeros(v, trial_size) for k, v in kwargs.items()},
            )

    if is_known:
        result = call_on_zeros(0)
        return np.shape(result), _get_result_dtype(result, operands)
    # The rank can depend on a size: before NumPy 2.5, `cross` of two 2-vectors is a scalar.
    results_by_rank: dict[int, Any] = {}
    for trial_size in 2, 3, *(sizes - {None, 2, 3}), 64:
        with contextlib.suppress(IndexError, ValueError):
            if trial_size <= 3 or not results_by_rank:
                result = call_on_zeros(trial_size)
                results_by_rank[np.ndim(result)] = result
    if len(results_by_rank) != 1:
        raise SymbolicError(f"{function.__name__} needs more sizes known: {shapes}", ())
    rank, result = results_by_rank.popitem()
    return (None,) * rank, _get_result_dtype(result, operands)


class OpSpec(NamedTuple):
    """How to record one function on symbolic tensors.

    Attributes:
        form: That of the result. `SCALAR` stands for `OWNED` unless the result has rank 0.
        operands: The parameters that take arrays, from the first on. Only they may be symbolic.
    """

    infer: Callable[..., ResultType]
    form: str
    operands: tuple[str, ...] = ("a",)


_infer_sum = _make_reduction_function("axis", "dtype", "out", "keepdims", "initial", "where")
_infer_max = _make_reduction_function("axis", "out", "keepdims", "initial", "where")
_infer_var = _make_reduction_function("axis", "dtype", "out", "ddof", "keepdims")
_TWO_OPERANDS, _ALL_OPERANDS = ("a", "b"), ("",) * 64
LIST_PARAMETERS = ("arrays", "tup")
"""The operands that are lists of arrays."""
REDUCE_SPEC = OpSpec(_infer_sum, SCALAR, ("array",))

_TABLE: dict[str, OpSpec] = {
    "sum prod mean nansum nanprod nanmean": OpSpec(_infer_sum, SCALAR),
    "max min amax amin nanmax nanmin any all argmax argmin": OpSpec(_infer_max, SCALAR),
    "var std": OpSpec(_infer_var, SCALAR),
    "cumsum cumprod": OpSpec(_infer_cumulative, OWNED),
    "dot": OpSpec(infer_product, SCALAR, _TWO_OPERANDS),
    "where": OpSpec(_infer_elementwise, OWNED, ("condition", "x", "y")),
    "clip": OpSpec(_infer_elementwise, SCALAR, ("a", "a_min", "a_max", "min", "max")),
    "isclose": OpSpec(_infer_elementwise, SCALAR, ("a", "b", "rtol", "atol")),
    "round around": OpSpec(_infer_round, SCALAR),
    "zeros_like ones_like copy": OpSpec(_infer_like, OWNED),
    "full_like": OpSpec(_infer_like, OWNED, ("a", "fill_value")),
    "real imag": OpSpec(_infer_like, VIEW, ("val",)),
    "reshape": OpSpec(_infer_reshape, VIEW),
    "ravel": OpSpec(_infer_ravel, VIEW),
    "transpose swapaxes moveaxis expand_dims": OpSpec(_infer_permutation, VIEW),
    "squeeze": OpSpec(_infer_squeeze, VIEW),
    "broadcast_to": OpSpec(_infer_broadcast_to, VIEW, ("array",)),
    "concatenate stack": OpSpec(_infer_join, OWNED, ("arrays",)),
    "hstack vstack column_stack": OpSpec(infer_on_zeros, OWNED, ("tup",)),
    "roll": OpSpec(_infer_unchanged, OWNED),
    "flip": OpSpec(_infer_unchanged, VIEW, ("m",)),
    "tril triu": OpSpec(infer_on_zeros, OWNED, ("m",)),
    "repeat trace diff": OpSpec(infer_on_zeros, SCALAR),
    "tile": OpSpec(infer_on_zeros, SCALAR, ("A",)),
    "pad": OpSpec(infer_on_zeros, SCALAR, ("array",)),
    "diagonal": OpSpec(infer_on_zeros, VIEW),
    "outer inner tensordot cross": OpSpec(infer_on_zeros, SCALAR, _TWO_OPERANDS),
    "take": OpSpec(infer_on_zeros, SCALAR, ("a", "indices")),
    "take_along_axis": OpSpec(infer_on_zeros, SCALAR, ("arr", "indices")),
    "einsum": OpSpec(infer_on_zeros, SCALAR, _ALL_OPERANDS),
}
OP_SPECS: dict[Any, OpSpec] = {
    **{getattr(np, name): spec for names, spec in _TABLE.items() for name in names.split()},
    np.linalg.norm: OpSpec(_make_reduction_function("ord", "axis", "keepdims"), SCALAR, ("x",)),
    tables.astype: OpSpec(_infer_cast, OWNED),
    tables.flatten: OpSpec(_infer_ravel, OWNED),
}
