"""The cases for the functions of `nest` that users of optree and JAX need."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensorconv import nest
from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job, define_inputs

_JOB = Job("additions to nest", 3, 1.5)
_OPTREE_KEY = "'/'.join(map(str, path))"
_JAX_KEY = "jax.tree_util.keystr(path, simple=True, separator='/')"


def _make_small_parameters() -> dict[str, Any]:
    """Return the parameters of a two-layer perceptron."""
    return {
        "hidden": {"w": inputs.make_floats(4, 8), "b": inputs.make_floats(8)},
        "output": {"w": inputs.make_floats(8, 2), "b": inputs.make_floats(2)},
        "scale": inputs.make_floats(1),
    }


def _make_large_parameters() -> Any:
    # JAX would round float64 leaves.
    return nest.map_structure(lambda array: array.astype("float32"), inputs.make_parameters())


def _make_metrics(step_count: int) -> list[dict[str, Any]]:
    return [
        {"loss": 1 / step, "accuracy": step / step_count, "norms": {"grad": 0.5, "weight": 2.0}}
        for step in range(1, step_count + 1)
    ]


def _remove_biases(parameters: Any) -> Any:
    if not isinstance(parameters, dict):
        return parameters
    return {k: None if k in ("b", "bias") else _remove_biases(v) for k, v in parameters.items()}


def _generate_parameter_cases(name: str, make: Callable[[], Any]) -> Iterator[Case]:
    variables = define_inputs(
        s=make,
        sparse=lambda: _remove_biases(make()),
        prefix=lambda: dict.fromkeys(make(), 0.1),
        add_size=lambda: lambda total, array: total + array.size,
    )
    flat = "flat = tc.nest.flatten_to_dict(s); "
    calls = {
        "reduce": (
            "tc.nest.reduce_structure(add_size, s, 0)",
            "jax.tree_util.tree_reduce(add_size, s, 0)",
            "optree.tree_reduce(add_size, s, 0)",
        ),
        "broadcast_prefix": (
            "tc.nest.broadcast_prefix(prefix, s)",
            "jax.tree.broadcast(prefix, s)",
            "optree.tree_broadcast_prefix(prefix, s)",
        ),
        "flatten without None": (
            "tc.nest.flatten(sparse, none_is_leaf=False)",
            "jax.tree_util.tree_leaves(sparse)",
            "optree.tree_leaves(sparse)",
        ),
        "flatten_to_dict": (
            "tc.nest.flatten_to_dict(s)",
            f"{{{_JAX_KEY}: leaf for path, leaf in jax.tree_util.tree_leaves_with_path(s)}}",
            f"{{{_OPTREE_KEY}: x for path, x in zip(*optree.tree_flatten_with_path(s)[:2])}}",
        ),
        "unflatten_from_dict": (
            f"{flat}tc.nest.unflatten_from_dict(flat, like=s)",
            f"{flat}jax.tree_util.tree_map_with_path(lambda path, _: flat[{_JAX_KEY}], s)",
            f"{flat}optree.tree_map_with_path(lambda path, _: flat[{_OPTREE_KEY}], s)",
        ),
        "ravel": (
            "tc.nest.ravel_structure(s)[0]",
            "from jax import flatten_util; flatten_util.ravel_pytree(s)[0]",
            "optree.integrations.numpy.tree_ravel(s)[0]",
        ),
        "unravel": (
            "v, unravel = tc.nest.ravel_structure(s); unravel(v)",
            "from jax import flatten_util; v, unravel = flatten_util.ravel_pytree(s); unravel(v)",
            "v, unravel = optree.integrations.numpy.tree_ravel(s); unravel(v)",
        ),
    }
    for label, (expression, jax_call, optree_call) in calls.items():
        baselines = {"JAX": jax_call, "optree": optree_call}
        yield Case(_JOB, f"{label}, {name}", variables, expression, baselines)


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    yield from _generate_parameter_cases("5 parameters", _make_small_parameters)
    yield from _generate_parameter_cases("400 parameters", _make_large_parameters)
    for step_count in 4, 1000:
        setup = "outer, inner = {0}([0] * len(s)), {0}(s[0]); "
        yield Case(
            _JOB,
            f"transpose, {step_count} steps",
            define_inputs(s=functools.partial(_make_metrics, step_count)),
            setup.format("tc.nest.treedef") + "tc.nest.transpose_structure(outer, inner, s)",
            {
                "JAX": setup.format("jax.tree.structure") + "jax.tree.transpose(outer, inner, s)",
                "optree": setup.format("optree.tree_structure")
                + "optree.tree_transpose(outer, inner, s)",
            },
        )
