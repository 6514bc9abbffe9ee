"""The description of a corpus program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type Array = Any
"""An ndarray. NumPy's annotations give `Any` for most operations on one of unknown dtype."""


class Program(NamedTuple):
    """A function, and how to call it.

    Attributes:
        make_arguments: Returns the arguments for a random generator and a problem size.
        small_size: The size at which NumPy's overhead per call dominates.
        large_size: A size at which arithmetic dominates, or 0 if the program has none.
        fallback_reason: Why the function cannot be replayed, or "" if it can.
    """

    function: Callable[..., Any]
    make_arguments: Callable[[np.random.Generator, int], tuple[Any, ...]]
    small_size: int
    large_size: int = 0
    fallback_reason: str = ""
