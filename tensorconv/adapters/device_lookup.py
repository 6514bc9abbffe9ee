"""Finding the `Device` that the options `to` and `device` name, or that holds an array."""

import functools
import importlib
from typing import Any

import numpy as np

from tensorconv.adapters.base_device import Device
from tensorconv.errors import ArgumentError, describe

DEVICE_TARGETS = ("torch", "jax", "cupy", "tensor")

# By the package and the name of a class or of one of its bases.
_ARRAY_TARGETS = {
    ("torch", "Tensor"): "torch",
    ("jaxlib", "ArrayImpl"): "jax",
    ("cupy", "ndarray"): "cupy",
    ("tensorconv", "EagerTensor"): "tensor",
}


@functools.cache
def _import_device_module(target: str) -> Any:
    return importlib.import_module(f"tensorconv.adapters.{target}_device")


def is_host(device: Any) -> bool:
    """Return whether the option `device` names the CPU."""
    return str(device) in ("cpu", "cpu:0")


def get_device(target: str, device: Any) -> Device:
    """Return `device` of the library `target`. An integer and `"gpu:0"` both name `"cuda:0"`."""
    if type(device) is int:
        device = f"cuda:{device}"
    elif isinstance(device, str) and device.startswith("gpu"):
        device = f"cuda{device.removeprefix('gpu')}"
    result: Device = _import_device_module(target).get_device(device)
    return result


def select_device(to: Any, device: Any) -> Device | None:
    """Return the device that the options name, or `None` if the host's exporter serves them."""
    if to not in ("jax", "cupy") and is_host(device):
        return None
    if to not in DEVICE_TARGETS:
        requirement = f"to must be one of {list(DEVICE_TARGETS)} for device={describe(device)}"
        raise ArgumentError(f"{requirement}, got {describe(to)}", ())
    return get_device(to, device)


def find_target(cls: type) -> str | None:
    """Return the `to` name of the library whose arrays have class `cls`, if it has devices."""
    is_candidate = cls is not np.ndarray and hasattr(cls, "__dlpack_device__")
    return _search_bases(cls) if is_candidate else None


@functools.lru_cache(maxsize=16)
def _search_bases(cls: type) -> str | None:
    for base in cls.__mro__:
        if target := _ARRAY_TARGETS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return target
    return None


def find_device(value: Any) -> Device | None:
    """Return the device of `value`, or `None` unless it is an array outside the host's memory."""
    if (target := find_target(type(value))) is None:
        return None
    result: Device | None = _import_device_module(target).find_device(value)
    return result


def download_arrays(values: list[Any], devices: list[Device | None]) -> list[Any]:
    """Return `values`, with a copy on the host for each value that has an entry in `devices`.

    All copies start before the first wait, and there is one wait per device.
    """
    indices_by_device: dict[Device, list[int]] = {}
    for index, device in enumerate(devices):
        if device is not None:
            indices_by_device.setdefault(device, []).append(index)
    downloads = [
        (indices, device.start_download([values[index] for index in indices]))
        for device, indices in indices_by_device.items()
    ]
    results = values.copy()
    for indices, finish_download in downloads:
        for index, result in zip(indices, finish_download(), strict=True):
            results[index] = result
    return results
