"""The hit path of a cached call: key, lookup, guard and replay. A miss goes to a subclass."""

import sys
import types
from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from tensorconv.conversion.context import GRAPH
from tensorconv.nest._expansion import FIRST_CHECKPOINT, check_expansion
from tensorconv.nest._handlers import COMPOSITES, MAX_DEPTH
from tensorconv.signatures._binding_py import FunctionWrapper
from tensorconv.signatures.parameters import Parameters
from tensorconv.tensors._eager_py import wrap_result
from tensorconv.tracing import checks, results, tokens
from tensorconv.tracing.defaults import snapshot_defaults
from tensorconv.tracing.monitoring import LISTENERS

NO_KEY_HASH = -1
MAX_COUNTDOWN_COUNT = 4096

_END_OF_CONTAINER = object()


def build_key(
    values: Sequence[Any],
    dynamic_indices: tuple[int, ...],
    detail: int,
    mode: int,
    max_value_count: int = sys.maxsize,
) -> tuple[Hashable, list[Any], list[Any], bool] | None:
    """Return the key, the leaves, the roots, and whether any leaf was converted.

    Return `None` if an argument has no key, or if the containers hold over `max_value_count`
    values. The values at `dynamic_indices` are keyed by their types alone.
    """
    key: list[Any] = [type(values[index]) for index in dynamic_indices]
    static_values = [value for index, value in enumerate(values) if index not in dynamic_indices]
    pending, leaves, roots = static_values[::-1], list[Any](), list[Any]()
    alias_indices, is_converted = dict[int, int](), False
    depth, value_count, checkpoint = 0, 0, FIRST_CHECKPOINT
    while pending:
        if (value := pending.pop()) is _END_OF_CONTAINER:
            depth -= 1
            continue
        try:
            description = tokens.describe_argument(value, mode)
        except Exception:
            return None  # `_handle_miss` reports it, with its path.
        if description is None:
            return None
        key.append(description.token)
        if description.spec is not None:
            dtype, shape, device = description.spec
            rank = None if shape is None or detail == tokens.DTYPE else len(shape)
            key.append((dtype, shape if detail == tokens.SHAPE else rank, device))
            leaves.append(description.leaf)
            is_converted |= description.is_converted
        if tokens.has_identity(value, description):
            key.append(alias_indices.setdefault(id(value), len(alias_indices)))
        if description.root is not checks.ABSENT:
            roots.append(description.root)
        if description.is_container:
            depth, value_count = depth + 1, value_count + len(description.children)
            if depth > MAX_DEPTH or value_count > max_value_count:
                return None
            if value_count > checkpoint:
                check_expansion([static_values], COMPOSITES, None, value_count // 128)
                checkpoint = 2 * value_count
            pending += [_END_OF_CONTAINER, *description.children[::-1]]
    return tuple(key), leaves, roots, is_converted


class Guard:
    """The checks of the state for which an entry is valid."""

    def __init__(self, guard_checks: Sequence[checks.Check]) -> None:
        self.checks = tuple(guard_checks)

    def evaluate_checks(self, roots: list[Any]) -> list[Any] | None:
        """Return the registers if every check passes, and otherwise `None`."""
        registers = checks.run_checks(self.checks, roots)
        return registers if len(registers) == len(self.checks) else None


def _wrap_output(output: Any) -> Any:
    """Convert an output of a program as the result of a plain run is converted."""
    if type(output) is np.ndarray:
        is_storable = output.dtype.isnative and output.dtype.kind != "O"
    else:
        is_storable = type(output) is not int  # An element of an array of objects.
    return wrap_result(output) if is_storable else results.convert_result(output)


class Replay:
    """A program, and the steps that build the result from its outputs.

    Args:
        float_indices: The roots that follow the leaves as inputs of the program.
        disjoint_pairs: Leaves that the program writes, each with the register of a guarded array.
            The program holds a copy of that array, so it is valid only if they do not overlap.
        required_strides: Leaves, each with the only strides for which the program is valid.
    """

    def __init__(
        self,
        program: Any,
        steps: Sequence[results.Step],
        float_indices: Sequence[int],
        disjoint_pairs: Sequence[tuple[int, int]],
        required_strides: Sequence[tuple[int, tuple[int, ...]]],
    ) -> None:
        self._program, self._steps, self._required_strides = program, steps, required_strides
        self._float_indices, self._disjoint_pairs = float_indices, disjoint_pairs

    def accepts(self, leaves: list[Any], registers: list[Any]) -> bool:
        """Tell whether the leaves satisfy `disjoint_pairs` and `required_strides`."""
        if any(leaves[index].strides != strides for index, strides in self._required_strides):
            return False
        pairs = self._disjoint_pairs
        return not any(np.may_share_memory(leaves[i], registers[j]) for i, j in pairs)

    def run(self, values: Sequence[Any], leaves: list[Any], registers: list[Any]) -> Any:
        """Return the result of a call. The first registers are its roots."""
        outputs = self._program.run(leaves + [registers[index] for index in self._float_indices])
        built: list[Any] = []
        for kind, argument, child_indices in self._steps:
            children = [built[index] for index in child_indices]
            match kind:
                case results.OUTPUT:
                    built.append(outputs[argument])
                case results.TENSOR:
                    built.append(_wrap_output(outputs[argument]))
                case results.CONSTANT:
                    built.append(argument)
                case results.REGISTER:
                    built.append(registers[argument])
                case results.TUPLE:
                    built.append(tuple(children))
                case results.LIST:
                    built.append(children)
                case results.DICT:
                    built.append(dict(zip(argument, children, strict=True)))
                case results.CALL:
                    built.append(argument(children))
                case results.ARGUMENT:
                    built.append(argument(values))
        return built[-1]


class Entry:
    """One key and one guard, with the `Replay` or the kernel that handles them.

    Attributes:
        last_use: The call count at its last hit, or -1 once it is invalid.
        record: What the subclass of `Cache` keeps with it.
    """

    def __init__(self, key: Hashable, guard: Guard, target: Any, record: Any) -> None:
        self.key, self.guard, self.target, self.record = key, guard, target, record
        self.last_use = 0


class BoundCachedMethod:
    __slots__ = ("_method",)
    __doc__ = property(lambda self: self._method.__doc__)

    # Unlike `types.MethodType`, this can bind the instance to `get_concrete_function` too.
    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._method.__func__._get_bound_attribute(self._method, name)

    def __repr__(self) -> str:
        return repr(self._method)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundCachedMethod) and bool(self._method == other._method)

    def __hash__(self) -> int:
        return hash(self._method)

    def __reduce__(self) -> Any:
        return self._method.__reduce__()


class Cache(FunctionWrapper):
    """The lookup in front of a body. A subclass handles misses and fills the table.

    Attributes:
        _table: The entries, by the hash of their keys.
        _countdowns: By key hash, how many more misses run the body without an attempt to trace.
        _default_countdown: The same for a hash that is not in `_countdowns`.
        _max_value_count: Larger arguments are treated as having no key.
    """

    _handle_miss: Callable[[list[Any]], Any]
    _get_current_parameters: Callable[[], Parameters]
    _call_nested: Callable[[list[Any]], Any]
    _call_converted: Callable[[list[Any]], Any]
    _convert_arguments: Callable[[list[Any]], list[Any]]

    def __init__(
        self,
        body: Callable[..., Any],
        parameters: Parameters,
        dynamic_indices: tuple[int, ...],
        detail: int,
        mode: int,
        returns_tensors: bool,
        has_input_signature: bool,
    ) -> None:
        super().__init__(parameters)
        self._body, self._dynamic_indices, self._detail = body, dynamic_indices, detail
        self._mode, self._returns_tensors = mode, returns_tensors
        self._has_input_signature = has_input_signature
        self._table: dict[int, tuple[Entry, ...]] = {}
        self._countdowns: dict[int, int] = {}
        self._hit_count = self._miss_count = self._default_countdown = 0
        self._max_value_count = sys.maxsize
        self._initial_defaults = snapshot_defaults(body)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parameters, defaults = self._parameters, self._initial_defaults
        if not kwargs and len(args) == parameters.positional_count == len(parameters.names):
            return self._invoke([*args])
        if defaults is not None and not defaults.is_current():
            parameters = self._get_current_parameters()
        return self._invoke(parameters.bind(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundCachedMethod(types.MethodType(self, instance))

    def _invoke(self, values: list[Any]) -> Any:
        is_in_graph = self._mode != tokens.DESCRIBE and GRAPH.get() is not None
        if is_in_graph or get_ident() in LISTENERS:
            return self._call_nested(values)
        return self._dispatch(values, self._has_input_signature)

    def _dispatch(self, values: list[Any], needs_conversion: bool) -> Any:
        options = self._dynamic_indices, self._detail, self._mode, self._max_value_count
        found = build_key(values, *options)
        key, leaves, roots, is_converted = found or (None, [], [], self._mode == tokens.PROMOTE)
        key_hash = NO_KEY_HASH if found is None else hash(key)
        for entry in self._table.get(key_hash, ()):
            is_candidate = entry.last_use >= 0 and entry.key == key
            if not is_candidate or (registers := entry.guard.evaluate_checks(roots)) is None:
                continue
            if self._mode == tokens.DESCRIBE:
                self._count_hit(entry)
                return self._parameters.call(entry.target, values, by_position=True)
            if entry.target.accepts(leaves, registers):
                self._count_hit(entry)
                return entry.target.run(values, leaves, registers)
        if needs_conversion:
            return self._dispatch(self._convert_arguments(values), False)
        if not self._count_down(key_hash):
            return self._handle_miss(values)
        if is_converted:
            return self._call_converted(values)
        result = self._parameters.call(self._body, values)
        return results.convert_result(result) if self._returns_tensors else result

    def _count_hit(self, entry: Entry) -> None:
        self._hit_count += 1
        if entry.last_use >= 0:
            entry.last_use = self._hit_count + self._miss_count

    def _count_down(self, key_hash: int) -> bool:
        """Count a miss that runs the body untraced, if `key_hash` has any of those left."""
        if not (remaining := self._countdowns.get(key_hash, self._default_countdown)):
            return False
        if len(self._countdowns) > MAX_COUNTDOWN_COUNT:
            self._countdowns.clear()
        self._countdowns[key_hash] = remaining - 1
        self._miss_count += 1
        return True

    def _forget_recent_entry(self) -> None:
        """Drop the reference that the compiled core keeps to the entry of the last hit."""
