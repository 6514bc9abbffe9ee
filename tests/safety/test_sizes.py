"""The limits on the rank and the size of an array, and the growth of memory with the data."""

import math
import tracemalloc

import numpy as np
import pytest
from safety.calls import BATCHES, CONVERSIONS, TRAVERSALS, make_leaf, return_last
from safety.child import HAS_MEMORY_LIMIT, in_child, run_on_small_stack

import tensorconv as tc

MAX_RANK = 64
needs_memory_limit = pytest.mark.skipif(not HAS_MEMORY_LIMIT, reason="needs a memory limit")


def nest_in_lists(value, depth, width=1):
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_on_small_stack_raises_only_above_max_rank(name):
    convert = CONVERSIONS[name]
    max_depth = MAX_RANK + 1 - convert([1]).ndim
    far_too_deep = nest_in_lists(1, 900)

    def check_ranks():
        for bottom, rank in ([1, 2], 1), ([1, 2.0], 1), (range(1, 3), 1):
            array = convert(nest_in_lists(bottom, max_depth - rank))
            assert (array.ndim, array.ravel().tolist()) == (MAX_RANK, [1, 2])
            with pytest.raises(tc.ConversionError, match="at most 64 dimensions"):
                convert(nest_in_lists(bottom, max_depth - rank + 1))
        assert convert(np.ones((1,) * max_depth)).ndim == MAX_RANK
        with pytest.raises(tc.ConversionError, match="at most 64 dimensions"):
            convert(far_too_deep)

    run_on_small_stack(check_ranks)


@in_child
def test_conversion_rank_counts_list_and_array_axes():
    array = np.ones((1,) * MAX_RANK)
    for call in tc.asarray, tc.stack, lambda rows: tc.stack(rows, pad=0):
        assert call([array[0]]).ndim == MAX_RANK
        with pytest.raises(tc.ConversionError, match="at most 64 dimensions"):
            call([array])
    assert tc.unstack(array)[0].ndim == MAX_RANK - 1


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_self_containing_list_raises(name):
    items = []
    items += [items, items]
    with pytest.raises(tc.ConversionError, match="a cycle"):
        CONVERSIONS[name](items)


class HugeSequence:
    def __len__(self):
        return 2**55

    def __getitem__(self, index):
        return 0


HUGE = {
    # Without the limit, the system may overcommit the 80 GB.
    "rows": lambda: [[0] * 10**5] * 10**5 if HAS_MEMORY_LIMIT else nest_in_lists(0, 4, 10**4),
    "pairs": lambda: nest_in_lists(0.5, 60, 2),
    "past 64 bits": lambda: nest_in_lists(0, 8, 1000),
    "ranges": lambda: [range(2**45)] * 1000,
    "a range with no len": lambda: [range(2**70)],
    "a range": lambda: range(2**55),
}


@pytest.mark.parametrize("value", HUGE)
@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_oversized_value_raises_before_reading(name, value):
    with pytest.raises(tc.AllocationError):
        CONVERSIONS[name](HUGE[value]())


@in_child
def test_conversion_oversized_lazy_sequence_raises_before_reading():
    for call in tc.asarray, lambda rows: tc.stack(rows, pad=0):
        with pytest.raises(tc.AllocationError, match="any dtype"):
            call([HugeSequence()])


@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_oversized_rows_raises_before_reading(name):
    rows = [
        np.broadcast_to(np.int8(0), 2**62),
        np.broadcast_to(0.5, 2**55),
        nest_in_lists(0, 4, 10**4),
    ]
    for row in rows:
        with pytest.raises(tc.AllocationError):
            BATCHES[name]([{"x": row}] * 5)


@needs_memory_limit
@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_oversized_shared_row_raises_before_reading(name):
    with pytest.raises(tc.AllocationError):
        BATCHES[name]([{"x": [0] * 10**6}] * 5000)


@in_child
def test_stack_oversized_padding_raises():
    for size in 2**55, 2**62, 2**70:
        for pad in tc.Pad(length=size), tc.Pad(multiple_of=size, side="left"):
            with pytest.raises(tc.AllocationError):
                tc.stack([[1], [1, 2]], pad=pad)


@in_child
def test_unstack_oversized_row_count_raises():
    for column in np.broadcast_to(0, 2**55), np.empty((2**55, 0)), range(2**55):
        for copy in False, True:
            with pytest.raises(MemoryError):
                tc.unstack({"x": column}, copy=copy)


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_shared_empty_rows_gives_empty_array(name):
    array = CONVERSIONS[name](nest_in_lists([], 12, 10))
    assert math.prod(array.shape[:-1]) == 10**12


@in_child
def test_convert_text_after_shared_numbers_keeps_list():
    rows = [[0] * 1000] * 1100
    assert type(tc.convert([*rows, *[["a"] * 1000] * 2])) is list


def measure_peak_memory(call, *arguments):
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_linear_memory(call, make_arguments, size):
    call(*make_arguments(2))
    small, large = (measure_peak_memory(call, *make_arguments(n)) for n in (size, 10 * size))
    # A vector that doubles may be twice as full at one size as at the other.
    assert large < 20 * small + 50_000, (small, large)


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_memory_is_linear(name):
    def make_arguments(size):
        structure = [{"a": make_leaf(), "b": (make_leaf(),)} for _ in range(size)]
        return structure, list(structure), return_last

    assert_linear_memory(TRAVERSALS[name], make_arguments, 30)


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_memory_is_linear(name):
    assert_linear_memory(CONVERSIONS[name], lambda size: [[[0.5] * 100] * size], 50)


@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_memory_is_linear(name):
    assert_linear_memory(BATCHES[name], lambda size: [[{"x": [0.5] * 10}] * size], 50)
