"""Promotion of one value to an array."""

import contextlib
import enum
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tensorconv import adapters
from tensorconv.conversion._builder_py import ConversionRequest, assemble_array
from tensorconv.conversion._reader_py import Region, ValueReader
from tensorconv.conversion._sources_py import SourceCache
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.conversion.dtypes import (
    BYTES,
    CORE_DTYPES,
    TEXT,
    Array,
    DType,
    Shape,
    as_dtype,
    get_dtype_kind,
    is_same_dtype,
    is_unitless_time_dtype,
)
from tensorconv.errors import ArgumentError, ConversionError, describe

_VALUE_LOCATION = ErrorLocation("value")
_MAX_SNAPSHOT_LENGTH = 1 << 16
_DTYPES_BY_TYPE: dict[type, DType] = {
    **{cls: np.dtype(cls) for cls in (bool, int, float, complex)},
    **{dtype.type: dtype for dtype in CORE_DTYPES},
    str: TEXT,
    bytes: BYTES,
}


def _accepts_dtype(source_dtype: DType, dtype: DType | None, float_dtype: DType | None) -> bool:
    """Return whether values of `source_dtype` need no cast for `dtype` and `float_dtype`."""
    if dtype is None and float_dtype is not None and get_dtype_kind(source_dtype) == "f":
        dtype = float_dtype
    if dtype is None or (dtype.kind == source_dtype.kind and is_unitless_time_dtype(dtype)):
        return source_dtype.isnative
    return is_same_dtype(source_dtype, dtype)


def is_result_array(value: Any, dtype: DType | None, float_dtype: DType | None) -> bool:
    """Return whether `value` is an exact ndarray that needs no conversion."""
    if type(value) is not np.ndarray or value.dtype.kind == "O":
        return False
    return not hasattr(value.dtype, "na_object") and _accepts_dtype(value.dtype, dtype, float_dtype)


def _convert_uniform(value: Any, request: ConversionRequest) -> Array | None:
    """Convert a scalar or a flat list of one type with one NumPy call, if no cast is needed."""
    is_sequence = type(value) is list or type(value) is tuple
    first = value[:1] if is_sequence else (value,)
    cls = type(first[0]) if first else None
    if cls not in _DTYPES_BY_TYPE:
        return None
    if not _accepts_dtype(dtype := _DTYPES_BY_TYPE[cls], request.dtype, request.float_dtype):
        return None
    if is_sequence:
        # The snapshot guards against other threads. For numbers it would double the peak memory.
        if len(value) > _MAX_SNAPSHOT_LENGTH and cls is not str:
            return None
        if set(map(type, value := tuple(value))) != {cls}:
            return None
    try:
        return np.array(value, dtype)
    except OverflowError, UnicodeError, TypeError:
        return None


def convert_value(
    value: Any,
    request: ConversionRequest,
    location: ErrorLocation,
    *,
    shape: Shape | None = None,
    source_cache: SourceCache | None = None,
) -> Array:
    """Convert `value`, sharing its memory if `request` allows it and no cast is needed.

    Args:
        value: Anything that `asarray` accepts. A list of rows gives a new, stacked array.
        request: The options.
        location: The location of `value`, for errors.
        shape: The required shape. By default it is measured from `value`.
        source_cache: The adapter results of this call so far, which are reused and extended.
    """
    dtype, float_dtype, missing, copy = request
    if (
        shape is None
        and copy is not False
        and (array := _convert_uniform(value, request)) is not None
    ):
        return array
    reader = ValueReader(location, missing is not ..., source_cache=source_cache)
    source = reader.read_source(value, (), keeps_result=True)
    is_shareable = not copy and is_result_array(source, dtype, float_dtype)
    if is_shareable and shape in (None, source.shape):
        if source is value:
            return source  # type: ignore[no-any-return]
        if copy is None or _is_view(source, value, location):
            try:
                adapters.retain_memory(value)
            except adapters.AdapterError as error:
                raise location.wrap_adapter_error(error) from error.__cause__
            return source  # type: ignore[no-any-return]
    if copy is False:
        raise location.make_error((), "copy=False, but the result cannot share the value's memory")
    region = Region((), reader.measure_shape(value) if shape is None else shape, ())
    is_columnar = type(source) is adapters.Table or (
        type(source) is np.ndarray and source.flags.fnc and adapters.is_table_type(type(value))
    )
    return assemble_array(
        region.shape,
        lambda: reader.iter_chunks(value, region),
        request,
        location,
        "F" if is_columnar else "C",
    )


def _is_view(array: Array, value: Any, location: ErrorLocation) -> bool:
    """Return whether reading `value` gave `array` without a copy: two copies do not overlap."""
    second = ValueReader(location, False).read_source(value, ())
    return not array.size or np.may_share_memory(array, second)


def as_copy_mode(copy: Any) -> bool | None:
    """Return the value of a `copy` argument as `True`, `False` or `None`."""
    if isinstance(copy, str | enum.Enum):
        raise ArgumentError(f"copy must be True, False or None, got {describe(copy)}", ())
    return None if copy is None else bool(copy)


def convert_array(
    value: Any,
    dtype: Any,
    preferred_dtype: Any,
    copy: Any,
    missing: Any,
    source_cache: SourceCache | None = None,
) -> Array:
    """Parse the arguments of `asarray`, and convert `value`."""
    source_cache = {} if source_cache is None else source_cache
    dtype = None if dtype is None else as_dtype(dtype)
    request = ConversionRequest(dtype, None, missing, as_copy_mode(copy))
    if dtype is None and preferred_dtype is not None:
        preferred = request._replace(dtype=as_dtype(preferred_dtype, "preferred_dtype"))
        with contextlib.suppress(ConversionError):
            return convert_value(value, preferred, _VALUE_LOCATION, source_cache=source_cache)
    return convert_value(value, request, _VALUE_LOCATION, source_cache=source_cache)


@overload
def asarray[Scalar: np.generic](
    value: Any,
    dtype: type[Scalar] | np.dtype[Scalar],
    *,
    preferred_dtype: object = ...,
    copy: bool | None = ...,
    missing: Any = ...,
) -> NDArray[Scalar]: ...
@overload
def asarray(
    value: Any,
    dtype: object = ...,
    *,
    preferred_dtype: object = ...,
    copy: bool | None = ...,
    missing: Any = ...,
) -> NDArray[Any]: ...
def asarray(
    value: Any,
    dtype: object = None,
    *,
    preferred_dtype: object = None,
    copy: bool | None = None,
    missing: Any = ...,
) -> NDArray[Any]:
    """Return an array with the same values as `value`, or raise `ConversionError`.

    Args:
        value: A number, text, an array of any library, or nested sequences of them.
        dtype: The dtype of the result. A float dtype may round to nearest; nothing else may change
            a value. By default the result has the first dtype that represents every value.
        preferred_dtype: The dtype to use if `dtype` is `None` and every value fits.
        copy: `None` shares memory where possible, `True` always copies, and `False` raises if
            the memory cannot be shared.
        missing: The fill value for `None`, masked and null elements. Without it, they raise.

    >>> tc.asarray([[1, 2], [3, None]], "uint8", missing=0)
    array([[1, 2],
           [3, 0]], dtype=uint8)
    >>> tc.asarray([[1, 2], [300, 4]], "uint8")
    Traceback (most recent call last):
    tensorconv.errors.ConversionError: value[1][0]: 300 does not fit uint8
    """
    has_options = dtype is not None or preferred_dtype is not None or copy is not None
    if not has_options and is_result_array(value, None, None):
        return value  # type: ignore[no-any-return]
    return convert_array(value, dtype, preferred_dtype, copy, missing)
