"""Nothing outlives a call, whether it returns or raises."""

import collections
import contextlib
import dataclasses
import gc
import sys
import tracemalloc
import weakref

import attrs
import numpy as np
import pytest
from safety.calls import (
    BATCHES,
    CACHED,
    CONVERSIONS,
    SHALLOW_CALLS,
    TRAVERSALS,
    Box,
    Pair,
    Point,
    make_leaf,
    return_last,
)
from safety.child import in_child

import tensorconv as tc
from tensorconv import nest

ROUNDS = 4


class UserError(Exception):
    pass


def raise_user_error(*arguments):
    raise UserError


class Failing:
    __array__ = raise_user_error


class Tracker:
    """Records the objects in an input, so that their reference counts can be checked."""

    def __init__(self):
        self.tracked = []

    def __call__(self, value):
        self.tracked.append(value)
        return value


def make_structure(track, irregular=None):
    # Made at run time, since a constant may be immortal. The length forces a heap allocation.
    first, second = track("".join("one")), track("".join("two"))
    return {
        first: track([track(make_leaf()), *[()] * 70]),
        second: track({track(10**10 + len(first)): track(make_leaf()), track(Point(1, 2)): ()}),
        "more": Point(
            track(Pair(track(make_leaf()), track(Box([make_leaf()])))), collections.OrderedDict()
        ),
        "odd": track(make_leaf() if irregular is None else irregular),
    }


class SelfContaining:
    """It is its own child, but in no cycle that only the collector could free."""

    def __init__(self, item):
        self.item = item


nest.register_node(SelfContaining, lambda node: ([node.item, node], None), return_last)

STRUCTURES = {
    "valid": lambda track: (make_structure(track), make_structure(track), return_last),
    "the user's function raises": lambda track: (
        make_structure(track),
        make_structure(track),
        raise_user_error,
    ),
    "different nesting": lambda track: (
        make_structure(track, (make_leaf(),)),
        make_structure(track),
        return_last,
    ),
    "different keys": lambda track: (
        make_structure(track, {"a": make_leaf()}),
        make_structure(track, {"b": make_leaf()}),
        return_last,
    ),
    "a cycle": lambda track: (
        SelfContaining(track(make_leaf())),
        SelfContaining(track(make_leaf())),
        return_last,
    ),
    "no array": lambda track: (
        make_structure(track, [[1, 2], [3]]),
        make_structure(track, [[1], [2, 3]]),
        return_last,
    ),
}
VALUES = {
    "floats": lambda track: track([track(len("a") / 2), 2.5]),
    "an array": lambda track: track(make_leaf()),
    "large arrays": lambda track: [
        track(np.ones(3000)),
        track(np.ones(6000)[::2]),
        track(np.ones(3000)),
    ],
    "large, then ragged": lambda track: [track(np.ones(3000)), track(make_leaf())],
    "widened": lambda track: [track(np.arange(2)), track([0.5, track(len("a") << 40)])],
    "inexact": lambda track: [track(np.array([2**63 - 1, 1])), track([0.5, -1])],
    "text": lambda track: track([track("".join("one")), "two"]),
    "the producer raises": lambda track: [track(make_leaf()), track(Failing())],
    "too large": lambda track: [track(np.broadcast_to(0, 2**55))] * 2,
}


def call_suppressing(call, arguments):
    with contextlib.suppress(tc.TensorconvError, UserError):
        call(*arguments)


def measure_traced_memory():
    """Return the memory in use, less what the interpreter's caches and free lists hold."""
    sys._clear_internal_caches()
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def assert_nothing_leaks(call, make_arguments, case):
    track = Tracker()
    arguments = make_arguments(track)
    tracked_objects = [
        *track.tracked,
        Point,
        Pair,
        Box,
        np.dtype(float),
        np.dtype(int),
        np.dtype("f4"),
    ]
    call_suppressing(call, arguments)
    gc.disable()
    tracemalloc.start()
    try:
        size = measure_traced_memory()
        # A cache fills once. A leak takes more each time.
        for _ in range(20):
            counts = sum(map(sys.getrefcount, tracked_objects))
            for _ in range(ROUNDS):
                call_suppressing(call, arguments)
            assert sum(map(sys.getrefcount, tracked_objects)) == counts, case
            before, size = size, measure_traced_memory()
            if size - before < 24 * ROUNDS:
                break
        else:
            raise AssertionError(f"{case}: memory keeps growing")
        call_suppressing(call, arguments)
        arrays = [weakref.ref(value) for value in track.tracked if isinstance(value, np.ndarray)]
        del arguments, tracked_objects, track
        assert not any(array() is not None for array in arrays), case
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("name", TRAVERSALS | SHALLOW_CALLS)
@in_child
def test_traversal_leaks_nothing(name):
    for case, make_arguments in STRUCTURES.items():
        assert_nothing_leaks((TRAVERSALS | SHALLOW_CALLS)[name], make_arguments, case)


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_leaks_nothing(name):
    for case, make_arguments in VALUES.items():
        assert_nothing_leaks(
            CONVERSIONS[name],
            lambda track, make_arguments=make_arguments: [make_arguments(track)],
            case,
        )


@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_leaks_nothing(name):
    for case, make_arguments in VALUES.items():

        def make_records(track, make_arguments=make_arguments):
            return [
                [track({"x": value, "y": track(make_leaf())}) for value in make_arguments(track)]
            ]

        assert_nothing_leaks(BATCHES[name], make_records, case)


@in_child
def test_treedef_references_no_leaf():
    track = Tracker()
    treedef = nest.treedef(make_structure(track, collections.UserDict(a=track(make_leaf()))))
    arrays = [weakref.ref(value) for value in track.tracked if isinstance(value, np.ndarray)]
    del track
    assert treedef.num_leaves
    assert not any(array() is not None for array in arrays)


@in_child
def test_treedef_in_cycle_is_collected():
    class Key:
        pass

    key = Key()
    key.treedef = nest.treedef({key: 0})
    reference = weakref.ref(key)
    del key
    gc.collect()
    assert reference() is None


def make_instances():
    """Return an instance of a new class of each kind."""
    return [
        type("Leaf", (), {})(),
        type("Items", (list,), {})([make_leaf()]),
        type("Table", (dict,), {})(a=make_leaf()),
        collections.namedtuple("Single", "a")(make_leaf()),
        attrs.make_class("Fields", ["a"])(make_leaf()),
        dataclasses.make_dataclass("Data", ["a"])(make_leaf()),
    ]


@in_child
def test_type_caches_keep_no_class_alive():
    values = make_instances()
    classes = [weakref.ref(type(value)) for value in values]
    for call in (TRAVERSALS | SHALLOW_CALLS).values():
        call_suppressing(call, (values, values, return_last))
    for call in CONVERSIONS.values():
        call_suppressing(call, [values])
    del values
    for cached in CACHED:
        cached.cache_clear()  # A key holds the classes of its arguments.
    gc.collect()
    assert not [cls() for cls in classes if cls()]


@in_child
def test_flatten_many_classes_frees_them():
    alive = weakref.WeakSet()
    for _ in range(500):
        # New classes take the addresses of dead ones, which were of the other kind.
        values = [type("Leaf", (), {"__slots__": ()})() for _ in range(99)]
        values.append(type("Items", (tuple,), {})([1, 2]))
        assert nest.flatten(values) == [*values[:-1], 1, 2]
        alive.update(map(type, values))
    del values
    gc.collect()
    assert not alive
