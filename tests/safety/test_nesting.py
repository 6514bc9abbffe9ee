"""The limit on nesting, and cycles."""

import collections
import copy
import functools
import pickle

import pytest
from safety.calls import (
    SHALLOW_CALLS,
    TRAVERSALS,
    Box,
    Pair,
    Point,
    count_leaves,
    make_leaf,
    return_last,
)
from safety.child import in_child, run_on_small_stack

import tensorconv as tc
from tensorconv import nest, tree

LIMIT = 1000
WRAPPERS = [
    lambda inner: {"k": inner},
    lambda inner: [inner],
    lambda inner: (inner,),
    lambda inner: {0: inner},
    lambda inner: Point((), inner),
    lambda inner: collections.OrderedDict(k=inner),
    lambda inner: Pair(inner, ()),
    lambda inner: Box([inner]),
]


@functools.cache
def make_chain(depth, kinds=tuple(WRAPPERS)):
    """Return containers, each inside the next. They are cached, because freeing them uses stack."""
    structure = make_leaf()
    for level in range(depth):
        structure = kinds[level % len(kinds)](structure)
    return structure


def test_call_tables_cover_every_public_function():
    modules = {"nest": nest, "tree": tree}
    names = [name.split()[0].split(".") for name in TRAVERSALS | SHALLOW_CALLS if "." in name]
    covered = {getattr(modules[module], name) for module, name in names}
    covered |= {nest.register_node, nest.register_dataclass, tree.install}
    for module in modules.values():
        for name in module.__all__:
            assert name[0].isupper() or getattr(module, name) in covered, name


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_on_small_stack_raises_only_above_depth_limit(name):
    deepest, too_deep = make_chain(LIMIT), [make_chain(LIMIT + 1), make_chain(200_000)]

    def traverse_structures():
        TRAVERSALS[name](deepest, deepest, return_last)
        for structure in too_deep:
            with pytest.raises(RecursionError, match="1000 levels deep, with no cycle") as caught:
                TRAVERSALS[name](structure, structure, return_last)
            assert type(caught.value) is tc.NestingError
            assert len(caught.value.path) == LIMIT
            assert len(str(caught.value).encode()) < 2000

    run_on_small_stack(traverse_structures)


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_ignores_recursion_limit(name):
    deepest = make_chain(LIMIT, (WRAPPERS[0], WRAPPERS[2]))
    TRAVERSALS[name](deepest, deepest, return_last)


@in_child
def test_map_structure_at_depth_limit_rebuilds_structure():
    deepest = make_chain(LIMIT)
    rebuilt = run_on_small_stack(lambda: nest.map_structure(len, deepest))
    nest.assert_same_structure(rebuilt, deepest)
    assert nest.flatten(rebuilt) == [2]


@in_child
def test_treedef_at_depth_limit_supports_all_operations():
    deepest = make_chain(LIMIT)

    def use_treedef():
        treedef, other = nest.treedef(deepest), nest.treedef(nest.map_structure(len, deepest))
        loaded = pickle.loads(pickle.dumps(treedef))
        assert treedef == other == loaded == copy.deepcopy(treedef)
        assert hash(treedef) == hash(other) == hash(loaded)
        assert repr(treedef) == repr(loaded)
        assert [len(path) for path in loaded.paths] == [LIMIT]
        assert count_leaves(loaded.unflatten([0])) == 1

    run_on_small_stack(use_treedef)


@in_child
def test_unstack_at_depth_limit_copies_list():
    row = "text"
    for _ in range(LIMIT - 2):
        row = [row]
    (record,) = tc.unstack({"x": [row]}, copy=True)
    nest.assert_same_structure(record["x"], row)
    assert record["x"][0][0] is not row[0][0]


@in_child
def test_flatten_deep_key_among_other_types_is_sorted():
    key = ()
    for _ in range(LIMIT):
        key = (key,)
    entries = {key: 3, "a": 1, ((),): 2, 0: 0}
    assert run_on_small_stack(lambda: nest.flatten(entries)) == [0, 1, 2, 3]


@in_child
def test_convert_lists_above_depth_limit_raises():
    with pytest.raises(tc.NestingError):
        tc.convert({"x": make_chain(200_000, (WRAPPERS[1],))})


@in_child
def test_assert_same_structure_deep_view_is_described():
    view = {"k": make_chain(200_000, (WRAPPERS[1],))}.values()
    with pytest.raises(tc.StructureError):
        run_on_small_stack(lambda: nest.assert_same_structure(view, 1))


def generate_cycles():
    """Yield structures that contain themselves, each with the path at which the cycle closes."""
    items = [make_leaf()]
    items += [items, items]
    yield items, (1,)
    entries = {"a": make_leaf()}
    entries["b"] = (entries,)
    yield {"top": entries}, ("top", "b", 0)
    pair = Pair(make_leaf(), None)
    pair.right = Box([collections.OrderedDict(k=Point(make_leaf(), pair))])
    yield pair, ("right", 0, "k", "y")
    ring = link = {}
    for _ in range(99):
        link = link.setdefault("k", {})
    link["k"] = ring
    yield ring, ("k",) * 100


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_cycle_raises_with_path(name):
    for structure, path in generate_cycles():
        with pytest.raises(tc.NestingError, match="a cycle") as caught:
            TRAVERSALS[name](structure, structure, return_last)
        assert caught.value.path == path, caught.value.path


@in_child
def test_flatten_self_containing_list_raises():
    items = []
    items.append(items)
    with pytest.raises(RecursionError, match=r"\[0\]: a cycle; this list is structure again"):
        nest.flatten(items)


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_shared_container_is_not_cycle(name):
    shared = make_chain(40)
    TRAVERSALS[name]((shared, shared), (shared, shared), return_last)


@pytest.mark.parametrize("name", SHALLOW_CALLS)
@in_child
def test_shallow_call_has_no_depth_limit(name):
    for structure in make_chain(200_000), *(structure for structure, _ in generate_cycles()):
        SHALLOW_CALLS[name](structure, structure, return_last)
