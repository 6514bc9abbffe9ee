"""The base classes of tensors and variables."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tensorconv._array_types import Convertible
from tensorconv.conversion.dtypes import DType
from tensorconv.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ConversionError,
    SymbolicError,
    describe,
)
from tensorconv.tensors.shapes import Dims, TensorShape, count_elements, make_shape
from tensorconv.tensors.tables import OPERATORS


def check_dtype(dtype: DType, requested_dtype: DType | None, noun: str = "tensor") -> None:
    """Raise if a tensor of `dtype` is converted to another dtype, since tensors are never cast."""
    if requested_dtype is not None and dtype != requested_dtype:
        reason = f"the {noun} has dtype {dtype}, but {requested_dtype} was requested"
        raise ConversionError(f"{reason}; use astype to cast it", ())


class Operand(Convertible):
    """A tensor or a variable: an operand of NumPy's functions.

    `dispatch.install_members` adds its operators and methods.
    """

    __slots__ = ()
    __array_priority__ = 100
    __hash__ = object.__hash__

    if TYPE_CHECKING:

        @property
        def _dims(self) -> Dims: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def device(self) -> str: ...
        def item(self) -> Any: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
        def _binary(self, other: Any, /) -> Tensor: ...
        def _unary(self) -> Tensor: ...
        def _method(self, *args: Any, **kwargs: Any) -> Tensor: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rpow__ = _binary
        __rmatmul__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]
        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        all = any = argmax = argmin = max = mean = min = prod = std = sum = var = _method
        cumprod = cumsum = diagonal = dot = ravel = repeat = round = squeeze = swapaxes = _method
        take = trace = astype = flatten = conj = conjugate = copy = clip = _method
        reshape = transpose = argsort = nonzero = _method
        T: Tensor
        mT: Tensor
        real: Tensor
        imag: Tensor

    @property
    def shape(self) -> TensorShape:
        """The shape. That of a symbolic tensor may be partly unknown."""
        return make_shape(self._dims)

    def get_shape(self) -> TensorShape:
        """Return `shape`."""
        return self.shape

    @property
    def ndim(self) -> int | None:
        """The rank, or `None` if it is unknown."""
        return None if self._dims is None else len(self._dims)

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` if it is unknown."""
        return count_elements(self._dims)

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int | None:
        """The number of bytes in all the elements, or `None` if it is unknown."""
        return None if (size := self.size) is None else size * self.itemsize

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """Return `numpy`, whose functions accept tensors, as the array API namespace."""
        return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]

    def __round__(self, ndigits: int | None = None) -> Any:
        # As for a NumPy scalar: without digits the result is a Python int.
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __len__(self) -> int:
        if self._dims == ():
            raise ArgumentTypeError("a scalar tensor has no len()", ())
        if self._dims is None or self._dims[0] is None:
            raise SymbolicError(f"len() of a tensor of shape {self.shape} is not known", ())
        return self._dims[0]

    def __setitem__(self, index: object, value: object) -> None:
        reason = "a tensor cannot be written to; build a new one with np.where or np.concatenate"
        raise ArgumentTypeError(f"{reason}, or assign to a Variable", ())


class Tensor(Operand):
    """The base of eager and symbolic tensors.

    A tensor has Python's operators and the usual methods of an ndarray, and NumPy's functions take
    it. It hashes by identity, and `==` is elementwise.

    Attributes:
        OVERLOADABLE_OPERATORS: The names that `override_operator` takes.

    >>> x = tc.constant([1.0, 4.0])
    >>> np.sqrt(x) + x.sum()
    EagerTensor([6., 7.], dtype=float64)
    """

    __slots__ = ()
    __module__ = "tensorconv"

    OVERLOADABLE_OPERATORS: ClassVar[frozenset[str]] = OPERATORS

    @classmethod
    def override_operator(cls, name: str, fn: Callable[..., Any]) -> None:
        """Set the operator `name`, such as `"__add__"`, of a subclass to `fn`, at most once."""
        if cls.__module__ == "tensorconv":
            reason = f"{cls.__name__} is defined by tensorconv; override operators on a subclass"
        elif name not in OPERATORS:
            reason = f"{describe(name)} is not one of Tensor.OVERLOADABLE_OPERATORS"
        elif name in vars(cls):
            reason = f"{cls.__name__} already overrides {name}"
        elif not callable(fn):
            raise ArgumentTypeError(f"fn must be callable, got {describe(fn)}", ())
        else:
            setattr(cls, name, lambda self, *operands: fn(self, *operands))
            return
        raise ArgumentValueError(reason, ())
