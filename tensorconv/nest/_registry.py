"""The node registry, and the lookup of the handler for a class or a value."""

import abc
import array
import types
import weakref
from collections import UserString
from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from tensorconv._array_types import (
    LeafTuple,
    has_array_protocol,
    has_registered_converter,
    invalidate_type_caches,
    is_array_type,
)
from tensorconv.errors import ArgumentError, StateError, describe, field_names
from tensorconv.nest import _handlers
from tensorconv.nest._handlers import (
    COMPOSITES,
    MAX_DEPTH,
    NONE_IS_NODE,
    RECORDS,
    TEMPLATES,
    KeyedHandler,
    Node,
    NodeHandler,
)
from tensorconv.nest._namedtuples_py import get_namedtuple_fields
from tensorconv.nest._reconstruction import DICT_TYPES, FROZENDICT_TYPES
from tensorconv.nest._record_handlers import find_library_handler
from tensorconv.nest._value_kinds import BUILTIN_VALUE_KINDS, NODE, apply_list_rule, classify_leaf

type ListCache = dict[int, tuple[Any, int]]
"""The lists and tuples that one traversal has scanned, by id, each with its content kinds."""

LEAF_HANDLER = NodeHandler(_handlers.LEAF)
LEAF_HANDLER.form = "leaf"
ASK_HANDLER = NodeHandler(_handlers.ASK)
NONE_HANDLER = _handlers.NoneHandler(_handlers.NONE_NODE)
BUILTIN_HANDLERS: dict[type, NodeHandler] = {
    tuple: NodeHandler(_handlers.TUPLE),
    list: NodeHandler(_handlers.LIST, "list"),
    dict: KeyedHandler(_handlers.DICT),
    **{cls: KeyedHandler(_handlers.FROZENDICT) for cls in FROZENDICT_TYPES},
}
_LEAF_TYPES = frozenset([int, float, bool, complex, str, bytes, np.ndarray])
BUILTIN_LEAF_TYPES = {0: _LEAF_TYPES | {type(None)}, NONE_IS_NODE: _LEAF_TYPES}
"""The exact types that are leaves with no lookup, by `mode & NONE_IS_NODE`."""

_LEAF_BASES = (str, UserString, bytes, bytearray, memoryview, array.array)
_LEAF_BASES += (np.ndarray, np.generic, LeafTuple)  # type: ignore[assignment]

# Each class has its handler and whether it is a composite. `setdefault` is the only write, so
# there is no lock that a forked child could inherit in the locked state.
_registry: dict[type, tuple[NodeHandler, bool]] = {}
# By class id, so that no class is kept alive: the ABC token, and the handler for each mode.
_cache: dict[int, tuple[object, tuple[NodeHandler, ...], weakref.ref[type]]] = {}


def register_handler(cls: type, handler: NodeHandler, composite: bool = False) -> None:
    """Use `handler` for exactly the class `cls`."""
    if not isinstance(cls, type):
        raise ArgumentError(f"expected a class to register, got {describe(cls)}", ())
    if cls in BUILTIN_HANDLERS or cls in BUILTIN_LEAF_TYPES[0]:
        raise ArgumentError(f"{cls.__name__} is built in and cannot be registered", ())
    entry = handler, composite
    if _registry.setdefault(cls, entry) is not entry:
        raise ArgumentError(f"{cls.__name__} is already registered", ())
    invalidate_type_caches()


def get_class_handler(cls: type, mode: int = 0) -> NodeHandler:
    """Return the handler for `cls`, which is `ASK_HANDLER` if it depends on the instance."""
    token, key = abc.get_cache_token(), id(cls)
    entry = _cache.get(key)
    if entry is None or entry[0] != token:
        handlers = tuple(
            ASK_HANDLER if _depends_on_instance(cls, bits) else create_handler(cls, bits)
            for bits in range((COMPOSITES | RECORDS) + 1)
        )
        remove_entry = _cache.pop  # Module globals may be gone when the callback runs.
        entry = _cache[key] = token, handlers, weakref.ref(cls, lambda _: remove_entry(key, None))
    return entry[1][mode & (COMPOSITES | RECORDS)]


def _depends_on_instance(cls: type, mode: int) -> bool:
    """Return whether an instance may be a proxy, or is subject to the list rule."""
    return (
        cls in weakref.ProxyTypes
        or isinstance(cls.__getattribute__, types.FunctionType)
        or any("__class__" in vars(base) for base in cls.__mro__[:-1])
        or bool(mode & RECORDS and issubclass(cls, list))
    )


def create_handler(cls: type, mode: int) -> NodeHandler:
    """Return the handler for the instances of `cls` that are not proxies or lists of data."""
    if cls in BUILTIN_HANDLERS:
        return BUILTIN_HANDLERS[cls]
    if mode & RECORDS and has_registered_converter(cls):
        return LEAF_HANDLER
    if cls in _registry:
        handler, is_composite = _registry[cls]
        return LEAF_HANDLER if is_composite and not mode & COMPOSITES else handler
    struct_sequence: Any = issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields") and cls
    if issubclass(cls, _LEAF_BASES) or (
        struct_sequence and struct_sequence.n_fields != struct_sequence.n_sequence_fields
    ):
        return LEAF_HANDLER
    is_mapping = issubclass(cls, Mapping)
    if mode & RECORDS and not is_mapping and (cls is range or is_array_type(cls)):
        return LEAF_HANDLER
    if library_handler := find_library_handler(cls, mode):
        return library_handler
    if is_mapping:
        if issubclass(cls, Sequence) and is_array_type(cls):
            return LEAF_HANDLER  # An Arrow map iterates over pairs, not over keys.
        kind = _handlers.DICT_SUBCLASS if issubclass(cls, DICT_TYPES) else _handlers.MAPPING
        return _handlers.MappingHandler(cls, kind)
    if hasattr(cls, "__attrs_attrs__") or (mode & RECORDS and field_names(cls) is not None):
        return _handlers.FieldsHandler(cls, field_names(cls) or ())
    if not struct_sequence and (fields := get_namedtuple_fields(cls)) is not None:
        family = (cls.__name__, fields) if cls.__base__ is tuple else None
        return _handlers.NamedtupleHandler(fields, family)
    if struct_sequence and cls.__module__ == "torch.return_types":
        return _handlers.TorchResultHandler()
    if cls is range or issubclass(cls, MappingView):
        return _handlers.ViewHandler()
    return _handlers.SequenceHandler(cls) if issubclass(cls, Sequence) else LEAF_HANDLER


def get_handler(value: Any, mode: int = 0, list_cache: ListCache | None = None) -> NodeHandler:
    """Return the handler for `value`: `LEAF_HANDLER`, or that of a container."""
    if value is None:
        return NONE_HANDLER if mode & NONE_IS_NODE else LEAF_HANDLER
    handler = get_class_handler(type(value), mode)
    if handler is not ASK_HANDLER:
        return handler
    target = _handlers.unwrap_proxies(value)[-1]
    if mode & RECORDS and _is_data_list(target) and get_value_kind(target, list_cache) != NODE:
        return LEAF_HANDLER
    if (handler := get_class_handler(type(target), mode)) is ASK_HANDLER:
        handler = create_handler(type(target), mode)
    is_proxy = target is not value and handler is not LEAF_HANDLER
    return _handlers.ProxyHandler(handler) if is_proxy else handler


def read_level(
    value: Any, mode: int, list_cache: ListCache | None
) -> tuple[NodeHandler, list[Any], Any, Any] | None:
    """Return the handler, children, metadata and template of `value`, or `None` for a leaf."""
    # The list rule can run user code. If that resizes the list, its result no longer applies.
    is_list = mode & RECORDS and issubclass(type(value), list)
    length = list.__len__(value) if is_list else 0
    handler = get_handler(value, mode, list_cache)
    if handler is LEAF_HANDLER:
        return None
    template = handler.create_template(value, mode) if mode & TEMPLATES else None
    children, metadata = handler.flatten(value)
    children = [*children]
    if is_list and length != list.__len__(value):
        raise StateError("a list changed during traversal", ())
    return handler, children, metadata, template


def flatten_one_level(
    value: Any, mode: int = 0, list_cache: ListCache | None = None
) -> tuple[Node, list[Any]] | None:
    """Return the node and the children of `value`, or `None` if it is a leaf."""
    if (level := read_level(value, mode, list_cache)) is None:
        return None
    handler, children, metadata, template = level
    return Node(handler, value.__class__, len(children), metadata, template), children


def rebuild_mapping(mapping: Any, items: dict[Any, Any]) -> Any:
    """Return a container with the class and attributes of `mapping` that holds `items`.

    The keys may differ from those of `mapping`. Return `NotImplemented` if the class forbids that.
    """
    target = _handlers.unwrap_proxies(mapping)[-1]
    handler = get_handler(target, RECORDS)
    if not isinstance(handler, KeyedHandler):
        return NotImplemented
    return handler.reconstruct(type(target), handler.create_spec(target, RECORDS), items)


def get_value_kind(value: Any, list_cache: ListCache | None = None) -> int:
    """Return the kind that `value` has in a record, as flags of `_value_kinds`."""
    if _is_data_list(value):
        return apply_list_rule(get_content_kinds(value, list_cache))
    return classify_leaf(value) if get_handler(value, RECORDS) is LEAF_HANDLER else NODE


def get_content_kinds(sequence: Any, list_cache: ListCache | None = None) -> int:
    """Return the union of the kinds of all that `sequence` holds, through lists and tuples.

    Every nested sequence is scanned once and added to `list_cache`. A traversal that passes the
    same cache at each level therefore takes linear time.
    """
    cache = {} if list_cache is None else list_cache
    # For each enclosing sequence: itself, the kinds found so far, and its remaining items.
    pending: list[tuple[Any, int, Iterator[Any]]] = []
    parent, kinds, remaining = None, 0, iter([sequence])
    while True:
        for item in remaining:
            if pending and type(item) is not tuple and not _is_data_list(item):
                kinds |= BUILTIN_VALUE_KINDS.get(type(item)) or get_value_kind(item)
            elif id(item) in cache:
                kinds |= cache[id(item)][1]
            elif len(pending) == MAX_DEPTH:
                kinds |= NODE  # The traversal then enters the lists, and raises at the limit.
            else:
                item_kinds = [BUILTIN_VALUE_KINDS.get(cls, 0) for cls in set(map(type, item))]
                builtin_kinds = sum(set(item_kinds))
                cache[id(item)] = item, builtin_kinds  # The entry also terminates a cycle.
                if 0 not in item_kinds:
                    kinds |= builtin_kinds
                    continue
                pending.append((parent, kinds, remaining))
                parent, kinds, remaining = item, builtin_kinds, iter(list(item))
                break
        else:
            if not pending:
                return kinds
            cache[id(parent)] = parent, kinds
            parent, outer_kinds, remaining = pending.pop()
            kinds |= outer_kinds


def _is_data_list(value: object) -> bool:
    """Return whether the list rule applies: `value` is a list, unregistered and not an array."""
    cls = value.__class__
    return cls is list or (
        issubclass(cls, list) and not has_array_protocol(cls) and cls not in _registry
    )
