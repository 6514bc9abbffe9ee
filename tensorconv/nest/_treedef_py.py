"""The operations on the nodes of a structure: comparing, unflattening and listing paths."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorconv.errors import Path
from tensorconv.nest import _diagnostics
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._comparison import TREEDEF_MATCHER, ChildMatcher, Mismatch, is_same_node_type
from tensorconv.nest._handlers import LIST, NAMEDTUPLE, TUPLE, Node
from tensorconv.nest._matching_py import match_nodes
from tensorconv.nest._traversal_py import NodeFields, get_node, traverse_structure


class TreeDefBase:
    """The nodes of a structure, in pre-order."""

    __slots__ = ("_nodes", "_num_leaves")
    _nodes: list[Node]
    _num_leaves: int

    @property
    def num_leaves(self) -> int:
        """The number of leaves."""
        return self._num_leaves

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Return a structure with these containers and with `leaves`, which is any iterable."""
        leaves = list(leaves)
        if len(leaves) != self._num_leaves:
            is_nested = bool(self._nodes)
            raise _diagnostics.make_leaf_count_error(self._num_leaves, len(leaves), is_nested)
        return unflatten_nodes(self._nodes, leaves)

    def flatten_up_to(self, structure: Any) -> list[Any]:
        """Return the values that `structure` has at the paths of the leaves."""
        values = flatten_up_to(self, structure, 0, TREEDEF_MATCHER)
        if isinstance(values, Mismatch):
            raise _diagnostics.make_mismatch_error(self._nodes, values)
        return values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeDefBase):
            return NotImplemented
        return self._get_topology() == other._get_topology() and all(
            (a.cls is b.cls or (a.handler.kind == NAMEDTUPLE and is_same_node_type(a, b)))
            and are_equal(a.metadata, b.metadata)
            for a, b in zip(self._nodes, other._nodes, strict=True)
        )

    def __hash__(self) -> int:
        # Metadata other than keys need not be hashable.
        keys = [node.metadata for node in self._nodes if node.handler.has_keys]
        return hash((self._get_topology(), *keys))

    def _get_topology(self) -> tuple[Any, ...]:
        return self._num_leaves, *[(node.arity, node.leaves_before) for node in self._nodes]


def flatten_structure[T: TreeDefBase](
    cls: type[T], structure: Any, mode: int, is_leaf: _diagnostics.IsLeaf
) -> tuple[list[Any], T]:
    """Return the leaves of `structure`, and its nodes as an instance of `cls`."""
    nodes: list[NodeFields] = []
    leaves = traverse_structure(structure, mode, is_leaf, nodes)
    return leaves, build_treedef(cls, list(map(get_node, nodes)), len(leaves))


def build_treedef[T: TreeDefBase](cls: type[T], nodes: Sequence[Node], num_leaves: int) -> T:
    """Return an instance of `cls` with `nodes`, which must form exactly one structure."""
    treedef = object.__new__(cls)
    treedef._nodes, treedef._num_leaves = list(nodes), num_leaves
    return treedef


def get_nodes(treedef: TreeDefBase) -> list[Node]:
    """Return the nodes of `treedef`."""
    return list(treedef._nodes)


def flatten_up_to(
    treedef: TreeDefBase, structure: Any, mode: int, matcher: ChildMatcher
) -> list[Any] | Mismatch:
    """Return the result of `match_nodes` for the nodes of `treedef`."""
    return match_nodes(treedef._nodes, structure, mode, matcher)


def unflatten_nodes(
    nodes: Sequence[NodeFields], leaves: list[Any], consumes_templates: bool = False
) -> Any:
    """Pop all `leaves` into new containers. `consumes_templates` reuses each dict's template."""
    built: list[Any] = []  # A stack, with the first child of the next node on top.
    leaf_count, index = len(leaves), len(nodes)  # The count of leaves that follow the next node.
    for node in nodes:
        leaf_count -= node[5]
    container: Any
    for handler, cls, arity, metadata, template, leaves_before in reversed(nodes):
        index -= 1
        if leaf_count > 8:
            built += leaves[: -leaf_count - 1 : -1]
            del leaves[-leaf_count:]
        else:
            while leaf_count:  # For a few items, this is faster than slicing.
                built.append(leaves.pop())
                leaf_count -= 1
        if cls is dict and type(template) is dict:
            container = template if consumes_templates else template.copy()
            for key in metadata:
                container[key] = built.pop()
            if len(container) != arity:
                raise _diagnostics.make_mutation_error()
        else:
            container = built[: -arity - 1 : -1]
            del built[len(built) - arity :]
            if (kind := handler.kind) == TUPLE:
                container = tuple(container)
            elif kind == NAMEDTUPLE and template is None:
                container = tuple.__new__(cls, container)
            elif kind != LIST:
                container = handler.rebuild(cls, metadata, template, container)
                if container is NotImplemented:
                    path = _diagnostics.get_node_path(list(map(get_node, nodes)), index)
                    raise _diagnostics.make_reconstruction_error(cls, path)
        built.append(container)
        leaf_count = leaves_before
    return (built or leaves)[0]


def get_leaf_paths(treedef: TreeDefBase) -> list[Path]:
    """Return the path of each leaf."""
    paths: list[Path] = []
    pending: list[Path] = [()]
    for node in treedef._nodes:
        for _ in range(node.leaves_before):
            paths.append(pending.pop())
        path = pending.pop()
        pending += [(*path, key) for key in reversed(node.keys)]
    return paths + pending[::-1]
