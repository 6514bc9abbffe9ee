"""The cases in which `function` cannot replay, or sees varying arguments, against plain NumPy."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorconv as tc
from tensorconv.bench.cases import Case, Job

_ANY_PROGRAM = Job("function with fallback or varying arguments", 1, 0.8)
_WARMUP_CALL_COUNT = 300


@dataclasses.dataclass
class _Optimizer:
    weights: Any
    losses: list[float]

    def step(self, gradient: Any) -> Any:
        self.weights = self.weights - 0.0 * gradient
        self.losses[-1] = float(np.sum(self.weights * gradient))
        return self.weights


def _clip_norm(x: Any) -> Any:
    norm = np.sqrt((x * x).sum())
    return x / norm if norm > 1 else x


def _add_noise(x: Any) -> Any:
    return np.tanh(x + np.random.default_rng(0).normal(size=x.shape))


def _compute_slope(t: float, y: Any) -> Any:
    return np.array([y[1], math.cos(t) - 0.1 * y[1] - math.sin(y[0])])


def _correct_bias(moment: Any, step: int) -> Any:
    return np.sqrt(moment / (1 - 0.999**step)) + 1e-8


def _normalize_rows(x: Any) -> Any:
    return x / np.abs(x).sum(axis=-1, keepdims=True)


def _make_projection(size: int) -> Callable[[Any], Any]:
    matrix = np.random.default_rng(0).random((size, size))
    return lambda x: np.tanh(matrix @ x)


def _make_case(name: str, make_body: Callable[[], Any], make_calls: Callable[[], Any]) -> Case:
    """Return a case that calls the body with each tuple of arguments in turn."""

    def make_inputs() -> dict[str, Any]:
        body, calls = make_body(), make_calls()
        traced = tc.function(body, to="numpy")
        with warnings.catch_warnings(action="ignore"):
            for arguments in itertools.islice(itertools.cycle(calls), _WARMUP_CALL_COUNT):
                traced(*arguments)
        return {"body": body, "traced": traced, "calls": calls}

    expression = "[{}(*arguments) for arguments in calls]"
    baselines = {"NumPy": expression.format("body")}
    return Case(_ANY_PROGRAM, name, make_inputs, expression.format("traced"), baselines)


def generate_cases() -> Iterator[Case]:
    """Yield every case."""
    x, large = np.linspace(1, 2, 8), np.linspace(1, 2, 100_000)
    yield _make_case("a branch on values", lambda: _clip_norm, lambda: [(x,)])
    yield _make_case("a branch on 100,000 values", lambda: _clip_norm, lambda: [(large,)])
    yield _make_case("a random draw", lambda: _add_noise, lambda: [(x,)])
    yield _make_case(
        "a method that changes state",
        lambda: _Optimizer.step,
        lambda: [(_Optimizer(x, [0.0] * 10_000), x)],
    )
    yield _make_case("a masked array", lambda: _normalize_rows, lambda: [(np.ma.array(x),)])
    yield _make_case(
        "a large array in the closure", lambda: _make_projection(512), lambda: [(large[:512],)]
    )
    yield _make_case(
        "a float that varies", lambda: _compute_slope, lambda: [(t / 7, x[:2]) for t in range(100)]
    )
    yield _make_case(
        "an int that varies", lambda: _correct_bias, lambda: [(x, step) for step in range(1, 5000)]
    )
    yield _make_case(
        "500 shapes", lambda: _normalize_rows, lambda: [(large[:size],) for size in range(1, 501)]
    )
