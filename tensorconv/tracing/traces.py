"""Tracing one call: a plain run under observation, a traced run on copies, and a comparison.

The caller's result always comes from the plain run, so no traced value can affect it. The traced
run takes place only if the plain run had no side effects, and has to follow the same path.
"""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.errors import type_name
from tensorconv.signatures.parameters import Parameters
from tensorconv.tensors import devices
from tensorconv.tensors.base import Operand
from tensorconv.tensors.graphs import Graph
from tensorconv.tensors.programs import compile_program
from tensorconv.tensors.recorder import Recorder, copy_inputs
from tensorconv.tensors.shapes import Dims
from tensorconv.tracing import _cache, purity, results
from tensorconv.tracing.arguments import ArgumentCopies, ArgumentNode
from tensorconv.tracing.caching import Call
from tensorconv.tracing.check_list import UncacheableError
from tensorconv.tracing.guard_builder import GuardBuilder
from tensorconv.tracing.muting import mute_output
from tensorconv.tracing.observer import (
    PathVerifier,
    PurityObserver,
    TraceAbort,
    make_change_error,
)
from tensorconv.tracing.tokens import has_identity, is_array_value
from tensorconv.tracing.unknown_sizes import PartialShape, SymbolicTrace

_MAX_INPUT_BYTES = 1 << 28
_MAX_PLAIN_SECONDS = 5.0  # Of processor time. Tracing repeats the computation twice.

# The cost model, in nanoseconds on the compiled core.
_CHECK_COST, _BYTE_COST = 6.0, 0.05
_FIRST_REPLAY_COST = 50_000.0  # Beyond that of a later replay.
_INSTRUCTION_SAVING, _OPERATION_SAVING = 10.0, 200.0
_ALLOWED_OVERHEAD, _ALLOWED_OVERHEAD_FRACTION = 800.0, 0.2


class Trace(NamedTuple):
    """The outcome of a traced run.

    Attributes:
        shapes: Those of the leaves for which it is valid.
        float_indices: The roots that are inputs, and whose values the guard does not compare.
    """

    graph: Graph
    replay: Any
    shapes: list[Dims]
    float_indices: Sequence[int]


def get_converted_value(node: ArgumentNode) -> Any:
    """Return what the plain body receives for a leaf."""
    # A new view identifies the argument even if another converts to the same array.
    return node.description.leaf.view() if node.description.is_converted else node.value


def _is_variable(value: Any) -> bool:
    return isinstance(value, Operand) and value._is_variable


def _copy_leaves(leaves: list[Any]) -> list[Any]:
    copies = iter(copy_inputs([leaf for leaf in leaves if not _is_variable(leaf)]))
    return [leaf if _is_variable(leaf) else next(copies) for leaf in leaves]


class _Recording:
    """One traced run: on copies of the values, or on symbols if `shapes` is given."""

    def __init__(
        self,
        nodes: list[ArgumentNode],
        leaves: list[Any],
        float_labels: Collection[str] = (),
        shapes: list[Dims] | None = None,
    ) -> None:
        graph: Any = Recorder() if shapes is None else SymbolicTrace()
        self.graph = graph
        self._shapes, self._inputs = shapes, list[Any]()
        self._variable_copies: dict[int, Any] = {}
        leaf_nodes = [node for node in nodes if node.description.spec is not None]
        device_names = {node.description.spec[2] for node in leaf_nodes if node.description.spec}
        if len(device_names - {devices.HOST}) > 1:
            raise UncacheableError(f"has arguments on {' and '.join(sorted(device_names))}")
        self.graph._device = max(device_names, default=devices.HOST)
        traced = {
            id(node): self._add_input(node, leaves[i], i) for i, node in enumerate(leaf_nodes)
        }
        for node in nodes:
            if type(node.value) is float and node.label in float_labels:
                traced[id(node)] = self.graph.add_input(node.value, _get_input_name(node))
        self.copies = ArgumentCopies(nodes, lambda n: traced.get(id(n), n.value), copies_all=True)
        self._nodes = nodes

    def _add_input(self, node: ArgumentNode, leaf: Any, index: int) -> Any:
        if self._shapes is None:
            is_tensor = node.description.token is Operand
            return self.graph.add_input(leaf, _get_input_name(node), is_tensor)
        assert node.description.spec is not None
        dims, dtype = self._shapes[index], node.description.spec[0]
        self._inputs.append(self.graph._add_placeholder(dims, dtype, _get_input_name(node)))
        if not _is_variable(leaf):
            return self._inputs[-1]
        if id(leaf) not in self._variable_copies:
            self._variable_copies[id(leaf)] = copy.copy(leaf)
            self._variable_copies[id(leaf)]._handle = self._inputs[-1]
        return self._variable_copies[id(leaf)]

    def run(
        self,
        call_body: Callable[[list[Any]], Any],
        listener: Any,
        builder: GuardBuilder,
        roots: list[Any],
        returns_tensors: bool,
    ) -> tuple[Any, list[results.Step]]:
        """Run the body, and return the program and the steps that build the result."""
        planner = results.ResultPlanner(builder, self._list_argument_paths(), returns_tensors)
        try:
            with np.errstate(), self.graph.as_default():
                # An imported name, as in `from math import sin`, bypasses the recorder's hooks.
                with builder.substitute_variables(), listener:
                    result = call_body(self.copies.values)
                self._raise_failure(listener)
                if edits := self.copies.find_edits():
                    raise make_change_error(edits[0].node.label)
                if (index := builder.find_change(roots)) is not None:
                    raise make_change_error(builder.get_label(index), builder.locations[index])
                planner.add_result(result)
            return self._compile(planner.outputs, returns_tensors), planner.steps
        except Exception, TraceAbort:
            builder.revert_assignments(results.is_traced, roots)
            self._raise_failure(listener)
            raise
        finally:
            self.graph._is_closed = True

    def _raise_failure(self, listener: Any) -> None:
        if (failure := getattr(self.graph, "failure", None)) is not None:
            location = failure.filename and (failure.filename, failure.lineno)
            raise UncacheableError(f"cannot be recorded ({failure.reason})", location)
        if listener.error is not None:
            raise listener.error

    def _list_argument_paths(self) -> dict[int, tuple[int, Any]]:
        """Locate the containers and variables of the caller that the body got copies of."""
        paths, parameter_index = {}, -1
        for node, value in zip(self._nodes, self.copies.node_values, strict=True):
            parameter_index += len(node.path) == 1
            if node.description.is_container or _is_variable(node.value):
                paths[id(value)] = parameter_index, node.path[1:]
        paths.pop(id(()), None)
        return paths

    def _compile(self, outputs: list[Any], returns_tensors: bool) -> Any:
        if self._shapes is None:
            return self.graph.compile(outputs, copy_aliases=returns_tensors)
        if returns_tensors:
            outputs = [one.copy("K") if one._is_borrowed else one for one in outputs]
        operations = self.graph.get_operations()
        # An unused call of NumPy stays, because it may raise on other sizes.
        targets = [op for op in operations if op._has_effect or (op._kernel and not op._is_opaque)]
        inputs, outputs = ([one._source for one in tensors] for tensors in (self._inputs, outputs))
        return compile_program(inputs, outputs, targets, self.graph._device)

    def has_effects(self) -> bool:
        """Tell whether the program uses a variable or a stateful op."""
        if self._shapes is None:
            return bool(self.graph.uses_variables)
        return any(
            op._has_effect and op.type != "check_shapes" for op in self.graph.get_operations()
        )


def _check_identities(nodes: list[ArgumentNode], builder: GuardBuilder) -> None:
    """Raise if `==` or a lookup could tell an argument from an instance in the state."""
    state_types = set(map(id, map(type, builder.values)))
    for node in nodes:
        is_container = node.description.is_container and has_identity(node.value, node.description)
        if is_container and id(type(node.value)) in state_types:
            raise UncacheableError(f"may compare {node.label} with state by identity")


def _get_input_name(node: ArgumentNode) -> str:
    return node.label.replace(":", "_")


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise `UncacheableError`, with the user's line, in place of any other exception."""
    try:
        yield
    except UncacheableError:
        raise
    except Exception as error:
        location, entry = None, error.__traceback__
        while entry is not None:
            module_name = entry.tb_frame.f_globals.get("__name__")
            if not purity.is_trusted_module(module_name) and not purity.is_stdlib_module(
                module_name
            ):
                location = entry.tb_frame.f_code.co_filename, entry.tb_lineno
            entry = entry.tb_next
        reason = f"cannot be recorded ({type(error).__name__}: {error})"
        raise UncacheableError(reason, location) from error


class PlainRun:
    """A call of the body on the real arguments, under observation.

    Attributes:
        result: What the caller receives.
        error: Why the call cannot be traced, if the observation showed that.
    """

    def __init__(
        self, body: Callable[..., Any], parameters: Parameters, call: Call, returns_tensors: bool
    ) -> None:
        self._call_body = functools.partial(parameters.call, body)
        self._call, self._returns_tensors = call, returns_tensors
        self._leaves = [
            node.description.leaf for node in call.nodes if node.description.spec is not None
        ]
        copies = ArgumentCopies(call.nodes, get_converted_value)
        self.observer = observer = PurityObserver(call.roots, copies)
        try:
            self._initial_leaves = self._copy_initial_leaves()
            call.start_guard(observer.builder, body)
            observer.start()
        except Exception as error:
            observer.fail(error)
        start_time = time.thread_time()
        try:
            result = self._call_body(copies.values)
        finally:
            observer.stop()
            copies.apply_edits()
        if time.thread_time() - start_time > _MAX_PLAIN_SECONDS and observer.error is None:
            observer.fail(UncacheableError("runs for so long that its trace would not pay"))
        if observer.error is None:
            try:
                observer.check_state()
                observer.guard_print_options()
                _check_identities(call.nodes, observer.builder)
                results.check_result(result, observer.builder)
            except Exception as error:
                observer.fail(error)
        self.error = observer.error
        self.result = results.convert_result(result) if returns_tensors else result

    def _copy_initial_leaves(self) -> list[Any]:
        if sum(getattr(leaf, "nbytes", 0) for leaf in self._leaves) > _MAX_INPUT_BYTES:
            raise UncacheableError("has arguments so large that its trace would not pay")
        return _copy_leaves(self._leaves)

    @_convert_errors()
    def trace(self, float_labels: Collection[str], shapes: list[Dims] | None) -> Trace:
        """Trace the body with the floats at `float_labels` as inputs, or with unknown sizes."""
        call, observer, builder = self._call, self.observer, self.observer.builder
        if float_labels and observer.compares_booleans:
            raise UncacheableError("tests with `is` what may be a comparison of traced floats")
        specs = [node.description.spec for node in call.nodes if node.description.spec is not None]
        exact_shapes = [dims for _, dims, _ in specs]
        state_devices = {pin.device for pin in builder.pins if issubclass(type(pin), Operand)}
        if {*state_devices, *[spec[2] for spec in specs]} - {devices.HOST} and not float_labels:
            shapes = shapes or exact_shapes  # A `Recorder` computes on the host only.
        leaves = self._leaves if shapes else _copy_leaves(self._initial_leaves)
        recording = _Recording(call.nodes, leaves, float_labels, shapes)
        verifier, graph = PathVerifier(observer, recording.graph), recording.graph
        with mute_output(observer.has_output, observer.loggers):
            program, steps = recording.run(
                self._call_body, verifier, builder, call.roots, self._returns_tensors
            )
            if not verifier.is_complete():
                raise UncacheableError("takes another branch on traced values than on real ones")
            if getattr(graph, "was_formatted", False):
                raise UncacheableError("converts the values of an array to text")
            if shapes and builder.has_attribute_name("__class__"):
                raise UncacheableError("tests the class of an array")
            if shapes and (graph.reads_unknown_sizes or _has_partial_shape(steps)):
                raise UncacheableError("reads a size that varies")
            if shapes and graph.has_float_error:
                raise UncacheableError("causes a floating-point error in a constant")
            if observer.iterates_by_index and (shapes or _has_traced_index(graph)):
                raise UncacheableError("iterates through `__getitem__` with an index that may vary")
            labels = call.list_root_labels()
            float_indices = [
                index
                for index, root in enumerate(call.roots)
                if type(root) is float and labels[index] in float_labels
            ]
            written = sorted(getattr(graph, "written_inputs", ()))
            pairs = [(index, register) for index in written for register in builder.arrays]
            # NumPy reuses a large temporary, so its memory order depends on that of the inputs.
            leaves = self._leaves if getattr(graph, "is_layout_sensitive", False) else []
            strides = [(i, a.strides) for i, a in enumerate(leaves) if type(a) is np.ndarray]
            replay = _cache.Replay(program, steps, float_indices, pairs, strides)
            if not recording.has_effects():
                self._check_cost(len(graph.get_operations()), self._check_replay(replay))
            elif shapes and not self._returns_tensors:
                raise UncacheableError("uses a variable, so its result may hold tensors")
        return Trace(graph, replay, shapes or exact_shapes, float_indices)

    def _check_replay(self, replay: Any) -> float:
        """Compare a replay with the plain run, and return its duration in nanoseconds."""
        leaves = _copy_leaves(self._initial_leaves)
        start_time = time.thread_time_ns()
        try:
            with np.errstate(all="ignore"):
                result = replay.run(self._call.values, leaves, self.observer.builder.values)
        except Exception as error:
            raise UncacheableError(f"has a trace that raises {error!r}") from error
        duration = time.thread_time_ns() - start_time
        pairs = zip(leaves, self._leaves, strict=True)
        is_same = all(new is old or results.is_same_array(new, old) for new, old in pairs)
        if not is_same or not results.is_same_result(result, self.result):
            raise UncacheableError("has a trace whose result differs from that of the plain run")
        return max(duration - _FIRST_REPLAY_COST, 0)

    def _check_cost(self, operation_count: int, replay_duration: float) -> None:
        builder = self.observer.builder
        cost = _CHECK_COST * len(builder.checks) + _BYTE_COST * builder.snapshot_bytes
        saving = _INSTRUCTION_SAVING * len(self.observer.path) + _OPERATION_SAVING * operation_count
        if cost - saving > _ALLOWED_OVERHEAD + _ALLOWED_OVERHEAD_FRACTION * replay_duration:
            hint = "pass large arrays as arguments, or make them tensors"
            raise UncacheableError(f"reads so much state that checking it would not pay; {hint}")


def _has_traced_index(graph: Graph) -> bool:
    """Tell whether `graph` has an integer or boolean value that is not a constant."""
    operations = [op for op in graph.get_operations() if op.type != "constant"]
    return any(output.dtype.kind in "iub" for op in operations for output in op.outputs)


def _has_partial_shape(steps: list[results.Step]) -> bool:
    return any(type(step.argument) is PartialShape for step in steps)


@_convert_errors()
def trace_without_running(
    body: Callable[..., Any], parameters: Parameters, call: Call, nodes: list[ArgumentNode]
) -> tuple[Graph, GuardBuilder]:
    """Record the body's operations for `nodes`, among which there may be specs, and no more."""
    leaves = [node.description.leaf for node in nodes if node.description.spec is not None]
    if any(leaf is None for leaf in leaves):
        shapes = [node.description.spec[1] for node in nodes if node.description.spec is not None]
        recording = _Recording(nodes, leaves, shapes=shapes)
    else:
        recording = _Recording(nodes, _copy_leaves(leaves))
    observer = PurityObserver(call.roots, recording.copies, is_traced_run=True)
    call.start_guard(observer.builder, body)
    recording.run(
        functools.partial(parameters.call, body), observer, observer.builder, call.roots, True
    )
    return recording.graph, observer.builder


def make_unkeyed_error(node: ArgumentNode) -> UncacheableError:
    """Return the reason why the argument `node` makes a call fall back."""
    name = type_name(node.value)
    if errors := node.description.token[1:]:
        return UncacheableError(f"receives {node.label}, whose traversal raises {errors[0]}")
    if type(node.value) is np.ndarray:
        return UncacheableError(f"receives {node.label}, an array of Python objects")
    if isinstance(node.value, np.void):
        return UncacheableError(f"receives {node.label}, an element of a structured array")
    if not is_array_value(node.value):
        return UncacheableError(f"receives {node.label}, a {name}, which is unhashable")
    return UncacheableError(
        f"receives {node.label}, a {name}, whose operations may differ from those of an ndarray; "
        "pass promote=True or an input_signature to convert it"
    )
