"""Arrays on a GPU, which are CuPy's. CuPy follows NumPy's protocols, so no op is written twice."""

import contextlib
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorconv.adapters import HOST_DEVICE as HOST
from tensorconv.adapters import get_device_name as get_device
from tensorconv.adapters.cupy_device import import_cupy
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import ConversionError, DeviceError

__all__ = [
    "HOST",
    "call_kernel",
    "copy_array",
    "get_device",
    "import_gpu_array",
    "is_on_gpu",
    "move_to_device",
    "run_on_device",
    "to_host",
    "use_device",
]

# For integers CuPy neither rejects a negative exponent, nor defines a shift by the full width.
_HOST_INTEGER_KERNELS = operator.pow, np.power, np.left_shift, np.right_shift
# CuPy wraps an index that is out of range, where NumPy raises.
_INDEXING_KERNELS = operator.getitem, np.take, np.take_along_axis
_GPU_DTYPES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")


def is_on_gpu(array: object) -> bool:
    """Return whether `array` is a CuPy array."""
    return type(array) is getattr(sys.modules.get("cupy"), "ndarray", None)


@contextlib.contextmanager
def _use_gpu(index: int) -> Iterator[None]:
    cuda = import_cupy(index).cuda
    with cuda.Device(index):
        yield
        # The next op may run on another stream, which would not wait for this one.
        cuda.get_current_stream().synchronize()


def use_device(device: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which CuPy computes on `device`. Its exit waits for the results."""
    return contextlib.nullcontext() if device == HOST else _use_gpu(int(device.partition(":")[2]))


def to_host(array: Any) -> Array:
    """Return an ndarray unchanged, or copy a CuPy array to the host."""
    return array if type(array) is np.ndarray else array.get()


def move_to_device(array: Any, device: str) -> Any:
    """Return a NumPy or CuPy `array` on `device`, with no copy if it is already there."""
    if get_device(array) == device:
        return array
    if device == HOST:
        return to_host(array)
    with use_device(device):
        if array.dtype.name not in _GPU_DTYPES:
            raise DeviceError(f"a GPU tensor cannot have dtype {array.dtype}; cast it first", ())
        return sys.modules["cupy"].array(to_host(array))


def copy_array(array: Any) -> Any:
    """Return a copy on the device of `array`. CuPy's own `copy` uses the current device."""
    with use_device(get_device(array)):
        return array.copy()


def _map_arrays(function: Any, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_map_arrays(function, item) for item in value])
    return function(value) if type(value) is np.ndarray or is_on_gpu(value) else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", "f") in "biu"


def call_kernel(device: str, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `kernel` on arrays on the current `device`, with NumPy's result or NumPy's error."""
    if device != HOST and args:
        is_indexing = any(kernel is other for other in _INDEXING_KERNELS)
        is_integer_kernel = any(kernel is other for other in _HOST_INTEGER_KERNELS)
        if is_indexing or (is_integer_kernel and all(map(_is_integer, args))):
            indices = _map_arrays(to_host, list(args[1:]))
            options = {name: _map_arrays(to_host, value) for name, value in kwargs.items()}
            if not is_indexing:
                result = kernel(_map_arrays(to_host, args[0]), *indices, **options)
                return move_to_device(np.asarray(result), device)
            if options.get("out") is None:
                kernel(np.empty(np.shape(args[0]), []), *indices, **options)  # Items of size 0.
    return kernel(*args, **kwargs)


def run_on_device(device: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `kernel` on `device`, after moving each array among its arguments there."""

    def move(value: Any) -> Any:
        return _map_arrays(lambda array: move_to_device(array, device), value)

    with use_device(device):
        options = {name: move(value) for name, value in kwargs.items()}
        return call_kernel(device, kernel, list(map(move, args)), options)


def import_gpu_array(value: Any, copy: bool) -> Any:
    """Return a CUDA array of any library as a CuPy array on the same GPU, or else `None`."""
    if not (device := get_device(value)).startswith("gpu:"):
        return None
    if getattr(value, "requires_grad", False):
        raise ConversionError("value: the tensor requires grad; call .detach() on it first", ())
    dtype_name = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
    if dtype_name not in _GPU_DTYPES:
        raise ConversionError(
            f"value: a GPU tensor cannot have dtype {dtype_name}; cast it first", ()
        )
    if hasattr(value, "resolve_neg"):  # DLPack would drop PyTorch's lazy sign.
        value = value.resolve_conj().resolve_neg()
    with use_device(device):
        cupy = sys.modules["cupy"]
        # DLPack waits only for the producer's current stream, which need not have written `value`.
        cupy.cuda.runtime.deviceSynchronize()
        array = value if is_on_gpu(value) else cupy.from_dlpack(value)
        return array.copy() if copy else array
