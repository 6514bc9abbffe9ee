import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from results import assert_matches_peer, format_arguments, run_python
from tensorflow.python.util import nest as tf_nest

from tensorconv import nest

structures = strategies.peer_structures()


def assert_same_as_peer(name, *args, **kwargs):
    assert_matches_peer(getattr(nest, name), getattr(tf_nest, name), *args, **kwargs)


@given(structures)
def test_one_structure_functions_match_tensorflow(structure):
    for name in (
        "is_nested",
        "flatten_with_tuple_paths",
        "flatten_with_joined_string_paths",
        "list_to_tuple",
    ):
        assert_same_as_peer(name, structure)
    for name in "map_structure_with_paths", "map_structure_with_tuple_paths":
        assert_same_as_peer(name, format_arguments, structure)
    for strict in False, True:
        assert_same_as_peer("is_namedtuple", structure, strict)
    assert list(nest.yield_flat_paths(structure)) == list(tf_nest.yield_flat_paths(structure))
    assert_same_as_peer("get_traverse_shallow_structure", lambda x: type(x) is not tuple, structure)


@given(strategies.peer_structures(with_attrs=True))
def test_pack_sequence_as_matches_tensorflow(structure):
    assert_same_as_peer("flatten", structure)
    for leaves in tuple(range(len(tf_nest.flatten(structure)))), [1, 2], "ab":
        assert_same_as_peer("pack_sequence_as", structure, leaves)


@given(strategies.near_pairs(strategies.peer_structures(with_attrs=True)), st.booleans())
def test_two_structure_functions_match_tensorflow(pair, check_types):
    assert_same_as_peer("assert_same_structure", *pair, check_types)
    assert_same_as_peer("map_structure", format_arguments, *pair, check_types=check_types)


@given(strategies.near_pairs(structures))
def test_shallow_functions_match_tensorflow(pair):
    for name in "assert_shallow_structure", "flatten_up_to", "flatten_with_tuple_paths_up_to":
        assert_same_as_peer(name, *pair)
    assert_same_as_peer("map_structure_up_to", pair[0], format_arguments, pair[1])
    assert_same_as_peer("map_structure_with_tuple_paths_up_to", pair[0], format_arguments, pair[1])
    assert_same_as_peer("map_structure_with_paths", format_arguments, *pair)


@pytest.mark.parametrize(
    ("shallow", "full"),
    [
        ([0], (1,)),
        ([0], {0: 1}),
        ({0: 0}, [1]),
        ([0, 0], strategies.Point(1, 2)),
        ({"a": 0}, {"b": 1}),
    ],
)
def test_shallow_functions_without_check_types_match_tensorflow(shallow, full):
    assert_same_as_peer("assert_shallow_structure", shallow, full, False)
    assert_same_as_peer("flatten_up_to", shallow, full, False)


keys = st.recursive(st.integers(0, 9), lambda inner: st.tuples(inner, inner), max_leaves=3)


@given(st.dictionaries(keys, keys, max_size=3))
def test_flatten_dict_items_matches_tensorflow(dictionary):
    assert_same_as_peer("flatten_dict_items", dictionary)


def test_register_node_ragged_tensor_expands_as_in_tensorflow():
    source = """
        import tensorflow as tf
        from tensorconv import nest

        ragged = tf.ragged.constant([[1], [2, 3]])
        nest.register_node(
            tf.RaggedTensor,
            lambda x: ((x.values, x.row_splits), None),
            lambda _, children: tf.RaggedTensor.from_row_splits(*children),
            composite=True,
        )
        for module in nest, tf.nest:
            print(len(module.flatten(ragged)), len(module.flatten(ragged, True)), end=";")
    """
    assert run_python(source) == "1 2;1 2;"
