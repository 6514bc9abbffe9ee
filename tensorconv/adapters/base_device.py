"""What all devices share: the interface, and the upload of many arrays through one buffer."""

import abc
import collections
import contextlib
import operator
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv._backend import COMPILED
from tensorconv.adapters.buffer_layout import ArrayLayout, compute_sizes, plan_buffer
from tensorconv.adapters.results import AdapterError, Array

if TYPE_CHECKING or not COMPILED:
    from tensorconv.adapters._device_buffer_py import pack_arrays
else:
    from tensorconv.adapters._device_buffer_c import pack_arrays

type ExportFunction = Callable[[list[Array], bool | Sequence[bool], bool | None], list[Any]]
type AllocateFunction = Callable[[list[ArrayLayout]], list[Array]]
type Region = tuple[Any, ...]
"""An index into an array, of integers and slices."""


class Transfer:
    """The copy of one batch on a side stream. This base class serves devices with no streams."""

    def wait(self) -> None:
        """Make the results safe to use on the current stream, without blocking the host."""


class SideStream:
    """Copies batches beside the stream that was current when it was created."""

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that gives another thread the device and the stream of the creator."""
        return contextlib.nullcontext()

    def create_transfer(self) -> Transfer:
        """Return the object to pass to `Device.start_upload` for the next batch."""
        return Transfer()


class Device(abc.ABC):
    """One device, as one array library sees it.

    Attributes:
        target: The `to` name of the library.
        name: The library and the device, for messages.
    """

    target: str
    name: str

    @abc.abstractmethod
    def start_upload(self, transfer: Any = None) -> tuple[ExportFunction, AllocateFunction | None]:
        """Return the arguments of an `Exporter` that copies one batch to this device."""

    def create_side_stream(self) -> SideStream:
        """Return a stream for copies that overlap with work on the current stream."""
        return SideStream()

    @abc.abstractmethod
    def start_download(self, arrays: list[Any]) -> Callable[[], list[Any]]:
        """Start copying `arrays` to the host. The result waits once, and returns the copies."""

    @abc.abstractmethod
    def get_dtype(self, array: Any) -> np.dtype[Any] | None:
        """Return the dtype of `array`, or `None` if only its adapter can say what it holds."""

    @abc.abstractmethod
    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Return whether the library has arrays of `dtype`."""

    @abc.abstractmethod
    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        """Return what `np.moveaxis` does, as a view if the library has views."""

    @abc.abstractmethod
    def copy_array(self, array: Any) -> Any:
        """Return an array with the values of `array`, which later writes to it do not change."""

    @abc.abstractmethod
    def cast_array(self, array: Any, dtype: np.dtype[Any]) -> Any:
        """Return `array` as `dtype`, which holds all its values."""

    @abc.abstractmethod
    def stack_arrays(self, arrays: list[Any], axis: int) -> Any:
        """Stack `arrays`, which have one shape and one dtype, along the new `axis`."""

    @abc.abstractmethod
    def concatenate_arrays(self, arrays: list[Any], axis: int) -> Any:
        """Join `arrays`, which have one dtype, along `axis`."""

    @abc.abstractmethod
    def pad_arrays(
        self, arrays: list[Any], regions: list[Region], shape: tuple[int, ...], fill_value: Array
    ) -> Any:
        """Return an array of `shape` with `arrays` at `regions`, and `fill_value` elsewhere."""


class StagedUpload(abc.ABC):
    """Sends the arrays of one batch through one host buffer, in one copy."""

    def __init__(self) -> None:
        self._allocated_arrays: list[Array] = []

    @abc.abstractmethod
    def check_dtypes(self, arrays: list[Array]) -> None:
        """Raise `AdapterError` if the library lacks the dtype of one of `arrays`."""

    @abc.abstractmethod
    def allocate_staging(self, size: int) -> Array:
        """Return a host buffer of `size` bytes that no earlier copy still reads."""

    @abc.abstractmethod
    def copy_staging(self, prefix_size: int) -> tuple[Any, Any]:
        """Start copying the host buffer. Return the device buffer, and a copy of its prefix."""

    @abc.abstractmethod
    def split_buffer(self, buffer: Any, arrays: list[Array], offsets: list[int]) -> list[Any]:
        """Return views of the device `buffer`, with the shapes and dtypes of `arrays`."""

    def allocate_arrays(self, layouts: list[ArrayLayout]) -> list[Array]:
        """Return arrays in the host buffer, so that the batch can be built in place."""
        self._layout = plan_buffer(compute_sizes(layouts))
        staging = self.allocate_staging(self._layout.size)
        self._allocated_arrays = [
            np.ndarray(shape, dtype, staging, offset)
            for (shape, dtype), offset in zip(layouts, self._layout.offsets, strict=True)
        ]
        return self._allocated_arrays.copy()

    def export_arrays(
        self, arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None
    ) -> list[Any]:
        """Return copies of `arrays` on the device. The caller may change `arrays` at once."""
        if not arrays:
            return []
        check_copy_allowed(copy)
        self.check_dtypes(arrays)
        allocated = self._allocated_arrays
        if len(arrays) == len(allocated) and all(map(operator.is_, arrays, allocated, strict=True)):
            offsets, _, prefix_size = self._layout
        else:
            offsets, size, prefix_size = plan_buffer([array.nbytes for array in arrays])
            pack_arrays(self.allocate_staging(size), arrays, offsets)
        buffer, prefix = self.copy_staging(prefix_size)
        results = self.split_buffer(buffer, arrays, offsets)
        if prefix_size:
            indices = [index for index, offset in enumerate(offsets) if offset < prefix_size]
            small_arrays = [arrays[index] for index in indices]
            views = self.split_buffer(prefix, small_arrays, [offsets[index] for index in indices])
            for index, view in zip(indices, views, strict=True):
                results[index] = view
        return results


def check_copy_allowed(copy: bool | None) -> None:
    """Raise `AdapterError` for `copy=False`."""
    if copy is False:
        raise AdapterError("copy=False, but moving an array to another device copies it")


class PendingCopies:
    """Keeps host buffers from being reused until the copies that read them have finished."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: collections.deque[tuple[Any, Array]] = collections.deque()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, event: Any, buffer: Array) -> None:
        """Keep `buffer` until `event.done` is true."""
        with self._lock:
            self._entries.append((event, buffer))
            self._size += buffer.nbytes

    def release_finished(self) -> None:
        """Release buffers in order. Wait for a copy only while more than `max_size` is held."""
        with self._lock:
            while self._entries:
                event, buffer = self._entries[0]
                if self._size > self._max_size:
                    event.synchronize()
                elif not event.done:
                    break
                self._entries.popleft()
                self._size -= buffer.nbytes
