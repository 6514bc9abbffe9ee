"""Batches to and from a GPU, and rows that are on one."""

import contextlib
import importlib
import io
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from loading import device_cases, workers

import tensorconv as tc

TARGETS = ["torch", "cupy", "jax", "tensor"]
DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32"]
DTYPES += ["complex64", ml_dtypes.bfloat16, "int64", "uint64", "float64", "complex128"]
DELAY_CYCLES = 100_000_000  # About 50 ms.


def read_array(array, to):
    """Assert that `array` is a GPU array of the library `to`, and return it as an ndarray."""
    assert type(array).__module__.startswith("tensorconv" if to == "tensor" else to)
    assert array.__dlpack_device__() == (2, 0)
    if to == "torch" and array.dtype is sys.modules["torch"].bfloat16:
        return array.float().cpu().numpy().astype(ml_dtypes.bfloat16)
    if to == "torch":
        return array.cpu().numpy()
    return array.get() if to == "cupy" else array.numpy() if to == "tensor" else np.asarray(array)


def move_array(array, to):
    return tc.convert(array, to=to, device="cuda")


def make_batch(to, size):
    rng = np.random.default_rng(0)
    dtypes = DTYPES[:-4] if to == "jax" else DTYPES
    batch = {str(each): rng.integers(0, 100, (3, size)).astype(each) for each in dtypes}
    batch["strided"] = rng.random((7, 3), np.float32).T[:, ::-2]
    return batch | {"empty": np.zeros((3, 0), np.int8), "label": np.arange(3, dtype=np.int32)}


def assert_batch_equal(actual, expected, to):
    assert list(actual) == list(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(read_array(actual[key], to), array, strict=True)


@pytest.mark.parametrize("size", [5, 3_000, 400_000])
@pytest.mark.parametrize("to", TARGETS)
def test_device_option_every_function_equals_host(to, size):
    batch, options = make_batch(to, size), {"to": to, "device": "cuda"}
    halves = [{key: array[part] for key, array in batch.items()} for part in ([0], [1, 2])]
    assert_batch_equal(tc.convert(batch, **options), batch, to)
    assert_batch_equal(tc.stack(tc.unstack(batch), **options), batch, to)
    assert_batch_equal(tc.stack_columns(batch, **options), batch, to)
    assert_batch_equal(tc.concat(halves, **options), batch, to)
    assert_batch_equal(next(tc.prefetch([batch], **options)), batch, to)


@pytest.mark.parametrize("to", TARGETS)
def test_convert_from_gpu_to_any_target_equals_source(to):
    batch = make_batch("jax", 5) | {"scalar": np.array(3, np.int32)}
    on_gpu = tc.convert(batch, to=to, device="cuda")
    for key, array in tc.convert(on_gpu, device="cpu").items():
        np.testing.assert_array_equal(array, batch[key], strict=True)
    for other in TARGETS:
        assert_batch_equal(tc.convert(on_gpu, to=other, device=0), batch, other)
        assert_batch_equal(next(tc.prefetch([on_gpu], "gpu:0", to=other)), batch, other)
    assert tc.convert(on_gpu, to=to, device="cuda")["label"] is on_gpu["label"]
    with pytest.raises(tc.ConversionError, match=r"\['label'\]\[2\]: 2 does not fit bool"):
        tc.convert(on_gpu, dtype={"label": bool}, to=to, device="cuda")


def count_cuda_calls(torch, function):
    function()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        function()
    return [event.name for event in profile.events()].count


def test_stack_makes_one_copy_and_convert_back_one_synchronization(torch):
    records = tc.unstack(make_batch("torch", 3_000))
    count = count_cuda_calls(torch, lambda: tc.stack(records, to="torch", device="cuda"))
    assert (count("cudaMemcpyAsync"), count("cudaStreamSynchronize")) == (1, 0)
    assert count("Memcpy HtoD (Pinned -> Device)") == 1
    batch = tc.stack(records, to="torch", device="cuda")
    count = count_cuda_calls(torch, lambda: tc.convert(batch, device="cpu"))
    assert count("cudaStreamSynchronize") == 1


def test_stack_torch_fields_are_aligned_with_own_storage_and_version(torch):
    batch = tc.stack([{"x": [1.0, 2.0], "y": 3, "z": True}] * 2, to="torch", device="cuda")
    assert [tensor.data_ptr() % 256 for tensor in batch.values()] == [0, 0, 0]
    weight = torch.ones(1, device="cuda", requires_grad=True)
    loss = (batch["x"] * weight).sum()
    batch["y"].add_(1)
    loss.backward()
    assert weight.grad.item() == 6
    torch.save(batch, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), batch)


def test_stack_kept_labels_do_not_keep_images(torch):
    records = [{"image": np.zeros(1 << 20, np.uint8), "label": index} for index in range(4)]
    before = torch.cuda.memory_allocated()
    labels = [tc.stack(records, to="torch", device="cuda")["label"] for _ in range(20)]
    assert torch.cuda.memory_allocated() - before < 1 << 20
    assert torch.cat(labels).tolist() == [0, 1, 2, 3] * 20
    del labels
    assert torch.cuda.memory_allocated() <= before


@contextlib.contextmanager
def use_new_stream(torch, cupy):
    """Make one new stream current in both libraries."""
    stream = cupy.cuda.Stream(non_blocking=True)
    _streams.append(stream)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        yield
    stream.synchronize()


_streams = []  # PyTorch's allocator may still refer to them.


def generate_in_one_buffer(count, size):
    buffer = np.zeros(size, np.int32)
    for index in range(count):
        buffer[:] = index
        yield {"x": buffer, "y": buffer[:3]}


def assert_totals(totals, size):
    assert [int(total) for total in totals] == [(size + 3) * i for i in range(len(totals))]


@pytest.mark.parametrize("size", [100, 1 << 20])
@pytest.mark.parametrize("to", ["torch", "cupy"])
def test_stack_source_changed_and_buffers_reused_during_copies(to, size, torch, cupy):
    with use_new_stream(torch, cupy):
        totals = []
        for index, record in enumerate(generate_in_one_buffer(60, size)):
            if index % 20 == 10:
                torch.cuda._sleep(4 * DELAY_CYCLES)  # The next copies queue behind this kernel.
            batch = tc.stack([record], to=to, device="cuda")
            totals.append(batch["x"].sum() + batch["y"].sum())
        assert_totals(totals, size)


@pytest.mark.parametrize("is_consumer_slow", [False, True])
@pytest.mark.parametrize("to", ["torch", "cupy"])
def test_prefetch_source_changed_and_buffers_reused_during_copies(
    to, is_consumer_slow, torch, cupy
):
    size = 1 << 20 if is_consumer_slow else 1 << 24
    with use_new_stream(torch, cupy):
        totals = []
        for batch in tc.prefetch(generate_in_one_buffer(40, size), "cuda", to=to):
            torch.cuda._sleep(DELAY_CYCLES // 5 * is_consumer_slow)
            totals.append(batch["x"].sum() + batch["y"].sum())
        assert_totals(totals, size)


def test_stack_on_side_stream_and_use_on_main_stream_is_not_overwritten(torch):
    side_stream, totals = torch.cuda.Stream(), []
    for record in generate_in_one_buffer(20, 1000):
        with torch.cuda.stream(side_stream):
            batch = tc.stack([record], to="torch", device="cuda")
        torch.cuda.current_stream().wait_stream(side_stream)
        torch.cuda._sleep(DELAY_CYCLES // 5)
        totals.append(batch["x"].sum() + batch["y"].sum())
        del batch
    assert_totals(totals, 1000)


def test_prefetch_copy_overlaps_with_kernel(torch):
    def generate_late():
        yield np.zeros(4)
        time.sleep(0.1)  # The kernel starts first.
        yield np.ones(4)

    batches, other_stream = tc.prefetch(generate_late(), "cuda"), torch.cuda.Stream()
    next(batches)
    torch.cuda._sleep(20 * DELAY_CYCLES)
    batch = next(batches)
    time.sleep(0.1)
    with torch.cuda.stream(other_stream):
        assert batch.tolist() == [1, 1, 1, 1]
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.filterwarnings(*workers.IGNORE_FORK_WARNINGS)
@pytest.mark.parametrize("start_method", workers.START_METHODS)
@pytest.mark.parametrize("pin_memory", [False, True])
def test_prefetch_collator_batches_equal_stack(start_method, pin_memory, torch):
    loader = importlib.import_module("torch.utils.data").DataLoader(
        [workers.make_record(index) for index in range(96)],
        4,
        collate_fn=tc.Collator(**workers.OPTIONS, to="torch"),
        num_workers=2,
        multiprocessing_context=start_method,
        persistent_workers=True,
        pin_memory=pin_memory,
    )
    assert next(iter(loader))["image"].is_pinned() == pin_memory
    batches = list(tc.prefetch(loader, "cuda"))
    assert len(batches) == 24
    for index, batch in enumerate(batches):
        assert batch["image"].is_cuda
        workers.assert_batch_equal(tc.convert(batch, device="cpu"), index)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(
    ("function", "rows", "options"), device_cases.DEVICE_CASES + device_cases.HOST_CASES
)
def test_rows_on_gpu_match_host(function, rows, options, to):
    device_cases.assert_call_matches_host(
        function, rows, options, lambda x: move_array(x, to), lambda x: read_array(x, to)
    )


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(("rows", "options"), device_cases.UNSTACK_CASES)
def test_unstack_on_gpu_restores_rows(rows, options, to):
    device_cases.assert_unstack_matches_host(
        rows, options, lambda x: move_array(x, to), lambda x: read_array(x, to)
    )


@pytest.mark.parametrize("to", TARGETS)
def test_stack_rows_on_gpu_and_host_raise_with_path(to):
    host = {"x": np.zeros(2, np.float32)}
    gpu = move_array(host, to)
    for rows in [gpu, gpu, host], [host, host, gpu]:
        with pytest.raises(tc.DeviceError, match=r"records\[2\]\['x'\]: it is on .* but records"):
            tc.stack(rows)


@pytest.mark.parametrize("to", TARGETS)
def test_stack_rows_on_gpu_follow_device_and_out(to):
    rows = [move_array({"x": np.full(2, index, np.int32)}, to) for index in range(2)]
    assert tc.stack(rows, device="cpu")["x"].tolist() == [[0, 0], [1, 1]]
    out = {"x": np.zeros((2, 2), np.int32)}
    assert tc.stack(rows, out=out)["x"] is out["x"]
    assert out["x"].tolist() == [[0, 0], [1, 1]]
    assert read_array(tc.stack(rows[::-1], out=out, to=to, device=0)["x"], to)[0, 0] == 1
    assert out["x"].tolist() == [[1, 1], [0, 0]]
    batch = tc.stack([row | {"label": 1} for row in rows], to="cupy")
    assert [read_array(array, "cupy").sum() for array in batch.values()] == [2, 2]


def test_rows_on_gpu_that_require_grad_raise_with_path(torch):
    tensor = torch.ones(2, device="cuda", requires_grad=True)
    for call in (
        lambda: tc.stack([{"x": tensor}]),
        lambda: tc.unstack({"x": tensor}),
        lambda: tc.convert({"x": tensor}, device="cpu"),
        lambda: tc.convert({"x": tensor}, to="torch", device="cuda"),
    ):
        with pytest.raises(tc.ConversionError, match=r"\['x'\]: the tensor requires grad"):
            call()


def test_rows_on_gpu_with_lazy_conjugate_keep_values(torch):
    tensor = torch.tensor([1j], device="cuda").conj()
    assert tc.stack([tensor]).tolist() == [[-1j]]
    assert tc.convert([tensor, tensor.imag], device="cpu") == [-1j, -1]


@pytest.mark.parametrize("to", TARGETS)
def test_device_option_invalid_request_raises(to):
    with pytest.raises(tc.DeviceError, match="there is no GPU 64"):
        tc.stack([1], to=to, device="cuda:64")
    with pytest.raises(tc.ConversionError, match=r"\['t'\]: .* has no dtype for datetime64"):
        tc.convert({"x": [1], "t": np.zeros(1, "M8[s]")}, to=to, device="cuda")
    with pytest.raises(tc.ConversionError, match="copy=False"):
        tc.convert(np.zeros(1, np.int8), to=to, device="cuda", copy=False)
