"""Values whose pickles are stored in `safety/pickles/`, and the classes that those pickles name.

Stored pickles refer to this module and its classes by name, so neither may be renamed.
"""

import collections
import dataclasses
import types

import attrs
import wrapt

import tensorconv as tc

Point = collections.namedtuple("Point", ["x", "y"])


class LabelledPoint(Point):
    pass


@attrs.define
class AttrsRecord:
    first: object
    second: object


@tc.nest.register_dataclass(static=["name"])
@dataclasses.dataclass
class Layer:
    weight: object
    name: str


@tc.nest.register_dataclass
@dataclasses.dataclass
class MetadataLayer:
    weight: object
    name: str = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Box:
    item: object
    tag: str


class CompositeBox(Box):
    pass


for box_class in Box, CompositeBox:
    tc.nest.register_node(
        box_class,
        lambda box: ([box.item], box.tag),
        lambda tag, items, box_class=box_class: box_class(*items, tag),
        composite=box_class is CompositeBox,
    )


class ListSubclass(list):
    pass


class KeywordDict(dict):
    def __init__(self, **items):
        super().__init__(items)


class VariadicTuple(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class NamedDict(dict):
    def __init__(self, name, size, items):
        super().__init__(items)
        self.name, self.size = name, size


class AliasedDict(dict):
    def __init__(self, first_item, second_item):
        super().__init__(first=first_item, second=second_item)
        self.first, self.backup = first_item, dict(self)


class AttributeDict(dict):
    def __init__(self, first_item, second_item):
        super().__init__(first=first_item, second=second_item)
        self.__dict__ = self


class Proxy(wrapt.ObjectProxy):
    pass


class VariableSubclass(tc.Variable):
    pass


def add_attributes(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def create_structures():
    """Return one structure for each node form and each reconstruction method of a `TreeDef`."""
    ordered = collections.OrderedDict(b=1, a=2)
    return {
        "leaf": 1,
        "builtin containers": {"b": [1, (2,)], "a": {}, 3: None},
        "namedtuple": Point(1, [2]),
        "namedtuple with attributes": add_attributes(LabelledPoint(1, 2), label="origin"),
        "attrs class": AttrsRecord(1, (2, 3)),
        "dataclass with a static field": add_attributes(Layer([1, 2], "dense"), note="frozen"),
        "dataclass with static metadata": MetadataLayer(1, "dense"),
        "registered": Box([1, 2], "tag"),
        "composite": CompositeBox((1, 2), "tag"),
        "range": range(3),
        "dict views": [{"a": 1}.keys(), {"a": 1}.values(), {"a": 1}.items()],
        "OrderedDict views": [ordered.keys(), ordered.values(), ordered.items()],
        "OrderedDict": ordered,
        "OrderedDict with attributes": add_attributes(ordered.copy(), _metadata={"version": 1}),
        "items": [
            collections.UserDict(b=1, a=2),
            collections.UserList([3]),
            collections.Counter(c=4),
            types.MappingProxyType({"d": 5}),
            add_attributes(ListSubclass([6]), unit="m"),
        ],
        "factory and items": collections.defaultdict(list, b=1, a=2),
        "items and maxlen": collections.deque([1, 2], 5),
        "unpacked": [KeywordDict(b=1, a=2), VariadicTuple(3, 4)],
        "copy": NamedDict("config", 2, {"b": 1, "a": 2}),
        "copy with aliased attributes": [AliasedDict(1, 2), AttributeDict(3, 4)],
        "proxy of mapping": add_attributes(Proxy({"b": 1, "a": 2}), _self_owner="model"),
        "proxy of sequence": Proxy(Proxy([1, 2])),
        "proxy of namedtuple": Proxy(Point(1, 2)),
        "proxy of fields": Proxy(AttrsRecord(1, 2)),
        "proxy of registered": Proxy(Box(1, "tag")),
        "proxy of view": Proxy(range(2)),
    }


def create_values():
    """Return the samples of the picklable classes other than `TreeDef`."""
    error_classes = [getattr(tc, name) for name in tc.__all__ if name.endswith("Error")]
    return {
        "Pad with every field": tc.Pad(
            0.5, side="left", length=8, multiple_of=4, truncate=True, mask="mask"
        ),
        "Pad with defaults": tc.Pad(),
        "TensorSpec of unknown rank": tc.TensorSpec(None, "int8"),
        "Variable subclass": add_attributes(VariableSubclass([1, 2]), trainable=False),
        **{cls.__name__: cls("value['x'][0]: reason", ("x", 0)) for cls in error_classes},
    }
