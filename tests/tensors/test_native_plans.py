"""A native plan gives NumPy's bits and errors, for every layout and dtype of the inputs."""

import contextlib
import gc
import os
import random
import sys
import threading

import numpy as np
import pytest
from tensors.replays import assert_replays, capture_call, describe_bits, record

import tensorconv as tc

TRIAL_COUNT = int(os.environ.get("TENSORCONV_PLAN_TRIALS", "6"))
HAS_PLANS = tc.CORE == "compiled"
SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-320, 1e308]
LAYOUTS = {
    "C": lambda make, shape: make(shape),
    "F": lambda make, shape: make(shape[::-1]).T,
    "step": lambda make, shape: make([2 * n for n in shape])[(slice(None, None, 2),) * len(shape)],
    "reversed": lambda make, shape: make(shape)[::-1],
    "inner": lambda make, shape: make([n + 2 for n in shape])[(slice(1, -1),) * len(shape)],
    "broadcast": lambda make, shape: np.broadcast_to(make(shape[1:]), shape),
}

# `a` and `b` are arrays, `s` is a NumPy scalar, `t` a Python float, and `i` an axis of `a`.
EXPRESSIONS = """
a + b; a - s; t * a; a / 3; a // b; a % 2; -a; abs(a); ~(a > b) & (a != 1); a == t
a**2; a**0.5; a**-1; a**3; a**2.0; a**b; 2**a; a**t; a**s; s**2; s**t; t**2; 1.5**s; s**a
s * s - s / t + 1; -s; abs(s); s // 2; (s < t) | (s == 1); np.float32(2) * s; np.float64(2)**s
np.exp(a); np.tanh(a) * np.sin(b); np.log(a); np.sqrt(s); np.cos(t); np.arctan2(a, b)
np.maximum(a, b); np.minimum(a, 0); np.sign(a); np.floor(a); np.hypot(a, t); np.power(a, 0.5)
np.where(a > b, a, b); np.where(a > 0, 1, t); np.where(s > 0, a, 0.5); np.clip(a, 0, 1)
a.clip(b, 2); np.clip(a, None, s); np.clip(a, -0.0, t)
a.sum(); a.sum(i); np.sum(a, axis=i, keepdims=True); a.sum((0, -1)); a.prod(i); (a > 0).sum(i)
a.max(); a.min(i); np.max(a, axis=i, keepdims=True); (a > b).any(); np.all(a > b, axis=i); a.any()
a.mean(); a.mean(i); (a > 0).mean(i); a.var(); np.std(a, axis=i, ddof=1); a.std(i, keepdims=True)
np.linalg.norm(a); np.linalg.norm(a, axis=i); np.linalg.norm(a, axis=(0, -1), keepdims=True)
a @ a.T; a @ b.mT; a[0] @ b.T; a @ b.ravel()[:a.shape[-1]]; np.dot(a, b.T); a.T.dot(a)
np.dot(a.ravel(), a.ravel()); a.dot(b[0]); np.dot(a[0, :0], a[0, :0]); np.dot(a[:0].T, a[:0])
np.outer(a[0], b[-1]); np.cross(a[..., :3], b[..., :3]); np.diff(a); np.diff(a, axis=i)
a.copy(); np.copy(a); a.astype("f4"); a.astype(float); np.array(a); np.asarray(a, "f8") + 1
np.zeros_like(a) + a; np.full_like(a, 2); np.full_like(a, s); np.ones(3); np.full(2, t)
a[0]; a[-1, 0]; a[[0, -1]]; a[..., [0, 0]]; a[::-1] + 1; a[None].T * 2; a.ravel()[1] * 2
a.reshape(-1); a.flatten("F"); a.ravel("K") + 0; a.real + a.imag; np.split(a, [1], i)[1] * 2
np.concatenate([a, b], i); np.stack([a, b], i); np.hstack((a, a)); np.vstack([a, b]); np.diag(a)
np.array([s, t, 1]); np.array([[s, 0], [1.5, s]], dtype="f4"); np.array([a, a], float)
np.concatenate([a.ravel(), [1, 2]]); np.roll(a, 1, i); np.tile(a, 2); a.repeat(2, i); np.triu(a)
np.pad(a, 1); np.pad(a, 2, "reflect"); np.take(a, [0], axis=i); np.block([a, b]); np.sort(a) + a
"""
STATEMENTS = """
a += b; a *= t; a /= s; a **= 2; a -= a[::-1]; a += a[0]; a[1:] += a[:-1]; a[:-1] = a[1:]
a[...] = b; a[0] = s; a[-1] = t; a[::2] = 1; a[0] = b[:1]; a[[0]] += 1; a[a > 0] = 0; a[:] = a.T
np.exp(a, out=a); np.add(b, 1, out=a); np.multiply(a, b, a); np.sin(a[:-1], out=a[1:])
a.fill(s); np.copyto(a, b); np.fill_diagonal(a, t); a.reshape(-1)[0] = 7; a.T[0] *= 2; a.sort()
"""


def split_cases(text):
    return [case.strip() for line in text.split("\n") for case in line.split(";") if case]


def make_input_factory(generator, sizes=(1, 2, 3, 3, 9, 20)):
    """Return the `make_inputs` of `assert_replays`, for a random shape, dtypes and layouts."""
    shape = [generator.choice(sizes) for _ in range(generator.choice([1, 2, 2, 3]))]
    shapes = shape, generator.choice([shape, shape, shape, shape[-1:]])
    dtypes = generator.choices(
        ["f8", "f4", "i8", "i4", "u1", "?", "c16"], [9, 5, 2, 1, 1, 1, 2], k=3
    )
    dtypes = [dtypes[0]] * 3 if generator.random() < 0.6 else dtypes
    layouts = generator.choices(list(LAYOUTS.values()), [6, 2, 1, 1, 1, 1], k=2)

    def make_inputs(run):
        rng = np.random.default_rng(run)

        def make_array(size, dtype):
            values = 3 * rng.normal(size=size) + (
                1j * rng.normal(size=size) if dtype == "c16" else 0
            )
            if run % 2 and dtype[0] in "fc":
                specials = rng.choice(SPECIAL_VALUES[: 2 if run == 3 else None], size)
                values = np.where(rng.random(size) < 0.4, specials, values)
            with np.errstate(all="ignore"):
                return np.asarray(values).astype(dtype)

        arrays = [
            layout(lambda size, dtype=dtype: make_array(size, dtype), shape)
            for layout, shape, dtype in zip(layouts, shapes, dtypes, strict=False)
        ]
        return [
            *arrays,
            make_array((), dtypes[2])[()],
            [1.5, 0.5, 2.0, -1.0][run % 4] * (1 + run // 6),
        ]

    return make_inputs, generator.randrange(len(shape))


def check_case(source, generator, **options):
    make_inputs, axis = make_input_factory(generator, **options)
    scope = {"np": np, "i": axis}
    exec(f"def function(a, b, s, t):\n    {source}", scope)
    function = scope["function"]
    if any(type(capture_call(function, make_inputs(run))[0]) is type for run in (0, 2)):
        return
    program = assert_replays(function, make_inputs, run_count=6)
    # A plan that does not reproduce the planning run is discarded.
    assert len(program.plans) == HAS_PLANS


@pytest.mark.parametrize("expression", split_cases(EXPRESSIONS))
def test_plan_of_expression_matches_numpy(expression):
    for trial in range(TRIAL_COUNT):
        check_case(f"return {expression}", random.Random(f"{expression}{trial}"))


@pytest.mark.parametrize("statement", split_cases(STATEMENTS))
def test_plan_of_write_matches_numpy(statement):
    for trial in range(TRIAL_COUNT):
        source = f"a = a.copy('K'); {statement}; return a" if trial % 2 else statement
        check_case(source, random.Random(f"{statement}{trial}"))


def compute_chain(a, row, t):
    shifted = np.tanh(a * 2 + row) / (t + 1)
    selected = np.where(a > 1, shifted, 0.5) * (a < 2)
    selected[1:] += selected[:-1] * 2 - a[1:]
    selected *= row[0] * row[1]
    a[1:-1] = (a[2:] + a[:-2]) / 2
    return np.exp(-shifted) * selected, shifted**3


@pytest.mark.parametrize("shape", [(3000, 3), (4096, 2), (3, 5000), (20, 30, 17)])
@pytest.mark.parametrize("layout", ["C", "F", "step", "inner"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_plan_of_large_chain_matches_numpy(shape, layout, dtype):
    def make_inputs(run):
        rng = np.random.default_rng(run)
        array = LAYOUTS[layout](lambda size: 3 * rng.random(size, dtype), shape)
        return [array, rng.random(shape[-1], dtype), rng.random()]

    assert len(assert_replays(compute_chain, make_inputs).plans) == HAS_PLANS


def shift(a, b):
    a[1:] = b[:-1] * 2
    a += b
    return a.sum()


def test_plan_with_other_layout_overlap_or_flag_is_not_used():
    _, program, replay = record(shift, [np.ones(4), np.ones(4)])
    memory, readonly = np.arange(16.0), np.broadcast_to(np.arange(4.0), 4)
    pairs = [[memory[:4], memory[8:12]]] * 3 + [
        [memory[:4], memory[:4]],
        [memory[:4], memory[2:6]],
        [memory[:8:2], memory[8:12]],
        [memory[3::-1], memory[8:12]],
        [readonly, memory[:4]],
        [memory[:4], readonly],
    ]
    for inputs in pairs * 8:
        assert capture_call(replay, inputs) == capture_call(shift, inputs)
    assert bool(program.plans) == HAS_PLANS


def divide_then_write(a, b):
    with np.errstate(invalid="ignore"):
        a[0] = np.sqrt(b - 1).sum() > 0
    quotient = a[1] / b[0] + np.maximum(a / b, 0)
    a[...] = 5
    return quotient


@pytest.mark.parametrize("size", [2, 10_000])
def test_plan_reports_float_errors_like_numpy(size):
    _, _, replay = record(divide_then_write, [np.ones(size), np.ones(size)])
    for zero_index in None, None, None, 0, 1:
        b = np.ones(size)
        if zero_index is not None:
            b[zero_index] = 0
        with np.errstate(all="raise"):
            assert capture_call(replay, [b + 1, b]) == capture_call(divide_then_write, [b + 1, b])
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in divide"):
        replay(b + 1, b)


def test_plan_results_are_new_and_views_stay_views():
    def function(a):
        doubled = a * 2
        return a, a[1:], doubled, doubled, doubled[::2], np.zeros(2), np.empty(2).shape

    _, _, replay = record(function, [np.ones(4)])
    for _ in range(4):
        same, view, doubled, again, half, zeros, _ = replay(a := np.ones(4))
        assert (same is a, view.base is a, again is doubled, half.base is doubled) == (True,) * 4
        assert zeros.tolist() == [0, 0]
        zeros[0] = 9


def test_plan_shared_by_threads_matches_numpy():
    def make_inputs(seed):
        return [np.random.default_rng(seed).random((3000, 3)), np.ones(3), 0.5]

    _, _, replay = record(compute_chain, make_inputs(0))
    matches = []

    def run(seed):
        expected = describe_bits(compute_chain(*make_inputs(seed)))
        matches.extend([describe_bits(replay(*make_inputs(seed))) == expected for _ in range(10)])

    threads = [threading.Thread(target=run, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert matches == [True] * 40


@pytest.mark.parametrize("divisor", [1.0, 0.0], ids=["returns", "raises"])
def test_plan_leaks_no_memory(divisor):
    def function(a, t):
        total = np.sort(a * t).sum() + np.zeros(5000)
        return np.full(2, total[0]), np.split(a + 1, 2), a[0] / t

    def run_repeatedly():
        for _ in range(200):
            with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
                replay(array, divisor)

    array = np.ones(600)
    _, _, replay = record(function, [array, 2.0])
    for _ in range(3):
        replay(array, 2.0)
    run_repeatedly()
    gc.collect()
    reference_count, block_count = sys.getrefcount(array), sys.getallocatedblocks()
    run_repeatedly()
    gc.collect()
    assert sys.getrefcount(array) == reference_count
    assert sys.getallocatedblocks() - block_count < 100
