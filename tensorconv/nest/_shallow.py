"""Shallow structures, which end above the leaves of another structure."""

from collections.abc import Callable
from typing import Any

from tensorconv.nest import _diagnostics, _nest, _treedef
from tensorconv.nest._comparison import PUBLIC_MODES, ChildMatcher, Mismatch, ShallowStructure
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import FLAT, get_mode

TENSORFLOW_MATCHERS = {
    (check_types, mode, allows_position): ShallowStructure(
        check_types, mode, follows_tensorflow=True, allows_position=allows_position
    )
    for check_types in (False, True)
    for mode in PUBLIC_MODES
    for allows_position in (False, True)
}
"""The matchers of `nest` by `check_types`, mode and `allows_position`."""


def match_treedef(
    treedef: _treedef.TreeDefBase, structure: Any, matcher: ChildMatcher
) -> list[Any]:
    """Return the values that `structure` has at the leaves of `treedef`, or raise."""
    values = _treedef.flatten_up_to(treedef, structure, 0, matcher)
    if isinstance(values, Mismatch):
        raise _diagnostics.make_mismatch_error(_treedef.get_nodes(treedef), values)
    return values


def flatten_shallow(
    shallow: Any, structure: Any, matcher: ShallowStructure, is_leaf: IsLeaf, with_paths: bool
) -> list[Any]:
    """Return the values of `structure` at the leaves of `shallow`, each after its path if asked."""
    mode = matcher.mode | FLAT
    leaves, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, shallow, mode, is_leaf)
    values = leaves if structure is shallow else match_treedef(treedef, structure, matcher)
    if with_paths:
        return list(zip(_treedef.get_leaf_paths(treedef), values, strict=False))
    return values


def assert_shallow_structure(
    shallow_tree: Any, input_tree: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Raise unless `input_tree` has the containers of `shallow_tree`, with anything below them.

    >>> nest.assert_shallow_structure({"a": 0, "b": [0, 0]}, {"a": [1, 2], "b": [3, (4, 5)]})
    """
    mode = get_mode(expand_composites)
    _, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, shallow_tree, mode, None)
    match_treedef(treedef, input_tree, TENSORFLOW_MATCHERS[bool(check_types), mode, True])


def flatten_up_to(
    shallow_tree: Any,
    input_tree: Any,
    check_types: bool = True,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> list[Any]:
    """Return the values that `input_tree` has at the paths of the leaves of `shallow_tree`.

    >>> nest.flatten_up_to([0, [0, 0]], [[1, 2], [3, (4, 5)]])
    [[1, 2], 3, (4, 5)]
    """
    mode = get_mode(expand_composites, none_is_leaf)
    matcher = TENSORFLOW_MATCHERS[bool(check_types), mode, False]
    return flatten_shallow(shallow_tree, input_tree, matcher, is_leaf, False)


def map_structure_up_to(
    shallow_tree: Any,
    func: Callable[..., Any],
    *inputs: Any,
    check_types: bool = True,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> Any:
    """Call `func` on the values that `inputs` have at the paths of the leaves of `shallow_tree`.

    >>> nest.map_structure_up_to({"a": 0, "b": 0}, len, {"a": [1, 2], "b": [3]})
    {'a': 2, 'b': 1}
    """
    mode = get_mode(expand_composites, none_is_leaf)
    matcher = TENSORFLOW_MATCHERS[bool(check_types), mode, False]
    return _nest.map_shallow(shallow_tree, func, inputs, matcher, is_leaf, False)
