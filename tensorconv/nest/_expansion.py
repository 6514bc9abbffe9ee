"""The limit on the number of values that a structure with shared subtrees expands to."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from tensorconv.errors import NestingError
from tensorconv.nest._handlers import TEMPLATES
from tensorconv.nest._registry import (
    BUILTIN_LEAF_TYPES,
    LEAF_HANDLER,
    ListCache,
    flatten_one_level,
    get_handler,
)

MAX_EXPANDED_SIZE = 10**9
FIRST_CHECKPOINT = 2**15
"""The number of values that a traversal in Python visits before it calls `check_expansion`."""

_SAMPLE_SIZE = 1024


def check_expansion(
    ancestors: Sequence[Any], mode: int, is_leaf: Callable[[Any], object] | None, budget: int
) -> None:
    """Raise if a container in `ancestors` expands to more than `MAX_EXPANDED_SIZE` values.

    A traversal calls this whenever its count of visited values has doubled. It computes a lower
    bound on each size, innermost ancestor first, and opens each distinct container once. Besides
    `ancestors` it opens about `budget` containers, so its cost is a fraction of the traversal's.
    """
    sizes: dict[int, tuple[Any, int]] = {}  # By id. The reference keeps the id from being reused.
    list_cache: ListCache = {}
    for ancestor in reversed(ancestors):
        pending: list[tuple[Any, list[Any] | None]] = [(ancestor, None)]
        while pending:
            value, children = pending.pop()
            if children is not None:
                counted = [sizes[key][1] for key in map(id, children) if key in sizes]
                sizes[id(value)] = value, (size := sizes[id(value)][1] + sum(counted))
                if size > MAX_EXPANDED_SIZE:
                    raise NestingError(
                        f"structure: it expands to more than {MAX_EXPANDED_SIZE:,} values, "
                        "counting a shared subtree at each occurrence",
                        (),
                    )
            elif not pending or (
                budget > 0 and id(value) not in sizes and not (is_leaf and is_leaf(value))
            ):
                arity, sample = _sample_children(value, mode, list_cache)
                sizes[id(value)] = value, arity
                budget -= 1 + len(sample) // 16 if pending else 0
                children = [child for child in sample if type(child) not in BUILTIN_LEAF_TYPES[0]]
                pending.append((value, children))
                pending += [(child, None) for child in children[: max(budget, 0)]]


def _sample_children(value: Any, mode: int, list_cache: ListCache) -> tuple[int, list[Any]]:
    """Return the number of children of `value`, and at most `_SAMPLE_SIZE` of them."""
    if get_handler(value, mode, list_cache) is LEAF_HANDLER:
        return 0, []
    if type(value) not in (list, tuple, dict):
        flattened = flatten_one_level(value, mode & ~TEMPLATES, list_cache)
        value = flattened[1] if flattened else []
    return len(value), list(islice(value.values() if type(value) is dict else value, _SAMPLE_SIZE))
