"""The errors of traversal, matching and unflattening, with the paths that no core keeps."""

import itertools
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from typing import Any, cast

from tensorconv.errors import (
    ArgumentError,
    NestingError,
    Path,
    StateError,
    StructureError,
    StructureTypeError,
    TensorconvError,
    describe,
    format_path,
    make_error,
    type_name,
)
from tensorconv.nest._comparison import NESTING, Mismatch, SameStructure, find_length_mismatch
from tensorconv.nest._expansion import FIRST_CHECKPOINT, check_expansion
from tensorconv.nest._handlers import FLAT, MAX_DEPTH, NONE_IS_NODE, TEMPLATES, Node
from tensorconv.nest._key_order import UnorderedKeys
from tensorconv.nest._record_handlers import DuplicateKeyError
from tensorconv.nest._registry import (
    BUILTIN_LEAF_TYPES,
    LEAF_HANDLER,
    ListCache,
    flatten_one_level,
    get_handler,
)

type IsLeaf = Callable[[Any], object] | None


class PathStack:
    """The open containers of a traversal in Python, and the path through them.

    Attributes:
        steps: The key of the current child of each open container, which the caller sets.
    """

    def __init__(self, mode: int = 0, is_leaf: IsLeaf = None) -> None:
        self.steps: list[Any] = []
        self._containers: dict[int, Any] = {}
        self._mode, self._is_leaf = mode, is_leaf
        self._visited_count, self._checkpoint = 0, FIRST_CHECKPOINT

    @property
    def path(self) -> Path:
        """The path of the current value."""
        return tuple(self.steps)

    def enter(self, container: Any, child_count: int = 1) -> None:
        """Open `container`. Raise if it closes a cycle or exceeds the limit on depth or size."""
        if id(container) in self._containers or len(self.steps) >= MAX_DEPTH:
            raise _make_nesting_error([*self._containers.values(), container], self.path)
        self._containers[id(container)] = container
        self.steps.append(None)
        self._visited_count += child_count
        if self._visited_count > self._checkpoint:
            ancestors = list(self._containers.values())
            check_expansion(ancestors, self._mode, self._is_leaf, self._visited_count // 128)
            self._checkpoint = 2 * self._visited_count

    def leave(self) -> None:
        """Close the innermost container."""
        self._containers.popitem()
        self.steps.pop()


def make_mutation_error() -> StateError:
    """Return the error for a container that gave different results in two reads."""
    return StateError("a container changed during traversal", ())


def make_traversal_error(
    ancestors: list[Any], remaining_counts: list[int], mode: int
) -> TensorconvError:
    """Return the error for the last of `ancestors`: unordered keys, a cycle or excessive depth.

    `remaining_counts` has the number of unvisited children of each other ancestor.
    """
    list_cache: ListCache = {}
    path = []
    for ancestor, remaining_count in zip(ancestors[:-1], remaining_counts, strict=True):
        flattened = flatten_one_level(ancestor, mode & ~TEMPLATES, list_cache)
        if flattened is None or remaining_count >= flattened[0].arity:
            return make_mutation_error()
        path.append(flattened[0].keys[-1 - remaining_count])
    flattened = flatten_one_level(ancestors[-1], mode & ~TEMPLATES, list_cache)
    if mode & FLAT and flattened and type(keys := flattened[0].metadata) is UnorderedKeys:
        return StructureTypeError(
            f"{format_path(tuple(path), 'structure')}: the keys {describe(list(keys))} have no "
            "strict order, so the leaf order is undefined; use sortable keys",
            path,
        )
    return _make_nesting_error(ancestors, tuple(path))


def locate_duplicate_key(error: DuplicateKeyError, structure: Any, mode: int) -> TensorconvError:
    """Return `error` with the path of the container in `structure` that raised it."""
    pending: list[tuple[Path, Any]] = [((), structure)]
    visited: dict[int, Any] = {}  # The reference keeps the id from being reused.
    while pending:
        path, value = pending.pop()
        if id(value) in visited or len(path) > MAX_DEPTH:
            continue
        visited[id(value)] = value
        try:
            flattened = flatten_one_level(value, mode & ~TEMPLATES)
        except DuplicateKeyError as found:
            return make_error(StructureError, "structure", path, str(found))
        if flattened is not None:
            paths = [(*path, key) for key in flattened[0].keys]
            pending += reversed(list(zip(paths, flattened[1], strict=True)))
    return error


def _make_nesting_error(ancestors: Sequence[Any], path: Path) -> TensorconvError:
    depths: dict[int, int] = {}
    for depth, container in enumerate(ancestors):
        first_depth = depths.setdefault(id(container), depth)
        if first_depth != depth:
            inner, outer = (format_path(path[:end], "structure") for end in (depth, first_depth))
            message = f"{inner}: a cycle; this {type_name(container)} is {outer} again"
            return NestingError(message, path[:depth])
    if len(ancestors) <= MAX_DEPTH:
        return make_mutation_error()
    location = format_path(path, "structure")
    message = f"{location}: nested more than {MAX_DEPTH} levels deep, with no cycle"
    return NestingError(message, path)


def check_same_structure(
    first: Any, second: Any, check_types: bool, mode: int, is_leaf: IsLeaf = None
) -> None:
    """Raise for the first difference between two structures, if there is one."""
    matcher = SameStructure(check_types, mode)
    leaf_types = BUILTIN_LEAF_TYPES[mode & NONE_IS_NODE]
    stack = PathStack(mode, is_leaf)
    # For each open pair: its remaining children, and the mismatch to report after them.
    pending: list[tuple[Iterator[tuple[Any, Any, Any]], Mismatch | None]] = []
    pairs: Iterator[tuple[Any, Any, Any]] = iter([(None, first, second)])
    mismatch = None
    while mismatch is None:
        for key, left, right in pairs:
            if type(left) in leaf_types and type(right) in leaf_types:
                continue
            if pending:
                stack.steps[-1] = key
            if is_leaf is not None and is_leaf(left):
                continue
            left_level, right_level = flatten_one_level(left, mode), flatten_one_level(right, mode)
            if left_level and right_level:
                node, children = left_level
                matched = matcher.match_children(node, *right_level)
                if isinstance(matched, Mismatch):
                    mismatch = matched
                else:
                    stack.enter(left, node.arity)
                    pending.append((pairs, find_length_mismatch(node, right_level[0])))
                    pairs = zip(node.keys, children, matched, strict=False)
                break
            if left_level or (right_level and not (is_leaf is not None and is_leaf(right))):
                nested, leaf = map(_summarize_value, (left, right) if left_level else (right, left))
                reason = (
                    f'Substructure "{nested}" is a sequence, while substructure "{leaf}" is not'
                )
                mismatch = Mismatch(NESTING, StructureError, reason)
                break
        else:
            if not pending:
                return
            pairs, mismatch = pending.pop()
            stack.leave()
    message = (
        "The two structures don't have the same nested structure.\n\n"
        f"First structure: {_summarize_value(first)}\n\n"
        f"Second structure: {_summarize_value(second)}\n\n"
        f"More specifically: {mismatch.reason}"
    )
    raise _make_located_error(mismatch.error, message, stack.path)


def _summarize_value(value: object) -> str:
    text = describe(value)
    return f"type={type_name(value)} str={text[1:-1] if type(value) is str else text}"


def _make_located_error(cls: type[TensorconvError], message: str, path: Path) -> TensorconvError:
    return cls(f"{message}\nAt: {format_path(path) or 'the top level'}", path)


def get_node_path(nodes: Sequence[Node], index: int) -> Path:
    """Return the path of `nodes[index]`."""
    steps: list[Any] = []
    pending: list[Iterator[Any]] = []  # The remaining keys of each open node.
    for parent, node in itertools.pairwise(nodes[: index + 1]):
        pending.append(iter(parent.keys))
        steps.append(None)
        for _ in range(node.leaves_before + 1):
            while (key := next(pending[-1], pending)) is pending:
                pending.pop()
                steps.pop()
            steps[-1] = key
    return tuple(steps)


def make_mismatch_error(
    nodes: Sequence[Node], mismatch: Mismatch, prefix: Path = ()
) -> TensorconvError:
    """Return the error for a structure, found at `prefix`, that does not match `nodes`."""
    path = prefix + get_node_path(nodes, mismatch.index)
    return _make_located_error(mismatch.error, mismatch.reason, path)


def make_reconstruction_error(cls: type, path: Path) -> TensorconvError:
    """Return the error for a container of class `cls` that cannot hold new items."""
    return StructureTypeError(
        f"{format_path(path, 'structure')}: cannot rebuild a {cls.__name__} with new items, "
        "through its constructor or as a copy; register the class with register_node",
        path,
    )


def make_leaf_count_error(expected: int, actual: int, is_nested: bool) -> TensorconvError:
    """Return the error for a flat sequence with too many or too few leaves."""
    if not is_nested:
        return StructureError(f"Structure is a scalar, but flat_sequence had {actual} elements", ())
    return StructureError(
        f"Could not pack sequence. Structure had {expected} elements, "
        f"but flat_sequence had {actual} elements.",
        (),
    )


def read_flat_sequence(flat_sequence: Any) -> list[Any]:
    """Return the items of the argument of `pack_sequence_as`, which must be a sequence node."""
    is_sequence = isinstance(flat_sequence, Sequence | MappingView)
    if not is_sequence or get_handler(flat_sequence) is LEAF_HANDLER:
        message = f"flat_sequence must be a sequence, got {_summarize_value(flat_sequence)}"
        raise StructureTypeError(message, ())
    return list(cast("Sequence[Any]", flat_sequence))


def check_map_call(func: object, structures: Sequence[Any], unknown: Mapping[str, Any]) -> None:
    """Raise if `func` is not callable, `structures` is empty, or there are `unknown` keywords."""
    if not callable(func):
        raise ArgumentError(f"func must be callable, got {describe(func)}", ())
    if not structures:
        raise ArgumentError("Must provide at least one structure", ())
    if unknown:
        raise ArgumentError(
            "Only valid keyword arguments are `check_types`, `expand_composites`, `is_leaf` and "
            f"`none_is_leaf`, not {describe(list(unknown))}",
            (),
        )
