"""The arguments of a call that missed, as a list of nodes: to name, compare and substitute them."""

import enum
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from typing import Any, NamedTuple

from tensorconv.errors import Path, describe, format_path, type_name
from tensorconv.nest import _diagnostics
from tensorconv.nest._attributes import get_attributes, set_attributes
from tensorconv.nest._handlers import COMPOSITES
from tensorconv.tensors.base import Operand
from tensorconv.tracing import purity
from tensorconv.tracing.checks import get_namespace, is_same_value
from tensorconv.tracing.tokens import Argument, ArraySpec, has_identity


class ArgumentNode(NamedTuple):
    """One value in a structure. Its path starts with the name of the parameter."""

    path: Path
    value: Any
    description: Argument

    @property
    def label(self) -> str:
        """The expression for the value, such as `batch['x']`."""
        return format_path(self.path[1:], self.path[0])


class Summary(NamedTuple):
    """What the cache remembers of a node. It does not keep the value alive."""

    label: str
    token: Any
    spec: ArraySpec | None
    text: str


def get_child_keys(description: Argument) -> Sequence[Any]:
    """Return the path step of each child of a container."""
    if description.node is not None:
        return description.node.keys
    return (
        description.token[1:] if description.token[0] is dict else range(len(description.children))
    )


def list_nodes(
    name: str, value: Any, describe_value: Callable[[Path, Any], Argument]
) -> list[ArgumentNode]:
    """Return `value` and everything in it, parents first. Raise for a cycle."""
    nodes: list[ArgumentNode] = []
    ancestors, pending = _diagnostics.PathStack(COMPOSITES), list[Iterator[tuple[Any, Any]]]()
    while True:
        path = (name, *ancestors.steps)
        nodes.append(ArgumentNode(path, value, description := describe_value(path, value)))
        if description.is_container:
            ancestors.enter(value, len(description.children))
            pending.append(zip(get_child_keys(description), description.children, strict=True))
        item = None
        while pending and (item := next(pending[-1], None)) is None:
            pending.pop()
            ancestors.leave()
        if item is None:
            return nodes
        ancestors.steps[-1], value = item


def build_container(description: Argument, children: list[Any], path: Path = ()) -> Any:
    """Return a container like the one that `description` describes, with other `children`."""
    if (node := description.node) is None:
        cls = description.token[0]
        return (
            dict(zip(description.token[1:], children, strict=True))
            if cls is dict
            else cls(children)
        )
    container = node.handler.rebuild(node.cls, node.metadata, node.template, children)
    if container is NotImplemented:
        raise _diagnostics.make_reconstruction_error(node.cls, path)
    return container


def substitute_leaves(
    nodes: Sequence[ArgumentNode],
    substitute: Callable[[ArgumentNode], Any],
    copies_all: bool = False,
) -> list[Any]:
    """Return the new value of each node, where `substitute` gives that of each leaf, in order.

    Unless `copies_all` is set, a container is copied only if an item of it changes, and only once.
    """
    leaves = [substitute(node) for node in nodes if not node.description.is_container]
    values, finished, copies = [], list[Any](), dict[int, Any]()
    for path, value, description in reversed(nodes):
        children = [finished.pop() for _ in description.children]
        if not description.is_container:
            value = leaves.pop()
        elif copies_all:
            value = build_container(description, children, path)
        elif any(new is not old for new, old in zip(children, description.children, strict=True)):
            value = copies.setdefault(id(value), build_container(description, children, path))
        finished.append(value)
        values.append(value)
    return values[::-1]


class _Contents(NamedTuple):
    """The mutable contents of a container. For a mapping, keys and values alternate."""

    items: list[Any]
    attributes: dict[str, Any]


def _read_contents(container: Any) -> _Contents:
    if isinstance(container, MutableMapping):
        items = [member for item in container.items() for member in item]
    else:
        items = list(container) if isinstance(container, MutableSequence) else []
    if type(container) in (list, dict):
        return _Contents(items, {})
    namespace = get_namespace(container)  # It also has the values of cached properties.
    return _Contents(
        items, get_attributes(container) | ({} if namespace is container else namespace)
    )


def _is_unchanged(new: Any, old: Any) -> bool:
    # Some containers box a number anew at each read.
    return new is old or (type(old) in purity.SCALAR_TYPES and is_same_value(new, old))


class Edit(NamedTuple):
    """A change that a body made to a container, in terms of the caller's own values."""

    node: ArgumentNode
    is_copy: bool
    items: list[Any] | None
    assigned: dict[str, Any]
    deleted: Collection[str]

    def apply(self) -> None:
        """Make the same change to the caller's container."""
        container = self.node.value
        if self.items is not None:
            container.clear()
            if isinstance(container, MutableMapping):
                container.update(zip(self.items[::2], self.items[1::2], strict=True))
            else:
                container.extend(self.items)
        set_attributes(container, self.assigned)
        for name in self.deleted:
            object.__delattr__(container, name)


class ArgumentCopies:
    """The arguments with substitutes for their leaves, and what a body changes in them.

    Attributes:
        values: The value of each parameter.
        node_values: The value of each node.
    """

    def __init__(
        self,
        nodes: Sequence[ArgumentNode],
        substitute: Callable[[ArgumentNode], Any],
        copies_all: bool = False,
    ) -> None:
        self.node_values = substitute_leaves(nodes, substitute, copies_all)
        pairs = list(zip(nodes, self.node_values, strict=True))
        self.values = [value for node, value in pairs if len(node.path) == 1]
        self._originals = {id(value): node.value for node, value in pairs}
        self._containers = [
            (node, value, _read_contents(value))
            for node, value in pairs
            if node.description.is_container and type(value) is not tuple
        ]
        self._labels = {id(value): node.label for node, value, _ in self._containers}

    def get_original(self, value: Any) -> Any:
        """Return the caller's value for which `value` was substituted, or else `value`."""
        return self._originals.get(id(value), value)

    def get_container_label(self, value: Any) -> str | None:
        """Return the expression for `value` if it is one of the containers that the body got."""
        return self._labels.get(id(value))

    def find_edits(self) -> list[Edit]:
        """Return the changes to the containers since they were created."""
        edits = []
        for node, value, before in self._containers:
            after, items = _read_contents(value), None
            is_same_length = len(after.items) == len(before.items)
            if not is_same_length or not all(
                map(_is_unchanged, after.items, before.items, strict=True)
            ):
                items = list(map(self.get_original, after.items))
            assigned = {
                name: self.get_original(new)
                for name, new in after.attributes.items()
                if name not in before.attributes or not _is_unchanged(new, before.attributes[name])
            }
            deleted = before.attributes.keys() - after.attributes.keys()
            if items is not None or assigned or deleted:
                edits.append(Edit(node, value is not node.value, items, assigned, deleted))
        return edits

    def apply_edits(self) -> None:
        """Repeat on the caller's containers what the body did to their copies."""
        if any(value is not node.value for node, value, _ in self._containers):
            for edit in self.find_edits():
                if edit.is_copy:
                    edit.apply()


def summarize_nodes(nodes: Sequence[ArgumentNode]) -> list[Summary]:
    """Return what distinguishes these arguments from others."""
    summaries, first_labels = [], dict[int, str]()
    for node in nodes:
        value, description, label = node.value, node.description, node.label
        token, text = description.token, f"a {type_name(value)}"
        first_label = label
        if has_identity(value, description):
            first_label = first_labels.setdefault(id(value), label)
            token = token, first_label
        if first_label != label:
            text = f"the same as {first_label}"
        elif description.spec is not None:
            text = "an array" if token is None else text
        elif type(value) is dict or (description.node and description.node.is_mapping):
            text = f"{text} with keys {describe(list(value.keys()))}"
        elif description.is_container:
            text = f"{text} of {len(description.children)}"
        elif token[0] != "dynamic" and (purity.is_immutable(value) or isinstance(value, enum.Enum)):
            text = describe(value)  # For another object that would run the user's code.
        summaries.append(Summary(label, token, description.spec, text))
    return summaries


def remove_shapes(summaries: Sequence[Summary]) -> list[Any]:
    """Return a signature without the shapes of its ndarrays and tensors."""
    return [
        (token, (spec[0], spec[2]) if spec is not None and token in (None, Operand) else spec)
        for _, token, spec, _ in summaries
    ]


def get_shapes(summaries: Sequence[Summary]) -> list[Any]:
    """Return the shape of each leaf that has one."""
    return [summary.spec[1] for summary in summaries if summary.spec is not None]


def list_differences(old: Sequence[Summary], new: Sequence[Summary]) -> list[str]:
    """Describe how two signatures differ, up to the first difference in structure."""
    differences: list[str] = []
    for before, after in zip(old, new, strict=False):
        if before.token != after.token or (before.spec is None) != (after.spec is None):
            text = "another one" if before.text == after.text else after.text
            return [*differences, f"{after.label}: {before.text} -> {text}"]
        if before.token == (float,) and before.text != after.text:
            differences.append(f"{after.label}: {before.text} -> {after.text}")
        if before.spec is not None and after.spec is not None:
            differences += [
                f"{after.label}: {name} {before.spec[index]} -> {after.spec[index]}"
                for index, name in ((1, "shape"), (0, "dtype"), (2, "device"))
                if before.spec[index] != after.spec[index]
            ]
    return differences
