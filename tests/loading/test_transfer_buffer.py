"""The layout and the reuse of transfer buffers, which do not depend on CUDA."""

import itertools
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorconv.adapters.base_device import PendingCopies, StagedUpload
from tensorconv.adapters.buffer_layout import ALIGNMENT, plan_buffer


class HostUpload(StagedUpload):
    """An upload whose device is the host, and which records its host buffers."""

    def __init__(self):
        super().__init__()
        self.staging_buffers = []

    def check_dtypes(self, arrays):
        assert not any(array.dtype.hasobject for array in arrays)

    def allocate_staging(self, size):
        self.staging_buffers.append(np.full(size, 0xAB, np.uint8))
        return self.staging_buffers[-1]

    def copy_staging(self, prefix_size):
        return self.staging_buffers[-1].copy(), self.staging_buffers[-1][:prefix_size].copy()

    def split_buffer(self, buffer, arrays, offsets):
        pairs = zip(arrays, offsets, strict=True)
        return [np.ndarray(array.shape, array.dtype, buffer, offset) for array, offset in pairs]


class Event:
    done = False

    def synchronize(self):
        self.done = True


def make_arrays():
    matrix = np.arange(60_000, dtype=np.float32).reshape(200, 300)
    small = [np.array(True), np.zeros((0, 3), np.int16), np.arange(5, dtype=np.complex64)]
    return [
        *small,
        matrix[:3, ::-7],
        matrix[:5, :4].T,
        np.broadcast_to(np.uint8(3), (2, 2)),
        matrix,
    ]


@given(st.lists(st.integers(0, 300) | st.integers(0, 1 << 22), max_size=8))
def test_plan_buffer_any_sizes_are_aligned_and_disjoint(sizes):
    offsets, total_size, prefix_size = plan_buffer(sizes)
    ranges = sorted((offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
    assert all(start % ALIGNMENT == 0 and stop <= total_size for start, stop in ranges)
    assert all(left[1] <= right[0] for left, right in itertools.pairwise(ranges))
    assert not any(start < prefix_size < stop for start, stop in ranges)
    assert 0 < total_size <= sum(sizes) + ALIGNMENT * max(len(sizes), 1)


def test_export_arrays_any_strides_share_one_buffer():
    arrays, upload = make_arrays(), HostUpload()
    results = upload.export_arrays(arrays, False, None)
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, array, strict=True)
    assert len(upload.staging_buffers) == 1
    assert len({id(result.base) for result in results}) == 1


def test_export_arrays_small_fields_do_not_keep_large_buffer():
    arrays = [np.arange(4), np.ones(100_000), np.zeros(0), np.arange(9.0)]
    results = HostUpload().export_arrays(arrays, False, None)
    assert [result.base.nbytes <= 3 * ALIGNMENT for result in results] == [True, False, True, True]
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize(("extra_arrays", "buffer_count"), [([], 1), ([np.arange(3)], 2)])
def test_export_arrays_allocated_arrays_are_not_copied_again(extra_arrays, buffer_count):
    sources, upload = make_arrays(), HostUpload()
    arrays = upload.allocate_arrays([(source.shape, source.dtype) for source in sources])
    for array, source in zip(arrays, sources, strict=True):
        array[...] = source
    results = upload.export_arrays([*extra_arrays, *arrays], True, None)
    assert len(upload.staging_buffers) == buffer_count
    for result, source in zip(results, [*extra_arrays, *sources], strict=True):
        np.testing.assert_array_equal(result, source, strict=True)


def add_copies(pending, count):
    events, buffers = [Event() for _ in range(count)], [np.zeros(10, "u1") for _ in range(count)]
    for event, buffer in zip(events, buffers, strict=True):
        pending.add(event, buffer)
    return events, list(map(weakref.ref, buffers))


def test_pending_copies_release_buffer_only_after_its_event():
    pending = PendingCopies(max_size=100)
    events, references = add_copies(pending, 3)
    events[0].done = True
    pending.release_finished()
    assert [reference() is None for reference in references] == [True, False, False]
    assert [event.done for event in events] == [True, False, False]


def test_pending_copies_over_limit_wait_for_oldest():
    pending = PendingCopies(max_size=20)
    events, references = add_copies(pending, 4)
    pending.release_finished()
    assert [event.done for event in events] == [True, True, False, False]
    assert [reference() is None for reference in references] == [True, True, False, False]
