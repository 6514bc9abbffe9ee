"""Ops on eager tensors: NumPy runs on their arrays, and its results become tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.dtypes import MAX_RANK
from tensorconv.errors import ArgumentTypeError, ConversionError, DeviceError, type_name
from tensorconv.tensors import _eager, devices
from tensorconv.tensors.base import Operand
from tensorconv.tensors.conversion import find_operands, is_array_like
from tensorconv.tensors.eager import EagerTensor, as_array
from tensorconv.tensors.numpy_functions import WRITERS, list_targets
from tensorconv.tensors.observing import notify_observers
from tensorconv.tensors.shape_functions import LIST_PARAMETERS, OP_SPECS


class _EagerCall:
    """The arrays that go into one call of NumPy."""

    def __init__(self, name: str, device: str, may_write: bool) -> None:
        self.name, self.device, self.may_write = name, device, may_write
        self.external_arrays: list[Any] = []  # Other code may write these later.
        self.inputs: list[Any] = []
        self.has_callback = False  # A callback may return an array that other code holds.

    def unwrap_argument(self, value: Any, depth: int = 0) -> Any:
        """Replace each tensor in `value` by a read-only view."""
        if isinstance(value, Operand):
            tensor = value._value if value._is_variable else value  # type: ignore[attr-defined]
            if type(tensor) is not EagerTensor:
                raise ArgumentTypeError(f"{self.name}: a {type_name(value)} has no value", ())
            self.inputs.append(value)
            if type(tensor._array) is np.ndarray:
                return _eager.make_readonly_view(tensor._array)
            # CuPy has no read-only arrays.
            return tensor._array.copy() if self.may_write else tensor._array
        if type(value) in (list, tuple) or (
            isinstance(value, list | tuple) and find_operands(value)
        ):
            if depth > MAX_RANK:
                raise ConversionError(f"{self.name}: an argument is nested too deep", ())
            items = [self.unwrap_argument(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if not isinstance(value, np.generic) and is_array_like(value):
            self.inputs.append(value)
            # It may be an `out`, which a conversion could replace with a copy.
            is_ndarray = type(value) is np.ndarray and value.dtype.kind != "O"
            value = devices.move_to_device(value if is_ndarray else as_array(value), self.device)
            self.external_arrays.append(value)
        elif callable(value) and not isinstance(value, type):
            self.has_callback = True
        return value

    def is_shared(self, result: Any) -> bool:
        """Return whether other code may reference the memory of `result`."""
        return self.has_callback or any(
            result is other or (result.base is not None and np.may_share_memory(result, other))
            for other in self.external_arrays
        )

    def wrap_arrays(self, result: Any) -> Any:
        """Replace each array in `result` by a tensor."""
        if isinstance(result, np.ndarray) or devices.is_on_gpu(result):
            return _eager.wrap_result(result.copy() if self.is_shared(result) else result)
        if isinstance(result, tuple | list):
            items = [self.wrap_arrays(item) for item in result]
            return getattr(result, "_make", type(result))(items)
        return _eager.wrap_result(result) if isinstance(result, np.generic) else result


def get_common_device(name: str, operands: Sequence[Any]) -> str:
    """Return the device of `operands`, or raise if they are on more than one."""
    device_names = sorted({operand.device for operand in operands}) or [devices.HOST]
    if len(device_names) > 1:
        hint = "move one with as_cpu_tensor() or as_gpu_tensor()"
        raise DeviceError(
            f"{name}: its tensors are on {device_names[0]} and {device_names[1]}; {hint}", ()
        )
    return str(device_names[0])


def _convert_sequences(
    operands: tuple[str, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Convert each sequence among the `operands` to an array, since CuPy accepts no lists."""

    def convert(parameter: str | None, value: Any) -> Any:
        if parameter in LIST_PARAMETERS:
            return [convert(None, item) for item in value]
        return asarray(value) if isinstance(value, list | tuple | range) else value

    values = [*map(convert, operands, args, strict=False), *args[len(operands) :]]
    return values, {key: convert(key, v) if key in operands else v for key, v in kwargs.items()}


def compute_eagerly(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    operands: Sequence[Operand],
    is_operator: bool,
) -> Any:
    """Call a NumPy `function` on eager values. An operator's results are always tensors."""
    out = kwargs.get("out")
    writes = name.rpartition(".")[2] in WRITERS
    for target in list_targets(writes, args, kwargs):
        if isinstance(target, Operand):
            target[...] = None  # Raises the error for a write to a tensor.
    device = get_common_device(name, operands)
    call = _EagerCall(name, device, not is_operator and function not in OP_SPECS)
    if device != devices.HOST and function in OP_SPECS:
        args, kwargs = _convert_sequences(OP_SPECS[function].operands, args, kwargs)
    with devices.use_device(device):
        values = [
            value if writes and not i else call.unwrap_argument(value)
            for i, value in enumerate(args)
        ]
        options = {key: v if key == "out" else call.unwrap_argument(v) for key, v in kwargs.items()}
        result = devices.call_kernel(device, function, values, options)
        if out is None:
            result = call.wrap_arrays(result)
    # NumPy gives one element of text as a string, where a graph has a tensor.
    if isinstance(result, str | bytes | bool) and (is_operator or function in OP_SPECS):
        result = _eager.wrap_result(result)
    inputs = tuple(args) if is_operator else tuple(call.inputs)
    notify_observers(name, inputs, result)
    return result
