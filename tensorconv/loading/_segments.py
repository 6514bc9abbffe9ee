"""Shared-memory segments, and the protocol by which a worker lends them to a consumer.

A segment is a file in `/dev/shm` that has no name, so the kernel frees it when the last process
unmaps it, however that process ends. The consumer opens it through the worker's entry in `/proc`,
which only the same user can do, and closes the descriptor at once. The first page holds the state
that both processes read and write.
"""

import ctypes
import gc
import mmap
import os
import sys
import tempfile
import threading
import time
from typing import NamedTuple, Self

import numpy as np

from tensorconv.errors import StateError

SHARED_MEMORY_DIRECTORY = "/dev/shm"
HEADER_SIZE = mmap.PAGESIZE

# Indices into the header. The consumer writes only `STATE`.
STATE = 0
SEQUENCE_NUMBER = 1  # Counts the allocations of the pool, so that a stale handle is detected.
IS_USED_BY_WORKER = 2  # An array of the worker refers to the data.
IS_RETIRED = 3  # The worker has closed the segment, and will not send it again.

# Values of `STATE`.
FREE, SENT, RECEIVED = range(3)

# Above this many live leases a consumer copies, because Linux limits the mappings of a process.
MAX_RECEIVED_LEASES = 1024
MAX_SPARSE_LEASES = 16  # The same limit for a batch that fills less than half of its segment.
_SWEEP_INTERVAL_SECONDS = 1.0
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


class SegmentHandle(NamedTuple):
    """What another process needs to map a segment."""

    path: str
    inode: int

    def is_valid(self) -> bool:
        """Return whether `path` still leads to the segment."""
        try:
            return os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


def _order_memory_accesses() -> None:
    """Act as a memory barrier: a lock is acquired and released with atomic instructions."""
    with threading.Lock():
        pass


class Segment:
    """One process's mapping of a segment."""

    def __init__(self, descriptor: int, handle: SegmentHandle) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.handle = handle
        self.mapping = mmap.mmap(descriptor, 0, flags, trackfd=False)
        self.header = memoryview(self.mapping)[:HEADER_SIZE].cast("q")
        self.data = memoryview(self.mapping)[HEADER_SIZE:]


class OwnedSegment(Segment):
    """A segment in the worker that created it, which holds its only descriptor."""

    def __init__(self, descriptor: int) -> None:
        handle = SegmentHandle(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)
        super().__init__(descriptor, handle)
        self.descriptor = descriptor
        self.capacity = len(self.data)
        self.address: int = np.frombuffer(self.data, np.uint8).ctypes.data

    @classmethod
    def create(cls, capacity: int) -> Self | None:
        """Return a segment of `capacity` bytes, or `None` if the system cannot spare one."""
        if sys.platform != "linux":
            return None
        try:
            # A quarter of the file system and half of the descriptors are left to other code.
            usage = os.statvfs(SHARED_MEMORY_DIRECTORY)
            if usage.f_blocks and capacity > (usage.f_bavail - usage.f_blocks / 4) * usage.f_frsize:
                return None
            with tempfile.TemporaryFile(dir=SHARED_MEMORY_DIRECTORY, buffering=0) as file:
                descriptor = os.dup(file.fileno())
        except OSError:
            return None
        try:
            # A process that has changed its user is not dumpable, and root owns its entries.
            is_reachable = os.stat("/proc/self/fd").st_uid == os.geteuid()
            if is_reachable and descriptor < os.sysconf("SC_OPEN_MAX") // 2:
                # Reserving the pages now turns a later SIGBUS into an `OSError` here.
                os.posix_fallocate(descriptor, 0, HEADER_SIZE + capacity)
                if (segment := cls(descriptor)).handle.is_valid():
                    return segment
        except OSError:
            pass
        os.close(descriptor)
        return None

    def is_free(self) -> bool:
        """Return whether no process can read the data any more."""
        return self.header[STATE] == FREE and not self.header[IS_USED_BY_WORKER]

    def retire(self) -> None:
        """Close the segment. Arrays that refer to it stay valid, and unused pages are freed."""
        # The consumer writes `STATE` and then reads `IS_RETIRED`, so one side sees the other.
        self.header[IS_RETIRED] = True
        _order_memory_accesses()
        if self.header[STATE] != RECEIVED and not self.header[IS_USED_BY_WORKER]:
            os.ftruncate(self.descriptor, HEADER_SIZE)
        os.close(self.descriptor)


class Lease:
    """A process's right to the data of a segment. Arrays hold it as their `base`."""

    fork_count = 0  # Of this process.

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._initial_fork_count = Lease.fork_count

    def __buffer__(self, flags: int) -> memoryview:
        return self.segment.data[:]

    def was_inherited(self) -> bool:
        """Return whether a fork has duplicated the lease. Its segment is then never reused."""
        return self._initial_fork_count != self.fork_count


class WorkerLease(Lease):
    """The lease under which a worker writes one batch."""

    def __init__(self, segment: OwnedSegment, sequence_number: int, size: int) -> None:
        super().__init__(segment)
        self.size = size
        self.is_sparse = 2 * size < segment.capacity
        self.max_copied_size = 0  # The consumer copies each array of up to this many bytes.
        self.was_sent = False
        segment.header[SEQUENCE_NUMBER] = sequence_number
        segment.header[IS_USED_BY_WORKER] = True

    def __del__(self) -> None:
        if not self.was_inherited():
            _order_memory_accesses()
            self.segment.header[IS_USED_BY_WORKER] = False


class ConsumerLease(Lease):
    """The lease under which a consumer reads one batch."""

    def __init__(self, segment: Segment, is_sparse: bool) -> None:
        super().__init__(segment)
        limit = MAX_SPARSE_LEASES if is_sparse else MAX_RECEIVED_LEASES
        # While the worker can still write to the data, the consumer must not share it.
        self._is_shareable = not segment.header[IS_USED_BY_WORKER] and len(_leased_segments) < limit
        self._shared_ranges: list[tuple[int, int]] = []
        _leased_segments[segment] = None

    def claim_range(self, start: int, stop: int) -> bool:
        """Return whether an array may use bytes `start` to `stop` in place, as their only user."""
        if not self._is_shareable:
            return False
        for other_start, other_stop in self._shared_ranges:
            if start < other_stop and other_start < stop:
                return False
        self._shared_ranges.append((start, stop))
        return True

    def __del__(self) -> None:
        segment, was_inherited = self.segment, self.was_inherited()
        _leased_segments.pop(segment, None)
        if not was_inherited:
            _order_memory_accesses()
            segment.header[STATE] = FREE
            _order_memory_accesses()
        if was_inherited or segment.header[IS_RETIRED]:
            _mapped_segments.pop(segment.handle, None)


# Finalizers change these at any time, so each access is one atomic operation, under no lock.
_mapped_segments: dict[SegmentHandle, Segment] = {}
_leased_segments: dict[Segment, None] = {}
_next_sweep_time = 0.0


def receive_segment(path: str, inode: int, sequence_number: int, is_sparse: bool) -> ConsumerLease:
    """Return a lease on the segment that a worker has sent, and map it if it is new."""
    handle = SegmentHandle(path, inode)
    segment = _mapped_segments.get(handle) or _map_segment(handle)
    header = segment.header
    if header[STATE] != SENT or header[SEQUENCE_NUMBER] != sequence_number:
        raise StateError("a batch in shared memory can be unpickled only once", ())
    header[STATE] = RECEIVED
    _order_memory_accesses()
    if header[IS_RETIRED]:
        raise _make_lost_worker_error(handle)
    return ConsumerLease(segment, is_sparse)


class WorkerLostError(StateError, ConnectionError):
    """A batch outlived its worker. A terminated `Pool` ignores this only as an `OSError`."""


def _make_lost_worker_error(handle: SegmentHandle) -> StateError:
    return WorkerLostError(
        f"cannot receive the batch in shared memory at {handle.path}: the worker that sent it "
        "has exited, or runs as another user or on another machine",
        (),
    )


def _map_segment(handle: SegmentHandle) -> Segment:
    if not handle.is_valid():
        raise _make_lost_worker_error(handle)
    with open(handle.path, "r+b", buffering=0) as file:
        segment = _mapped_segments[handle] = Segment(file.fileno(), handle)
    if _sweep_after_collection not in gc.callbacks:
        gc.callbacks.append(_sweep_after_collection)
    _sweep_segments()
    return segment


def _sweep_segments() -> None:
    """Forget the segments that will not be sent again. A lease keeps its own segment mapped."""
    global _next_sweep_time
    _next_sweep_time = time.monotonic() + _SWEEP_INTERVAL_SECONDS
    for handle, segment in _mapped_segments.copy().items():
        if segment.header[IS_RETIRED] or not handle.is_valid():
            _mapped_segments.pop(handle, None)


def _sweep_after_collection(phase: str, info: dict[str, int]) -> None:
    # A killed worker cannot retire its segments, and a thread that waited for its exit would make
    # every later fork unsafe.
    if not _mapped_segments or phase != "stop":
        return
    if info["generation"] == 2 or time.monotonic() > _next_sweep_time:
        _sweep_segments()


def _make_data_private(segment: Segment) -> None:
    """Replace the data pages of `segment` by a private copy at the same address, atomically."""
    libc = ctypes.CDLL(None)
    pointer, size_t, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size_t, integer, integer, integer, ctypes.c_long
    libc.mremap.argtypes = pointer, size_t, size_t, integer, pointer
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    address, size = np.frombuffer(segment.data, np.uint8).ctypes.data, len(segment.data)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (copy := libc.mmap(None, size, protection, flags, -1, 0)) != -1:
        ctypes.memmove(copy, address, size)
        libc.mremap(copy, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, address)


def _prepare_fork() -> None:
    """Make the received batches copy-on-write, so that parent and child do not share writes."""
    Lease.fork_count += 1
    for segment in _leased_segments.copy():
        _leased_segments.pop(segment, None)
        _make_data_private(segment)


if sys.platform == "linux":
    os.register_at_fork(before=_prepare_fork, after_in_child=_mapped_segments.clear)
