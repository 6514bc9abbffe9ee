"""Detection of changes to the default values of a decorated function."""

import functools
import inspect
import types
from typing import Any, NamedTuple


class DefaultsSnapshot(NamedTuple):
    """The `__defaults__` of `function`, and the items of its `__kwdefaults__`."""

    function: Any
    positional: tuple[Any, ...] | None
    keyword: tuple[tuple[str, Any], ...]

    def is_current(self) -> bool:
        """Tell whether `function` still has these objects as its defaults."""
        if self.function.__defaults__ is not self.positional:
            return False
        if not (current := self.function.__kwdefaults__):
            return not self.keyword
        return len(current) == len(self.keyword) and all(
            name in current and current[name] is value for name, value in self.keyword
        )


def _has_named_parameters(function: Any, body: Any) -> bool:
    """Tell whether `function`, which a call of `body` runs, names a parameter besides `self`."""
    code = function.__code__
    return bool(code.co_argcount + code.co_kwonlyargcount > (function is not body))


def snapshot_defaults(body: Any) -> DefaultsSnapshot | None:
    """Read the defaults of the Python function that a call of `body` runs, if there is one."""
    if isinstance(body, functools.partial):
        return snapshot_defaults(body.func)
    if isinstance(body, types.MethodType):
        return snapshot_defaults(body.__func__)
    function = body if inspect.isfunction(body) else type(body).__call__
    if not inspect.isfunction(function) or not _has_named_parameters(function, body):
        if hasattr(body, "__wrapped__"):
            return snapshot_defaults(inspect.unwrap(body))
        if not inspect.isfunction(function):
            return None
    keyword = tuple((function.__kwdefaults__ or {}).items())
    return DefaultsSnapshot(function, function.__defaults__, keyword)
