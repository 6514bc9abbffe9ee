"""The order, the errors and the thread of `prefetch`, with ndarrays on the CPU."""

import contextvars
import itertools
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
from loading.workers import wait_until
from results import run_python

import tensorconv as tc

Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def _check_thread_ends():
    yield
    assert "tensorconv.prefetch" not in [thread.name for thread in threading.enumerate()]


def generate_batches(log):
    try:
        for index in itertools.count():
            log.append(index)
            yield {"x": np.full(3, index)}
    finally:
        log.append("closed")


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 2, 30])
def test_prefetch_any_size_keeps_order(size, count):
    batches = tc.prefetch((np.array([index]) for index in range(count)), "cpu", size)
    assert [batch[0] for batch in batches] == list(range(count))


def test_prefetch_other_values_stay_as_they_are():
    text, marker = np.array(["a"]), object()
    batch = {"z": Pair(np.arange(6)[::-2], [1, [2.5]]), "a": (text, marker, None, np.int8(3))}
    (result,) = tc.prefetch([batch], "cpu")
    assert list(result) == ["z", "a"]
    assert result["z"].first.tolist() == [5, 3, 1]
    assert result["z"].second == [1, [2.5]]
    assert all(left is right for left, right in zip(result["a"], batch["a"], strict=True))


def test_prefetch_source_that_reuses_its_buffer_gives_each_value():
    def generate_in_one_buffer():
        buffer = np.zeros(4)
        for index in range(10):
            buffer[:] = index
            yield buffer

    batches = list(tc.prefetch(generate_in_one_buffer(), "cpu"))
    assert [batch.tolist() for batch in batches] == [[index] * 4 for index in range(10)]


@pytest.mark.parametrize("size", [1, 3])
def test_prefetch_reads_size_batches_ahead_and_stops_when_closed(size):
    log = []
    batches = tc.prefetch(generate_batches(log), "cpu", size)
    next(batches)
    wait_until(lambda: len(log) == size + 1)
    batches.close()
    assert log == [*range(size + 1), "closed"]


def test_prefetch_break_closes_source():
    log = []
    for _ in tc.prefetch(generate_batches(log), "cpu"):
        break
    assert log[-1] == "closed"


@pytest.mark.parametrize("error", [ValueError("bad record"), KeyboardInterrupt()])
@pytest.mark.parametrize("count", [0, 3])
def test_prefetch_source_error_is_raised_after_earlier_batches(error, count):
    def generate_then_fail():
        yield from map(np.array, range(count))
        raise error

    batches = tc.prefetch(generate_then_fail(), "cpu")
    assert list(itertools.islice(batches, count)) == list(range(count))
    with pytest.raises(type(error)) as caught:
        next(batches)
    assert caught.value is error
    assert list(batches) == []


def test_prefetch_exhausted_source_is_released_without_collection():
    class Source:
        indices = iter(range(3))

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.indices)

    reference = weakref.ref(source := Source())
    assert list(tc.prefetch(source, "cpu")) == [0, 1, 2]
    del source
    assert reference() is None


def test_prefetch_masked_element_raises_with_path():
    batches = [{"x": np.zeros(2)}, {"x": np.zeros(2), "y": [np.ma.array([1, 2], mask=[0, 1])]}]
    with pytest.raises(tc.ConversionError, match=r"batch\['y'\]\[0\]: .* has nulls"):
        list(tc.prefetch(batches, "cpu"))


def test_prefetch_source_sees_context_variables():
    variable = contextvars.ContextVar("variable", default=0)
    variable.set(7)
    assert list(tc.prefetch((variable.get() for _ in range(3)), "cpu")) == [7, 7, 7]


def test_prefetch_unfinished_at_exit_does_not_hang():
    program = """
import itertools, tensorconv as tc
batches = tc.prefetch(itertools.count(), "cpu")
print(next(batches))
"""
    assert run_python(program) == "0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "size": 0}, "size must be a positive integer"),
        ({"device": "cpu", "size": 1.5}, "size must be a positive integer"),
        ({"device": None}, "device must name a device"),
        ({"device": "cpu", "to": "tf"}, "to must be a function or one of"),
        ({"device": "cuda", "to": "numpy"}, "to must be one of .* for device='cuda'"),
    ],
)
def test_prefetch_invalid_argument_raises_at_once(options, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.prefetch([], **options)
