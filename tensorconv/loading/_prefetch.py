"""`prefetch`: reading batches and copying them to a device, in a background thread."""

import contextvars
import itertools
import operator
import queue
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from tensorconv import nest
from tensorconv.adapters import AdapterError, Exporter, get_exporter, read_value
from tensorconv.adapters.base_device import Device, SideStream, Transfer
from tensorconv.adapters.device_lookup import (
    download_arrays,
    find_device,
    find_target,
    get_device,
    is_host,
    select_device,
)
from tensorconv.errors import ArgumentError, ConversionError, describe, make_error

_TARGETS_BY_DEVICE_PACKAGE = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "cupy": "cupy"}


def prefetch(
    batches: Iterable[Any], device: Any, size: int = 2, *, to: str | None = None
) -> Generator[Any]:
    """Yield `batches` in order, with their arrays copied to `device` ahead of time.

    A thread reads up to `size` batches ahead, and copies each in one transfer on a side stream.
    A batch is safe to use on the stream that is current when it is yielded. An exception from
    `batches` is raised in the place of its batch. Closing or dropping the generator stops the
    thread, after the batch that it is reading.

    Args:
        batches: Nested structures. Their numeric arrays of NumPy, PyTorch, JAX, CuPy and
            tensorconv are copied, and all other values stay as they are.
        device: As for `stack`.
        size: The number of batches to hold ready.
        to: The library of the results. The default is that of `device`, or else that of the
            first batch. Ndarrays stay ndarrays on the CPU, and become PyTorch tensors on a GPU.

    >>> for batch in tc.prefetch([{"x": np.arange(2)}, {"x": np.arange(3)}], "cpu"):
    ...     print(batch)
    {'x': array([0, 1])}
    {'x': array([0, 1, 2])}
    """
    if not hasattr(size, "__index__") or operator.index(size) < 1:
        raise ArgumentError(f"size must be a positive integer, got {describe(size)}", ())
    if device is None:
        raise ArgumentError('device must name a device, such as "cuda" or "cpu", got None', ())
    to = to or _TARGETS_BY_DEVICE_PACKAGE.get(type(device).__module__.partition(".")[0])
    if to is not None:
        get_exporter(to, device)  # Raises now, and not at the first batch.
    return _generate_batches(iter(batches), device, operator.index(size), to)


def _is_numeric_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" or value.dtype.isbuiltin == 2
    return find_target(type(value)) is not None


class _BatchCopier:
    """Copies the arrays of each batch to one device. A result shares no array with its source."""

    def __init__(self, first_batch: Any, device: Any, to: str | None) -> None:
        targets = filter(None, map(find_target, map(type, nest.flatten(first_batch))))
        self._to = to or next(targets, "numpy" if is_host(device) else "torch")
        self._device: Device | None = (
            get_device("torch", device) if self._to == "torch" else select_device(self._to, device)
        )
        self.side_stream = self._device.create_side_stream() if self._device else SideStream()

    def copy_batch(self, batch: Any) -> tuple[Any, Transfer]:
        leaves, treedef = nest.flatten_with_treedef(batch)
        indices = []
        for index, leaf in enumerate(leaves):
            if not _is_numeric_array(leaf):
                continue
            if self._device is None or find_device(leaf) is not self._device:
                indices.append(index)
            else:
                leaves[index] = self._device.copy_array(leaf)
        transfer = self.side_stream.create_transfer()
        try:
            copies = self._copy_arrays([leaves[index] for index in indices], transfer)
        except AdapterError as error:
            path = (*list(nest.yield_flat_paths(batch))[indices[error.array_index]], *error.path)
            raise make_error(ConversionError, "batch", path, error.reason) from error.__cause__
        for index, copy in zip(indices, copies, strict=True):
            leaves[index] = copy
        return treedef.unflatten(leaves), transfer

    def _copy_arrays(self, values: list[Any], transfer: Transfer) -> list[Any]:
        values = download_arrays(values, list(map(find_device, values)))
        arrays, widened_dtypes = [], {}
        for index, value in enumerate(values):
            try:
                array = read_value(value, True)
                if type(array) is not np.ndarray:
                    raise AdapterError(f"{describe(value)} has nulls or rows of several lengths")
            except AdapterError as error:
                error.array_index = index
                raise
            # Without ml_dtypes, a bfloat16 or float8 tensor is read as float32.
            if self._to == "torch" and array.itemsize != getattr(value, "itemsize", array.itemsize):
                widened_dtypes[index] = value.dtype
                bits_dtype = getattr(sys.modules["torch"], f"int{8 * value.itemsize}")
                array = read_value(value.view(bits_dtype), True)
            arrays.append(array)
        if self._device is not None:
            copies = Exporter(*self._device.start_upload(transfer))(arrays, False)
        else:
            copies = [array.copy() for array in arrays]
            if exporter := get_exporter(self._to):
                copies = exporter(copies, True)
        for index, dtype in widened_dtypes.items():
            copies[index] = copies[index].view(dtype)
        return copies


class _PrefetchThread(threading.Thread):
    """Puts a batch and its transfer on `results` for each permit, and last an exception."""

    def __init__(self, batches: Iterator[Any], copier: _BatchCopier, size: int) -> None:
        super().__init__(name="tensorconv.prefetch", daemon=True)
        self._batches, self._copier, self._variables = batches, copier, contextvars.copy_context()
        self.results: queue.SimpleQueue[tuple[Any, Transfer] | BaseException] = queue.SimpleQueue()
        self.permits = threading.Semaphore(size)
        self._is_stopping = False

    def run(self) -> None:
        try:
            self._variables.run(self._copy_batches)
        except BaseException as error:  # `StopIteration` included.
            self.results.put(error)

    def _copy_batches(self) -> None:
        with self._copier.side_stream.activate():
            while self.permits.acquire() and not self._is_stopping:
                self.results.put(self._copier.copy_batch(next(self._batches)))

    def take_batch(self) -> Any:
        """Return the next batch, or raise the exception that took its place."""
        result = self.results.get()
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # A cycle through the traceback would keep the source's workers alive.
        self.permits.release()
        batch, transfer = result
        transfer.wait()
        return batch

    def stop(self) -> None:
        """Wait for the thread to end, and discard the batches that it holds."""
        self._is_stopping = True
        self.permits.release()
        # The garbage collector may close the generator in any thread, and during shutdown.
        if self is threading.current_thread() or sys.is_finalizing() or not self.ident:
            return
        self.join()
        while not self.results.empty():
            if not isinstance(result := self.results.get(), BaseException):
                result[1].wait()  # Its memory must not be reused while the copy writes to it.


def _generate_batches(
    batches: Iterator[Any], device: Any, size: int, to: str | None
) -> Generator[Any]:
    # The first batch determines the library, whose current stream belongs to the caller's thread.
    if not (first_batches := list(itertools.islice(batches, 1))):
        return
    copier = _BatchCopier(first_batches[0], device, to)
    thread = _PrefetchThread(batches, copier, size - 1)
    thread.results.put(copier.copy_batch(first_batches.pop()))
    try:
        thread.start()
        while True:
            yield thread.take_batch()
    except StopIteration:
        return
    finally:
        thread.stop()
