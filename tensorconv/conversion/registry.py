"""The registry of conversion functions, which turn instances of user classes into tensors."""

import abc
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tensorconv._array_types import (
    Convertible,
    has_registered_converter,
    is_reserved_type,
    set_converter_types,
)
from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.errors import ArgumentTypeError, StateError, describe, type_name


class Registration:
    """One entry of the registry. `remove()` deletes it."""

    def __init__(
        self, base_types: tuple[type, ...], function: Callable[..., Any], priority: float
    ) -> None:
        self._base_types, self._function, self._priority = base_types, function, priority

    def remove(self) -> None:
        """Undo the registration. A second call does nothing."""
        with _lock:
            _set_registrations(entry for entry in REGISTRATIONS if entry is not self)


REGISTRATIONS: list[Registration] = []
"""In the order in which they are tried. Compiled modules hold this list, so it changes in place."""

_NULL_CONTEXT = contextlib.nullcontext()
_lock = threading.RLock()
_cache: weakref.WeakKeyDictionary[type, tuple[object, tuple[Registration, ...]]]
_cache = weakref.WeakKeyDictionary()
# The values whose conversion function is running. Converting one again uses the built-in rules.
_in_progress: ContextVar[tuple[Any, ...]] = ContextVar("in_progress", default=())

if hasattr(os, "register_at_fork"):
    # The child of a fork must inherit neither a half-finished update nor another thread's lock.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _set_registrations(entries: Iterable[Registration]) -> None:
    REGISTRATIONS[:] = sorted(entries, key=lambda entry: entry._priority)
    set_converter_types(tuple(base for entry in REGISTRATIONS for base in entry._base_types))


def register_converter(
    base_type: Any, function: Callable[..., Any], priority: float
) -> Registration:
    """Add a registration, after those that have the same priority."""
    base_types = base_type if isinstance(base_type, tuple) else (base_type,)
    for base in base_types:
        if not isinstance(base, type):
            raise ArgumentTypeError(f"base_type must be a class, got {describe(base)}", ())
        if is_reserved_type(base):
            reason = "Python numbers, NumPy's own types and tensors cannot be registered"
            raise ArgumentTypeError(f"base_type is {base.__name__}, but {reason}", ())
    if not callable(function):
        raise ArgumentTypeError(f"conversion_func must be callable, got {describe(function)}", ())
    if not isinstance(priority, int | float):
        raise ArgumentTypeError(f"priority must be a number, got {describe(priority)}", ())
    entry = Registration(base_types, function, priority)
    with _lock:
        _set_registrations([*REGISTRATIONS, entry])
    return entry


def find_converters(cls: type) -> tuple[Registration, ...]:
    """Return the registrations that apply to `cls`, in order."""
    if not REGISTRATIONS:
        return ()
    # The token is read first, so a result that races with a registration is cached as stale.
    token = abc.get_cache_token()
    cached_token, entries = _cache.get(cls, (None, ()))
    if cached_token != token:
        matches = [entry for entry in REGISTRATIONS.copy() if issubclass(cls, entry._base_types)]
        entries = () if is_reserved_type(cls) else tuple(matches)
        _cache[cls] = token, entries
    return entries


def bypass_converters(value: object) -> contextlib.AbstractContextManager[object]:
    """Return a context in which `value` gets the built-in conversion."""
    if not REGISTRATIONS:
        return _NULL_CONTEXT
    return set_context_var(_in_progress, (*_in_progress.get(), value))


def run_converters(
    value: Any, dtype: DType | None, name: str | None, preferred_dtype: DType | None, as_ref: bool
) -> Any:
    """Return the result of the first conversion function that accepts `value`, or `None`."""
    entries = find_converters(type(value))
    if not entries or any(value is other for other in _in_progress.get()):
        return None
    with bypass_converters(value):
        for entry in entries:
            requested_dtype, result = dtype, NotImplemented
            if dtype is None and preferred_dtype is not None:
                with contextlib.suppress(TypeError, ValueError):
                    result = entry._function(value, dtype=preferred_dtype, name=name, as_ref=as_ref)
                    requested_dtype = preferred_dtype
            if requested_dtype is dtype:
                result = entry._function(value, dtype=dtype, name=name, as_ref=as_ref)
            if result is not NotImplemented:
                _check_result(result, entry, value, requested_dtype, as_ref)
                return result
    return None


def read_registered(value: Any) -> Array | None:
    """Return the array that a conversion function gives for `value` in eager mode, or `None`."""
    if not has_registered_converter(type(value)):
        return None
    with set_context_var(GRAPH, None):
        tensor = run_converters(value, None, None, None, False)
    return None if tensor is None else tensor.numpy()


def _check_result(
    result: Any, entry: Registration, value: Any, dtype: DType | None, as_ref: bool
) -> None:
    if not isinstance(result, Convertible) or (result._is_variable and not as_ref):
        description = f"a {type_name(result)}, which is not a tensor"
    elif dtype is not None and (actual_dtype := getattr(result, "dtype", None)) != dtype:
        description = f"a tensor of dtype {actual_dtype}, but {dtype} was requested"
    else:
        return
    function = getattr(entry._function, "__qualname__", describe(entry._function))
    message = f"the conversion function {function} for {type_name(value)} returned {description}"
    raise StateError(message, ())
