"""A recording with real values replays what the body did, or fails with the reason."""

import contextvars
import copy
import gc
import math
import threading
import types
import weakref
from collections.abc import Iterable

import numpy as np
import pytest
from tensors.replays import assert_replays, capture_call, record

import tensorconv as tc
from tensorconv.tensors import numpy_functions, recorder
from tensorconv.tensors.recorder import Recorder, UnrecordableError, copy_inputs

TABLE = np.arange(9.0).reshape(3, 3)


def make_inputs(run):
    rng = np.random.default_rng(run)
    return [rng.normal(size=(3, 3)) + 4 * np.eye(3), rng.normal(size=3), rng.random()]


def compile_body(source):
    scope = {"np": np, "math": math, "copy": copy, "tc": tc, "TABLE": TABLE, "Iterable": Iterable}
    exec(f"def function(m, v, t):\n    {source}", scope)
    return scope["function"]


# The body reads the shape of each result, which must therefore not depend on values.
STATIC_EXPRESSIONS = """
np.linalg.inv(m); np.linalg.solve(m, v); np.linalg.svd(m); np.linalg.qr(m); np.linalg.slogdet(m)
np.linalg.cholesky(m @ m.T); np.linalg.eigh(m); np.linalg.pinv(m); np.linalg.matrix_power(m, 3)
np.linalg.multi_dot([m, m, v]); np.linalg.matrix_rank(m); np.fft.fft2(m); np.fft.irfft(v, 8)
np.sort(m, axis=0); np.argsort(v); np.partition(v, 1); np.median(m, 0); np.percentile(v, 100 * t)
np.interp(t, np.sort(v), v); np.diag(v); np.cov(m); np.corrcoef(m); np.kron(m, v); np.gradient(m)
np.einsum("ij,j", m, v); np.convolve(v, v); np.polyval(v, t); np.histogram(v, 4); np.meshgrid(v, v)
np.linspace(0, t, 4); np.searchsorted(v, t); np.add.outer(v, v); np.maximum.accumulate(v)
np.trapezoid(v, dx=t); np.select([v > 0], [v]); np.average(v, weights=v * v)
np.unstack(m); np.split(v, 1); divmod(v, t); np.modf(v); np.nan_to_num(v); np.full((2, 2), t)
np.sum([v[0], v[1]]); np.linalg.norm([v[0], t]); np.array([v, m[0]]); np.asarray([[t]])
m[v.argmax()]; m[np.argsort(v), 0]; v[np.arange(3) > 0]; np.cumsum(TABLE)[v.argmax()]; TABLE @ v
np.zeros(3)[v.argmin()]; copy.deepcopy(v); round(v[0], 2); np.atleast_2d(v); m.mT
v.conj(); v.view("i8")
"""
BODIES = """
return math.sin(t) + math.hypot(t, v[0]), math.floor(10 * t), t > 0.5, -t, 2.0**t, t // 0.1
return v.tolist(), v[0].item() * 2, np.allclose(v, 1), np.count_nonzero(v > 0), sum(v)
x, y, z = v; return np.array([x * y, z, t]), [row.sum() for row in m], len(m), np.shape(m)
return m[m > 0].mean(), np.unique(v > 0), np.nonzero(v > 0), np.repeat(v, (v > 0) + 1)
return np.linalg.eigvals(m), np.linalg.lstsq(m, v)[0], np.roots(v), (t - 0.5)**0.5
b = np.arange(10 * t); b += 1; c = np.zeros((2, 2)); np.fill_diagonal(a=c, val=1); return b, c * t
b = np.zeros(3); b[0] = 1; n = int(b[0]); b += v; b[n] = t; return b
b = np.empty((2, 3)); b[0], b[1] = v, m[0]; c = b[0]; c *= 2; return b, c
b = np.zeros_like(TABLE); b += m; c = np.array(TABLE); c[0] = v; return b + c
b = np.arange(3); return [v[i] for i in b if i > 0], TABLE[b] * t
b = TABLE * 2; b += np.ones(3); return b * t
np.dot(m, m[0].copy(), v); np.clip(m, 0, 1, m); np.add.at(v, [0, 0], t); np.put(m, [1], t)
v[v > 0] *= -1; m[v.argmax()] += 1; np.nan_to_num(m, copy=False); m @= m
np.median(v, overwrite_input=True); m.partition(1); return np.divmod(m, 2, out=(None, m))
b = np.zeros(3, complex); (v * 1j).conj(b); return b, np.log(v - v)
s = v[0]; k = s; s += 1; u = t; u *= 2; return s, k, u, t
return np.asarray(v) is v, v.__iadd__(1) is v, np.add(v, 1, out=v) is v
return [isinstance(x, c) for x in (v, v[0], t) for c in (np.ndarray, float, np.generic, Iterable)]
return [f(x) for x in (v, v[0], t) for f in (np.isscalar, np.iterable, np.ndim, tc.is_tensor)]
return [hasattr(x, n) for x in (v, v[0], t) for n in ("__len__", "shape", "dot", "numpy", "detach")]
"""


@pytest.mark.parametrize(
    "expression",
    [case.strip() for line in STATIC_EXPRESSIONS.split("\n") for case in line.split(";") if case],
)
def test_record_numpy_function_has_static_shape(expression):
    source = f"r = {expression}; return r, [x.shape for x in tc.nest.flatten(r)]"
    assert_replays(compile_body(source), make_inputs)


@pytest.mark.parametrize("source", BODIES.strip().split("\n"))
def test_record_body_replays_like_plain_call(source):
    assert_replays(compile_body(source), make_inputs, run_count=6)


@pytest.mark.parametrize(
    ("source", "reason", "float_inputs"),
    [
        ("return v if v[0] > 0 else m", "a condition", set()),
        ("return v if t > 0.5 else m", "a condition", {2}),
        ("return max(t, v[0])", "a condition", set()),
        ("return float(t * 2)", "Python float", {2}),
        ("return sum([0.1, t, 0.2])", "sum", {2}),
        ("return {t: 1}", "hash", {2}),
        ("return v[: v.argmax()]", "slice bound", set()),
        ("return TABLE.dot(v)", "converting to an ndarray", set()),
        ("return tc.asarray([v, m[0]])", "converting to an ndarray|cannot be recorded", set()),
        ("return tc.stack([{'a': v[0]}, {'a': t}])", "needs a value|cannot be recorded", set()),
        ("return len([0] * (v > 0).sum())", "number of results", set()),
        ("return isinstance((t - 0.5) ** 0.5, complex)", "class .* depends on values", set()),
        ("return 1 in v", "`in`", set()),
        ("b = np.zeros(2); c = b[:1]; b += t; return bool(c[0])", "a condition", {2}),
        ("return len(v[v > 0])", "shape .* depends on values", set()),
        ("return (np.zeros((v > 0).sum()) + 1).shape", "shape .* depends on values", set()),
        ("return np.full((v > 0).sum(), 1).size", "size .* depends on values", set()),
        ("return np.histogram(v, 'auto')[0].shape", "shape .* depends on values", set()),
        ("return np.emath.sqrt(v).dtype", "dtype .* depends on values", set()),
        ("return np.split(v, (v > 0).sum() * 0 + 1)", "number of results", set()),
        ("b = np.ones((200, 200)) * t; return b.T * 2 + b", "reuse of temporaries", set()),
        ("b = TABLE * 2; b[0] += v", "written to an untraced array", set()),
        ("b = TABLE * 2; np.add(b, m, out=b)", "written to an untraced array", set()),
        ("return v[v > 0].squeeze()", "rank of the result of squeeze", set()),
        ("return v + np.log(np.zeros(3))", "divide by zero .* of a constant", set()),
        ("return v + 1 / TABLE[0]", "divide by zero .* of a constant", set()),
        ("with np.errstate(all='call', call=print): v / 0", "error callback", set()),
        ("np.dot(m, m, TABLE)", "shares memory with an untraced array", set()),
        ("b = np.zeros(3); c = TABLE.dot(b); b[0] = t", "untraced code holds", set()),
        ("return np.apply_along_axis(len, 0, m)", "passed to apply_along_axis", set()),
        ("return v * np.ma.ones(3)", "MaskedArray passed to", set()),
        ("return v.strides", "attribute 'strides'", set()),
        ("return v.astype(object)", "not numeric", set()),
        ("return np.array2string(v)", "not numeric", set()),
    ],
)
def test_record_unrepeatable_use_fails_with_location(source, reason, float_inputs):
    with pytest.raises(UnrecordableError, match=reason) as caught:
        record(compile_body(source), make_inputs(0))
    error = caught.value
    assert (error.filename, error.lineno, error.float_inputs) == ("<string>", 2, float_inputs)
    assert TABLE.tolist() == np.arange(9.0).reshape(3, 3).tolist()


@pytest.mark.parametrize("alias", ["None", "total", "total[0]", "[total]"])
def test_record_augmented_assignment_to_untraced_array_needs_only_reference(alias):
    lines = [
        "total = TABLE.copy()",
        f"alias = {alias}",
        "total += m",
        "total[0] = v",
        "return total",
    ]
    function = compile_body("\n    ".join(lines))
    if alias == "None":
        assert_replays(function, make_inputs)
        tc.function(function, strict=True)(*make_inputs(0))
    else:
        with pytest.raises(UnrecordableError, match="written to an untraced array"):
            record(function, make_inputs(0))


def test_recorder_remembers_swallowed_failure():
    graph = Recorder()
    x = graph.add_input(np.ones(2), "x")
    with graph.as_default(), pytest.raises(TypeError):
        bool(x[0])
    assert "a condition" in graph.failure.reason


def test_record_over_operation_limit_fails(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 50)
    with pytest.raises(UnrecordableError, match="more than 50 operations"):
        record(lambda v: [v + 1 for _ in range(50)], [np.ones(1)])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("b = m.copy(); b[0] = v", set()),
        ("v[0] = 1", {1}),
        ("m.T[0] += 1", {0}),
        ("m.T.reshape(-1)[0] = 1", {0}),  # A copy here, but a view of a Fortran-ordered `m`.
    ],
)
def test_written_inputs_cover_every_layout(source, expected):
    graph, _, replay = record(function := compile_body(source), make_inputs(0))
    assert graph.written_inputs == expected
    inputs = [np.asfortranarray(TABLE), np.ones(3), 0.5]
    assert capture_call(replay, inputs) == capture_call(function, inputs)


def test_replay_of_unused_call_still_raises():
    _, _, replay = record(compile_body("np.linalg.cholesky(m); return v"), make_inputs(0))
    with pytest.raises(np.linalg.LinAlgError):
        replay(-np.eye(3), np.ones(3), 0.5)


def test_record_variable_assigns_only_at_replay():
    total = tc.Variable([1.0, 2.0, 3.0])

    def function(v):
        total.assign_add(v)
        v *= 2
        return total * v + tc.convert_to_tensor(v)

    graph, _, replay = record(function, [np.ones(3)])
    assert (graph.uses_variables, total.tolist()) == (True, [1, 2, 3])
    assert [replay(np.ones(3))[0][0] for _ in range(4)] == [6, 8, 10, 12]


def test_interception_applies_only_to_recording_context():
    seen = []
    thread = threading.Thread(
        target=lambda: seen.extend([np.zeros, type(np.zeros(1))]), context=contextvars.Context()
    )
    with Recorder().as_default():
        thread.start()
        thread.join()
        assert type(np.zeros(1)) is not np.ndarray
    assert seen[1] is np.ndarray
    assert seen[0] is np.zeros
    assert {type(module) for module in (np, np.linalg, math)} == {types.ModuleType}


def test_compile_releases_real_values():
    graph, array = Recorder(), np.ones(2)
    reference = weakref.ref(array)
    with graph.as_default():
        result = graph.add_input(array, "x") + 1
    graph.compile([result])
    del array, result
    gc.collect()
    assert reference() is None
    assert [op.type for op in graph.get_operations()] == ["placeholder", "add"]


def test_copy_inputs_keeps_strides_overlaps_and_flags():
    memory = np.arange(12.0)
    originals = [memory[:8:2], memory[5::-1], np.broadcast_to(memory[10], 3), memory[:0], 1.5]
    copies = copy_inputs([*originals, originals[0]])
    assert copies[-1] is copies[0]
    for original, duplicate in zip(originals[:3], copies, strict=False):
        assert (duplicate.strides, duplicate.flags.writeable) == (
            original.strides,
            original.flags.writeable,
        )
        assert duplicate.tolist() == original.tolist()
    copies[0][0] = 99
    assert (copies[1][-1], memory[0]) == (99, 0)


def test_listed_function_names_exist():
    namespaces = np, np.linalg, np.fft, np.ndarray, np.add, np.lib.stride_tricks
    names = {*numpy_functions.DATA_ARGUMENT_COUNTS, *numpy_functions.VALUE_DEPENDENT_SHAPES}
    missing = {name for name in names if not any(hasattr(space, name) for space in namespaces)}
    assert missing == {"copy_exactly", "copy_readonly"}


@pytest.mark.filterwarnings("error")
def test_function_underflow_in_constant_follows_errstate_on_hit():
    function = tc.function(lambda x: x + np.exp(np.full(2, -1000.0)))
    for _ in range(3):
        assert function(np.ones(2)).numpy().tolist() == [1.0, 1.0]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="underflow"):
        function(np.ones(2))
