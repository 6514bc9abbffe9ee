"""The code for devices, run on the real CPU devices of PyTorch and JAX."""

import io
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from loading import device_cases
from results import run_python

import tensorconv as tc
from tensorconv.adapters import jax_device, torch_device
from tensorconv.batching import _batch_py, _device_rows

DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "longlong", "float16", "complex64"]
for_each_library = pytest.mark.parametrize("library", ["torch", "jax"], indirect=True)


class Library:
    """A library whose CPU is reported to be a device, so that its rows take the path of a GPU's."""

    def __init__(self, name):
        self.name, self.module = name, torch_device if name == "torch" else jax_device
        self.move = torch.from_numpy if name == "torch" else jax.device_put

    def read(self, array):
        assert isinstance(array, torch.Tensor if self.name == "torch" else jax.Array)
        return np.asarray(array)

    def select_function(self, function):
        # The compiled core reads a CPU tensor in place, and does not ask for its device.
        return getattr(_batch_py, function.__name__) if self.name == "torch" else function


@pytest.fixture
def library(request, monkeypatch):
    library = Library(request.param)
    device = library.module.get_device("cpu")
    monkeypatch.setattr(library.module, "find_device", lambda array: device)
    return library


@for_each_library
@pytest.mark.parametrize(("function", "rows", "options"), device_cases.DEVICE_CASES)
def test_rows_on_device_match_host_with_no_download(function, rows, options, library, monkeypatch):
    monkeypatch.delattr(_device_rows, "download_arrays")
    function = library.select_function(function)
    device_cases.assert_call_matches_host(function, rows, options, library.move, library.read)


@for_each_library
@pytest.mark.parametrize(("function", "rows", "options"), device_cases.HOST_CASES)
def test_rows_on_device_through_host_match_host(function, rows, options, library):
    function = library.select_function(function)
    device_cases.assert_call_matches_host(function, rows, options, library.move, library.read)


@pytest.mark.parametrize("library", ["jax"], indirect=True)
@pytest.mark.parametrize(("rows", "options"), device_cases.UNSTACK_CASES)
def test_unstack_on_device_restores_rows(rows, options, library):
    device_cases.assert_unstack_matches_host(rows, options, library.move, library.read)


@for_each_library
def test_stack_rows_on_device_and_host_raise_with_path(library):
    host = {"x": np.zeros(2, np.float32)}
    moved = device_cases.move_arrays(library.move, host)
    for rows in [moved, moved, host], [host, host, moved]:
        with pytest.raises(tc.DeviceError, match=r"records\[2\]\['x'\]: it is on .* but records"):
            library.select_function(tc.stack)(rows)


@pytest.mark.parametrize("library", ["jax"], indirect=True)
def test_convert_device_option_keeps_or_downloads_leaves(library):
    batch = {"x": jax.numpy.arange(3), "y": jax.numpy.arange(2), "z": [1, 2], "name": "a"}
    result = tc.convert(batch, dtype={"y": "int8"}, to="jax", device="cpu")
    assert result["x"] is batch["x"]
    assert (library.read(result["y"]).dtype, library.read(result["z"]).tolist()) == (
        np.int8,
        [1, 2],
    )
    assert type(tc.convert(batch, device="cpu")["x"]) is np.ndarray
    assert type(tc.stack([batch], device="cpu")["x"]) is np.ndarray
    with pytest.raises(tc.ConversionError, match=r"structure\['x'\]: copy=False"):
        tc.convert(batch, device="cpu", copy=False)


@pytest.mark.parametrize("size", [3, 100_000])
def test_prefetch_torch_cpu_every_dtype_equals_convert(size):
    values = np.random.default_rng(0).integers(0, 100, (2, size))
    batch = {str(dtype): values.astype(dtype) for dtype in [*DTYPES, ml_dtypes.bfloat16]}
    batch |= {"empty": np.zeros((0, 3)), "scalar": np.array(7), "strided": values.T[:3, ::-1]}
    batch["bytes"] = np.array([0, 255], np.uint8).view(bool)
    expected = tc.convert(batch, to="torch")
    for source in batch, expected:
        (result,) = tc.prefetch([source], torch.device("cpu"))
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert result["bytes"].view(torch.uint8).tolist() == [0, 1]


def test_prefetch_torch_fields_share_one_buffer_with_own_storage_and_version():
    (batch,) = tc.prefetch([{"x": torch.ones(2), "y": torch.zeros(3, dtype=torch.int8)}], "cpu")
    assert batch["y"].data_ptr() - batch["x"].data_ptr() == 256
    weight = torch.ones(1, requires_grad=True)
    loss = (batch["x"] * weight).sum()
    batch["y"].add_(1)
    loss.backward()
    assert weight.grad.item() == 2
    torch.save(batch, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), batch)


def test_prefetch_torch_buffer_lives_as_long_as_its_fields(monkeypatch):
    storages, create = [], torch_device.TorchAllocation

    def create_allocation(tensor, device):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return create(tensor, device)

    monkeypatch.setattr(torch_device, "TorchAllocation", create_allocation)
    (batch,) = tc.prefetch([{"image": torch.ones(100_000), "label": torch.arange(3)}], "cpu")
    assert [storage() is None for storage in storages] == [False, False]
    label = batch["label"][1:]
    del batch
    assert [storage() is None for storage in storages] == [True, False]
    assert label.tolist() == [1, 2]
    del label
    assert storages[1]() is None


def test_prefetch_tensor_that_requires_grad_raises_with_path():
    batch = {"a": "text", "b": torch.ones(1), "c": [torch.ones(1, requires_grad=True)]}
    with pytest.raises(tc.ConversionError, match=r"batch\['c'\]\[0\]: the tensor requires grad"):
        next(tc.prefetch([batch], "cpu"))


def test_prefetch_bfloat16_without_ml_dtypes_keeps_dtype():
    program = """
import sys
sys.modules["ml_dtypes"] = None
import torch, tensorconv as tc
print(next(tc.prefetch([torch.tensor([1.5], dtype=torch.bfloat16)], "cpu")))
"""
    assert run_python(program) == "tensor([1.5000], dtype=torch.bfloat16)"


def test_device_option_jax_selects_device_or_sharding():
    program = """
import jax, numpy as np, tensorconv as tc
jax.config.update("jax_num_cpu_devices", 2)
second = jax.devices("cpu")[1]
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
assert tc.stack([1, 2], to="jax", device="cpu:1").device == second
assert tc.convert([1, 2], to="jax", device=second).device == second
assert tc.concat([np.ones(1, "f")] * 2, to="jax", device=sharding).sharding == sharding
buffer = np.zeros(64, np.float32)
def generate():
    for index in range(5):
        buffer[:] = index
        yield buffer
print([(batch.device.id, int(batch[0])) for batch in list(tc.prefetch(generate(), second))])
"""
    assert run_python(program) == str([(1, index) for index in range(5)])


def test_device_option_other_torch_device_receives_each_field():
    batch = tc.stack([{"x": [1, 2], "y": 0.5}], to="torch", device="meta")
    assert [(tensor.is_meta, tensor.shape) for tensor in batch.values()] == [
        (True, (1, 2)),
        (True, (1,)),
    ]


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_device_option_missing_or_unknown_device_raises(to):
    with pytest.raises(tc.DeviceError, match="there is no GPU"):
        tc.stack([1], to=to, device="cuda:64")
    with pytest.raises(tc.DeviceError, match="there is no GPU"):
        tc.prefetch([], 64, to=to)
    with pytest.raises(tc.ArgumentError, match="has no device 'disk'"):
        tc.stack([1], to=to, device="disk")
