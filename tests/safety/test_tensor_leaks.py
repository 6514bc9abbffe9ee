"""Ops on tensors, checked calls and cached calls leak nothing, whether they succeed or raise."""

import contextlib
import gc
import sys
import tracemalloc

import numpy as np
import pytest

import tensorconv as tc

X = np.ones(3, "f4")
TENSOR, VARIABLE = tc.constant(X), tc.Variable(X)
with tc.Graph().as_default() as GRAPH:
    INPUT = tc.placeholder("f4", [3])
    OUTPUT = INPUT * 2
SESSION = tc.Session(GRAPH)

traced = tc.function(lambda d, k: {"a": np.tanh(d["x"] * 2 + X)[::-1] * k})
stepped = tc.function(lambda variable: variable.assign_add(1))
indexed = tc.function(lambda x, i: x[i])
specialized = tc.specialize(lambda a: lambda a: a)
checked = tc.api({"x": "N * T"}, {"T": "type", "N": "int"})(lambda x: x)
op = tc.register_op("Leakless", np.add, {"x": "T", "y": "T"}, {"T": "type"}, {"z": "T"})

CALLS = {
    "operator": lambda: VARIABLE * TENSOR + X,
    "operator error": lambda: TENSOR + X[:2],
    "method": lambda: TENSOR.sum().numpy(),
    "function of NumPy's": lambda: (np.concatenate([TENSOR, TENSOR]), np.sort(TENSOR)),
    "assign": lambda: VARIABLE.assign(X),
    "session": lambda: SESSION.run(OUTPUT, {INPUT: X}),
    "session error": lambda: SESSION.run(OUTPUT, {INPUT: X[:2]}),
    "api": lambda: checked([X, 1, TENSOR]),
    "api error": lambda: checked([X, np.ones(1)]),
    "op": lambda: op(X, y=1),
    "hit": lambda: (traced({"x": X}, k=2), stepped(VARIABLE), specialized(X)),
    "key error": lambda: traced({"x": X}, set()),
    "replay error": lambda: indexed(X, np.array(7)),
}


@pytest.mark.parametrize("name", CALLS)
def test_repeated_call_leaks_nothing(name):
    def repeat_call():
        for _ in range(300):
            with contextlib.suppress(*[Exception] * name.endswith("error")):
                CALLS[name]()
        gc.collect()
        # The interpreter's cache of attributes holds the names that NumPy makes to look them up.
        sys._clear_internal_caches()
        counts = [sys.getrefcount(value) for value in (X, TENSOR, VARIABLE)]
        return counts, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = repeat_call(), repeat_call()
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 300 * 16  # Less than the smallest object for each call.
