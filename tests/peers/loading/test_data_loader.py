"""`Collator` in the workers of PyTorch's DataLoader."""

import io
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch
from loading import workers
from loading.workers import OPTIONS, count_descriptors, find_segment, make_record
from torch.utils.data import DataLoader

import tensorconv as tc

pytestmark = pytest.mark.filterwarnings(*workers.IGNORE_FORK_WARNINGS)
RECORDS = [make_record(index) for index in range(96)]
COLLATOR = tc.Collator(**OPTIONS, to="torch")


@pytest.fixture(autouse=True)
def _check_no_leak():
    inodes = workers.list_live_inodes()
    yield
    assert workers.list_live_inodes() <= inodes


def make_loader(dataset=RECORDS, collate=COLLATOR, start_method="fork", **options):
    options = {"num_workers": 2, "multiprocessing_context": start_method, **options}
    return DataLoader(dataset, 4, collate_fn=collate, **options)


def assert_tensors_equal(batch, expected):
    assert type(batch) is dict
    assert list(batch) == list(expected)
    for key, value in expected.items():
        assert type(batch[key]) is type(value)
        if type(value) is torch.Tensor:
            torch.testing.assert_close(batch[key], value, rtol=0, atol=0)
        else:
            assert batch[key] == value


def stack_batch(index):
    return tc.stack(workers.make_records(index), **OPTIONS, to="torch")


@pytest.mark.parametrize(
    ("start_method", "is_persistent"),
    [("fork", False), ("fork", True), ("forkserver", False), ("spawn", True)],
)
def test_data_loader_all_batches_kept_equal_stack(start_method, is_persistent):
    worker_count = 2 if start_method == "fork" else 1  # Any other worker imports PyTorch anew.
    loader = make_loader(
        start_method=start_method, persistent_workers=is_persistent, num_workers=worker_count
    )
    epochs = [list(loader) for _ in range(1 if start_method == "forkserver" else 2)]
    del loader
    for batches in epochs:
        assert len(batches) == 24
        for index, batch in enumerate(batches):
            assert_tensors_equal(batch, stack_batch(index))
    assert any(find_segment(batch["image"].numpy()) for batch in epochs[-1])


def test_data_loader_kept_batches_hold_no_descriptors():
    list(make_loader())
    descriptor_count = count_descriptors()
    batches = list(make_loader())
    workers.wait_until(lambda: count_descriptors() <= descriptor_count)
    assert len(batches) == 24


def test_data_loader_fields_have_own_storage_and_version():
    records = [{key: np.ones(20_000, np.float32) for key in "xy"} for _ in range(4)]
    (batch,) = make_loader(records, tc.Collator(to="torch"))
    weight = torch.ones(1, requires_grad=True)
    loss = (batch["x"] * weight).sum()
    batch["y"].mul_(2)
    loss.backward()
    assert weight.grad.item() == 80_000
    file = io.BytesIO()
    torch.save(batch["x"], file)
    assert file.tell() < 1.1 * batch["x"].nbytes


def collate_and_edit(records):
    batch = COLLATOR(records)
    batch["image"].add_(1)
    batch["channels_first"] = batch["image"].permute(0, 3, 1, 2)
    batch["scaled"] = batch["channels_first"] / 255
    batch["cropped"] = batch["image"][:, 1:-1:2]
    batch["half"] = batch["image"].bfloat16()
    batch["shifted"] = batch["ids"][:, 1:]
    batch["label"].unsqueeze_(1)
    batch["scalar"] = torch.tensor(1.5, dtype=torch.bfloat16)
    batch["conjugate"] = torch.full((9000,), 1j).conj()
    batch["empty"] = torch.zeros(0, 3)
    batch["weight"] = torch.ones(2, requires_grad=True)
    batch["saved"] = torch.save(batch["mask"], file := io.BytesIO()) or file.getvalue()
    return batch


def test_data_loader_wrapping_collate_function_edits_batch():
    for index, batch in enumerate(make_loader(RECORDS[:16], collate_and_edit)):
        expected = collate_and_edit(workers.make_records(index))
        assert torch.equal(torch.load(io.BytesIO(batch.pop("saved"))), expected["mask"])
        del expected["saved"]
        assert_tensors_equal(batch, expected)
        assert batch["weight"].requires_grad
        assert batch["scaled"].is_contiguous(memory_format=torch.channels_last)
        batch["channels_first"].zero_()
        assert torch.equal(batch["image"], expected["image"])


def test_data_loader_early_break_stops_workers_and_frees_segments():
    children = set(multiprocessing.active_children())
    for batch in make_loader():
        processes = set(multiprocessing.active_children()) - children
        kept = batch
        break
    assert [process.exitcode for process in processes] == [0, 0]
    assert_tensors_equal(kept, stack_batch(0))


def test_data_loader_failing_record_raises_with_path():
    records = [*RECORDS[:10], {**RECORDS[10], "label": "seven"}, RECORDS[11]]
    batches = iter(make_loader(records))
    first, second = next(batches), next(batches)
    with pytest.raises(tc.ConversionError, match=r"records\[2\]\['label'\]") as caught:
        next(batches)
    assert caught.value.path == (2, "label")
    assert list(batches) == []
    assert_tensors_equal(first, stack_batch(0))
    assert_tensors_equal(second, stack_batch(1))


def test_data_loader_killed_worker_raises_and_keeps_received_batch():
    children = set(multiprocessing.active_children())
    batches = iter(make_loader(num_workers=1))
    first = next(batches)
    (process,) = set(multiprocessing.active_children()) - children

    def kill_and_wait():
        os.kill(process.pid, signal.SIGKILL)
        time.sleep(30)  # PyTorch's SIGCHLD handler raises here, and not in some finalizer.

    with pytest.raises(RuntimeError, match="killed by signal"):
        kill_and_wait()
    with pytest.raises(RuntimeError, match="worker"):
        list(batches)
    assert_tensors_equal(first, stack_batch(0))


def test_data_loader_arrow_batches_equal_stack():
    pyarrow = pytest.importorskip("pyarrow")
    records = [{"ids": list(range(index * 500)), "label": index} for index in range(12)]

    class ArrowDataset:
        table = pyarrow.Table.from_pylist(records)

        def __len__(self):
            return len(self.table)

        def __getitems__(self, indices):
            return self.table.slice(indices[0], len(indices))

    for index, batch in enumerate(make_loader(ArrowDataset())):
        assert_tensors_equal(batch, COLLATOR(records[4 * index : 4 * index + 4]))
    assert index == 2


def test_prefetch_data_loader_with_persistent_workers_restarts_after_break():
    loader = make_loader(persistent_workers=True)
    for _ in tc.prefetch(loader, "cpu"):
        break
    batches = list(tc.prefetch(loader, "cpu"))
    assert len(batches) == 24
    for index, batch in enumerate(batches):
        assert_tensors_equal(batch, stack_batch(index))
