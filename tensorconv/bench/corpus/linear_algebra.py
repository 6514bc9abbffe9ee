"""Factorizations, iterative solvers and estimators."""

from typing import Any

import numpy as np

from tensorconv.bench.corpus.program import Array, Program


def factor_cholesky(a: Array) -> Array:
    """Return the lower Cholesky factor."""
    n = len(a)
    lower = np.zeros_like(a)
    for j in range(n):
        lower[j, j] = np.sqrt(a[j, j] - np.dot(lower[j, :j], lower[j, :j]))
        for i in range(j + 1, n):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


def factor_lu(a: Array) -> tuple[Array, Array]:
    """Return the LU factors, without pivoting."""
    a = a.copy()
    n = a.shape[0]
    for k in range(n - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.tril(a, -1) + np.eye(n), np.triu(a)


def factor_qr(a: Array) -> tuple[Array, Array]:
    """Return the QR factors, by modified Gram-Schmidt."""
    m, n = a.shape
    q, r, v = np.empty((m, n)), np.zeros((n, n)), a.copy()
    for i in range(n):
        r[i, i] = np.linalg.norm(v[:, i])
        q[:, i] = v[:, i] / r[i, i]
        for j in range(i + 1, n):
            r[i, j] = q[:, i] @ v[:, j]
            v[:, j] -= r[i, j] * q[:, i]
    return q, r


def solve_tridiagonal(lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Array:
    """Solve a tridiagonal system by the Thomas algorithm."""
    n = len(rhs)
    b, d = np.array(diagonal), np.array(rhs)
    for i in range(1, n):
        w = lower[i] / b[i - 1]
        b[i] -= w * upper[i - 1]
        d[i] -= w * d[i - 1]
    x = np.empty(n)
    x[-1] = d[-1] / b[-1]
    for i in reversed(range(n - 1)):
        x[i] = (d[i] - upper[i] * x[i + 1]) / b[i]
    return x


def solve_conjugate_gradient(a: Array, b: Array) -> Array:
    """Run eight iterations of the conjugate gradient method."""
    x = np.zeros(b.shape)
    r = b - a @ x
    p = r.copy()
    residual = r @ r
    for _ in range(8):
        ap = a @ p
        alpha = residual / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        residual, previous = r @ r, residual
        p = r + (residual / previous) * p
    return x


def iterate_power_method(a: Array, v: Array) -> tuple[Any, Array]:
    """Estimate the dominant eigenvalue and its eigenvector."""
    for _ in range(10):
        v = a.dot(v)
        v /= np.linalg.norm(v)
    return v @ a @ v, v


def solve_jacobi(a: Array, b: Array) -> Array:
    """Iterate until the update is small."""
    diagonal = np.diag(a)
    x = np.zeros_like(b)
    while True:
        update = (b - a @ x) / diagonal
        x = x + update
        if np.abs(update).max() < 1e-6:
            return x


def step_kalman_filter(x: Array, p: Array, z: Array, dt: float) -> tuple[Array, Array]:
    """Predict and update a constant-velocity model in the plane."""
    f = np.eye(4)
    f[0, 2] = f[1, 3] = dt
    h = np.array([[1.0, 0, 0, 0], [0, 1.0, 0, 0]])
    x = f @ x
    p = f @ p @ f.T + 0.01 * np.eye(4)
    s = h @ p @ h.T + 0.1 * np.eye(2)
    gain = p @ h.T @ np.linalg.inv(s)
    return x + gain @ (z - h @ x), (np.eye(4) - gain @ h) @ p


def fit_ridge(x: Array, y: Array) -> tuple[Array, Any]:
    """Return the coefficients and the intercept of a ridge regression."""
    x_mean, y_mean = x.mean(axis=0), y.mean()
    centered = x - x_mean
    gram = centered.T @ centered + 0.1 * np.identity(x.shape[1])
    weights = np.linalg.solve(gram, centered.T @ (y - y_mean))
    return weights, y_mean - x_mean @ weights


def project_principal_components(x: Array) -> tuple[Array, Array]:
    """Return the first two principal components, and their shares of the variance."""
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    values, vectors = np.linalg.eigh(np.cov(x, rowvar=False))
    order = np.argsort(values)[::-1][:2]
    return x @ vectors[:, order], values[order] / values.sum()


def rotate_by_quaternion(q: Array, points: Array) -> Array:
    """Rotate points by a quaternion."""
    w, x, y, z = q / np.linalg.norm(q)
    rotation = np.array(
        [
            [1 - 2 * (y**2 + z**2), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x**2 + z**2), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x**2 + y**2)],
        ]
    )
    return points @ rotation.T


def _make_matrix(rng: np.random.Generator, n: int) -> Array:
    """Return a symmetric matrix whose diagonal dominates."""
    a = rng.random((n, n))
    return a + a.T + 4 * n * np.eye(n)


def _make_system(rng: np.random.Generator, n: int) -> tuple[Array, Array]:
    return _make_matrix(rng, n), rng.normal(size=n)


PROGRAMS = [
    Program(factor_cholesky, lambda rng, n: (_make_matrix(rng, n),), 6),
    Program(factor_lu, lambda rng, n: (_make_matrix(rng, n),), 8, 200),
    Program(factor_qr, lambda rng, n: (rng.normal(size=(2 * n, n)),), 5),
    Program(
        solve_tridiagonal,
        lambda rng, n: (rng.random(n), 4 + rng.random(n), rng.random(n), rng.random(n)),
        20,
    ),
    Program(solve_conjugate_gradient, _make_system, 16, 600),
    Program(iterate_power_method, _make_system, 10),
    Program(solve_jacobi, _make_system, 10, fallback_reason="a condition"),
    Program(
        step_kalman_filter,
        lambda rng, n: (rng.normal(size=4), _make_matrix(rng, 4), rng.normal(size=2), 0.1),
        4,
    ),
    Program(fit_ridge, lambda rng, n: (rng.normal(size=(n, 5)), rng.normal(size=n)), 40, 50_000),
    Program(project_principal_components, lambda rng, n: (rng.normal(size=(n, 5)),), 40),
    Program(rotate_by_quaternion, lambda rng, n: (rng.normal(size=4), rng.normal(size=(n, 3))), 8),
]
