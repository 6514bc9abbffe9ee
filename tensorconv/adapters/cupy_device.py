"""CuPy's devices. CuPy is imported on use, so that its absence is a `DeviceError`."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.adapters.base_device import (
    AllocateFunction,
    Device,
    ExportFunction,
    PendingCopies,
    Region,
    SideStream,
    StagedUpload,
    Transfer,
)
from tensorconv.adapters.buffer_layout import compute_offsets
from tensorconv.adapters.results import AdapterError, Array
from tensorconv.errors import ArgumentError, DeviceError, describe

# CuPy's pinned pool reuses a block as soon as it is released, even if a copy still reads it.
_pending_copies = PendingCopies(max_size=1 << 30)


def import_cupy(gpu_index: int = 0) -> Any:
    """Return the `cupy` module, or raise `DeviceError` if it or GPU `gpu_index` is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"this GPU array needs CuPy, which is missing: {error}", ()) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(f"CuPy is installed, but it finds no GPU: {error}", ()) from error
    if not 0 <= gpu_index < count:
        raise DeviceError(f"there is no GPU {gpu_index}: CuPy finds {count}", ())
    return cupy


class CupyTransfer(Transfer):
    """The copy of one batch on `copy_stream`, into memory that belongs to `source_stream`."""

    def __init__(self, device: CupyDevice, source_stream: Any) -> None:
        self._device, self._source_stream = device, source_stream
        self.event: Any = None

    def wait(self) -> None:
        with self._device.handle:
            stream = self._device.cupy.cuda.get_current_stream()
            if self.event is not None:
                self._source_stream.wait_event(self.event)
            if stream.ptr != self._source_stream.ptr:
                stream.wait_event(self._source_stream.record())


class CupySideStream(SideStream):
    """Copies batches on a CUDA stream."""

    def __init__(self, device: CupyDevice) -> None:
        self._device = device
        self._source_stream = device.cupy.cuda.get_current_stream(device.handle.id)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with self._device.handle, self._source_stream:
            yield

    def create_transfer(self) -> Transfer:
        return CupyTransfer(self._device, self._source_stream)


class CupyUpload(StagedUpload):
    """Sends one batch to a GPU."""

    def __init__(self, device: CupyDevice, transfer: CupyTransfer | None) -> None:
        super().__init__()
        self._device, self._transfer = device, transfer

    def check_dtypes(self, arrays: list[Array]) -> None:
        for index, array in enumerate(arrays):
            if not self._device.has_dtype(array.dtype):
                raise AdapterError(f"CuPy has no dtype for {array.dtype}", array_index=index)

    def allocate_staging(self, size: int) -> Array:
        _pending_copies.release_finished()
        self._staging = self._device.allocate_pinned(size)
        return self._staging

    def copy_staging(self, prefix_size: int) -> tuple[Any, Any]:
        cuda, staging = self._device.cupy.cuda, self._staging
        with self._device.handle:
            stream = cuda.get_current_stream()
            buffer = cuda.alloc(staging.nbytes)
            prefix = cuda.alloc(prefix_size) if prefix_size else None
            if self._transfer is not None:
                # The pool hands out a block while work of the current stream may still use it.
                self._device.copy_stream.wait_event(stream.record())
                stream = self._device.copy_stream
            address = ctypes.c_void_p(staging.ctypes.data)
            buffer.copy_from_host_async(address, staging.nbytes, stream)
            if prefix is not None:
                prefix.copy_from_device_async(buffer, prefix_size, stream)
            event = stream.record()
        _pending_copies.add(event, staging)
        if self._transfer is not None:
            self._transfer.event = event
        return buffer, prefix

    def split_buffer(self, buffer: Any, arrays: list[Array], offsets: list[int]) -> list[Any]:
        ndarray = self._device.cupy.ndarray
        return [
            self._device.wrap_array(ndarray(array.shape, array.dtype, buffer + offset))
            for array, offset in zip(arrays, offsets, strict=True)
        ]


class CupyDevice(Device):
    """A GPU, for CuPy's arrays."""

    target = "cupy"

    def __init__(self, index: int) -> None:
        self.cupy, self._index, self.name = import_cupy(index), index, f"CuPy device {index}"

    @property
    def handle(self) -> Any:
        """A new context that makes this GPU current. Threads cannot share one."""
        return self.cupy.cuda.Device(self._index)

    @functools.cached_property
    def copy_stream(self) -> Any:
        """The stream for copies that overlap with other work."""
        with self.handle:
            return self.cupy.cuda.Stream(non_blocking=True)

    def wrap_array(self, array: Any) -> Any:
        """Return the result that holds the new CuPy `array`."""
        return array

    def unwrap_array(self, value: Any) -> Any:
        """Return the CuPy array that `value` holds."""
        return value

    def allocate_pinned(self, size: int) -> Array:
        """Return `size` bytes from CuPy's pool of pinned memory."""
        with self.handle:
            return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def start_upload(self, transfer: Any = None) -> tuple[ExportFunction, AllocateFunction | None]:
        upload = CupyUpload(self, transfer)
        return upload.export_arrays, upload.allocate_arrays

    def create_side_stream(self) -> SideStream:
        return CupySideStream(self)

    def start_download(self, arrays: list[Any]) -> Callable[[], list[Any]]:
        arrays = list(map(self.unwrap_array, arrays))
        offsets, size = compute_offsets(array.nbytes for array in arrays)
        staging = self.allocate_pinned(size or 1)
        with self.handle:
            stream = self.cupy.cuda.get_current_stream()
            copies = [
                array.get(out=np.ndarray(array.shape, array.dtype, staging, offset), blocking=False)
                for array, offset in zip(arrays, offsets, strict=True)
            ]

        def finish_download() -> list[Any]:
            stream.synchronize()
            return [copy.copy() for copy in copies]

        return finish_download

    def get_dtype(self, array: Any) -> np.dtype[Any] | None:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        is_core_dtype = dtype.kind in "biufc" and dtype.char not in "gG" and dtype.isbuiltin != 2
        return dtype.isnative and (is_core_dtype or dtype.name == "bfloat16")

    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        return self.wrap_array(self.cupy.moveaxis(self.unwrap_array(array), source, destination))

    def copy_array(self, array: Any) -> Any:
        with self.handle:
            return self.wrap_array(self.unwrap_array(array).copy())

    def cast_array(self, array: Any, dtype: np.dtype[Any]) -> Any:
        with self.handle:
            return self.wrap_array(self.unwrap_array(array).astype(dtype, copy=False))

    def stack_arrays(self, arrays: list[Any], axis: int) -> Any:
        return self._join_arrays(self.cupy.stack, arrays, axis)

    def concatenate_arrays(self, arrays: list[Any], axis: int) -> Any:
        return self._join_arrays(self.cupy.concatenate, arrays, axis)

    def _join_arrays(self, join: Callable[..., Any], arrays: list[Any], axis: int) -> Any:
        with self.handle:
            result = join(list(map(self.unwrap_array, arrays)), axis)
            return self.wrap_array(self.cupy.ascontiguousarray(result))

    def pad_arrays(
        self, arrays: list[Any], regions: list[Region], shape: tuple[int, ...], fill_value: Array
    ) -> Any:
        with self.handle:
            result = self.cupy.full(shape, fill_value[()], fill_value.dtype)
            for array, region in zip(arrays, regions, strict=True):
                result[region] = self.unwrap_array(array)
        return self.wrap_array(result)


_get_indexed_device = functools.cache(CupyDevice)


def parse_gpu_index(device: Any) -> int:
    """Return the index of the GPU that `device` names. `None` and `"cuda"` name the current one."""
    kind, _, index = ("cuda" if device is None else str(device)).partition(":")
    if kind == "cuda" and index.isdecimal():
        return int(index)
    if kind == "cuda" and not index:
        return int(import_cupy().cuda.runtime.getDevice())
    if type(device).__module__ == "cupy.cuda.device":
        return int(device.id)
    raise ArgumentError(f'device must be a GPU such as "cuda:0", got {describe(device)}', ())


def get_device(device: Any) -> CupyDevice:
    """Return the device for a `cupy.cuda.Device` or the name of a GPU."""
    return _get_indexed_device(parse_gpu_index(device))


def find_device(array: Any) -> CupyDevice:
    """Return the device of `array`."""
    return _get_indexed_device(array.device.id)
