"""Which values are nodes, and in what order their leaves come."""

import array
import collections
import dataclasses
import enum
import gc
import math
import os
import types
import weakref
from collections.abc import Mapping
from unittest import mock

import numpy as np
import pytest
import strategies
import wrapt
from hypothesis import given
from hypothesis import strategies as st
from results import assert_same
from strategies import Pair, Point, Sample

import tensorconv as tc
from tensorconv import nest

LEAVES = [
    *(None, "ab", collections.UserString("ab"), b"ab", bytearray(2), memoryview(b"ab")),
    *(array.array("i", [1]), {1}, frozenset([1]), np.zeros(2), np.ma.zeros(2), np.float32(1)),
    *(Sample(1, 2), os.stat("."), Pair, slice(2), iter([1]), mock.Mock(spec=list)),
]


@pytest.mark.parametrize("leaf", LEAVES, ids=lambda leaf: type(leaf).__name__)
def test_is_nested_leaf_is_false(leaf):
    assert not nest.is_nested(leaf)
    assert nest.flatten([leaf])[0] is leaf


@pytest.mark.parametrize(
    ("node", "paths"),
    [
        ([1, 2], [0, 1]),
        (range(1, 3), [0, 1]),
        (collections.deque([1, 2]), [0, 1]),
        (collections.UserList([1, 2]), [0, 1]),
        (os.terminal_size([1, 2]), [0, 1]),
        ({"b": 1, "a": 2}.values(), [0, 1]),
        (Point(1, 2), ["x", "y"]),
        (Pair(1, 2), ["left", "right"]),
        (collections.OrderedDict(b=2, a=1), ["a", "b"]),
        (types.MappingProxyType({"b": 2, "a": 1}), ["a", "b"]),
        (collections.ChainMap({"b": 2}, {"a": 1, "b": 0}), ["a", "b"]),
        (wrapt.ObjectProxy(Point(1, 2)), ["x", "y"]),
        (wrapt.ObjectProxy(wrapt.ObjectProxy({"b": 2, "a": 1})), ["a", "b"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_flatten_with_tuple_paths_node_gives_keys(node, paths):
    assert nest.is_sequence(node)
    assert nest.flatten_with_tuple_paths(node) == [((paths[0],), 1), ((paths[1],), 2)]


def test_flatten_proxies_classifies_each_instance():
    table = strategies.Table(a=3)
    proxies = [*map(wrapt.ObjectProxy, [1, [2], "text"]), weakref.proxy(table)]
    assert nest.flatten(proxies) == [1, 2, "text", 3]
    nest.assert_same_structure(proxies, [0, [0], 0, {"a": 0}])


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"
    BLUE = "b"


@pytest.mark.parametrize(
    "keys",
    [
        ["", "B", "a", "a\0", "ab", "é", "日本", "😀"],
        [-(2**70), -1, 0, 0.5, True, 2**40],
        [None, 0, 2.5, "a", "k", (0, 1), (0, "a"), ("a", 0)],
        list(Colour),
        [frozenset(), frozenset([1]), frozenset([1, 2])],
        sorted(f"key_{n}" for n in range(100)),
        list(range(-50, 50)),
    ],
)
@given(data=st.data())
def test_flatten_key_order_ignores_insertion_order(keys, data):
    shuffled = {key: key for key in data.draw(st.permutations(keys))}
    assert nest.flatten(shuffled, is_leaf=lambda value: value is not shuffled) == keys
    assert list(nest.map_structure(str, dict.fromkeys(shuffled))) == list(shuffled)


@pytest.mark.parametrize("keys", [(frozenset([1]), frozenset([2])), (math.nan, 1.0), (int, str)])
def test_unordered_keys_match_by_key_and_flatten_raises(keys):
    first, second = {"x": {keys[0]: 1, keys[1]: 2}}, {"x": {keys[1]: 20, keys[0]: 10}}
    nest.assert_same_structure(first, second)
    assert nest.map_structure(lambda a, b: a + b, first, second) == {
        "x": {keys[0]: 11, keys[1]: 22}
    }
    assert nest.map_structure_up_to(first, lambda b: b, second) == second
    for call in (
        nest.flatten,
        nest.treedef,
        nest.flatten_with_tuple_paths,
        lambda s: nest.flatten_up_to(s, s),
        lambda s: nest.pack_sequence_as(s, [1, 2]),
    ):
        with pytest.raises(TypeError, match="no strict order") as caught:
            call(first)
        assert caught.value.path == ("x",)


def test_map_structure_mixed_keys_keeps_order():
    assert_same(nest.map_structure(str.upper, {"k": "b", 0: "a"}), {"k": "B", 0: "A"})


def test_map_structure_reordered_ordered_dict_keeps_order():
    ordered = collections.OrderedDict(a=1, b=2, c=3)
    ordered.move_to_end("a")
    assert list(nest.map_structure(abs, ordered).items()) == [("b", 2), ("c", 3), ("a", 1)]


def test_flatten_dict_subclass_ignores_getitem():
    class Doubling(dict):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    assert nest.flatten_with_tuple_paths(Doubling(a=1)) == [(("a",), 1)]
    assert nest.map_structure(abs, Doubling(a=1))["a"] == 2


def test_flatten_after_abc_registration_enters_class():
    class Late:
        def __iter__(self):
            return iter("a")

        def __getitem__(self, key):
            return 7

    late = Late()
    assert nest.flatten(late) == [late]
    Mapping.register(Late)
    assert nest.flatten(late) == [7]


def test_type_caches_release_classes():
    references = []
    for index in range(300):
        for cls, arguments in (
            (type("Leaf", (), {}), ()),
            (type("Items", (list,), {}), ([1],)),
            (collections.namedtuple("Row", "x"), (1,))
            if index < 20
            else (type("T", (dict,), {}), ()),
            (dataclasses.make_dataclass("D", ["x"]), (1,))
            if index < 20
            else (type("U", (), {}), ()),
        ):
            tc.convert(nest.map_structure(lambda x: x, cls(*arguments)))
            references.append(weakref.ref(cls))
    del cls
    gc.collect()
    assert not any(reference() for reference in references)


def test_namedtuple_checks_compare_name_and_fields():
    class Child(Point):
        pass

    class HandWritten(tuple):
        _fields = ("x", "y")

    class Numbered(tuple):
        _fields = (1, 2)

    values = [
        Point(1, 2),
        Child(1, 2),
        HandWritten(),
        Numbered(),
        (1, 2),
        wrapt.ObjectProxy(Point(1, 2)),
    ]
    assert [nest.is_namedtuple(v) for v in values] == [True, True, True, False, False, True]
    assert [nest.is_namedtuple(v, strict=True) for v in values[:3]] == [True, False, True]
    assert nest.same_namedtuples(Point(1, 2), collections.namedtuple("Point", "x y")(3, 4))
    assert not nest.same_namedtuples(Point(1, 2), strategies.Other(1, 2))
    assert not nest.same_namedtuples(Point(1, 2), collections.namedtuple("Point", "y x")(3, 4))
    with pytest.raises(RuntimeError, match="tuple has no `_fields`"):
        nest.same_namedtuples(Point(1, 2), (1, 2))


def test_map_structure_is_leaf_allows_deeper_other_structures():
    first = {"a": None, "b": [1, (2, 3)]}
    assert nest.flatten(first, is_leaf=lambda x: type(x) is tuple) == [None, 1, (2, 3)]
    second = {"a": [5, 6], "b": [7, (8, 9)]}
    assert nest.map_structure(lambda a, b: b, first, second, is_leaf=lambda x: x is None) == second
    with pytest.raises(ValueError, match="is a sequence"):
        nest.map_structure(lambda a, b: b, first, second, is_leaf=lambda x: x == 1)


def test_map_structure_result_in_cycle_is_collected():
    class Marker:
        pass

    def create_cycle():
        result = nest.map_structure(lambda _: Marker(), {"a": 1})
        result["a"].owner = result
        return weakref.ref(result["a"])

    reference = create_cycle()
    gc.collect()
    assert reference() is None
