"""The instruction set of a guard: each check reads one value and tests it.

A guard is a list of checks. The value that check `i` reads becomes register `i`, from which later
checks read, so a guard holds no reference to the objects that it verifies.
"""

import copy
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.tensors.interception import get_replacement

ABSENT: Any = type("Absent", (), {})
"""The value of a name, an item or a cell that does not exist."""

_REPLACEMENT_TYPE: Any = type(get_replacement(np.zeros))

READS = tuple(range(12))
ROOT, CONSTANT, SELF, ITEM, INDEX, ATTRIBUTE, NAMESPACE, CLASS, CODE, CELL, FIELD, APPLY = READS
TESTS = ANY, IDENTITY, EQUAL, SAME, LENGTH, KEYS, ARRAY = tuple(range(7))


class Check(NamedTuple):
    """One step of a guard.

    Attributes:
        read: How to obtain the value from register `source` and `argument`.
        test: How to compare the value with `expected`.
    """

    read: int
    source: int
    argument: Any
    test: int = ANY
    expected: Any = None


class ArraySnapshot(NamedTuple):
    """The dtype, shape, strides and bytes of an ndarray."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: bytes


def copy_if_structured(value: Any) -> Any:
    """Return a copy of a structured dtype, whose `names` can be assigned, or else `value`."""
    is_structured = issubclass(type(value), np.dtype) and value.base.names
    return copy.deepcopy(value) if is_structured else value


def _read_array(array: Any) -> ArraySnapshot:
    return ArraySnapshot(array.dtype, array.shape, array.strides, array.tobytes("A"))


def take_snapshot(array: Any) -> ArraySnapshot:
    """Copy everything that a computation can read from `array`."""
    return _read_array(array)._replace(dtype=copy_if_structured(array.dtype))


def get_namespace(value: Any) -> Any:
    """Return the `__dict__` of a class, a module or an instance, without running user code."""
    if issubclass(type(value), type):
        return type.__dict__["__dict__"].__get__(value)
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def is_same_value(left: Any, right: Any) -> bool:
    """Tell whether two immutable values are interchangeable: `0.0` and `-0.0` are not."""
    cls = type(left)
    if left is right or cls is not type(right):
        return left is right
    if cls in (int, str, bytes):
        return bool(left == right)
    if cls is np.dtypes.VoidDType:
        return bool(left == right and left.isalignedstruct == right.isalignedstruct)
    if issubclass(cls, np.generic):
        return bool(left.dtype == right.dtype and left.tobytes() == right.tobytes())
    return repr(left) == repr(right) and (cls in (float, complex) or bool(left == right))


def _read_cell(function: Any, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except AttributeError, IndexError, TypeError, ValueError:
        return ABSENT


def apply_reader(value: Any, reader: Callable[[Any], Any]) -> Any:
    """Return `reader(value)`, or `ABSENT` if `value` has no such contents."""
    try:
        return reader(value)
    except Exception:
        return ABSENT


_READERS: dict[int, Callable[[Any, Any], Any]] = {
    SELF: lambda value, _: value,
    ITEM: lambda mapping, key: mapping.get(key, ABSENT) if type(mapping) is dict else ABSENT,
    INDEX: lambda items, index: (
        items[index] if type(items) in (list, tuple) and index < len(items) else ABSENT
    ),
    ATTRIBUTE: lambda holder, name: get_namespace(holder).get(name, ABSENT),
    NAMESPACE: lambda holder, _: get_namespace(holder),
    CLASS: lambda value, _: type(value),
    CODE: lambda function, _: getattr(function, "__code__", ABSENT),
    CELL: _read_cell,
    FIELD: lambda holder, name: getattr(holder, name, ABSENT),
    APPLY: apply_reader,
}


def read_value(check: Check, registers: Sequence[Any], roots: Sequence[Any]) -> Any:
    """Return the value that `check` tests."""
    read, source, argument, _, _ = check
    if read <= CONSTANT:
        return roots[source] if read == ROOT else argument
    holder = registers[source]
    value = ABSENT if holder is ABSENT else _READERS[read](holder, argument)
    # A thread that is recording may have substituted it for the function.
    return value.__wrapped__ if type(value) is _REPLACEMENT_TYPE else value


def passes_test(check: Check, value: Any, registers: Sequence[Any]) -> bool:
    """Tell whether `value` passes the test of `check`."""
    _, _, _, test, expected = check
    if test <= IDENTITY:
        return test == ANY or id(value) == expected
    if test == EQUAL:
        return value is expected or is_same_value(value, expected)
    if test == SAME:
        return value is registers[expected]
    if test == ARRAY:
        return type(value) is np.ndarray and _read_array(value) == expected
    if type(value) not in (list, tuple, dict, types.MappingProxyType):
        return False
    if test == LENGTH:
        return bool(len(value) == expected)
    keys = tuple(value)
    return len(keys) == len(expected) and all(map(is_same_value, keys, expected, strict=True))


def run_checks(checks: Sequence[Check], roots: Sequence[Any]) -> list[Any]:
    """Return the registers of the checks before the first one that fails."""
    registers: list[Any] = []
    for check in checks:
        value = read_value(check, registers, roots)
        if not passes_test(check, value, registers):
            break
        registers.append(value)
    return registers
