"""`function`: trace a body once for each signature, and replay the trace."""

import contextlib
import copy
import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np

from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.errors import ArgumentError, FallbackWarning, TracingError, describe
from tensorconv.tensors.graphs import Graph
from tensorconv.tensors.shapes import Dims
from tensorconv.tracing import arguments, results, tokens
from tensorconv.tracing.arguments import ArgumentCopies, ArgumentNode, Summary
from tensorconv.tracing.caching import CachedCallable, Call, Record
from tensorconv.tracing.check_list import UncacheableError
from tensorconv.tracing.checks import ABSENT
from tensorconv.tracing.decorating import make_decorator, read_parameters
from tensorconv.tracing.input_signatures import InputSignature
from tensorconv.tracing.monitoring import suspend_listener
from tensorconv.tracing.protocols import NumpyDecorator, TensorDecorator, TracedFunction
from tensorconv.tracing.traces import (
    PlainRun,
    Trace,
    get_converted_value,
    make_unkeyed_error,
    trace_without_running,
)
from tensorconv.tracing.unknown_sizes import generalize_dims, is_covered

# An attempt to trace takes a few milliseconds, so this budget adds 0.2 microseconds to a call.
_FREE_ATTEMPT_COUNT, _CALLS_PER_ATTEMPT = 16, 16_384
_STEPS_PER_ATTEMPT = 50_000  # A long body costs several attempts.
_NEW_KEY_COST = 1 / 32  # In attempts, for a shape that an existing trace covers.
_MIN_PAUSE, _MAX_RETRY_DELAY = 64, 1 << 20
_MAX_TABLE_SIZE = 1024
_MIN_VALUE_LIMIT = 128


class ConcreteFunction:
    """One trace of a function. It can be called with arguments that fit the trace.

    Attributes:
        graph: The operations that the body recorded.
    """

    def __init__(self, function: Function, graph: Graph, record: Record) -> None:
        self.graph, self._function, self._record = graph, function, record
        self._instance: tuple[Any, ...] = ()
        self._accepted: Any = None  # The key and the floats of the last arguments that fitted.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, args = self._function, (*self._instance, *args)
        values = function._convert_arguments(function._get_current_parameters().bind(args, kwargs))
        found = function._build_key(values)
        signature = found and (found[0], [repr(root) for root in found[2] if type(root) is float])
        if signature is None or signature != self._accepted:
            summaries = Call(function, values).summaries
            if not self._accepts_signature(summaries):
                differences = arguments.list_differences(self._record.summaries, summaries)
                reason = "; ".join(differences[:4])
                raise ArgumentError(f"this trace is for other arguments ({reason})", ())
            self._accepted = signature
        return function(*args, **kwargs)

    def _accepts_signature(self, summaries: list[Summary]) -> bool:
        own = self._record.summaries
        floats = [[s.text for s in side if s.token == (float,)] for side in (own, summaries)]
        return (
            _is_covered_by_trace(own, arguments.get_shapes(own), summaries)
            and floats[0] == floats[1]
        )


def _is_covered_by_trace(
    traced: list[Summary], shapes: list[Dims], summaries: list[Summary]
) -> bool:
    """Tell whether a trace for the signature `traced`, valid for `shapes`, fits `summaries`."""
    return arguments.remove_shapes(traced) == arguments.remove_shapes(summaries) and all(
        map(is_covered, shapes, arguments.get_shapes(summaries), strict=True)
    )


class Function(CachedCallable):
    """A body and its traces."""

    def __init__(
        self,
        body: Callable[..., Any],
        *,
        to: str,
        strict: bool,
        promote: bool,
        input_signature: Any,
        reduce_retracing: bool,
        maxsize: int | None,
    ) -> None:
        if not isinstance(to, str) or to not in ("tensor", "numpy"):
            raise ArgumentError(f"to must be 'tensor' or 'numpy', got {describe(to)}", ())
        self._is_strict, self._reduces_retracing = bool(strict), bool(reduce_retracing)
        parameters = read_parameters(body, needs_names=input_signature is not None)
        super().__init__(
            body,
            parameters,
            maxsize,
            tokens.PROMOTE if promote else tokens.TRACE,
            returns_tensors=to == "tensor",
            has_input_signature=input_signature is not None,
        )
        self._signature = (
            None if input_signature is None else InputSignature(parameters, input_signature)
        )

    def cache_clear(self) -> None:
        """Remove every trace, and reset the statistics."""
        super().cache_clear()
        self._countdowns.clear()
        self._default_countdown = self._largest_node_count = 0
        self._attempt_count = 0.0
        self._max_value_count = sys.maxsize
        self._retry_delays: dict[int, int] = {}  # By key hash, for the next failure.
        self._float_values: dict[str, str] = {}  # By label, at the last trace.
        self._float_is_input: dict[str, bool] = {}  # By label. False if the body needs its value.
        self._needs_sizes = False
        self._general_records: deque[tuple[weakref.ref[Record], list[Dims]]] = deque(maxlen=32)
        self._concrete_functions: deque[ConcreteFunction] = deque(maxlen=32)

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """Return the trace for some arguments, in which a `TensorSpec` may stand for an array.

        Raises:
            TracingError: If the body cannot be traced.
        """
        if self._signature is not None:
            values = self._signature.bind_specs(args, kwargs, self._get_current_parameters())
        else:
            values = self._get_current_parameters().bind(args, kwargs)
        with set_context_var(GRAPH, None), suspend_listener():
            nodes = self._list_nodes(values, accepts_specs=True)
            summaries = arguments.summarize_nodes(nodes)
            call = Call(self, ArgumentCopies(nodes, _replace_spec).values)
            for concrete in list(self._concrete_functions):
                record = concrete._record
                is_same = not arguments.list_differences(record.summaries, summaries)
                if is_same and record.accepts_roots(call.roots):
                    return concrete
            try:
                if call.unkeyed_node is not None:
                    raise make_unkeyed_error(call.unkeyed_node)
                graph, builder = trace_without_running(self._body, self._parameters, call, nodes)
            except UncacheableError as error:
                raise self._make_tracing_error(error) from error.__cause__
        record = Record(summaries, builder, None)
        self._pin_objects(record, builder.pins)
        self._concrete_functions.append(concrete := ConcreteFunction(self, graph, record))
        return concrete

    def _create_locks(self) -> None:
        super()._create_locks()
        if not self._is_strict:
            self._build_lock = threading.Lock()  # A recursive call then starts no second attempt.

    def _get_bound_attribute(self, method: Any, name: str) -> Any:
        if name != "get_concrete_function":
            return super()._get_bound_attribute(method, name)

        def get_concrete_function(*args: Any, **kwargs: Any) -> ConcreteFunction:
            concrete = copy.copy(self.get_concrete_function(method.__self__, *args, **kwargs))
            concrete._instance = (method.__self__,)
            return concrete

        return get_concrete_function

    def _convert_arguments(self, values: list[Any]) -> list[Any]:
        if self._signature is None:
            return values
        return self._signature.convert_values(values, self._get_current_parameters())

    def _call_nested(self, values: list[Any]) -> Any:
        """Run the body as a part of the trace or the graph that is being built."""
        return self._call_converted(self._convert_arguments(values))

    def _call_converted(self, values: list[Any]) -> Any:
        """Run the body as plain Python, on ndarrays in place of the arrays that convert."""
        copies = ArgumentCopies(self._list_nodes(values), get_converted_value)
        try:
            result = self._parameters.call(self._body, copies.values)
        finally:
            copies.apply_edits()
        return results.convert_result(result) if self._returns_tensors else result

    def _handle_miss(self, values: list[Any]) -> Any:
        call = Call(self, values)
        if any(results.is_traced(node.value) for node in call.nodes):
            return self._call_converted(values)
        if call.unkeyed_node is not None:
            self._count_miss(call)
            self._fall_back(call, make_unkeyed_error(call.unkeyed_node), retries_at_once=False)
            return self._call_converted(values)
        if (record := self._find_general_record(call)) is not None:
            self._count_attempt(call, _NEW_KEY_COST)
            self._add_entry(record, call.key)
            if (registers := record.guard.evaluate_checks(call.roots)) is not None:
                self._hit_count += 1
                return record.target.run(values, call.leaves, registers)
        # Waiting for the thread that traces could deadlock, since its body may wait for this one.
        if (lock := self._build_lock).acquire(blocking=self._is_strict):
            try:
                if not any(one.accepts_roots(call.roots) for one in self._iterate_records(call)):
                    return self._trace_call(call)
            finally:
                lock.release()
        else:
            self._postpone_attempt(call.key_hash, _MIN_PAUSE)
        self._miss_count += 1
        return self._call_converted(values)

    def _find_general_record(self, call: Call) -> Record | None:
        for reference, shapes in reversed(list(self._general_records)):
            record = reference()
            is_candidate = record and _is_covered_by_trace(record.summaries, shapes, call.summaries)
            if record and is_candidate and record.accepts_roots(call.roots):
                return record
        return None

    def _trace_call(self, call: Call) -> Any:
        shapes = self._choose_unknown_sizes(call)
        self._count_miss(call)
        self._count_attempt(call)
        run = PlainRun(self._body, self._parameters, call, self._returns_tensors)
        self._attempt_count += run.observer.count_steps() / _STEPS_PER_ATTEMPT
        if run.error is not None:
            # Lazy initialization changes state or imports a module at the first call only.
            self._fall_back(call, run.error, retries_at_once=True)
            return run.result
        try:
            trace = self._record_trace(run, call, shapes)
        except UncacheableError as error:
            self._fall_back(call, error, retries_at_once=False)
            return run.result
        builder = run.observer.builder
        for index in trace.float_indices:
            builder.remove_test(index)
        record = Record(call.summaries, builder, trace.replay)
        self._add_record(record, call, builder.pins)
        if trace.shapes is shapes:
            self._general_records.append((weakref.ref(record), shapes))
        self._largest_node_count = max(self._largest_node_count, len(call.nodes))
        self._max_value_count = max(self._max_value_count, 2 * self._largest_node_count)
        self._warn_if_steady()
        return run.result

    def _record_trace(self, run: PlainRun, call: Call, shapes: list[Dims] | None) -> Trace:
        """Return the most general trace that the body allows."""
        if float_labels := self._find_varying_floats(call):
            with contextlib.suppress(UncacheableError):
                return run.trace(float_labels, None)
            # A float may be an input although another one, such as a tolerance, cannot.
            for label in float_labels[:8] if len(float_labels) > 1 else ():
                with contextlib.suppress(UncacheableError):
                    run.trace([label], None)
                    float_labels.remove(label)
            self._float_is_input |= dict.fromkeys(float_labels, False)
            return self._record_trace(run, call, shapes)
        if shapes is not None:
            with contextlib.suppress(UncacheableError):
                return run.trace((), shapes)
            self._needs_sizes = True
        return run.trace((), None)

    def _find_varying_floats(self, call: Call) -> list[str]:
        """Return the labels of the floats that have had several values and may become inputs."""
        if len(self._float_values) > max(_MAX_TABLE_SIZE, 2 * len(call.nodes)):
            self._float_values, self._float_is_input = {}, {}
        floats = {node.label: repr(node.value) for node in call.nodes if type(node.value) is float}
        for label, text in floats.items():
            if self._float_values.setdefault(label, text) != text:
                self._float_is_input.setdefault(label, True)
        return [label for label in floats if self._float_is_input.get(label)]

    def _choose_unknown_sizes(self, call: Call) -> list[Dims] | None:
        """Return the shapes to try first, or `None` to trace the exact ones."""
        shapes = exact_shapes = arguments.get_shapes(call.summaries)
        if self._signature is not None:
            shapes = self._signature.list_shapes(call.nodes)
        elif self._reduces_retracing:
            general = [(reference(), dims) for reference, dims in list(self._general_records)]
            earlier = [(record.summaries, dims) for record, dims in general if record]
            if (last := self._last_summaries) is not None:
                earlier.append((last, arguments.get_shapes(last)))
            for summaries, dims in earlier:
                if arguments.remove_shapes(summaries) == arguments.remove_shapes(call.summaries):
                    shapes = list(map(generalize_dims, dims, shapes, strict=True))
        return None if self._needs_sizes or shapes == exact_shapes else shapes

    def _count_attempt(self, call: Call, cost: float = 1.0) -> None:
        """While attempts exceed their budget, make a new key wait until it has recurred."""
        self._attempt_count += cost
        self._countdowns.pop(call.key_hash, None)
        budget = _FREE_ATTEMPT_COUNT + (self._hit_count + self._miss_count) // _CALLS_PER_ATTEMPT
        if self._is_strict or self._attempt_count < budget:
            self._default_countdown = 0
        else:
            pause = max(_MIN_PAUSE, 2 * self._default_countdown)
            self._default_countdown = min(pause, _CALLS_PER_ATTEMPT)
            self._limit_key_size(call)
            # Their state has not come back, and each miss would evaluate all their guards.
            self._invalid_records += list(self._iterate_records(call))[1:]

    def _limit_key_size(self, call: Call) -> None:
        """Stop building keys for large arguments, which can take longer than the body."""
        needs_key = any(node.description.is_converted for node in call.nodes)
        # To list the items of a custom container may mean to load them.
        has_custom = any(
            node.description.is_container and node.description.root is not ABSENT
            for node in call.nodes
        )
        limit = max(0 if has_custom else _MIN_VALUE_LIMIT, 2 * self._largest_node_count)
        self._max_value_count = sys.maxsize if needs_key else limit

    def _fall_back(self, call: Call, error: UncacheableError, retries_at_once: bool) -> None:
        """Report `error`, and run the next calls with the key of `call` as plain Python."""
        tracing_error = self._make_tracing_error(error)
        self._last_miss_reason = str(tracing_error)
        if self._is_strict:
            raise tracing_error from error.__cause__
        self._limit_key_size(call)
        is_oversized = len(call.nodes) - len(call.values) > self._max_value_count
        key_hash = -1 if is_oversized else call.key_hash
        self._postpone_attempt(key_hash, 0 if retries_at_once else _CALLS_PER_ATTEMPT)
        self._warn_once(FallbackWarning, f"{tracing_error}. It runs as plain Python.")

    def _postpone_attempt(self, key_hash: int, first_delay: int) -> None:
        """Run the next misses with `key_hash` as plain Python, more of them each time."""
        if len(self._retry_delays) > _MAX_TABLE_SIZE:
            self._retry_delays.clear()
        delay = self._countdowns[key_hash] = self._retry_delays.get(key_hash, first_delay)
        self._retry_delays[key_hash] = min(max(4 * delay, _CALLS_PER_ATTEMPT), _MAX_RETRY_DELAY)

    def _make_tracing_error(self, error: UncacheableError) -> TracingError:
        code = getattr(self._body, "__code__", None)
        location = error.location or (code and (code.co_filename, code.co_firstlineno))
        prefix = "{}:{}: ".format(*location) if location else ""
        return TracingError(f"{prefix}{self._parameters.function_name}() {error.reason}", ())


def _replace_spec(node: ArgumentNode) -> Any:
    """Return an array that takes no memory for a spec, and any other leaf unchanged."""
    if node.description.leaf is not None or node.description.spec is None:
        return node.value
    dtype, dims, _ = node.description.spec
    return np.broadcast_to(np.zeros((), dtype), [size or 0 for size in dims or ()])


@overload
def function[**P, R](
    body: Callable[P, R],
    /,
    *,
    to: Literal["numpy"],
    strict: bool = False,
    promote: bool = False,
    input_signature: Sequence[Any] | None = None,
    reduce_retracing: bool = False,
    maxsize: int | None = 128,
) -> TracedFunction[P, R]: ...
@overload
def function[**P](
    body: Callable[P, Any],
    /,
    *,
    to: Literal["tensor"] = "tensor",
    strict: bool = False,
    promote: bool = False,
    input_signature: Sequence[Any] | None = None,
    reduce_retracing: bool = False,
    maxsize: int | None = 128,
) -> TracedFunction[P, Any]: ...
@overload
def function(
    *,
    to: Literal["numpy"],
    strict: bool = False,
    promote: bool = False,
    input_signature: Sequence[Any] | None = None,
    reduce_retracing: bool = False,
    maxsize: int | None = 128,
) -> NumpyDecorator: ...
@overload
def function(
    *,
    to: Literal["tensor"] = "tensor",
    strict: bool = False,
    promote: bool = False,
    input_signature: Sequence[Any] | None = None,
    reduce_retracing: bool = False,
    maxsize: int | None = 128,
) -> TensorDecorator: ...
def function(
    body: Any = None,
    /,
    *,
    to: str = "tensor",
    strict: bool = False,
    promote: bool = False,
    input_signature: Sequence[Any] | None = None,
    reduce_retracing: bool = False,
    maxsize: int | None = 128,
) -> Any:
    """Record the NumPy operations of `body` once for each signature, and replay them afterwards.

    A call computes the same values, and has the same effects on its arguments and on program state,
    as a call of `body`. What cannot be replayed runs as plain Python, with one `FallbackWarning`.
    The result has `cache_info`, `cache_clear`, `explain_last_miss` and `get_concrete_function`.

    Args:
        body: The function. A replay skips its printing, logging and warnings.
        to: `"numpy"` returns what `body` returns. `"tensor"` returns a tensor for each array.
        strict: Whether to raise `TracingError` in place of running as plain Python.
        promote: Whether to convert arrays with operations of their own, such as pandas series.
        input_signature: A `TensorSpec`, or a structure of them, for each parameter. The arguments
            are converted exactly to the specs.
        reduce_retracing: Whether to trace the sizes that vary between calls as unknown.
        maxsize: How many traces to keep, or `None` for all.

    >>> @tc.function(to="numpy")
    ... def scale(x, rate=0.5):
    ...     return np.abs(x) * rate
    >>> scale(np.array([-2.0, 4.0])), scale(np.ones(2), rate=0.5), scale.cache_info()
    (array([1., 2.]), array([0.5, 0.5]), CacheInfo(hits=1, misses=1, maxsize=128, currsize=1))
    """
    decorate = make_decorator(
        functools.partial(
            Function,
            to=to,
            strict=strict,
            promote=promote,
            input_signature=input_signature,
            reduce_retracing=reduce_retracing,
            maxsize=maxsize,
        )
    )
    return decorate if body is None else decorate(body)
