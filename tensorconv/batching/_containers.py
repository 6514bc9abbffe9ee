"""Copies of containers with other children, for keys that batching adds or removes."""

from collections.abc import Callable
from typing import Any

from tensorconv.errors import Path
from tensorconv.nest._diagnostics import make_reconstruction_error
from tensorconv.nest._handlers import RECORDS, TEMPLATES
from tensorconv.nest._registry import flatten_one_level, rebuild_mapping


def get_children(container: Any) -> dict[Any, Any] | None:
    """Return the children of `container` by key, in its own order, or `None` for a leaf."""
    if type(container) is dict:
        return container.copy()
    if (flattened := flatten_one_level(container, RECORDS)) is None:
        return None
    children = dict(zip(flattened[0].keys, flattened[1], strict=True))
    return dict.fromkeys(container.keys()) | children if flattened[0].is_mapping else children


def is_mapping(value: Any) -> bool:
    """Return whether `value` is a container whose keys can vary."""
    flattened = None if type(value) is dict else flatten_one_level(value, RECORDS)
    return type(value) is dict or (flattened is not None and flattened[0].is_mapping)


def rebuild_container(container: Any, children: dict[Any, Any], path: Path) -> Any:
    """Return a container like `container` around `children`. Only a mapping may get other keys."""
    if type(container) is dict:
        return children
    flattened = flatten_one_level(container, RECORDS | TEMPLATES)
    assert flattened is not None
    node = flattened[0]
    if node.is_mapping:
        rebuilt = rebuild_mapping(container, children)
    else:
        values = [children[key] for key in node.keys]
        rebuilt = node.handler.rebuild(node.cls, node.metadata, node.template, values)
    if rebuilt is NotImplemented:
        raise make_reconstruction_error(node.cls, path)
    return rebuilt


def update_container(
    structure: Any, path: Path, update: Callable[[dict[Any, Any]], object], depth: int = 0
) -> Any:
    """Return a copy of `structure` in which `update` has edited the children at `path`."""
    children = get_children(structure)
    assert children is not None
    if depth == len(path):
        update(children)
    else:
        children[path[depth]] = update_container(children[path[depth]], path, update, depth + 1)
    return rebuild_container(structure, children, path[:depth])
