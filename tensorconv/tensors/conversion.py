"""Converts data to tensors, through the conversion registry or the rules of `asarray`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv._array_types import has_registered_converter, is_array
from tensorconv.conversion import registry
from tensorconv.conversion.context import GRAPH
from tensorconv.conversion.dtypes import MAX_RANK, DType, as_dtype
from tensorconv.conversion.registry import Registration
from tensorconv.errors import (
    ArgumentTypeError,
    ConversionError,
    GraphError,
    Path,
    describe,
    make_error,
    prefix_error_path,
    type_name,
)
from tensorconv.nest import _treedef
from tensorconv.nest._handlers import COMPOSITES, TEMPLATES, TRANSIENT
from tensorconv.tensors import _eager, devices
from tensorconv.tensors.base import Operand, Tensor, check_dtype
from tensorconv.tensors.eager import EagerTensor, copy_to_array
from tensorconv.tensors.graphs import Graph, SymbolicTensor
from tensorconv.tensors.shapes import ShapeLike, as_dims

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

convert_to_tensor, is_tensor = _eager.convert_to_tensor, _eager.is_tensor

_eager.TENSOR_LIKES.append(Operand)


def find_operands(values: Sequence[Any]) -> list[Operand]:
    """Return the tensors and variables among `values`, and in their lists and tuples."""
    operands, pending, seen = [], [values], set()
    while pending:
        items = pending.pop()
        if len(items) > 8 and {int, float, bool}.issuperset(map(type, items)):
            continue
        for item in items:
            if isinstance(item, Operand):
                operands.append(item)
            elif isinstance(item, list | tuple) and id(item) not in seen:
                seen.add(id(item))
                pending.append(item)
    return operands


def has_conversion_function(value: object) -> bool:
    """Return whether a registered function converts `value`, also inside a list."""
    return type(value) not in (list, tuple) and has_registered_converter(type(value))


def find_graph(operands: Sequence[Operand]) -> Graph | None:
    """Return the graph that records an op on `operands`, or `None` if the op runs eagerly."""
    graph: Graph | None = None
    for operand in operands:
        if isinstance(operand, SymbolicTensor):
            return operand.graph
        if operand._is_variable:
            graph = GRAPH.get()
    return graph


def relocate_error(error: ConversionError, function: str, path: Path) -> ConversionError:
    """Return `error` for a value in an argument of `function`. `path` starts with the parameter."""
    relocated = prefix_error_path(error, str(path[0]), path[1:])
    return ConversionError(f"{function}(): {relocated}", (path[0], *relocated.path))


def convert_any_value(value: Any, dtype: Any, name: Any, preferred_dtype: Any, as_ref: Any) -> Any:
    """Implement `convert_to_tensor` for every kind of `value`."""
    target_dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, SymbolicTensor):
        return value._convert_to_tensor(target_dtype)
    if isinstance(value, Operand):
        if target_dtype is not None:
            check_dtype(value.dtype, target_dtype, "variable" if value._is_variable else "tensor")
        return value.read_value() if value._is_variable and not as_ref else value  # type: ignore[attr-defined]
    preferred = None if preferred_dtype is None else as_dtype(preferred_dtype, "preferred_dtype")
    tensor = registry.run_converters(value, target_dtype, name, preferred, bool(as_ref))
    if tensor is not None:
        return tensor
    if isinstance(value, list | tuple) and find_graph(operands := find_operands(value)) is not None:
        tensor = _stack_symbolic(
            value, operands[0].dtype if target_dtype is None else target_dtype, ()
        )
        if name is not None:
            tensor.graph._rename_operation(tensor.op, name)
        return tensor
    return _convert_data(value, target_dtype, preferred, name)


def _convert_data(value: Any, dtype: Any, preferred_dtype: Any, name: str | None) -> Any:
    with registry.bypass_converters(value):
        array = copy_to_array(value, dtype, preferred_dtype)
    graph = GRAPH.get()
    return _eager.wrap_array(array) if graph is None else graph._add_constant(array, name)


def _stack_symbolic(value: Any, dtype: DType, path: Path) -> Any:
    """Stack a list that holds symbolic tensors. Only the other items convert to `dtype`."""
    if isinstance(value, list | tuple) and find_operands(value):
        if len(path) >= MAX_RANK:
            raise make_error(
                ConversionError, "value", path, f"an array has at most {MAX_RANK} dimensions"
            )
        return np.stack([_stack_symbolic(item, dtype, (*path, i)) for i, item in enumerate(value)])
    try:
        if isinstance(value, Operand) or has_conversion_function(value):
            return convert_any_value(value, dtype, None, None, False)
        return EagerTensor(value, dtype)
    except ConversionError as error:
        raise prefix_error_path(error, "value", path) from None


def convert_n_to_tensor(
    values: Sequence[Any],
    dtype: DTypeLike | None = None,
    name: str | None = None,
    preferred_dtype: DTypeLike | None = None,
    as_ref: bool = False,
) -> list[Any]:
    """Call `convert_to_tensor` on each item of a sequence, with the names `name_0`, `name_1`...

    >>> tc.convert_n_to_tensor([1, [0.5]])
    [EagerTensor(1, dtype=int64), EagerTensor([0.5], dtype=float64)]
    """
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise ArgumentTypeError(f"values must be a sequence, got a {type_name(values)}", ())
    tensors = []
    for index, value in enumerate(values):
        item_name = None if name is None else f"{name}_{index}"
        try:
            tensors.append(convert_to_tensor(value, dtype, item_name, preferred_dtype, as_ref))
        except ConversionError as error:
            raise prefix_error_path(error, "values", (index,)) from None
    return tensors


def constant(value: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return an eager tensor with these values, or in graph mode a constant.

    >>> tc.constant([[1, 2]], "uint8")
    EagerTensor([[1, 2]], dtype=uint8)
    """
    tensor: Tensor = convert_to_tensor(value, dtype, name)
    if type(tensor) is EagerTensor and (graph := GRAPH.get()) is not None:
        return graph._add_constant(tensor._array, name)  # type: ignore[no-any-return]
    return tensor


def placeholder(
    dtype: DTypeLike, shape: ShapeLike = None, name: str | None = None
) -> SymbolicTensor:
    """Return an input of the default graph. `None` stands for an unknown size or rank.

    >>> with tc.Graph().as_default():
    ...     tc.placeholder("float32", [None, 3], "x")
    <SymbolicTensor 'x:0' shape=(None, 3) dtype=float32>
    """
    graph: Graph | None = GRAPH.get()
    if graph is None:
        raise GraphError("a placeholder needs a graph: enter `with Graph().as_default()`", ())
    if dtype is None:
        raise ArgumentTypeError("a placeholder needs a dtype, got None", ())
    return graph._add_placeholder(as_dims(shape), as_dtype(dtype), name)


def register_tensor_conversion_function(
    base_type: type | tuple[type, ...], conversion_func: Callable[..., Any], priority: float = 100
) -> Registration:
    """Register a conversion for `base_type` and its subclasses. The result has `remove()`.

    Args:
        base_type: The class, or several. Python numbers and NumPy's own types are refused.
        conversion_func: Called as `conversion_func(value, dtype=, name=, as_ref=)`. It returns a
            tensor of that dtype, or `NotImplemented` to pass the value to the next function.
        priority: Functions are tried from the lowest up, and then in order of registration.

    >>> from fractions import Fraction
    >>> handle = tc.register_tensor_conversion_function(
    ...     Fraction, lambda value, dtype, name, as_ref: tc.constant(float(value), dtype)
    ... )
    >>> tc.asarray([Fraction(1, 4), 2])
    array([0.25, 2.  ])
    >>> handle.remove()
    """
    return registry.register_converter(base_type, conversion_func, priority)


class TensorConverter:
    """Converts values to tensors, and reports whether it needed the fallback.

    >>> tc.TensorConverter().convert([1, 2], "int32")
    (EagerTensor([1, 2], dtype=int32), dtype('int32'), False)
    """

    __slots__ = ()
    __module__ = "tensorconv"

    def convert(self, value: Any, dtype: DTypeLike | None = None) -> tuple[Any, DType, bool]:
        """Return the tensor, its dtype, and `used_fallback`.

        That is true in eager mode for a registered type, and in graph mode for all but a symbolic
        tensor.
        """
        tensor = convert_to_tensor(value, dtype)
        if GRAPH.get() is not None:
            return tensor, tensor.dtype, type(value) is not SymbolicTensor
        return tensor, tensor.dtype, bool(registry.find_converters(type(value)))


def is_array_like(value: object) -> bool:
    """Return whether `value` is any library's array or scalar, but not text or a tensor."""
    if isinstance(value, Operand):
        return False
    if isinstance(value, np.ndarray | np.generic):
        return not isinstance(value, str | bytes)
    if type(value) in (int, float, bool, type(None), list, tuple, dict):
        return False
    return is_array(value) or devices.is_on_gpu(value)


def promote(structure: Any) -> Any:
    """Replace each array-like leaf with a tensor. With none, return the same object.

    >>> tc.promote({"x": np.arange(2), "rate": 0.5, "name": "a"})
    {'x': EagerTensor([0, 1], dtype=int64), 'rate': 0.5, 'name': 'a'}
    """
    mode = COMPOSITES | TEMPLATES | TRANSIENT
    leaves, treedef = _treedef.flatten_structure(
        _treedef.TreeDefBase, structure, mode, is_array_like
    )
    array_indices = [index for index, leaf in enumerate(leaves) if is_array_like(leaf)]
    for index in array_indices:
        try:
            leaves[index] = convert_to_tensor(leaves[index])
        except ConversionError as error:
            raise prefix_error_path(
                error, "structure", _treedef.get_leaf_paths(treedef)[index]
            ) from None
    return treedef.unflatten(leaves) if array_indices else structure


def register_tensor_like(cls: type) -> None:
    """Make `is_tensor` true for a class, which must have the properties `name` and `dtype`.

    >>> class Sparse:
    ...     name = property(lambda self: "sparse")
    ...     dtype = property(lambda self: np.dtype("float32"))
    >>> tc.register_tensor_like(Sparse)
    >>> tc.is_tensor(Sparse())
    True
    """
    if not isinstance(cls, type):
        raise ArgumentTypeError(f"expected a class, got {describe(cls)}", ())
    for name in "name", "dtype":
        if not isinstance(getattr(cls, name, None), property):
            raise ArgumentTypeError(f"{cls.__name__} needs a property `{name}`", ())
    _eager.TENSOR_LIKES.append(cls)
