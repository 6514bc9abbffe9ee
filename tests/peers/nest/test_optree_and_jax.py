"""The functions of `nest` against their counterparts in optree and JAX."""

import dataclasses

import jax
import numpy as np
import optree
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from jax import flatten_util
from results import assert_same, format_arguments
from strategies import Point

import tensorconv as tc
from tensorconv import nest


def make_structures(leaves, max_leaves=8):
    """Return structures of the containers that all three libraries treat alike."""

    def make_nodes(children):
        items = st.lists(children, max_size=3)
        entries = st.dictionaries(st.sampled_from(["a", "b", "ab", "é"]), children, max_size=3)
        # JAX returns dicts with sorted keys.
        dicts = entries.map(lambda value: dict(sorted(value.items())))
        return items | items.map(tuple) | dicts | st.builds(Point, children, children)

    return st.recursive(leaves, make_nodes, max_leaves=max_leaves)


structures = make_structures(st.integers(0, 99) | st.none())
small_structures = make_structures(st.integers(0, 99) | st.none(), 4)
arrays = st.builds(
    lambda shape, dtype, start: (np.arange(np.prod(shape)) + start).astype(dtype).reshape(shape),
    st.sampled_from([(), (1,), (3,), (2, 2), (0, 2)]),
    st.sampled_from(["f4", "f2", "i2", "u1"]),
    st.integers(0, 99),
)


def get_jax_options(none_is_leaf):
    return {"is_leaf": lambda value: none_is_leaf and value is None}


@given(structures, st.booleans())
def test_flatten_map_and_reduce_match_peers(structure, none_is_leaf):
    options, jax_options = {"none_is_leaf": none_is_leaf}, get_jax_options(none_is_leaf)
    leaves, treedef = nest.flatten_with_treedef(structure, **options)
    assert leaves == optree.tree_leaves(structure, **options)
    assert leaves == jax.tree.leaves(structure, **jax_options)
    assert_same(treedef.unflatten(leaves), structure)
    for function, in_optree, in_jax, last in (
        (nest.map_structure, optree.tree_map, jax.tree.map, structure),
        (nest.reduce_structure, optree.tree_reduce, jax.tree.reduce, "initial"),
    ):
        result = function(format_arguments, structure, last, **options)
        assert_same(result, in_optree(format_arguments, structure, last, **options))
        assert_same(result, in_jax(format_arguments, structure, last, **jax_options))


@given(small_structures, st.data(), st.booleans())
def test_broadcast_prefix_matches_peers(prefix, data, none_is_leaf):
    options = {"none_is_leaf": none_is_leaf}
    structure = nest.map_structure(lambda _: data.draw(small_structures), prefix, **options)
    result = nest.broadcast_prefix(prefix, structure, **options)
    assert_same(result, optree.tree_broadcast_prefix(prefix, structure, **options))
    if not none_is_leaf:
        assert_same(result, jax.tree.broadcast(prefix, structure))


@given(small_structures, small_structures)
def test_broadcast_prefix_raises_when_optree_does(prefix, structure):
    try:
        expected = optree.tree_broadcast_prefix(prefix, structure)
    except ValueError:
        with pytest.raises((tc.StructureError, tc.StructureTypeError)):
            nest.broadcast_prefix(prefix, structure, none_is_leaf=False)
    else:
        assert_same(nest.broadcast_prefix(prefix, structure, none_is_leaf=False), expected)


@given(small_structures, small_structures)
def test_transpose_structure_matches_peers(outer, inner):
    outer, inner = [outer, 0], (inner, 0)  # optree requires a leaf in each.
    structure = jax.tree.map(lambda x: jax.tree.map(lambda y: f"{x},{y}", inner), outer)
    treedefs = [nest.treedef(level, none_is_leaf=False) for level in (outer, inner)]
    result = nest.transpose_structure(*treedefs, structure)
    assert_same(result, jax.tree.transpose(*map(jax.tree.structure, (outer, inner)), structure))
    assert_same(
        result, optree.tree_transpose(*map(optree.tree_structure, (outer, inner)), structure)
    )
    if None not in nest.flatten(inner):
        assert_same(result, nest.transpose_structure(treedefs[0], None, structure))


@given(make_structures(arrays | st.none()))
def test_ravel_structure_matches_optree(structure):
    structure = [structure, np.zeros(1, "u1")]
    vector, unravel = nest.ravel_structure(structure)
    expected, expected_unravel = optree.integrations.numpy.tree_ravel(structure)
    assert_same(vector, expected)
    assert_same(unravel(vector + 1), expected_unravel(expected + 1))


def test_ravel_structure_of_jax_arrays_matches_jax():
    structure = {"w": jax.numpy.eye(2), "b": (jax.numpy.float32(3), None)}
    assert_same(
        nest.ravel_structure(structure)[0], np.asarray(flatten_util.ravel_pytree(structure)[0])
    )


def test_ravel_structure_with_scipy_minimizes():
    start, unravel = nest.ravel_structure({"w": np.zeros((2, 2)), "b": 0.0})

    def compute_loss(vector):
        parameters = unravel(vector)
        return ((parameters["w"] - np.eye(2)) ** 2).sum() + (parameters["b"] - 3) ** 2

    result = unravel(scipy.optimize.minimize(compute_loss, start).x)
    np.testing.assert_allclose(result["w"], np.eye(2), atol=1e-5)
    np.testing.assert_allclose(result["b"], 3, atol=1e-5)


@given(structures)
def test_flatten_to_dict_matches_jax_keys(structure):
    assert nest.flatten_to_dict(structure, none_is_leaf=False) == {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(structure)
    }


def test_register_dataclass_static_metadata_matches_jax():
    @nest.register_dataclass
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        name: str = dataclasses.field(metadata={"static": True})
        weights: list

    layer = Layer("dense", [1, 2])
    assert nest.flatten(layer) == jax.tree.leaves(layer) == [1, 2]
    assert nest.map_structure(str, layer) == jax.tree.map(str, layer)
