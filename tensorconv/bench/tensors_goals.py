"""`function` on the corpus, against plain NumPy. JAX and Numba are timed beside it."""

import copy
import functools
import importlib
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorconv as tc
from tensorconv.bench.cases import Case, Job
from tensorconv.bench.corpus import PROGRAMS
from tensorconv.bench.corpus.program import Program
from tensorconv.errors import FallbackWarning

SMALL_PROGRAMS = Job("function on small-array programs", 3, 0.8)
LARGE_PROGRAMS = Job("function on large-array programs", 1, 0.8)
# These two have no target.
BESIDE_JAX = Job("function beside jax.jit", 0, 0)
BESIDE_NUMBA = Job("function beside Numba", 0, 0)

# Of the programs that each compiler accepts unchanged, some that it compiles in a few seconds.
_JAX_PROGRAMS = """solve_conjugate_gradient fit_ridge rotate_by_quaternion step_burgers_equation
    compute_lorenz_derivative step_orbit detect_edges apply_attention step_lstm"""
_NUMBA_PROGRAMS = """solve_conjugate_gradient smooth_exponentially rotate_by_quaternion
    step_burgers_equation compute_lorenz_derivative step_heat_equation sweep_gauss_seidel
    step_cart_pole"""


def _rebind_globals(function: Any, transform: Callable[[Any], Any], **names: Any) -> Any:
    """Return `function` in a copy of its module that has `names` and transformed functions."""
    namespace = function.__globals__ | names
    for name, value in namespace.items():
        if type(value) is types.FunctionType and value.__globals__ is function.__globals__:
            namespace[name] = transform(types.FunctionType(value.__code__, namespace))
    return namespace[function.__name__]


def compile_with_jax(function: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Return `jax.jit` of `function` on `jax.numpy`, bound to `arguments` as 64-bit JAX arrays."""
    jax = importlib.import_module("jax")
    with jax.enable_x64():
        arrays = jax.device_put(arguments)
        compiled = (
            jax.jit(_rebind_globals(function, lambda f: f, np=jax.numpy)).lower(*arrays).compile()
        )
    return lambda *_: jax.block_until_ready(compiled(*arrays))


def compile_with_numba(function: Any) -> Any:
    """Return `numba.njit` of `function` and of the functions that it calls."""
    return _rebind_globals(function, importlib.import_module("numba").njit)


def _make_inputs(program: Program, size: int) -> dict[str, Any]:
    arguments = program.make_arguments(np.random.default_rng(0), size)
    decorated = tc.function(program.function, to="numpy")
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for seed in range(1, 5):  # These calls trace, and make each float that varies an input.
            decorated(*program.make_arguments(np.random.default_rng(seed), size))
    return {
        "plain": program.function,
        "decorated": decorated,
        "make_arguments": functools.partial(copy.deepcopy, arguments),
        "compile_with_jax": compile_with_jax,
        "compile_with_numba": compile_with_numba,
    }


def _round_result(result: Any) -> Any:
    """Discard the last digits, in which JAX and Numba differ. The tests compare all bits."""
    return [
        np.asarray(leaf).astype(complex).round(2)
        for leaf in tc.nest.flatten(result)
        if leaf is not None
    ]


def _make_case(
    job: Job, name: str, size: int, label: str = "NumPy", baseline: str = "plain"
) -> Case:
    call = "args = make_arguments(); f(*args)"  # Each candidate has its own arrays to write.
    make_inputs = functools.partial(_make_inputs, PROGRAMS[name], size)
    baselines, normalize = (
        {label: f"f = {baseline}; {call}"},
        None if label == "NumPy" else _round_result,
    )
    return Case(job, name, make_inputs, f"f = decorated; {call}", baselines, normalize)


def generate_cases() -> Iterator[Case]:
    """Yield each program at its small size, at its large size, and beside the compilers."""
    for name, program in PROGRAMS.items():
        yield _make_case(SMALL_PROGRAMS, name, program.small_size)
    for name, program in PROGRAMS.items():
        if program.large_size:
            yield _make_case(LARGE_PROGRAMS, name, program.large_size)
    for name in _JAX_PROGRAMS.split():
        yield _make_case(
            BESIDE_JAX,
            name,
            PROGRAMS[name].small_size,
            "jax.jit",
            "compile_with_jax(plain, make_arguments())",
        )
    for name in _NUMBA_PROGRAMS.split():
        yield _make_case(
            BESIDE_NUMBA, name, PROGRAMS[name].small_size, "Numba", "compile_with_numba(plain)"
        )
