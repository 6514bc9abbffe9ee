"""Every Polars dtype, against Polars' own `to_list`."""

import datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from results import assert_same
from source_checks import (
    LARGE_INTEGER,
    TEXT,
    assert_converts,
    assert_matches_items,
    assert_null_needs_missing,
    assert_rejects,
)

import tensorconv as tc
from tensorconv import adapters

DATETIME = datetime.datetime(1969, 12, 31, 23, 59, 59)
UNITS = ["ms", "us", "ns"]
INTEGER_NAMES = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
ARRAY_DTYPES = [
    (pl.Boolean, False, "bool"),
    *[(getattr(pl, name), np.iinfo(name.lower()).max, name.lower()) for name in INTEGER_NAMES],
    *[(getattr(pl, f"Float{bits}"), 0.5, f"float{bits}") for bits in (16, 32, 64)],
    (pl.Int128, -LARGE_INTEGER, "int64"),
    (pl.UInt128, 2**64 - 1, "uint64"),
    (pl.String, "longer than twelve bytes", TEXT),
    (pl.Categorical, "é", TEXT),
    (pl.Enum(["a", "b"]), "b", TEXT),
    (pl.Binary, b"a\0", object),
    (pl.Date, DATETIME.date(), "M8[D]"),
    *[(pl.Datetime(unit), DATETIME, f"M8[{unit}]") for unit in UNITS],
    *[(pl.Duration(unit), datetime.timedelta(days=-3), f"m8[{unit}]") for unit in UNITS],
]
OBJECT_DTYPES = [
    (pl.Int128, -(2**100)),
    (pl.UInt128, 2**127),
    (pl.Decimal(20, 2), Decimal("-1.25")),
    (pl.Time, datetime.time(1, 2, 3)),
    (pl.Datetime("us", "Asia/Tokyo"), DATETIME),
    (pl.Struct({"a": pl.Int8}), {"a": 1}),
    (pl.Struct({"a\0": pl.Int8}), {"a\0": 1}),
    (pl.Object, {1}),
    (pl.Null, None),
]


@pytest.mark.parametrize(("polars_dtype", "item", "dtype"), ARRAY_DTYPES, ids=str)
def test_asarray_dtype_matches_to_list(polars_dtype, item, dtype):
    flat = pl.Series([item, None, item], dtype=polars_dtype)
    columns = [flat, flat[2:], pl.concat([flat, flat[1:]], rechunk=False)]
    for nested_dtype in pl.List(polars_dtype), pl.Array(polars_dtype, 2):
        columns.append(pl.Series([[item, item], [item, None]], dtype=nested_dtype)[1:])
    for series in columns:
        assert_matches_items(series, series.to_list(), dtype)
    assert_matches_items(flat.to_frame(), [[item], [None], [item]], dtype)


@pytest.mark.parametrize(("polars_dtype", "item"), OBJECT_DTYPES, ids=str)
def test_read_column_object_dtype_matches_to_list(polars_dtype, item, capfd):
    series = pl.Series("a\0b", [item, None, item], dtype=polars_dtype)[1:]
    assert adapters.column_to_list(adapters.read_column(series)) == series.to_list()
    with pytest.raises(tc.ConversionError):
        tc.asarray(series)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pl.Series("a\0b", [1, 2], pl.Int16), np.int16([1, 2])),
        (pl.Series([1, 2], dtype=pl.Object), np.array([1, 2])),
        (pl.Series(np.arange(12).reshape(3, 2, 2))[1:], np.arange(4, 12).reshape(2, 2, 2)),
        (pl.Series(["b", "a"], dtype=pl.Categorical).to_arrow(), np.array(["b", "a"], TEXT)),
        (pl.DataFrame({"a": [LARGE_INTEGER], "b": [1.0]}), np.array([[LARGE_INTEGER, 1]])),
    ],
)
def test_convert_polars_value_is_exact(value, expected):
    assert_converts(value, expected)


@pytest.mark.parametrize("items", [[LARGE_INTEGER, None], [[LARGE_INTEGER], None]])
def test_asarray_integers_with_null_stay_exact(items):
    assert_null_needs_missing(pl.Series(items))


@pytest.mark.filterwarnings("ignore:Extension type")
def test_asarray_extension_column_matches_arrow():
    tensors = np.arange(12).reshape(2, 2, 3)
    series = pl.Series(pa.FixedShapeTensorArray.from_numpy_ndarray(tensors))
    assert isinstance(series.dtype, pl.BaseExtension)
    assert_same(tc.asarray(series[1:]), tensors[1:])
    dates = pl.Series([DATETIME], dtype=pl.Datetime("us", "UTC"))
    assert_rejects(dates.ext.to(pl.Extension("vendor.date", dates.dtype)), "has no dtype")


def test_asarray_map_or_lazy_frame_raises():
    assert_rejects(pl.Series([{"a": 1}], dtype=pl.Map(pl.String, pl.Int8)), "map")
    with pytest.raises(tc.ConversionError, match=r"\.collect\(\)"):
        tc.asarray(pl.LazyFrame({"a": [1]}))
