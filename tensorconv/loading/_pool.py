"""The pool of shared-memory segments of one worker process."""

import multiprocessing
import os
import threading
import time
import weakref

from tensorconv.loading._segments import (
    IS_RETIRED,
    SENT,
    SEQUENCE_NUMBER,
    STATE,
    OwnedSegment,
    WorkerLease,
)

MIN_CAPACITY = 512 * 1024  # Small batches vary most in size, and must still share segments.
MAX_SEGMENT_COUNT = 32
MAX_IDLE_ALLOCATIONS = 16  # A segment is retired when this many allocations have not used it.
_POLL_INTERVAL_SECONDS = 0.005


def round_up_capacity(size: int) -> int:
    """Return `size` rounded up by less than a quarter, so that similar sizes share a segment."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class SegmentPool:
    """Creates segments, reuses those that all processes have released, and retires the rest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A queue pickles in its own thread.
        self._leases: dict[OwnedSegment, weakref.ref[WorkerLease]] = {}
        self._allocation_count = 0
        self._is_closed = False

    def allocate(self, size: int) -> WorkerLease | None:
        """Return a lease on at least `size` bytes, or `None` if no segment is available."""
        with self._lock:
            self._allocation_count += 1
            capacity = max(size, MIN_CAPACITY)
            segment = self._find_free_segment(capacity) or self._create_segment(capacity)
            if segment is None:
                return None
            lease = WorkerLease(segment, self._allocation_count, size)
            self._leases[segment] = weakref.ref(lease)
            return lease

    def _find_free_segment(self, size: int) -> OwnedSegment | None:
        # The oldest segment that fits is taken, so that a surplus becomes idle and is retired.
        selected = None
        oldest_allowed = self._allocation_count - MAX_IDLE_ALLOCATIONS
        for segment, lease in list(self._leases.items()):
            header = segment.header
            if selected is None and size <= segment.capacity <= 2 * size and segment.is_free():
                selected = segment
            elif (
                header[SEQUENCE_NUMBER] < oldest_allowed
                and lease() is None  # Read first: only a live lease can be sent.
                and header[STATE] != SENT
            ):
                self._retire_segment(segment)
        return selected

    def _create_segment(self, size: int) -> OwnedSegment | None:
        for segment in list(self._leases):
            if segment.capacity < size <= 2 * segment.capacity and segment.is_free():
                self._retire_segment(segment)  # The new segment can take its batches too.
        if self._is_closed or len(self._leases) >= MAX_SEGMENT_COUNT:
            return None
        return OwnedSegment.create(round_up_capacity(size))

    def _retire_segment(self, segment: OwnedSegment) -> None:
        del self._leases[segment]
        segment.retire()

    def find_lease(self, address: int) -> tuple[WorkerLease, int] | None:
        """Return the lease whose segment contains `address`, and the offset in that segment."""
        for segment, reference in self._leases.copy().items():
            if 0 <= (offset := address - segment.address) < segment.capacity:
                return None if (lease := reference()) is None else (lease, offset)
        return None

    def mark_sent(self, lease: WorkerLease) -> bool:
        """Reserve the segment of `lease` for a consumer. Return false if it cannot be sent."""
        with self._lock:
            if lease.was_sent or lease.segment.header[IS_RETIRED]:
                return False
            lease.was_sent = True
            lease.segment.header[STATE] = SENT
            return True

    def close(self, timeout: float) -> None:
        """Retire all segments, after waiting for consumers to receive those that were sent.

        The wait ends when the parent process exits, or none is received for `timeout` seconds.
        """
        with self._lock:
            self._is_closed = True
            parent = multiprocessing.parent_process()
            previous_count, deadline = 0, 0.0
            while sent_count := sum(segment.header[STATE] == SENT for segment in self._leases):
                if sent_count != previous_count:
                    previous_count, deadline = sent_count, time.monotonic() + timeout
                if time.monotonic() >= deadline or parent is None or not parent.is_alive():
                    break
                time.sleep(_POLL_INTERVAL_SECONDS)
            for segment in list(self._leases):
                self._retire_segment(segment)

    def reset_after_fork(self) -> None:
        """Forget the segments of the parent process, without changing them."""
        for segment in self._leases:
            os.close(segment.descriptor)
        self._leases.clear()
        self._lock, self._is_closed = threading.RLock(), True
