"""Child matchers, which pair the children of a node with those of another container.

A core pairs two containers itself if they have the same class, keys and metadata. For every other
pair it calls a matcher, which returns the container's children in the node's order or a `Mismatch`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensorconv.errors import (
    StructureError,
    StructureKeyError,
    StructureTypeError,
    TensorconvError,
    describe,
    type_name,
)
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._handlers import COMPOSITES, NONE_IS_NODE, NamedtupleHandler, Node
from tensorconv.nest._key_order import UnorderedKeys
from tensorconv.nest._registry import flatten_one_level

NESTING, TYPE, KEYS, METADATA, LENGTH, ORDER = range(6)
PUBLIC_MODES = 0, COMPOSITES, NONE_IS_NODE, COMPOSITES | NONE_IS_NODE
"""The results of `get_mode`."""


class Mismatch:
    """The reason why a value does not match a node.

    Attributes:
        cause: One of the constants from `NESTING` to `ORDER`.
        error: The class of the exception to raise.
        reason: The message, without the path.
        index: The index of the node in its `TreeDef`, which the core sets.
        row: The index of the record, which batching sets.
    """

    def __init__(self, cause: int, error: type[TensorconvError], reason: str) -> None:
        self.cause = cause
        self.error = error
        self.reason = reason
        self.index = self.row = 0


type ChildMatcher = Callable[[Node, Any], list[Any] | Mismatch]


def is_same_node_type(left: Node, right: Node) -> bool:
    """Return whether two nodes count as one type, as all mappings do and all lists do."""
    family = left.handler.family
    return left.cls is right.cls or (family is not None and family == right.handler.family)


def get_children_by_key(keys: Sequence[Any], node: Node, children: list[Any]) -> list[Any] | None:
    """Return the `children` of `node` for `keys`, or `None` if a key is missing."""
    items = dict(zip(node.keys, children, strict=True))
    return [items[key] for key in keys] if all(key in items for key in keys) else None


def find_missing_keys(node: Node, other: Node) -> list[Any]:
    """Return the keys that `node` has and `other` lacks."""
    other_keys = set(other.keys)
    return [key for key in node.keys if key not in other_keys]


class SameStructure:
    """The matcher of `assert_same_structure`."""

    def __init__(self, check_types: bool, mode: int) -> None:
        self.check_types = check_types
        self.mode = mode

    def __call__(self, node: Node, value: Any) -> list[Any] | Mismatch:
        flattened = flatten_one_level(value, self.mode)
        if flattened is None:
            reason = f"a value of type {type_name(value)} is not a container"
            return Mismatch(NESTING, StructureError, reason)
        children = self.match_children(node, *flattened)
        if isinstance(children, Mismatch):
            return children
        return find_length_mismatch(node, flattened[0]) or children

    def match_children(self, node: Node, other: Node, children: list[Any]) -> list[Any] | Mismatch:
        """Check everything but the length, which is reported after differences in the children."""
        if self.check_types and not is_same_node_type(node, other):
            return _make_type_mismatch(node, other)
        if node.handler.has_keys and other.handler.has_keys:
            if node.arity == other.arity:
                matched = get_children_by_key(node.keys, other, children)
                if matched is not None:
                    return matched
            if self.check_types:
                reason = (
                    "The two dictionaries don't have the same set of keys. Only the first has "
                    f"{describe(find_missing_keys(node, other))}, and only the second has "
                    f"{describe(find_missing_keys(other, node))}"
                )
                return Mismatch(KEYS, StructureError, reason)
        if UnorderedKeys in (type(node.metadata), type(other.metadata)):
            reason = "Keys that have no order cannot be paired by position"
            return Mismatch(ORDER, StructureTypeError, reason)
        return _find_metadata_mismatch(node, other) or children


SAME_STRUCTURE = [
    {mode: SameStructure(check_types, mode) for mode in PUBLIC_MODES}
    for check_types in (False, True)
]
"""The matchers by `check_types`, then by mode."""

TREEDEF_MATCHER = SAME_STRUCTURE[True][COMPOSITES]
"""The matcher of `TreeDef.flatten_up_to`."""


class ShallowStructure:
    """The matcher of a shallow structure with a full one. Children are paired by key.

    Args:
        check_types: Whether the value must be of the node's type or of a subclass.
        mode: The mode bits that determine which values are nodes.
        allows_extra_keys: Whether the value may have keys that the node lacks.
        follows_tensorflow: Whether all lists are of one type, and mappings match only mappings.
        allows_position: Whether sequences whose keys differ are paired by position.
    """

    def __init__(
        self,
        check_types: bool,
        mode: int = 0,
        *,
        allows_extra_keys: bool = False,
        follows_tensorflow: bool = False,
        allows_position: bool = False,
    ) -> None:
        self.check_types = check_types
        self.mode = mode
        self.allows_extra_keys = allows_extra_keys
        self.follows_tensorflow = follows_tensorflow
        self.allows_position = allows_position

    def __call__(self, node: Node, value: Any) -> list[Any] | Mismatch:
        flattened = flatten_one_level(value, self.mode)
        if flattened is None:
            reason = (
                "If shallow structure is a sequence, input must also be a sequence. "
                f"Input has type: {value.__class__}."
            )
            return Mismatch(NESTING, StructureTypeError, reason)
        other, children = flattened
        if self.check_types and not self._accepts_type(node, other):
            return _make_type_mismatch(node, other)
        if node.arity != other.arity and not self.allows_extra_keys:
            reason = (
                "The two structures don't have the same sequence length. Input structure has "
                f"length {other.arity}, while shallow structure has length {node.arity}."
            )
            return Mismatch(LENGTH, StructureError, reason)
        if self.follows_tensorflow and node.is_mapping and node.arity and not other.is_mapping:
            reason = f"The shallow structure has keys, and the input is a {other.cls.__name__}."
            return Mismatch(KEYS, StructureError, reason)
        matched = get_children_by_key(node.keys, other, children)
        if matched is None and self.allows_position and not node.handler.has_keys:
            matched = children
        if matched is None:
            keys = describe(find_missing_keys(node, other))
            reason = f"The shallow structure has keys that are not in the input: {keys}."
            return Mismatch(KEYS, StructureError if node.is_mapping else StructureKeyError, reason)
        return _find_metadata_mismatch(node, other) or matched

    def _accepts_type(self, node: Node, other: Node) -> bool:
        if issubclass(other.cls, node.cls):
            return True
        if type(node.handler) is type(other.handler) is NamedtupleHandler:
            return (node.cls.__name__, node.keys) == (other.cls.__name__, other.keys)
        return is_same_node_type(node, other) and (
            self.follows_tensorflow or node.handler.family != "list"
        )


def find_length_mismatch(node: Node, other: Node) -> Mismatch | None:
    """Return the mismatch if two nodes have different numbers of children."""
    if node.arity == other.arity:
        return None
    reason = (
        "The two structures don't have the same number of elements. "
        f"The first has {node.arity}, and the second has {other.arity}"
    )
    return Mismatch(LENGTH, StructureError, reason)


def _make_type_mismatch(node: Node, other: Node) -> Mismatch:
    reason = (
        "The two structures don't have the same sequence type. "
        f"The first has type {node.cls.__name__}, and the second has type {other.cls.__name__}"
    )
    return Mismatch(TYPE, StructureTypeError, reason)


def _find_metadata_mismatch(node: Node, other: Node) -> Mismatch | None:
    has_metadata = node.cls is other.cls and not node.handler.has_keys
    if not has_metadata or are_equal(node.metadata, other.metadata):
        return None
    reason = (
        f"The two {node.cls.__name__} nodes don't have the same metadata. The first has "
        f"{describe(node.metadata)}, and the second has {describe(other.metadata)}"
    )
    return Mismatch(METADATA, StructureError, reason)
