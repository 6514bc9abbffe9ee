"""Reconstruction: an identity map changes nothing, and other maps leave no stale attribute."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import attrs
import pytest
import strategies
import wrapt
from hypothesis import given
from results import assert_same, normalize_result

from tensorconv import nest


def map_identity(structure):
    return nest.map_structure(lambda leaf: leaf, structure)


def map_negation(structure):
    return nest.map_structure(lambda leaf: -leaf, structure)


@given(strategies.structures)
def test_map_identity_keeps_types_and_key_order(structure):
    before = normalize_result(structure)
    assert normalize_result(map_identity(structure)) == before == normalize_result(structure)


def test_map_standard_containers_keeps_constructor_arguments():
    assert_same(map_identity({"w": 1, "b": 2}), {"w": 1, "b": 2})
    assert_same(map_identity(collections.Counter(a=2)), collections.Counter(a=2))
    assert_same(map_negation(collections.deque([1], maxlen=2)), collections.deque([-1], maxlen=2))
    assert map_negation(collections.defaultdict(set, a=1)).default_factory is set
    assert map_negation(range(2)) == [0, -1]
    assert map_negation({"a": 1}.values()) == [-1]


def test_pack_sequence_as_truthy_counter_keeps_leaves():
    counter = type("Full", (collections.Counter,), {"__bool__": lambda self: True})(a=1)
    assert nest.pack_sequence_as(counter, [True])["a"] is True


def test_map_chain_map_copies_maps():
    chain = collections.ChainMap({"a": 1}, {"b": 2})
    assert map_negation(chain) == {"a": -1, "b": -2}
    map_identity(chain)["a"] = 9
    assert chain["a"] == 1


def test_map_namedtuple_skips_constructor():
    class Doubling(collections.namedtuple("Doubling", "x")):
        def __new__(cls, x):
            self = super().__new__(cls, 2 * x)
            self.note = "kept"
            return self

        @functools.cached_property
        def square(self):
            return self.x**2

    original = Doubling(1)
    assert original.square == 4
    result = nest.map_structure(lambda x: x + 1, original)
    assert (type(result), result.x, result.note, result.square) == (Doubling, 3, "kept", 9)


@pytest.mark.parametrize("slots", [False, True])
def test_map_attrs_class_skips_converters_and_caches(slots):
    @attrs.frozen(slots=slots, cache_hash=True)
    class Scaled:
        _value = attrs.field(converter=lambda x: 2 * x)
        extra = attrs.field(kw_only=True, default=1)

        @functools.cached_property
        def square(self):
            return self._value**2

    original = Scaled(1)
    assert (original.square, hash(original)) == (4, hash(map_identity(original)))
    result = nest.map_structure(lambda x: 3 * x, original)
    assert (result._value, result.square, hash(result)) == (6, 36, hash(Scaled(3, extra=3)))


@pytest.mark.parametrize("slots", [False, True])
def test_map_dataclass_skips_init(slots):
    class Base:
        __slots__ = ("note",)

    @nest.register_dataclass(static=["name"])
    @dataclasses.dataclass(frozen=True, slots=slots)
    class Layer(Base):
        name: str
        size: int

        def __post_init__(self):
            object.__setattr__(self, "size", 2 * self.size)
            object.__setattr__(self, "note", "kept")

    result = map_negation(Layer("a", 1))
    assert (result.name, result.size, result.note) == ("a", -2, "kept")


def test_map_attrs_exception_is_rebuilt():
    @attrs.define
    class Failure(Exception):
        code: int

    assert map_negation(Failure(3)).code == -3


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(items)
        self.tag = tag


class Span(tuple):
    def __new__(cls, start, stop, unit="s"):
        self = super().__new__(cls, (start, stop))
        self.unit, self.length = unit, stop - start
        return self


class Batch(dict):
    def __init__(self, items):
        super().__init__(items)
        self.total = sum(self.values())
        self.source = None


class SelfDict(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.__dict__ = self


class Frozen(Mapping):
    def __init__(self, label, items):
        self.label, self._items = label, dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize("items", [{}, {"w": 1, "b": 2}])
def test_map_dict_subclass_with_required_argument_is_rebuilt(items):
    result = map_negation(Tagged("mine", **items))
    assert_same(result, Tagged("mine", **map_negation(items)))
    assert result.tag == "mine"


def test_map_recomputes_derived_attributes_and_copies_others():
    batch = Batch({"a": 1, "b": 2})
    batch.source, batch.later = "disk", [1]
    assert vars(map_negation(batch)) == {"total": -3, "source": "disk", "later": [1]}
    span = map_negation(Span(1, 4, "ms"))
    assert (span, span.unit, span.length) == ((-1, -4), "ms", -3)


def test_map_updates_aliased_attributes():
    assert map_negation(SelfDict("name", a=1)).a == -1
    original = Frozen("label", {"a": 1})
    result = map_negation(original)
    assert (result.label, dict(result), dict(original)) == ("label", {"a": -1}, {"a": 1})


def test_map_ordered_dict_keeps_attributes():
    state = collections.OrderedDict(weight=1)
    state._metadata = {"version": 2}
    assert map_negation(state)._metadata == {"version": 2}


def test_map_constructor_that_changes_items_is_bypassed():
    class Clipped(list):
        def __init__(self, items):
            super().__init__(max(item, 0) for item in items)
            self.count = len(self)

    result = map_negation(Clipped([1, 2]))
    assert (type(result), result, result.count) == (Clipped, [-1, -2], 2)


def test_map_read_only_sequence_raises_with_path():
    class Squares(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return range(3)[index] ** 2

    assert nest.flatten(Squares()) == [0, 1, 4]
    with pytest.raises(TypeError, match="cannot rebuild a Squares") as caught:
        map_negation({"a": [0, Squares()]})
    assert caught.value.path == ("a", 1)


@pytest.mark.parametrize("target", [[1], {"a": 1}, strategies.Point(1, 2), Tagged("t", a=1)])
def test_map_proxy_returns_proxy(target):
    class AnnotatedProxy(wrapt.ObjectProxy):
        pass

    proxy = AnnotatedProxy(target)
    proxy._self_note = "kept"
    result = map_negation(proxy)
    assert (type(result), result._self_note) == (AnnotatedProxy, "kept")
    assert_same(result.__wrapped__, map_negation(target))


def test_map_container_with_native_state_raises():
    class Native(functools.partial, Sequence):
        def __new__(cls, first, second, *, label):
            return super().__new__(cls, print, first, second)

        def __len__(self):
            return len(self.args)

        def __getitem__(self, index):
            return self.args[index]

    with pytest.raises(TypeError, match="cannot rebuild a Native"):
        map_identity(Native(1, 2, label="a"))


def test_map_namedtuple_result_hashes_by_items():
    pair = collections.namedtuple("Pair", "first second")
    assert hash(nest.map_structure(abs, pair(-1, -2))) == hash((1, 2))
