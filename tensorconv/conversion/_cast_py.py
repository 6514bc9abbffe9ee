"""The checked cast between arrays. It changes no value, except by rounding to a float dtype."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorconv.conversion.dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Shape,
    get_compute_dtype,
    get_dtype_category,
    get_dtype_kind,
    is_extension_dtype,
    is_same_dtype,
    to_native_order,
)

BLOCK_SIZE = 1 << 15
"""The elements that are checked at a time, so that temporary arrays stay in the cache."""

type Preserved = Array | bool
"""Which elements kept their value, or one result for all."""


def cast_into(out: Array, values: Array, allows_rounding: bool) -> int | None:
    """Cast `values` into `out`, and return the flat index of the first that changed, if any.

    Args:
        out: An array of the same shape that does not overlap `values`.
        values: The source. An object array contains bytes.
        allows_rounding: Whether a float dtype may round to nearest.
    """
    if values.size == 0:
        return None
    if values.dtype.kind == "b" == out.dtype.kind:
        # Any nonzero byte is true for NumPy, which copies it as it is. Other libraries need 1.
        np.not_equal(values.view(np.uint8), 0, out=out)
        return None
    if _is_safe_cast(values.dtype, out.dtype, allows_rounding):
        out[...] = values
        return None
    category = get_dtype_category(out.dtype)
    if get_dtype_category(values.dtype) != category:
        return 0
    with np.errstate(all="ignore"):
        for index, start in iter_blocks(values.shape):
            if category == "numbers":
                preserved = _cast_numbers(out[index], values[index], allows_rounding)
            elif out.dtype.kind in "Mm":
                preserved = _cast_times(out[index], values[index])
            else:
                preserved = _cast_strings(out[index], values[index])
            if preserved is not True and not np.all(preserved):
                return start + int(np.argmin(preserved))
    return None


def cast_checked(array: Array, dtype: DType, allows_rounding: bool) -> Array | None:
    """Return a new array with the values of `array` as `dtype`, or `None` if one would change."""
    out = np.empty(array.shape, dtype)
    return out if cast_into(out, array, allows_rounding) is None else None


def iter_blocks(shape: Shape) -> Iterator[tuple[Any, int]]:
    """Split `shape` into blocks in C order. Yield the index of each, and its first flat index."""
    if math.prod(shape) <= BLOCK_SIZE:
        yield (... if shape else None), 0
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= BLOCK_SIZE)
    inner_size = math.prod(shape[axis + 1 :])
    step = BLOCK_SIZE // inner_size
    for count, outer_index in enumerate(np.ndindex(shape[:axis])):
        for start in range(0, shape[axis], step):
            flat_index = (count * shape[axis] + start) * inner_size
            yield (*outer_index, slice(start, start + step)), flat_index


def is_valid_unicode(text: str) -> bool:
    """Return whether `text` can be encoded as UTF-8, which excludes lone surrogates."""
    return text.encode(errors="ignore").decode() == text


def _is_safe_cast(source: DType, target: DType, allows_rounding: bool) -> bool:
    if source.kind in "biufc" and target.kind in "biufc":
        return _is_safe_numeric_cast(source, target, allows_rounding)
    return is_same_dtype(to_native_order(source), target)


@functools.lru_cache(maxsize=1024)
def _is_safe_numeric_cast(source: DType, target: DType, allows_rounding: bool) -> bool:
    if is_extension_dtype(source) or is_extension_dtype(target):
        return to_native_order(source) == target
    if source.kind in "iu" and target.kind in "fc":
        precision = np.finfo(target).nmant + 1
        return precision >= 8 * source.itemsize or (allows_rounding and precision > 11)
    return bool(np.can_cast(source, target))


def _cast_times(out: Array, values: Array) -> Preserved:
    """Cast dates or durations, which are preserved if the reverse cast restores them."""
    if not np.can_cast(values.dtype, out.dtype, "same_kind"):
        return False
    try:
        out[...] = values
        return np.asarray((out.astype(values.dtype) == values) | np.isnat(values))
    except OverflowError:  # NumPy does not report which value overflowed.
        if values.size == 1:
            return False
        indices = [(*index, None) for index in np.ndindex(values.shape)]
        return np.array([np.all(_cast_times(out[index], values[index])) for index in indices])


def _cast_strings(out: Array, values: Array) -> Preserved:
    """Cast text or bytes, which are preserved if they can be read back."""
    strings = values.astype(object)
    try:
        out[...] = strings
    except UnicodeError:
        return np.array([is_valid_unicode(text) for text in strings.flat], bool)
    return np.asarray(out.astype(object) == strings)


def _cast_numbers(out: Array, values: Array, allows_rounding: bool) -> Preserved:
    values = values.astype(to_native_order(get_compute_dtype(values.dtype)), copy=False)
    kind = get_dtype_kind(out.dtype)
    if kind == "c":
        if is_extension_dtype(out.dtype):
            return False
        preserved = _cast_numbers(out.real, values.real, allows_rounding)
        return preserved & _cast_numbers(out.imag, values.imag, allows_rounding)
    if values.dtype.kind == "c":
        return np.asarray(_cast_numbers(out, values.real, allows_rounding) & (values.imag == 0))
    if kind == "f":
        return _cast_to_float(out, values, allows_rounding)
    return _cast_to_integer(out, values)


def _cast_to_integer(out: Array, values: Array) -> Preserved:
    np.copyto(out, values.astype(np.int8) if is_extension_dtype(out.dtype) else values, "unsafe")
    if values.dtype.kind != "f" and out.dtype.kind in "iu":
        minimum, maximum = _get_integer_range(out.dtype)
        if minimum <= int(values.min()) and int(values.max()) <= maximum:
            return True
    return _compare_exactly(out.astype(get_compute_dtype(out.dtype), copy=False), values)


def _cast_to_float(out: Array, values: Array, allows_rounding: bool) -> Preserved:
    is_extension = is_extension_dtype(out.dtype)
    # These casts go through float32, and rounding to nearest twice can differ from rounding once.
    rounds_twice = is_extension or (out.dtype.itemsize == 2 and values.dtype.itemsize > 8)
    np.copyto(out, _round_to_odd(values) if rounds_twice else values, "unsafe")
    results = out.astype(get_compute_dtype(out.dtype), copy=False)
    if allows_rounding:
        in_range = np.isfinite(results)
        if is_extension:  # The smallest formats have no infinity, and saturate instead.
            in_range &= np.abs(values.astype(np.result_type(values, FLOAT64))) <= (
                _get_rounding_limit(out.dtype)
            )
        if in_range.all():
            return True
    is_equal = _compare_exactly(values, results) | (np.isnan(results) & np.isnan(values))
    return np.asarray(is_equal | in_range if allows_rounding else is_equal)


def _compare_exactly(left: Array, right: Array) -> Array:
    """Return `left == right`. NumPy alone rounds a 64-bit integer to compare it with a float."""
    is_equal: Array = left == right
    if left.dtype.kind in "iu" and left.dtype.itemsize == 8 and right.dtype.kind == "f":
        limit = np.float64(_get_integer_range(left.dtype)[1] + 1)
        is_equal &= (right < limit) & (right.astype(left.dtype) == left)
    return is_equal


def _round_to_odd(values: Array) -> Array:
    """Return float32 values that round to a narrower type as `values` themselves would."""
    if values.dtype == FLOAT32:
        return values
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        sticky_bits = np.where(values & 0x7FF, 0x800, 0).astype(values.dtype)
        truncated = values & ~values.dtype.type(0x7FF) | sticky_bits
        is_exact = np.abs(values.astype(FLOAT64)) < 2.0**53
        values = np.where(is_exact, values, truncated).astype(FLOAT64)
    nearest = values.astype(FLOAT32)
    bits = nearest.view(np.uint32)
    is_inexact = (nearest != values) & np.isfinite(nearest)
    bits -= is_inexact & ((nearest > values) ^ (nearest < 0)) & (nearest != 0)  # Toward zero.
    bits |= is_inexact
    return nearest


@functools.cache
def _get_integer_range(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


@functools.cache
def _get_rounding_limit(dtype: DType) -> float:
    """Return the maximum of a float type of `ml_dtypes`, plus half a unit in the last place."""
    info = sys.modules["ml_dtypes"].finfo(dtype)
    return float(info.max) + 2.0 ** (math.frexp(float(info.max))[1] - int(info.nmant) - 2)
