"""Node kinds, traversal modes, and the handlers that flatten and rebuild each kind of container."""

import functools
import inspect
import operator
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorconv.errors import StateError
from tensorconv.nest._attributes import get_attributes, get_slot_names, set_attributes
from tensorconv.nest._key_order import sort_keys
from tensorconv.nest._reconstruction import (
    ReconstructionSpec,
    create_uninitialized,
    has_native_new,
    infer_spec,
    read_items,
    reconstruct_container,
)

MAX_DEPTH = 1000

# A node kind selects a core's code path. `_classify_c.pxd` repeats the kinds and the modes.
KINDS = tuple(range(14))
LEAF, TUPLE, LIST, DICT, FROZENDICT = KINDS[:5]  # The containers are exact builtins.
DICT_SUBCLASS = 5  # A subclass of dict or frozendict, read through its table.
MAPPING = 6  # Any other mapping, read by `handler.read_items`.
NAMESPACE = 7  # Read like a mapping, but it matches only its own class.
NAMEDTUPLE = 8
FIELDS = 9  # A dataclass or an attrs class that `object.__new__` can instantiate.
REGISTERED = 10
NONE_NODE = 11
OTHER = 12  # The handler does everything.
ASK = 13  # The kind depends on the instance. No node has this kind.

# The bits of a traversal's mode.
COMPOSITES = 1  # Composites are nodes.
RECORDS = 2  # Record classes are nodes. Arrays of any library and lists of data are leaves.
FLAT = 4  # The leaf order is observable, so the keys of each mapping must have a strict order.
TEMPLATES = 8  # Create the template of each node, for unflattening.
TRANSIENT = 16  # The nodes do not outlive the call, so a template may keep leaves alive.
NONE_IS_NODE = 32  # `None` is a node with no children.
MODES = COMPOSITES, RECORDS, FLAT, TEMPLATES, TRANSIENT, NONE_IS_NODE
# These tell the templates of containers with per-row state how the rebuilt ones will differ.
STACKING = 64
CONCATENATING = 128
UNSTACKING = 256  # The nodes are then unflattened once per row, in row order.
OTHER_AXIS = 512  # With one of the three above: the batch axis is not 0, or padding is removed.


def get_mode(expand_composites: object, none_is_leaf: object = True) -> int:
    """Return the mode bits for the arguments of a public function."""
    return (COMPOSITES if expand_composites else 0) | (0 if none_is_leaf else NONE_IS_NODE)


class NodeHandler:
    """Flattens and rebuilds one class of container. It must not reference that class.

    This base class handles sequences. Its template is a `ReconstructionSpec`, or `None`.

    Attributes:
        kind: The node kind.
        family: A value that classes share if they count as one type in comparisons, or `None`.
        form: The name of the handler in a pickle.
        has_keys: Whether the metadata is the tuple of the children's keys.
        fields: The names of the children, if the class determines them.
        static_fields: The names of the fields that are metadata.
        ignored_attributes: The instance attributes that may differ between records, in the order
            of assignment. `None` stands for all attributes.
        has_slots: Whether instances may have other attributes outside their `__dict__`.
    """

    form = "sequence"
    has_keys = False
    fields: tuple[str, ...] | None = None
    static_fields: tuple[str, ...] = ()
    ignored_attributes: tuple[str, ...] | None = ()
    has_slots = False

    def __init__(self, kind: int = OTHER, family: object = None) -> None:
        self.kind = kind
        self.family = family

    @functools.cached_property
    def pickled_fields(self) -> tuple[str, ...]:
        """The fields, with the static ones last."""
        return (self.fields or ()) + self.static_fields

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        """Return the children, and the metadata that must be equal in matching containers."""
        return tuple(container), None

    def get_keys(self, metadata: Any, arity: int) -> Sequence[Any]:
        """Return the path step of each child."""
        return range(arity) if self.fields is None else self.fields

    def create_template(self, container: Any, mode: int) -> Any:
        """Return what `rebuild` needs besides the metadata. It references no child."""
        return infer_spec(container) if self.kind == OTHER else None

    def get_attributes(self, template: Any) -> dict[str, Any]:
        """Return the instance attributes that `template` copies to a rebuilt container."""
        return {} if template is None else dict(template[2])

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        """Return a container of `children`, or `NotImplemented` if `cls` cannot hold them."""
        return cls(children) if template is None else reconstruct_container(cls, template, children)


class Node(NamedTuple):
    """One container of a structure. A `TreeDef` lists its nodes in pre-order.

    Attributes:
        leaves_before: The number of leaves between the previous node and this one.
    """

    handler: NodeHandler
    cls: type
    arity: int
    metadata: Any
    template: Any = None
    leaves_before: int = 0

    @property
    def keys(self) -> Sequence[Any]:
        """The path step of each child."""
        return self.handler.get_keys(self.metadata, self.arity)

    @property
    def is_mapping(self) -> bool:
        """Whether the container matches any mapping with the same keys."""
        return self.handler.family == "mapping"


class SequenceHandler(NodeHandler):
    """Sequences other than exact lists and tuples."""

    def __init__(self, cls: type) -> None:
        super().__init__(OTHER, "list" if issubclass(cls, list) else None)
        self.ignored_attributes = None if cls is deque else ()
        self.has_slots = bool(get_slot_names(cls))


class ViewHandler(NodeHandler):
    """Ranges and mapping views, which cannot hold other items and are rebuilt as lists."""

    form = "view"
    ignored_attributes = None

    def create_template(self, container: Any, mode: int) -> None:
        return None

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        return children


class TorchResultHandler(NodeHandler):
    """The struct sequences in `torch.return_types`, which store their items unchanged."""

    def create_template(self, container: Any, mode: int) -> None:
        return None


class NoneHandler(NodeHandler):
    """`None`, with `none_is_leaf=False`."""

    form = "none"
    fields = ()

    def flatten(self, container: None) -> tuple[Iterable[Any], Any]:
        return (), None

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> None:
        return None


class KeyedHandler(NodeHandler):
    """Containers whose children have keys. The metadata is the sorted keys.

    A template is a dict with the keys in the container's order, or a tuple of that dict and a
    `ReconstructionSpec`. Subclasses override `read_items`, `create_spec` and `reconstruct`.
    """

    form = "mapping"
    has_keys = True

    def __init__(self, kind: int = MAPPING) -> None:
        super().__init__(kind, None if kind == NAMESPACE else "mapping")

    def read_items(self, container: Any) -> Any:
        """Return a dict of the items. It may be the container's own storage."""
        return read_items(container)

    def create_spec(self, container: Any, mode: int) -> ReconstructionSpec | None:
        """Return what `reconstruct` needs besides the items."""
        return None

    def reconstruct(self, cls: type, spec: Any, items: dict[Any, Any]) -> Any:
        """Return a container of `items`, which it may take over, or `NotImplemented`."""
        if spec is not None:
            return reconstruct_container(cls, spec, items)
        return items if cls is dict else cls(items)

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        items = container.copy() if type(container) is dict else dict(self.read_items(container))
        keys = sort_keys(items)
        return [items[key] for key in keys], keys

    def get_keys(self, metadata: Any, arity: int) -> Sequence[Any]:
        keys: tuple[Any, ...] = metadata
        return keys

    def create_template(self, container: Any, mode: int) -> Any:
        is_builtin = self.kind in (DICT, FROZENDICT) or type(container) is OrderedDict
        key_order = dict.fromkeys(container if is_builtin else self.read_items(container))
        spec = self.create_spec(container, mode)
        return key_order if spec is None else (key_order, spec)

    def get_attributes(self, template: Any) -> dict[str, Any]:
        return super().get_attributes(template[1] if type(template) is tuple else None)

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        key_order, spec = template if type(template) is tuple else (template, None)
        items = dict(key_order)
        items.update(zip(metadata, children, strict=True))
        if len(items) != len(children):
            raise StateError(f"a {cls.__name__} changed during traversal", ())
        return self.reconstruct(cls, spec, items)


class MappingHandler(KeyedHandler):
    """Mappings other than exact dicts and frozendicts."""

    def __init__(self, cls: Any, kind: int) -> None:
        super().__init__(kind)
        self.has_slots = bool(get_slot_names(cls))
        inherits_reads = all(
            getattr(cls, name, None) is getattr(UserDict, name)
            for name in ("__iter__", "__getitem__")
        )
        if kind == MAPPING and inherits_reads:
            self.read_items = operator.attrgetter("data")  # type: ignore[method-assign,assignment]
            self.ignored_attributes = ("data",)

    def create_spec(self, container: Any, mode: int) -> ReconstructionSpec | None:
        is_ordered_dict = type(container) is OrderedDict
        return None if is_ordered_dict and not vars(container) else infer_spec(container)


class NamedtupleHandler(NodeHandler):
    """Namedtuples. A template is the instance attributes, or `None` if there are none."""

    form = "namedtuple"

    def __init__(self, fields: tuple[str, ...], family: object = None) -> None:
        super().__init__(NAMEDTUPLE, family)
        self.fields = fields

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        return tuple.__iter__(container), None

    def get_keys(self, metadata: Any, arity: int) -> Sequence[Any]:
        # A hand-written `_fields` need not have the length of the tuple.
        return self.fields if self.fields and len(self.fields) == arity else range(arity)

    def create_template(self, container: Any, mode: int) -> Any:
        return (get_attributes(container) or None) if type(container).__dictoffset__ else None

    def get_attributes(self, template: Any) -> dict[str, Any]:
        return dict(template or {})

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        container: Any = tuple.__new__(cls, children)
        if template:
            set_attributes(container, template)
        return container


class FieldsHandler(NodeHandler):
    """Dataclasses and attrs classes. The metadata is the values of the static fields, or `None`.

    A template is the attributes that are not fields, or `None` if there are none.

    Attributes:
        declared_fields: All fields, in the order of declaration.
        dict_fields: `fields`, if they are all children and `__dict__` holds their values.
    """

    form = "fields"
    fields: tuple[str, ...]

    def __init__(self, cls: type, fields: tuple[str, ...], static: tuple[str, ...] = ()) -> None:
        self.has_slots = not set(get_slot_names(cls)) <= set(fields)
        is_native = any(map(has_native_new, cls.__mro__[:-1]))
        super().__init__(OTHER if self.has_slots or is_native else FIELDS)
        self.fields = tuple(name for name in fields if name not in static)
        self.static_fields = static
        self.declared_fields = self.ignored_attributes = fields
        has_descriptors = any(
            hasattr(type(inspect.getattr_static(cls, name, None)), "__set__") for name in fields
        )
        uses_dict = cls.__dictoffset__ and not has_descriptors and not static
        self.dict_fields = fields if uses_dict else None

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        metadata = tuple([getattr(container, name) for name in self.static_fields]) or None
        return [getattr(container, name) for name in self.fields], metadata

    def create_template(self, container: Any, mode: int) -> Any:
        attributes = get_attributes(container).items()
        return {k: value for k, value in attributes if k not in self.declared_fields} or None

    def get_attributes(self, template: Any) -> dict[str, Any]:
        return dict(template or {})

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        container = create_uninitialized(cls)
        # The fields are set last, as a descriptor field may store its value in another attribute.
        set_attributes(container, template or {})
        values = [*children, *(metadata or ())]
        for name, value in zip(self.pickled_fields, values, strict=True):
            object.__setattr__(container, name, value)
        return container


class RegisteredHandler(NodeHandler):
    """A class that was passed to `register_node`."""

    form = "registered"
    ignored_attributes = None

    def __init__(
        self,
        flatten: Callable[[Any], tuple[Iterable[Any], Any]],
        unflatten: Callable[[Any, Any], Any],
    ) -> None:
        super().__init__(REGISTERED)
        self.flatten = flatten  # type: ignore[method-assign,assignment]
        self.unflatten = unflatten

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        return self.unflatten(metadata, tuple(children))


class ProxyHandler(NodeHandler):
    """A proxy of a container, such as wrapt's `ObjectProxy`.

    A template is a list with the class and the attributes of each proxy, and the target's template.
    """

    def __init__(self, target: NodeHandler) -> None:
        super().__init__(OTHER, target.family)
        self.target = target
        self.form = f"proxy of {target.form}"
        self.has_keys = target.has_keys
        self.fields, self.static_fields = target.fields, target.static_fields

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        return self.target.flatten(unwrap_proxies(container)[-1])

    def get_keys(self, metadata: Any, arity: int) -> Sequence[Any]:
        return self.target.get_keys(metadata, arity)

    def create_template(self, container: Any, mode: int) -> Any:
        *proxies, target = unwrap_proxies(container)
        layers = [
            (type(proxy), _get_proxy_attributes(proxy))
            for proxy in proxies
            if hasattr(proxy, "__wrapped__")
        ]
        return layers, self.target.create_template(target, mode)

    def get_attributes(self, template: Any) -> dict[str, Any]:
        return self.target.get_attributes(template[1])

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        layers, target_template = template
        container = self.target.rebuild(cls, metadata, target_template, children)
        for proxy_class, attributes in reversed(layers):
            if container is NotImplemented:
                break
            proxy = proxy_class(container)
            for name, value in attributes.items():
                setattr(proxy, name, value)
            container = proxy if proxy.__wrapped__ is container else NotImplemented
        return container


def _get_proxy_attributes(proxy: Any) -> dict[str, Any]:
    # wrapt stores these attributes on the proxy, and forwards all others to the target.
    attributes = getattr(proxy, "__self_dict__", {})
    return {name: value for name, value in attributes.items() if name.startswith("_self_")}


def unwrap_proxies(value: Any) -> list[Any]:
    """Return `value`, the proxies that it wraps, and last their target."""
    layers = [value]
    while type(value) is not value.__class__ and len(layers) < MAX_DEPTH:
        # `weakref.proxy` hides its target, but returns methods that are bound to it.
        inner = value.__wrapped__ if hasattr(value, "__wrapped__") else value.__sizeof__.__self__
        if inner is value:
            break
        layers.append(value := inner)
    return layers
