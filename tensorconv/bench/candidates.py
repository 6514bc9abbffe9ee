"""Compiling the expressions of a case to timed calls, and comparing their results."""

import functools
import importlib
import os
import re
import timeit
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

import tensorconv

LIBRARIES = {
    "np": "numpy",
    "dm": "tree",
    "tf": "tensorflow.python.util.nest",
    "Image": "PIL.Image",
    **{name: name for name in ("jax", "optree", "tensorflow", "torch", "transformers", "numba")},
    **{name: name for name in ("pandas", "polars", "pyarrow", "ml_dtypes", "collections")},
    **{name: name for name in ("jaxtyping", "beartype")},
}
"""The modules that an expression may use, by the name that it uses."""

_DOTTED_NAME = re.compile(rf"(?<![\w.])({'|'.join(['tc', *LIBRARIES])})((?:\.\w+)+)")


class Candidate:
    """One expression, ready to time. Dotted names are resolved once, and not at each call.

    Raises:
        ModuleNotFoundError: The expression uses a library that is not installed.
    """

    def __init__(self, source: str, variables: dict[str, Any], tc: ModuleType) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        self.scope = {"__name__": "__main__", **variables}

        def hoist_name(match: re.Match[str]) -> str:
            root = tc if match[1] == "tc" else importlib.import_module(LIBRARIES[match[1]])
            name = match[0].replace(".", "_")
            self.scope[name] = functools.reduce(getattr, match[2].split(".")[1:], root)
            return name

        setup, _, self.expression = _DOTTED_NAME.sub(hoist_name, source).rpartition("; ")
        exec(setup, self.scope)
        self.timer = timeit.Timer(self.expression, globals=self.scope)

    def evaluate_once(self) -> Any:
        """Return the value of the expression."""
        return eval(self.expression, self.scope)


def are_results_equal(left: Any, right: Any, normalize: Callable[[Any], Any] | None) -> bool:
    """Return whether two results have the same containers, leaf values and leaf dtypes."""
    if normalize is not None:
        left, right = normalize(left), normalize(right)
    try:
        comparisons = tensorconv.nest.map_structure(_are_leaves_equal, left, right)
    except tensorconv.StructureError, tensorconv.StructureTypeError:
        return False
    return all(tensorconv.nest.flatten(comparisons))


def _are_leaves_equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    left, right = np.asarray(left), np.asarray(right)
    return bool(left.dtype == right.dtype) and np.array_equal(left, right, left.dtype.kind == "f")
