"""Graphs, their operations, and the symbolic tensors that those produce."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorconv.adapters import is_immutable
from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.errors import ArgumentTypeError, GraphError, SymbolicError, describe
from tensorconv.tensors import devices
from tensorconv.tensors.base import Tensor, check_dtype
from tensorconv.tensors.memory import copy_inputs
from tensorconv.tensors.shapes import (
    Dims,
    ShapeLike,
    TensorShape,
    as_dims,
    count_elements,
    make_shape,
    merge_dims,
)
from tensorconv.tensors.steps import ErrorStateKernel

SESSIONS: ContextVar[tuple[Any, ...]] = ContextVar("sessions", default=())
"""The sessions whose `with` blocks this thread or task is in, the innermost last."""

# The form of a symbolic tensor is what it would be in NumPy, which determines the effect of `+=`.
OWNED = "array"  # It owns its memory.
SCALAR = "scalar"  # Immutable: a NumPy scalar, a constant, or the value of a variable.
VIEW = "view"
VIEWED = "tensor that has views"
ARGUMENT = "argument"

type OutputType = tuple[Dims, DType, str]
"""The shape, the dtype and the form of an output."""


class OutputRef(NamedTuple):
    """One output of an operation. Unlike a tensor, it is not rebound by `+=`."""

    op: Operation
    output_index: int


def find_output_refs(arguments: Iterable[Any]) -> list[OutputRef]:
    """Return the references among `arguments`, and in their lists and tuples."""
    references = []
    for argument in arguments:
        if type(argument) is OutputRef:
            references.append(argument)
        elif type(argument) in (list, tuple):
            references += find_output_refs(argument)
    return references


class Operation:
    """One node of a graph.

    Attributes:
        graph: The graph that it is in.
        type: What it does, such as `"add"`.
        name: Its name, which is unique in the graph.
    """

    __slots__ = (
        "_arguments",
        "_consumers",
        "_has_effect",
        "_index",
        "_is_foldable",
        "_is_opaque",
        "_is_static",
        "_kernel",
        "_keywords",
        "_outputs",
        "_sources",
        "_written",
        "graph",
        "name",
        "type",
    )
    __module__ = "tensorconv"

    graph: Graph
    type: str
    name: str
    _kernel: Callable[..., Any] | None  # None for a placeholder, and for a constant.
    _arguments: tuple[Any, ...]  # References and literals, also nested. For a constant, its array.
    _keywords: tuple[str, ...]  # The names of the last arguments.
    _sources: list[OutputRef]
    _written: tuple[OutputRef, ...]  # The arrays that the kernel writes in place.
    _has_effect: bool
    _is_foldable: bool  # Whether it may run once, at compile time, if its arguments are constant.
    _is_opaque: bool  # This and the next are as in `steps.Call`.
    _is_static: bool
    _index: int
    _outputs: list[SymbolicTensor]
    _consumers: list[Operation]

    @property
    def inputs(self) -> tuple[SymbolicTensor, ...]:
        """The tensors that it reads. A Python number is part of the op, and not among them."""
        return tuple([op._outputs[output_index] for op, output_index in self._sources])

    @property
    def outputs(self) -> tuple[SymbolicTensor, ...]:
        """The tensors that it produces."""
        return tuple(self._outputs)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} type={self.type}>"


class Graph:
    """Operations in the order in which they were recorded.

    >>> with tc.Graph().as_default() as graph:
    ...     y = tc.placeholder("float32", [None, 3], "x").sum(axis=1)
    >>> y, graph.get_operations()
    (<SymbolicTensor 'sum:0' shape=(None,) dtype=float32>,
     [<Operation 'x' type=placeholder>, <Operation 'sum' type=sum>])
    """

    __module__ = "tensorconv"

    def __init__(self) -> None:
        self._operations: dict[str, Operation] = {}
        self._suffixes: dict[str, int] = {}
        self._snapshots: dict[Any, Array] = {}
        self._device = devices.HOST
        self._is_closed = False
        self._error_modes: Mapping[str, Any] | None = None  # `np.geterr()` outside the body.

    def as_default(self) -> contextlib.AbstractContextManager[Graph]:
        """Turn on graph mode for this thread or task, for the duration of a `with` block."""
        return set_context_var(GRAPH, self)

    def get_operations(self) -> list[Operation]:
        """Return the operations, in order."""
        return list(self._operations.values())

    def as_graph_element(self, element: Any) -> SymbolicTensor | Operation:
        """Return the tensor or operation of this graph that an object or a name stands for."""
        if hasattr(element, "_as_graph_element"):
            element = element._as_graph_element()
        if isinstance(element, str):
            return self._find_by_name(element)
        if not isinstance(element, SymbolicTensor | Operation):
            reason = f"expected a symbolic tensor, an operation or a name, got {describe(element)}"
            raise ArgumentTypeError(reason, ())
        if element.graph is not self:
            raise GraphError(f"{element!r} is in another graph", ())
        return element

    def _find_by_name(self, name: str) -> SymbolicTensor | Operation:
        if name in self._operations:
            return self._operations[name]
        op = self._operations.get(name.partition(":")[0])
        for tensor in () if op is None else op._outputs:
            if tensor.name == name:
                return tensor
        raise GraphError(f"the graph has no tensor or operation named {describe(name)}", ())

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
        """Record a call of `kernel`. The operation has one tensor for each of `outputs`."""
        op = self._add_node(kind, kernel, args, kwargs, name, has_effect)
        op._outputs = [
            make_symbolic_tensor(OutputRef(op, i), *output) for i, output in enumerate(outputs)
        ]
        op._is_static = all(count_elements(dims) is not None for dims, _, _ in outputs)
        return op

    def _add_node(
        self,
        kind: str,
        kernel: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        name: str | None = None,
        has_effect: bool = False,
    ) -> Operation:
        """Append an operation that has no outputs yet."""
        if self._is_closed:
            reason = "a symbolic tensor is used after the trace that made it"
            raise GraphError(f"{reason}; return it from the function, or assign a Variable", ())
        if kernel is not None and self._device != devices.HOST:
            kernel = functools.partial(devices.run_on_device, self._device, kernel)
        op = Operation()
        op._arguments = tuple(
            [self._resolve_argument(value) for value in (*args, *kwargs.values())]
        )
        op.graph, op.type, op.name = (
            self,
            kind,
            self._make_unique_name(kind if name is None else name),
        )
        op._kernel, op._keywords, op._has_effect = kernel, tuple(kwargs), has_effect
        op._outputs, op._consumers, op._index = [], [], len(self._operations)
        op._sources, op._written = find_output_refs(op._arguments), ()
        op._is_foldable, op._is_opaque, op._is_static = not has_effect, True, False
        for producer in dict.fromkeys([source.op for source in op._sources]):
            producer._consumers.append(op)
        self._operations[op.name] = op
        return op

    def _resolve_argument(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._resolve_argument, value))
        if not isinstance(value, SymbolicTensor):
            return value
        if value.graph is not self:
            raise GraphError(f"{value!r} is in another graph; an op cannot combine two graphs", ())
        return value._source

    def _make_unique_name(self, prefix: str) -> str:
        if not isinstance(prefix, str) or ":" in prefix:
            raise GraphError(
                f"the name of an op must be a string without a colon, got {describe(prefix)}", ()
            )
        name = prefix
        while name in self._operations:
            self._suffixes[prefix] = self._suffixes.get(prefix, 0) + 1
            name = f"{prefix}_{self._suffixes[prefix]}"
        return name

    def _rename_operation(self, op: Operation, name: str) -> None:
        """Name the operation that was added last."""
        name = self._make_unique_name(name)
        del self._operations[op.name]
        op.name, self._operations[name] = name, op

    def _add_constant(self, array: Any, name: str | None = None) -> SymbolicTensor:
        """Record `array`, which no other code may write."""
        output = array.shape, array.dtype, SCALAR
        return self._add_operation("constant", None, [array], {}, [output], name)._outputs[0]

    def _capture_array(self, array: Array) -> Array:
        """Return a snapshot of `array`. Repeated reads of the same values share one copy."""
        if is_immutable(array):
            return array
        key = array.__array_interface__["data"], array.shape, array.strides, array.dtype
        snapshot = self._snapshots.get(key)
        if snapshot is None or array.dtype.hasobject or snapshot.tobytes() != array.tobytes():
            snapshot = self._snapshots[key] = copy_inputs([array])[0]
        return snapshot

    def _add_placeholder(self, dims: Dims, dtype: DType, name: str | None) -> SymbolicTensor:
        tensor = self._add_operation(
            "placeholder", None, [], {}, [(dims, dtype, ARGUMENT)], name
        )._outputs[0]
        tensor._is_borrowed = True
        return tensor

    def _make_shape(self, dims: Dims) -> TensorShape:
        """Return the shape object that user code receives."""
        return make_shape(dims)

    def _wrap_kernel(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Return `kernel`, under the `np.errstate` that the body has entered, if any."""
        if self._error_modes is None:
            return kernel
        modes = {
            kind: mode for kind, mode in np.geterr().items() if mode != self._error_modes[kind]
        }
        return ErrorStateKernel(kernel, modes) if modes else kernel

    def _init_variable(self, variable: Any) -> None:
        """Handle the creation of `variable` in this graph."""

    def _intercept_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Handle a call that `interception` reports."""
        return function(*args, **kwargs)


class SymbolicTensor(Tensor):
    """An output of an operation in a graph. It has a shape and a dtype, and no value yet.

    >>> with tc.Graph().as_default() as graph:
    ...     x = tc.placeholder("int64", [2], "x")
    ...     y = x + 1
    >>> y.name, y.eval({x: [1, 2]}, tc.Session(graph))
    ('add:0', array([2, 3]))
    """

    __slots__ = ("__weakref__", "_dims", "_dtype", "_form", "_is_borrowed", "_source")
    __module__ = "tensorconv"

    _source: OutputRef
    _dims: Dims
    _dtype: DType
    _form: str
    _is_borrowed: bool  # Whether its memory may be that of an argument.

    @property
    def dtype(self) -> DType:
        """The dtype."""
        return self._dtype

    @property
    def shape(self) -> TensorShape:
        """The shape, as far as it is known."""
        return self.graph._make_shape(self._dims)

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` if it is unknown."""
        return None if self._dims is None or None in tuple(self.shape) else super().size

    @property
    def device(self) -> str:
        """The device on which it will be computed."""
        return self.graph._device

    @property
    def op(self) -> Operation:
        """The operation that produces it."""
        return self._source.op

    @property
    def value_index(self) -> int:
        """Its index among the outputs of `op`."""
        return self._source.output_index

    @property
    def graph(self) -> Graph:
        """The graph that it is in."""
        return self._source.op.graph

    @property
    def name(self) -> str:
        """The name of `op`, a colon, and `value_index`."""
        return f"{self.op.name}:{self.value_index}"

    def consumers(self) -> list[Operation]:
        """Return the operations that read it."""
        return [op for op in self.op._consumers if self._source in op._sources]

    def set_shape(self, shape: ShapeLike) -> None:
        """Merge `shape` into its known shape, or raise if they are not compatible."""
        self._dims = merge_dims(self._dims, as_dims(shape))

    def eval(self, feed_dict: Mapping[Any, Any] | None = None, session: Any = None) -> Any:
        """Compute it in `session`, or in the default session."""
        if session is None and SESSIONS.get():
            session = SESSIONS.get()[-1]
        if session is None:
            raise GraphError("eval() needs a session: pass one, or enter `with Session(graph)`", ())
        return session.run(self, feed_dict)

    def _convert_to_tensor(self, dtype: DType | None) -> Any:
        """Implement `convert_to_tensor`."""
        check_dtype(self.dtype, dtype)
        return self

    def _swap_value(self, other: SymbolicTensor) -> None:
        """Exchange values with `other`, so that every reference to this tensor sees the new one."""
        for slot in "_source", "_dims":
            left, right = getattr(self, slot), getattr(other, slot)
            setattr(self, slot, right)
            setattr(other, slot, left)
        for tensor in self, other:
            tensor.op._outputs[tensor.value_index] = tensor

    def _raise_unavailable(self, use: str, hint: str) -> NoReturn:
        raise SymbolicError(f"{self!r} has no value yet, so it cannot {use}; {hint}", ())

    def __bool__(self) -> NoReturn:
        hint = "use np.where, np.maximum or &, | and ~, or pass the condition in as a Python value"
        self._raise_unavailable("decide an `if`, a `while`, `and` or `or`", hint)

    def __iter__(self) -> NoReturn:
        self._raise_unavailable("be iterated over", "index it, as in `x[i] for i in range(len(x))`")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        hint = "use it as it is, join tensors with np.stack, and index with tc.constant(table)[x]"
        self._raise_unavailable(
            "become an ndarray", f"{hint}; Session.run or the function's caller gets it"
        )

    def _raise_conversion(self, *args: object) -> NoReturn:
        hint = "compute with it as a tensor and return it, or pass the value in as a Python number"
        self._raise_unavailable("become Python data", hint)

    __float__ = __int__ = __complex__ = __index__ = item = tolist = numpy = _raise_conversion

    def __contains__(self, value: object) -> NoReturn:
        self._raise_unavailable("answer `in`", "use (x == value).any()")

    def __format__(self, spec: str) -> str:
        return self._raise_conversion() if spec else repr(self)

    def __reduce__(self) -> NoReturn:
        self._raise_unavailable("be pickled", "store what Session.run or the function returns")

    def __copy__(self, memo: object = None) -> Tensor:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<SymbolicTensor {self.name!r} shape={make_shape(self._dims)} dtype={self._dtype}>"


def make_symbolic_tensor(source: OutputRef, dims: Dims, dtype: DType, form: str) -> SymbolicTensor:
    """Return the tensor for the output `source`."""
    tensor = SymbolicTensor()
    tensor._source, tensor._dims, tensor._dtype = source, dims, dtype
    tensor._form, tensor._is_borrowed = form, False
    return tensor


def executing_eagerly() -> bool:
    """Return whether this thread or task is in eager mode: in no graph, and in no trace.

    >>> with tc.Graph().as_default():
    ...     tc.executing_eagerly()
    False
    """
    return GRAPH.get() is None
