"""What a user's code gets from a type checker. mypy and pyright check it, and nothing runs it."""

from typing import Any, NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import tensorconv as tc

Floats = NDArray[np.float32]


class Step(NamedTuple):
    obs: Floats
    reward: float


@tc.api(inputs={"x": "float32"}, attrs={"k": "int"})
def scale(x: Floats, k: int = 2) -> Floats:
    return x * np.float32(k)


@tc.function(maxsize=4)
def step(x: Floats, rate: float) -> Floats:
    return x * np.float32(rate)


@tc.specialize(on="ndim")
def count(x: tc.TensorSpec) -> type[str]:
    return str


class Model:
    @tc.api(inputs={"x": "float32"})
    def checked(self, x: Floats) -> int:
        return x.size

    @tc.function
    def traced(self, x: Floats) -> Floats:
        return x


def use_core_functions(records: list[dict[str, float]], steps: list[Step]) -> None:
    x = assert_type(tc.asarray([1], np.float32), Floats)
    assert_type(tc.stack(records, pad=0), dict[str, Any])
    assert_type(tc.stack(steps), Step)
    assert_type(tc.nest.map_structure(abs, records[0]), dict[str, Any])
    assert_type(tc.nest.map_structure(abs, steps[0]), Step)
    assert_type(scale(x, k=3), Floats)
    assert_type(scale.info, tc.APIInfo)
    assert_type(Model().checked(x), int)
    assert_type(count(x), str)
    assert_type(step.cache_info().hits, int)
    assert_type((2 * tc.constant(1)).sum(), tc.Tensor)
    assert_type(float(tc.Variable(x).sum()), float)
    Model().traced(x)
    step(x, "fast")  # type: ignore[arg-type]


@tc.api(inputs={"x": "float32[n]", "bias": "float32[n]?"}, attrs={"axis": "int?"})
def add_bias(x: Floats, bias: Floats | None = None, axis: int | None = None) -> Floats:
    return x if bias is None else x + bias


def use_signatures(x: Floats) -> None:
    assert_type(add_bias(x, axis=None), Floats)
    add_bias(x, axis="last")  # type: ignore[arg-type]
    op = tc.register_op("Sort", np.sort, ["x: float32[n]"], outputs=["y: float32[n]"], replace=True)
    assert_type(op.op_def, tc.OpDef)
    op(x).numpy()


def use_nest_additions(parameters: dict[str, Floats], steps: list[Step]) -> None:
    assert_type(tc.nest.reduce_structure(lambda total, x: total + len(x), parameters, 0), int)
    flat = assert_type(tc.nest.flatten_to_dict(parameters, none_is_leaf=False), dict[str, Any])
    tc.nest.unflatten_from_dict(flat, like=parameters)
    tc.nest.broadcast_prefix(0.1, parameters)
    tc.nest.transpose_structure(tc.nest.treedef([0] * len(steps)), None, steps)
    vector, unravel = tc.nest.ravel_structure(parameters)
    unravel(assert_type(vector, NDArray[Any]))
    assert_type(tc.nest.map_structure(abs, steps[0], none_is_leaf=False), Step)
    tc.nest.transpose_structure(steps, None, steps)  # type: ignore[arg-type]
