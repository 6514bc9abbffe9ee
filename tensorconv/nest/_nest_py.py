"""The entry points of the functions of `nest` that are compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from tensorconv.nest import _diagnostics
from tensorconv.nest._comparison import SAME_STRUCTURE, TREEDEF_MATCHER, Mismatch, ShallowStructure
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import FLAT, NONE_IS_NODE, TEMPLATES, TRANSIENT, get_mode
from tensorconv.nest._matching_py import check_same_structure, match_nodes
from tensorconv.nest._registry import BUILTIN_LEAF_TYPES, LEAF_HANDLER, get_handler
from tensorconv.nest._traversal_py import NodeFields, traverse_structure
from tensorconv.nest._treedef_py import (
    TreeDefBase,
    flatten_structure,
    get_leaf_paths,
    get_nodes,
    unflatten_nodes,
)


class _MapOptions(TypedDict, total=False):
    check_types: bool
    expand_composites: bool
    is_leaf: IsLeaf
    none_is_leaf: bool


def is_nested(seq: object) -> bool:
    """Return whether `seq` is a container and not a leaf.

    >>> nest.is_nested({"a": 1}), nest.is_nested("text")
    (True, False)
    """
    return get_handler(seq) is not LEAF_HANDLER


def flatten(
    structure: Any,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> list[Any]:
    """Return the leaves of `structure`, with those of a mapping in sorted key order.

    A value for which `is_leaf` returns true is a leaf. With `none_is_leaf=False`, `None` is a
    container with no children.

    >>> nest.flatten({"b": [1, (2, 3)], "a": None})
    [None, 1, 2, 3]
    >>> nest.flatten({"b": [1, (2, 3)], "a": None}, none_is_leaf=False)
    [1, 2, 3]
    """
    return traverse_structure(structure, FLAT | get_mode(expand_composites, none_is_leaf), is_leaf)


def flatten_with_tuple_paths(
    structure: Any,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> list[tuple[tuple[Any, ...], Any]]:
    """Return each leaf of `structure` with its path of keys, indices and field names.

    >>> nest.flatten_with_tuple_paths({"a": [1, 2], "b": 3})
    [(('a', 0), 1), (('a', 1), 2), (('b',), 3)]
    """
    mode = FLAT | get_mode(expand_composites, none_is_leaf)
    leaves, treedef = flatten_structure(TreeDefBase, structure, mode, is_leaf)
    return list(zip(get_leaf_paths(treedef), leaves, strict=True))


def pack_sequence_as(
    structure: Any,
    flat_sequence: Sequence[Any],
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> Any:
    """Return `structure` with the items of `flat_sequence` as leaves: the inverse of `flatten`.

    >>> nest.pack_sequence_as({"b": [0, 0], "a": 0}, [1, 2, 3])
    {'b': [2, 3], 'a': 1}
    """
    is_list = type(flat_sequence) is list
    leaves = [*flat_sequence] if is_list else _diagnostics.read_flat_sequence(flat_sequence)
    nodes: list[NodeFields] = []
    mode = FLAT | TEMPLATES | TRANSIENT | get_mode(expand_composites, none_is_leaf)
    leaf_count = len(traverse_structure(structure, mode, is_leaf, nodes))
    if len(leaves) != leaf_count:
        raise _diagnostics.make_leaf_count_error(leaf_count, len(leaves), bool(nodes))
    return unflatten_nodes(nodes, leaves, True)


@overload
def map_structure[K](
    func: Callable[..., Any], first: dict[K, Any], /, *others: Any, **options: Unpack[_MapOptions]
) -> dict[K, Any]: ...
@overload
def map_structure(
    func: Callable[..., Any], first: list[Any], /, *others: Any, **options: Unpack[_MapOptions]
) -> list[Any]: ...
@overload
def map_structure[R: NamedTuple](
    func: Callable[..., Any], first: R, /, *others: Any, **options: Unpack[_MapOptions]
) -> R: ...
@overload
def map_structure(
    func: Callable[..., Any], first: Any, /, *others: Any, **options: Unpack[_MapOptions]
) -> Any: ...
def map_structure(
    func: Callable[..., Any],
    *structure: Any,
    check_types: bool = True,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    **unknown: Any,
) -> Any:
    """Call `func` on the corresponding leaves of the structures, and return a structure of results.

    The result has the containers of the first structure. All must pass `assert_same_structure`,
    which is checked before any call. Where `is_leaf` is true for a value in the first structure,
    the others may hold anything.

    >>> nest.map_structure(lambda x, y: x + y, {"w": 1, "b": [2]}, {"b": [20], "w": 10})
    {'w': 11, 'b': [22]}
    """
    if not callable(func) or not structure or unknown:
        _diagnostics.check_map_call(func, structure, unknown)
    mode = get_mode(expand_composites, none_is_leaf)
    nodes: list[NodeFields] = []
    columns = [traverse_structure(structure[0], mode | TEMPLATES | TRANSIENT, is_leaf, nodes)]
    for other in structure[1:]:
        values = match_nodes(nodes, other, mode, SAME_STRUCTURE[bool(check_types)][mode])
        if isinstance(values, Mismatch) or not _are_leaves(values, columns[0], mode, is_leaf):
            _diagnostics.check_same_structure(structure[0], other, check_types, mode, is_leaf)
            raise _diagnostics.make_mutation_error()
        columns.append(values)
    return unflatten_nodes(nodes, _apply_to_rows(func, columns), True)


def _are_leaves(values: list[Any], first_leaves: list[Any], mode: int, is_leaf: IsLeaf) -> bool:
    leaf_types = BUILTIN_LEAF_TYPES[mode & NONE_IS_NODE]
    return all(
        type(value) in leaf_types
        or get_handler(value, mode) is LEAF_HANDLER
        or (is_leaf is not None and (is_leaf(first_leaf) or is_leaf(value)))
        for value, first_leaf in zip(values, first_leaves, strict=True)
    )


def assert_same_structure(
    nest1: Any, nest2: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Raise unless `nest1` and `nest2` have the same containers, keys and lengths.

    Containers of different types raise `TypeError`, and any other difference raises `ValueError`.
    With `check_types=False` types are not compared, and mappings with other keys pair by position.

    >>> nest.assert_same_structure({"a": (1, 2)}, {"a": ("x", None)})
    """
    check_same_structure(nest1, nest2, bool(check_types), get_mode(expand_composites))


def get_joined_paths(treedef: TreeDefBase, separator: str) -> list[str]:
    """Return the path of each leaf as one string, with `separator` between the steps."""
    return [separator.join(map(str, path)) for path in get_leaf_paths(treedef)]


def transpose_subtrees(outer: TreeDefBase, inner: TreeDefBase, subtrees: list[Any]) -> Any:
    """Return `inner` with an `outer` structure at each leaf, or the `Mismatch` of a subtree."""
    inner_nodes = get_nodes(inner)
    columns: list[list[Any]] = [[] for _ in range(inner.num_leaves)]
    for row, subtree in enumerate(subtrees):
        values = match_nodes(inner_nodes, subtree, 0, TREEDEF_MATCHER)
        if isinstance(values, Mismatch):
            values.row = row
            return values
        for column, value in zip(columns, values, strict=True):
            column.append(value)
    return inner.unflatten([outer.unflatten(column) for column in columns])


def map_shallow(
    shallow: Any,
    func: Callable[..., Any],
    structures: Sequence[Any],
    matcher: ShallowStructure,
    is_leaf: IsLeaf,
    with_paths: bool,
) -> Any:
    """Map `func` over the values of `structures` at the leaves of `shallow`."""
    _diagnostics.check_map_call(func, structures, {})
    mode = matcher.mode | TEMPLATES | TRANSIENT
    leaves, treedef = flatten_structure(TreeDefBase, shallow, mode, is_leaf)
    nodes = get_nodes(treedef)
    columns: list[list[Any]] = [get_leaf_paths(treedef)] if with_paths else []
    for structure in structures:
        values = leaves if structure is shallow else match_nodes(nodes, structure, 0, matcher)
        if isinstance(values, Mismatch):
            raise _diagnostics.make_mismatch_error(nodes, values)
        columns.append(values)
    return unflatten_nodes(nodes, _apply_to_rows(func, columns), True)


def _apply_to_rows(func: Callable[..., Any], columns: Sequence[list[Any]]) -> list[Any]:
    """Return the result of `func` for each row of `columns`, which have equal lengths."""
    # `map` would mistake a StopIteration from `func` for the end of the input.
    if len(columns) == 1:
        return [func(value) for value in columns[0]]
    return [func(*row) for row in zip(*columns, strict=True)]
