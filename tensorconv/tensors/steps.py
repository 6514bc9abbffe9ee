"""The calls that a program consists of. A call refers to values by their slots in one list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Call(NamedTuple):
    """One call of a kernel.

    Attributes:
        arguments: The slot of each argument.
        keywords: The names of the last arguments.
        results: One slot for the result, or else one for each of its items.
        frees: The slots that no later call reads.
        written: The slots of the arrays that the kernel writes in place.
        is_static: Whether the types, shapes and dtypes of the arguments determine the results'.
        is_opaque: Whether the kernel is a registered op or accesses a variable.
    """

    kernel: Callable[..., Any]
    arguments: tuple[int, ...]
    keywords: tuple[str, ...]
    results: tuple[int, ...]
    frees: tuple[int, ...] = ()
    written: tuple[int, ...] = ()
    is_static: bool = False
    is_opaque: bool = False

    def invoke(self, values: list[Any]) -> list[Any]:
        """Call the kernel with `values` for its arguments, and return one value per result slot."""
        if self.keywords:
            count = len(values) - len(self.keywords)
            keyword_values = dict(zip(self.keywords, values[count:], strict=True))
            result = self.kernel(*values[:count], **keyword_values)
        else:
            result = self.kernel(*values)
        if len(self.results) == 1:
            return [result]
        return [result[index] for index in range(len(self.results))]


class ErrorStateKernel:
    """A kernel that runs under `np.errstate(**modes)`."""

    def __init__(self, kernel: Callable[..., Any], modes: dict[str, Any]) -> None:
        self.kernel, self.modes = kernel, modes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(**self.modes):
            return self.kernel(*args, **kwargs)


def make_list(*items: Any) -> list[Any]:
    """Build a list argument, such as that of `np.stack`."""
    return list(items)


def make_tuple(*items: Any) -> tuple[Any, ...]:
    """Build a tuple argument, such as an index."""
    return items
