"""The GPUs of tensorconv's own tensors, which hold CuPy arrays."""

import functools
import importlib
from typing import Any

from tensorconv.adapters.cupy_device import CupyDevice, parse_gpu_index
from tensorconv.adapters.tensor import export_arrays


class TensorDevice(CupyDevice):
    """A GPU, for eager tensors."""

    target = "tensor"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.name = f"tensorconv device gpu:{index}"

    def wrap_array(self, array: Any) -> Any:
        return export_arrays([array], True, None)[0]

    def unwrap_array(self, value: Any) -> Any:
        return importlib.import_module("tensorconv.tensors.eager").as_array(value)


_get_indexed_device = functools.cache(TensorDevice)


def get_device(device: Any) -> TensorDevice:
    """Return the device for the name of a GPU."""
    return _get_indexed_device(parse_gpu_index(device))


def find_device(tensor: Any) -> TensorDevice | None:
    """Return the device of `tensor`, or `None` for the CPU."""
    kind, _, index = tensor.device.partition(":")
    return _get_indexed_device(int(index)) if kind == "gpu" else None
