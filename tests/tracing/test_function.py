"""The results of `function`, its variables, and its traces for sizes and floats that vary."""

import collections
import dataclasses
import math
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from math import sin

import numpy as np
import pytest
from numpy import zeros
from results import assert_same, normalize_result

import tensorconv as tc

X = np.array([1.0, 2.0])


def normalize_arrays(result):
    def convert_leaf(value):
        return np.asarray(value) if hasattr(value, "dtype") else value

    return normalize_result(tc.nest.map_structure(convert_leaf, result))


def train_mlp(params, x, labels, rate=0.1):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    logits = hidden.dot(params["w2"])
    logits -= logits.max(axis=1, keepdims=True)
    probabilities = np.exp(logits)
    probabilities /= probabilities.sum(1, keepdims=True)
    loss = -np.log(probabilities[np.arange(len(x)), labels]).mean()
    delta = (probabilities - (labels[:, None] == np.arange(3))) / x.shape[0]
    inner = (delta @ params["w2"].T) * (hidden > 0)
    grads = {"w1": x.T @ inner, "b1": inner.sum(axis=0), "w2": hidden.T @ delta}
    return {name: params[name] - rate * grads[name] for name in params}, loss


def apply_attention(x, w, heads=2):
    *batch, length, width = x.shape
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = (
        part.reshape(*batch, length, heads, -1).swapaxes(-2, -3)
        for part in np.split(x @ w, 3, axis=-1)
    )
    scores = np.einsum("...qd,...kd->...qk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tril(np.ones((length, length), bool)), scores, -np.inf)
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    mixed = weights / np.sum(weights, axis=-1, keepdims=True) @ v
    return mixed.transpose(0, 2, 1, 3).reshape(x.shape[:-1] + (width,))  # noqa: RUF005


def step_gravity(position, velocity, mass, dt=0.01):
    for _ in range(2):
        offset = position[None] - position[:, None]
        with np.errstate(divide="ignore"):
            attraction = np.where(np.eye(len(mass)), 0, np.linalg.norm(offset, axis=2) ** -3)
        force = np.zeros_like(position)
        force += (offset * (attraction * mass)[..., None]).sum(1)
        velocity = velocity + dt * force
        position = np.clip(position + dt * velocity, -1, 1)
    return position, velocity, 0.5 * np.sum(mass * (velocity**2).sum(-1))


PROGRAMS = {
    train_mlp: lambda r, n: (
        {"w1": r((4, 5)), "b1": r(5), "w2": r((5, 3))},
        r((n, 4)),
        np.arange(n) % 3,
    ),
    apply_attention: lambda r, n: (r((2, n, 4), "f4"), r((4, 12), "f4")),
    step_gravity: lambda r, n: (r((n, 3)), r((n, 3)), r(n)),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("reduce_retracing", [False, True])
def test_function_real_program_gives_same_bits(program, reduce_retracing):
    cached, generate = (
        tc.function(program, reduce_retracing=reduce_retracing),
        np.random.default_rng(0).random,
    )
    for size in 3, 3, 6, 7, 7:
        args = PROGRAMS[program](generate, size)
        assert normalize_arrays(cached(*args)) == normalize_arrays(program(*args))
    assert cached.cache_info()[:2] == (2, 3)


def test_function_tensor_result_shares_no_memory_with_argument():
    x, v = X.copy(), tc.Variable(X)
    cached = tc.function(lambda x: (x, x[::-1].T, v.assign(x), x.astype("f8", copy=False)))
    calls = [cached(x) for _ in range(2)]
    x[:] = 9
    for results in calls:
        assert [r.tolist() for r in (*results, v)] == [[1, 2], [2, 1], [1, 2], [1, 2], [1, 2]]


def test_function_result_containers_are_new_at_each_call():
    cached = tc.function(lambda model: (model, [1, 2], {3}))
    model = type("Model", (), {})()
    cached(model)[1].clear()
    cached(model)[2].clear()
    assert cached(model) == (model, [1, 2], {3})


def test_function_variables_replay_in_program_order():
    total = tc.Variable(0)

    @tc.function
    def increment(variable):
        variable.assign_add(1)

    @tc.function
    def step(variable):
        local, before = tc.Variable(10), total + 0
        increment(variable)
        increment(local)
        return before, total + local

    assert [[t.item() for t in step(v)] for v in (total, total, tc.Variable(5))] == [
        [0, 12],
        [1, 13],
        [2, 13],
    ]
    assert step.cache_info().misses == 1


def test_function_replay_drops_unused_ops_and_folds_constants():
    runs = []
    specs = {"x": "T"}, {"T": "type"}, {"y": "T"}
    noted = tc.register_op("Noted", lambda x: runs.append(x.tolist()) or x, *specs)
    always = tc.register_op(
        "Always", lambda x: runs.append("always") or x, *specs, stateful=True, shape_fn=lambda x: x
    )
    cached = tc.function(lambda x: (noted(x), always(1), x + noted(tc.constant(5)))[2])
    assert (cached(X).tolist(), runs.count("always")) == ([6, 7], 1)
    runs.clear()
    assert (cached(X).tolist(), runs) == ([6, 7], ["always"])


def test_function_replay_reports_float_errors_as_numpy_does():
    cached = tc.function(lambda x: np.log(x - 1) * 2)
    assert cached(X + 1)[0].item() == 0
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log"):
        cached(X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        cached(X)


def test_function_input_signature_shares_trace_between_sizes():
    spec = tc.TensorSpec([None], "float32")

    class Model:
        @tc.function(input_signature=[{"x": spec}, [spec, spec]])
        def total(self, batch, pair, rate=2):
            return batch["x"].sum() * rate + pair[0]

    model = Model()
    for x in [3], np.array([1, 2]), tc.Variable([3], "f4"), np.ones(3, "f4"), np.ones(3, "f4"):
        assert normalize_arrays(model.total({"x": x}, [[1], [1]])) == normalize_arrays(
            np.array([7], "f4")
        )
    assert model.total.get_concrete_function()({"x": [3]}, [[1], [1]]).tolist() == [7]
    assert model.total.cache_info().misses == 2  # For ndarrays, and for tensors.
    for args, message in [
        (({"x": [[1]]}, [[1], [1]]), r"batch\['x'\] has shape"),
        (({"x": [1e40]}, [[1], [1]]), r"batch\['x'\]\[0\]: 1e\+40"),
        (({"x": tc.constant([1])}, [[1], [1]]), r"batch\['x'\]: the tensor has dtype int64"),
        (({"y": [1]}, [[1], [1]]), "batch does not have the structure"),
        (({"x": [1]}, [[1], [1]], 3), "rate has no spec"),
    ]:
        with pytest.raises(TypeError, match=message):
            model.total(*args)


def test_function_reduce_retracing_generalizes_varying_sizes():
    total = tc.function(lambda x: x.sum(0), reduce_retracing=True)
    for shape in (2, 3), (4, 3), (5, 3), (2, 5), (9, 9):
        assert total(np.ones(shape)).tolist() == [shape[0]] * shape[1]
    assert total.cache_info()[:2] == (2, 3)


def test_get_concrete_function_spec_gives_graph_and_checks_arguments():
    cached = tc.function(lambda x, k: np.tanh(x) * k)
    concrete = cached.get_concrete_function(tc.TensorSpec([None], "f8"), 0)
    assert [op.type for op in concrete.graph.get_operations()] == [
        "placeholder",
        "tanh",
        "multiply",
    ]
    assert concrete is cached.get_concrete_function(tc.TensorSpec([None], "f8"), k=0)
    assert concrete(X, 0).tolist() == cached(X, 0).tolist() == [0, 0]
    assert cached.cache_info().misses == 1
    with pytest.raises(TypeError, match="k: 0 -> 1"):
        concrete(X, 1)


def test_function_assignment_converts_traced_ndarray():
    def step(variable, gradient, rate):
        return variable.assign_sub(rate * gradient)

    arguments = np.ones(2, "f4"), np.float64(0.1)
    results = [f(tc.Variable(np.ones(2, "f4")), *arguments) for f in (step, tc.function(step))]
    assert normalize_arrays(results[0]) == normalize_arrays(results[1])
    with pytest.raises(tc.ConversionError, match="does not fit float32"):
        tc.function(step)(tc.Variable(np.ones(2, "f4")), np.ones(2), np.float64(1e99))
    with pytest.raises(tc.ConversionError, match="use astype"):
        tc.function(lambda v, rate: v.assign(v * rate))(tc.Variable(np.ones(2, "f4")), np.ones(2))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class State:
    x: object
    step: int = 0


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (x * 2, x.sum(), x[0] > 1, len(x), 0.5, "text", None, x.shape, x.dtype),
        lambda x: {"b": [x + 1], "a": Pair(x.max(), np.float32(1))},
        lambda x: State(x * 2, 1),
        lambda x: types.SimpleNamespace(y=x * 2),
        lambda x: collections.OrderedDict(b=x * 2, a=np.linspace(0, 1, 3)),
        np.linalg.norm,
    ],
)
def test_function_to_numpy_returns_plain_types(body):
    cached = tc.function(body, to="numpy", strict=True)
    for x in X, X * 3:
        assert_same(cached(x), body(x))
    assert cached.cache_info().hits == 1


def test_function_to_numpy_keeps_identity_and_aliasing():
    model = types.SimpleNamespace(w=np.ones(2), history=[])

    @tc.function(to="numpy", strict=True)
    def collect(state):
        state["x"] += 1
        return state, state["x"][:1], model.w, model.w[:1], model.history, np.linspace(0, 1, 2)

    for _ in range(3):
        same, view, w, w_view, history, constant = collect(state := {"x": X.copy()})
        assert (same is state, w is model.w, history is model.history) == (True, True, True)
        assert (view.base is state["x"], w_view.base is model.w) == (True, True)
        assert (state["x"].tolist(), constant.tolist()) == ([2, 3], [0, 1])
        constant += 1
    assert collect.cache_info().hits == 2


def test_function_invalid_to_raises():
    with pytest.raises(tc.ArgumentError, match="to must be 'tensor' or 'numpy', got 'torch'"):
        tc.function(abs, to="torch")


def test_function_varying_float_becomes_input():
    def body(t, y, tolerance):
        return (y * math.sin(t) if tolerance > 0.5 else y), t / 2

    cached, y = tc.function(body, to="numpy", strict=True), X.astype("f4")
    for step in range(30):
        assert_same(cached(step / 7, y, step % 2 + 0.25), body(step / 7, y, step % 2 + 0.25))
    assert cached.cache_info().misses == 3


@pytest.mark.parametrize(
    "body",
    [
        lambda x: 3 in x.shape,
        lambda x: {(3,): 1}.get(x.shape),
        lambda x: (1,) + x.shape,  # noqa: RUF005
        lambda x: x.shape * 2,
        lambda x: x.shape.count(3),
        lambda x: x.shape != (4,),
        lambda x: x.shape,
        lambda x: str(x.shape),
        lambda x: x / len(x),
    ],
)
def test_function_reduce_retracing_size_read_gives_plain_result(body):
    cached = tc.function(body, to="numpy", reduce_retracing=True)
    for size in 2, 3, 4, 5:
        assert_same(cached(np.ones(size)), body(np.ones(size)))


def test_function_nested_call_is_inlined():
    inner = tc.function(lambda x: x + 1)
    outer = tc.function(lambda x: (inner(inner(x)), x * 2), to="numpy", strict=True)
    for x in X, X * 2:
        tensor, array = outer(x)
        assert (type(tensor), type(array)) == (tc.EagerTensor, np.ndarray)
        assert tensor.tolist() == (x + 2).tolist()
    assert (outer.cache_info().hits, inner.cache_info().currsize) == (1, 0)


def test_function_directly_imported_functions_replay():
    def body(x):
        buffer = zeros(2)
        buffer[0] = sin(x[0])
        return buffer

    cached = tc.function(body, to="numpy", strict=True)
    for x in X, X * 2:
        assert_same(cached(x), body(x))
    assert (cached.cache_info().hits, zeros, sin) == (1, np.zeros, math.sin)


def test_function_failed_trace_leaves_no_exception_or_errstate():
    def body(x):
        with np.errstate(divide="ignore"):
            return x / len(x)

    cached, errors = tc.function(body, reduce_retracing=True), np.geterr()
    assert [cached(np.ones(size))[0].item() for size in (1, 2, 4)] == [1, 0.5, 0.25]
    assert (sys.exception(), np.geterr()) == (None, errors)


def test_function_concurrent_traces_share_imported_function():
    def trace_repeatedly(k):
        for _ in range(10):
            cached = tc.function(lambda x: [sin(x[0] * k) for _ in range(20)], strict=True)
            assert cached(X)[0] == math.sin(k)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(trace_repeatedly, range(4)))
    assert sin is math.sin


def test_function_augmented_assignment_does_not_change_tensor():
    @tc.function(strict=True)
    def advance(x, velocity):
        x += velocity
        return x

    history = [tc.constant([0.0, 0.0])]
    for _ in range(4):
        history.append(advance(history[-1], X))
    assert ([x[0].item() for x in history], advance.cache_info().hits) == ([0, 1, 2, 3, 4], 3)
