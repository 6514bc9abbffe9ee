"""Conversion of the Python scalars that have no dtype: big ints, Decimal, Fraction and times."""

import datetime
import functools
import math
from typing import Any

import numpy as np

from tensorconv.conversion.dtypes import DType, get_dtype_kind, is_extension_dtype

TIME_TYPES = (datetime.date, datetime.timedelta)

_FLOAT64_PRECISION = 53
_MAX_DECIMAL_EXPONENT = 5000  # Beyond the range of every dtype, in both directions.


def round_number(number: Any, dtype: DType) -> Any:
    """Return a scalar whose checked cast to `dtype` has the same result as that of `number`.

    Args:
        number: An int, a `Decimal` or a `Fraction`.
        dtype: The target. A float dtype rounds to nearest.

    Returns:
        A scalar that has a dtype, or `None` if `number` is certain not to fit.
    """
    precision = _get_precision(dtype)
    if precision == _FLOAT64_PRECISION:
        try:
            if math.isfinite(nearest := float(number)):
                return nearest
        except OverflowError, ValueError:  # Too large, or a signaling NaN.
            pass
    if hasattr(number, "adjusted"):  # A Decimal, whose exponent can make its ratio enormous.
        if number.is_nan():
            return math.nan
        if number.is_infinite() or number.is_zero():
            return float(number)
        if abs(exponent := number.adjusted()) > _MAX_DECIMAL_EXPONENT:
            return float(number) if precision and exponent < 0 else None
    numerator, denominator = number.as_integer_ratio()
    if not precision:
        return int(numerator) if denominator == 1 and -(2**63) <= numerator < 2**64 else None
    if precision > _FLOAT64_PRECISION:
        return _round_to_longdouble(numerator, denominator)
    try:
        nearest = numerator / denominator
    except OverflowError:
        return None
    if precision < _FLOAT64_PRECISION and nearest / math.ulp(nearest) % 2 == 0:
        # Round to odd, so that the cast to `dtype` cannot take an inexact value for a tie.
        nearest_numerator, nearest_denominator = nearest.as_integer_ratio()
        if error := numerator * nearest_denominator - nearest_numerator * denominator:
            return math.nextafter(nearest, math.inf if error > 0 else -math.inf)
    return nearest


@functools.lru_cache(maxsize=64)
def _get_precision(dtype: DType) -> int:
    """Return an upper bound on the significand bits of a float or complex dtype, or else 0."""
    if get_dtype_kind(dtype) not in "fc":
        return 0
    return int(np.finfo(np.float32 if is_extension_dtype(dtype) else dtype).nmant) + 1


def _round_to_longdouble(numerator: int, denominator: int) -> np.longdouble | None:
    info = np.finfo(np.longdouble)
    magnitude = abs(numerator)
    exponent = magnitude.bit_length() - denominator.bit_length()
    exponent -= magnitude << max(-exponent, 0) < denominator << max(exponent, 0)
    if exponent >= info.maxexp:
        return None
    scale = max(exponent, int(info.minexp)) - int(info.nmant)
    divisor = denominator << max(scale, 0)
    significand, remainder = divmod(magnitude << max(-scale, 0), divisor)
    significand += (2 * remainder, significand % 2) > (divisor, 0)  # Ties go to even.
    with np.errstate(over="ignore", under="ignore"):
        result: np.longdouble = np.ldexp(np.longdouble(significand), scale)
    return (-result if numerator < 0 else result) if np.isfinite(result) else None
