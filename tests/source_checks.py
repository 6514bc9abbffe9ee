"""Assertions that hold for a value of any library, in every function that converts it."""

import numpy as np
import pytest
from results import assert_same

import tensorconv as tc

LARGE_INTEGER = 2**53 + 1  # The smallest that float64 rounds.
TEXT = np.dtypes.StringDType()

ROW_FUNCTIONS = {
    "asarray": tc.asarray,
    "asarray-nested": lambda rows: tc.asarray([[row] for row in rows], "float64"),
    "convert": lambda rows: tc.convert({"x": rows}, is_leaf=lambda node: node is rows),
    "stack": tc.stack,
    "stack-pad": lambda rows: tc.stack([{"x": row} for row in rows], pad=0),
}
"""The calls that pair the elements of several rows by position."""

parametrize_row_functions = pytest.mark.parametrize(
    "join_rows", ROW_FUNCTIONS.values(), ids=ROW_FUNCTIONS
)


def assert_converts(value, expected, **options):
    """Assert that `value` gives `expected` alone, in a list, in a structure and in records."""
    pair = np.stack([expected, expected])
    assert_same(tc.asarray(value, **options), expected)
    assert_same(tc.asarray([value, value], **options), pair)
    assert_same(tc.convert({"x": value}, **options), {"x": expected})
    assert_same(tc.stack([{"x": value}] * 2, **options), {"x": pair})


def assert_rejects(value, message, path=()):
    """Assert that `value` raises `message` with `path`, alone and in a record."""
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.asarray(value)
    assert caught.value.path == path
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.stack([{"x": value}])
    assert caught.value.path == (0, "x", *path)


def assert_null_needs_missing(value):
    """Assert that `value`, which holds `LARGE_INTEGER` and a null, never passes through float."""
    for argument in value, [value]:
        with pytest.raises(tc.ConversionError, match="missing") as caught:
            tc.asarray(argument)
        result = tc.asarray(argument, missing=0)
        assert (result.dtype, result.ravel().tolist()) == ("int64", [LARGE_INTEGER, 0])
        assert result[caught.value.path] == 0


def assert_cast_is_checked(create_array):
    """Assert that the library's own unchecked cast is not used."""
    for value, path in (create_array([1, 300]), (1,)), ([create_array([1, 300])], (0, 1)):
        with pytest.raises(tc.ConversionError, match="300 does not fit uint8") as caught:
            tc.asarray(value, "uint8")
        assert caught.value.path == path


def fill_nulls(items, fill_value):
    """Return nested lists in which each `None` of `items` is `fill_value`."""
    if isinstance(items, list):
        return [fill_nulls(item, fill_value) for item in items]
    return fill_value if items is None else items


def assert_matches_items(column, items, dtype):
    """Assert that `column` has `dtype` and the values `items`, which its own library listed."""
    dtype = np.dtype(dtype)
    fill_value = {"T": "-", "O": b"-"}.get(dtype.kind) or np.ones((), dtype)[()]
    expected = np.array(fill_nulls(items, fill_value), dtype)
    assert_same(tc.asarray(column, missing=fill_value), expected)
