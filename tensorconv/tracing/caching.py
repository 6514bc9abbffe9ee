"""What `function` and `specialize` share: the records of a cache, its bound and statistics."""

import functools
import inspect
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from tensorconv.errors import ArgumentError, ConversionError, Path, RetracingWarning, describe
from tensorconv.nest import _diagnostics
from tensorconv.signatures.parameters import REQUIRED, Parameters
from tensorconv.tensors.conversion import relocate_error
from tensorconv.tensors.shapes import TensorSpec
from tensorconv.tracing import _cache, arguments, checks, tokens
from tensorconv.tracing.arguments import ArgumentNode, Summary
from tensorconv.tracing.check_list import format_label
from tensorconv.tracing.decorating import read_parameters
from tensorconv.tracing.defaults import snapshot_defaults
from tensorconv.tracing.guard_builder import GuardBuilder
from tensorconv.tracing.tokens import Argument

_MAX_KEYS_PER_RECORD = 1024  # A trace with unknown sizes has many keys.
_MAX_ENTRIES_PER_KEY = 64  # A miss evaluates the guard of each.
_STEADY_TRACE_COUNT = 8  # This many traces in twice as many calls are steady retracing.
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep

_NO_KEY_TOKEN = "no key"
_NO_KEY = Argument((_NO_KEY_TOKEN,))


class CacheInfo(NamedTuple):
    """The statistics of a cached function. A miss is a call that ran the body."""

    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Call:
    """A call that no entry matched.

    Attributes:
        nodes: Every value in the arguments, in the order of the key.
        unkeyed_node: The first value that has no key, if there is one.
    """

    def __init__(self, cache: CachedCallable, values: list[Any]) -> None:
        self.values = values
        before = cache._build_key(values)
        self.nodes = cache._list_nodes(values)
        self.unkeyed_node = next((node for node in self.nodes if _lacks_key(node)), None)
        after = cache._build_key(values)
        self.key, self.leaves, self.roots, _ = after or (None, [], [], False)
        self.key_hash = -1 if after is None else hash(self.key)
        # The trace is made from the nodes, so they must be what the key describes.
        if self.unkeyed_node is None and (not before or not after or before[0] != after[0]):
            raise _diagnostics.make_mutation_error()
        self.summaries = arguments.summarize_nodes(self.nodes)

    def list_root_labels(self) -> list[str]:
        """Return the expression for each root."""
        nodes = [node for node in self.nodes if node.description.root is not checks.ABSENT]
        labels = {id(node.description.root): node.label for node in nodes}
        float_labels = (node.label for node in nodes if type(node.value) is float)
        return [
            next(float_labels) if type(root) is float else labels.get(id(root), "an argument")
            for root in self.roots
        ]

    def start_guard(self, builder: GuardBuilder, body: Any) -> None:
        """Guard what the body can reach before it reads any name."""
        code = getattr(body, "__code__", None)
        builder.location = code and (code.co_filename, code.co_firstlineno)
        builder.add_roots(self.roots, self.list_root_labels())
        builder.add_constant(body, getattr(body, "__name__", "self"))
        for node in self.nodes:
            if node.description.spec is not None and node.description.spec[0].names:
                builder.add_constant(node.description.spec[0], f"{node.label}.dtype")
            if node.description.node is not None and builder.is_observed(
                type(node.value).__module__
            ):
                builder.add_constant(type(node.value), node.label)


class Record:
    """One trace or kernel, with its guard.

    Attributes:
        entries: Its entries in the table, by key.
        references: Weak references that invalidate it, and the pins that allow none.
    """

    def __init__(self, summaries: list[Summary], builder: GuardBuilder, target: Any) -> None:
        self.summaries, self.target = summaries, target
        self.guard, self.suffixes = _cache.Guard(builder.checks), builder.suffixes
        self.entries: dict[Hashable, _cache.Entry] = {}
        self.references: list[Any] = []
        self.is_valid = True

    def get_last_use(self) -> int:
        """Return the call count at its last use."""
        return max([entry.last_use for entry in self.entries.values()], default=0)

    def accepts_roots(self, roots: list[Any]) -> bool:
        """Tell whether the record is valid and its guard passes for `roots`."""
        return self.is_valid and self.guard.evaluate_checks(roots) is not None

    def find_failing_check(self, roots: list[Any]) -> int | None:
        """Return the index of the first check that fails for `roots`."""
        index = len(checks.run_checks(self.guard.checks, roots))
        return index if index < len(self.guard.checks) else None


class CachedCallable(_cache.Cache):
    """A body behind a signature cache."""

    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        body: Callable[..., Any],
        parameters: Parameters,
        maxsize: int | None,
        mode: int,
        *,
        dynamic_indices: tuple[int, ...] = (),
        detail: int = tokens.SHAPE,
        returns_tensors: bool = False,
        has_input_signature: bool = False,
    ) -> None:
        if maxsize is not None and (type(maxsize) is not int or maxsize < 0):
            raise ArgumentError(f"maxsize must be None or at least 0, got {describe(maxsize)}", ())
        functools.update_wrapper(self, body, updated=())
        options = dynamic_indices, detail, mode, returns_tensors, has_input_signature
        super().__init__(body, parameters, *options)
        self._maxsize = maxsize
        self._current_parameters = self._initial_defaults, parameters
        self._issued_warnings: set[type[Warning]] = set()
        self._create_locks()
        self.cache_clear()
        _CACHES.add(self)

    def cache_info(self) -> CacheInfo:
        """Return `hits`, `misses`, `maxsize` and `currsize`."""
        with self._table_lock:
            self._remove_invalid_records()
            return CacheInfo(self._hit_count, self._miss_count, self._maxsize, len(self._records))

    def cache_clear(self) -> None:
        """Remove every entry, and reset the statistics."""
        with self._table_lock:
            self._records: dict[Record, None] = {}
            self._invalid_records: deque[Record] = deque()
            self._table.clear()
            self._forget_recent_entry()
        self._hit_count = self._miss_count = 0
        self._recent_trace_calls: deque[int] = deque(maxlen=_STEADY_TRACE_COUNT)
        self._last_miss_reason: str | None = None
        self._last_summaries: list[Summary] | None = None

    def explain_last_miss(self) -> str | None:
        """Return the reason for the last miss, or `None` if there has been none."""
        return self._last_miss_reason

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self._parameters.function_name}>"

    def _get_current_parameters(self) -> Parameters:
        """Return `_parameters` with the defaults that the body has now."""
        snapshot, parameters = self._current_parameters
        if snapshot is not None and not snapshot.is_current():
            snapshot, current = snapshot_defaults(self._body), read_parameters(self._body)
            defaults = dict(zip(current.names, current.defaults, strict=True))
            values = tuple(defaults.get(name, REQUIRED) for name in parameters.names)
            parameters = parameters._replace(defaults=values)
            self._current_parameters = snapshot, parameters
        return parameters

    def _create_locks(self) -> None:
        self._build_lock: threading.RLock | threading.Lock = threading.RLock()
        self._table_lock = threading.Lock()

    def _get_bound_attribute(self, method: Any, name: str) -> Any:
        if name == "__signature__":
            return inspect.signature(functools.partial(self.__wrapped__, method.__self__))
        return getattr(method, name)

    def _build_key(self, values: list[Any]) -> tuple[Hashable, list[Any], list[Any], bool] | None:
        return _cache.build_key(values, self._dynamic_indices, self._detail, self._mode)

    def _list_nodes(self, values: list[Any], accepts_specs: bool = False) -> list[ArgumentNode]:
        def describe_value(path: Path, value: Any) -> Argument:
            if accepts_specs and type(value) is TensorSpec:
                return Argument(None, spec=(value.dtype, value.shape._dims, value.device))
            try:
                return tokens.describe_argument(value, self._mode) or _NO_KEY
            except ConversionError as error:
                raise relocate_error(error, self._parameters.function_name, path) from None

        nodes = []
        for index, (name, value) in enumerate(zip(self._parameters.names, values, strict=True)):
            if index in self._dynamic_indices:
                nodes.append(ArgumentNode((name,), value, Argument(("dynamic", type(value)))))
                continue
            try:
                nodes += arguments.list_nodes(name, value, describe_value)
            except Exception as error:
                if self._mode == tokens.DESCRIBE or isinstance(error, ConversionError):
                    raise
                # It has a cycle, say, or a field that is not set.
                nodes.append(ArgumentNode((name,), value, Argument((_NO_KEY_TOKEN, repr(error)))))
        return nodes

    def _iterate_records(self, call: Call) -> Iterator[Record]:
        """Yield the valid records that have the key of `call`, the newest first."""
        for entry in self._table.get(call.key_hash, ()):
            if entry.record.is_valid and entry.key == call.key:
                yield entry.record

    def _pin_objects(self, record: Record, pins: list[Any]) -> None:
        invalidate = functools.partial(_invalidate_record, weakref.ref(self), weakref.ref(record))
        for pin in {id(pin): pin for pin in pins}.values():
            try:
                record.references.append(weakref.ref(pin, invalidate))
            except TypeError:
                record.references.append(pin)

    def _add_record(self, record: Record, call: Call, pins: list[Any]) -> None:
        """Store `record` for the key of `call`, until an object in `pins` is freed."""
        if self._maxsize == 0:
            return
        self._pin_objects(record, pins)
        others = list(self._iterate_records(call))
        # These wait for contents that an array no longer has, and hold a copy of them.
        evicted = [other for other in others if _has_stale_array(other, call.roots)]
        with self._table_lock:
            self._invalid_records += evicted + others[_MAX_ENTRIES_PER_KEY - 1 :]
            self._remove_invalid_records()
            if self._maxsize is not None and len(self._records) >= self._maxsize:
                self._invalid_records.append(min(self._records, key=Record.get_last_use))
                self._remove_invalid_records()
            self._records[record] = None
        self._add_entry(record, call.key)

    def _add_entry(self, record: Record, key: Hashable) -> None:
        with self._table_lock:
            if record.is_valid and record in self._records and key not in record.entries:
                if len(record.entries) >= _MAX_KEYS_PER_RECORD:
                    self._remove_entry(record, next(iter(record.entries)))
                entry = record.entries[key] = _cache.Entry(key, record.guard, record.target, record)
                entry.last_use = self._hit_count + self._miss_count
                self._table[hash(key)] = (entry, *self._table.get(hash(key), ()))

    def _remove_entry(self, record: Record, key: Hashable) -> None:
        entry = record.entries.pop(key)
        entry.last_use = -1
        self._forget_recent_entry()
        if others := tuple(one for one in self._table.get(hash(key), ()) if one is not entry):
            self._table[hash(key)] = others
        else:
            self._table.pop(hash(key), None)

    def _remove_invalid_records(self) -> None:
        while self._invalid_records:
            record = self._invalid_records.pop()
            record.is_valid = False
            self._records.pop(record, None)
            for key in list(record.entries):
                self._remove_entry(record, key)

    def _count_miss(self, call: Call) -> None:
        """Count a call that runs the body under observation, and store why it does."""
        self._last_miss_reason = self._explain_miss(call)
        self._last_summaries = call.summaries
        self._miss_count += 1

    def _explain_miss(self, call: Call) -> str:
        if self._last_summaries is None:
            return "the first call"
        for record in self._iterate_records(call):
            index = record.find_failing_check(call.roots)
            if index is not None and not arguments.list_differences(
                record.summaries, call.summaries
            ):
                return f"{format_label(record.guard.checks, record.suffixes, index)}: changed"
        differences = arguments.list_differences(self._last_summaries, call.summaries)
        if not differences:
            return "the last trace was not kept, or an object that it used was replaced"
        return "; ".join(differences[:4]) + f"; and {len(differences) - 4} more" * (
            len(differences) > 4
        )

    def _warn_if_steady(self) -> None:
        """Count a new trace or kernel, and warn if most calls have needed one."""
        (calls := self._recent_trace_calls).append(self._hit_count + self._miss_count)
        call_count = calls[-1] - calls[0] + 1
        if len(calls) == _STEADY_TRACE_COUNT and call_count <= 2 * _STEADY_TRACE_COUNT:
            counts = f"{_STEADY_TRACE_COUNT} of its last {call_count} calls"
            self._warn_once(
                RetracingWarning,
                f"{self._parameters.function_name}() was traced in {counts} "
                f"({self._last_miss_reason}). Pass a value that varies as an array, and keep "
                "state that changes in a Variable.",
            )

    def _warn_once(self, category: type[Warning], message: str) -> None:
        if category not in self._issued_warnings:
            self._issued_warnings.add(category)
            warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def _lacks_key(node: ArgumentNode) -> bool:
    token = node.description.token
    return type(token) is tuple and token[0] is _NO_KEY_TOKEN


def _has_stale_array(record: Record, roots: list[Any]) -> bool:
    index = record.find_failing_check(roots)
    return index is not None and record.guard.checks[index].test == checks.ARRAY


def _invalidate_record(
    cache_reference: weakref.ref[CachedCallable], record_reference: weakref.ref[Record], _: object
) -> None:
    """Invalidate a record, since a pinned address may be reused. It can run at any time."""
    cache, record = cache_reference(), record_reference()
    if cache is None or record is None:
        return
    record.is_valid = False
    for entry in list(record.entries.values()):
        entry.last_use = -1
    cache._invalid_records.append(record)
    if cache._table_lock.acquire(blocking=False):
        try:
            cache._remove_invalid_records()
        finally:
            cache._table_lock.release()


_CACHES: weakref.WeakSet[CachedCallable] = weakref.WeakSet()


def _reset_locks() -> None:
    """Replace the locks that another thread may have held at the time of a fork."""
    for cache in list(_CACHES):
        cache._create_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
