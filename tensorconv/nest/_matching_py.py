"""Matching a structure against the nodes of another, or against another structure."""

from collections.abc import Sequence
from typing import Any

from tensorconv.nest import _diagnostics
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._comparison import ChildMatcher, Mismatch
from tensorconv.nest._handlers import DICT, FROZENDICT, NAMESPACE, OTHER, RECORDS
from tensorconv.nest._record_handlers import DuplicateKeyError
from tensorconv.nest._registry import LEAF_HANDLER, ListCache, get_handler
from tensorconv.nest._traversal_py import NodeFields, get_node


def _has_same_attributes(node: NodeFields, value: Any) -> bool:
    """Return whether neither `node` nor `value` has an attribute that records must agree on."""
    handler, template = node[0], node[4]
    if (ignored := handler.ignored_attributes) is None:
        return True
    if handler.has_slots or (template is not None and handler.get_attributes(template)):
        return False
    attributes = vars(value) if type(value).__dictoffset__ else ()
    return not attributes or attributes is value or all(map(ignored.__contains__, attributes))


def _match_same_class(node: NodeFields, value: Any, mode: int) -> list[Any] | None:
    """Return the children of `value`, an instance of the node's class, if it needs no matcher."""
    handler: Any = node[0]
    arity, metadata = node[2:4]
    if handler.kind == OTHER and handler.has_keys:
        return None
    if mode & RECORDS and handler.kind > FROZENDICT and not _has_same_attributes(node, value):
        return None
    if DICT <= handler.kind <= NAMESPACE:
        items = value if handler.kind == FROZENDICT else dict(handler.read_items(value))
        return [items[key] for key in metadata if key in items] if len(items) == arity else None
    children, value_metadata = handler.flatten(value)
    children = list(children)
    return children if len(children) == arity and are_equal(metadata, value_metadata) else None


def match_nodes(
    nodes: Sequence[NodeFields], structure: Any, mode: int, matcher: ChildMatcher
) -> list[Any] | Mismatch:
    """Return the values that `structure` has where `nodes` have leaves, or the mismatch."""
    values: list[Any] = []
    pending = [structure]
    list_cache: ListCache = {}
    for index, node in enumerate(nodes):
        handler, cls, arity, keys, _, leaves_before = node
        for _ in range(leaves_before):
            values.append(pending.pop())
        value: Any = pending.pop()
        children: list[Any] | Mismatch | None = None
        try:
            if (value_class := type(value)) is not cls:
                pass
            elif value_class is dict:
                if len(items := value.copy()) == arity:
                    children = [items[key] for key in keys if key in items]
            elif mode & RECORDS and issubclass(cls, list):
                if (
                    handler.kind != OTHER
                    and get_handler(value, mode, list_cache) is not LEAF_HANDLER
                ):
                    children = _match_same_class(node, value, mode)
            elif cls is tuple or cls is list:
                children = [*value]
            else:
                children = _match_same_class(node, value, mode)
            if not isinstance(children, list) or len(children) != arity:
                children = matcher(get_node(node), value)
                if isinstance(children, Mismatch):
                    children.index = index
                    return children
        except DuplicateKeyError as error:
            raise _diagnostics.locate_duplicate_key(error, structure, mode) from None
        pending += reversed(children)
    return values + pending[::-1]


def check_same_structure(first: Any, second: Any, check_types: bool, mode: int) -> None:
    """Raise for the first difference between two structures, if there is one."""
    _diagnostics.check_same_structure(first, second, check_types, mode)
