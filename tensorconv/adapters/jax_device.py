"""JAX's devices.

A JAX array cannot be a view of a buffer, so a batch goes to one `jax.device_put`, which stages the
arrays in JAX's own pinned memory and copies them on JAX's own stream.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorconv.adapters.base_device import AllocateFunction, Device, ExportFunction, Region
from tensorconv.adapters.jax import prepare_arrays
from tensorconv.adapters.results import Array
from tensorconv.errors import ArgumentError, DeviceError, describe

jax = importlib.import_module("jax")
jnp = jax.numpy


class JaxDevice(Device):
    """A `jax.Device`, or a `jax.sharding.Sharding` over several."""

    target = "jax"

    def __init__(self, device: Any) -> None:
        self._device, self.name = device, f"JAX device {device}"

    def start_upload(self, transfer: Any = None) -> tuple[ExportFunction, AllocateFunction | None]:
        return self._export_arrays, None

    def _export_arrays(
        self, arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None
    ) -> Any:
        return jax.device_put(prepare_arrays(arrays, owned, copy), self._device)

    def start_download(self, arrays: list[Any]) -> Callable[[], list[Any]]:
        for array in arrays:
            array.copy_to_host_async()
        return lambda: list(map(np.asarray, arrays))

    def get_dtype(self, array: Any) -> np.dtype[Any] | None:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return dtype.char not in "gG" and bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)

    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        return jnp.moveaxis(array, source, destination)

    def copy_array(self, array: Any) -> Any:
        return array

    def cast_array(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.astype(dtype)

    def stack_arrays(self, arrays: list[Any], axis: int) -> Any:
        return jnp.stack(arrays, axis)

    def concatenate_arrays(self, arrays: list[Any], axis: int) -> Any:
        return jnp.concatenate(arrays, axis)

    def pad_arrays(
        self, arrays: list[Any], regions: list[Region], shape: tuple[int, ...], fill_value: Array
    ) -> Any:
        result = jnp.full(shape, fill_value, device=self._device)
        for array, region in zip(arrays, regions, strict=True):
            result = result.at[region].set(array)
        return result


_get_cached_device = functools.lru_cache(maxsize=256)(JaxDevice)


def get_device(device: Any) -> JaxDevice:
    """Return the device for a `jax.Device`, a sharding, or a name such as `"cuda:0"`."""
    if isinstance(device, jax.Device | jax.sharding.Sharding):
        return _get_cached_device(device)
    platform, _, index = str(device).partition(":")
    if platform not in ("cpu", "cuda", "tpu") or not (index or "0").isdecimal():
        raise ArgumentError(f"device: JAX has no device {describe(device)}", ())
    backend, kind = ("gpu", "GPU") if platform == "cuda" else (platform, platform.upper())
    try:
        devices = jax.local_devices(backend=backend)
    except RuntimeError as error:
        raise DeviceError(f"there is no {kind}: JAX is installed, but finds none", ()) from error
    if int(index or 0) >= len(devices):
        raise DeviceError(f"there is no {kind} {index}: JAX finds {len(devices)}", ())
    return _get_cached_device(devices[int(index or 0)])


def find_device(array: Any) -> JaxDevice | None:
    """Return the device of `array`, or `None` for the CPU and for an array that was deleted."""
    if array.is_deleted():
        return None
    return (
        None if next(iter(array.devices())).platform == "cpu" else _get_cached_device(array.device)
    )
