"""Shapes that may be partly unknown, and a shape with a dtype."""

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from tensorconv._array_types import LeafTuple
from tensorconv.conversion.dtypes import DType, as_dtype
from tensorconv.errors import ArgumentTypeError, ShapeError, describe

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Dims = tuple[int | None, ...] | None
"""A shape as a builtin tuple. `None` stands for an unknown size, or for an unknown rank."""

ShapeLike = Iterable[int | None] | int | None

_ALL = slice(None)


def as_dims(shape: Any) -> Dims:
    """Parse `shape`: a shape of any library, one integer, or `None`."""
    if isinstance(shape, TensorShape):
        return shape._dims
    if type(shape) is tuple or type(shape) is list:
        for size in (dims := tuple(shape)):
            if size is not None and (type(size) is not int or size < 0):
                break
        else:
            return dims
    if shape is None or getattr(shape, "ndims", 0) is None:
        return None
    if isinstance(shape, str | bytes | set | frozenset | dict):
        raise ArgumentTypeError(f"expected a shape, got {describe(shape)}", ())
    is_scalar = not hasattr(shape, "__iter__") or getattr(shape, "ndim", 1) == 0
    return tuple([_parse_size(size, shape) for size in ((shape,) if is_scalar else shape)])


def _parse_size(size: Any, shape: object) -> int | None:
    if size is None:
        return None
    try:
        number = operator.index(size)
    except TypeError:
        number = None
    if number is None or type(size) is bool:
        raise ArgumentTypeError(f"a shape holds integers or None, got {describe(shape)}", ())
    if number < 0:
        reason = "a size cannot be negative; None stands for an unknown one"
        raise ShapeError(f"{describe(shape)}: {reason}", ())
    return number


def are_compatible(first: Dims, second: Dims) -> bool:
    """Return whether one array could have both shapes."""
    if first is None or second is None or first == second:
        return True
    for left, right in zip(first, second):  # noqa: B905
        if left != right and left is not None and right is not None:
            return False
    return len(first) == len(second)


def merge_dims(first: Dims, second: Dims) -> Dims:
    """Return the sizes that are known in either of two compatible shapes."""
    if not are_compatible(first, second):
        raise ShapeError(f"the shapes {first} and {second} are not compatible", ())
    if first is None or second is None:
        return second if first is None else first
    return tuple([b if a is None else a for a, b in zip(first, second, strict=True)])


def count_elements(dims: Dims) -> int | None:
    """Return the number of elements, if it is known."""
    return None if dims is None or None in dims else math.prod(dims)  # type: ignore[arg-type]


class TensorShape(LeafTuple):
    """A shape whose sizes, or whose rank, may be unknown. It is a tuple, and a leaf for `nest`.

    >>> shape = tc.TensorShape([None, 3])
    >>> shape.merge_with([2, None]), shape == (None, 3), shape.is_fully_defined()
    (TensorShape([2, 3]), True, False)
    """

    __slots__ = ()
    __module__ = "tensorconv"

    def __new__(cls, dims: ShapeLike) -> TensorShape:
        return make_shape(as_dims(dims))

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorShape, (self._dims,)

    @property
    def _dims(self) -> Dims:
        return tuple.__getitem__(self, _ALL)

    @property
    def dims(self) -> list[int | None] | None:
        """The sizes, or `None` if the rank is unknown."""
        return None if self._dims is None else list(self._dims)

    @property
    def ndims(self) -> int | None:
        """The rank, or `None` if it is unknown."""
        return None if self._dims is None else len(self._dims)

    rank = ndims

    def as_list(self) -> list[int | None]:
        """Return the sizes, or raise if the rank is unknown."""
        return [*self]

    def num_elements(self) -> int | None:
        """Return the product of the sizes, or `None` if one is unknown."""
        return count_elements(self._dims)

    def is_fully_defined(self) -> bool:
        """Return whether every size is known."""
        return count_elements(self._dims) is not None

    def is_compatible_with(self, other: ShapeLike) -> bool:
        """Return whether one array could have both shapes."""
        right = other._dims if type(other) is TensorShape else as_dims(other)
        return are_compatible(self._dims, right)

    def merge_with(self, other: ShapeLike) -> TensorShape:
        """Return the sizes known here or in `other`, or raise if they are not compatible."""
        return make_shape(merge_dims(self._dims, as_dims(other)))

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return make_shape(item) if type(index) is slice else item

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorShape):
            return self._dims == other._dims
        return self._dims == tuple(other) if isinstance(other, tuple | list) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._dims)

    def __repr__(self) -> str:
        return f"TensorShape({self.dims})"

    def __str__(self) -> str:
        return "<unknown>" if self._dims is None else str(self._dims)


class _UnknownRank(TensorShape):
    """Its one item is not a size, so that code which reads the tuple directly fails."""

    __slots__ = ()
    _dims = None

    def _raise_unavailable(self, *args: object) -> NoReturn:
        raise ShapeError("the rank of this shape is unknown", ())

    __len__ = __iter__ = __add__ = __radd__ = __mul__ = __rmul__ = __contains__ = _raise_unavailable

    def __bool__(self) -> bool:
        return False

    def __getitem__(self, index: Any) -> Any:
        return self if isinstance(index, slice) else None


_UNKNOWN = tuple.__new__(_UnknownRank, ["unknown rank"])


def make_shape(dims: Dims) -> TensorShape:
    """Return the `TensorShape` for `dims`, without validating them."""
    return _UNKNOWN if dims is None else tuple.__new__(TensorShape, dims)


class TensorSpec:
    """The shape and the dtype of a tensor. It is immutable and hashable.

    >>> tc.TensorSpec([None, 3], "float32")
    TensorSpec(shape=(None, 3), dtype=float32)
    """

    __slots__ = ("_device", "_dtype", "_shape")
    __module__ = "tensorconv"

    def __init__(self, shape: ShapeLike, dtype: DTypeLike, *, device: str = "cpu") -> None:
        if dtype is None:
            raise ArgumentTypeError("a TensorSpec needs a dtype, got None", ())
        self._shape, self._device = TensorShape(shape), str(device)
        # A kernel that is compiled for a spec must see the byte order of its data.
        self._dtype: DType = dtype if getattr(dtype, "isnative", True) is False else as_dtype(dtype)  # type: ignore[assignment]

    @property
    def shape(self) -> TensorShape:
        """The shape."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The dtype."""
        return self._dtype

    @property
    def ndim(self) -> int | None:
        """The rank, or `None` if it is unknown."""
        return self._shape.ndims

    @property
    def device(self) -> str:
        """The device: `"cpu"`, or for example `"gpu:0"`."""
        return self._device

    def is_compatible_with(self, other: Any) -> bool:
        """Return whether a spec, a tensor or an array has this dtype and a compatible shape."""
        return bool(self._dtype == other.dtype) and self._shape.is_compatible_with(other.shape)

    def __getstate__(self) -> tuple[Dims, DType, str]:
        return self._shape._dims, self._dtype, self._device

    def __setstate__(self, state: tuple[Dims, DType, str]) -> None:
        dims, self._dtype, self._device = state
        self._shape = TensorShape(dims)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorSpec):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.__getstate__())

    def __repr__(self) -> str:
        device = "" if self._device == "cpu" else f", device={self._device!r}"
        return f"TensorSpec(shape={self._shape}, dtype={self._dtype}{device})"
