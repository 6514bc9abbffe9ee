"""A guard under construction: its checks, the values that they read, and changes to those."""

import contextlib
import itertools
import operator
import os
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorconv.tensors.interception import get_replacement
from tensorconv.tracing import checks
from tensorconv.tracing.checks import ABSENT, Check, get_namespace

type Location = tuple[str, int]

# Only code that has proved pure runs under it, so no wait for it can be circular.
_substitution_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_substitution_lock.acquire,
        after_in_parent=_substitution_lock.release,
        after_in_child=_substitution_lock.release,
    )


class UncacheableError(Exception):
    """A call cannot be replayed. `location` is the file and line of the cause, if known."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location


def format_label(guard: Sequence[Check], suffixes: Sequence[str], index: int) -> str:
    """Return the expression, such as `self.layers[0].w`, that check `index` reads."""
    parts = [suffixes[index]]
    while parts[-1][:1] in ("", ".", "[") and guard[index].read > checks.CONSTANT:
        index = guard[index].source
        parts.append(suffixes[index])
    return "".join(reversed(parts))


def _write_value(check: Check, holder: Any, value: Any) -> None:
    read, _, argument, _, _ = check
    if read == checks.CELL:
        holder.__closure__[argument].cell_contents = value
    elif read == checks.APPLY:
        argument.__self__.__set__(holder, value)  # The `__get__` of a slot.
    elif issubclass(type(holder), type):
        type.__setattr__(holder, argument, value)
    elif type(items := get_namespace(holder) if read == checks.ATTRIBUTE else holder) is not tuple:
        items[argument] = value
        if value is ABSENT:
            del items[argument]


def _write_item(container: Any, contents: list[Any], index: int) -> None:
    """Copy `contents[index]` back to the container whose native reader listed `contents`."""
    if isinstance(container, list | deque):
        base: Any = list if isinstance(container, list) else deque
        base.__setitem__(container, index, contents[index])
    else:
        mapping = container if isinstance(container, dict) else vars(container)
        dict.__setitem__(mapping, contents[index - 1], contents[index])


class CheckList:
    """Checks, each with the value that it read when it was added, its name and its source line.

    Attributes:
        registers: For the `id` of each object that was reached, the check that reads it.
        pins: The objects that are compared by address, so must not be freed unnoticed.
        arrays: The ndarrays whose bytes are compared, by register.
        location: The line that is executing, which is stored with each new check.
    """

    def __init__(self, max_check_count: int) -> None:
        self.checks: list[Check] = []
        self.values: list[Any] = []
        self.suffixes: list[str] = []
        self.locations: list[Location | None] = []
        self.registers: dict[int, int] = {}
        self.pins: list[Any] = []
        self.arrays: dict[int, Any] = {}
        self.location: Location | None = None
        self._max_check_count = max_check_count
        self._known_reads: dict[tuple[int, int, Any], int] = {}

    def get_label(self, index: int) -> str:
        """Return the expression that check `index` reads."""
        return format_label(self.checks, self.suffixes, index)

    def add_guard(
        self, guard: Sequence[Check], suffixes: Sequence[str], roots: Sequence[Any]
    ) -> None:
        """Append the checks of another guard, which holds for `roots`."""
        registers: list[int] = []
        for check, suffix in zip(guard, suffixes, strict=True):
            if check.read == checks.ROOT:
                if id(root := roots[check.source]) in self.registers:
                    registers.append(self.registers[id(root)])
                    continue
                check = check._replace(read=checks.CONSTANT, argument=root)
            elif check.read != checks.CONSTANT:
                check = check._replace(source=registers[check.source])
            if check.test == checks.SAME:
                check = check._replace(expected=registers[check.expected])
            value = checks.read_value(check, self.values, ())
            registers.append(self._append_check(check, value, suffix))
            if check.test == checks.IDENTITY:
                self.pins.append(value)
            elif check.test == checks.ARRAY:
                self.arrays[registers[-1]] = value

    def add_query(self, query: Callable[[], Any], label: str) -> None:
        """Guard the scalar that `query` returns."""
        source = self._append_check(Check(checks.CONSTANT, 0, query), query, label)
        register = self._add_read(checks.APPLY, source, operator.call)
        self._set_test(register, checks.EQUAL, self.values[register])

    def remove_test(self, register: int) -> None:
        """Accept any value in `register`."""
        self._set_test(register, checks.ANY, None)

    def remove_failing_tests(self, roots: Sequence[Any]) -> None:
        """Leave out of the guard whatever has changed since it was first read."""
        registers: list[Any] = []
        for index, check in enumerate(self.checks):
            registers.append(value := checks.read_value(check, registers, roots))
            if not checks.passes_test(check, value, registers):
                self.remove_test(index)

    def find_change(self, roots: Sequence[Any]) -> int | None:
        """Return the index of the first check whose value was modified or reassigned."""
        registers = checks.run_checks(self.checks, roots)
        for index, (check, value) in enumerate(zip(self.checks, registers, strict=False)):
            # An equal value that was assigned is another object, or depends on the arguments.
            if value is not self.values[index] and self._reads_stored_value(check):
                return index
        return None if len(registers) == len(self.checks) else len(registers)

    def revert_assignments(self, is_reverted: Callable[[Any], bool], roots: Sequence[Any]) -> None:
        """Restore each variable, attribute and item whose current value `is_reverted` accepts."""
        registers: list[Any] = []
        for check, original in zip(self.checks, self.values, strict=True):
            value = checks.read_value(check, registers, roots)
            if type(value) is dict and check.test == checks.KEYS:
                for key in [key for key, item in value.items() if is_reverted(item)]:
                    if key not in check.expected:
                        del value[key]
            elif type(value) is list and check.test == checks.LENGTH:
                value[check.expected :] = itertools.filterfalse(
                    is_reverted, value[check.expected :]
                )
            if value is not original and is_reverted(value):
                _write_value(check, registers[check.source], value := original)
                parent = self.checks[check.source]
                if check.read == checks.INDEX and parent.read == checks.APPLY:
                    _write_item(registers[parent.source], registers[check.source], check.argument)
            registers.append(value)

    @contextlib.contextmanager
    def substitute_variables(self) -> Iterator[None]:
        """During a block, bind each global or cell to the recorder's replacement for its value."""
        with contextlib.ExitStack() as stack:
            for check, value in zip(self.checks, self.values, strict=True):
                if self._reads_variable(check) and (replacement := get_replacement(value)):
                    stack.enter_context(_substitution_lock)
                    self._exchange_value(check, value, replacement)
                    stack.callback(self._exchange_value, check, value, value)
            yield

    def _reads_variable(self, check: Check) -> bool:
        if check.read == checks.ITEM:
            return self.checks[check.source].read == checks.CONSTANT
        return check.read == checks.CELL

    def _reads_stored_value(self, check: Check) -> bool:
        is_slot = check.read == checks.APPLY and type(check.argument) is types.MethodWrapperType
        return is_slot or check.read in (checks.ITEM, checks.INDEX, checks.ATTRIBUTE, checks.CELL)

    def _exchange_value(self, check: Check, expected: Any, new: Any) -> None:
        if checks.read_value(check, self.values, ()) is expected:
            _write_value(check, self.values[check.source], new)

    def _append_check(self, check: Check, value: Any, suffix: str) -> int:
        if len(self.checks) >= self._max_check_count:
            raise UncacheableError("reads so much state that checking it would not pay")
        self.checks.append(check)
        self.values.append(value)
        self.suffixes.append(suffix)
        self.locations.append(self.location)
        return len(self.checks) - 1

    def _add_read(self, read: int, source: int, argument: Any = None, suffix: str = "") -> int:
        """Return the register of a read, adding a check without a test if it is new."""
        key = read, source, argument
        if key not in self._known_reads:
            check = Check(read, source, argument)
            value = checks.read_value(check, self.values, ())
            self._known_reads[key] = self._append_check(check, value, suffix)
        return self._known_reads[key]

    def _set_test(self, register: int, test: int, expected: Any) -> None:
        self.checks[register] = Check(*self.checks[register][:3], test, expected)

    def _pin_value(self, register: int) -> None:
        self._set_test(register, checks.IDENTITY, id(self.values[register]))
        self.pins.append(self.values[register])
