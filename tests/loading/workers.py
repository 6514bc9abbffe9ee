"""Worker processes for the tests of `Collator`, and the functions that they run."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import resource
import time
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np

import tensorconv as tc

START_METHODS = ["fork", "forkserver", "spawn"]
IGNORE_FORK_WARNINGS = [
    "ignore:This process.*is multi-threaded:DeprecationWarning",
    "ignore:os.fork.. was called:RuntimeWarning",
]
OPTIONS = {"pad": {"ids": tc.Pad(0, mask="is_real")}}
_retained_batches = []

multiprocessing.set_forkserver_preload([__name__])


def make_record(index, side=96):
    return {
        "image": np.full((side, side, 3), index, np.float32),
        "mask": np.full((side, side), index % 256, np.uint8),
        "ids": list(range(index % 5 + 1)),
        "label": index,
        "name": f"record {index}",
    }


def make_records(batch_index, side=96):
    return [make_record(4 * batch_index + offset, side) for offset in range(4)]


def assert_batch_equal(batch, batch_index, side=96):
    expected = tc.stack(make_records(batch_index, side), **OPTIONS)
    assert type(batch) is dict
    assert list(batch) == list(expected)
    for key, value in expected.items():
        assert type(batch[key]) is type(value)
        np.testing.assert_array_equal(batch[key], value, strict=True)


def collate_batch(batch_index, side=96):
    return tc.Collator(**OPTIONS)(make_records(batch_index, side))


def collate_and_retain(batch_index):
    _retained_batches.append(collate_batch(batch_index))
    return _retained_batches[-1]


def get_retained_batch():
    return _retained_batches[-1]


def overwrite_retained_batch():
    _retained_batches[-1]["image"][...] = -1


def edit_batch(batch):
    image = batch["image"]
    image += 1
    batch["channels_first"] = image.transpose(0, 3, 1, 2)
    batch["cropped"] = image[:, ::-2, 1:]
    batch["last_row"] = image[-1]
    batch["bits"] = image.view(">u4")
    del batch["name"]
    return batch


def collate_and_edit(batch_index):
    return edit_batch(collate_batch(batch_index))


def collate_and_pickle(batch_index):
    return pickle.dumps(collate_batch(batch_index))


def collate_and_serialize(batch_index):
    return bytes(ForkingPickler.dumps(collate_batch(batch_index)))


def collate_invalid_record():
    records = make_records(0)
    records[2]["label"] = "seven"
    return tc.Collator(**OPTIONS)(records)


def put_batches(queue, count):
    for batch_index in range(count):
        queue.put(collate_batch(batch_index))


def set_resource_limit(name, limit):
    kind = getattr(resource, name)
    resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def list_descriptors(pid):
    return set(map(int, os.listdir(f"/proc/{pid}/fd")))


def count_descriptors(pid="self"):
    return len(list_descriptors(pid))


def list_segments(pid="self"):
    """Return the address range and the inode of each unnamed shared file that `pid` maps."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return [
        (range(*(int(address, 16) for address in fields[0].split("-"))), int(fields[4]))
        for fields in lines
        if len(fields) > 5 and fields[5].startswith("/dev/shm/#")
    ]


def list_live_inodes():
    """Return the inodes of the segments that this process maps after a garbage collection."""
    if list_segments():
        gc.collect()
    return {inode for _, inode in list_segments()}


def find_segment(array):
    """Return the inode of the segment that holds `array`, or `None`."""
    address = array.ctypes.data
    return next((inode for addresses, inode in list_segments() if address in addresses), None)


def get_resident_size(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def serve_calls(connection):
    parent_sentinel = multiprocessing.parent_process().sentinel
    while parent_sentinel not in wait([connection, parent_sentinel]) and (
        request := connection.recv()
    ):
        function, arguments = request
        try:
            # The result is released before it is sent, as it is in the thread of a queue.
            message = ForkingPickler.dumps(function(*arguments))
        except Exception as error:
            message = ForkingPickler.dumps(error)
        connection.send_bytes(message)


class Worker:
    """A process that runs one function at a time."""

    def __init__(self, start_method):
        context = multiprocessing.get_context(start_method)
        self.connection, worker_connection = context.Pipe()
        self.process = context.Process(target=serve_calls, args=(worker_connection,), daemon=True)
        self.process.start()
        self.pid = self.process.pid
        worker_connection.close()

    def submit(self, function, *arguments):
        self.connection.send((function, arguments))

    def call(self, function, *arguments):
        self.submit(function, *arguments)
        if isinstance(result := self.connection.recv(), Exception):
            raise result
        return result

    def stop(self):
        with contextlib.suppress(OSError):
            self.connection.send(None)
        self.process.join()
        self.connection.close()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_parent_until_killed(start_method, connection):
    worker = Worker(start_method)
    batch = worker.call(collate_batch, 0)
    connection.send((worker.pid, find_segment(batch["image"])))
    connection.recv()
