"""Defines the operators and methods of tensors, and routes each call by the current mode."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.tensors import _eager, symbolic_ops, tables
from tensorconv.tensors._eager_py import CallForm
from tensorconv.tensors.base import Operand
from tensorconv.tensors.computing import compute_eagerly
from tensorconv.tensors.conversion import (
    convert_to_tensor,
    find_graph,
    find_operands,
    is_array_like,
)
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tensors.recorder import Recorder
from tensorconv.tensors.shape_functions import LIST_PARAMETERS, OP_SPECS
from tensorconv.tensors.variables import ASSIGNMENTS, Variable

_OPERAND_TYPES = (Operand, int, float, complex, Sequence, np.ndarray, np.generic)


def _accepts_operand(kernel: Any, value: Any) -> bool:
    """Return whether an op handles `value`, as opposed to deferring to the class of `value`."""
    if getattr(value, "__array_ufunc__", True) is None:
        return False
    # If both sides declined a comparison, Python would silently return False.
    is_equality = kernel in (operator.eq, operator.ne)
    return is_equality or isinstance(value, _OPERAND_TYPES) or is_array_like(value)


def _unpack_container(value: Any) -> Any:
    """Return a container of tensors, such as a deque, as a list, and any other value unchanged."""
    if isinstance(value, list | tuple | range | str | bytes | Mapping | type):
        return value
    if not hasattr(value, "__len__") or hasattr(value, "shape") or is_array_like(value):
        return value
    items = list(value) if hasattr(value, "__getitem__") else []
    return items if find_operands(items) else value


def _apply_ufunc(ufunc: np.ufunc, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not all(_accepts_operand(kernel, value) for value in args):
        return NotImplemented
    args = list(map(_unpack_container, args))
    operands = find_operands([*args, *kwargs.values()])
    if isinstance(graph := find_graph(operands), Recorder):
        return graph.record(kernel, args, kwargs)
    if graph is not None:
        return symbolic_ops.record_ufunc(graph, ufunc, kernel, args, kwargs)
    values = [asarray(v) if symbolic_ops.is_python_sequence(v) else v for v in args]
    return compute_eagerly(ufunc.__name__, kernel, values, kwargs, operands, is_operator=True)


def _apply_function(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = find_operands([*args, *kwargs.values()])
    if isinstance(graph := find_graph(operands), Recorder):
        return graph.record(function, args, kwargs)
    if graph is not None:
        return symbolic_ops.record_function(graph, name, function, args, kwargs)
    return compute_eagerly(name, function, args, kwargs, operands, is_operator=False)


def _apply_index(self: Operand, index: Any) -> Any:
    operands = find_operands([self, index])
    if isinstance(graph := find_graph(operands), Recorder):
        return graph.record(operator.getitem, [self, index], {})
    if graph is not None:
        return symbolic_ops.record_index(graph, self, index)
    return compute_eagerly(
        "getitem", operator.getitem, [self, index], {}, operands, is_operator=True
    )


def _array_ufunc(self: Operand, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        return _apply_ufunc(ufunc, ufunc, args, kwargs)
    return _apply_function(f"{ufunc.__name__}.{method}", getattr(ufunc, method), args, kwargs)


def _array_function(self: Operand, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    for cls in types:
        if not issubclass(cls, Operand | np.ndarray) and cls.__module__ != "cupy":
            return NotImplemented
    if not find_operands([*args, *kwargs.values()]):
        # NumPy found tensors in another container, or in `like=`.
        args = list(map(_unpack_container, args))
        kwargs = {name: _unpack_container(value) for name, value in kwargs.items()}
    return _apply_function(function.__name__, function, args, kwargs)


def _build_function_table() -> dict[Any, tuple[Any, int]]:
    """Return the table for `CallForm.FUNCTION`, of the functions that write only to `out`."""
    table = {}
    for function, spec in OP_SPECS.items():
        count = -1 if spec.operands[0] in LIST_PARAMETERS else min(len(spec.operands), 3)
        # The operands are ndarrays by then, so NumPy need not look for overrides again.
        table[function] = getattr(function, "__wrapped__", function), count
    return table


def _make_operator(ufunc: np.ufunc, form: CallForm) -> Any:
    kernel = tables.UFUNC_OPERATORS[ufunc] if ufunc in tables.SPECIAL_OPERATORS else ufunc
    step = -1 if form is CallForm.REFLECTED else 1
    return _eager.make_method(
        kernel, lambda *args: _apply_ufunc(ufunc, kernel, args[::step], {}), form
    )


def _make_array_method(name: str, function: Callable[..., Any]) -> Any:
    def fallback(self: Any, *args: Any, **kwargs: Any) -> Any:
        if name in tables.ARGUMENT_ADAPTERS:
            args, kwargs = tables.ARGUMENT_ADAPTERS[name](*args, **kwargs)
        if function is np.conjugate and not args and not kwargs:
            # The method returns a bool array unchanged, whereas the ufunc converts it to int8.
            return convert_to_tensor(self) if self.dtype.kind in "biuf" else function(self)
        return _apply_function(name, function, (self, *args), kwargs)

    fallback.__name__, fallback.__qualname__ = name, f"Tensor.{name}"
    fallback.__doc__ = f"Like `numpy.ndarray.{name}`, with a tensor for each array in the result."
    return _eager.make_method(getattr(np.ndarray, name), fallback, CallForm.METHOD)


def _make_symbolic_update(name: str) -> Callable[[SymbolicTensor, Any], Any]:
    return lambda self, other: symbolic_ops.record_update(name, self, other)


def _make_variable_update(name: str) -> Callable[[Variable, Any], Variable]:
    def update(self: Variable, other: Any) -> Variable:
        self.assign(getattr(operator, f"__{name}__")(self, other))
        return self

    return update


def install_members() -> None:
    """Add the operators, methods and properties in `tables` to the tensor classes."""
    functions = _build_function_table()
    members: dict[str, Any] = {
        "__array_ufunc__": _eager.make_method(None, _array_ufunc, CallForm.UFUNC),
        "__array_function__": _eager.make_method(functions, _array_function, CallForm.FUNCTION),
        "__getitem__": _eager.make_method(operator.getitem, _apply_index, CallForm.METHOD),
    }
    for name, ufunc in (tables.BINARY_OPERATORS | tables.UNREFLECTED_OPERATORS).items():
        members[f"__{name}__"] = _make_operator(ufunc, CallForm.OPERATOR)
    for name, ufunc in tables.BINARY_OPERATORS.items():
        members[f"__r{name}__"] = _make_operator(ufunc, CallForm.REFLECTED)
        if ufunc.nout == 1:
            setattr(SymbolicTensor, f"__i{name}__", _make_symbolic_update(name))
            if not hasattr(Variable, f"__i{name}__"):
                setattr(Variable, f"__i{name}__", _make_variable_update(name))
    members |= {
        name: _make_array_method(name, function) for name, function in tables.METHODS.items()
    }
    members |= {name: property(getter) for name, getter in tables.PROPERTIES.items()}
    for name, member in members.items():
        setattr(Operand, name, member)
    for name, ufunc_or_none in ASSIGNMENTS.items():
        fallback = getattr(Variable, name)
        setattr(Variable, name, _eager.make_method(ufunc_or_none, fallback, CallForm.ASSIGNMENT))
