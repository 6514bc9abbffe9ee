"""Reduce, prefix broadcasting, transpose, ravel, flat dicts, `none_is_leaf` and static fields."""

import collections
import dataclasses
import operator
import pickle

import attrs
import ml_dtypes
import numpy as np
import pytest
import strategies
from hypothesis import given
from results import assert_same
from strategies import Pair, Point

import tensorconv as tc
from tensorconv import nest


def is_tuple(value):
    return isinstance(value, tuple)


def test_reduce_structure_folds_in_flatten_order():
    structure = {"b": ["b", ("c", None)], "a": "a"}
    assert nest.reduce_structure(operator.add, structure, none_is_leaf=False) == "abc"
    assert nest.reduce_structure(lambda total, x: [*total, x], structure, [], is_leaf=is_tuple) == [
        *"ab",
        ("c", None),
    ]
    assert nest.reduce_structure(operator.add, [], initial=None) is None


def test_broadcast_prefix_keeps_containers_of_structure():
    structure = collections.OrderedDict(b=Point([1, 2], {}), a=Pair(3, None))
    assert_same(
        nest.broadcast_prefix({"a": "x", "b": Point("y", "z")}, structure),
        collections.OrderedDict(b=Point(["y", "y"], {}), a=Pair("x", "x")),
    )
    assert nest.broadcast_prefix(0, [1, None], none_is_leaf=False) == [0, None]
    assert nest.broadcast_prefix([(1, 2)], [[(0,), 0]], is_leaf=is_tuple) == [[(1, 2), (1, 2)]]


@pytest.mark.parametrize(
    ("prefix", "structure", "path"),
    [
        ({"a": [0, 0]}, {"a": [1, 2, 3]}, ("a",)),
        ({"a": [0]}, {"a": 1}, ("a",)),
        ([0, {"x": 0}], [1, {"y": 2}], (1,)),
        ([[0]], [(1,)], (0,)),
    ],
)
def test_broadcast_prefix_mismatch_raises_with_path(prefix, structure, path):
    with pytest.raises((tc.StructureError, tc.StructureTypeError)) as caught:
        nest.broadcast_prefix(prefix, structure)
    assert caught.value.path == path


def test_broadcast_prefix_below_leaf_of_structure_raises():
    with pytest.raises(tc.StructureError) as caught:
        nest.broadcast_prefix([[0]], [["text"]], is_leaf=lambda value: value == ["text"])
    assert caught.value.path == (0,)


def test_transpose_structure_pairs_by_key_and_inverts():
    rows = Point({"b": 1, "a": [2]}, {"a": [4], "b": 3})
    outer, inner = nest.treedef(Point(0, 0)), nest.treedef(rows.x)
    columns = nest.transpose_structure(outer, None, rows)
    assert_same(columns, {"b": Point(1, 3), "a": [Point(2, 4)]})
    assert nest.transpose_structure(inner, outer, columns) == rows
    assert nest.transpose_structure(nest.treedef([]), inner, []) == {"b": [], "a": [[]]}


@pytest.mark.parametrize(
    ("rows", "path"),
    [
        ({"x": {"a": [1]}, "y": {"a": [1, 2]}}, ("y", "a")),
        ({"x": {"a": [1]}, "y": {"b": [1]}}, ("y",)),
        ({"x": {"a": [1]}, "z": {"a": [1]}}, ()),
    ],
)
def test_transpose_structure_mismatch_raises_with_path(rows, path):
    with pytest.raises(tc.StructureError) as caught:
        nest.transpose_structure(nest.treedef({"x": 0, "y": 0}), None, rows)
    assert caught.value.path == path


def test_ravel_structure_mixed_dtypes_round_trip():
    structure = {
        "w": np.arange(6, dtype="f4").reshape(2, 3).T,
        "steps": np.int64(2**53),
        "mask": np.array([True, False]),
        "half": [np.ones(1, ml_dtypes.bfloat16), np.ones(1, "f2")],
        "empty": np.zeros((0, 2), "i1"),
        "bias": None,
    }
    vector, unravel = nest.ravel_structure(structure)
    assert_same(vector, np.array([1, 1, 1, 0, 2**53, 0, 3, 1, 4, 2, 5], "f8"))
    expected = structure | {"steps": np.array(2**53)}
    assert_same(unravel(vector), expected)
    assert_same(pickle.loads(pickle.dumps(unravel))(vector.tolist()), expected)


def test_ravel_structure_one_leaf_returns_new_vector():
    array = np.zeros(3, "f4")
    vector, unravel = nest.ravel_structure([array])
    assert not np.shares_memory(vector, array)
    assert_same(unravel(np.full(3, 0.1)), [np.full(3, 0.1, "f4")])
    vector, unravel = nest.ravel_structure({"a": ()})
    assert (vector.shape, unravel(vector)) == ((0,), {"a": ()})


@pytest.mark.parametrize(
    ("leaf", "path"),
    [
        (np.array([0, 2**53 + 1]), ("b", 1)),
        (np.array([2**63 - 1]), ("b", 0)),
        (np.array([2**64 - 1], "u8"), ("b", 0)),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), ("b", 1)),
        ("text", ("b",)),
        (np.zeros(1, "M8[s]"), ("b",)),
        (strategies.Sample(1, 2), ("b",)),
    ],
)
def test_ravel_structure_inexact_leaf_raises_with_path(leaf, path):
    with pytest.raises(tc.ConversionError) as caught:
        nest.ravel_structure({"a": 0.5, "b": leaf})
    assert caught.value.path == path


def test_unravel_invalid_vector_raises():
    _, unravel = nest.ravel_structure({"a": 0.5, "n": np.zeros(2, "u1")})
    for vector in [0, 1, 2.5], [0, 1, 256]:
        with pytest.raises(tc.ConversionError) as caught:
            unravel(np.array(vector))
        assert caught.value.path == ("n", 1)
    for shape in 2, 4, (1, 3):
        with pytest.raises(tc.ShapeError, match=r"must have shape \(3,\)"):
            unravel(np.zeros(shape))


@given(strategies.peer_structures(with_attrs=True))
def test_unflatten_from_dict_with_like_inverts_flatten_to_dict(structure):
    flat = nest.flatten_to_dict(structure, "::")
    assert list(flat.items()) == [
        ("::".join(map(str, path)), leaf) for path, leaf in nest.flatten_with_tuple_paths(structure)
    ]
    if structure is not None:
        shuffled = dict(reversed(flat.items()))
        assert_same(nest.unflatten_from_dict(shuffled, "::", like=structure), structure)


@pytest.mark.parametrize(
    ("structure", "path"), [({"a": {"b": 1}, "a/b": 2}, ("a/b",)), ([{0: 1, "0": 2}], (0, "0"))]
)
def test_flat_dict_duplicate_key_raises_with_path(structure, path):
    flat = dict(nest.flatten_with_joined_string_paths(structure))
    for call in nest.flatten_to_dict, lambda like: nest.unflatten_from_dict(flat, like=like):
        with pytest.raises(tc.StructureError, match="is also that of") as caught:
            call(structure)
        assert caught.value.path == path


def test_unflatten_from_dict_wrong_keys_raise_with_path():
    like = {"a": [0, 0]}
    with pytest.raises(KeyError, match="'a/1' is missing") as caught:
        nest.unflatten_from_dict(collections.defaultdict(int, {"a/0": 1}), like=like)
    assert caught.value.path == ("a", 1)
    with pytest.raises(tc.StructureError, match="no leaf with this key") as caught:
        nest.unflatten_from_dict({"a/0": 1, "a/1": 2, "b": 3}, like=like)
    assert caught.value.path == ("b",)


@pytest.mark.parametrize(
    "flat", [{"a": {}, "a/b": 1}, {"a/b/c": 1, "a/b": 2}, {"a": 1, "a/b/c": 2}]
)
def test_unflatten_from_dict_key_is_prefix_of_another_raises(flat):
    before = repr(flat)
    with pytest.raises(tc.StructureError, match="both a leaf and a container"):
        nest.unflatten_from_dict(flat)
    assert repr(flat) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: nest.reduce_structure(max, [[], {}]),
        lambda: nest.reduce_structure(None, [1]),
        lambda: nest.transpose_structure([0], None, [[1]]),
        lambda: nest.transpose_structure(nest.treedef([0]), [0], [[1]]),
        lambda: nest.transpose_structure(nest.treedef([]), None, []),
        lambda: nest.flatten_to_dict({}, ""),
        lambda: nest.flatten_with_joined_string_paths({}, None),
        lambda: nest.unflatten_from_dict({}, b"/"),
        lambda: nest.unflatten_from_dict([("a", 1)]),
        lambda: nest.unflatten_from_dict({0: 1}),
    ],
)
def test_invalid_arguments_raise_argument_error(call):
    with pytest.raises(tc.ArgumentError):
        call()


def test_none_is_leaf_false_skips_none_in_every_function():
    structure, options = {"a": None, "b": [1, None]}, {"none_is_leaf": False}
    expected = {"a": None, "b": [-1, None]}
    assert nest.flatten(structure, **options) == [1]
    assert nest.flatten(None, **options) == []
    assert nest.flatten_up_to(structure, expected, **options) == [-1]
    assert nest.flatten_with_tuple_paths(structure, **options) == [(("b", 0), 1)]
    assert nest.flatten_with_tuple_paths_up_to(structure, structure, **options) == [(("b", 0), 1)]
    assert nest.flatten_with_joined_string_paths(structure, **options) == [("b/0", 1)]
    assert nest.flatten_to_dict(structure, **options) == {"b/0": 1}
    assert list(nest.yield_flat_paths(structure, **options)) == [("b", 0)]
    for result in (
        nest.pack_sequence_as(structure, [-1], **options),
        nest.unflatten_from_dict({"b/0": -1}, like=structure, **options),
        nest.map_structure(operator.mul, structure, expected, **options),
        nest.map_structure_up_to(structure, operator.neg, structure, **options),
        nest.map_structure_with_paths(lambda path, x: -x, structure, **options),
        nest.map_structure_with_tuple_paths(lambda path, x: -x, structure, **options),
        nest.flatten_with_treedef(structure, **options)[1].unflatten([-1]),
    ):
        assert result == expected
    assert nest.flatten(structure, is_leaf=lambda x: x is None, **options) == [None, 1, None]


@pytest.mark.parametrize("other", [1, [], {}])
def test_map_structure_none_node_against_other_value_raises_with_path(other):
    for pair in ([0, None], [0, other]), ([0, other], [0, None]):
        with pytest.raises((tc.StructureError, tc.StructureTypeError)) as caught:
            nest.map_structure(max, *pair, none_is_leaf=False)
        assert caught.value.path == (1,)


def test_treedef_with_none_node_pickles_and_matches_only_none():
    treedef = nest.treedef([None, 1], none_is_leaf=False)
    loaded = pickle.loads(pickle.dumps(treedef))
    assert (loaded, hash(loaded), repr(loaded)) == (treedef, hash(treedef), "TreeDef([None, *])")
    assert treedef not in (nest.treedef([None, 1]), nest.treedef([(), 1]))
    assert loaded.flatten_up_to([None, None]) == [None]
    with pytest.raises(tc.StructureError):
        loaded.flatten_up_to([0, 1])


@pytest.mark.parametrize(
    ("static", "leaves"), [(None, [1]), ((), ["relu", 1]), (["weight"], ["relu"])]
)
@pytest.mark.parametrize("library", ["dataclasses", "attrs"])
def test_register_dataclass_static_argument_overrides_metadata(library, static, leaves):
    field, define = dataclasses.field, dataclasses.dataclass
    if library == "attrs":
        field, define = attrs.field, attrs.define

    @nest.register_dataclass(static=static)
    @define
    class Layer:
        name: str = field(metadata={"static": True})
        weight: int = field(metadata={"static": False})

    assert nest.flatten(Layer("relu", 1)) == leaves
    assert nest.pack_sequence_as(Layer("relu", 1), leaves) == Layer("relu", 1)
