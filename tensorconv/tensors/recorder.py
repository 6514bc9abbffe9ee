"""Records a body that runs on real values, so that NumPy itself gives every shape and dtype."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.conversion.dtypes import MAX_RANK
from tensorconv.errors import SymbolicError
from tensorconv.tensors import _eager, _replay, devices, tables
from tensorconv.tensors.graphs import (
    OWNED,
    VIEW,
    Graph,
    Operation,
    OutputRef,
    OutputType,
    make_symbolic_tensor,
)
from tensorconv.tensors.interception import intercept_calls
from tensorconv.tensors.memory import copy_inputs, shares_memory
from tensorconv.tensors.numpy_functions import Variability, find_targets
from tensorconv.tensors.programs import compile_program
from tensorconv.tensors.recorded_calls import (
    LITERAL_TYPES,
    RecordedCall,
    find_nonconstant,
    find_traced,
    get_real_value,
)
from tensorconv.tensors.shapes import count_elements
from tensorconv.tensors.traced_array import Storage, TracedArray, TracedScalar, is_user_frame
from tensorconv.tensors.variables import Variable

__all__ = ["MAX_OPERATIONS", "Recorder", "UnrecordableError", "copy_inputs"]

MAX_OPERATIONS = 20_000
"""A longer trace would take more time to build than its replays are likely to save."""

_STATE = frozenset([-1])  # The dependency of a value on a variable or a stateful op.


class UnrecordableError(SymbolicError):
    """The body did something that a replay could not repeat.

    Attributes:
        float_inputs: If the needed value depends only on Python float inputs, their indices.
    """

    reason: str
    filename: str
    lineno: int
    float_inputs: frozenset[int]


def _signal_underflow() -> None:
    """Underflow once, so that NumPy warns or raises as the current `np.errstate` says."""
    np.multiply(sys.float_info.min, sys.float_info.min)


class _FloatErrorLog:
    """Receives the floating-point errors of a recording, which the plain call has reported."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_underflow = False

    def write(self, message: str) -> None:
        """Handle an error in a constant, which a replay does not compute."""
        if GRAPH.get() is None:  # Kernels that depend on an input run in eager mode.
            return
        if "underflow" not in message:
            self._recorder.fail(f"{message.removeprefix('Warning: ').strip()} of a constant")
        # NumPy ignores underflow by default, so it is too common to be a reason for a fallback.
        if not self._has_underflow:
            self._has_underflow = True
            op = self._recorder._add_node("underflow", _signal_underflow, [], {}, has_effect=True)
            op._is_foldable = False


class Recorder(Graph):
    """The graph of one call of a body, in which every tensor also has its real value.

    Attributes:
        failure: The first reason why the recording cannot be replayed, or `None`.
        written_inputs: The indices of the inputs that the body writes in place.
        is_layout_sensitive: Whether the plain call may reuse a large temporary for a result. For
            inputs in another axis order, a replay may then sum in another order than it does.
        was_formatted: Whether the body made text of a value that is not constant.
        uses_variables: Whether the body accesses a variable or runs a stateful op.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: UnrecordableError | None = None
        self.written_inputs: frozenset[int] = frozenset()
        self.was_formatted = self.uses_variables = self.is_layout_sensitive = False
        self._inputs: list[TracedArray] = []
        self._shadows: dict[int, tuple[Variable, Variable]] = {}  # Each original, and its copy.
        self._error_modes = dict.fromkeys(np.geterr(), "log")

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Graph]:
        """Record in this thread or task, for the duration of a `with` block."""
        with (
            super().as_default(),
            intercept_calls(),
            np.errstate(all="log", call=_FloatErrorLog(self)),
        ):
            yield self

    def fail(self, reason: str, storage: Storage | None = None) -> NoReturn:
        """Raise, and remember the error. `storage` holds the value that was needed, if any."""
        frame = sys._getframe(1)
        while frame.f_back is not None and not is_user_frame(frame):
            frame = frame.f_back
        error = UnrecordableError(reason, ())
        error.reason = reason
        error.filename, error.lineno = frame.f_code.co_filename, frame.f_lineno
        indices = frozenset() if storage is None else storage.dependencies
        are_floats = all(i >= 0 and type(self._inputs[i]._value) is float for i in indices)
        error.float_inputs = indices if are_floats else frozenset()
        self.failure = self.failure or error
        raise error

    def add_input(self, value: Any, label: str, is_tensor: bool = False) -> Any:
        """Return the proxy for the next input: an ndarray, a scalar or a variable.

        With `is_tensor`, `value` is the array of an eager tensor, and the proxy stands for that.
        """
        index = frozenset([len(self._inputs)])
        is_variable = isinstance(value, Variable)
        if not is_variable and np.asarray(value).dtype.kind == "O":
            self.fail(f"{label} has dtype object")
        real = self._get_shadow(value) if is_variable else value
        op = self._add_node("placeholder", None, [], {}, label.replace(":", "_"))
        storage = Storage(index, index if type(value) is np.ndarray else frozenset())
        is_tensor |= is_variable
        self._inputs.append(self._add_output(op, real, storage, Variability.NONE, is_tensor))
        if not is_variable:
            return self._inputs[-1]
        with set_context_var(GRAPH, None):
            proxy = copy.copy(value)
        proxy._handle = self._inputs[-1]
        return proxy

    def get_value(self, traced: TracedArray) -> Any:
        """Return the real value of `traced`."""
        return traced._value

    def compile(
        self, outputs: Sequence[TracedArray], copy_aliases: bool = False
    ) -> _replay.Program:
        """End the recording, and return the program that computes `outputs` from the inputs.

        With `copy_aliases`, no output shares memory with an input.
        """
        with self.as_default():
            outputs = [
                self.record(np.ndarray.copy, [traced, "K"], {})
                if copy_aliases and traced._storage.inputs and type(traced._value) is np.ndarray
                else traced
                for traced in outputs
            ]
            sources = list(map(self._resolve_argument, outputs))
            self._is_closed = True
            for traced in outputs:
                traced._storage.is_mutated |= not traced._is_tensor
            targets = []
            for op in self._operations.values():
                results: list[Any] = op._outputs
                op._is_foldable &= not any(traced._storage.is_mutated for traced in results)
                # An unused call of NumPy stays, because it may raise.
                if op._kernel and (
                    not op._is_opaque or (op._has_effect and op.type != "read_variable")
                ):
                    targets.append(op)
            with set_context_var(GRAPH, None):
                program = compile_program([one._source for one in self._inputs], sources, targets)
        self._release_values()
        return program

    def _release_values(self) -> None:
        """Drop the real values, which a cached graph would otherwise keep alive."""
        for op in self._operations.values():
            op._outputs = [
                make_symbolic_tensor(traced._source, traced._dims, traced._dtype, OWNED)
                for traced in op._outputs
            ]
        self._inputs, self._shadows, self._snapshots = [], {}, {}

    def _add_node(self, *args: Any, **kwargs: Any) -> Operation:
        if len(self._operations) >= MAX_OPERATIONS:
            self.fail(f"the trace has more than {MAX_OPERATIONS:,} operations")
        return super()._add_node(*args, **kwargs)

    def _add_output(
        self, op: Operation, value: Any, storage: Storage, variability: Variability, is_tensor: bool
    ) -> TracedArray:
        traced = TracedArray() if is_tensor or type(value) is np.ndarray else TracedScalar()
        array = value if isinstance(value, Variable) else np.asarray(value)
        traced._source = OutputRef(op, len(op._outputs))
        traced._form, traced._is_borrowed = OWNED, False
        traced._dims, traced._dtype = None if variability else tuple(array.shape), array.dtype
        traced._value, traced._storage = value, storage
        traced._variability, traced._is_tensor = variability, is_tensor
        op._outputs.append(traced)
        return traced

    def _get_shadow(self, variable: Variable) -> Variable:
        """Return the copy of `variable` that receives the assignments of the recording."""
        if variable.device != devices.HOST:
            self.fail("a variable on a GPU cannot be recorded with its values")
        if id(variable) not in self._shadows:
            shadow = Variable.__new__(Variable)
            shadow.__setstate__((variable._value, {}))
            self._shadows[id(variable)] = variable, shadow
        return self._shadows[id(variable)][1]

    def _init_variable(self, variable: Any) -> None:
        variable.assign(variable._value)  # Each call of the body creates it anew.

    def _add_operation(
        self,
        kind: str,
        kernel: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[OutputType],
        name: str | None = None,
        has_effect: bool = False,
    ) -> Operation:
        """Record a constant, a registered op or an access to a variable, which give tensors."""
        traced = find_traced(args)
        is_static = all(count_elements(dims) is not None for dims, _, _ in outputs)
        values = [
            self._get_shadow(v) if isinstance(v, Variable) else get_real_value(v) for v in args
        ]
        if any(form == VIEW for _, _, form in outputs):
            self.fail("the shape of an array that is checked here depends on values")
        if kernel is None:
            if len(values) != 1 or type(values[0]) is not np.ndarray:
                self.fail("a placeholder or a GPU tensor cannot be recorded with its values")
            results = values
        elif has_effect and not (values and isinstance(values[0], Variable)):
            # The plain call has run this op, and it must not run twice.
            if not is_static:
                self.fail(f"the stateful op {kind} has no declared shape")
            results = [np.zeros(dims, dtype) for dims, dtype, _ in outputs]
        else:
            with set_context_var(GRAPH, None):
                result = kernel(*values, **kwargs)
            results = [result] if len(outputs) == 1 else list(result)
        self.uses_variables |= has_effect
        op = self._add_node(kind, kernel, args, kwargs, name, has_effect)
        op._is_static = is_static
        dependencies = frozenset(_STATE if has_effect else ()).union(
            *[t._storage.dependencies for t in traced]
        )
        variability = Variability.NONE if is_static or not dependencies else Variability.SHAPE
        for value in results:
            self._add_output(op, value, Storage(dependencies), variability, True)
        return op

    def adopt_array(self, array: Any) -> Any:
        """Return a traced copy of an untraced `array`, which the body may then write."""
        return self.record(np.ndarray.copy, [array, "K"], {})

    def record_export(self, traced: TracedArray) -> Any:
        """Record `numpy()` of a traced tensor."""
        return self.record(_copy_readonly, [traced], {}, is_tensor=False)

    def record_conversion(self, traced: TracedArray, dtype: Any) -> Any:
        """Record `convert_to_tensor` of a traced array or scalar."""
        return self.record(_copy_exactly, [traced, dtype], {}, is_tensor=True)

    def _intercept_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Handle a call from `interception`, whose arguments need not be traced."""
        arguments = [*args, *kwargs.values()]
        name = function.__name__
        if traced := find_traced(arguments):
            first = traced[0]
            if first._is_tensor and name in ("array", "asarray", "asanyarray"):
                if name != "array" and len(arguments) == 1 and first is arguments[0]:
                    return self.record_export(first)
                return self.record(np.array, args, kwargs, is_tensor=False)
            is_only_argument = len(arguments) == 1 and first is arguments[0]
            is_ndarray = is_only_argument and type(first._value) is np.ndarray
            if is_ndarray and name in ("asarray", "asanyarray"):
                return first
            is_math = function.__module__ == "math"
            return self.record(function, args, kwargs, is_tensor=False if is_math else None)
        result = function(*args, **kwargs)
        if type(result) is not np.ndarray or result.dtype.kind not in "biufc":
            return result
        if all(isinstance(value, LITERAL_TYPES) or _is_shape(value) for value in arguments):
            return self.record(function, args, kwargs)
        # The body may write to a new array, so each replay needs its own copy.
        is_shared = any(
            shares_memory(result, value)
            or not isinstance(value, (*LITERAL_TYPES, list, tuple, np.ndarray))
            for value in arguments
        )
        is_new = not is_shared and result.flags.writeable and result.flags.forc
        return self.adopt_array(result) if is_new else result

    def record(
        self,
        kernel: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_tensor: bool | None = None,
        target: TracedArray | None = None,
    ) -> Any:
        """Execute and record a call of NumPy. Return what it returns, with proxies for its arrays.

        Args:
            kernel: The function.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            is_tensor: Whether the results stand for tensors. By default, if an argument does.
            target: The array that an in-place operator writes.
        """
        targets = find_targets(kernel, args, kwargs) if target is None else [target]
        if not all(isinstance(array, TracedArray) for array in targets):
            if find_traced(targets) or find_nonconstant([*args, *kwargs.values()]):
                self.fail("a value that depends on the arguments is written to an untraced array")
            options = {name: get_real_value(value) for name, value in kwargs.items()}
            return kernel(*map(get_real_value, args), **options)
        if not isinstance(np.geterrcall(), _FloatErrorLog) and not self._is_closed:
            self.fail("a floating-point error callback cannot be recorded")
        call = RecordedCall(self, kernel, args, kwargs, targets)
        result = call.execute()
        if not call.needs_recording(result):
            return result
        if is_tensor is None:
            is_tensor = any(traced._is_tensor for traced in call.traced)
        written = {id(traced._value): traced for traced in call.targets}
        new_items = [] if all(id(item) in written for item in call.items) else call.items
        if len(new_items) == 1 and new_items[0] is not result:
            kernel = _select_only_item(kernel)
        kind = _OPERATION_TYPES.get(kernel, call.name)
        op = self._add_node(kind, self._wrap_kernel(kernel), call.args, call.kwargs)
        op._is_opaque, op._is_static = False, not call.variability
        self._mark_written(op, call)
        for item in new_items:
            storage = call.find_storage(item, is_tensor)
            self._add_output(op, item, storage, call.variability, is_tensor)
        proxies = [
            written[id(item)] if id(item) in written else op._outputs[index]
            for index, item in enumerate(call.items)
        ]
        if isinstance(result, list | tuple):
            return getattr(result, "_make", type(result))(proxies)
        return proxies[0] if proxies else None

    def _mark_written(self, op: Operation, call: RecordedCall) -> None:
        for traced in call.targets:
            storage = traced._storage
            if traced._is_tensor or storage.is_exported:
                self.fail("the body writes to a tensor, or to an array that untraced code holds")
            storage.dependencies |= call.dependencies
            storage.is_mutated, op._is_foldable = True, False
            self.written_inputs |= storage.inputs
        op._written = tuple([traced._source for traced in call.targets])


def _select_only_item(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a kernel that returns a sequence of one array, since one result is not unpacked."""
    return lambda *args, **kwargs: kernel(*args, **kwargs)[0]


def _is_shape(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_RANK
        and all(type(size) is int for size in value)
    )


def _copy_readonly(value: Any) -> Any:
    return _eager.make_readonly_view(np.array(value))


def _copy_exactly(value: Any, dtype: Any) -> Any:
    return asarray(value, dtype, copy=True)


_OPERATION_TYPES: dict[Any, str] = {
    kernel: ufunc.__name__ for ufunc, kernel in tables.UFUNC_OPERATORS.items()
}
