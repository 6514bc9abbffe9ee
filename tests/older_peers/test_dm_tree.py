import strategies
import tree as dm
from hypothesis import given
from hypothesis import strategies as st
from results import assert_matches_peer, format_arguments

import tensorconv as tc

structures = strategies.peer_structures(with_attrs=True)


def assert_same_as_peer(name, *args, **kwargs):
    assert_matches_peer(getattr(tc.tree, name), getattr(dm, name), *args, **kwargs)


@given(structures, st.booleans())
def test_one_structure_functions_match_dm_tree(structure, top_down):
    for name in "is_nested", "flatten", "flatten_with_path":
        assert_same_as_peer(name, structure)
    for name in "map_structure", "map_structure_with_path":
        assert_same_as_peer(name, format_arguments, structure)
    for leaves in list(range(len(dm.flatten(structure)))), [1, 2], "ab":
        assert_same_as_peer("unflatten_as", structure, leaves)
    assert_same_as_peer(
        "traverse", lambda x: repr(x) if type(x) is tuple else None, structure, top_down
    )
    assert_same_as_peer(
        "traverse_with_path", lambda p, x: p if len(p) == 2 else None, structure, top_down
    )


@given(strategies.near_pairs(structures), st.booleans())
def test_two_structure_functions_match_dm_tree(pair, check_types):
    assert_same_as_peer("assert_same_structure", *pair, check_types)
    assert_same_as_peer("map_structure", format_arguments, *pair, check_types=check_types)
    assert_same_as_peer("flatten_up_to", *pair, check_types)
    assert_same_as_peer("flatten_with_path_up_to", *pair, check_types)


@given(strategies.near_pairs(structures))
def test_map_structure_up_to_matches_dm_tree(pair):
    # dm-tree indexes into text and sets, which are leaves.
    shallow, full = pair[0], tc.nest.map_structure(lambda leaf: 0, pair[1])
    assert_same_as_peer("map_structure_up_to", shallow, format_arguments, full)
    assert_same_as_peer("map_structure_with_path_up_to", shallow, format_arguments, full)


def test_map_structure_frozenset_keys_pair_by_key_unlike_dm_tree():
    a, b = frozenset("a"), frozenset("b")
    structures = {a: "a", b: "b"}, {b: "b", a: "a"}
    assert dm.map_structure(lambda *leaves: leaves, *structures)[a] == ("a", "b")
    assert tc.tree.map_structure(lambda *leaves: leaves, *structures)[a] == ("a", "a")
