"""Nested structures, under the names that dm-tree uses: `from tensorconv import tree`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorconv import nest
from tensorconv.errors import Path, StateError, StructureTypeError, type_name
from tensorconv.nest import _diagnostics, _nest
from tensorconv.nest._comparison import ShallowStructure
from tensorconv.nest._handlers import TEMPLATES
from tensorconv.nest._registry import flatten_one_level
from tensorconv.nest._reshaping import DESCEND, Visitor, rewrite_structure
from tensorconv.nest._shallow import flatten_shallow

__all__ = [
    "MAP_TO_NONE",
    "Structure",
    "StructureKV",
    "assert_same_structure",
    "flatten",
    "flatten_up_to",
    "flatten_with_path",
    "flatten_with_path_up_to",
    "install",
    "is_nested",
    "map_structure",
    "map_structure_up_to",
    "map_structure_with_path",
    "map_structure_with_path_up_to",
    "traverse",
    "traverse_with_path",
    "unflatten_as",
]

__version__ = "0.1.10"
"""The release of dm-tree whose interface this module implements."""

type StructureKV[K, V] = Sequence[StructureKV[K, V]] | Mapping[K, StructureKV[K, V]] | V
type Structure[V] = StructureKV[str, V]

MAP_TO_NONE = object()
"""The result of the function passed to `traverse` that replaces a value with `None`."""

_MATCHERS = ShallowStructure(False), ShallowStructure(True)
_SELECTING_MATCHER = ShallowStructure(False, allows_extra_keys=True)

flatten = nest.flatten
flatten_with_path = nest.flatten_with_tuple_paths
map_structure = nest.map_structure
unflatten_as = nest.pack_sequence_as


def install() -> None:
    """Make `import tree` return this module, for code that you cannot edit.

    Call it before that code is imported. It raises `RuntimeError` if another `tree` already is.
    """
    module = sys.modules[__name__]
    if sys.modules.setdefault("tree", module) is not module:
        raise StateError("another `tree` is already imported; call tree.install() earlier", ())


def is_nested(structure: object) -> bool:
    """Return whether `structure` is a container and not a leaf.

    >>> tree.is_nested([]), tree.is_nested({1, 2})
    (True, False)
    """
    return nest.is_nested(structure)


def assert_same_structure(a: Any, b: Any, check_types: bool = True) -> None:
    """Raise unless two structures have the same containers, keys and lengths.

    >>> tree.assert_same_structure([1, (2,)], ("x", ["y"]), check_types=False)
    """
    nest.assert_same_structure(a, b, check_types)


def flatten_up_to(
    shallow_structure: Any, input_structure: Any, check_types: bool = True
) -> list[Any]:
    """Return the values that `input_structure` has at the leaves of `shallow_structure`.

    >>> tree.flatten_up_to([0, 0], [[1, 2], 3])
    [[1, 2], 3]
    """
    return flatten_shallow(
        shallow_structure, input_structure, _MATCHERS[bool(check_types)], None, False
    )


def flatten_with_path_up_to(
    shallow_structure: Any, input_structure: Any, check_types: bool = True
) -> list[tuple[Path, Any]]:
    """Return each value of `flatten_up_to` with its path.

    >>> tree.flatten_with_path_up_to([0, 0], [[1, 2], 3])
    [((0,), [1, 2]), ((1,), 3)]
    """
    return flatten_shallow(
        shallow_structure, input_structure, _MATCHERS[bool(check_types)], None, True
    )


def map_structure_up_to(
    shallow_structure: Any, func: Callable[..., Any], *structures: Any, **kwargs: Any
) -> Any:
    """Call `func` on the values of `structures` that `shallow_structure` selects.

    The structures may hold more, and their types are not compared. Of the keywords only `is_leaf`
    has an effect.

    >>> tree.map_structure_up_to({"a": 0}, len, {"a": [1, 2], "b": [3]})
    {'a': 2}
    """
    return _nest.map_shallow(
        shallow_structure, func, structures, _SELECTING_MATCHER, kwargs.get("is_leaf"), False
    )


def map_structure_with_path_up_to(
    shallow_structure: Any, func: Callable[..., Any], *structures: Any, **kwargs: Any
) -> Any:
    """Map as `map_structure_up_to` does, but call `func(path, *values)`.

    >>> tree.map_structure_with_path_up_to([0], lambda path, x: (path, x), [[1, 2], 3])
    [((0,), [1, 2])]
    """
    return _nest.map_shallow(
        shallow_structure, func, structures, _SELECTING_MATCHER, kwargs.get("is_leaf"), True
    )


def map_structure_with_path(func: Callable[..., Any], *structures: Any, **kwargs: Any) -> Any:
    """Call `func(path, *leaves)` for each leaf of the first structure.

    The others must have the same keys and lengths, but their types are not compared.

    >>> tree.map_structure_with_path(lambda path, x: (path, x), {"a": [7]})
    {'a': [(('a', 0), 7)]}
    """
    shallow = structures[0] if structures else None
    return _nest.map_shallow(
        shallow, func, structures, _MATCHERS[False], kwargs.get("is_leaf"), True
    )


def traverse(fn: Callable[[Any], Any], structure: Any, top_down: bool = True) -> Any:
    """Call `fn` on every container and leaf, and replace each with the result.

    `None` keeps the value, and `MAP_TO_NONE` replaces it by `None`. With `top_down`, the
    children of a replaced value are not visited. Otherwise `fn` receives rebuilt containers.

    >>> tree.traverse(lambda x: sum(x) if isinstance(x, tuple) else None, [(1, 2), [3]])
    [3, [3]]
    """
    return _traverse_structure(lambda steps, value: fn(value), structure, top_down)


def traverse_with_path(
    fn: Callable[[Path, Any], Any], structure: Any, top_down: bool = True
) -> Any:
    """Traverse as `traverse` does, but call `fn(path, value)`.

    >>> tree.traverse_with_path(lambda path, x: "cut" if len(path) == 2 else None, [[1], 2])
    [['cut'], 2]
    """
    return _traverse_structure(lambda steps, value: fn(tuple(steps), value), structure, top_down)


def _traverse_structure(fn: Visitor, structure: Any, top_down: bool) -> Any:
    def visit_value(steps: list[Any], value: Any) -> Any:
        result = fn(steps, value)
        if result is None:
            return DESCEND if top_down else value
        return None if result is MAP_TO_NONE else result

    return (
        rewrite_structure(structure, visit_value)
        if top_down
        else rewrite_structure(structure, None, visit_value)
    )


def _sequence_like(instance: Any, args: Iterable[Any]) -> Any:
    """Return a container like `instance` with the children `args`. Keras calls it."""
    flattened = flatten_one_level(instance, TEMPLATES)
    if flattened is None:
        raise StructureTypeError(f"expected a container, got a {type_name(instance)}", ())
    node, children = flattened[0], list(args)
    if len(children) != node.arity and (node.handler.has_keys or node.handler.fields is not None):
        raise _diagnostics.make_leaf_count_error(node.arity, len(children), True)
    result = node.handler.rebuild(node.cls, node.metadata, node.template, children)
    if result is NotImplemented:
        raise _diagnostics.make_reconstruction_error(node.cls, ())
    return result
