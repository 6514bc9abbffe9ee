"""Suppression of the output that a traced run would repeat after the plain run."""

import builtins
import contextlib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

_muted_threads: set[int] = set()


class _MutedThreadPattern:
    """Stands for the message pattern of a warning filter, and matches on muted threads."""

    def match(self, message: str) -> bool:
        return threading.get_ident() in _muted_threads


def _is_unmuted(record: object) -> bool:
    return threading.get_ident() not in _muted_threads


class _Print:
    """Stands for `print`, and does nothing on muted threads."""

    def __init__(self) -> None:
        self.original = builtins.print

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() not in _muted_threads:
            self.original(*args, **kwargs)


def _restore_print() -> None:
    # The last muted thread removes the replacements of all of them.
    while not _muted_threads and type(replacement := vars(builtins)["print"]) is _Print:
        builtins.print = replacement.original


def _remove_warning_filter(entry: Any) -> None:
    with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


@contextlib.contextmanager
def mute_output(mutes_print: bool, loggers: Iterable[Any]) -> Iterator[None]:
    """Discard the current thread's warnings, `print` calls and records of `loggers` in a block."""
    with contextlib.ExitStack() as stack:
        stack.callback(_restore_print)
        _muted_threads.add(threading.get_ident())
        stack.callback(_muted_threads.discard, threading.get_ident())
        if mutes_print:
            builtins.print = _Print()
        for logger in loggers:
            # `addFilter` would skip a filter that another thread has added and will remove.
            logger.filters.append(_is_unmuted)
            stack.callback(logger.removeFilter, _is_unmuted)
        if sys.flags.context_aware_warnings:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        else:
            # `catch_warnings` would replace the filters of every thread.
            entry = "ignore", _MutedThreadPattern(), Warning, None, 0
            warnings.filters.insert(0, entry)  # type: ignore[attr-defined]
            stack.callback(_remove_warning_filter, entry)
        yield
