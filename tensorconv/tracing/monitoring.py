"""Delivery of `sys.monitoring` events to the listener of the thread on which they occur."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from tensorconv.tracing.check_list import UncacheableError

LISTENERS: dict[int, Any] = {}
"""The listener of each thread whose code is being observed, by thread identifier."""

_EVENTS = sys.monitoring.events
_TOOL_IDS = 4, 3  # The identifiers that CPython has not reserved for a kind of tool.


class Listener:
    """Receives the events of one thread between `start` and `stop`."""

    _thread_id: int | None = None

    def handle_start(self, code: CodeType, frame: FrameType) -> None:
        """Handle the start of any Python function."""

    def handle_instruction(self, code: CodeType, offset: int) -> None:
        """Handle an instruction of instrumented code, before it executes."""

    def handle_call(self, code: CodeType, function: Any, first_argument: Any) -> None:
        """Handle a call that instrumented code is about to make."""

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Receive the events of the current thread."""
        _tool.acquire()
        self._thread_id = get_ident()
        LISTENERS[self._thread_id] = self

    def stop(self) -> None:
        """Receive no more events. It may be called twice, and from a handler."""
        if self._thread_id is not None:
            del LISTENERS[self._thread_id]
            self._thread_id = None
            _tool.release()


def _dispatch_start(code: CodeType, offset: int) -> None:
    if (listener := LISTENERS.get(get_ident())) is not None:
        listener.handle_start(code, sys._getframe(1))


def _dispatch_instruction(code: CodeType, offset: int) -> None:
    if (listener := LISTENERS.get(get_ident())) is not None:
        listener.handle_instruction(code, offset)


def _dispatch_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
    if (listener := LISTENERS.get(get_ident())) is not None:
        listener.handle_call(code, function, first_argument)


class _Tool:
    """A tool identifier, which is held only while some thread has a listener."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._user_count, self._id = 0, _TOOL_IDS[0]
        self._codes: list[CodeType] = []

    def acquire(self) -> None:
        with self._lock:
            if not self._user_count:
                free_ids = [one for one in _TOOL_IDS if sys.monitoring.get_tool(one) is None]
                if not free_ids:
                    raise UncacheableError("cannot be observed: sys.monitoring has no free tool ID")
                self._id = free_ids[0]
                sys.monitoring.use_tool_id(self._id, "tensorconv")
                sys.monitoring.register_callback(self._id, _EVENTS.PY_START, _dispatch_start)
                sys.monitoring.register_callback(self._id, _EVENTS.CALL, _dispatch_call)
                sys.monitoring.register_callback(
                    self._id, _EVENTS.INSTRUCTION, _dispatch_instruction
                )
                sys.monitoring.set_events(self._id, _EVENTS.PY_START)
            self._user_count += 1

    def instrument(self, code: CodeType) -> None:
        with self._lock:
            self._codes.append(code)
            sys.monitoring.set_local_events(self._id, code, _EVENTS.INSTRUCTION | _EVENTS.CALL)

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                while self._codes:
                    sys.monitoring.set_local_events(self._id, self._codes.pop(), 0)
                sys.monitoring.set_events(self._id, 0)
                sys.monitoring.free_tool_id(self._id)

    def reset_after_fork(self) -> None:
        """Stop the listeners of the threads that do not exist in the child."""
        self._lock = threading.RLock()
        for thread_id in LISTENERS.keys() - {get_ident()}:
            LISTENERS[thread_id].stop()


_tool = _Tool()
instrument_code = _tool.instrument
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tool.reset_after_fork)


@contextlib.contextmanager
def suspend_listener() -> Iterator[Any]:
    """Withhold the current thread's events during a block, and yield its listener or `None`."""
    listener = LISTENERS.pop(get_ident(), None)
    try:
        yield listener
    finally:
        if listener is not None:
            LISTENERS[get_ident()] = listener
