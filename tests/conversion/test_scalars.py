"""Decimals, fractions, dates and durations convert under a dtype, exactly or by one rounding."""

import datetime as dt
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from conversion.test_casts import TARGETS, capture_value, round_part
from hypothesis import given, settings
from hypothesis import strategies as st
from results import assert_same

import tensorconv as tc

FLOAT_TARGETS = [dtype for dtype in TARGETS if "float" in dtype.name]


@pytest.mark.parametrize("dtype", FLOAT_TARGETS, ids=str)
@settings(max_examples=25)
@given(
    numerator=st.integers(-(2**70), 2**70),
    exponent=st.integers(-220, 70),
    offset=st.sampled_from([0, Fraction(1, 3**90), -Fraction(1, 3**90)]),
)
def test_asarray_fraction_rounds_once_to_nearest(dtype, numerator, exponent, offset):
    number = (numerator + offset) * Fraction(2) ** exponent
    rounded = round_part(number, dtype)
    for value in number, [number], [number] * 3:
        actual = capture_value(lambda value=value: tc.asarray(value, dtype))
        assert actual == (None if rounded is None else (rounded, 0))


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float16", 11), ("bfloat16", 8), ("float32", 24), ("float64", 53)]
)
@pytest.mark.parametrize("number_type", [Fraction, Decimal])
def test_asarray_number_next_to_tie_rounds_to_nearest(dtype, precision, number_type):
    tie_digits = (2**precision + 1) * 5**precision * 10 ** (100 - precision)
    numbers = [number_type(f"{tie_digits + offset}e-100") for offset in (-1, 0, 1)]
    assert tc.asarray(numbers, dtype).tolist() == [1, 1, 1 + 2.0 ** (1 - precision)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "longdouble"])
def test_asarray_special_decimals_keep_their_meaning(dtype):
    numbers = [Decimal(text) for text in ("-0", "-1e-999999999", "NaN", "sNaN", "-Infinity")]
    expected = np.array([-0.0, -0.0, math.nan, math.nan, -math.inf], dtype)
    assert_same(tc.asarray(numbers, dtype), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([Decimal("2.0"), Fraction(-6, 2), 1], "int8", [2, -3, 1]),
        ([Decimal(2**64 - 1), Decimal("1e3")], "uint64", [2**64 - 1, 1000]),
        ([Decimal(1), Fraction(0)], "bool", [True, False]),
        ([0.5, Decimal("0.1"), 2**70], "complex128", [0.5, 0.1, 2.0**70]),
        (np.array([[Fraction(1, 4)]], object), "float16", [[0.25]]),
    ],
)
def test_asarray_representable_number_converts(value, dtype, expected):
    assert_same(tc.asarray(value, dtype), np.array(expected, dtype))


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (dt.date(2020, 1, 2), "M8[s]", np.array("2020-01-02", "M8[s]")),
        ([dt.date(1, 1, 1)], "datetime64", np.array(["0001-01-01"], "M8[D]")),
        (
            [dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3, 4, 5, 6), np.datetime64(7, "ns")],
            "datetime64",
            np.array(["2020-01-02", "2020-01-02T03:04:05.000006", 7], "M8[ns]"),
        ),
        ([dt.datetime(2020, 1, 1)], "M8[Y]", np.array(["2020"], "M8[Y]")),
        ([[dt.timedelta(days=-2), dt.timedelta(hours=1)]], "m8[h]", np.array([[-48, 1]], "m8[h]")),
        ([dt.timedelta(days=999_999_999)], "m8[D]", np.array([999_999_999], "m8[D]")),
        (np.array([5], "m8[s]"), "timedelta64", np.array([5], "m8[s]")),
    ],
)
def test_asarray_time_with_time_dtype_is_exact(value, dtype, expected):
    assert_same(tc.asarray(value, dtype), expected)


@pytest.mark.parametrize(
    ("item", "dtype", "message"),
    [
        (Decimal("0.1"), None, "got Decimal, .* pass a float `dtype`"),
        (Fraction(1, 2), None, "got Fraction, .* pass a float `dtype`"),
        (Decimal("2.5"), "int32", r"Decimal\('2.5'\) does not fit int32"),
        (Decimal(300), "uint8", r"Decimal\('300'\) does not fit uint8"),
        (Decimal("NaN"), "int64", "does not fit int64"),
        (Decimal("1e40"), "float32", "does not fit float32"),
        (Decimal("1e400"), "float64", "does not fit float64"),
        (Decimal("1e999999999"), "longdouble", "does not fit"),
        (Decimal("1e-999999999"), "int64", "does not fit int64"),
        (Fraction(10**400), "float64", "does not fit float64"),
        (Decimal(1), str, "does not fit StringDType"),
        (dt.date(2020, 1, 2), None, 'got date, .* pass dtype="datetime64"'),
        (dt.timedelta(1), None, 'got timedelta, .* pass dtype="timedelta64"'),
        (dt.date(2020, 1, 2), "int64", "does not fit int64: it is a date"),
        (dt.date(2020, 1, 2), "timedelta64", "it is a date"),
        (dt.date(2020, 1, 2), "M8[M]", r"2020-01-02 does not fit datetime64\[M\]"),
        (dt.date(1, 1, 1), "M8[ns]", r"does not fit datetime64\[ns\]"),
        (dt.datetime(2020, 1, 2, tzinfo=dt.UTC), "M8[s]", "no time zone"),
        (dt.timedelta(microseconds=1), "m8[ms]", "does not fit"),
        (dt.timedelta(days=999_999_999), "m8[us]", "does not fit"),
        (dt.timedelta.max, "m8[us]", "does not fit"),
        (1, "datetime64", "it is a number"),
    ],
    ids=str,
)
def test_asarray_unrepresentable_scalar_raises_with_path(item, dtype, message):
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.asarray([[item]], dtype)
    assert caught.value.path == (0, 0)


def test_asarray_missing_without_own_dtype_takes_requested_dtype():
    assert_same(tc.asarray([None, 1], "f4", missing=Decimal("0.1")), np.array([0.1, 1], "f4"))
    days = tc.asarray([dt.date(2020, 1, 2), None], "M8[D]", missing=dt.date(1970, 1, 1))
    assert_same(days, np.array(["2020-01-02", "1970-01-01"], "M8[D]"))
