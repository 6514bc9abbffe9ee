"""The import-time check that dicts and ints have the memory layouts that `_cpython.h` assumes."""

from collections.abc import Callable
from typing import Any


def copy_value(value: Any) -> Any:
    """Return the items of a dict as a list, or an int itself. The compiled form reads in place."""
    return list(value.items()) if type(value) is dict else value


def run_self_test(copy_in_place: Callable[[Any], Any] = copy_value) -> None:
    """Raise `ImportError` if `copy_in_place` differs from `copy_value` on a sample."""
    with_deletion = {"a": 1, "b": 2, "c": 3}
    del with_deletion["b"]
    # The width of a dict's index table changes at 128 slots.
    large = {str(index): index for index in range(200)}
    for sample in {"b": 1, "a": 2}, {1: 2}, with_deletion, large, -(2**40) - 1, 2**64 - 3:
        if copy_in_place(sample) != copy_value(sample):
            raise ImportError(f"the memory layout of {type(sample).__name__} is not as compiled")
