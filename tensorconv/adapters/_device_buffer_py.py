"""The loops over the fields of a transfer buffer."""

import sys
from typing import Any

import numpy as np

from tensorconv.adapters.results import Array


def pack_arrays(buffer: Array, arrays: list[Array], offsets: list[int]) -> None:
    """Copy each of `arrays` in C order to its offset in the byte array `buffer`."""
    for array, offset in zip(arrays, offsets, strict=True):
        np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array


def make_capsules(allocation: Any, arrays: list[Array], offsets: list[int]) -> list[Any]:
    """Return a DLPack capsule for each array that was packed into a `TorchAllocation`.

    Each capsule keeps `allocation` alive. A dtype of `ml_dtypes` becomes the signed integer of the
    same size.
    """
    torch = sys.modules["torch"]
    buffer, capsules = allocation.make_alias(), []
    for array, offset in zip(arrays, offsets, strict=True):
        name = f"int{8 * array.itemsize}" if array.dtype.isbuiltin == 2 else array.dtype.name
        field = buffer[offset : offset + array.nbytes].view(getattr(torch, name))
        capsules.append(torch.utils.dlpack.to_dlpack(field.view(array.shape)))
    return capsules
