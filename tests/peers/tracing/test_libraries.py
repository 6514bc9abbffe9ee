"""`function` and `specialize` with SciPy, and with the arrays of other libraries."""

import json
import types

import jax
import numba
import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import torch
import xarray as xr
from results import assert_same

import tensorconv as tc

X = np.array([1.0, 2.0])


def compute_rosenbrock(x):
    residual = x[1:] - x[:-1] ** 2
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * residual - 2 * (1 - x[:-1])
    gradient[1:] += 200 * residual
    return np.sum(100 * residual**2 + (1 - x[:-1]) ** 2), gradient


def compute_lorenz(t, state, sigma=10.0):
    x, y, z = state
    return np.array([sigma * (y - x) + np.sin(t), x * (28 - z) - y, x * y - 8 / 3 * z])


def test_function_minimize_gives_plain_iterates():
    cached = tc.function(compute_rosenbrock, to="numpy", strict=True)
    actual, expected = (
        scipy.optimize.minimize(objective, np.zeros(5), jac=True, method="L-BFGS-B")
        for objective in (cached, compute_rosenbrock)
    )
    assert_same([actual.x, actual.fun, actual.nfev], [expected.x, expected.fun, expected.nfev])
    assert cached.cache_info()[:2] == (expected.nfev - 1, 1)
    assert json.dumps(cached(actual.x)[0]) == json.dumps(expected.fun)


@pytest.mark.parametrize(
    "integrate",
    [
        lambda f: scipy.integrate.solve_ivp(f, (0, 2), [1.0, 1.0, 1.0]).y,
        lambda f: scipy.integrate.solve_ivp(f, (0, 2), [1.0, 1.0, 1.0], method="LSODA").y,
        lambda f: scipy.integrate.odeint(f, [1.0, 1.0, 1.0], np.linspace(0, 2, 9), tfirst=True),
    ],
)
def test_function_ode_solver_gives_plain_solution_without_retracing(integrate):
    cached = tc.function(compute_lorenz, to="numpy", strict=True)
    assert_same(integrate(cached), integrate(compute_lorenz))
    assert cached.cache_info().misses <= 3 < 100 < cached.cache_info().hits


def test_function_scipy_ufunc_replays():
    cached = tc.function(lambda x: scipy.special.erf(x) * 2, to="numpy", strict=True)
    for x in X, -X:
        assert_same(cached(x), scipy.special.erf(x) * 2)


@pytest.mark.parametrize(
    "value",
    [
        pd.Series([1.0, 2.0, np.nan, 3.0]),
        pl.Series([1.0, 2.0, 3.0]),
        torch.tensor([1.0, 2.0, 3.0]),
        xr.DataArray([1.0, np.nan, 3.0]),
        pint.Quantity(np.array([1.0, 2.0]), "m"),
        jax.numpy.array([1, 2, 4]),
    ],
    ids=lambda value: type(value).__module__.partition(".")[0],
)
def test_function_library_array_keeps_its_own_operations(value):
    cached = tc.function(lambda values: values.std(), to="numpy")
    cached(np.ones(value.shape))
    with pytest.warns(tc.FallbackWarning, match="promote=True"):
        assert [repr(cached(value)) for _ in range(3)] == [repr(value.std())] * 3


@pytest.mark.parametrize(
    "options", [{"promote": True}, {"input_signature": [tc.TensorSpec([None], "f8")]}]
)
def test_function_requested_promotion_converts_series(options):
    cached = tc.function(lambda values: values.std(), to="numpy", strict=True, **options)
    assert [cached(pd.Series([1.0, 2, 3])) for _ in range(2)] == [np.std([1.0, 2, 3])] * 2
    assert cached.cache_info().hits == 1


def test_function_torch_draw_is_not_frozen():
    cached = tc.function(lambda x: x + torch.randn(2).numpy())
    with pytest.warns(tc.FallbackWarning, match=r"torch\.randn"):
        assert len({cached(X)[0].item() for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "unused", [jax.random.key(0), torch.ones(2).to_sparse()], ids=["key", "sparse"]
)
def test_unused_attribute_of_any_library_is_ignored(unused):
    class Model:
        @tc.function(strict=True)
        def apply(self, x):
            return x * self.k

        @tc.specialize
        def compile(self, x):
            json.dumps(self.k)
            return lambda self, x: x * self.k

    model = Model()
    model.k, model.unused = 2, unused
    assert [f(X).tolist() for f in (model.apply, model.compile) * 2] == [[2, 4]] * 4
    assert model.apply.cache_info().hits == model.compile.cache_info().hits == 1


def test_torch_tensor_in_state_is_read_anew():
    state = types.SimpleNamespace(weight=torch.ones(2))

    def compile_sum(x):
        total = state.weight.sum().item()
        return lambda x: total

    functions = tc.function(lambda x: state.weight.sum().item()), tc.specialize(compile_sum)
    with pytest.warns(tc.FallbackWarning, match=r"state\.weight"):
        assert [function(X) for function in functions] == [2, 2]
    state.weight += 1
    assert [function(X) for function in functions] == [4, 4]


def test_specialize_numba_kernel_follows_frozen_variable():
    factor = 2

    @tc.specialize
    def scale(x):
        return numba.njit(lambda x: x[0] * factor)

    assert scale(X) == scale(X) == 2
    factor = 3
    assert (scale(X), scale.cache_info().misses) == (3, 2)
