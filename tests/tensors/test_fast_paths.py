"""The fast paths of tensors give NumPy's bits and dtypes."""

import pickle
import pydoc

import numpy as np
import pytest
from results import assert_same, normalize_result, run_python

import tensorconv as tc
from tensorconv.tensors.tables import METHODS

CALLS = [
    *(f"np.{name}(a)" for name in "sum prod max min mean zeros_like transpose ravel".split()),
    *(f"a.{name}(0)" for name in "sum max mean cumsum argmax".split()),
    "a.mean(axis=-1, keepdims=True)",
    "a.mean((0,), 'f8')",
    "np.max(a, 0, None, True)",
    "np.any(a, 0, None, True)",
    "np.reshape(a, (1, -1))",
    "np.reshape(a, -1, 'F')",
    "a.reshape(a.shape)",
    "np.stack([a, a])",
    "np.stack([a, a], -1)",
    "a[[2, 0]]",
    "a * np.float64(3)",
    "[0.5] - a",
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(7,), (3, 11)])
def test_method_matches_numpy_bits_and_dtype(call, dtype, shape):
    array = (np.random.default_rng(0).random(shape) * 2).astype(dtype).T
    function = eval(f"lambda a: {call}")
    tensor, expected = tc.constant(array.T).T, np.asarray(function(array))
    for result in function(tensor), tc.function(function)(array):
        assert normalize_result(result.numpy()) == normalize_result(expected)


def test_tensor_shape_supports_indexing_and_comparison():
    shape = tc.constant(np.ones((2, 3))).shape
    assert (shape[0], shape[-1], shape[np.int8(1)]) == (2, 3, 3)
    assert type(shape[:1]) is tc.TensorShape
    assert [shape == other for other in [(2, 3), [2, 3], (2,), tc.TensorShape(None)]] == [
        1,
        1,
        0,
        0,
    ]
    with pytest.raises(IndexError):
        shape[2]


def test_assign_leaves_operand_and_earlier_reads_unchanged():
    variable, one = tc.Variable([1.0]), tc.constant([1.0])
    reads = [variable.assign(one), variable.assign_add(one), variable.assign_sub(one * 5)]
    assert [read.item() for read in (one, *reads, variable)] == [1, 1, 2, -3, -3]


def test_help_shows_docstrings():
    class Model:
        @tc.function
        def step(self, x):
            """Take a step."""

    for name in METHODS:
        assert f"numpy.ndarray.{name}" in pydoc.render_doc(getattr(tc.constant(1), name))
    assert "Add to the value" in pydoc.render_doc(tc.Variable(1).assign_add)
    assert "Take a step." in pydoc.render_doc(Model().step)
    op = tc.register_op("Documented", lambda x: x, ["x: int8"], outputs=["y: int8"])
    assert "Documented(x, name)" in pydoc.render_doc(op)


def test_variable_method_pickles_by_name():
    assert pickle.loads(pickle.dumps(tc.Variable.assign_add)) is tc.Variable.assign_add


def test_tensor_shape_after_reload_compares():
    source = """
        import importlib, tensorconv.tensors
        importlib.reload(tensorconv.tensors)
        print(tensorconv.TensorShape([1]) == [1])
    """
    assert run_python(source) == "True"


def test_op_accepts_keyword_as_parameter_name():
    op = tc.register_op("Weighted", lambda x, **k: x, ["in: int8"], ["lambda: int"], ["y: int8"])
    assert op(3, **{"lambda": 2}).item() == 3


@pytest.mark.parametrize("values", [[0.0, -0.0], [-0.0, 0.0], [1, np.nan, 2], [np.inf, -3]])
def test_max_and_min_keep_zero_sign_and_nan(values):
    array, tensor = np.array(values), tc.constant(values)
    for name in "max", "min":
        assert getattr(tensor, name)().numpy().tobytes() == getattr(array, name)().tobytes()


@pytest.mark.parametrize(
    "make", [float, lambda n: np.full((2, 3), n, "f4")], ids=["float", "array"]
)
def test_convert_to_tensor_never_overwrites_live_values(make):
    retained = []
    for n in range(30):
        tensor = tc.convert_to_tensor(make(n))
        assert_same(tensor.numpy(), np.asarray(make(n)))
        if n % 3 == 0:
            retained.append((n, tensor if n % 2 else tensor[...]))
        del tensor
    for n, tensor in retained:
        assert_same(tensor.numpy(), np.asarray(make(n)))
