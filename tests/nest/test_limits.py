"""Shared subtrees, the cost of the list rule, and registration across a fork."""

import os

import numpy as np
import pytest
from results import run_python
from strategies import Pair

import tensorconv as tc
from tensorconv import nest, tree

CALLS = {
    "flatten": nest.flatten,
    "flatten is_leaf": lambda x: nest.flatten(x, is_leaf=callable),
    "treedef": nest.treedef,
    "map_structure": lambda x: nest.map_structure(abs, x),
    "assert_same_structure": lambda x: nest.assert_same_structure(x, x),
    "flatten_up_to": lambda x: nest.flatten_up_to(x, x),
    "traverse": lambda x: tree.traverse(lambda value: None, x),
    "convert": tc.convert,
    "stack": lambda x: tc.stack([x, x]),
    "unstack": tc.unstack,
}
# Each returns the next level, given the last two.
SHARING_PATTERNS = {
    "pairs": (lambda x, _: [x, x], 40),
    "dicts": (lambda x, _: {"a": x, "b": 0, "c": x}, 40),
    "wrapped": (lambda x, _: ([x], [x]), 40),
    "Fibonacci": (lambda x, y: (x, y), 60),
    "wide": (lambda x, _: [x] * 2000, 4),
    "attrs": (lambda x, _: Pair(x, x), 40),
}


def make_shared_structure(pattern):
    make_level, depth = SHARING_PATTERNS[pattern]
    last = previous = {"x": 1}
    for _ in range(depth):
        last, previous = make_level(last, previous), last
    return last


@pytest.mark.parametrize("name", CALLS)
def test_traversal_of_exponential_sharing_raises(name):
    with pytest.raises(tc.NestingError, match="more than 1,000,000,000 values"):
        CALLS[name](make_shared_structure("pairs"))


@pytest.mark.parametrize("pattern", SHARING_PATTERNS)
def test_flatten_other_sharing_patterns_raise(pattern):
    with pytest.raises(tc.NestingError, match="more than 1,000,000,000 values"):
        nest.flatten([list(range(100_000)), make_shared_structure(pattern)])


def test_flatten_sharing_within_limit_succeeds():
    shared = [[[0] * 100] * 100] * 120
    assert len(nest.flatten(shared)) == 1_200_000
    oversized = make_shared_structure("dicts")
    leaves = nest.flatten([shared, oversized], is_leaf=lambda value: value is oversized)
    assert leaves[-1] is oversized


@pytest.mark.parametrize("call", [tc.convert, lambda record: tc.stack([record, record])])
def test_list_rule_on_deep_lists_reads_each_item_a_bounded_number_of_times(call):
    class Probe:
        read_count = 0

        def __getattr__(self, name):
            Probe.read_count += 1
            raise AttributeError(name)

    def count_reads_per_level(depth):
        Probe.read_count, record = 0, [np.zeros(1)]
        for _ in range(depth):
            record = [Probe(), record]
        call(record)
        return Probe.read_count / depth

    assert count_reads_per_level(800) < 1.5 * count_reads_per_level(100)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_register_node_in_child_forked_during_registration_succeeds():
    source = """
        import os, signal, threading, warnings
        from tensorconv import nest

        started, released = threading.Event(), threading.Event()

        class Blocking(type):
            def __hash__(cls):
                if threading.current_thread() is thread:
                    started.set()
                    released.wait()
                return 0

        arguments = lambda value: ((1,), None), lambda metadata, children: None
        thread = threading.Thread(
            target=lambda: nest.register_node(Blocking("First", (), {}), *arguments)
        )
        thread.start()
        started.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            signal.alarm(10)
            nest.register_node(cls := type("Second", (), {}), *arguments)
            os._exit(nest.flatten(cls()) != [1])
        released.set()
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(source) == "0"
