"""The storage of an eager tensor, and the fast paths of its ops and of `convert_to_tensor`."""

import enum
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.context import OBSERVERS
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.tensors import devices
from tensorconv.tensors.shapes import TensorShape, make_shape

TENSOR_LIKES: list[type] = []
"""The classes for which `is_tensor` is true."""

VARIABLE_LOCKS: list[Any] = []
"""The locks that make assignments atomic. A variable uses the one that its address selects."""

_NUMBER_TYPES = frozenset([bool, int, float, complex])
_tensor_class: Any = None
_convert_fallback: Any = None


class CallForm(enum.IntEnum):
    """How a method from `make_method` passes its arguments to its function."""

    OPERATOR = 0  # All are operands.
    REFLECTED = 1  # Both are operands, in reverse order.
    METHOD = 2  # Only the first is an operand, because a later array could be `out`.
    UFUNC = 3  # `__array_ufunc__`: the function is among the arguments.
    FUNCTION = 4  # `__array_function__`: the function maps NumPy's to (callable, operand count).
    ASSIGNMENT = 5  # The function combines a variable's value with the argument, or is `None`.


def _reset_locks() -> None:
    """Create new locks: in a forked child, the thread that held one no longer exists."""
    VARIABLE_LOCKS[:] = [threading.RLock() for _ in range(61)]


_reset_locks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


class TensorStorage:
    """Holds an array that is never written, and never exposed."""

    __slots__ = ("_array",)
    _array: Any

    @property
    def _dims(self) -> tuple[int, ...]:
        return self._array.shape  # type: ignore[no-any-return]

    @property
    def shape(self) -> TensorShape:
        """The shape."""
        return make_shape(self._array.shape)

    @property
    def dtype(self) -> DType:
        """The dtype."""
        return self._array.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The rank."""
        return len(self._dims)


def bind_classes(tensor_type: type, variable_type: type, fallback: Any) -> None:
    """Supply the classes that are built on this module, and the complete `convert_to_tensor`."""
    global _tensor_class, _convert_fallback
    _tensor_class, _convert_fallback = tensor_type, fallback


def wrap_array(array: Any) -> Any:
    """Return an eager tensor around `array`, which no other code may write."""
    tensor = object.__new__(_tensor_class)
    tensor._array = array
    return tensor


def make_storable(result: Any) -> Any:
    """Return a result of NumPy as an array that a tensor can hold."""
    is_array = type(result) is np.ndarray and result.dtype.kind != "O"
    return result if is_array or devices.is_on_gpu(result) else asarray(result, copy=True)


def wrap_result(result: Any) -> Any:
    """Return the tensor for a result of NumPy that no other code references, or a tuple of them."""
    if type(result) is tuple:
        return tuple(map(wrap_result, result))
    return wrap_array(make_storable(result))


class _ReadOnlyBase:
    """The base of a view. NumPy finds no way through it to make the view writable."""

    def __init__(self, array: Array) -> None:
        interface = array.view((np.void, array.itemsize)).__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], True)}
        self._array = array


def make_readonly_view(array: Array) -> Array:
    """Return a view of `array` that cannot be made writable, or else a read-only copy."""
    if array.dtype.hasobject or not array.nbytes:
        array = array.copy()
        array.flags.writeable = False
        return array
    return np.asarray(_ReadOnlyBase(array)).view(array.dtype)


def get_variable_lock(variable: object) -> Any:
    """Return the lock that assignments to `variable` hold."""
    return VARIABLE_LOCKS[id(variable) % len(VARIABLE_LOCKS)]


def make_method(function: Any, fallback: Callable[..., Any], form: CallForm) -> Any:
    """Return a method that calls `function` on host tensors and numbers, and otherwise `fallback`.

    The pure core has this fast path only for operators.
    """

    @functools.wraps(fallback)
    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs or OBSERVERS.get():
            return fallback(*args, **kwargs)
        operands = []
        for value in reversed(args) if form is CallForm.REFLECTED else args:
            if type(value) is _tensor_class and type(value._array) is np.ndarray:
                operands.append(value._array)
            elif type(value) in _NUMBER_TYPES:
                operands.append(value)
            else:
                return fallback(*args)
        return wrap_result(function(*operands))

    return method if form in (CallForm.OPERATOR, CallForm.REFLECTED) else fallback


def is_tensor(x: object) -> bool:
    """Return whether `x` is a tensor, a variable, or of a class given to `register_tensor_like`.

    >>> tc.is_tensor(tc.constant(1)), tc.is_tensor(np.ones(2))
    (True, False)
    """
    # Unlike isinstance, this sees only the class that a traced array presents.
    return issubclass(x.__class__, tuple(TENSOR_LIKES))


def convert_to_tensor(
    value: Any,
    dtype: object = None,
    name: str | None = None,
    preferred_dtype: object = None,
    as_ref: bool = False,
) -> Any:
    """Return a tensor that holds the same values as `value`, under the rules of `asarray`.

    A tensor is returned unchanged, and is never cast. In graph mode data becomes a constant, and a
    list that holds symbolic tensors is stacked.

    Args:
        value: Anything that `asarray` takes, a tensor or a variable.
        dtype: The dtype of the result.
        name: The name of the op, if one is created.
        preferred_dtype: The dtype to use if `dtype` is `None` and it can represent the values.
        as_ref: Whether a variable is returned itself, and not as a snapshot.

    >>> tc.convert_to_tensor([1, 2], "float32")
    EagerTensor([1., 2.], dtype=float32)
    """
    return _convert_fallback(value, dtype, name, preferred_dtype, as_ref)
