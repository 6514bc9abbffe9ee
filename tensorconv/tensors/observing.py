"""The hook for a profiler or a gradient tape."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorconv.conversion.context import OBSERVERS, set_context_var
from tensorconv.errors import ArgumentTypeError, describe


@contextlib.contextmanager
def observe(callback: Callable[[str, tuple[Any, ...], tuple[Any, ...]], object]) -> Iterator[None]:
    """Call `callback(op_name, inputs, outputs)` after each eager op and copy between devices.

    It applies to this thread or task. The ops that a callback runs itself are not reported.

    >>> with tc.observe(lambda name, inputs, outputs: print(name, len(inputs))):
    ...     total = (tc.constant([1, 2]) * 3).sum()
    multiply 2
    sum 1
    """
    if not callable(callback):
        raise ArgumentTypeError(f"callback must be callable, got {describe(callback)}", ())
    with set_context_var(OBSERVERS, (*OBSERVERS.get(), callback)):
        yield


def notify_observers(name: str, inputs: tuple[Any, ...], result: Any) -> None:
    """Report the op `name` to the callbacks of `observe`."""
    if callbacks := OBSERVERS.get():
        outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
        with set_context_var(OBSERVERS, ()):
            for callback in callbacks:
                callback(name, inputs, outputs)
