"""PyTorch's devices.

PyTorch's caching host allocator records an event for each asynchronous copy from a pinned block,
and does not hand out the block again before that event has completed.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv._backend import COMPILED
from tensorconv.adapters.base_device import (
    AllocateFunction,
    Device,
    ExportFunction,
    Region,
    SideStream,
    StagedUpload,
    Transfer,
    check_copy_allowed,
)
from tensorconv.adapters.results import AdapterError, Array
from tensorconv.adapters.torch import export_arrays, get_numpy_dtype, get_torch_dtype
from tensorconv.errors import ArgumentError, DeviceError, describe

if TYPE_CHECKING or not COMPILED:
    from tensorconv.adapters._device_buffer_py import make_capsules
else:
    from tensorconv.adapters._device_buffer_c import make_capsules

torch = importlib.import_module("torch")


class TorchAllocation:
    """The byte tensor that the fields of one batch share."""

    __slots__ = ("_device", "address", "dlpack_device", "tensor")

    def __init__(self, tensor: Any, device: TorchDevice) -> None:
        self.tensor, self._device = tensor, device
        self.address, self.dlpack_device = tensor.data_ptr(), device.dlpack_device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "data": (self.address, False),
            "shape": (len(self.tensor),),
            "typestr": "|u1",
            "version": 2,
        }

    def make_alias(self) -> Any:
        """Return a byte tensor over the same memory, which defers `__del__` while it lives."""
        return (
            torch.as_tensor(self, device=self.tensor.device) if self._device.is_gpu else self.tensor
        )

    def __del__(self) -> None:
        # `record_stream` ignores a field, whose storage is not the caching allocator's. Without
        # this, a batch that was made on one stream and read on another could be reused too early.
        if self._device.is_gpu and torch.cuda.is_initialized():
            self.tensor.record_stream(torch.accelerator.current_stream(self._device.index))


class TorchTransfer(Transfer):
    """The copy of one batch on `copy_stream`."""

    def __init__(self, source_stream: Any, copy_stream: Any) -> None:
        self._source_stream, self.copy_stream = source_stream, copy_stream
        self.buffers: list[Any] = []
        self.event: Any = None

    def wait(self) -> None:
        stream = torch.cuda.current_stream(self.copy_stream.device)
        if stream != self._source_stream:  # The source may have made tensors on the GPU itself.
            stream.wait_stream(self._source_stream)
        if self.event is not None:
            stream.wait_event(self.event)
        for buffer in self.buffers:
            buffer.record_stream(stream)


class TorchSideStream(SideStream):
    """Copies batches on a CUDA stream."""

    def __init__(self, device: TorchDevice) -> None:
        self._device, self._source_stream = device, torch.cuda.current_stream(device.index)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with torch.cuda.device(self._device.index), torch.cuda.stream(self._source_stream):
            yield

    def create_transfer(self) -> Transfer:
        return TorchTransfer(self._source_stream, self._device.copy_stream)


class TorchUpload(StagedUpload):
    """Sends one batch to a CUDA device, or copies it into one buffer on the CPU."""

    def __init__(self, device: TorchDevice, transfer: Transfer | None) -> None:
        super().__init__()
        self._device, self._transfer = device, transfer

    def check_dtypes(self, arrays: list[Array]) -> None:
        self._has_extension_dtype = False
        for dtype in {array.dtype for array in arrays}:
            if get_torch_dtype(dtype) is None:
                index = [array.dtype for array in arrays].index(dtype)
                raise AdapterError(f"PyTorch has no dtype for {dtype}", array_index=index)
            self._has_extension_dtype |= dtype.isbuiltin == 2

    def allocate_staging(self, size: int) -> Array:
        is_gpu = self._device.is_gpu
        self._staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
        buffer: Array = self._staging.numpy()
        return buffer

    def copy_staging(self, prefix_size: int) -> tuple[Any, Any]:
        if not isinstance(transfer := self._transfer, TorchTransfer):
            return self._copy_on_current_stream(prefix_size)
        with torch.cuda.stream(transfer.copy_stream):
            buffers = self._copy_on_current_stream(prefix_size)
        transfer.buffers = [buffer for buffer in buffers if buffer is not None]
        transfer.event = transfer.copy_stream.record_event()
        return buffers

    def _copy_on_current_stream(self, prefix_size: int) -> tuple[Any, Any]:
        buffer = self._staging.to(self._device.device, non_blocking=True)
        return buffer, buffer[:prefix_size].clone() if prefix_size else None

    def split_buffer(self, buffer: Any, arrays: list[Array], offsets: list[int]) -> list[Any]:
        # Unlike a view, a tensor from DLPack has its own storage object and version counter.
        capsules = make_capsules(TorchAllocation(buffer, self._device), arrays, offsets)
        tensors = list(map(torch.from_dlpack, capsules))
        if self._has_extension_dtype:
            for index, array in enumerate(arrays):
                if array.dtype.isbuiltin == 2:
                    tensors[index] = tensors[index].view(get_torch_dtype(array.dtype))
        return tensors


class TorchDevice(Device):
    """A `torch.device`. A batch goes to a device other than CUDA or the CPU field by field."""

    target = "torch"

    def __init__(self, device: Any) -> None:
        self.device, self.index, self.name = device, device.index, f"PyTorch device {device}"
        self.is_gpu = device.type == "cuda"

    @functools.cached_property
    def dlpack_device(self) -> tuple[int, int]:
        """The device type and index in DLPack's terms, which tell CUDA from ROCm."""
        device_type, index = torch.empty(0, device=self.device).__dlpack_device__()
        return int(device_type), index

    @functools.cached_property
    def copy_stream(self) -> Any:
        """One stream for all copies, because the allocator caches memory for each stream."""
        return torch.cuda.Stream(self.device)

    def start_upload(self, transfer: Any = None) -> tuple[ExportFunction, AllocateFunction | None]:
        if self.is_gpu or self.device.type == "cpu":
            upload = TorchUpload(self, transfer)
            return upload.export_arrays, upload.allocate_arrays
        return self._export_each_array, None

    def _export_each_array(
        self, arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None
    ) -> list[Any]:
        check_copy_allowed(copy)
        return [tensor.to(self.device) for tensor in export_arrays(arrays, owned, None)]

    def create_side_stream(self) -> SideStream:
        return TorchSideStream(self) if self.is_gpu else SideStream()

    def start_download(self, arrays: list[Any]) -> Callable[[], list[Any]]:
        copies = [
            array.to("cpu", non_blocking=self.is_gpu and array.layout is torch.strided)
            for array in arrays
        ]

        def finish_download() -> list[Any]:
            if not self.is_gpu:
                return copies
            torch.cuda.current_stream(self.device).synchronize()
            # Pinned memory is scarce, so the caller gets pageable memory to keep.
            return [copy.clone() for copy in copies]

        return finish_download

    def get_dtype(self, array: Any) -> np.dtype[Any] | None:
        is_plain = type(array) in (torch.Tensor, torch.nn.Parameter) and not array.is_nested
        if not is_plain or array.requires_grad or array.layout is not torch.strided:
            return None
        return get_numpy_dtype(array.dtype)

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return get_torch_dtype(dtype) is not None

    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        return array.movedim(source, destination)

    def copy_array(self, array: Any) -> Any:
        return array.clone()

    def cast_array(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.to(get_torch_dtype(dtype))

    def stack_arrays(self, arrays: list[Any], axis: int) -> Any:
        return torch.stack(arrays, axis).contiguous()

    def concatenate_arrays(self, arrays: list[Any], axis: int) -> Any:
        return torch.cat(arrays, axis).contiguous()

    def pad_arrays(
        self, arrays: list[Any], regions: list[Region], shape: tuple[int, ...], fill_value: Array
    ) -> Any:
        result = arrays[0].new_full(shape, fill_value.item())
        for array, region in zip(arrays, regions, strict=True):
            result[region] = array
        return result


@functools.cache
def _get_indexed_device(device: Any) -> TorchDevice:
    if device.type == "cuda" and device.index >= (count := _count_gpus()):
        raise DeviceError(f"there is no GPU {device.index}: PyTorch finds {count}", ())
    return TorchDevice(device)


def _count_gpus() -> int:
    if not torch.backends.cuda.is_built():
        raise DeviceError("there is no GPU: this build of PyTorch has no CUDA support", ())
    if not (count := torch.cuda.device_count()):
        raise DeviceError("there is no GPU: PyTorch is installed, but it finds none", ())
    return int(count)


def get_device(device: Any) -> TorchDevice:
    """Return the device for a `torch.device` or its name."""
    try:
        device = torch.device(device)
    except RuntimeError, TypeError:
        raise ArgumentError(f"device: PyTorch has no device {describe(device)}", ()) from None
    if device.type == "cuda" and device.index is None:
        if not torch.cuda.is_initialized():
            _count_gpus()
        device = torch.device("cuda", torch.cuda.current_device())
    return _get_indexed_device(device)


def find_device(tensor: Any) -> TorchDevice | None:
    """Return the device of `tensor`, or `None` for the CPU and for a tensor with no values."""
    return None if tensor.is_cpu or tensor.is_meta else _get_indexed_device(tensor.device)
