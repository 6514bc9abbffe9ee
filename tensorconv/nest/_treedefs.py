"""`TreeDef`, a structure without its leaves, and its pickle format."""

import types
from collections import OrderedDict
from typing import Any

from tensorconv.errors import ArgumentError, Path, StateError, describe
from tensorconv.nest import _treedef
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import (
    COMPOSITES,
    DICT,
    FLAT,
    FROZENDICT,
    TEMPLATES,
    FieldsHandler,
    Node,
    NodeHandler,
    ProxyHandler,
    get_mode,
)
from tensorconv.nest._registration import get_declared_static_fields
from tensorconv.nest._registry import NONE_HANDLER, create_handler

_PICKLE_FORMAT = 1
_TREEDEF_MODE = FLAT | TEMPLATES
# The classes that pickle cannot import by name. Stored pickles contain these keys.
_UNIMPORTABLE_TYPES: dict[str, type] = {"mappingproxy": types.MappingProxyType} | {
    type(view).__name__: type(view)
    for mapping in (dict[int, int](), OrderedDict[int, int]())
    for view in (mapping.keys(), mapping.values(), mapping.items())
}
_UNIMPORTABLE_NAMES = {cls: name for name, cls in _UNIMPORTABLE_TYPES.items()}


class TreeDef(_treedef.TreeDefBase):
    """The containers of a structure, without its leaves. `treedef` creates one.

    It is immutable, hashable and picklable. Two are equal if their containers have the same
    classes, keys, lengths and metadata, in any key order.

    >>> leaves, layers = nest.flatten_with_treedef({"w": [1, 2], "b": 3})
    >>> layers
    TreeDef({'b': *, 'w': [*, *]})
    >>> layers.unflatten(10 * leaf for leaf in leaves)
    {'w': [10, 20], 'b': 30}
    >>> layers.flatten_up_to({"w": [1, (2, 3)], "b": 4})
    [4, 1, (2, 3)]
    """

    __slots__ = ()

    def __new__(cls, *state: Any) -> TreeDef:
        if len(state) != 3 or state[0] != _PICKLE_FORMAT:
            raise ArgumentError(
                "use nest.treedef to create a TreeDef; if this one comes from a pickle, it was "
                "written by a newer tensorconv",
                (),
            )
        _, num_leaves, node_states = state
        return _treedef.build_treedef(cls, _load_nodes(node_states, num_leaves), num_leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        node_states = list(map(_dump_node, _treedef.get_nodes(self)))
        return TreeDef, (_PICKLE_FORMAT, self.num_leaves, node_states)

    def __copy__(self) -> TreeDef:
        return self

    def __deepcopy__(self, memo: object) -> TreeDef:
        return self

    @property
    def paths(self) -> list[Path]:
        """The path of each leaf."""
        return _treedef.get_leaf_paths(self)

    def __repr__(self) -> str:
        nodes = _treedef.get_nodes(self)
        # A stack with the first child of the next node on top, as in `unflatten_nodes`.
        texts = ["*"] * (self.num_leaves - sum([node.leaves_before for node in nodes]))
        for node in reversed(nodes):
            start = len(texts) - node.arity
            texts[start:] = [_format_node(node, texts[start:][::-1])] + ["*"] * node.leaves_before
        return f"TreeDef({texts[0]})"


def _format_node(node: Node, children: list[str]) -> str:
    handler, cls, arity, metadata, _, _ = node
    if handler is NONE_HANDLER:
        return "None"
    if handler.has_keys:
        items = ", ".join(map("{!r}: {}".format, metadata, children, strict=True))
        return f"{{{items}}}" if cls is dict else f"{cls.__name__}({{{items}}})"
    if cls is list:
        return f"[{', '.join(children)}]"
    if cls is tuple:
        return f"({', '.join(children)}{',' * (arity == 1)})"
    if arity and type((keys := node.keys)[0]) is str:
        children = [*map("{}={}".format, keys, children, strict=True)]
    name = cls.__name__ if metadata is None else f"{cls.__name__}[{describe(metadata)}]"
    return f"{name}({', '.join(children)})"


def _dump_node(node: Node) -> tuple[Any, ...]:
    handler, cls, arity, metadata, template, leaves_before = node
    if handler.kind in (DICT, FROZENDICT):
        template = template.copy()  # The compiled core borrows the keys from the original.
    name = _UNIMPORTABLE_NAMES.get(cls, cls)
    return handler.form, name, handler.pickled_fields, arity, metadata, template, leaves_before


def _load_nodes(node_states: list[tuple[Any, ...]], num_leaves: int) -> list[Node]:
    """Return the nodes of a pickle, validated because the compiled core relies on their counts."""
    handlers: dict[tuple[Any, ...], tuple[NodeHandler, type]] = {}
    nodes, unfilled_count = [], 1  # The number of children that no node or leaf has filled yet.
    for form, name, fields, arity, metadata, template, leaves_before in node_states:
        if (key := (form, name, fields, metadata is None)) not in handlers:
            handlers[key] = _load_handler(*key)
        handler, cls = handlers[key]
        if handler.kind == FROZENDICT and type(template) is tuple:
            template = template[0]  # Stored pickles may pair the key order with a spec.
        if handler.has_keys:
            has_template = handler.kind > FROZENDICT or type(template) is dict
            is_valid = has_template and type(metadata) is tuple and arity == len(metadata)
        else:
            is_valid = arity == len(handler.get_keys(metadata, arity))
        if not (is_valid and 0 <= leaves_before < unfilled_count):
            break
        unfilled_count += arity - leaves_before - 1
        num_leaves -= leaves_before
        nodes.append(Node(handler, cls, arity, metadata, template, leaves_before))
    if len(nodes) < len(node_states) or unfilled_count != num_leaves:
        raise StateError("cannot load a TreeDef: the pickle is damaged", ())
    return nodes


def _load_handler(
    form: str, name: type | str, fields: tuple[str, ...], lacks_metadata: bool
) -> tuple[NodeHandler, type]:
    cls = _UNIMPORTABLE_TYPES[name] if isinstance(name, str) else name
    handler = NONE_HANDLER if cls is type(None) else create_handler(cls, COMPOSITES)
    if (
        isinstance(handler, FieldsHandler)
        and lacks_metadata
        and handler.static_fields == get_declared_static_fields(cls)
    ):
        # Stored pickles may have the fields with `metadata={"static": True}` as children.
        handler = FieldsHandler(cls, handler.declared_fields)
    if form.startswith("proxy"):
        handler = ProxyHandler(handler)
    if (handler.form, handler.pickled_fields) != (form, fields):
        raise StateError(
            f"cannot load a TreeDef: {cls.__name__} is not registered, or its fields have changed "
            "since the TreeDef was pickled",
            (),
        )
    return handler, cls


def flatten_with_treedef(
    structure: Any,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> tuple[list[Any], TreeDef]:
    """Return the leaves of `structure`, and the `TreeDef` that unflattens them.

    >>> nest.flatten_with_treedef((1, [2]))
    ([1, 2], TreeDef((*, [*])))
    """
    mode = _TREEDEF_MODE
    if expand_composites or not none_is_leaf:
        mode |= get_mode(expand_composites, none_is_leaf)
    return _treedef.flatten_structure(TreeDef, structure, mode, is_leaf)


def treedef(
    structure: Any,
    expand_composites: bool = False,
    *,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
) -> TreeDef:
    """Return the `TreeDef` of `structure`.

    >>> nest.treedef({"a": 1, "b": 2}) == nest.treedef({"b": "x", "a": "y"})
    True
    """
    mode = _TREEDEF_MODE
    if expand_composites or not none_is_leaf:
        mode |= get_mode(expand_composites, none_is_leaf)
    return _treedef.flatten_structure(TreeDef, structure, mode, is_leaf)[1]
