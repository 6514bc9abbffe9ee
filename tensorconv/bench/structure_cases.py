"""The cases for `nest` and `tree`."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job, make_map_baselines

_STRUCTURES: dict[str, Callable[[], Any]] = {
    "6 leaves": inputs.make_six_leaves,
    "RL step": inputs.make_rl_step,
    "400 parameters": inputs.make_parameters,
    "list of 10,000": lambda: list(range(10_000)),
    "JSON": inputs.make_syntax_tree,
}
_LEAVES = "x = tc.nest.flatten(s); "


def _normalize_paths(pairs: Any) -> Any:
    """Reduce each path to its length, because the libraries represent the steps differently."""
    pairs = zip(*pairs[:2], strict=True) if isinstance(pairs, tuple) else pairs
    return [(len(path), leaf) for path, leaf in pairs]


def _make_map_call(arguments: str) -> tuple[str, dict[str, str]]:
    function, structures = arguments.split(", ", 1)
    return f"tc.nest.map_structure({arguments})", make_map_baselines(function, structures) | {
        "dm-tree": f"dm.map_structure({arguments})",
        "tf.nest": f"tf.map_structure({arguments})",
    }


_MAP = Job("map_structure", 3, 2)
_TREE = Job("tree", 22, 12)
_PURE = Job("pure core", 2.5, 1.5, core="pure")
# The job, the expression and its baselines, and the function that normalizes a result.
_CALLS: list[tuple[Job, str, dict[str, str], Callable[[Any], Any] | None]] = [
    (
        Job("flatten", 6, 4.5),
        "tc.nest.flatten(s)",
        {
            "JAX": "jax.tree_util.tree_leaves(s)",
            "optree": "optree.tree_leaves(s)",
            "dm-tree": "dm.flatten(s)",
            "tf.nest": "tf.flatten(s)",
        },
        None,
    ),
    (
        Job("assert_same_structure", 16, 8),
        "tc.nest.assert_same_structure(s, t)",
        {
            "JAX": "jax.tree_util.tree_structure(s) == jax.tree_util.tree_structure(t)",
            "optree": "optree.tree_structure(s) == optree.tree_structure(t)",
            "dm-tree": "dm.assert_same_structure(s, t)",
            "tf.nest": "tf.assert_same_structure(s, t)",
        },
        lambda result: result is None or result is True,
    ),
    (_MAP, *_make_map_call("f, s"), None),
    (
        Job("flatten with paths", 2.7, 2),
        "tc.nest.flatten_with_tuple_paths(s)",
        {
            "JAX": "jax.tree_util.tree_leaves_with_path(s)",
            "optree": "optree.tree_flatten_with_path(s)",
            "dm-tree": "dm.flatten_with_path(s)",
            "tf.nest": "tf.flatten_with_tuple_paths(s)",
        },
        _normalize_paths,
    ),
    (
        Job("TreeDef.unflatten", 1.9, 1),
        "x, d = tc.nest.flatten_with_treedef(s); d.unflatten(x)",
        {
            "JAX": "x, d = jax.tree_util.tree_flatten(s); d.unflatten(x)",
            "optree": "x, d = optree.tree_flatten(s); d.unflatten(x)",
        },
        None,
    ),
]
# The job, the label, the expression and its baselines. These run on two structures each.
_VARIANTS: list[tuple[Job, str, str, dict[str, str]]] = [
    (_MAP, "two structures", *_make_map_call("g, s, t")),
    *[
        (
            _TREE,
            call.partition("(")[0],
            f"{_LEAVES}tc.tree.{call}",
            {"dm-tree": f"{_LEAVES}dm.{call}"},
        )
        for call in ("map_structure(f, s)", "unflatten_as(s, x)", "map_structure_with_path(g, s)")
    ],
    (
        _PURE,
        "map_structure",
        "tc.nest.map_structure(f, s)",
        {"dm-tree": "dm.map_structure(f, s)", "tf.nest": "tf.map_structure(f, s)"},
    ),
    (
        _PURE,
        "pack_sequence_as",
        f"{_LEAVES}tc.nest.pack_sequence_as(s, x)",
        {
            "dm-tree": f"{_LEAVES}dm.unflatten_as(s, x)",
            "tf.nest": f"{_LEAVES}tf.pack_sequence_as(s, x)",
        },
    ),
]


def _define_variables(make_structure: Callable[[], Any]) -> Callable[[], dict[str, Any]]:
    functions = {"f": lambda x: x, "g": lambda x, y: y}
    return lambda: {"s": make_structure(), "t": make_structure(), **functions}


def generate_structure_cases(name: str, make_structure: Callable[[], Any]) -> Iterator[Case]:
    """Yield a case of each main function on one structure."""
    for job, expression, baselines, normalize in _CALLS:
        yield Case(job, name, _define_variables(make_structure), expression, baselines, normalize)


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    for name, make_structure in _STRUCTURES.items():
        yield from generate_structure_cases(name, make_structure)
    for job, label, expression, baselines in _VARIANTS:
        for name in "RL step", "400 parameters":
            variables = _define_variables(_STRUCTURES[name])
            yield Case(job, f"{name}, {label}", variables, expression, baselines)
