"""The context variables that determine what an op on tensors does in this thread or task."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

GRAPH: ContextVar[Any] = ContextVar("graph", default=None)
"""The graph that is being built, or `None` in eager mode."""

OBSERVERS: ContextVar[tuple[Any, ...]] = ContextVar("observers", default=())
"""The callbacks of `observe`."""


@contextlib.contextmanager
def set_context_var[T](variable: ContextVar[T], value: T) -> Iterator[T]:
    """Set `variable` to `value` for the duration of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
