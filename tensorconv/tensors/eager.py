"""The tensor that has a value."""

import operator
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv.adapters import AdapterError
from tensorconv.conversion import asarray
from tensorconv.conversion.dtypes import Array, as_dtype
from tensorconv.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    EagerError,
    ExportError,
)
from tensorconv.tensors import _eager, devices
from tensorconv.tensors.base import Tensor, check_dtype
from tensorconv.tensors.observing import notify_observers
from tensorconv.tensors.shapes import TensorShape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def as_array(value: Any) -> Any:
    """Convert `value` to an array, with no copy if it is one. A GPU array stays on its GPU."""
    if type(value) is EagerTensor and devices.is_on_gpu(value._array):
        return devices.copy_array(value._array)
    array = devices.import_gpu_array(value, copy=False)
    return asarray(value) if array is None else array


def copy_to_array(value: Any, dtype: Any = None, preferred_dtype: Any = None) -> Any:
    """Convert `value` to a new array. A GPU array stays on its GPU."""
    array = devices.import_gpu_array(value, copy=True)
    if array is None:
        return asarray(value, dtype, preferred_dtype=preferred_dtype, copy=True)
    target_dtype = preferred_dtype if dtype is None else dtype
    if target_dtype is None or array.dtype == as_dtype(target_dtype):
        return array
    # The checked cast exists only on the host.
    cast = asarray(array.get(), dtype, preferred_dtype=preferred_dtype)
    return devices.move_to_device(cast, devices.get_device(array))


def _make_unavailable_property(name: str) -> Any:
    def raise_error(self: object) -> None:
        raise EagerError(f"an eager tensor has no {name}: it is not part of a graph", ())

    return property(raise_error, doc="Only a symbolic tensor has this.")


class EagerTensor(_eager.TensorStorage, Tensor):
    """An immutable value. Nothing can write to it, and it shares no memory that can change.

    >>> source = np.array([1, 2])
    >>> tensor = tc.EagerTensor(source)
    >>> source[0] = 9
    >>> tensor.numpy()
    array([1, 2])
    """

    __slots__ = ("__weakref__",)
    __module__ = "tensorconv"

    def __new__(cls, value: Any, dtype: DTypeLike | None = None) -> EagerTensor:
        if isinstance(value, EagerTensor):
            check_dtype(value.dtype, None if dtype is None else as_dtype(dtype))
            return value
        tensor: EagerTensor = _eager.wrap_array(copy_to_array(value, dtype))
        return tensor

    def __init_subclass__(cls) -> None:
        raise ArgumentTypeError("EagerTensor cannot be subclassed; subclass Tensor", ())

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, since protocol 5 hands out the buffer itself. A GPU tensor loads on the host.
        return EagerTensor, (np.array(self.numpy()),)

    def __copy__(self) -> EagerTensor:
        return self

    def __deepcopy__(self, memo: object) -> EagerTensor:
        return self

    if TYPE_CHECKING:

        @property
        def shape(self) -> TensorShape: ...

    @property
    def device(self) -> str:
        """`"cpu"`, or for example `"gpu:0"`."""
        return devices.get_device(self._array)

    op = _make_unavailable_property("op")
    graph = _make_unavailable_property("graph")
    name = _make_unavailable_property("name")
    value_index = _make_unavailable_property("value_index")
    consumers = _make_unavailable_property("consumers")
    set_shape = _make_unavailable_property("set_shape")
    eval = _make_unavailable_property("eval")

    def numpy(self) -> Array:
        """Return a read-only copy of the values, on the host."""
        # Not a view: `torch.from_numpy` and `ufunc.at` write through read-only memory.
        is_on_host = type(self._array) is np.ndarray
        return _eager.make_readonly_view(
            self._array.copy("K") if is_on_host else self.as_cpu_tensor()._array
        )

    def to_device(self, device: str, /, *, stream: None = None) -> EagerTensor:
        """Return the same values on `device`, which is `"cpu"` or, for example, `"gpu:0"`."""
        if not re.fullmatch(r"cpu|gpu:\d+", str(device)) or stream is not None:
            reason = (
                f"device must be 'cpu' or 'gpu:N' and stream None, got {device!r} and {stream!r}"
            )
            raise ArgumentValueError(reason, ())
        return self._move_to(device)

    def as_cpu_tensor(self) -> EagerTensor:
        """Return the same values on the host."""
        return self._move_to(devices.HOST)

    def as_gpu_tensor(self, gpu_index: int = 0) -> EagerTensor:
        """Return the same values on a GPU. It needs CuPy."""
        return self._move_to(f"gpu:{operator.index(gpu_index)}")

    def _move_to(self, device: str) -> EagerTensor:
        if device == self.device:
            return self
        tensor: EagerTensor = _eager.wrap_array(devices.move_to_device(self._array, device))
        notify_observers("copy_to_" + device.partition(":")[0], (self,), tensor)
        return tensor

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ExportError("copy=False, but a tensor is exported only as a copy", ())
        if copy and type(self._array) is np.ndarray:
            return np.array(self._array, dtype)
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        # PyTorch ignores DLPack's read-only flag, so every consumer gets a copy.
        if options.pop("copy", None) is False:
            raise ExportError("copy=False, but a tensor is exported only as a copy", ())
        requested = {name: value for name, value in options.items() if value is not None}
        return devices.copy_array(self._array).__dlpack__(**requested)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()  # type: ignore[no-any-return]

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return sys.modules["tensorflow"].constant(asarray(self, dtype, copy=True))

    def tolist(self) -> Any:
        """Return the values as nested lists of Python numbers or strings."""
        return self._array.tolist()

    def item(self, *index: int) -> Any:
        """Return one value as a Python number or text."""
        return self._array.item(*index)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __bool__(self) -> bool:
        if self._dims != () or self.dtype != bool:
            actual = f"this one has shape {self.shape} and dtype {self.dtype}"
            hint = "compare it, or use any() or all()"
            raise ArgumentValueError(
                f"only a scalar bool tensor is true or false: {actual}; {hint}", ()
            )
        return bool(self._array)

    def _get_scalar(self) -> Any:
        if self._dims != ():
            reason = f"only a scalar tensor is a Python number, and this has shape {self.shape}"
            raise ArgumentTypeError(reason, ())
        return self._array.item()

    def __float__(self) -> float:
        return float(self._get_scalar())

    def __int__(self) -> int:
        return int(self._get_scalar())

    def __complex__(self) -> complex:
        return complex(self._get_scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise ArgumentTypeError(f"a tensor of dtype {self.dtype} is not an index", ())
        return int(self._get_scalar())

    def __format__(self, spec: str) -> str:
        return format(self._get_scalar(), spec) if spec else str(self)

    def __str__(self) -> str:
        # NumPy fills a text array from a list of scalars by calling str() on each.
        is_text = self._dims == () and self.dtype.kind in "TU"
        return str(self._get_scalar()) if is_text else repr(self)

    def __repr__(self) -> str:
        return self._format_values("EagerTensor")

    def _format_values(self, name: str) -> str:
        array = devices.to_host(self._array)
        values = np.array2string(array, separator=", ", prefix=f"{name}(")
        shape = f", shape={array.shape}" * ("..." in values or not array.size)
        device = f", device={self.device!r}" * (self.device != devices.HOST)
        return f"{name}({values}{shape}, dtype={self.dtype}{device})"


def export_arrays(
    arrays: Sequence[Any], owned: Sequence[bool], copy: bool | None
) -> list[EagerTensor]:
    """Implement `to="tensor"`. `owned` says which of `arrays` no other code references."""
    if copy is False and arrays:
        reason = "copy=False, but a tensor must not share memory that can change"
        raise AdapterError(reason, array_index=0)
    pairs = zip(arrays, owned, strict=True)
    return [_eager.wrap_array(array if is_owned else array.copy()) for array, is_owned in pairs]
