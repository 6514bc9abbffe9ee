"""Reconstruction of a mapping or a sequence whose class has its own constructor or attributes.

`infer_spec` inspects one container, and `reconstruct_container` makes another like it from new
items. A spec holds no item. Its tuple layout and its method names are stored in pickled `TreeDef`s.
"""

import builtins
import struct
from abc import ABCMeta
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType
from typing import Any, cast

from tensorconv.errors import StateError
from tensorconv.nest._attributes import are_equal, get_attributes, get_slot_names, set_attributes

type Items = dict[Any, Any] | list[Any]
"""The contents of a container, in its iteration order."""

type ReconstructionSpec = tuple[str, Any, dict[str, Any], dict[str, Any]]
"""The method, its argument (such as a default factory), attributes to copy, and aliased ones."""

FROZENDICT_TYPES: tuple[type, ...] = (
    (builtins.frozendict,) if hasattr(builtins, "frozendict") else ()
)
"""Empty before Python 3.15."""

DICT_TYPES = (dict, *FROZENDICT_TYPES)

FROM_ITEMS = "items"
WITH_FACTORY = "factory and items"
_WITH_MAXLEN = "items and maxlen"
_UNPACKED = "unpacked"
_COPY = "copy"

_CONSTRUCTORS: dict[str, Callable[[type, Any, Any], Any]] = {
    FROM_ITEMS: lambda cls, items, argument: cls(items),
    WITH_FACTORY: lambda cls, items, argument: cls(argument, items),
    _WITH_MAXLEN: lambda cls, items, argument: cls(items, argument),
    _UNPACKED: lambda cls, items, argument: cls(**items) if type(items) is dict else cls(*items),
}
_STORAGE_TYPES = (OrderedDict, *DICT_TYPES, list, deque, tuple)
_STANDARD_METHODS: dict[type, str] = {defaultdict: WITH_FACTORY, deque: _WITH_MAXLEN}
# The classes that store their items unchanged, with the number of attributes that they use for it.
_TRANSPARENT_TYPES: dict[object, int] = {UserDict: 1, UserList: 1}
_TRANSPARENT_TYPES |= dict.fromkeys([*DICT_TYPES, list, Counter, MappingProxyType], 0)
# A subclass that defines none of these names also stores its items unchanged.
_STORAGE_HOOKS = {"__new__", "__init__", "__slots__", "__setattr__", "__getattribute__", "__iter__"}
_STORAGE_HOOKS |= {"__getitem__", "__setitem__", "update", "data", "__bool__", "__len__"}


def read_items(container: Any) -> Any:
    """Return a new dict or list of the items. A dict subclass's `__getitem__` is not called."""
    if issubclass(type(container), DICT_TYPES):
        return dict(_get_storage_type(type(container)).items(container))
    if not isinstance(container, Mapping):
        return list(container)
    return {key: _read_value(container, key) for key in list(container)}


def _read_value(mapping: Mapping[Any, Any], key: Any) -> Any:
    """Return the value of a key that `mapping` has just listed."""
    try:
        return mapping[key]
    except KeyError:
        if key in list(mapping):
            raise
    raise StateError(f"a {type(mapping).__name__} changed during traversal", ())


def _find_transparent_base(cls: Any) -> object:
    """Return the class in `_TRANSPARENT_TYPES` whose storage `cls` inherits, or `None`."""
    while type(cls) in (type, ABCMeta):
        if cls in _TRANSPARENT_TYPES:
            return cls
        if len(cls.__bases__) != 1 or not _STORAGE_HOOKS.isdisjoint(vars(cls)):
            break
        cls = cls.__base__
    return None


def infer_spec(container: Any) -> ReconstructionSpec:
    """Return the spec that constructs a container like `container`."""
    cls, argument = type(container), _get_constructor_argument(container)
    if cls in _STANDARD_METHODS:
        return _STANDARD_METHODS[cls], argument, {}, {}
    base = _find_transparent_base(cls)
    if base and len(getattr(container, "__dict__", ())) == _TRANSPARENT_TYPES[base]:
        return FROM_ITEMS, None, {}, {}
    if cls is OrderedDict:  # A PyTorch state dict has an attribute.
        return FROM_ITEMS, None, get_attributes(container), {}
    items, attributes = read_items(container), get_attributes(container)
    inherited = [method for base, method in _STANDARD_METHODS.items() if issubclass(cls, base)]
    for method in *inherited, FROM_ITEMS, _UNPACKED:
        probe = _try_constructor(method, cls, items, argument)
        if (
            probe is not None
            and _has_items(probe, items)
            and _get_constructor_argument(probe) == argument
        ):
            derived = get_attributes(probe)
            copied = {
                name: value
                for name, value in attributes.items()
                if not (name in derived and _is_same_value(derived[name], value))
                and not _is_item_storage(method, cls, type(items)(), argument, {name: value})
            }
            return method, argument, copied, {}
    aliases = _find_aliased_attributes(container, items, attributes)
    copied = {name: value for name, value in attributes.items() if name not in aliases}
    return _COPY, argument, copied, aliases


def reconstruct_container(cls: type, spec: ReconstructionSpec, items: Any) -> Any:
    """Return an instance of `cls` that holds exactly `items`, or `NotImplemented`."""
    method, argument, copied, aliases = spec
    if cls in _STANDARD_METHODS or (
        method == FROM_ITEMS and not copied and _find_transparent_base(cls)
    ):
        return _CONSTRUCTORS[method](cls, items, argument)
    if cls is OrderedDict:
        vars(container := OrderedDict(items)).update(copied)
        return container
    if method == _COPY:
        container = _create_shallow_copy(cls, argument, items)
        if container is NotImplemented:
            return container
        for name, alias_type in aliases.items():
            if name == "__dict__":
                object.__setattr__(container, name, container)
            else:
                set_attributes(container, {name: alias_type(items) if alias_type else items[name]})
    else:
        try:
            container = _CONSTRUCTORS[method](cls, items.copy(), argument)
        except OverflowError, TypeError, ValueError:
            if any(type(getattr(cls, name)) is FunctionType for name in ("__new__", "__init__")):
                raise  # The exception may come from user code.
            return NotImplemented
        if not _has_items(container, items):
            # The constructor changed the items. Keep its attributes, with the original items.
            derived = get_attributes(container)
            aliases = _find_aliased_attributes(container, read_items(container), derived)
            derived = {name: value for name, value in derived.items() if name not in aliases}
            return reconstruct_container(cls, (_COPY, argument, derived | copied, aliases), items)
    set_attributes(container, copied)
    return container if _has_readable_items(container, items) else NotImplemented


def create_uninitialized(cls: type) -> Any:
    """Return an instance of `cls` without running any Python `__new__` or `__init__`."""
    native_base: Any = next(filter(has_native_new, cls.__mro__))
    return native_base.__new__(cls)


def has_native_new(cls: type) -> bool:
    """Return whether `cls` itself defines `__new__` in C."""
    return type(vars(cls).get("__new__")) is type(object.__new__)


def _get_storage_type(cls: type) -> Any:
    for storage_type in _STORAGE_TYPES:
        if issubclass(cls, storage_type):
            return storage_type
    return None


def _get_constructor_argument(container: object) -> object:
    if isinstance(container, defaultdict):
        return container.default_factory
    return container.maxlen if isinstance(container, deque) else None


def _try_constructor(method: str, cls: type, items: Items, argument: object) -> Any:
    """Call `cls` as `method` does. Any exception only means that its signature is another."""
    try:
        return _CONSTRUCTORS[method](cls, items.copy(), argument)
    except Exception:
        return None


def _has_items(container: object, items: Items) -> bool:
    stored = read_items(container)
    if isinstance(stored, dict) and isinstance(items, dict):
        if list(stored) != list(items):
            return False
        stored, items = stored.values(), list(items.values())
    return len(stored) == len(items) and all(map(_is_same_item, stored, items, strict=False))


def _has_readable_items(container: object, items: Items) -> bool:
    """Return `_has_items` for a container that may be incompletely initialized."""
    try:
        return _has_items(container, items)
    except AttributeError, LookupError, TypeError:
        return False


def _is_same_item(stored: object, item: object) -> bool:
    # A container that unboxes its numbers returns equal objects, not identical ones.
    return stored is item or (type(item) in (int, float, str) and _is_same_value(stored, item))


def _is_same_value(left: object, right: object) -> bool:
    return type(left) is type(right) and are_equal(left, right)


def _is_item_storage(
    method: str, cls: type, no_items: Items, argument: object, attribute: dict[str, Any]
) -> bool:
    """Return whether `attribute` stores the items: setting it then fills an empty container."""
    empty = None if _get_storage_type(cls) else _try_constructor(method, cls, no_items, argument)
    if empty is None:
        return False
    set_attributes(empty, attribute)
    return not _has_readable_items(empty, no_items)


def _find_aliased_attributes(
    container: object, items: Items, attributes: dict[str, Any]
) -> dict[str, Any]:
    """Map each attribute that holds all items to its type, and each that is one item to `None`."""
    aliases: dict[str, Any] = {}
    has_dict = type(container).__dictoffset__
    if has_dict and object.__getattribute__(container, "__dict__") is container:
        aliases["__dict__"] = None
    for name, value in attributes.items():
        if isinstance(items, dict) and name in items and items[name] is value:
            aliases[name] = None
        elif (
            type(value) in _STORAGE_TYPES
            and isinstance(value, DICT_TYPES) == isinstance(items, dict)
            and _has_items(value, items)
        ):
            aliases[name] = type(value)
    return aliases


def _has_native_state(cls: type) -> bool:
    """Return whether an instance is larger than its builtin storage and its attributes."""
    base = defaultdict if issubclass(cls, defaultdict) else _get_storage_type(cls) or object
    pointer_count = (
        len(get_slot_names(cls))
        + (cls.__dictoffset__ > 0 and not base.__dictoffset__)
        + (cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__)
    )
    return cls.__basicsize__ > base.__basicsize__ + pointer_count * struct.calcsize("P")


def _create_shallow_copy(cls: type, argument: Any, items: Items) -> Any:
    storage_type = _get_storage_type(cls)
    if storage_type is not tuple and _has_native_state(cls):
        return NotImplemented  # Only the constructor sets that state. Reading it unset may crash.
    try:
        if storage_type is tuple or storage_type in FROZENDICT_TYPES:
            return cast(Any, storage_type).__new__(cls, items)
        container = create_uninitialized(cls)
    except TypeError:
        return NotImplemented
    if storage_type is deque:
        deque.__init__(container, items, argument)
    elif storage_type is list:
        list.extend(container, items)
    elif storage_type is not None and isinstance(items, dict):
        for key, value in items.items():
            storage_type.__setitem__(container, key, value)
        if isinstance(container, defaultdict):
            object.__setattr__(container, "default_factory", argument)
    return container
