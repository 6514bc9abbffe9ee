"""Stencils, particles, differential equations and an environment."""

import math
from typing import Any

import numpy as np

from tensorconv.bench.corpus.program import Array, Program


def step_heat_equation(u: Array) -> None:
    """Advance a rod by ten explicit steps, in place."""
    for _ in range(10):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])


def relax_laplace_equation(a: Array, b: Array) -> None:
    """Run Jacobi sweeps between two grids, in place."""
    for _ in range(3):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])


def sweep_gauss_seidel(u: Array, f: Array) -> Array:
    """Run one sweep for Poisson's equation, in place."""
    rows, columns = u.shape
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j]) / 4
    return u


def step_burgers_equation(u: Array) -> Array:
    """Advance a periodic viscous flow by one step."""
    dx, dt, viscosity = 0.1, 0.001, 0.07
    left, right = np.roll(u, 1), np.roll(u, -1)
    return u - u * dt / dx * (u - left) + viscosity * dt / dx**2 * (right - 2 * u + left)


def step_game_of_life(board: Array) -> Array:
    """Return the next generation."""
    padded = np.pad(board, 1, mode="wrap")
    rows, columns = board.shape
    neighbors = (
        sum(padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)) - board
    )
    return ((neighbors == 3) | ((board == 1) & (neighbors == 2))).astype(board.dtype)


def step_n_body(positions: Array, velocities: Array, masses: Array, dt: float) -> None:
    """Advance gravitating bodies by one step, in place."""
    offsets = positions[None, :, :] - positions[:, None, :]
    weights = ((offsets**2).sum(axis=-1) + 0.01) ** -1.5
    np.fill_diagonal(weights, 0)
    velocities += dt * (offsets * (weights * masses)[..., None]).sum(axis=1)
    positions += dt * velocities


def compute_lennard_jones_energy(positions: Array) -> Any:
    """Return the potential energy of a cluster."""
    i, j = np.triu_indices(len(positions), k=1)
    distances = np.linalg.norm(positions[i] - positions[j], axis=1)
    inverse_sixth = distances**-6
    return 4 * np.sum(inverse_sixth**2 - inverse_sixth)


def compute_lorenz_derivative(t: float, state: Array) -> Array:
    """Return the right-hand side of the Lorenz system."""
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def compute_pendulum_derivative(t: float, state: Array) -> list[Any]:
    """Return the right-hand side of a damped, driven pendulum."""
    theta, omega = state
    return [omega, -0.2 * omega - np.sin(theta) + 1.2 * np.cos(2 / 3 * t)]


def _compute_gravity(state: Array) -> Array:
    r, v = state[:3], state[3:]
    return np.concatenate([v, -r / np.linalg.norm(r) ** 3])


def step_orbit(state: Array, h: float) -> Array:
    """Advance a Kepler orbit by one Runge-Kutta step."""
    k1 = _compute_gravity(state)
    k2 = _compute_gravity(state + h / 2 * k1)
    k3 = _compute_gravity(state + h / 2 * k2)
    k4 = _compute_gravity(state + h * k3)
    return state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def step_cart_pole(state: Array, action: int) -> tuple[Array, Any, Any]:
    """Return the next observation, the reward, and whether the episode has ended."""
    x, speed, angle, spin = state
    force = 10.0 if action == 1 else -10.0
    cos, sin = math.cos(angle), math.sin(angle)
    thrust = (force + 0.05 * spin**2 * sin) / 1.1
    angular = (9.8 * sin - cos * thrust) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    linear = thrust - 0.05 * angular * cos / 1.1
    x, angle = x + 0.02 * speed, angle + 0.02 * spin
    is_done = (abs(x) > 2.4) | (abs(angle) > 0.21)
    observation = np.array(
        [x, speed + 0.02 * linear, angle, spin + 0.02 * angular], dtype=np.float32
    )
    return observation, 1.0 - is_done, is_done


def count_mandelbrot_iterations(c: Array) -> Array:
    """Return how long each point stays bounded."""
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=int)
    for _ in range(8):
        is_bounded = np.abs(z) < 2
        z[is_bounded] = z[is_bounded] ** 2 + c[is_bounded]
        counts += is_bounded
    return counts


def compute_rosenbrock(x: Array) -> tuple[Any, Array]:
    """Return the value and the gradient, as an optimizer requests them."""
    residual = x[1:] - x[:-1] ** 2
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * residual - 2 * (1 - x[:-1])
    gradient[1:] += 200 * residual
    return np.sum(100 * residual**2 + (1 - x[:-1]) ** 2), gradient


def _make_grids(rng: np.random.Generator, n: int) -> tuple[Array, Array]:
    return rng.random((n, n)), rng.random((n, n))


PROGRAMS = [
    Program(step_heat_equation, lambda rng, n: (rng.random(n),), 64, 200_000),
    Program(relax_laplace_equation, _make_grids, 16, 500),
    Program(sweep_gauss_seidel, _make_grids, 8),
    Program(step_burgers_equation, lambda rng, n: (rng.random(n),), 100, 500_000),
    Program(step_game_of_life, lambda rng, n: (rng.integers(0, 2, (n, n)),), 16, 500),
    Program(
        step_n_body,
        lambda rng, n: (rng.normal(size=(n, 3)), rng.normal(size=(n, 3)), rng.random(n), 0.01),
        8,
        300,
    ),
    Program(compute_lennard_jones_energy, lambda rng, n: (3 * rng.normal(size=(n, 3)),), 13, 400),
    Program(compute_lorenz_derivative, lambda rng, n: (rng.random(), rng.normal(size=n)), 3),
    Program(compute_pendulum_derivative, lambda rng, n: (rng.random(), rng.normal(size=n)), 2),
    Program(step_orbit, lambda rng, n: (rng.normal(size=n), 0.01), 6),
    Program(step_cart_pole, lambda rng, n: (0.1 * rng.normal(size=n), 1), 4),
    Program(
        count_mandelbrot_iterations,
        lambda rng, n: (rng.normal(size=(n, n)) + 1j * rng.normal(size=(n, n)),),
        10,
    ),
    Program(compute_rosenbrock, lambda rng, n: (rng.normal(size=n),), 10, 500_000),
]
