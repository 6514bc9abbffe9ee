"""The adapter and the exporter for PyTorch."""

import ctypes
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.adapters.results import (
    Adapter,
    AdapterError,
    Array,
    apply_null_mask,
    view_memory,
)
from tensorconv.errors import type_name

NUMPY_DTYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
"""The dtypes that PyTorch and NumPy both have, under the same names."""

HANDLE_OFFSET = object.__basicsize__
"""The expected offset of the C++ tensor in a `torch.Tensor`. The compiled core verifies it."""


@functools.cache
def get_numpy_dtype(torch_dtype: Any) -> np.dtype[Any] | None:
    """Return the dtype of NumPy or `ml_dtypes` that has the encoding of `torch_dtype`, if any."""
    name = str(torch_dtype).removeprefix("torch.")
    if name in NUMPY_DTYPE_NAMES:
        return np.dtype(name)
    if not torch_dtype.is_floating_point:
        return None
    try:
        scalar_type: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    except AttributeError, ImportError:
        return None
    return np.dtype(scalar_type)


@functools.cache
def get_torch_dtype(dtype: np.dtype[Any]) -> Any:
    """Return the PyTorch dtype that has the encoding of `dtype`, or `None` if there is none."""
    is_small_float = dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name
    if dtype.isnative and (is_small_float or dtype.name in NUMPY_DTYPE_NAMES):
        return getattr(sys.modules["torch"], dtype.name, None)
    return None


def _has_own_storage(cls: Any) -> bool:
    """Return whether the tensors of `cls` store their values, as opposed to wrapping others."""
    return cls.__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__


def is_plain_tensor_type(cls: Any) -> bool:
    """Return whether the storage of a tensor of `cls` holds its values."""
    lazy_base = sys.modules["torch"].nn.parameter.UninitializedTensorMixin
    return _has_own_storage(cls) and not issubclass(cls, lazy_base)


def overrides_functions(cls: type) -> bool:
    """Return whether an attribute of a tensor of `cls` may run Python code."""
    return cls not in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)


def _unwrap_subclass(tensor: Any) -> Any:
    """Return `tensor` as a `torch.Tensor`, whose methods run no `__torch_function__`."""
    base = sys.modules["torch"].Tensor
    return tensor if type(tensor) is base else base.as_subclass(tensor, base)


def _read_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        raise AdapterError("the tensor requires grad; call .detach() on it first")
    if tensor.layout is not torch.strided and not tensor.is_nested:
        raise AdapterError("the tensor is sparse or opaque; call .to_dense() on it first")
    if not tensor.is_cpu:
        raise AdapterError(
            f"the tensor is on device {tensor.device}; call .cpu() on it first, "
            'or pass device="cpu" to convert'
        )
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        raise AdapterError("the tensor is quantized; call .dequantize() on it first")
    if not _has_own_storage(type(tensor)):
        raise AdapterError(
            f"a {type_name(tensor)} does not store its values; convert it to a plain tensor first"
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise AdapterError("the tensor is not initialized; run its module once first")
    _check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = _unwrap_subclass(tensor).resolve_conj().resolve_neg()
    if (dtype := get_numpy_dtype(tensor.dtype)) is None:
        if not tensor.is_floating_point() and not tensor.is_complex():
            raise AdapterError(f"NumPy has no dtype for {tensor.dtype}")
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        dtype = get_numpy_dtype(tensor.dtype)
    return _view_tensor(tensor, dtype)


def _check_storage(tensor: Any) -> None:
    """Raise unless the storage covers every element. PyTorch reads out of bounds otherwise."""
    try:
        address, storage_size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except NotImplementedError, RuntimeError:
        raise AdapterError(
            "the Tensor has no storage, as inside torch.vmap or another function transform; "
            "convert it outside the transform"
        ) from None
    if not tensor.numel():
        return
    offset, itemsize = tensor.storage_offset(), tensor.itemsize
    extent = sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if address <= offset * itemsize or (offset + extent + 1) * itemsize > storage_size:
        raise AdapterError(
            "the tensor has no memory for its elements; its storage was freed or resized"
        )


def _view_tensor(tensor: Any, dtype: Any) -> Array:
    # `Tensor.numpy` would make the storage non-resizable for good.
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    storage = tensor.untyped_storage()
    return view_memory(tensor.data_ptr(), dtype, tuple(tensor.shape), storage, strides, True)


def _retain_memory(tensor: Any) -> None:
    """Make the storage non-resizable, which is a side effect of `Tensor.numpy`."""
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return  # The result of `_read_tensor` is a list or a copy.
    if (dtype := get_numpy_dtype(tensor.dtype)) is None:
        return
    if dtype.isbuiltin != 1:
        tensor = tensor.view(dtype=getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    if type(tensor.numpy().base).__name__ == "FakeTensor":
        raise AdapterError("FakeTensorMode hides the tensor's values; convert it outside the mode")


def _read_masked_tensor(tensor: Any) -> Any:
    if tensor.requires_grad:
        raise AdapterError("the tensor requires grad; call .detach() on it first")
    values = _read_tensor(tensor.get_data()).copy()
    return apply_null_mask(values, np.asarray(~_read_tensor(tensor.get_mask())))


def _reject_fake_tensor(tensor: Any) -> Any:
    raise AdapterError("a FakeTensor has no values; convert a real tensor, outside FakeTensorMode")


def _increment_version(tensor: Any) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def load_shim(function_names: Sequence[str]) -> tuple[list[int], int, dict[int, str]] | None:
    """Resolve functions of PyTorch's stable C interface, for the compiled core.

    Returns:
        The addresses of `function_names`, the code of the CPU, and the dtype name for each dtype
        code. It is `None` if this release lacks one of the functions.
    """
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = [getattr(library, name) for name in function_names]
        return (
            [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions],
            library.aoti_torch_device_type_cpu(),
            {
                getattr(library, f"aoti_torch_dtype_{name}")(): name
                for name in (*NUMPY_DTYPE_NAMES, "bfloat16")
            },
        )
    except AttributeError, OSError:
        return None


def export_arrays(
    arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None
) -> list[Any]:
    """Return `arrays` as tensors. A tensor shares the array's memory if that is safe."""
    from_numpy = sys.modules["torch"].from_numpy
    torch_dtypes = [get_torch_dtype(array.dtype) for array in arrays]
    if None in torch_dtypes:
        index = torch_dtypes.index(None)
        raise AdapterError(f"PyTorch has no dtype for {arrays[index].dtype}", array_index=index)
    tensors = []
    for index, array in enumerate(arrays):
        if not _can_share(array):
            if copy is False:
                reason = "copy=False, but PyTorch cannot share read-only memory or these strides"
                raise AdapterError(reason, array_index=index)
            array = array.copy()
        dtype = array.dtype
        if dtype.isbuiltin == 2:
            tensors.append(from_numpy(array.view(f"i{dtype.itemsize}")).view(torch_dtypes[index]))
        else:  # `from_numpy` rejects `long long` where it is a second 64-bit type.
            tensors.append(from_numpy(array.view(dtype.str) if dtype.char in "qQ" else array))
    return tensors


def _can_share(array: Array) -> bool:
    # A tensor is always writable, and each of its strides is a positive multiple of the item size.
    flags, itemsize = array.flags, array.itemsize
    if not (flags.writeable and flags.aligned):
        return False
    return all(step > 0 and not step % itemsize for step in array.strides)


TENSOR_ADAPTER = Adapter(
    _read_tensor, retain_memory=_retain_memory, mark_modified=_increment_version
)
ADAPTERS = {
    "FakeTensor": Adapter(_reject_fake_tensor),
    "MaskedTensor": Adapter(_read_masked_tensor),
    "Tensor": TENSOR_ADAPTER,
}
