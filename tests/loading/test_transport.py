"""Batches that cross from real worker processes, also when something fails."""

import gc
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from loading import workers
from loading.workers import (
    Worker,
    assert_batch_equal,
    collate_batch,
    count_descriptors,
    find_segment,
    list_descriptors,
    list_segments,
)
from safety.child import IS_SANITIZED

import tensorconv as tc
from tensorconv.loading import _pool, _segments

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the pool exists only on Linux"),
    pytest.mark.filterwarnings(*workers.IGNORE_FORK_WARNINGS),
]
for_each_start_method = pytest.mark.parametrize("start_method", workers.START_METHODS)
IMAGE_BYTES = 4 * 96 * 96 * 3 * 4


@pytest.fixture(autouse=True)
def _check_no_leak():
    inodes = workers.list_live_inodes()
    yield
    assert workers.list_live_inodes() <= inodes


@pytest.fixture
def start_method():
    return "fork"


@pytest.fixture
def worker(start_method):
    worker = Worker(start_method)
    yield worker
    worker.kill()


@for_each_start_method
def test_collator_in_worker_equals_stack(worker):
    small, large = worker.call(collate_batch, 0, 4), worker.call(collate_batch, 1)
    assert_batch_equal(small, 0, 4)
    assert_batch_equal(large, 1)
    assert find_segment(small["image"]) is None
    assert find_segment(large["image"]) is not None
    for array in small["image"], large["image"], large["mask"], large["label"]:
        assert array.flags.writeable
        assert array.flags.c_contiguous
        assert array.flags.aligned


@for_each_start_method
def test_collator_all_batches_kept_stay_valid_with_no_descriptors(worker):
    worker.call(collate_batch, 0)
    descriptor_count = count_descriptors()
    batches = [worker.call(collate_batch, index) for index in range(80)]
    assert count_descriptors() == descriptor_count
    assert len(list_segments(worker.pid)) <= _pool.MAX_IDLE_ALLOCATIONS + 2
    worker.stop()
    batches[0]["image"][...] = -1
    for index, batch in enumerate(batches[1:], 1):
        assert_batch_equal(batch, index)


def test_collator_released_batch_reuses_segment(worker):
    inodes = {find_segment(worker.call(collate_batch, index)["image"]) for index in range(20)}
    assert len(inodes) == 1
    assert None not in inodes


@pytest.mark.parametrize("make_view", [lambda image: image[1, ::2].T, memoryview, np.from_dlpack])
def test_collator_kept_view_prevents_reuse(worker, make_view):
    view = make_view(worker.call(collate_batch, 7)["image"])
    for index in range(40):
        worker.call(collate_batch, 100 + index)
    np.testing.assert_array_equal(view, make_view(collate_batch(7)["image"]))


def test_collator_kept_small_fields_release_segment(worker):
    kept = []
    for index in range(20):
        batch = worker.call(collate_batch, index)
        kept.append((batch["label"], batch["mask"]))
        del batch
    assert len(list_segments(worker.pid)) == 2
    for index, (labels, mask) in enumerate(kept):
        np.testing.assert_array_equal(labels, np.arange(4) + 4 * index)
        np.testing.assert_array_equal(mask, collate_batch(index)["mask"])


@pytest.mark.parametrize(
    ("limit", "side"), [("MAX_RECEIVED_LEASES", 96), ("MAX_SPARSE_LEASES", 32)]
)
def test_collator_too_many_kept_batches_are_copied(limit, side, worker, monkeypatch):
    monkeypatch.setattr(_segments, limit, 3)
    batches = [worker.call(collate_batch, index, side) for index in range(10)]
    assert sum(find_segment(batch["image"]) is not None for batch in batches) == 3
    for index, batch in enumerate(batches):
        assert_batch_equal(batch, index, side)


def test_collator_batch_edited_in_worker_arrives_edited_and_unaliased(worker):
    batch = worker.call(workers.collate_and_edit, 3)
    expected = workers.edit_batch(collate_batch(3))
    assert list(batch) == list(expected)
    for key, array in batch.items():
        np.testing.assert_array_equal(array, expected[key], strict=True)
        assert [other for other in batch if np.shares_memory(array, batch[other])] == [key]


def test_collator_batch_retained_by_worker_is_private(worker):
    first = worker.call(workers.collate_and_retain, 5)
    first["image"][...] = -2
    second = worker.call(workers.get_retained_batch)
    third = worker.call(workers.collate_and_retain, 6)
    worker.call(workers.overwrite_retained_batch)
    assert_batch_equal(second, 5)
    assert_batch_equal(third, 6)
    assert second["image"].flags.writeable


def test_collator_batch_edited_after_send_arrives_unchanged(worker):
    worker.submit(workers.collate_and_retain, 5)
    message = worker.connection.recv_bytes()
    worker.call(workers.overwrite_retained_batch)
    assert_batch_equal(pickle.loads(message), 5)


def test_collator_batch_edited_by_forked_child_is_unchanged_in_parent(worker):
    workers._retained_batches.append(worker.call(collate_batch, 9))
    child = Worker("fork")
    child.call(workers.overwrite_retained_batch)
    child.kill()
    assert_batch_equal(workers._retained_batches.pop(), 9)


def test_collator_plain_pickle_stores_values(worker):
    from_worker = worker.call(workers.collate_and_pickle, 1)
    from_consumer = pickle.dumps(worker.call(collate_batch, 1))
    worker.kill()
    for data in from_worker, from_consumer:
        assert b"tensorconv" not in data
        assert_batch_equal(pickle.loads(data), 1)


def test_collator_message_unpickled_twice_raises(worker):
    message = worker.call(workers.collate_and_serialize, 1)
    assert_batch_equal(pickle.loads(message), 1)
    worker.call(workers.collate_and_serialize, 2)
    with pytest.raises(tc.StateError, match="only once"):
        pickle.loads(message)


def test_collator_batch_inherited_by_fork_is_not_overwritten(worker):
    workers._retained_batches.append(worker.call(collate_batch, 9))
    child = Worker("fork")
    try:
        workers._retained_batches.clear()
        for index in range(40):
            worker.call(collate_batch, 100 + index)
        assert_batch_equal(child.call(workers.get_retained_batch), 9)
    finally:
        child.kill()


@for_each_start_method
def test_collator_failing_record_raises_with_path(worker):
    with pytest.raises(tc.ConversionError, match=r"records\[2\]\['label'\]") as caught:
        worker.call(workers.collate_invalid_record)
    assert caught.value.path == (2, "label")
    assert_batch_equal(worker.call(collate_batch, 1), 1)
    assert len(list_segments(worker.pid)) == 2


@for_each_start_method
def test_collator_killed_worker_leaves_received_batch_and_no_segment(worker):
    kept = worker.call(collate_batch, 0)
    worker.call(collate_batch, 1)
    messages = [worker.call(workers.collate_and_serialize, index) for index in (2, 3)]
    worker.kill()
    gc.collect()
    assert_batch_equal(kept, 0)
    assert [inode for _, inode in list_segments()] == [find_segment(kept["image"])]
    for message in messages:
        with pytest.raises(tc.StateError, match="worker that sent it has exited") as caught:
            pickle.loads(message)
        assert isinstance(caught.value, OSError)


@pytest.mark.parametrize("method", workers.START_METHODS)
def test_collator_killed_parent_leaves_no_file(method):
    context = multiprocessing.get_context("spawn")
    connection, parent_connection = context.Pipe()
    arguments = (method, parent_connection)
    parent = context.Process(target=workers.run_parent_until_killed, args=arguments)
    parent.start()
    worker_pid, inode = connection.recv()
    assert inode in [each for _, each in list_segments(worker_pid)]
    parent.kill()
    workers.wait_until(lambda: not workers.is_running(worker_pid))
    parent.join()
    assert inode not in [entry.inode() for entry in os.scandir("/dev/shm")]


def test_segment_has_no_name_and_only_owner_permissions(worker):
    inode = find_segment(worker.call(collate_batch, 0)["image"])
    statuses = [path.stat() for path in Path(f"/proc/{worker.pid}/fd").iterdir()]
    (status,) = [each for each in statuses if each.st_ino == inode]
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_nlink == 0


@for_each_start_method
def test_collator_no_room_for_segment_uses_pickle(worker):
    worker.call(workers.set_resource_limit, "RLIMIT_FSIZE", 4096)
    descriptor_count = count_descriptors(worker.pid)
    for index in range(3):
        batch = worker.call(collate_batch, index)
        assert_batch_equal(batch, index)
        assert find_segment(batch["image"]) is None
    assert count_descriptors(worker.pid) == descriptor_count


def test_collator_tiny_shared_memory_uses_pickle():
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")
    program = """
from loading.workers import *
worker = Worker("fork")
batches = [worker.call(collate_batch, index) for index in range(8)]
for index, batch in enumerate(batches):
    assert_batch_equal(batch, index)
print(sum(find_segment(batch["image"]) is not None for batch in batches))
"""
    script = 'mount -t tmpfs -o size=1600k tmpfs /dev/shm && exec "$0" -P -c "$1"'
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*unshare, "sh", "-c", script, sys.executable, program]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_collator_low_descriptor_limit_leaves_half_of_descriptors(worker):
    worker.call(os.getpid)  # The worker closes its start-up descriptors before it answers.
    free_descriptors = sorted(set(range(1024)) - list_descriptors(worker.pid))
    limit = 2 * free_descriptors[6]
    worker.call(workers.set_resource_limit, "RLIMIT_NOFILE", limit)
    before = list_descriptors(worker.pid)
    batches = [worker.call(collate_batch, index) for index in range(40)]
    assert max(list_descriptors(worker.pid) - before) < limit // 2
    assert {find_segment(batch["image"]) is None for batch in batches} == {True, False}
    for index, batch in enumerate(batches):
        assert_batch_equal(batch, index)


@for_each_start_method
def test_collator_growing_then_small_batches_shrink_pool(worker):
    def get_pool_size():
        return sum(len(addresses) for addresses, _ in list_segments(worker.pid))

    for side in range(100, 300, 10):
        assert_batch_equal(worker.call(collate_batch, side, side), side, side)
        assert get_pool_size() <= 4 * 4 * side * side * 13
    for index in range(_pool.MAX_IDLE_ALLOCATIONS + 2):
        worker.call(collate_batch, index)
    assert get_pool_size() <= 3 * IMAGE_BYTES


def test_collator_unread_batches_beyond_pool_limit_use_pickle(worker):
    count = _pool.MAX_SEGMENT_COUNT + 3
    messages = [worker.call(workers.collate_and_serialize, index) for index in range(count)]
    assert sum(len(message) > IMAGE_BYTES for message in messages) == 4
    for index, message in enumerate(messages):
        assert_batch_equal(pickle.loads(message), index)


@pytest.mark.skipif(IS_SANITIZED, reason="AddressSanitizer keeps freed memory resident")
@for_each_start_method
def test_collator_soak_keeps_memory_and_descriptors_flat(worker):
    def run_batches(count):
        for index in range(count):
            side = 48 + index % 7 * 8
            assert worker.call(collate_batch, index, side)["image"][-1, -1, -1, -1] == 4 * index + 3
        gc.collect()
        pids = "self", worker.pid
        return [(count_descriptors(pid), workers.get_resident_size(pid)) for pid in pids]

    for before, after in zip(run_batches(70), run_batches(700), strict=True):
        assert after[0] == before[0]
        assert after[1] < before[1] + 4 * IMAGE_BYTES


@for_each_start_method
def test_collator_producer_that_exits_first_loses_no_batch(start_method):
    context = multiprocessing.get_context(start_method)
    queue = context.Queue()
    producer = context.Process(target=workers.put_batches, args=(queue, 3))
    producer.start()
    assert_batch_equal(queue.get(), 0)
    producer.join(0.2)
    assert_batch_equal(queue.get(), 1)
    assert_batch_equal(queue.get(), 2)
    producer.join()
    assert producer.exitcode == 0


@for_each_start_method
def test_collator_process_pool_executor_equals_stack(start_method):
    records = [workers.make_records(index) for index in range(12)]
    with ProcessPoolExecutor(2, multiprocessing.get_context(start_method)) as executor:
        batches = list(executor.map(tc.Collator(**workers.OPTIONS), records))
    for index, batch in enumerate(batches):
        assert_batch_equal(batch, index)


def test_collator_pool_with_one_task_per_worker_equals_stack():
    with multiprocessing.get_context("forkserver").Pool(2, maxtasksperchild=1) as pool:
        batches = pool.map_async(collate_batch, range(6), chunksize=1).get(60)
    for index, batch in enumerate(batches):
        assert_batch_equal(batch, index)


@for_each_start_method
def test_collator_early_break_from_pool_leaves_no_segment(start_method):
    with multiprocessing.get_context(start_method).Pool(2) as pool:
        for index, batch in enumerate(pool.imap(collate_batch, range(40))):
            assert_batch_equal(batch, index)
            if index == 3:
                break
    del pool
    gc.collect()
    assert {inode for _, inode in list_segments()} <= {find_segment(batch["image"])}
