"""The adapters for Python's own types, and for any class that implements an array protocol."""

import array
import datetime
import enum
import importlib
import operator
import sys
from collections import UserString, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorconv._array_types import ARRAY_PROTOCOLS, NULL_TYPE_NAMES, is_null
from tensorconv.adapters.results import (
    Adapter,
    AdapterError,
    Array,
    apply_null_mask,
    make_readonly_view,
)
from tensorconv.errors import type_name

SCALAR_TYPES = frozenset(
    [type(None), bool, int, float, complex, str, bytes]
    + [np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"]
)
"""The types that need no adapter. Converting an instance runs no code of the caller's."""

_BUILTIN_CONVERTERS: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (str, str.__str__),
    (bytes, bytes.__bytes__),
    (int, int.__index__),
    (float, float.__float__),
    (complex, complex.__complex__),
)
"""For each builtin type, the function that converts a subclass to it without calling overrides."""

TIME_ZONE_REASON = (
    "datetime64 has no time zone; convert the values to UTC and drop the time zone first"
)

_ARROW_PROTOCOLS = ("__arrow_c_array__", "__arrow_c_stream__")
_MICROSECOND = datetime.timedelta(microseconds=1)


def is_object_scalar(value: object) -> bool:
    """Return whether `value` is a `Decimal`, `Fraction`, `date`, `datetime` or `timedelta`."""
    if isinstance(value, datetime.date | datetime.timedelta):
        return not is_null(value)
    for module_name, class_name in ("decimal", "Decimal"), ("fractions", "Fraction"):
        if isinstance(value, getattr(sys.modules.get(module_name), class_name, ())):
            return True
    return False


def read_time(value: Any) -> Any:
    """Return a `date`, naive `datetime` or `timedelta` as a NumPy scalar with the same value."""
    if getattr(value, "tzinfo", None) is not None:
        raise AdapterError(TIME_ZONE_REASON)
    if hasattr(value, "to_numpy"):  # pandas' subclasses have nanoseconds.
        return value.to_numpy()
    if not isinstance(value, datetime.timedelta):
        return np.datetime64(value)
    # NumPy's constructor wraps around beyond 292,000 years.
    count = value // _MICROSECOND
    for unit, size in ("us", 1), ("ms", 1000), ("s", 1_000_000):
        if count % size == 0 and abs(count // size) < 2**63:
            return np.timedelta64(count // size, unit)  # type: ignore[call-overload]
    raise AdapterError(f"{value!r} does not fit timedelta64")


def get_buffer(value: Any) -> memoryview | None:
    """Return the buffer of `value`, or `None` if it has none."""
    try:
        return memoryview(value)
    except TypeError:
        return None


def select_adapter(cls: type) -> Adapter:
    """Return the adapter for a class that belongs to no supported library."""
    if cls.__name__ in NULL_TYPE_NAMES:
        return NULL_ADAPTER
    is_array = any(hasattr(cls, name) for name in ARRAY_PROTOCOLS)
    for base, convert in _BUILTIN_CONVERTERS:
        if issubclass(cls, base):
            return Adapter(convert, is_array=is_array)
    if cls is array.array or cls is bytearray:
        return Adapter(np.asarray, is_array=False)
    if cls is memoryview:  # NumPy reads a released one as an object.
        return Adapter(lambda value: np.asarray(memoryview(value)), is_array=False)
    if any(_has_method(cls, name) for name in _ARROW_PROTOCOLS):
        # An `__array__` beside these turns nulls into NaN, and integers with them into floats.
        adapter: Adapter = importlib.import_module("tensorconv.adapters.arrow").select_adapter(cls)
        return adapter
    if _has_method(cls, "__array__") and not _has_method(cls, "__buffer__"):
        return Adapter(_call_array_method, is_library=False)
    if cls is deque or (not is_array and _is_plain_tuple(cls)):
        return Adapter(tuple, is_array=False, is_library=False)
    return Adapter(read_object, is_array=is_array, is_library=False)


def _has_method(cls: type, name: str) -> bool:
    """Return whether instances have the method. `hasattr` also finds those of the metaclass."""
    return any(name in vars(base) for base in cls.__mro__)


def _is_plain_tuple(cls: type) -> bool:
    """Return whether instances are tuples with no attributes or overrides, like namedtuples."""
    names = "__iter__", "__len__", "__getitem__", "__getattribute__", "__getattr__", "__buffer__"
    return (
        issubclass(cls, tuple)
        and not cls.__dictoffset__
        and all(getattr(cls, name, None) is getattr(tuple, name, None) for name in names)
    )


def read_object(value: Any) -> Any:
    """Read `value` through the first protocol that it implements. A sequence is returned as is."""
    if isinstance(value, UserString):
        return value.data
    cls = value.__class__
    # The attributes of a dict may be its keys, so only its class is inspected.
    may_be_array = not isinstance(value, dict) or any(hasattr(cls, n) for n in ARRAY_PROTOCOLS)
    if may_be_array and not isinstance(value, type) and (result := _read_array(value)) is not None:
        return result
    if type(value) is not cls and hasattr(value, "__wrapped__"):
        return value.__wrapped__
    if isinstance(value, Sequence) or is_object_scalar(value) or _is_indexable(value):
        return value
    if _has_method(type(value), "__index__"):
        return operator.index(value)
    hint = ""
    if isinstance(value, Mapping):
        hint = "; convert and stack take whole structures"
    elif isinstance(value, enum.Enum):
        hint = "; pass the .value of an enum member"
    raise AdapterError(
        f"expected a number, text, a sequence or an array, got {type_name(value)}, which has no "
        f"conversion function registered{hint}"
    )


def _is_indexable(value: object) -> bool:
    if isinstance(value, type):  # An enum class is indexed by name.
        return False
    cls = type(value)
    is_sized = _has_method(cls, "__len__")
    return is_sized and _has_method(cls, "__getitem__") and not _has_method(cls, "keys")


def _call_array_method(value: Any) -> Array:
    # No `dtype` and no `copy`: a library's cast is unchecked, and many reject the keyword.
    result = value.__array__()
    if isinstance(result, np.ndarray):
        return result
    if isinstance(result, np.generic):
        return np.asarray(result)
    message = f"{type_name(value)}.__array__ returned a {type_name(result)}, not an ndarray"
    raise AdapterError(message)


def _read_array(value: Any) -> Any:
    if hasattr(value.__class__, "__array__"):
        result = _call_array_method(value)
        return make_readonly_view(result) if _has_readonly_buffer(value) else result
    if (interface := getattr(value, "__array_interface__", None)) is not None:
        result, valid_mask = np.asarray(value), interface.get("mask")
        if valid_mask is None:
            return result
        return apply_null_mask(result, ~np.broadcast_to(np.asarray(valid_mask, bool), result.shape))
    if hasattr(value, "__array_struct__"):
        return np.asarray(value)
    try:
        if (buffer := get_buffer(value)) is not None:
            return np.asarray(buffer)
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else None
    except (BufferError, NotImplementedError, RuntimeError, ValueError) as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise  # It was raised by Python code of the value's own class.
        raise AdapterError(f"NumPy cannot read this {type_name(value)}: {error}") from error


def _has_readonly_buffer(value: Any) -> bool:
    try:
        return memoryview(value).readonly
    except BufferError, TypeError, ValueError:
        return False


NULL_ADAPTER = Adapter(lambda value: None, is_array=False)
