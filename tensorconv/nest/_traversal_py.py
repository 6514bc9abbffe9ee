"""The traversal that splits a structure into its leaves and its nodes."""

from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import Any

from tensorconv.errors import TensorconvError
from tensorconv.nest._diagnostics import IsLeaf, locate_duplicate_key, make_traversal_error
from tensorconv.nest._expansion import FIRST_CHECKPOINT, check_expansion
from tensorconv.nest._handlers import (
    FLAT,
    MAX_DEPTH,
    NONE_IS_NODE,
    RECORDS,
    TEMPLATES,
    TRANSIENT,
    Node,
    NodeHandler,
)
from tensorconv.nest._key_order import UnorderedKeys
from tensorconv.nest._record_handlers import DuplicateKeyError
from tensorconv.nest._registry import (
    BUILTIN_HANDLERS,
    BUILTIN_LEAF_TYPES,
    ListCache,
    read_level,
)

type NodeFields = tuple[NodeHandler, type, int, Any, Any, int]
"""The fields of a `Node` as an exact tuple, which is faster. The keys of a dict may be a list."""

type _Frame = tuple[Any, Iterator[Any], _Frame] | None
"""A linked stack: an open container, its unvisited siblings, and the frame of its parent."""

_TUPLE_HANDLER, _LIST_HANDLER, _DICT_HANDLER = (BUILTIN_HANDLERS[c] for c in (tuple, list, dict))


def get_node(fields: NodeFields) -> Node:
    """Return `fields` as a `Node`."""
    handler, cls, arity, metadata, template, leaves_before = fields
    if handler is _DICT_HANDLER and type(metadata) is list:
        metadata = tuple(metadata)
    return Node(handler, cls, arity, metadata, template, leaves_before)


def traverse_structure(
    structure: Any, mode: int, is_leaf: IsLeaf, nodes: list[NodeFields] | None = None
) -> list[Any]:
    """Return the leaves of `structure`, and append its containers to `nodes` in pre-order.

    The children of a container are read all at once, so a later change to it has no effect.
    """
    leaves: list[Any] = []
    frame: _Frame = None
    unvisited: Iterator[Any] = iter((structure,))
    leaf_types = BUILTIN_LEAF_TYPES[mode & NONE_IS_NODE] if is_leaf is None else ()
    clears_values = mode & (TEMPLATES | TRANSIENT) != TEMPLATES | TRANSIENT
    list_cache: ListCache = {}
    children: Sequence[Any]
    metadata: Any
    template: Any
    leaves_before = visited_count = depth = 0
    checkpoint = FIRST_CHECKPOINT
    while True:
        for value in unvisited:
            cls = type(value)
            if cls in leaf_types or (is_leaf is not None and is_leaf(value)):
                leaves.append(value)
                leaves_before += 1
                continue
            handler = None
            if cls is dict:
                template = value.copy()
                for key in template:
                    if type(key) is not str:
                        break
                else:
                    handler, metadata, children = _DICT_HANDLER, [*template], []
                    metadata.sort()
                    for key in metadata:
                        children.append(template[key])
                        if clears_values:
                            template[key] = None
            elif cls is tuple:
                handler, children, metadata, template = _TUPLE_HANDLER, value, None, None
            elif cls is list and not mode & RECORDS:
                handler, children, metadata, template = _LIST_HANDLER, value.copy(), None, None
            if handler is None:
                try:
                    level = read_level(value, mode, list_cache)
                except DuplicateKeyError as error:
                    raise locate_duplicate_key(error, structure, mode) from None
                if level is None:
                    leaves.append(value)
                    leaves_before += 1
                    continue
                handler, children, metadata, template = level
                cls = value.__class__
                if mode & FLAT and type(metadata) is UnorderedKeys:
                    raise _make_error((value, unvisited, frame), mode)
            frame = value, unvisited, frame
            depth += 1
            arity = len(children)
            visited_count += arity
            if depth > 16 and not _is_within_depth_limit(frame, depth):
                raise _make_error(frame, mode)
            if visited_count > checkpoint:
                ancestors = [ancestor for ancestor, _ in _list_frames(frame)]
                check_expansion(ancestors, mode, is_leaf, visited_count // 128)
                checkpoint = 2 * visited_count
            if nodes is not None:
                nodes.append((handler, cls, arity, metadata, template, leaves_before))
            leaves_before = 0
            unvisited = iter(children)
            break
        else:
            if frame is None:
                return leaves
            _, unvisited, frame = frame
            depth -= 1


def _list_frames(frame: _Frame) -> list[tuple[Any, Iterator[Any]]]:
    """Return each open container with its unvisited siblings, outermost first."""
    frames = []
    while frame is not None:
        container, siblings, frame = frame
        frames.append((container, siblings))
    return frames[::-1]


def _is_within_depth_limit(frame: _Frame, depth: int) -> bool:
    """Check the container of `frame`, at level `depth`. A cycle is detected every 16 levels."""
    if depth % 16 != 1:
        return depth <= MAX_DEPTH
    *ancestors, (container, _) = _list_frames(frame)
    return all(ancestor is not container for ancestor, _ in ancestors)


def _make_error(frame: _Frame, mode: int) -> TensorconvError:
    ancestors, siblings = zip(*_list_frames(frame), strict=True)
    return make_traversal_error(list(ancestors), list(map(length_hint, siblings[1:])), mode)
