"""Mutable state, whose reads and assignments a graph replays in order."""

import copyreg
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.errors import ArgumentTypeError, ShapeError, SymbolicError
from tensorconv.nest._attributes import get_attributes, set_attributes
from tensorconv.tensors import _eager, devices
from tensorconv.tensors.base import Operand, Tensor
from tensorconv.tensors.conversion import convert_to_tensor, find_graph, find_operands
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import SCALAR, Graph, SymbolicTensor
from tensorconv.tensors.observing import notify_observers
from tensorconv.tensors.programs import compile_program, find_dependencies
from tensorconv.tensors.shapes import Dims, are_compatible

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

ASSIGNMENTS = {"assign": None, "assign_add": np.add, "assign_sub": np.subtract}


def _forward_to_value(name: str) -> Any:
    """Return a method that forwards the call to the current value."""
    return lambda self, *args, **kwargs: getattr(self.read_value(), name)(*args, **kwargs)


class Variable(Operand):
    """A tensor that can be replaced by another of the same shape and dtype.

    An assignment does not change what was read before. Augmented assignment also assigns.

    >>> total = tc.Variable([1.0, 2.0])
    >>> before = tc.convert_to_tensor(total)
    >>> total.assign_add([10, 10])
    EagerTensor([11., 12.], dtype=float64)
    >>> before
    EagerTensor([1., 2.], dtype=float64)
    """

    __slots__ = ("__weakref__", "_handle", "_value")
    __module__ = "tensorconv"

    _is_variable = True
    _value: EagerTensor
    _handle: SymbolicTensor | None  # In a trace, the placeholder for the caller's variable.

    def __init__(self, value: Any, dtype: DTypeLike | None = None) -> None:
        self._handle = None
        if find_graph(find_operands([value])) is None:
            with set_context_var(GRAPH, None):
                self._value = convert_to_tensor(value, dtype)
            if (graph := GRAPH.get()) is not None:
                graph._init_variable(self)
            return
        initial_value = convert_to_tensor(value, dtype)
        if type(initial_value.graph) is Graph:
            # A session would not run an assignment that is not fetched.
            (array,) = compile_program([], [initial_value._source], []).run([])
            self._value = EagerTensor(array, initial_value.dtype)
            return
        if not initial_value.shape.is_fully_defined():
            raise ShapeError(f"a variable needs a known shape, got {initial_value.shape}", ())
        self._value = _eager.wrap_array(np.zeros(initial_value._dims, initial_value.dtype))
        self.assign(initial_value)

    def __getstate__(self) -> tuple[EagerTensor, dict[str, Any]]:
        attributes = get_attributes(self).items()
        return self._value, {k: v for k, v in attributes if k not in Variable.__slots__}

    def __setstate__(self, state: tuple[EagerTensor, dict[str, Any]]) -> None:
        self._value, self._handle = state[0], None
        set_attributes(self, state[1])

    def __reduce__(self) -> tuple[Any, ...]:
        if GRAPH.get() is not None:
            raise SymbolicError("a variable cannot be copied in a graph; use Variable(other)", ())
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    @property
    def _dims(self) -> Dims:
        return self._value._dims

    @property
    def dtype(self) -> DType:
        """The dtype."""
        return self._value.dtype

    @property
    def device(self) -> str:
        """`"cpu"`, or for example `"gpu:0"`."""
        return self._value.device

    def read_value(self) -> Any:
        """Return the current value, which is symbolic in graph mode."""
        graph = GRAPH.get() if self._handle is None else self._handle.graph
        return (
            self._value
            if graph is None
            else self._record_access(graph, "read_variable", _read_array)
        )

    def numpy(self) -> Array:
        """Return the current value as a read-only ndarray."""
        if self._handle is None and type(GRAPH.get()) is Graph:
            return self._value.numpy()
        return self.read_value().numpy()  # type: ignore[no-any-return]

    def assign(self, value: Any) -> Tensor:
        """Replace the value, and return the new one. Data must fit the dtype exactly."""
        return self._apply_assignment("assign", value)

    def assign_add(self, delta: Any) -> Tensor:
        """Add to the value in one step, and return the new one. `delta` may broadcast."""
        return self._apply_assignment("assign_add", delta)

    def assign_sub(self, delta: Any) -> Tensor:
        """Subtract from the value in one step, and return the new one. `delta` may broadcast."""
        return self._apply_assignment("assign_sub", delta)

    def __iadd__(self, delta: Any) -> Variable:  # type: ignore[override]
        self.assign_add(delta)
        return self

    def __isub__(self, delta: Any) -> Variable:  # type: ignore[override]
        self.assign_sub(delta)
        return self

    def _apply_assignment(self, kind: str, value: Any) -> Tensor:
        if kind != "assign" and self.dtype.kind in "SU":
            raise ArgumentTypeError(f"{kind}: the result would not fit {self.dtype}", ())
        tensor = convert_to_tensor(_convert_like_ndarray(value, self.dtype), self.dtype)
        _check_shape(kind, self._dims, tensor._dims)
        graph = find_graph([tensor, self]) if self._handle is None else self._handle.graph
        if graph is None:
            result: Tensor = _eager.wrap_array(_assign_array(kind, self, tensor._array))
            notify_observers(kind, (self, tensor), result)
            return result
        if type(tensor) is EagerTensor:
            tensor = graph._add_constant(tensor._array)
        elif tensor._is_borrowed and kind == "assign":
            tensor = tensor.copy("K")
        return self._record_access(graph, kind, functools.partial(_assign_array, kind), tensor)

    def _record_access(self, graph: Graph, kind: str, kernel: Any, *values: Any) -> SymbolicTensor:
        args = self if self._handle is None else self._handle, *values
        if self._handle is None and self.device != graph._device:
            kernel = functools.partial(_call_and_move, kernel, graph._device)
        op = graph._add_operation(
            kind, kernel, args, {}, [(self._dims, self.dtype, SCALAR)], None, True
        )
        return op._outputs[0]

    def __iter__(self) -> Iterator[Tensor]:
        tensor: EagerTensor = self.read_value()
        return iter(tensor)

    __array__ = _forward_to_value("__array__")
    __dlpack__ = _forward_to_value("__dlpack__")
    __tf_tensor__ = _forward_to_value("__tf_tensor__")
    __bool__ = _forward_to_value("__bool__")
    __float__ = _forward_to_value("__float__")
    __int__ = _forward_to_value("__int__")
    __complex__ = _forward_to_value("__complex__")
    __contains__ = _forward_to_value("__contains__")
    __index__ = _forward_to_value("__index__")
    item = _forward_to_value("item")
    tolist = _forward_to_value("tolist")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._value.__dlpack_device__()

    def __format__(self, spec: str) -> str:
        return format(self.read_value(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return self._value._format_values(type(self).__name__)


def _convert_like_ndarray(value: Any, dtype: DType) -> Any:
    """In a symbolic trace, convert a tensor that may be an ndarray in the plain function."""
    if type(value) is not SymbolicTensor or value.dtype == dtype or type(value.graph) is Graph:
        return value
    if value.device != devices.HOST or any(op._has_effect for op in find_dependencies([value.op])):
        return value
    outputs = [(value._dims, dtype, SCALAR)]
    return value.graph._add_operation("convert", asarray, [value, dtype], {}, outputs)._outputs[0]


def _check_shape(kind: str, variable_dims: Any, value_dims: Dims) -> None:
    if kind != "assign" and value_dims is not None and len(value_dims) <= len(variable_dims):
        pairs = zip(value_dims[::-1], variable_dims[::-1], strict=False)
        if all(size in (1, None, expected) for size, expected in pairs):
            return
    if not are_compatible(variable_dims, value_dims):
        raise ShapeError(
            f"{kind}: the variable has shape {variable_dims}, but the value has {value_dims}", ()
        )


def _call_and_move(kernel: Any, device: str, *args: Any) -> Any:
    return devices.move_to_device(kernel(*args), device)


def _read_array(variable: Variable) -> Any:
    return variable._value._array


def _apply_update(update: np.ufunc, old: Any, delta: Any) -> Any:
    if type(old) is np.ndarray:
        return update(old, delta, out=np.empty(old.shape, old.dtype))
    return devices.run_on_device(devices.get_device(old), update, old, delta)


def _assign_array(kind: str, variable: Variable, array: Any) -> Any:
    """Assign `array`, which no other code may write, and return the new value."""
    if not hasattr(array, "__dlpack__") or isinstance(array, np.generic):
        array = np.asarray(array, variable.dtype)
    if array.shape != variable._dims:
        _check_shape(kind, variable._dims, array.shape)
    with _eager.get_variable_lock(variable):
        old = variable._value._array
        if type(array) is not type(old) or type(old) is not np.ndarray:
            array = devices.move_to_device(array, variable.device)
        if (update := ASSIGNMENTS[kind]) is not None:
            array = _apply_update(update, old, array)
        elif type(array) is np.ndarray:
            array = np.asarray(array, order="C")  # Replay plans rely on constant strides.
        variable._value = _eager.wrap_array(array)
    return array
