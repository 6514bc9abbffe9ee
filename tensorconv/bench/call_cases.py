"""The cases for op signatures and the signature cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.bench.cases import Case, Job, define_inputs
from tensorconv.bench.inputs import Pair, make_floats

_API = Job("api call", 12, 9)
_FUNCTION_HIT = Job("function hit", 11, 7)
_SPECIALIZE_HIT = Job("specialize hit", 2, 1.5)


def _add_arrays(x: Any, y: Any, name: Any = None) -> Any:
    return np.add(x, y)


def _generate_api_cases() -> Iterator[Case]:
    variables = define_inputs(x=lambda: make_floats(4), add=lambda: _add_arrays)
    setup = "f = tc.api({'x': 'T', 'y': 'T'}, {'T': '{float32, float64, int32} = float32'})(add)"
    for name, call, raw_call in (
        ("two arrays", "f(x, x)", "AddV2(x=t, y=t)"),
        ("by keyword", "f(x=x, y=x, name='sum')", "AddV2(x=t, y=t, name='sum')"),
    ):
        baseline = f"t = tensorflow.constant(x); tensorflow.raw_ops.{raw_call}"
        yield Case(_API, name, variables, f"{setup}; {call}", {"TensorFlow": baseline})


def _make_layers(leaf_count: int) -> tuple[dict[str, Any]]:
    names = [f"layer_{index}" for index in range(leaf_count // 2)]
    return ({name: {"w": make_floats(4), "b": make_floats(4)} for name in names},)


def _add_first_layer(layers: dict[str, Any]) -> Any:
    return layers["layer_0"]["w"] + layers["layer_0"]["b"]


# The name, the body, and a factory for its arguments.
_HITS: list[tuple[str, Callable[..., Any], Callable[[], tuple[Any, ...]]]] = [
    ("2 leaves", lambda a, b: a + b, lambda: (make_floats(4), make_floats(4))),
    ("a namedtuple", lambda p: p.first + p.second, lambda: (Pair(make_floats(4), make_floats(4)),)),
    ("10 leaves in dicts", _add_first_layer, lambda: _make_layers(10)),
    ("500 leaves in dicts", _add_first_layer, lambda: _make_layers(500)),
    (
        "20 leaves in and out",
        lambda xs: [x * 2 for x in xs],
        lambda: ([*map(make_floats, [4] * 20)],),
    ),
]
# Each baseline gets its own kind of array, which is its fastest form.
_HIT_BASELINES = {
    "jax.jit": "f = jax.jit(body); y = jax.tree.map(jax.numpy.array, x); f(*y)",
    "tf.function": "f = tensorflow.function(body, autograph=False); "
    "y = tf.map_structure(tensorflow.constant, x); f(*y)",
}


def _make_hit_case(name: str, body: Callable[..., Any], make_arguments: Callable[[], Any]) -> Case:
    variables = define_inputs(x=make_arguments, body=lambda: body)
    return Case(_FUNCTION_HIT, name, variables, "f = tc.function(body); f(*x)", _HIT_BASELINES)


def _make_manual_cache(parameters: str, key: str) -> Any:
    """Return the cache that people write by hand: a dict of kernels, keyed by shapes and dtypes."""
    scope: dict[str, Any] = {}
    source = f"""
kernels = {{}}
def cached({parameters}):
    key = {key}
    try:
        kernel = kernels[key]
    except KeyError:
        kernel = kernels[key] = lambda {parameters}: None
    return kernel({parameters})
"""
    exec(source, scope)
    return scope["cached"]


def _generate_specialize_cases() -> Iterator[Case]:
    for name, parameters, key, call in (
        ("1 array", "a", "a.shape, a.dtype", "f(x)"),
        ("2 arrays by keyword", "a, b", "a.shape, a.dtype, b.shape, b.dtype", "f(a=x, b=x)"),
        ("2 arrays and a number", "a, b, k", "a.shape, a.dtype, b.shape, b.dtype, k", "f(x, x, 3)"),
        ("a list of 20", "a", "tuple([(item.shape, item.dtype) for item in a])", "f(arrays)"),
    ):
        variables = define_inputs(
            x=lambda: make_floats(4, 4),
            arrays=lambda: list(map(make_floats, range(20))),
            manual_cache=functools.partial(_make_manual_cache, parameters, key),
        )
        expression = f"f = tc.specialize(lambda {parameters}: lambda {parameters}: None); {call}"
        baselines = {"manual key": f"f = manual_cache; {call}"}
        yield Case(_SPECIALIZE_HIT, name, variables, expression, baselines)


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    yield from _generate_api_cases()
    yield from (_make_hit_case(*hit) for hit in _HITS)
    yield from _generate_specialize_cases()
