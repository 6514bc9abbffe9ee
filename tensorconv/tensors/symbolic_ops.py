"""Ops on symbolic tensors: each call of NumPy becomes an operation in their graph."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.dtypes import MAX_RANK
from tensorconv.errors import ConversionError, ShapeError, SymbolicError, describe
from tensorconv.tensors import devices, indexing, shape_functions, tables
from tensorconv.tensors.base import Operand
from tensorconv.tensors.conversion import find_operands, is_array_like
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import ARGUMENT, OWNED, SCALAR, VIEW, VIEWED, Graph, SymbolicTensor
from tensorconv.tensors.shapes import are_compatible, count_elements

_DTYPE_QUERIES = np.result_type, np.iscomplexobj, np.isrealobj
_METADATA_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    **{f: functools.partial(shape_functions.call_on_samples, f) for f in _DTYPE_QUERIES},
}
_EQUIVALENT_CALLS: dict[Any, Callable[..., Any]] = {
    np.astype: lambda x, dtype, copy=True, device=None: x.astype(dtype, copy=copy),
    np.empty_like: lambda prototype, *args, **kwargs: np.zeros_like(prototype, *args, **kwargs),
    np.matrix_transpose: lambda x: x.mT,
}
_UFUNC_OPTIONS = {"dtype", "casting", "order", "signature", "axis", "axes", "keepdims"}
_ARRAY_OPTIONS = {"where", "mean", "prepend", "append"}


def is_python_sequence(value: Any) -> bool:
    """Return whether `value` is a Python sequence that represents an array."""
    is_text = isinstance(value, str | bytes)
    return isinstance(value, Sequence) and not is_text and not is_array_like(value)


def as_operand(graph: Graph, value: Any, depth: int = 0) -> Any:
    """Return the data argument `value` as a symbolic tensor, an array or a number."""
    if isinstance(value, Operand):
        if value._is_variable:
            with graph.as_default():
                return value.read_value()  # type: ignore[attr-defined]
        return value._array if type(value) is EagerTensor else value
    if isinstance(value, list | tuple) and find_operands(value):
        if depth >= MAX_RANK:
            raise ConversionError(f"an array has at most {MAX_RANK} dimensions", ())
        return np.stack([as_operand(graph, item, depth + 1) for item in value])
    if is_python_sequence(value):
        return graph._capture_array(asarray(value))
    if is_array_like(value) and not isinstance(value, np.generic):
        array = devices.import_gpu_array(value, copy=True)
        return graph._capture_array(asarray(value)) if array is None else array
    return value


def _freeze_static_argument(value: Any) -> Any:
    """Return a snapshot of an argument that is an axis, a shape or the like."""
    if isinstance(value, list | tuple):
        return tuple(map(_freeze_static_argument, value))
    if isinstance(value, Operand):
        value = value.numpy()  # type: ignore[attr-defined]
    return value.copy() if isinstance(value, np.ndarray) else value


def _add_op(
    graph: Graph,
    kind: str,
    kernel: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[shape_functions.ResultType],
    form: str,
) -> Any:
    """Record a call, with each array among its arguments as a constant."""
    values = [_add_constants(graph, value) for value in args]
    options = {key: _add_constants(graph, value) for key, value in kwargs.items()}
    outputs = [(d, dtype, OWNED if form == SCALAR and d != () else form) for d, dtype in results]
    dims, dtype = results[0]
    if not dims and dtype.kind in "OSTU":
        kernel = functools.partial(_call_with_text_dtype, kernel, dtype)
    op = graph._add_operation(kind, graph._wrap_kernel(kernel), values, options, outputs)
    op._is_opaque, op._is_static, tensors = False, True, op._outputs
    if form == VIEW:
        for base in values:
            if type(base) is SymbolicTensor:
                tensors[0]._is_borrowed = base._is_borrowed
                base._form = VIEWED if base._form == OWNED else base._form
                break
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _call_with_text_dtype(kernel: Any, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `kernel`. NumPy returns one text element as a string, but the next op needs an array."""
    result = kernel(*args, **kwargs)
    return np.asarray(result, dtype) if isinstance(result, str | bytes) else result


def _add_constants(graph: Graph, value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_add_constants(graph, item) for item in value])
    is_array = isinstance(value, np.ndarray) or devices.is_on_gpu(value)
    return graph._add_constant(value) if is_array else value


def _raise_unsupported(name: str) -> NoReturn:
    """Raise the error for a function that has no shape function."""
    hint = "make an op of it with tc.register_op, or call it outside the traced code"
    raise SymbolicError(f"{name} is not supported on symbolic tensors; {hint}", ())


def record_ufunc(
    graph: Graph, ufunc: np.ufunc, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Record a ufunc. `kernel` is the ufunc, or the operator that stands for it."""
    if "out" in kwargs:
        hint = "write `a = a + x`, or start from np.zeros_like of a tensor"
        reason = "a symbolic tensor cannot be written to `out` or by `+=` to an ndarray"
        raise SymbolicError(f"{reason}; {hint}", ())
    for name in kwargs.keys() - _UFUNC_OPTIONS:
        _raise_unsupported(f"{ufunc.__name__} with `{name}`")
    values = [as_operand(graph, value) for value in args]
    if ufunc is np.power and getattr(values[0], "_form", "") == SCALAR and values[0].dtype == bool:
        # The operator of a bool array squares to int8, and that of a scalar does not.
        kernel = ufunc
    if ufunc.signature is None:
        dims = indexing.broadcast_dims(*map(indexing.get_dims, values))
        samples = shape_functions.call_on_samples(kernel, *values, **kwargs)
        results = [(dims, one.dtype) for one in (samples if ufunc.nout > 1 else [samples])]
    elif ufunc is np.matmul and "axes" not in kwargs:
        results = [shape_functions.infer_product(ufunc, *values, **kwargs)]
    elif ufunc.nout == 1:
        results = [shape_functions.infer_gufunc(ufunc, *values, **kwargs)]
    else:
        _raise_unsupported(ufunc.__name__)
    return _add_op(graph, ufunc.__name__, kernel, values, kwargs, results, SCALAR)


def record_function(
    graph: Graph, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Record any other NumPy function, or a method of a ufunc."""
    if function in _METADATA_FUNCTIONS or function in _EQUIVALENT_CALLS:
        return (_METADATA_FUNCTIONS.get(function) or _EQUIVALENT_CALLS[function])(*args, **kwargs)
    if function in (np.split, np.array_split):
        return _record_split(function, *args, **kwargs)
    spec = _get_op_spec(name, function)
    values, options = _convert_arguments(graph, spec.operands, args, kwargs)
    result, form, kernel = spec.infer(function, *values, **options), spec.form, function
    first = values[0]
    if _returns_operand(function, values, options):
        return first
    if function is tables.astype and getattr(first, "_form", None) == SCALAR:
        form = SCALAR
    if function is np.einsum and sum(map(shape_functions.has_shape, values)) == 1:
        form = VIEW
    return _add_op(graph, name, kernel, values, options, [result], form)


def _returns_operand(function: Any, values: list[Any], options: dict[str, Any]) -> bool:
    """Return whether NumPy would return the first argument itself, and not a new array."""
    first, *rest = values
    if type(first) is not SymbolicTensor:
        return False
    if function is np.diff:
        return bool((rest[0] if rest else options.get("n", 1)) == 0)
    if function not in (tables.astype, np.round, np.around):
        return False
    sample = shape_functions.make_sample(first)
    with np.errstate(all="ignore"):
        return function(sample, *rest, **options) is sample


def _convert_arguments(
    graph: Graph, operands: tuple[str, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments to record, with the first one by position."""

    def convert(parameter: str | None, value: Any) -> Any:
        if parameter in shape_functions.LIST_PARAMETERS:
            return tuple([as_operand(graph, item) for item in value])
        is_data = parameter in operands or parameter in _ARRAY_OPTIONS
        return as_operand(graph, value) if is_data else _freeze_static_argument(value)

    names = itertools.chain(operands, itertools.repeat(None))
    values = list(map(convert, names, args, strict=False))
    options = {key: convert(key, value) for key, value in kwargs.items()}
    return values or [options.pop(operands[0])], options


def _get_op_spec(name: str, function: Any) -> shape_functions.OpSpec:
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        if function.__name__ == "reduce":
            return shape_functions.REDUCE_SPEC
        if function.__name__ == "at":
            _raise_unsupported(f"np.{name}")
        operands = ("array", "other") if function.__name__ == "outer" else ("array",)
        return shape_functions.OpSpec(shape_functions.infer_on_zeros, SCALAR, operands)
    if function not in shape_functions.OP_SPECS:
        _raise_unsupported(f"{function.__module__}.{name}")
    return shape_functions.OP_SPECS[function]


def _record_split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    length = None if ary._dims is None else ary._dims[axis]
    if length is None:
        raise SymbolicError(f"cannot split {ary!r}: the size of axis {axis} is not known", ())
    components = function(np.arange(length), _freeze_static_argument(indices_or_sections))
    spans = [slice(int(p[0]), int(p[-1]) + 1) if len(p) else slice(0) for p in components]
    return [ary[(slice(None),) * (axis % ary.ndim) + (span,)] for span in spans]


def _convert_index_component(graph: Graph, component: Any) -> Any:
    if isinstance(component, slice):
        bounds = component.start, component.stop, component.step
        return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
    value = as_operand(graph, component)
    is_empty = is_python_sequence(component) and type(value) is np.ndarray and not value.size
    return value.astype(np.intp) if is_empty else value


def record_index(graph: Graph, tensor: Any, index: Any) -> Any:
    """Record `tensor[index]`."""
    value = as_operand(graph, tensor)
    raw_components = index if isinstance(index, tuple) else [index]
    components = tuple([_convert_index_component(graph, component) for component in raw_components])
    dims = indexing.infer_indexed_dims(indexing.get_dims(value), components)
    is_scalar = dims == () and not any(component is ... for component in components)
    form = SCALAR if is_scalar or any(map(indexing.is_advanced, components)) else VIEW
    if dims is None or any(getattr(component, "_dims", ()) is None for component in components):
        form = VIEW
    result = _add_op(
        graph, "getitem", operator.getitem, [value, components], {}, [(dims, value.dtype)], form
    )
    result.op._is_static = not any(
        isinstance(p, SymbolicTensor) and indexing.is_mask(p) for p in components
    )
    return result


def _update_copy(update: Any, array: Any, other: Any) -> Any:
    return update(array.copy("K"), other)


def record_update(name: str, tensor: SymbolicTensor, other: Any) -> Any:
    """Record the augmented assignment `name`, with NumPy's semantics for the tensor's form."""
    if tensor._form == SCALAR:
        return NotImplemented  # Python then computes a new value.
    if tensor._form != OWNED:
        article = "an" if tensor._form == ARGUMENT else "a"
        reason = f"cannot update {tensor!r} in place, since it is {article} {tensor._form}"
        raise SymbolicError(f"{reason}; write `x = x + y`, or keep state in a Variable", ())
    value, in_place = as_operand(tensor.graph, other), getattr(operator, f"i{name}")
    rank = 2 if name == "matmul" else 1
    with np.errstate(all="ignore"):
        in_place(
            shape_functions.make_sample(tensor, rank), shape_functions.make_sample(value, rank)
        )
    result = getattr(tensor, f"__{name}__")(value)
    if not are_compatible(result._dims, tensor._dims):
        shapes = f"{describe(result._dims)} does not fit in place of shape {tensor._dims}"
        raise ShapeError(f"a result of shape {shapes}", ())
    if result.dtype != tensor.dtype or count_elements(tensor._dims) is None or tensor._dims == ():
        kernel, outputs = functools.partial(_update_copy, in_place), [(tensor._dims, tensor.dtype)]
        result = _add_op(tensor.graph, result.op.type, kernel, [tensor, value], {}, outputs, OWNED)
    tensor._swap_value(result)
    return tensor
