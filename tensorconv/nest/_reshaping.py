"""The functions whose result has other containers than their input."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

from tensorconv.errors import (
    ArgumentError,
    StructureError,
    StructureTypeError,
    describe,
    make_error,
)
from tensorconv.nest import _diagnostics, _nest, _treedef
from tensorconv.nest._comparison import SAME_STRUCTURE, Mismatch
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import FLAT, TEMPLATES, TRANSIENT, Node, get_mode
from tensorconv.nest._registry import BUILTIN_HANDLERS, LEAF_HANDLER, flatten_one_level, get_handler
from tensorconv.nest._shallow import TENSORFLOW_MATCHERS, match_treedef
from tensorconv.nest._treedefs import TreeDef

type Visitor = Callable[[list[Any], Any], Any]
"""A function of the path steps to a value, and of that value."""

DESCEND = object()
"""The result of a pre-order visitor for a value whose children are to be visited."""

_NO_INITIAL: Any = object()
_STR_TYPE = frozenset([str])


def rewrite_structure(
    structure: Any, pre_visit: Visitor | None, post_visit: Visitor | None = None, mode: int = 0
) -> Any:
    """Rebuild `structure` with the replacements that the visitors return.

    Args:
        structure: The structure to visit.
        pre_visit: Returns the replacement for a value, or `DESCEND`.
        post_visit: Returns the replacement for a leaf, or for a container that has been rebuilt.
        mode: The mode bits that determine which values are nodes.
    """
    stack = _diagnostics.PathStack(mode)
    steps = stack.steps
    # For each open container: its node, its keys, and its parent's remaining items and results.
    pending: list[tuple[Any, Any, Iterator[tuple[Any, Any]], list[Any]]] = []
    items: Iterator[tuple[Any, Any]] = iter([(None, structure)])
    results: list[Any] = []
    while True:
        for key, value in items:
            if steps:
                steps[-1] = key
            result = DESCEND if pre_visit is None else pre_visit(steps, value)
            if result is DESCEND:
                if (mode or _nest.is_nested(value)) and (level := _read_container(value, mode)):
                    node, keys, children = level
                    stack.enter(value, len(children))
                    pending.append((node, keys, items, results))
                    items, results = zip(keys, children, strict=False), []
                    break
                result = value if post_visit is None else post_visit(steps, value)
            results.append(result)
        else:
            if not pending:
                return results[0]
            children = results
            node, keys, items, results = pending.pop()
            stack.leave()
            if type(node) is dict:
                node.update(zip(keys, children, strict=False))
                result = node
            elif type(node) is not Node:
                result = node(children)
            else:
                result = node.handler.rebuild(node.cls, node.metadata, node.template, children)
                if result is NotImplemented:
                    raise _diagnostics.make_reconstruction_error(node.cls, stack.path)
            results.append(result if post_visit is None else post_visit(steps, result))


def _read_container(value: Any, mode: int) -> tuple[Any, Sequence[Any], list[Any]] | None:
    """Return a node, its keys and its children. For a builtin, its class or a copy is the node."""
    cls = type(value)
    if cls is list or cls is tuple:
        children = [*value]
        return cls, range(len(children)), children
    if cls is dict and _STR_TYPE.issuperset(map(type, items := value.copy())):
        keys = sorted(items)
        return items, keys, [*map(items.get, keys)]
    flattened = flatten_one_level(value, mode | TEMPLATES)
    return flattened and (flattened[0], flattened[0].keys, flattened[1])


def get_traverse_shallow_structure(
    traverse_fn: Callable[[Any], Any], structure: Any, expand_composites: bool = False
) -> Any:
    """Return a shallow structure of bools that ends where `traverse_fn` returns false.

    For a container `traverse_fn` returns whether to descend, or a container of the same kind with
    one bool per child. For a leaf it returns a bool, which replaces the leaf.

    >>> nest.get_traverse_shallow_structure(lambda x: not isinstance(x, tuple), [1, (2, 3), [4]])
    [True, False, [True]]
    """
    mode = get_mode(expand_composites)
    # By depth: the remaining flags for the children of each open container.
    child_flags: dict[int, Iterator[bool]] = {}

    def visit_value(steps: list[Any], value: Any) -> Any:
        if len(steps) in child_flags and not next(child_flags[len(steps)]):
            return False
        result = traverse_fn(value)
        is_node = get_handler(value, mode) is not LEAF_HANDLER if mode else _nest.is_nested(value)
        child_flags.pop(len(steps) + 1, None)
        if isinstance(result, bool):
            return DESCEND if result and is_node else result
        flattened = flatten_one_level(result, mode) if is_node else None
        if flattened is None or not all(isinstance(flag, bool) for flag in flattened[1]):
            reason = (
                "traverse_fn must return a bool, or for a container one level of bools, but "
                f"returned {describe(result)}"
            )
            raise make_error(StructureTypeError, "structure", steps, reason)
        node, flags = flattened
        treedef = _treedef.build_treedef(_treedef.TreeDefBase, [node], node.arity)
        match_treedef(treedef, value, TENSORFLOW_MATCHERS[True, mode, True])
        child_flags[len(steps) + 1] = iter(flags)
        return DESCEND

    return rewrite_structure(structure, visit_value, mode=mode)


def list_to_tuple(structure: Any) -> Any:
    """Return `structure` with each list replaced by a tuple.

    >>> nest.list_to_tuple({"a": [1, [2]]})
    {'a': (1, (2,))}
    """
    mode = TEMPLATES | TRANSIENT
    leaves, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, structure, mode, None)
    nodes = [
        Node(BUILTIN_HANDLERS[tuple], tuple, node.arity, None, None, node.leaves_before)
        if node.handler.family == "list"
        else node
        for node in _treedef.get_nodes(treedef)
    ]
    return _treedef.build_treedef(_treedef.TreeDefBase, nodes, len(leaves)).unflatten(leaves)


def flatten_dict_items(dictionary: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a dict that pairs the leaves of each nested key with the leaves of its value.

    >>> nest.flatten_dict_items({(1, (2, 3)): ("a", ("b", "c")), 4: ["d"]})
    {1: 'a', 2: 'b', 3: 'c', 4: ['d']}
    """
    if type(dictionary) is not dict and not isinstance(dictionary, Mapping):
        raise ArgumentError(f"expected a mapping, got {describe(dictionary)}", ())
    flat: dict[Any, Any] = {}
    for key, value in dictionary.items():
        if _nest.is_nested(key):
            keys, values = _nest.flatten(key), _nest.flatten(value)
        else:
            keys, values = [key], [value]
        if len(keys) != len(values):
            reason = f"Key had {len(keys)} elements, but value had {len(values)} elements"
            raise _make_dict_item_error(key, reason)
        for index, leaf in enumerate(keys):
            if leaf in flat:
                raise _make_dict_item_error(key, f"key {describe(leaf)} is not unique")
            flat[leaf] = values[index]
    return flat


def _make_dict_item_error(key: object, reason: str) -> StructureError:
    reason = f"Could not flatten dictionary. {reason}"
    return make_error(StructureError, "dictionary", (key,), reason)


@overload
def reduce_structure[T](
    function: Callable[[T, Any], T],
    structure: Any,
    initial: T,
    *,
    expand_composites: bool = ...,
    is_leaf: IsLeaf = ...,
    none_is_leaf: bool = ...,
) -> T: ...
@overload
def reduce_structure(
    function: Callable[[Any, Any], Any],
    structure: Any,
    *,
    expand_composites: bool = ...,
    is_leaf: IsLeaf = ...,
    none_is_leaf: bool = ...,
) -> Any: ...
def reduce_structure(
    function: Callable[[Any, Any], Any],
    structure: Any,
    initial: Any = _NO_INITIAL,
    *,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> Any:
    """Fold the leaves of `structure` from the left with `function`, in the order of `flatten`.

    Without `initial` the fold starts from the first leaf, so there must be one.

    >>> nest.reduce_structure(lambda total, x: total + x, {"w": [1, 2], "b": 3})
    6
    >>> nest.reduce_structure(max, {}, initial=0)
    0
    """
    if not callable(function):
        raise ArgumentError(f"function must be callable, got {describe(function)}", ())
    leaves = _nest.flatten(structure, expand_composites, is_leaf=is_leaf, none_is_leaf=none_is_leaf)
    if initial is not _NO_INITIAL:
        return functools.reduce(function, leaves, initial)
    if not leaves:
        raise ArgumentError("structure has no leaves, so initial is required", ())
    return functools.reduce(function, leaves)


def broadcast_prefix(
    prefix: Any,
    structure: Any,
    *,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> Any:
    """Return `structure` with each leaf replaced by the leaf of `prefix` at or above its path.

    Down to its leaves, `prefix` must match `structure` as in `assert_same_structure`.

    >>> nest.broadcast_prefix({"encoder": 0.1, "head": 1}, {"encoder": ["w", "b"], "head": ["w"]})
    {'encoder': [0.1, 0.1], 'head': [1]}
    """
    mode, base = get_mode(expand_composites, none_is_leaf), _treedef.TreeDefBase
    values, prefix_treedef = _treedef.flatten_structure(base, prefix, mode | FLAT, is_leaf)
    flat_mode = mode | FLAT | TEMPLATES | TRANSIENT
    leaves, treedef = _treedef.flatten_structure(base, structure, flat_mode, is_leaf)
    if is_leaf is not None:
        # In this copy, `prefix` cannot descend into a container that counts as a leaf.
        structure = treedef.unflatten([0] * len(leaves))
    subtrees = match_treedef(prefix_treedef, structure, SAME_STRUCTURE[True][mode])
    leaves = []
    for value, subtree in zip(values, subtrees, strict=False):
        leaves += [value] * len(
            _nest.flatten(subtree, expand_composites, none_is_leaf=none_is_leaf)
        )
    return treedef.unflatten(leaves)


def transpose_structure(outer: TreeDef, inner: TreeDef | None, structure: Any) -> Any:
    """Turn an `outer` structure of `inner` structures into an `inner` one of `outer` ones.

    With `inner=None` it is the `TreeDef` of the first inner structure. A value at a leaf of
    `inner` is moved as it is, even if it is a container.

    >>> steps = [{"loss": 0.9, "lr": 1}, {"loss": 0.5, "lr": 2}]
    >>> nest.transpose_structure(nest.treedef([0, 0]), None, steps)
    {'loss': [0.9, 0.5], 'lr': [1, 2]}
    """
    if not isinstance(outer, TreeDef):
        raise ArgumentError(f"outer must be a TreeDef, got {describe(outer)}", ())
    subtrees = outer.flatten_up_to(structure)
    if inner is None:
        if not subtrees:
            raise ArgumentError("outer has no leaves, so inner cannot be inferred", ())
        inner = _treedef.flatten_structure(TreeDef, subtrees[0], TEMPLATES | TRANSIENT, None)[1]
    elif not isinstance(inner, TreeDef):
        raise ArgumentError(f"inner must be a TreeDef or None, got {describe(inner)}", ())
    result = _nest.transpose_subtrees(outer, inner, subtrees)
    if isinstance(result, Mismatch):
        prefix = outer.paths[result.row]
        raise _diagnostics.make_mismatch_error(_treedef.get_nodes(inner), result, prefix)
    return result
