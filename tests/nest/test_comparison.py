import collections

import numpy as np
import pytest
from strategies import Items, Other, Pair, Point

from tensorconv import nest, tree


class Child(Point):
    pass


def test_assert_same_structure_mismatch_has_documented_message():
    with pytest.raises(ValueError, match="same nested structure") as caught:
        nest.assert_same_structure((((1, 2), 3), 4, (5, 6)), ("spam", "eggs"))
    assert str(caught.value) == (
        "The two structures don't have the same nested structure.\n\n"
        "First structure: type=tuple str=(((1, 2), 3), 4, (5, 6))\n\n"
        "Second structure: type=tuple str=('spam', 'eggs')\n\n"
        'More specifically: Substructure "type=tuple str=((1, 2), 3)" is a sequence, '
        'while substructure "type=str str=spam" is not\n'
        "At: [0]"
    )


@pytest.mark.parametrize(
    ("first", "second", "error", "phrase", "path"),
    [
        ([1], (1,), TypeError, "don't have the same sequence type", ()),
        ([1], (1, 2), TypeError, "don't have the same sequence type", ()),
        (Point(1, 2), Child(1, 2), TypeError, "don't have the same sequence type", ()),
        (Point(1, 2), Other(1, 2), TypeError, "don't have the same sequence type", ()),
        ([0], range(1), TypeError, "don't have the same sequence type", ()),
        ({"a": [1]}, {"b": 1}, ValueError, "don't have the same set of keys", ()),
        ({"a": 1}, {"a": 1, "b": 1}, ValueError, "don't have the same set of keys", ()),
        ([1], [1, 2], ValueError, "don't have the same number of elements", ()),
        ([[1], 2], [(1,)], TypeError, "don't have the same sequence type", (0,)),
        (Pair(1, [2]), Pair(1, 2), ValueError, "is a sequence, while", ("right",)),
        ({"b": [1], "a": [1]}, {"b": 1, "a": 1}, ValueError, "is a sequence, while", ("a",)),
    ],
)
def test_assert_same_structure_difference_raises_with_path(first, second, error, phrase, path):
    calls = []
    for a, b in (first, second), (second, first):
        with pytest.raises(error, match=phrase) as caught:
            nest.assert_same_structure(a, b)
        assert caught.value.path == path
        with pytest.raises(error, match=phrase):
            nest.map_structure(lambda *leaves: calls.append(leaves), a, a, b)
    assert not calls


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], Items([2])),
        ({"a": 1, "b": 2}, collections.UserDict(b=1, a=2)),
        (Point(1, 2), collections.namedtuple("Point", "x y")(3, 4)),
        ({1: "a"}, {1.0: np.zeros(2)}),
    ],
)
def test_assert_same_structure_equivalent_classes_match(first, second):
    nest.assert_same_structure(first, second)
    assert type(nest.map_structure(lambda a, b: b, first, second)) is type(first)


def test_assert_same_structure_one_short_list_reports_its_path():
    first, second = [[0] * 30 for _ in range(300)], [[0] * (30 - (n == 217)) for n in range(300)]
    with pytest.raises(ValueError, match=r"first has 30, and the second has 29\nAt: \[217\]"):
        nest.assert_same_structure(first, second)


def test_map_structure_without_check_types_pairs_by_position():
    result = nest.map_structure(
        lambda *leaves: leaves, {"b": 1, "a": 2}, {"y": 3, "x": 4}, (5, 6), check_types=False
    )
    assert result == {"a": (2, 4, 5), "b": (1, 3, 6)}
    with pytest.raises(TypeError, match="no order"):
        nest.assert_same_structure({int: 1, str: 2}, [1, 2], check_types=False)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: nest.map_structure("text", [1]), TypeError),
        (lambda: nest.map_structure(abs), ValueError),
        (lambda: nest.map_structure(abs, [1], check=False), ValueError),
        (lambda: nest.map_structure_with_paths(abs), ValueError),
        (lambda: nest.pack_sequence_as([0, 0], [1]), ValueError),
        (lambda: nest.pack_sequence_as([0], [1, 2]), ValueError),
        (lambda: nest.pack_sequence_as(0, []), ValueError),
        (lambda: nest.pack_sequence_as([0], "a"), TypeError),
        (lambda: nest.pack_sequence_as([0], np.zeros(1)), TypeError),
        (lambda: nest.pack_sequence_as([0], iter([1])), TypeError),
        (lambda: nest.pack_sequence_as([0], Pair(1, 2)), TypeError),
        (lambda: nest.flatten_dict_items([]), TypeError),
        (lambda: nest.flatten_dict_items({(1, 2): (1,)}), ValueError),
        (lambda: nest.flatten_dict_items({(1, 2): (1, 2), 1: 3}), ValueError),
        (lambda: nest.get_traverse_shallow_structure(lambda x: 1, [1]), TypeError),
        (lambda: nest.get_traverse_shallow_structure(lambda x: [[True]], [[1]]), TypeError),
        (lambda: nest.get_traverse_shallow_structure(lambda x: [True], [1, 2]), ValueError),
    ],
)
def test_invalid_arguments_raise_with_path(call, error):
    with pytest.raises(error) as caught:
        call()
    assert hasattr(caught.value, "path")


@pytest.mark.parametrize(
    ("shallow", "full", "error", "path"),
    [
        ({"a": [0, [0]]}, {"a": [1, 2]}, TypeError, ("a", 1)),
        ([0, (0,)], [1, [2]], TypeError, (1,)),
        ([[], [0]], [[], [1, 2]], ValueError, (1,)),
        ({"a": 0}, {"b": 0}, ValueError, ()),
        ((0, 0), Point(1, 2), ValueError, ()),
    ],
)
def test_flatten_up_to_mismatch_raises_with_path(shallow, full, error, path):
    for function in nest.flatten_up_to, tree.flatten_up_to, nest.flatten_with_tuple_paths_up_to:
        with pytest.raises(error) as caught:
            function(shallow, full)
        assert caught.value.path == path


def test_tree_map_structure_up_to_extra_items_are_skipped_only_there():
    full = {"a": (1, 2), "b": 3}
    assert tree.map_structure_up_to({"a": [0]}, str, full) == {"a": ["1"]}
    with pytest.raises(ValueError, match="sequence length"):
        tree.map_structure_with_path(lambda path, a, b: a, {"a": [0, 0]}, full)
    with pytest.raises(ValueError, match="sequence length"):
        nest.map_structure_up_to({"a": 0}, str, full)


def test_map_structure_with_paths_forwards_keywords():
    result = nest.map_structure_with_paths(lambda p, x, path: (p, x, path), [{"a": 1}], path=2)
    assert result == [{"a": ("0/a", 1, 2)}]


def test_get_traverse_shallow_structure_accepts_flag_per_child():
    def select_children(value):
        return (True, False) if isinstance(value, tuple) else True

    assert nest.get_traverse_shallow_structure(select_children, [([1], [2]), [3]]) == [
        ([True], False),
        [True],
    ]


def test_traverse_visits_in_key_order_and_maps_to_none():
    seen = []
    tree.traverse(seen.append, {"b": [1], "a": 2}, top_down=False)
    assert seen == [2, 1, [1], {"b": [1], "a": 2}]
    assert tree.traverse(lambda x: tree.MAP_TO_NONE if x == [1] else None, [[1], 2]) == [None, 2]
