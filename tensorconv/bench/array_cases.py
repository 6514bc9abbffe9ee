"""The cases for conversion and batching."""

import functools
import importlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job, define_inputs, make_map_baselines

_LISTS = Job("asarray, long lists", 11, 5.5)
_SMALL = Job("asarray, small values", 1.5, 0.65)
_CONVERT = Job("convert", 4.4, 3)
_STACK = Job("stack, small fields", 4.6, 2.5)
_FRAMES = Job("stack, large frames", 1.1, 0.95)
_TENSOR_ROWS = Job("stack, PyTorch rows", 1.5, 1)
_PAD = Job("stack with pad", 6, 4)
_UNSTACK = Job("unstack", 2, 1.5)

# The name, the item factory, the item count, the dtype, and whether tensorconv is given the dtype.
_LIST_INPUTS: list[tuple[str, Callable[[random.Random], Any], int, str, bool]] = [
    ("floats", random.Random.random, 1000, "float64", False),
    ("floats", random.Random.random, 30_000, "float32", True),
    ("token ids", lambda rng: rng.randrange(50_000), 1000, "int32", True),
    ("token ids", lambda rng: rng.randrange(50_000), 30_000, "int64", False),
    ("62-bit ints", lambda rng: rng.getrandbits(62), 1000, "int64", False),
    ("bools", lambda rng: rng.random() < 0.5, 30_000, "bool", False),
    ("ints and floats", lambda rng: rng.choice([rng.random(), 7]), 30_000, "float64", False),
    ("3-tuples", lambda rng: (rng.random(), rng.random(), rng.random()), 1000, "float64", False),
    ("arrays of 4", lambda rng: np.full(4, rng.random()), 1000, "float32", True),
]
# The name, the value, and the dtype to pass, if any.
_SMALL_INPUTS = [
    ("a float", "0.5", ""),
    ("an int to int32", "7", "int32"),
    ("3 floats", "[0.5, 1.5, 2.5]", ""),
    ("2 by 2 ints", "[[1, 2], [3, 4]]", ""),
    ("an ndarray", "np.zeros(3)", ""),
    ("an ndarray to float32", "np.zeros(3)", "float32"),
]
_DEFAULT_COLLATE = {"default_collate": "torch.utils.data.default_collate(rows)"}
_STACK_BASELINES = (
    make_map_baselines("lambda *column: np.array(column)", "*rows") | _DEFAULT_COLLATE
)


def _generate_asarray_cases() -> Iterator[Case]:
    for name, draw_item, count, dtype, passes_dtype in _LIST_INPUTS:
        baselines = {"np.asarray": "np.asarray(x, d)"}
        if isinstance(draw_item(random.Random(0)), int | float):
            baselines["np.fromiter"] = "np.fromiter(x, d, len(x))"
        variables = define_inputs(
            x=functools.partial(inputs.make_numbers, draw_item, count),
            d=functools.partial(np.dtype, dtype),
        )
        title = f"{count:,} {name}" + f" to {dtype}" * passes_dtype
        expression = "tc.asarray(x, d)" if passes_dtype else "tc.asarray(x)"
        yield Case(_LISTS, title, variables, expression, baselines)
    for name, value, dtype in _SMALL_INPUTS:
        call = f"x, d = {value}, np.dtype({dtype or None!r}); {{}}.asarray(x{', d' * bool(dtype)})"
        yield Case(_SMALL, name, dict, call.format("tc"), {"NumPy": call.format("np")})


def _make_list_record() -> dict[str, Any]:
    ids = list(range(64))
    return {"input_ids": ids, "spans": [[0, 4], [9, 12]], "label": 3, "meta": {"weight": 0.5}}


def _generate_convert_cases() -> Iterator[Case]:
    for name, make_structure, arguments in (
        ("6 leaves", inputs.make_six_leaves, "s"),
        ("RL step", inputs.make_rl_step, "s"),
        ("400 parameters", inputs.make_parameters, "s"),
        ("a record of lists", _make_list_record, "s, is_leaf=is_list"),
    ):
        variables = define_inputs(s=make_structure, is_list=lambda: list.__instancecheck__)
        baselines = make_map_baselines("np.asarray", arguments)
        yield Case(_CONVERT, name, variables, "tc.convert(s)", baselines)


def _unflatten_rows(columns: list[Any], treedef: Any) -> list[Any]:
    return [treedef.unflatten(row) for row in zip(*columns)]  # noqa: B905


def _define_rows(make_row: Callable[[int], Any], count: int) -> Callable[[], dict[str, Any]]:
    return lambda: {"rows": list(map(make_row, range(count))), "unflatten_rows": _unflatten_rows}


def _make_frame_record(shape: tuple[int, ...], row: int) -> dict[str, Any]:
    return {"frame": np.full(shape, row, np.uint8), "row": row}


def _make_tensor(row: int) -> Any:
    return importlib.import_module("torch").full((16,), row / 2)


def _make_tensor_record(row: int) -> dict[str, Any]:
    return {"x": _make_tensor(row), "y": importlib.import_module("torch").tensor(row)}


def _pad_with_numpy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Pad with the NumPy row loop that collate functions use."""
    lengths = [len(row["input_ids"]) for row in rows]
    ids = np.zeros((len(rows), max(lengths)), np.int64)
    mask = np.zeros(ids.shape, bool)
    for index, length in enumerate(lengths):
        ids[index, :length] = rows[index]["input_ids"]
        mask[index, :length] = True
    return {"input_ids": ids, "label": np.array([row["label"] for row in rows]), "mask": mask}


def _make_pad_case(count: int, convert_ids: Callable[[list[int]], Any], name: str) -> Case:
    def make_rows() -> list[dict[str, Any]]:
        sample = random.Random(0).sample(inputs.make_paragraphs(), count)
        return [{"input_ids": convert_ids(r["input_ids"]), "label": r["label"]} for r in sample]

    expression = "pad = {'input_ids': tc.Pad(0, mask='mask')}; tc.stack(rows, pad=pad)"
    variables = define_inputs(rows=make_rows, pad_with_numpy=lambda: _pad_with_numpy)
    baselines = {"row loop": "pad_with_numpy(rows)"}
    return Case(_PAD, f"{count:,} paragraphs as {name}", variables, expression, baselines)


def _generate_batching_cases() -> Iterator[Case]:
    # This baseline gives a run with only NumPy installed something to compare with.
    by_key = {"NumPy": "{key: np.array([row[key] for row in rows]) for key in rows[0]}"}
    unstack_baselines = {
        "JAX": "b = tc.stack(rows); unflatten_rows(*jax.tree_util.tree_flatten(b))",
        "optree": "b = tc.stack(rows); unflatten_rows(*optree.tree_flatten(b))",
    }
    for name, make_row, baselines in (
        ("RL steps", inputs.make_rl_step, _STACK_BASELINES),
        ("flat records", inputs.make_flat_record, _STACK_BASELINES | by_key),
    ):
        for count in 8, 256, 10_000:
            title, rows = f"{count:,} {name}", _define_rows(make_row, count)
            yield Case(_STACK, title, rows, "tc.stack(rows)", baselines)
            if count <= 256:
                expression = "b = tc.stack(rows); tc.unstack(b)"
                yield Case(_UNSTACK, title, rows, expression, unstack_baselines)
    for count, shape in (32, (84, 84, 4)), (16, (224, 224, 3)), (256, (84, 84, 4)):
        rows = _define_rows(functools.partial(_make_frame_record, shape), count)
        yield Case(_FRAMES, f"{count} of {shape}", rows, "tc.stack(rows)", _STACK_BASELINES)
    for name, make_tensor_row in ("records", _make_tensor_record), ("tensors", _make_tensor):
        for count in 8, 1024:
            rows, expression = _define_rows(make_tensor_row, count), "tc.stack(rows, to='torch')"
            yield Case(_TENSOR_ROWS, f"{count:,} {name}", rows, expression, _DEFAULT_COLLATE)
    for count in 8, 1024:
        yield _make_pad_case(count, list, "lists")
        yield _make_pad_case(count, np.array, "arrays")


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    yield from _generate_asarray_cases()
    yield from _generate_convert_cases()
    yield from _generate_batching_cases()
