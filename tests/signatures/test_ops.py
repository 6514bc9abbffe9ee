"""`register_op`: output checks, shapes, optional parameters, replacement and devices."""

import inspect
import sys

import numpy as np
import pytest
from tensors.mock_cupy import make_mock_cupy

import tensorconv as tc
from tensorconv.signatures.info import REGISTERED_OPS

ANY_DTYPE = {"T": "type"}


@pytest.fixture(autouse=True)
def _unregister_ops():
    names = set(REGISTERED_OPS)
    yield
    for name in set(REGISTERED_OPS) - names:
        del REGISTERED_OPS[name]


def select_top(x, k, flip):
    order = np.argsort(x)[:: -1 if flip else 1][:k]
    return x[order], order


@pytest.mark.parametrize(
    ("shape", "shape_fn"), [("", lambda x, k, flip: ([k], [k])), ("[k]", None)], ids=["fn", "spec"]
)
def test_register_op_runs_eagerly_and_records(shape, shape_fn):
    attrs = {"flip": "bool = true", "T": "type", "k": "int"}
    outputs = {"values": f"T{shape}", "indices": f"int64{shape}"}
    top = tc.register_op("Top", select_top, {"x": "T"}, attrs, outputs, shape_fn)
    assert tc.APIInfo.from_registered_op("Top").param_names == ("x", "k", "flip", "name")
    assert [tensor.tolist() for tensor in top([1, 3, 2], 2)] == [[3, 2], [1, 2]]
    with tc.Graph().as_default() as graph:
        x = tc.placeholder("f4", [None])
        values, indices = top(x, 1, flip=False, name="low")
    assert (indices.name, values.shape, values.dtype) == ("low:1", (1,), "f4")
    assert tc.Session(graph).run(values + indices, {x: [5, 4]}) == [5]
    with pytest.raises(tc.ShapeError, match=r"returned shape \(1,\)"):
        top([1], 2)
    with pytest.raises(ValueError, match=r"already registered.*replace=True"):
        tc.register_op("Top", select_top)


def test_register_op_result_is_checked_and_never_aliased():
    buffer = np.zeros(2)
    read = tc.register_op("Read", lambda x: buffer, {"x": "T"}, ANY_DTYPE, {"y": "T"})
    identity = tc.register_op(
        "Identity", lambda x: x, {"x": "N * T"}, {"T": "type", "N": "int"}, {"y": "N * T"}
    )
    tensors = [read(1.0), *identity([buffer]), *tc.function(lambda x: identity([x]))(buffer)]
    buffer[:] = 9
    assert [tensor.tolist() for tensor in tensors] == [[0, 0]] * 3
    with pytest.raises(RuntimeError, match="float64 for output 0, which is declared int64"):
        read(1)


def test_register_op_kernel_returning_none_raises():
    op = tc.register_op("NoResult", lambda x: None, {"x": "int64"}, outputs={"y": "int64"})
    with pytest.raises(RuntimeError, match=r"NoResult\(\): its kernel returned None"):
        op(1)


@pytest.mark.parametrize(
    ("specs", "shapes", "expected"),
    [
        (["[n, k]", "[k, m]", "[n, m]"], [(None, 3), (None, 4)], (None, 4)),
        (["[n]", "[n]", "[n, 2, _]"], [None, (5,)], (5, 2, None)),
        (["[..., 3]", "[3]", "[...]"], [(None, 2, 3), (3,)], (None, 2)),
        (["[..., 3]", "[..., 3]", "[..., 1]"], [(None, 1, 3), (4, 5, None, 3)], (4, 5, None, 1)),
        (["[..., 3]", "[3]", "[..., 3]"], [None, (3,)], None),
        (["[*b]", "[*b]", "[2, *b]"], [(None, 3), (4, None)], (2, 4, 3)),
        (["[...]", "[]", "[*_]"], [(1,), ()], None),
    ],
)
def test_register_op_infers_symbolic_output_shape(specs, shapes, expected):
    x, y, z = (f"float64{spec}" for spec in specs)
    op = tc.register_op("Shaped", np.add, {"x": x, "y": y}, outputs={"z": z})
    with tc.Graph().as_default():
        assert op(*[tc.placeholder("f8", s) for s in shapes]).shape == tc.TensorShape(expected)


def test_register_op_ellipses_broadcast_or_raise():
    inputs = {"x": "T[..., d]", "y": "T[..., d]"}
    dot = tc.register_op("Dot", np.vecdot, inputs, ANY_DTYPE, {"z": "T[...]"})
    assert dot(np.ones((4, 1, 3)), np.ones((2, 3))).shape == (4, 2)
    assert dot([1, 2], [3, 4]).item() == 11
    with pytest.raises(tc.ShapeError, match=r"of y of shape \(2, 3\) and x .* do not broadcast"):
        dot(np.ones((4, 3)), np.ones((2, 3)))


def test_register_op_list_length_is_a_size():
    attrs = {"T": "type", "N": "int"}
    stack = tc.register_op("Stack", np.stack, {"x": "N * T[*s]"}, attrs, {"y": "T[N, *s]"})
    split = tc.register_op("Split", lambda x, N: [*x], {"x": "T[N, n]"}, attrs, {"y": "N * T[n]"})
    assert [row.tolist() for row in split(stack([[1, 2], [3, 4]]), 2)] == [[1, 2], [3, 4]]
    with tc.Graph().as_default():
        stacked = stack([tc.placeholder("f8", [None]), [1, 2, 3]])
        assert [stacked.shape, *[row.shape for row in split(stacked, 2)]] == [(2, 3), (3,), (3,)]


def test_register_op_unknown_sizes_are_checked_at_run_time():
    inputs = {"x": "T[n]", "y": "T[n]"}
    op = tc.register_op("Unique", lambda x, y: np.unique(x + y), inputs, ANY_DTYPE, {"z": "T[n]"})
    with tc.Graph().as_default() as graph:
        x, y = tc.placeholder("i8", [None]), tc.placeholder("i8", [None])
        z = op(x, y)
    session = tc.Session(graph)
    assert session.run(z, {x: [1, 2], y: [1, 1]}).tolist() == [2, 3]
    with pytest.raises(tc.ShapeError, match="size n is 1 in y"):
        session.run(z, {x: [1, 2], y: [1]})
    with pytest.raises(tc.ShapeError, match=r"shape \(1,\) for output 0, which is declared \[2\]"):
        session.run(z, {x: [1, 1], y: [1, 1]})


def test_register_op_shape_fn_refines_output_spec():
    op = tc.register_op(
        "Differences",
        np.diff,
        {"x": "T[n, _]"},
        ANY_DTYPE,
        {"y": "T[n, _]"},
        lambda x: [None, x[1] - 1],
    )
    assert op([[1, 3]]).tolist() == [[2]]
    with tc.Graph().as_default():
        assert op(tc.placeholder("f8", [2, 5])).shape == (2, 4)


@pytest.mark.parametrize("bias", [None, [1, 2]])
def test_register_op_optional_parameters_work_in_each_mode(bias):
    def compute_sum(bias, x, scale, axis):
        return (x if bias is None else x + bias).sum(axis, keepdims=True) * scale

    def infer_shape(bias_shape, x_shape, scale, axis):
        assert bias_shape == (None if bias is None else (2,))
        return [1, None]

    inputs, attrs = {"bias": "T[n]?", "x": "T[_, n]"}, {"axis": "int?", "scale": "int", "T": "type"}
    op = tc.register_op("Sum", compute_sum, inputs, attrs, {"y": "T"}, infer_shape)
    assert str(inspect.signature(op)) == "(bias=None, x, scale, axis=None, name='Sum')"
    x, expected = np.ones((3, 2)), [[12 if bias is None else 30]]
    traced = tc.function(lambda x: op(bias, x, 2))
    results = [op(bias, x, 2), op(bias, tc.Variable(x), 2, None), traced(x), traced(x)]
    with tc.Graph().as_default() as graph:
        symbolic = op(bias, placeholder := tc.placeholder("f8", [None, 2]), 2)
    results.append(tc.Session(graph).run(symbolic, {placeholder: x}))
    assert [result.tolist() for result in results] == [expected] * 5
    assert op(x=x, bias=bias, scale=1, axis=0).shape == (1, 2)


def test_register_op_output_dtype_from_omitted_input_uses_default_or_raises():
    specs = {"inputs": {"x": "T?"}, "outputs": {"y": "T"}, "replace": True}
    op = tc.register_op("Zero", lambda x: 0, attrs={"T": "type = int8"}, **specs)
    assert (op().dtype, op(0.5).dtype) == ("int8", "float64")
    tc.register_op("Zero", lambda x: 0, attrs=ANY_DTYPE, **specs)
    with pytest.raises(TypeError, match="no value to infer T from"):
        op()


def register_scale(factor, dtype="float64"):
    specs = {"inputs": {"x": "float64"}, "outputs": {"y": dtype}}
    return tc.register_op("Scale", lambda x: (x * factor).astype(dtype), **specs, replace=True)


@pytest.mark.parametrize("use", ["argument", "constant", "nested", "input_signature"])
def test_register_op_replace_drops_traces(use):
    scale, x = register_scale(2), np.ones(1)
    inner = tc.function(lambda x: scale(x))
    traced = {
        "argument": inner,
        "constant": tc.function(lambda x: x * scale(1.0)),
        "nested": tc.function(lambda x: inner(x) + 0),
        "input_signature": tc.function(scale, input_signature=[tc.TensorSpec([None], "f8")]),
    }[use]
    assert [traced(x).item() for _ in range(3)] == [2, 2, 2]
    assert traced.cache_info().hits > 0
    assert register_scale(3) is scale
    assert [traced(x).item() for _ in range(3)] == [3, 3, 3]


def test_register_op_replace_changes_signature_only_if_valid():
    scale = register_scale(2)
    with pytest.raises(tc.SpecError):
        register_scale(3, "int33")
    assert scale(1).item() == 2
    register_scale(3, "int8")
    assert (scale(1).dtype, scale.op_def.outputs) == ("int8", {"y": "int8"})
    assert tc.APIInfo.from_registered_op("Scale").op_def == scale.op_def
    assert "int8" in scale.__doc__


def test_api_runs_with_device_of_inputs_current(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := make_mock_cupy())

    @tc.api({"x": "T[n]", "y": "T[n]", "mask": "bool?"}, ANY_DTYPE)
    def add_one(x, y, mask=None):
        return x + y + cupy.ones(2)

    with cupy.cuda.Device(1):
        array = cupy.ones(2)
    for x in tc.constant([1.0, 1.0]).as_gpu_tensor(1), array:
        result = add_one(x, [1, 2])
        assert (result.__dlpack_device__()[1], result.tolist()) == (1, [3, 4])
    with pytest.raises(tc.ShapeError, match="size n is 1 in y"):
        add_one(array, [1])
    assert cupy.ones(1).__dlpack_device__()[1] == 0
