import collections
import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
import strategies
import wrapt
from hypothesis import given
from results import assert_same, run_python
from strategies import Pair, Point

import tensorconv as tc
from tensorconv import nest


class Box:
    def __init__(self, items, label=None):
        self.items, self.label = list(items), label


class Sparse(Box):
    pass


@dataclasses.dataclass
class Layer:
    weight: object
    name: object


nest.register_node(Box, lambda box: (iter(box.items), box.label), lambda m, items: Box(items, m))
nest.register_node(
    Sparse, lambda box: (box.items, box.label), lambda m, items: Sparse(items, m), composite=True
)
nest.register_dataclass(Layer, static="name")


@given(strategies.structures)
def test_treedef_after_pickling_unflattens_structure(structure):
    try:
        leaves, treedef = nest.flatten_with_treedef(structure)
    except tc.StructureTypeError:
        return
    loaded = pickle.loads(pickle.dumps(treedef))
    assert (loaded, hash(loaded), repr(loaded)) == (treedef, hash(treedef), repr(treedef))
    assert loaded.paths == list(nest.yield_flat_paths(structure))
    assert loaded.num_leaves == len(leaves)
    assert loaded.flatten_up_to(structure) == leaves
    for _ in range(2):
        assert_same(loaded.unflatten(iter(leaves)), structure)
        assert_same(treedef.unflatten(leaves), structure)


def test_treedef_equality_compares_classes_and_metadata():
    structures = [0, [], (), [0], (0,), [[], 0], [0, []], [[0]], {"a": 0}, {"b": 0}, Point(0, 0)]
    structures += [
        collections.OrderedDict(a=0),
        Box([0]),
        Box([0], "m"),
        Layer(0, "a"),
        Layer(0, []),
    ]
    treedefs = list(map(nest.treedef, structures))
    assert [[a == b for b in treedefs] for a in treedefs] == np.eye(len(treedefs)).tolist()
    assert len({*treedefs, *map(nest.treedef, structures)}) == len(treedefs)
    same_name = collections.namedtuple("Point", "x y")
    for a, b in ({"a": 0, 1: 0, 2.5: 0}, {2.5: 0, 1.0: 0, "a": 0}), (Point(0, 0), same_name(0, 0)):
        assert {nest.treedef(a)} == {nest.treedef(b)}


def test_treedef_repr_shows_each_node_kind():
    structure = [(1,), Point(1, {}), collections.OrderedDict(a=1), Layer(1, "n"), Box([])]
    assert repr(nest.treedef(structure)) == (
        "TreeDef([(*,), Point(x=*, y={}), OrderedDict({'a': *}), Layer[('n',)](weight=*), Box()])"
    )
    assert repr(nest.treedef(1)) == "TreeDef(*)"


def test_treedef_setattr_raises():
    treedef = nest.treedef([1])
    for name in "num_leaves", "paths", "other":
        with pytest.raises(AttributeError):
            setattr(treedef, name, 2)
    assert copy.deepcopy(treedef) is treedef
    with pytest.raises(TypeError, match=r"use nest\.treedef"):
        nest.TreeDef()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"a": x},
        lambda x: {2.5: x},
        lambda x: collections.OrderedDict(a=x),
        lambda x: collections.ChainMap({"a": x}, {}),
        lambda x: collections.UserList([x]),
        lambda x: wrapt.ObjectProxy([x]),
        lambda x: Pair(x, x),
    ],
)
def test_treedef_references_no_leaf(make):
    leaf = np.zeros(1)
    treedef, reference = nest.treedef(make(leaf)), weakref.ref(leaf)
    del leaf
    assert reference() is None
    assert treedef.num_leaves


def test_treedef_in_cycle_with_class_is_collected():
    cls = collections.namedtuple("Row", "x")
    cls.treedef = nest.treedef(cls(1))
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None


def test_unflatten_wrong_leaf_count_raises():
    with pytest.raises(ValueError, match="had 2 elements, but flat_sequence had 1"):
        nest.treedef([1, 2]).unflatten([1])


def test_matching_different_metadata_raises():
    nest.assert_same_structure(Box([1], np.zeros(2)), Box([2], np.zeros(2)))
    for a, b in (Box([1], np.zeros(2)), Box([1], np.ones(2))), (Layer(1, "a"), Layer(1, "b")):
        for call in (
            nest.assert_same_structure,
            nest.flatten_up_to,
            lambda a, b: nest.map_structure(max, a, b),
            lambda a, b: nest.treedef(a).flatten_up_to(b),
        ):
            with pytest.raises(ValueError, match="don't have the same metadata"):
                call([a], [b])


def test_composite_without_expand_composites_is_leaf():
    sparse = Sparse([1, [2]], "m")
    assert nest.flatten([sparse]) == [sparse]
    assert nest.flatten([sparse], expand_composites=True) == [1, 2]
    assert nest.pack_sequence_as(sparse, [3, 4], expand_composites=True).items == [3, [4]]
    assert nest.map_structure(str, sparse, expand_composites=True).items == ["1", ["2"]]
    assert nest.flatten_up_to(Sparse([0, 0], "m"), sparse, expand_composites=True) == [1, [2]]
    nest.assert_same_structure(sparse, 0)
    with pytest.raises(ValueError, match="is a sequence"):
        nest.assert_same_structure(sparse, 0, expand_composites=True)


def test_register_dataclass_affects_only_exact_class():
    cls = dataclasses.make_dataclass("Late", ["x"])
    child = type("Child", (cls,), {})(1)
    assert nest.flatten(cls(1)) == [cls(1)]
    nest.register_dataclass(cls)
    assert nest.flatten([cls(1), child]) == [1, child]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nest.register_node(Box, tuple, tuple), "already registered"),
        (lambda: nest.register_node(dict, tuple, tuple), "built in"),
        (lambda: nest.register_node(Box([]), tuple, tuple), "expected a class"),
        (lambda: nest.register_node(set, None, tuple), "flatten must be callable"),
        (lambda: nest.register_dataclass(set), "expected a dataclass"),
        (lambda: nest.register_dataclass(strategies.Sample, static=["x"]), "no field 'x'"),
    ],
)
def test_register_invalid_arguments_raise(call, message):
    with pytest.raises(tc.ArgumentError, match=message):
        call()


def test_treedef_incompatible_pickle_raises():
    version, count, (node,) = nest.treedef(Point(1, 2)).__reduce__()[1]
    with pytest.raises(RuntimeError, match="its fields have changed"):
        nest.TreeDef(version, count, [(*node[:2], ("y", "x"), *node[3:])])
    with pytest.raises(RuntimeError, match="damaged"):
        nest.TreeDef(version, count + 1, [node])
    with pytest.raises(ValueError, match="newer tensorconv"):
        nest.TreeDef(version + 1, count, [node])


def test_tree_install_replaces_module():
    printed = run_python("""
        import sys, types, tensorconv
        sys.modules["tree"] = types.ModuleType("tree")
        try:
            tensorconv.tree.install()
        except RuntimeError:
            del sys.modules["tree"]
            tensorconv.tree.install()
            tensorconv.tree.install()
        import tree
        print(tree is tensorconv.tree)
    """)
    assert printed == "True"


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, strategies.Table])
def test_treedef_of_proxy_equals_that_of_target(mapping):
    entries = mapping(b=1, a=2)
    unproxied, proxied = nest.treedef(entries), nest.treedef(wrapt.ObjectProxy(entries))
    loaded = pickle.loads(pickle.dumps(proxied))
    assert unproxied == proxied == loaded == unproxied
    assert hash(unproxied) == hash(proxied) == hash(loaded)
    assert unproxied != nest.treedef(wrapt.ObjectProxy(mapping(b=1, c=2)))
    assert_same(loaded.unflatten([2, 1]).__wrapped__, entries)
