"""Flattening, unflattening and mapping with the path of each leaf."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorconv.errors import (
    ArgumentError,
    Path,
    StructureError,
    StructureKeyError,
    describe,
    format_path,
    make_error,
)
from tensorconv.nest import _diagnostics, _nest, _treedef
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import FLAT, TEMPLATES, TRANSIENT, get_mode
from tensorconv.nest._shallow import TENSORFLOW_MATCHERS, flatten_shallow


def yield_flat_paths(
    nest: Any, expand_composites: bool = False, *, is_leaf: IsLeaf = None, none_is_leaf: bool = True
) -> Iterator[Path]:
    """Iterate over the paths of the leaves, in the order of `flatten`.

    >>> list(nest.yield_flat_paths({"a": [1, 2], "b": 3}))
    [('a', 0), ('a', 1), ('b',)]
    """
    mode = FLAT | get_mode(expand_composites, none_is_leaf)
    _, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, nest, mode, is_leaf)
    return iter(_treedef.get_leaf_paths(treedef))


def flatten_with_joined_string_paths(
    structure: Any,
    separator: str = "/",
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> list[tuple[str, Any]]:
    """Return each leaf of `structure` with its path as one string.

    >>> nest.flatten_with_joined_string_paths({"a": [1, 2], "b": 3})
    [('a/0', 1), ('a/1', 2), ('b', 3)]
    """
    if not isinstance(separator, str):
        raise ArgumentError(f"separator must be a str, got {describe(separator)}", ())
    mode = FLAT | get_mode(expand_composites, none_is_leaf)
    leaves, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, structure, mode, is_leaf)
    return list(zip(_nest.get_joined_paths(treedef, separator), leaves, strict=False))


def flatten_with_tuple_paths_up_to(
    shallow_tree: Any,
    input_tree: Any,
    check_types: bool = True,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> list[tuple[Path, Any]]:
    """Return each value of `flatten_up_to` with its path.

    >>> nest.flatten_with_tuple_paths_up_to({"a": 0}, {"a": [1, 2]})
    [(('a',), [1, 2])]
    """
    mode = get_mode(expand_composites, none_is_leaf)
    matcher = TENSORFLOW_MATCHERS[bool(check_types), mode, False]
    return flatten_shallow(shallow_tree, input_tree, matcher, is_leaf, True)


def map_structure_with_tuple_paths_up_to(
    shallow_tree: Any,
    func: Callable[..., Any],
    *inputs: Any,
    check_types: bool = True,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    **kwargs: Any,
) -> Any:
    """Map as `map_structure_up_to` does, but call `func(path, *values, **kwargs)`.

    >>> nest.map_structure_with_tuple_paths_up_to([0], lambda path, x: (path, len(x)), [[5, 6]])
    [((0,), 2)]
    """
    if kwargs and callable(func):
        func = functools.partial(func, **kwargs)
    mode = get_mode(expand_composites, none_is_leaf)
    matcher = TENSORFLOW_MATCHERS[bool(check_types), mode, False]
    return _nest.map_shallow(shallow_tree, func, inputs, matcher, is_leaf, True)


def map_structure_with_tuple_paths(func: Callable[..., Any], *structure: Any, **kwargs: Any) -> Any:
    """Call `func(path, *leaves, **kwargs)` for each leaf of the first structure.

    The keywords `check_types`, `expand_composites`, `is_leaf` and `none_is_leaf` are not passed on.

    >>> nest.map_structure_with_tuple_paths(lambda path, x: path, {"a": [1]})
    {'a': [('a', 0)]}
    """
    shallow = structure[0] if structure else None
    return map_structure_with_tuple_paths_up_to(shallow, func, *structure, **kwargs)


def map_structure_with_paths(func: Callable[..., Any], *structure: Any, **kwargs: Any) -> Any:
    """Map as `map_structure_with_tuple_paths` does, with each path joined by slashes.

    >>> nest.map_structure_with_paths(lambda path, x: f"{path}={x}", {"a": [1]})
    {'a': ['a/0=1']}
    """
    _diagnostics.check_map_call(func, structure, {})

    def call_with_joined_path(path: Path, /, *leaves: Any, **keywords: Any) -> Any:
        return func("/".join(map(str, path)), *leaves, **keywords)

    return map_structure_with_tuple_paths(call_with_joined_path, *structure, **kwargs)


def flatten_to_dict(
    structure: Any,
    separator: str = "/",
    *,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> dict[str, Any]:
    """Return a dict of the leaves of `structure`, each under its path joined by `separator`.

    Two paths that give the same key raise `StructureError`.

    >>> nest.flatten_to_dict({"layers": [{"w": 1}, {"w": 2}], "bias": 3})
    {'bias': 3, 'layers/0/w': 1, 'layers/1/w': 2}
    """
    if not isinstance(separator, str) or not separator:
        raise _make_separator_error(separator)
    mode = FLAT | get_mode(expand_composites, none_is_leaf)
    leaves, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, structure, mode, is_leaf)
    keys = _nest.get_joined_paths(treedef, separator)
    flat = dict(zip(keys, leaves))  # noqa: B905 - The keyword would double the cost of `zip`.
    if len(flat) != len(keys):
        _check_unique_keys(treedef, keys, "structure")
    return flat


def unflatten_from_dict(
    flat: Mapping[str, Any],
    separator: str = "/",
    like: Any = None,
    *,
    expand_composites: bool = False,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> Any:
    """Return the structure whose leaves are the values of `flat`: the inverse of `flatten_to_dict`.

    Without `like` the result is nested dicts with string keys. With it, the result has the
    containers of `like`, and `flat` must have exactly the keys of `flatten_to_dict(like)`.

    >>> flat = {"bias": 3, "layers/0/w": 1}
    >>> nest.unflatten_from_dict(flat)
    {'bias': 3, 'layers': {'0': {'w': 1}}}
    >>> nest.unflatten_from_dict(flat, like={"layers": [{"w": 0}], "bias": 0})
    {'layers': [{'w': 1}], 'bias': 3}
    """
    if not isinstance(separator, str) or not separator:
        raise _make_separator_error(separator)
    if type(flat) is not dict:
        if not isinstance(flat, Mapping):
            raise ArgumentError(f"flat must be a mapping, got {describe(flat)}", ())
        flat = dict(flat)  # A defaultdict must not invent a missing value.
    if like is None:
        return _split_keys(flat, separator)
    mode = TEMPLATES | TRANSIENT | get_mode(expand_composites, none_is_leaf)
    _, treedef = _treedef.flatten_structure(_treedef.TreeDefBase, like, mode, is_leaf)
    keys = _nest.get_joined_paths(treedef, separator)
    remaining = flat.copy()
    try:
        leaves = list(map(remaining.pop, keys))
    except KeyError as error:
        _check_unique_keys(treedef, keys, "like")
        path = _treedef.get_leaf_paths(treedef)[keys.index(error.args[0])]
        reason = f"key {describe(error.args[0])} is missing from flat"
        raise make_error(StructureKeyError, "like", path, reason) from None
    if remaining:
        path = (next(iter(remaining)),)
        raise make_error(StructureError, "flat", path, "like has no leaf with this key")
    return treedef.unflatten(leaves)


def _split_keys(flat: dict[str, Any], separator: str) -> dict[str, Any]:
    """Return nested dicts that have each value of `flat` at the path that its key spells."""
    root: dict[str, Any] = {}
    created = {id(root)}  # A value may be a dict too, and must not be extended.
    for key, value in flat.items():
        if not isinstance(key, str):
            raise make_error(ArgumentError, "flat", (key,), "the key must be a str")
        *parent_names, name = key.split(separator)
        parent = root
        for parent_name in parent_names:
            if parent_name not in parent:
                created.add(id(parent.setdefault(parent_name, {})))
            parent = parent[parent_name]
            if id(parent) not in created:
                break
        if id(parent) not in created or name in parent:
            reason = "this key and an earlier one make the same path both a leaf and a container"
            raise make_error(StructureError, "flat", (key,), reason)
        parent[name] = value
    return root


def _check_unique_keys(treedef: _treedef.TreeDefBase, keys: list[str], root: str) -> None:
    paths: dict[str, Path] = {}
    for key, path in zip(keys, _treedef.get_leaf_paths(treedef), strict=True):
        if key in paths:
            reason = f"its key {describe(key)} is also that of {format_path(paths[key], root)}"
            raise make_error(StructureError, root, path, reason)
        paths[key] = path


def _make_separator_error(separator: object) -> ArgumentError:
    return ArgumentError(f"separator must be a non-empty str, got {describe(separator)}", ())
