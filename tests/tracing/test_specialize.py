"""`specialize`: what it guards, and its use together with `function`."""

import json

import numpy as np
import pytest

import tensorconv as tc

X = np.array([1.0, 2.0])


def test_specialize_state_that_only_kernel_reads_is_not_guarded():
    total, options = np.zeros(2), {"k": 1}

    @tc.specialize
    def accumulate(x):
        k = options["k"]
        return lambda x: np.add(total, k * x, out=total)

    assert [accumulate(X)[0] for _ in range(3)] == [1, 2, 3]
    options["k"] = 10
    assert (accumulate(X)[0], accumulate.cache_info().misses) == (13, 2)


def test_specialize_state_that_compiler_changes_is_not_guarded():
    log, options = [], {"compile_count": 0, "k": 1}

    @tc.specialize
    def scale(x):
        log.append(x.shape)
        options["compile_count"] += 1
        k = options["k"]
        return lambda x: x * k

    assert [scale(np.ones(size))[0] for size in (1, 2, 1, 2)] == [1] * 4
    options["k"] = 3
    assert (scale(X)[0], log, options["compile_count"]) == (3, [(1,), (2,), (2,)], 3)


def test_specialize_attributes_that_library_reads_are_guarded():
    class Encoder(json.JSONEncoder):
        pass

    encoder = Encoder()

    @tc.specialize
    def describe(x):
        text = encoder.encode([1, 2])
        return lambda x: text

    assert describe(X) == describe(X) == "[1, 2]"
    encoder.item_separator = ";"
    assert (describe(X), describe.cache_info().misses) == ("[1;2]", 2)


def test_specialize_unhashable_argument_raises_with_path():
    with pytest.raises(tc.ArgumentError, match="unhashable") as caught:
        tc.specialize(lambda options: abs)({"k": [set()]})
    assert caught.value.path == ("options", "k", 0)


def test_specialize_non_callable_kernel_raises():
    with pytest.raises(TypeError, match="must return the function to call, got 1"):
        tc.specialize(lambda x: 1)(X)


def test_specialize_accepts_results_and_instances_of_function():
    double = tc.function(lambda x: x * 2)
    select = tc.specialize(lambda x: double if x.shape == (2,) else abs)
    assert select(double(X)).tolist() == select(double(X)).tolist() == [4, 8]
    assert (select.cache_info().misses, double.cache_info().hits) == (1, 2)


def test_specialize_inside_trace_is_recorded_and_guarded():
    options, compiled_shapes = {"k": 2}, []

    @tc.specialize(dynamic=["alpha"])
    def scale(x, alpha):
        compiled_shapes.append(x.shape)
        k = options["k"] * x.shape[0]
        return lambda x, alpha: x * k * alpha

    outer = tc.function(lambda x, alpha: scale(x + 1, alpha), to="numpy", strict=True)
    assert [outer(X, alpha)[0] for alpha in (1.0, 2.0, 3.0)] == [8, 16, 24]
    assert (outer.cache_info().hits, compiled_shapes) == (1, [(2,)])
    options["k"] = 1
    assert (outer(X, 1.0)[0], compiled_shapes) == (4, [(2,)] * 2)


def test_specialize_impure_kernel_inside_trace_runs_at_each_call():
    log = []
    record = tc.specialize(lambda x: lambda x: log.append(x[0]))
    outer = tc.function(lambda x: record(x * 2))
    with pytest.warns(tc.FallbackWarning, match="changes log"):
        assert [outer(X * k) for k in (1, 2, 3)] == [None] * 3
    assert (log, record.cache_info().misses) == ([2, 4, 6], 1)


def test_specialize_symbolic_argument_is_keyed_by_spec():
    double = tc.specialize(lambda x: lambda x: x * 2)
    double(X)
    with tc.Graph().as_default():
        assert double(tc.placeholder("f8", [2])).op.type == "multiply"
    assert double.cache_info().misses == 1
