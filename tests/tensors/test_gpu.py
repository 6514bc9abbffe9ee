"""Tensors on a GPU. A test that uses `gpu_tensor` runs on a mock of CuPy, and on a GPU if any."""

import importlib
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
from tensors.mock_cupy import CUDARuntimeError, make_mock_cupy

import tensorconv as tc


@pytest.fixture
def mock_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", module := make_mock_cupy())
    return module


@pytest.fixture(params=["mock", "cupy"])
def gpu_tensor(request):
    if request.param == "mock":
        request.getfixturevalue("mock_cupy")
        return tc.constant([1.0, 2.0]).as_gpu_tensor()
    try:
        return tc.constant([1.0, 2.0]).as_gpu_tensor()
    except tc.DeviceError as error:
        pytest.skip(str(error))


def test_as_gpu_tensor_without_cupy_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    tensor = tc.constant(1)
    assert tensor.as_cpu_tensor() is tensor
    with pytest.raises(tc.DeviceError, match="needs CuPy"):
        tensor.as_gpu_tensor()


def test_as_gpu_tensor_without_gpu_raises(mock_cupy):
    def raise_driver_error():
        raise CUDARuntimeError("no driver")

    with pytest.raises(tc.DeviceError, match="no GPU 2"):
        tc.constant(1).as_gpu_tensor(2)
    mock_cupy.cuda.runtime.getDeviceCount = raise_driver_error
    with pytest.raises(tc.DeviceError, match="finds no GPU"):
        tc.constant(1).as_gpu_tensor()


def test_op_on_second_gpu_stays_there(mock_cupy):
    second = tc.constant([1.0]).as_gpu_tensor().as_gpu_tensor(1)
    variable = tc.Variable(second)
    results = [np.add(second, [1]), variable.assign_add(1), tc.constant(second._array)]
    results.append(tc.function(lambda x: x + np.ones(1))(second))
    results.append(tc.function(lambda x, y: x + y)(second, np.ones(1)))
    results.append(np.sort(second))
    assert {result.device for result in results} == {"gpu:1"}


def test_op_on_gpu_stays_there(gpu_tensor):
    result = np.concatenate([np.sqrt(gpu_tensor * gpu_tensor) + np.ones(2), gpu_tensor[:1]])
    assert (result.device, result.numpy().tolist()) == ("gpu:0", [2, 3, 1])
    with pytest.raises(tc.DeviceError, match="cpu and gpu:0"):
        gpu_tensor + gpu_tensor.as_cpu_tensor()


def test_convert_to_tensor_copies_cuda_array_on_device(gpu_tensor):
    source = importlib.import_module("cupy").ones(2)
    tensor, seen = tc.convert_to_tensor(source), []
    source[0] = 9
    with tc.observe(lambda name, *_: seen.append(name)):
        assert (tensor.device, tensor.numpy().tolist()) == ("gpu:0", [1, 1])
    assert seen == ["copy_to_cpu"]


def test_function_on_gpu_stays_there(gpu_tensor):
    result = tc.function(lambda x: (x * 2 + np.ones(2)).sum())(gpu_tensor)
    assert (result.device, result.item()) == ("gpu:0", 8)


CALLS = {
    "list": lambda x: x * [2, 3],
    "reflected": lambda x: np.ones(2) - x,
    "power": lambda x: x**3 + (x == 1),
    "index": lambda x: x[[1, 0]] + x[np.array([0, 0])] + x[0],
    "mask": lambda x: x[x > 1],
    "where": lambda x: np.where(x > 1, x, [7, 8]),
    "join": lambda x: np.concatenate([x, [3.0], np.ones(1)]),
    "methods": lambda x: x.astype("f4").reshape(2, 1).T.clip(0, 1.5).sum(axis=1),
    "pair": lambda x: divmod(x, 2)[1],
    "take": lambda x: np.take(x, [1]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrap", [lambda call: call, tc.function], ids=["eager", "traced"])
def test_op_on_gpu_matches_numpy(gpu_tensor, name, wrap):
    result, expected = wrap(CALLS[name])(gpu_tensor), CALLS[name](np.array([1.0, 2.0]))
    assert result.device == "gpu:0"
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def test_gpu_tensor_write_leaves_it_unchanged(gpu_tensor):
    def overwrite(x):
        x[0] = 9

    np.nan_to_num(gpu_tensor, copy=False)
    tc.api(inputs={"x": "float64"})(overwrite)(gpu_tensor)
    sys.modules["cupy"].from_dlpack(gpu_tensor)[0] = 9
    assert gpu_tensor.tolist() == [1, 2]


def test_gpu_tensor_supports_python_protocols(gpu_tensor):
    assert repr(gpu_tensor) == "EagerTensor([1., 2.], dtype=float64, device='gpu:0')"
    assert (float(gpu_tensor[1]), bool(gpu_tensor[0] == 1), 2 in gpu_tensor) == (2, True, True)
    assert np.asarray(gpu_tensor).tolist() == [1, 2]
    assert pickle.loads(pickle.dumps(gpu_tensor)).device == "cpu"


def test_cuda_array_cast_is_exact(gpu_tensor):
    source = sys.modules["cupy"].array(np.array([1.0, 300.0]))
    assert tc.constant(source, "int16").device == "gpu:0"
    assert tc.convert_to_tensor(source, preferred_dtype="float32").dtype == "float32"
    assert tc.convert_to_tensor(source, preferred_dtype="uint8").dtype == "float64"
    with pytest.raises(tc.ConversionError, match="300"):
        tc.constant(source, "uint8")


def test_variable_on_gpu_stays_there(gpu_tensor):
    variable = tc.Variable(gpu_tensor)
    assert variable.assign([3, 4]).device == variable.assign_add(1).device == "gpu:0"
    step = tc.function(lambda x: variable.assign_add(x) * x)
    assert step(gpu_tensor).tolist() == [5, 14]
    assert step(np.ones(2)).tolist() == [6, 8]
    with tc.Graph().as_default() as graph:
        fetches = [variable + np.ones(2), variable]
    assert np.array(tc.Session(graph).run(fetches)).tolist() == [[7, 9], [6, 8]]
    assert variable.device == "gpu:0"


def test_kernel_receives_inputs_on_one_device(gpu_tensor, monkeypatch):
    monkeypatch.setattr("tensorconv.signatures.ops.REGISTERED_OPS", {})
    specs = {"inputs": {"x": "T", "y": "T"}, "attrs": {"T": "type"}}
    checked = tc.api(**specs)(lambda x, y: x + y)
    assert checked(gpu_tensor, [1, 2]).tolist() == [2, 4]
    op = tc.register_op("Plus", np.add, **specs, outputs={"z": "T"})
    for result in op(gpu_tensor, [1, 2]), tc.function(lambda x: op(x, [1, 2]))(gpu_tensor):
        assert (result.device, result.tolist()) == ("gpu:0", [2, 4])
    with pytest.raises(tc.DeviceError, match="cpu and gpu:0"):
        op(gpu_tensor, gpu_tensor.as_cpu_tensor())


OUT_OF_RANGE_CALLS = {
    "list": lambda x: x[[0, 2]],
    "ndarray": lambda x: x[np.array([-3])],
    "tensor": lambda x: x[(x * 2).astype("i8")],
    "take": lambda x: np.take(x, [5]),
    "take_along_axis": lambda x: np.take_along_axis(x, x.astype("i8"), 0),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE_CALLS)
def test_index_out_of_range_on_gpu_raises(gpu_tensor, name):
    with pytest.raises(IndexError, match="out of bounds"):
        OUT_OF_RANGE_CALLS[name](gpu_tensor)


def test_index_out_of_range_in_gpu_replay_raises(gpu_tensor):
    select = tc.function(lambda x, indices: x[indices])
    for _ in range(3):
        assert select(gpu_tensor, tc.constant([1]).as_gpu_tensor()).tolist() == [2]
    with pytest.raises(IndexError, match="out of bounds"):
        select(gpu_tensor, tc.constant([2]).as_gpu_tensor())


@pytest.mark.usefixtures("gpu_tensor")
@pytest.mark.parametrize("wrap", [lambda call: call, tc.function], ids=["eager", "traced"])
def test_integer_power_on_gpu_matches_numpy(wrap):
    bases = np.array([3, -7, 2**31 + 1])
    tensor = tc.constant(bases).as_gpu_tensor()
    for call in lambda x: x**39, lambda x: np.power(x, x % 5), lambda x: x << 70:
        result = wrap(call)(tensor)
        assert (result.device, result.tolist()) == ("gpu:0", call(bases).tolist())
    with pytest.raises(ValueError, match="negative integer powers"):
        wrap(lambda x: 2**x)(tensor)


@pytest.mark.usefixtures("gpu_tensor")
def test_as_gpu_tensor_with_bfloat16_raises():
    with pytest.raises(tc.DeviceError, match="cannot have dtype bfloat16"):
        tc.constant(np.ones(2, ml_dtypes.bfloat16)).as_gpu_tensor()


@pytest.fixture
def cuda_torch():
    try:
        tc.constant(1).as_gpu_tensor()
    except tc.DeviceError as error:
        pytest.skip(str(error))
    return importlib.import_module("torch")


def test_convert_to_tensor_with_unsupported_cuda_tensor_raises(cuda_torch):
    with pytest.raises(tc.ConversionError, match="requires grad"):
        tc.convert_to_tensor(cuda_torch.ones(2, device="cuda", requires_grad=True))
    with pytest.raises(tc.ConversionError, match="cannot have dtype bfloat16"):
        tc.convert_to_tensor(cuda_torch.ones(2, device="cuda", dtype=cuda_torch.bfloat16))


def test_convert_to_tensor_waits_for_another_stream(cuda_torch):
    source, stream = cuda_torch.zeros(1 << 20, device="cuda"), cuda_torch.cuda.Stream()
    tc.convert_to_tensor(source)  # The first call compiles CuPy's copy kernel, which takes long.
    with cuda_torch.cuda.stream(stream):
        cuda_torch.cuda._sleep(200_000_000)
        source.fill_(1)
    tensor = tc.convert_to_tensor(source)
    with cuda_torch.cuda.stream(stream):
        source.fill_(2)
    assert set(np.unique(tensor.numpy()).tolist()) == {1}
