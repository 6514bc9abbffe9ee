"""`register_op`: a NumPy kernel as an op that runs eagerly, and can be recorded in a graph."""

import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.context import GRAPH, OBSERVERS
from tensorconv.conversion.dtypes import BYTES, TEXT, DType, to_native_order
from tensorconv.errors import (
    ArgumentTypeError,
    ConversionError,
    ShapeError,
    SpecError,
    StateError,
    describe,
)
from tensorconv.signatures import _binding
from tensorconv.signatures.attributes import canonicalize_dtype
from tensorconv.signatures.info import REGISTERED_OPS, APIInfo
from tensorconv.signatures.kernel_inputs import get_input_device, prepare_kernel_input
from tensorconv.signatures.op_defs import OpDef, Specs
from tensorconv.signatures.shapes import get_dims, has_unknown_size
from tensorconv.signatures.specs import ShapeSpec
from tensorconv.tensors import _eager as eager_core
from tensorconv.tensors import devices
from tensorconv.tensors.conversion import find_graph
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import OWNED, Graph, SymbolicTensor
from tensorconv.tensors.observing import notify_observers
from tensorconv.tensors.shapes import (
    Dims,
    TensorShape,
    are_compatible,
    as_dims,
    make_shape,
    merge_dims,
)

# The length of an input or output that is not a list, and that of an omitted input.
_SINGLE, _OMITTED = -1, -2

_UNIQUE_REFERENCE_COUNT = (lambda arrays: sys.getrefcount(arrays[0]))([np.empty(0)])


def _is_uniquely_referenced(arrays: list[Any], index: int) -> bool:
    """Return whether `arrays` holds the only reference to its item at `index`."""
    return sys.getrefcount(arrays[index]) == _UNIQUE_REFERENCE_COUNT


def _is_exact_result(result: Any, dtype: DType, dims: Dims) -> bool:
    """Return whether `result` is a numeric ndarray of `dtype` and `dims` that owns its data."""
    if type(result) is not np.ndarray or result.dtype is not dtype or dtype.kind not in "biufc":
        return False
    # `TensorShape.__eq__` is Python code, so compare as tuples.
    return (dims is None or tuple.__eq__(dims, result.shape)) and result.flags.owndata


def _group_items(items: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
    """Return one value per length: an item, a list of items, or `None`."""
    iterator = iter(items)
    return [
        next(iterator)
        if n == _SINGLE
        else None
        if n == _OMITTED
        else [*itertools.islice(iterator, n)]
        for n in lengths
    ]


class _OpCall:
    """An op with known attrs and list lengths. It is also the kernel that a graph records."""

    def __init__(self, op: OpImplementation, values: list[Any], inferred: dict[str, Any]) -> None:
        self._op, self._name = op, op.info.api_name
        self._attrs = {name: values[index] for name, index in op.attr_indices}
        self._input_lengths = [
            _OMITTED if values[index] is None else len(values[index]) if is_list else _SINGLE
            for index, is_list in op.info.inputs
        ]
        self._attr_values = values[len(self._input_lengths) :]
        self._output_lengths: list[int] = []
        self.dtypes: list[DType] = []
        attrs = inferred | self._attrs
        for element, number_attr, _, _ in op.info.op_def._outputs.values():
            dtype: Any = attrs[element] if isinstance(element, str) else element
            if dtype is None:
                reason = f"there is no value to infer {element} from"
                raise ArgumentTypeError(f"{self._name}(): {reason}", ())
            is_type_list = isinstance(dtype, list | tuple)
            dtypes = dtype if is_type_list else [dtype] * (attrs[number_attr] if number_attr else 1)
            self._output_lengths.append(len(dtypes) if number_attr or is_type_list else _SINGLE)
            self.dtypes += dtypes
        self._shape_specs = self._match_shapes(values)
        self._shape_fn_dims: list[Dims] = [None] * len(self.dtypes)
        self._has_unknown_sizes = False

    def _match_shapes(self, values: list[Any]) -> list[ShapeSpec | None]:
        """Check the input shapes, and return the shape spec of each output tensor."""
        if (signature := self._op.info._shapes) is None:
            return [None] * len(self.dtypes)
        pairs = zip(signature.match(values), self._output_lengths, strict=True)
        return [spec for spec, length in pairs for _ in range(1 if length == _SINGLE else length)]

    def apply_shape_fn(self, inputs: list[Any]) -> None:
        """Call the op's `shape_fn`, if it has one, on the shapes of `inputs`."""
        if self._op.shape_fn is not None:
            shapes = [make_shape(get_dims(value)) for value in inputs]
            result = self._op.shape_fn(*_group_items(shapes, self._input_lengths), **self._attrs)
            self._shape_fn_dims = list(map(as_dims, self._flatten_outputs(result, "shape_fn")))

    def _flatten_outputs(self, result: Any, source: str) -> list[Any]:
        """Return one item per output tensor, from the `result` of the kernel or `shape_fn`."""
        lengths = self._output_lengths
        outputs = [result] if len(lengths) == 1 else [] if result is None else result
        if isinstance(outputs, tuple | list) and len(outputs) == len(lengths):
            pairs = list(zip(outputs, lengths, strict=True))
            if all(n == _SINGLE or (hasattr(v, "__len__") and len(v) == n) for v, n in pairs):
                return [item for v, n in pairs for item in ([v] if n == _SINGLE else v)]
        expected = dict(self._op.info.op_def.outputs)
        reason = f"its {source} returned {describe(result)} for the outputs {expected}"
        raise StateError(f"{self._name}(): {reason}", ())

    def group_outputs(self, tensors: Sequence[Any]) -> Any:
        """Return the result of the op for its output `tensors`."""
        outputs = _group_items(tensors, self._output_lengths)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def run_kernel(self, arrays: Sequence[Any]) -> list[Any]:
        """Run the kernel, and return checked arrays that have no other reference."""
        inputs, specs = _group_items(arrays, self._input_lengths), self._shape_specs
        if self._has_unknown_sizes:
            specs = self._match_shapes(inputs + self._attr_values)
        results = self._flatten_outputs(self._op.kernel(*inputs, **self._attrs), "kernel")
        uniqueness = [_is_uniquely_referenced(results, index) for index in range(len(results))]
        rows = zip(results, uniqueness, self.dtypes, specs, self._shape_fn_dims, strict=True)
        return [self._op.check_output(index, *row) for index, row in enumerate(rows)]

    def record(self, graph: Graph, inputs: list[Any]) -> Any:
        """Add the op to `graph`, and return its outputs, or the operation if it has none."""
        self._has_unknown_sizes = any(map(has_unknown_size, inputs))
        tensors = [
            value
            if isinstance(value, SymbolicTensor)
            else graph._add_constant(EagerTensor(value)._array)
            for value in inputs
        ]
        rows = zip(self._shape_specs, self._shape_fn_dims, self.dtypes, strict=True)
        output_types = [
            (merge_dims(spec.dims, dims) if spec else dims, dtype, OWNED)
            for spec, dims, dtype in rows
        ]
        name = self._attr_values[-1] if len(self._attr_values) > len(self._attrs) else None
        operation = graph._add_operation(
            self._name,
            graph._wrap_kernel(self),
            tensors,
            {},
            output_types,
            name,
            self._op.is_stateful,
        )
        return self.group_outputs(operation.outputs) if self._output_lengths else operation

    def __call__(self, *values: Any) -> Any:
        """Run in a graph. The arrays in `values` may be constants, or belong to the caller."""
        arrays = [value if devices.is_on_gpu(value) else asarray(value) for value in values]
        results = self.run_kernel([prepare_kernel_input(eager_core.wrap_array(a)) for a in arrays])
        return results[0] if len(results) == 1 else results


class OpImplementation:
    """One immutable registration of an op: its signature, kernel and shape function."""

    def __init__(self, op_def: OpDef, kernel: Any, shape_fn: Any, is_stateful: bool) -> None:
        self.info = info = APIInfo.from_op_def(op_def)
        self.kernel, self.shape_fn, self.is_stateful = kernel, shape_fn, is_stateful
        self.attr_indices = [(attr.name, attr.index) for attr in info.attributes if attr.index >= 0]
        self._input_count = len(info.inputs)
        run_arrays = self._run_arrays
        # For each type attr, a required input that has its dtype.
        self._dtype_sources = {
            spec.element: index
            for index, spec in enumerate(op_def._inputs.values())
            if isinstance(spec.element, str) and not spec.is_optional
        }
        outputs = list(op_def._outputs.values())
        has_lists = any(is_list for _, is_list in info.inputs)
        if len(outputs) == 1 and outputs[0].number_attr is None and not has_lists:
            self._output_element = element = outputs[0].element
            if not isinstance(element, str) or element in self._dtype_sources:
                run_arrays = self._run_single_output
        self.checker = _binding.ArgumentChecker(
            info._parameters, info._checks, run_arrays, self.run
        )

    def _run_single_output(self, *values: Any) -> Any:
        """Run eagerly on checked ndarrays: no lists, and one output of a known dtype."""
        inputs, element = values[: self._input_count], self._output_element
        attrs = {name: values[i] for name, i in self.attr_indices} if self.attr_indices else {}
        dtype = values[self._dtype_sources[element]].dtype if isinstance(element, str) else element
        spec = dims = None
        if self.info._shapes is not None:
            (spec,) = self.info._shapes.match(values)
        if self.shape_fn is not None:
            shapes = [None if a is None else tuple.__new__(TensorShape, a.shape) for a in inputs]
            dims = self.shape_fn(*shapes, **attrs)
            dims = dims if type(dims) is TensorShape else as_dims(dims)
        results = [self.kernel(*inputs, **attrs)]
        is_unique = _is_uniquely_referenced(results, 0)
        return eager_core.wrap_array(self.check_output(0, results[0], is_unique, dtype, spec, dims))

    def _run_arrays(self, *values: Any) -> Any:
        """Run eagerly on checked ndarrays."""
        info, arguments = self.info, [*values]
        inferred: dict[str, Any] = {}
        for name, default, _, arrays, lists in info.inputs_with_type_attrs:
            members = [values[i] for i in arrays if values[i] is not None]
            members += [values[i][0] for i in lists if values[i]]
            inferred[name] = members[0].dtype if members else default
        for name, _, lists in info.inputs_with_number_attrs:
            inferred[name] = max([len(values[i] or ()) for i in lists])
        call, inputs = _OpCall(self, arguments, inferred), info._flatten_inputs(arguments)
        call.apply_shape_fn(inputs)
        return call.group_outputs(list(map(eager_core.wrap_array, call.run_kernel(inputs))))

    def run(self, values: list[Any]) -> Any:
        """Convert any inputs in `values`, whose attrs are converted, and run or record the op."""
        info = self.info
        call = _OpCall(self, values, info._convert_inputs(values))
        inputs = info._flatten_inputs(values)
        call.apply_shape_fn(inputs)
        graph = find_graph([value for value in inputs if isinstance(value, SymbolicTensor)])
        if graph is None and self.is_stateful:
            graph = GRAPH.get()
        if graph is not None:
            return call.record(graph, inputs)
        with devices.use_device(device := get_input_device(info.api_name, inputs)):
            arrays = call.run_kernel([prepare_kernel_input(value, device) for value in inputs])
        tensors = list(map(eager_core.wrap_array, arrays))
        notify_observers(info.api_name, tuple(inputs), tensors)
        return call.group_outputs(tensors)

    def check_output(
        self,
        index: int,
        result: Any,
        is_unique: bool,
        dtype: DType,
        spec: ShapeSpec | None,
        dims: Dims,
    ) -> Any:
        """Return output `index` as an array with no other reference, or raise if it is invalid.

        `is_unique` is whether the kernel kept no reference to `result`. `spec` is the declared
        shape, and `dims` is the result of `shape_fn`.
        """
        array = result
        if not (is_unique and _is_exact_result(result, dtype, dims)):
            array = self._convert_output(index, result, is_unique, dtype)
            if not are_compatible(dims, array.shape):
                reason = f"its kernel returned shape {array.shape}, but shape_fn gave {dims}"
                raise ShapeError(f"{self.info.api_name}(): {reason}", ())
        if spec is not None and not spec.accepts(array.shape):
            reason = f"its kernel returned shape {array.shape} for output {index}"
            raise ShapeError(f"{self.info.api_name}(): {reason}, which is declared {spec}", ())
        return array

    def _convert_output(self, index: int, result: Any, is_unique: bool, dtype: DType) -> Any:
        def make_dtype_error(actual: object) -> StateError:
            reason = f"its kernel returned {actual} for output {index}, which is declared {dtype}"
            return StateError(f"{self.info.api_name}(): {reason}", ())

        source_dtype = dtype
        if isinstance(getattr(result, "dtype", None), np.dtype):
            source_dtype = canonicalize_dtype(to_native_order(result.dtype))
        if source_dtype != dtype and (source_dtype, dtype) != (BYTES, TEXT):
            raise make_dtype_error(source_dtype)
        if (array := devices.import_gpu_array(result, copy=True)) is not None:
            return array
        owns_data = is_unique and type(result) is np.ndarray and result.flags.owndata
        try:
            return asarray(result, source_dtype, copy=None if owns_data else True)
        except ConversionError as error:
            raise make_dtype_error(describe(result)) from error


class Op:
    """A registered op. Call it like a function.

    >>> op = tc.register_op("Count", len, {"x": "bool[n]"}, outputs={"count": "int64[]"})
    >>> op([True, False]), op.op_def.name
    (EagerTensor(2, dtype=int64), 'Count')
    """

    def __init__(self, implementation: OpImplementation) -> None:
        self.__name__ = implementation.info.api_name
        self._set_implementation(implementation)

    def _set_implementation(self, implementation: OpImplementation) -> None:
        # A trace is valid only while `_implementation` is the object that it recorded.
        self._implementation = implementation
        call = f"{self.__name__}({', '.join(self.info.param_names)})"
        kernel_doc = inspect.getdoc(implementation.kernel) or ""
        self.__doc__ = f"{call}\n\n{self.op_def!r}\n\n{kernel_doc}".rstrip()

    @property
    def info(self) -> APIInfo:
        """The `APIInfo` of the op."""
        return self._implementation.info

    @property
    def op_def(self) -> OpDef:
        """The `OpDef` of the op."""
        return self.info.op_def

    @property
    def __signature__(self) -> inspect.Signature:
        kind, parameters = inspect.Parameter.POSITIONAL_OR_KEYWORD, self.info._parameters
        pairs = zip(parameters.names, parameters.defaults, strict=True)
        # An optional input may precede a required attr, which Python's own syntax forbids.
        return inspect.Signature(
            [inspect.Parameter(name, kind, default=default) for name, default in pairs],
            __validate_parameters__=False,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        implementation = self._implementation
        # The fast path unwraps the tensors, which an observer must receive, and never records.
        if OBSERVERS.get() or (implementation.is_stateful and GRAPH.get()):
            return implementation.run(implementation.info._bind_arguments(args, kwargs))
        return implementation.checker(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"


def register_op(
    name: str,
    kernel: Callable[..., Any],
    inputs: Specs = (),
    attrs: Specs = (),
    outputs: Specs = (),
    shape_fn: Callable[..., Any] | None = None,
    *,
    stateful: bool = False,
    replace: bool = False,
) -> Op:
    """Make an op of a NumPy kernel. It runs on eager values, and is recorded on symbolic ones.

    The op's parameters are the inputs, the attrs that no input determines, and `name`.

    Args:
        name: The name of the op, which is unique in the process.
        kernel: Called as `kernel(*inputs, **attrs)`. It returns the output, or a tuple of them.
        inputs: The spec of each input.
        attrs: The spec of each attr.
        outputs: The spec of each output. Its shape may use the named sizes of the inputs.
        shape_fn: Called as `shape_fn(*shapes, **attrs)`, for output shapes that a spec cannot
            express. With neither, the shape of a symbolic output is unknown.
        stateful: Whether the kernel has side effects or draws random numbers. It then runs at each
            replay, and is never pruned or constant-folded.
        replace: Whether to redefine an op that is already registered as `name`. Existing references
            to it then run the new kernel, and each `function` that called it traces again.

    >>> sort = tc.register_op("Sort", np.sort, {"x": "T[n]"}, {"T": "type"}, {"y": "T[n]"})
    >>> sort([3, 1, 2])
    EagerTensor([1, 2, 3], dtype=int64)
    """
    if not callable(kernel) or not (shape_fn is None or callable(shape_fn)):
        raise ArgumentTypeError(f"{name}: kernel and shape_fn must be callable", ())
    op_def = OpDef(name, inputs, attrs, outputs)
    implementation = OpImplementation(op_def, kernel, shape_fn, stateful)
    op: Op = REGISTERED_OPS.setdefault(name, new_op := Op(implementation))
    if op is not new_op:
        if not replace:
            reason = f"an op is already registered as {name!r}; pass replace=True to redefine it"
            raise SpecError(reason, ())
        op._set_implementation(implementation)
    return op
