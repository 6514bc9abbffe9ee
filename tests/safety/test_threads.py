"""Threads and signals."""

import collections
import contextlib
import functools
import itertools
import signal
import sys
import sysconfig
import threading

import numpy as np
import pytest
from results import normalize_result, run_python
from safety.calls import (
    BATCHES,
    CONVERSIONS,
    SHALLOW_CALLS,
    TRAVERSALS,
    Box,
    Pair,
    Point,
    make_leaf,
    return_last,
)
from safety.child import in_child, posix_only, run_in_threads

import tensorconv as tc
from tensorconv import nest

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 100 if IS_FREE_THREADED else 15


def run_with_switch_interval(seconds, function):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        return function()
    finally:
        sys.setswitchinterval(interval)


def run_concurrently(*functions):
    return run_with_switch_interval(1e-5, lambda: run_in_threads(*functions))


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs a free-threaded build")
def test_import_free_threaded_keeps_gil_disabled():
    assert run_python("import sys, tensorconv; print(sys._is_gil_enabled())") == "False"


@in_child
def test_concurrent_calls_match_sequential_calls():
    structure = {
        "a": [make_leaf(), Point(make_leaf(), Box([make_leaf()]))],
        "b": Pair(make_leaf(), {0: make_leaf()}),
    }
    calls = [
        *(
            functools.partial(c, structure, structure, return_last)
            for c in (TRAVERSALS | SHALLOW_CALLS).values()
        ),
        *(functools.partial(c, [[1, 2], [3, 4.5]]) for c in CONVERSIONS.values()),
        *(functools.partial(c, [{"x": np.ones(3000)}] * 2) for c in BATCHES.values()),
    ]

    def run_calls():
        return [call() for _ in range(ROUNDS // 15) for call in calls]

    assert (
        list(map(normalize_result, run_concurrently(run_calls, run_calls, run_calls)))
        == [normalize_result(run_calls())] * 3
    )


@in_child
def test_register_node_concurrently_succeeds_once():
    classes = [type("Wrapper", (), {}) for _ in range(ROUNDS)]
    classes += [collections.namedtuple("Single", "item", defaults=[0]) for _ in range(ROUNDS)]

    def register_classes():
        registration_count = 0
        for cls in classes:
            with contextlib.suppress(tc.StateError):
                assert nest.map_structure(return_last, [cls()])
            with contextlib.suppress(tc.ArgumentError):
                nest.register_node(cls, lambda _: ([1, 2], None), lambda _, items: items)
                registration_count += 1
                assert nest.flatten(cls()) == [1, 2]
        return registration_count

    assert sum(run_concurrently(register_classes, register_classes, register_classes)) == len(
        classes
    )
    assert nest.flatten([cls() for cls in classes]) == [1, 2] * len(classes)


def assert_safe_under_mutation(call, mutate_input, check=None):
    """Run `call` repeatedly, while another thread calls `mutate_input` with a counter."""
    done = threading.Event()

    def call_repeatedly():
        try:
            for _ in range(ROUNDS):
                try:
                    result = call()
                except tc.TensorconvError, RuntimeError:
                    continue
                assert check is None or check(result), result
        finally:
            done.set()

    def mutate_repeatedly():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            mutate_input(step)

    run_concurrently(call_repeatedly, mutate_repeatedly)


def contains_only(array, numbers):
    return set(array.ravel().tolist()) <= set(numbers)


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_under_concurrent_mutation_is_safe(name):
    items, entries, numbered = [make_leaf()], {"a": make_leaf()}, {0: make_leaf()}
    structure = [items, entries, numbered, Pair(items, collections.OrderedDict(k=entries))]

    def mutate_input(step):
        # What is dropped has no other owner, so a borrowed reference to it would dangle.
        items[:] = [make_leaf() for _ in range(step % 5 + 1)]
        for mapping, key in (entries, f"key {step % 7}"), (numbered, step % 7 + 1000):
            if mapping.pop(key, None) is None:
                mapping[key] = [make_leaf()]

    assert_safe_under_mutation(
        lambda: TRAVERSALS[name](structure, structure, return_last), mutate_input
    )


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_under_concurrent_mutation_is_safe(name):
    value = [[7.0] * 40, [7.0] * 40]

    def mutate_input(step):
        value[step % 2][:] = [float("7") for _ in range((40, 40, 1, 40, 0)[step % 5])]
        value[1:] = [[7] * 40] * (1 + step % 3)

    assert_safe_under_mutation(
        lambda: CONVERSIONS[name](value), mutate_input, lambda out: contains_only(out, [7])
    )


@in_child
def test_asarray_text_under_concurrent_mutation_is_safe():
    texts = ["é" * 20] * 200

    def mutate_input(step):
        texts[:] = ["é" * int("20") for _ in range(step % 3 * 100)]

    assert_safe_under_mutation(
        lambda: tc.asarray(texts), mutate_input, lambda out: contains_only(out, ["é" * 20])
    )


@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_under_concurrent_mutation_is_safe(name):
    row = [7.0] * 3
    records = [{"x": row}] * 5

    def mutate_input(step):
        records[:] = [{"x": row if i % 2 else [7] * 3} for i in range(step % 6)]
        row[:] = [float("7") for _ in range(3 - (step % 7 == 0))]

    # A row may be padded.
    assert_safe_under_mutation(
        lambda: BATCHES[name](records)["x"], mutate_input, lambda x: contains_only(x, [0, 7])
    )


FRAMES = [np.ones((256, 256, 4), np.uint8)] * 40
LARGE_COPIES = {
    "stack": lambda: tc.stack([{"frame": frame} for frame in FRAMES]),
    "stack dtype": lambda: tc.stack(FRAMES, dtype="int16"),
    "stack pad": lambda: tc.stack(FRAMES, pad=0),
    "concat": lambda: tc.concat(FRAMES),
}


@pytest.mark.parametrize("name", LARGE_COPIES)
@in_child
def test_batching_large_copy_releases_gil(name):
    start_event, done_event = threading.Event(), threading.Event()

    def copy():
        thread = threading.Thread(target=lambda: (start_event.wait(), done_event.set()))
        thread.start()
        start_event.set()
        # Nothing takes the GIL from this thread, so the other runs only if a call releases it.
        has_run = any((LARGE_COPIES[name](), done_event.is_set())[1] for _ in range(2000))
        thread.join()
        return has_run

    assert run_with_switch_interval(1000, copy)


def make_shared_lists(value, depth, width):
    for _ in range(depth):
        value = [value] * width
    return value


def compare_shared_lists():
    structure = make_shared_lists(0, 28, 2)
    nest.assert_same_structure(structure, structure)


LONG_CALLS = {
    "asarray": lambda: tc.asarray(make_shared_lists(True, 4, 200)),
    "asarray dtype": lambda: tc.asarray(make_shared_lists(1, 4, 200), "uint8"),
    "stack": lambda: tc.stack([{"x": make_shared_lists(True, 3, 200)}] * 200),
    "stack pad": lambda: tc.stack([{"x": [True] * 15_000}] * 15_000, pad={"x": False}),
    "nest.flatten": lambda: nest.flatten(make_shared_lists((), 28, 2)),
    "nest.assert_same_structure": compare_shared_lists,
}
"""Each reads hundreds of millions of items."""


@posix_only
@pytest.mark.parametrize("name", LONG_CALLS)
@in_child
def test_keyboard_interrupt_stops_long_call(name):
    signals = itertools.count(1)

    def handle_signal(*_):
        # Pending signals coalesce, so ten deliveries prove that the call checks for them.
        if next(signals) == 10:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handle_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    try:
        with pytest.raises(KeyboardInterrupt):
            LONG_CALLS[name]()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
