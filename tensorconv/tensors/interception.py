"""Records the calls that no protocol reports, such as `np.zeros(3)` and `np.array([x, y])`.

While a recorder is active, the modules have a class that returns a wrapper for such a function. It
does so only to an attribute access in that recorder's context, and outside NumPy and tensorconv.
The modules' namespaces are not changed, so other threads still get the functions themselves.
"""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from tensorconv.conversion.context import GRAPH
from tensorconv.tensors.numpy_functions import DATA_ARGUMENT_COUNTS
from tensorconv.tensors.traced_array import is_executing, is_user_frame

_MODULES = np, np.linalg, math
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_saved_classes: list[list[type]] = []  # The classes of the modules, once per active recorder.


class _Replacement:
    """Stands for a function, and compares equal to it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (graph := GRAPH.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        return graph._intercept_call(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _build_replacements() -> dict[int, _Replacement]:
    functions = [f for f in vars(math).values() if type(f) is BuiltinFunctionType]
    for module in np, np.linalg:
        members = [vars(module).get(name) for name in DATA_ARGUMENT_COUNTS]
        functions += [f for f in members if callable(f) and type(f) is not np.ufunc]
    return {id(function): _Replacement(function) for function in functions}


_REPLACEMENTS = _build_replacements()


def get_replacement(function: object) -> Callable[..., Any] | None:
    """Return the wrapper through which a recorder sees the calls of `function`, if it needs one."""
    return _REPLACEMENTS.get(id(function))


class _InterceptingModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        # Not super(): another thread may restore the class of the module at any moment.
        value = ModuleType.__getattribute__(self, name)
        if GRAPH.get() is None or (replacement := get_replacement(value)) is None:
            return value
        # C code and `from numpy import zeros` get here under other instructions.
        is_user_access = is_user_frame(sys._getframe(1)) and is_executing("LOAD_ATTR", 1)
        return replacement if is_user_access else value


@contextlib.contextmanager
def intercept_calls() -> Iterator[None]:
    """Give the modules the intercepting class for the duration of a `with` block."""
    with _lock:
        _saved_classes.append(list(map(type, _MODULES)))
        for module in _MODULES:
            module.__class__ = _InterceptingModule
    try:
        yield
    finally:
        with _lock:
            for module, cls in zip(_MODULES, _saved_classes.pop(), strict=True):
                module.__class__ = cls
