"""Turning converted inputs into the arrays that a kernel receives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.signatures.attributes import canonicalize_dtype
from tensorconv.tensors import _eager as eager_core
from tensorconv.tensors import devices
from tensorconv.tensors.computing import get_common_device
from tensorconv.tensors.eager import EagerTensor


def get_input_device(api_name: str, inputs: Sequence[Any]) -> str:
    """Return the device of the eager tensors in `inputs`, or raise if they are on several."""
    return get_common_device(api_name, [item for item in inputs if type(item) is EagerTensor])


def prepare_kernel_input(value: Any, device: str = devices.HOST) -> Any:
    """Move an ndarray to `device`, and unwrap an eager tensor so that writes cannot reach it."""
    if type(value) is np.ndarray:
        return devices.move_to_device(value, device)
    if type(value) is not EagerTensor:
        return value
    if value.device != devices.HOST:
        return devices.copy_array(value._array)  # CuPy has no read-only arrays.
    if (dtype := canonicalize_dtype(value.dtype)) != value.dtype:
        return value._array.astype(dtype)
    return eager_core.make_readonly_view(value._array)
