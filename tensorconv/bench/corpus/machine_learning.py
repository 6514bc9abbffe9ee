"""Models, optimizers and clustering."""

from typing import Any

import numpy as np

from tensorconv.bench.corpus.program import Array, Program

type Parameters = dict[str, Array]


def _softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def apply_attention(q: Array, k: Array, v: Array) -> Array:
    """Return causal attention over arrays of shape (heads, tokens, features)."""
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    is_visible = np.tril(np.ones(scores.shape[-2:], dtype=bool))
    return _softmax(np.where(is_visible, scores, -np.inf)) @ v


def normalize_layer(x: Array, gain: Array, bias: Array) -> Array:
    """Return layer normalization followed by GELU."""
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def step_lstm(x: Array, h: Array, c: Array, weights: Array) -> tuple[Array, Array]:
    """Return the next hidden state and cell state."""
    i, f, o, g = np.split(np.hstack([x, h]) @ weights, 4, axis=1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    return _sigmoid(o) * np.tanh(c), c


def compute_mlp_gradients(params: Parameters, x: Array, labels: Array) -> tuple[Any, Parameters]:
    """Return the cross-entropy of a two-layer classifier, and its gradients."""
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    probabilities = _softmax(hidden @ params["w2"] + params["b2"])
    rows = np.arange(len(x))
    loss = -np.log(probabilities[rows, labels]).mean()
    delta = probabilities.copy()
    delta[rows, labels] -= 1
    delta /= len(x)
    hidden_delta = (delta @ params["w2"].T) * (hidden > 0)
    return loss, {
        "w1": x.T @ hidden_delta,
        "b1": hidden_delta.sum(axis=0),
        "w2": hidden.T @ delta,
        "b2": delta.sum(axis=0),
    }


def step_adam(
    params: Parameters, grads: Parameters, m: Parameters, v: Parameters, t: float
) -> None:
    """Update the parameters and both moments, in place."""
    for name, param in params.items():
        m[name] *= 0.9
        m[name] += 0.1 * grads[name]
        v[name] *= 0.999
        v[name] += 0.001 * grads[name] ** 2
        param -= 1e-3 * (m[name] / (1 - 0.9**t)) / (np.sqrt(v[name] / (1 - 0.999**t)) + 1e-8)


def step_k_means(points: Array, centers: Array) -> tuple[Array, Array]:
    """Return the labels, and the centers after one iteration of Lloyd's algorithm."""
    distances = ((points[:, np.newaxis] - centers) ** 2).sum(axis=2)
    labels = distances.argmin(axis=1)
    return labels, np.array([points[labels == k].mean(axis=0) for k in range(len(centers))])


def fit_logistic_regression(x: Array, y: Array) -> Array:
    """Run ten steps of gradient descent."""
    weights = np.zeros(x.shape[1])
    for _ in range(10):
        weights -= 0.1 * x.T.dot(_sigmoid(x.dot(weights)) - y) / len(y)
    return weights


def estimate_advantages(rewards: Array, values: Array, dones: Array) -> Array:
    """Return normalized generalized advantage estimates, for arrays of shape (steps, games)."""
    advantages = np.zeros_like(rewards)
    running: Any = 0.0
    for t in reversed(range(len(rewards))):
        is_alive = 1.0 - dones[t]
        delta = rewards[t] + 0.99 * values[t + 1] * is_alive - values[t]
        advantages[t] = running = delta + 0.99 * 0.95 * is_alive * running
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def decode_viterbi(transitions: Array, emissions: Array) -> Array:
    """Return the most likely states, given log probabilities."""
    step_count, state_count = emissions.shape
    pointers = np.zeros((step_count, state_count), dtype=int)
    scores = emissions[0]
    for t in range(1, step_count):
        candidates = scores[:, None] + transitions
        pointers[t] = candidates.argmax(axis=0)
        scores = candidates.max(axis=0) + emissions[t]
    path = [scores.argmax()]
    for t in range(step_count - 1, 0, -1):
        path.append(pointers[t, path[-1]])
    return np.array(path[::-1])


def _make_floats(rng: np.random.Generator, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def _make_parameters(rng: np.random.Generator, n: int) -> Parameters:
    shapes = {"w1": (n, n), "b1": (n,), "w2": (n, 4), "b2": (4,)}
    return {name: rng.random(shape) / n for name, shape in shapes.items()}


def _make_clusters(rng: np.random.Generator, n: int) -> tuple[Array, Array]:
    points = rng.normal(size=(n, 2))
    return points, points[:3].copy()


PROGRAMS = [
    Program(apply_attention, lambda rng, n: _make_floats(rng, *[(2, n, 8)] * 3), 8, 400),
    Program(normalize_layer, lambda rng, n: _make_floats(rng, (n, 32), (32,), (32,)), 4, 20_000),
    Program(step_lstm, lambda rng, n: _make_floats(rng, *[(n, 16)] * 3, (32, 64)), 2, 5000),
    Program(
        compute_mlp_gradients,
        lambda rng, n: (_make_parameters(rng, n), rng.normal(size=(n, n)), rng.integers(0, 4, n)),
        16,
        400,
    ),
    Program(
        step_adam,
        lambda rng, n: (*[_make_parameters(rng, n) for _ in range(4)], 1 + 9 * rng.random()),
        16,
        700,
    ),
    Program(step_k_means, _make_clusters, 60, 50_000),
    Program(
        fit_logistic_regression, lambda rng, n: (rng.normal(size=(n, 4)), rng.integers(0, 2, n)), 32
    ),
    Program(
        estimate_advantages,
        lambda rng, n: (rng.random((16, n)), rng.random((17, n)), rng.random((16, n)) < 0.1),
        8,
    ),
    Program(
        decode_viterbi, lambda rng, n: (np.log(rng.random((4, 4))), np.log(rng.random((n, 4)))), 12
    ),
]
