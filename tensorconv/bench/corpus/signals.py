"""Transforms, filters and statistics."""

from typing import Any

import numpy as np

from tensorconv.bench.corpus.program import Array, Program


def transform_radix_2(x: Array) -> Array:
    """Return the discrete Fourier transform, by the recursive Cooley-Tukey algorithm."""
    n = len(x)
    if n <= 4:
        k = np.arange(n)
        return np.exp(-2j * np.pi * np.outer(k, k) / n) @ x
    even, odd = transform_radix_2(x[::2]), transform_radix_2(x[1::2])
    twiddled = np.exp(-2j * np.pi * np.arange(n // 2) / n) * odd
    return np.concatenate([even + twiddled, even - twiddled])


def differentiate_spectrally(u: Array) -> Array:
    """Return the derivative of a periodic function, with the upper modes removed."""
    n = u.size
    wavenumbers = 2 * np.pi * np.fft.rfftfreq(n, d=1 / n)
    spectrum = 1j * wavenumbers * np.fft.rfft(u)
    spectrum[n // 3 :] = 0
    return np.fft.irfft(spectrum, n)


def compute_power_spectrum(signal: Array) -> Array:
    """Return the spectrum of a windowed signal, in decibels."""
    windowed = (signal - signal.mean()) * np.hanning(len(signal))
    return 10 * np.log10(np.abs(np.fft.rfft(windowed)) ** 2 + 1e-12)


def smooth_exponentially(x: Array, alpha: float) -> Array:
    """Return the exponential moving average."""
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = alpha * x[i] + (1 - alpha) * y[i - 1]
    return y


def resample_by_arc_length(points: Array) -> Array:
    """Return as many points along a polyline, at equal distances."""
    lengths = np.sqrt((np.diff(points, axis=0) ** 2).sum(axis=1))
    distances = np.concatenate([[0.0], np.cumsum(lengths)])
    samples = np.linspace(0, 1, len(points)) * distances[-1]
    return np.stack([np.interp(samples, distances, column) for column in points.T], axis=1)


def summarize_returns(prices: Array) -> dict[str, Any]:
    """Return the usual statistics of a price series."""
    returns = np.diff(np.log(prices))
    losses = np.sort(returns)[: len(returns) // 10]
    return {
        "sharpe": np.sqrt(252) * returns.mean() / returns.std(ddof=1),
        "drawdown": np.max(1 - prices / np.maximum.accumulate(prices)),
        "shortfall": -losses.mean(),
    }


def detect_edges(image: Array) -> Array:
    """Return the magnitude of the Sobel gradient, scaled to at most 1."""
    columns = image[:-2] + 2 * image[1:-1] + image[2:]
    rows = image[:, :-2] + 2 * image[:, 1:-1] + image[:, 2:]
    magnitude = np.hypot(columns[:, 2:] - columns[:, :-2], rows[2:] - rows[:-2])
    return np.clip(magnitude / 4, 0, 1)


def find_peaks(x: Array) -> tuple[Array, Any]:
    """Return the indices of the local maxima, and their number per sample."""
    (indices,) = np.nonzero((x[1:-1] > x[:-2]) & (x[1:-1] > x[2:]))
    return indices + 1, len(indices) / len(x)


def _make_signal(rng: np.random.Generator, n: int) -> tuple[Array]:
    return (rng.normal(size=n),)


PROGRAMS = [
    Program(transform_radix_2, _make_signal, 32),
    Program(differentiate_spectrally, _make_signal, 64, 1 << 17),
    Program(compute_power_spectrum, _make_signal, 128),
    Program(smooth_exponentially, lambda rng, n: (rng.normal(size=n), 0.1), 50),
    Program(resample_by_arc_length, lambda rng, n: (rng.normal(size=(n, 2)),), 20),
    Program(summarize_returns, lambda rng, n: (100 + rng.random(n),), 100, 200_000),
    Program(detect_edges, lambda rng, n: (rng.random((n, n), np.float32),), 16, 700),
    Program(find_peaks, _make_signal, 100, fallback_reason="depends on values"),
]
