"""Every pandas dtype, against pandas' own `tolist`, and the rule for labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.arrays import SparseArray
from results import assert_same, capture_result
from source_checks import (
    LARGE_INTEGER,
    TEXT,
    assert_cast_is_checked,
    assert_converts,
    assert_matches_items,
    assert_null_needs_missing,
    assert_rejects,
    parametrize_row_functions,
)

import tensorconv as tc

INTEGER_NAMES = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATES = pd.to_datetime(["1969-12-31 23:59:59", "2024-02-29 00:00:00"]).as_unit("s")
NULLABLE_ARRAYS = [
    *[
        (pd.array([np.iinfo(name.lower()).max, None, 0], dtype), name.lower())
        for name in INTEGER_NAMES
        for dtype in (name, f"{name.lower()}[pyarrow]")
    ],
    *[(pd.array([0.5, None, np.inf], f"Float{bits}"), f"float{bits}") for bits in (32, 64)],
    *[(pd.array([False, None, True], name), "bool") for name in ("boolean", "bool[pyarrow]")],
    *[
        (pd.array(["a", None, "é\0"], pd.StringDtype(storage, na_value)), TEXT)
        for storage in ("python", "pyarrow")
        for na_value in (pd.NA, np.nan)
    ],
    (pd.array(["a", None, ""], pd.ArrowDtype(pa.string())), TEXT),
    (pd.array(["a", np.nan, ""], object), TEXT),
    (pd.array([b"a\0", None, b""], object), object),
    (pd.array([LARGE_INTEGER, pd.NA, 0], object), "int64"),
    (pd.Categorical(["b", None, "a"]), TEXT),
    (pd.Categorical.from_codes([1, -1, 0], np.uint64([2**64 - 1, 3])), "uint64"),
    (pd.Categorical.from_codes([1, -1, 0], pd.array([7, 3], "Int8")), "int8"),
    (pd.Categorical([False, None, True]), "bool"),
    (pd.Categorical.from_codes([1, -1, 0], DATES), "M8[s]"),
    (SparseArray(["a", None, "b"], dtype=object), TEXT),
]
DENSE_ARRAYS = [
    *[(pd.array(np.ones(3, name), name), name) for name in ("?", "i1", "u8", "f4", "D")],
    (pd.array(DATES), "M8[s]"),
    (pd.array(DATES - DATES[0]), "m8[s]"),
    *[
        (SparseArray(np.array([value, 0, 1], name), kind=kind, fill_value=fill_value), name)
        for name, value in [("u8", 2**64 - 1), ("i8", LARGE_INTEGER), ("i1", -1), ("f4", 0.5)]
        for kind, fill_value in [("integer", 0), ("block", 1)]
    ],
    (SparseArray([True, False, False]), "bool"),
    (SparseArray([0.5, np.nan, 1]), "float64"),
    (SparseArray(DATES.to_numpy()), "M8[s]"),
]


@pytest.mark.parametrize(("array", "dtype"), NULLABLE_ARRAYS + DENSE_ARRAYS)
def test_asarray_extension_dtype_matches_tolist(array, dtype):
    is_float = np.dtype(dtype).kind == "f"
    for rows in array, array[::-1], array[::2]:
        series = pd.Series(rows, dtype=rows.dtype)
        items = [
            None if item is pd.NA or (pd.isna(item) and not is_float) else item
            for item in series.tolist()
        ]
        assert_matches_items(rows, items, dtype)
        assert_matches_items(series, items, dtype)
        assert_matches_items(series.to_frame(), [[item] for item in items], dtype)
        if not isinstance(rows, SparseArray):
            assert_matches_items(pd.Index(series, series.dtype), items, dtype)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([1.0, np.nan]), np.array([1, np.nan])),
        (pd.Series([1.0, np.nan]).array, np.array([1, np.nan])),
        (pd.Series([1.0, np.nan], dtype=object), np.array([1, np.nan])),
        (pd.Series(np.array([1, "NaT"], "M8[s]")), np.array([1, "NaT"], "M8[s]")),
        (pd.array(np.array([1, "NaT"], "M8[s]")), np.array([1, "NaT"], "M8[s]")),
        (pd.Series(SparseArray(np.uint64([LARGE_INTEGER, 0]))), np.uint64([LARGE_INTEGER, 0])),
        (pd.Series([[1, 2], [3, 4]]), np.array([[1, 2], [3, 4]])),
        (pd.Series([[1], [2]], dtype=pd.ArrowDtype(pa.list_(pa.int8()))), np.int8([[1], [2]])),
        (pd.RangeIndex(1, 5, 2), np.array([1, 3])),
        (pd.MultiIndex.from_tuples([(1, 2), (3, 4)]), np.array([[1, 2], [3, 4]])),
        (
            pd.DataFrame({"a": [LARGE_INTEGER], "b": [2.0], "c": [True]}),
            np.array([[LARGE_INTEGER, 2, 1]]),
        ),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, 1]}), np.array([[1, 0.5], [2, 1]])),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), np.array([["x", "y"]], TEXT)),
        (pd.DataFrame([[1, 0.5]], columns=["a", "a"]), np.array([[1, 0.5]])),
    ],
)
def test_convert_pandas_value_is_exact(value, expected):
    assert_converts(value, expected)


@pytest.mark.parametrize(
    "value",
    [
        pd.array([LARGE_INTEGER, None], "Int64"),
        pd.Series([LARGE_INTEGER, None], dtype="int64[pyarrow]"),
        pd.Series([LARGE_INTEGER, pd.NA], dtype=object),
        pd.Categorical.from_codes([0, -1], [LARGE_INTEGER]),
        pd.DataFrame({"a": pd.array([LARGE_INTEGER, None], "Int64")}),
        SparseArray.from_indices(
            np.array([LARGE_INTEGER]), indices=[0], length=2, fill_value=np.nan
        ),
    ],
)
def test_asarray_integers_with_null_stay_exact(value):
    assert_null_needs_missing(value)


def test_asarray_narrow_dtype_checks_values():
    assert_cast_is_checked(pd.Series)


@pytest.mark.parametrize(
    ("value", "message", "path"),
    [
        (pd.DataFrame({"a": [1, LARGE_INTEGER], "b": [0.5, 1]}), "does not fit float64", (1, 0)),
        (pd.DataFrame({"a": [1], "b": ["x"]}), "cannot mix", (0, 1)),
        (pd.Series(DATES.tz_localize("UTC")), "time zone", ()),
        (pd.DataFrame({"a": 1, "b": DATES.tz_localize("UTC")}), "time zone", (0, 1)),
        (pd.Categorical(DATES.tz_localize("UTC")), "time zone", ()),
        (pd.Series(pd.period_range("2020", periods=2)), "Period", (0,)),
        (pd.Series(pd.interval_range(0, 2)), "Interval", (0,)),
    ],
)
def test_asarray_unrepresentable_value_raises(value, message, path):
    assert_rejects(value, message, path)


def test_asarray_frame_keeps_column_order():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [3, 4]})
    frame.insert(0, "d", np.float32([7, 8]))
    expected = np.array([[4, 8, 1.5, 2], [3, 7, 0.5, 1]])
    assert_same(tc.asarray(frame[["c", "d", "b", "a"]][::-1]), expected)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("integer", [1, 2**53, LARGE_INTEGER, -(2**63)])
def test_asarray_wide_frame_matches_its_rows(integer, byte_order):
    frame = pd.DataFrame(np.full((2, 40), 0.5))
    frame.insert(7, "n", np.array([3, integer], f"{byte_order}i8"))
    rows = [[0.5] * 7 + [n] + [0.5] * 33 for n in (3, integer)]
    assert capture_result(tc.asarray, frame) == capture_result(tc.asarray, rows)


def test_asarray_frame_shares_read_only_memory():
    frame = pd.DataFrame(np.ones((2, 3)))
    view = tc.asarray(frame, copy=False)
    assert np.shares_memory(view, frame.values)
    assert not view.flags.writeable
    frame.iloc[0, 0] = 7
    assert tc.asarray(frame)[0, 0] == 7


@pytest.mark.parametrize("dtype", ["int64", "Int64"])
def test_convert_to_torch_does_not_share_index(dtype):
    frame = pd.DataFrame({"a": pd.array([1, 2], dtype)}, pd.Index([5, 6], dtype))
    for source in frame.index, frame["a"], frame, pd.RangeIndex(2):
        before = source.to_numpy().tolist()
        tc.convert(source, to="torch").add_(1)
        assert source.to_numpy().tolist() == before


@parametrize_row_functions
@pytest.mark.parametrize("index", [list, pd.CategoricalIndex, lambda keys: pd.Index(keys, object)])
def test_stack_series_with_other_text_labels_raises(join_rows, index):
    first = pd.Series([1, 2], index(["a", "b"]))
    join_rows([first, pd.Series([3, 4], ["a", "b"]), [5, 6]])
    for labels in ["b", "a"], ["a", "c"]:
        with pytest.raises(tc.ConversionError, match="has the labels") as caught:
            join_rows([pd.Series([0, 0]), first, pd.Series([2, 1], index(labels))])
        assert 2 in caught.value.path[:2]


@parametrize_row_functions
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2),
        pd.Index([0.5, np.nan]),
        pd.Index([False, True]),
        pd.Index([1, None], "Int8"),
        pd.CategoricalIndex([1, 2]),
        pd.Series([[1], [2]]).pipe(pd.Index),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_tuples([(0, np.nan), (0, 1)]),
        DATES,
    ],
    ids=lambda index: str(index.dtype),
)
def test_stack_series_with_permuted_labels_raises(join_rows, index):
    unrelated, series = pd.Series([0, 0], [8, 9]), pd.Series([1, 2], index)
    join_rows([unrelated, series, series.copy(), unrelated])
    for rows in [series, series[::-1]], [unrelated, series[::-1], unrelated, series]:
        with pytest.raises(tc.ConversionError, match="has the labels"):
            join_rows(rows)


def test_stack_value_counts_in_other_order_raises():
    rows = [pd.Series(values).value_counts() for values in ([0, 0, 0, 1], [1, 1, 1, 0])]
    with pytest.raises(tc.ConversionError, match=r"records\[1\]: .* \[1, 0\], but .* \[0, 1\]"):
        tc.stack(rows)


def test_stack_labels_of_other_samples_may_differ():
    expected = np.array([[1, 2], [1, 2]])
    for indexes in ([0, 1], [1, 2]), ([3, 2], [2, 1]), (DATES, [5, 6]):
        assert_same(tc.stack([pd.Series([1, 2], index) for index in indexes]), expected)
    frames = [pd.DataFrame({"a": [1, 2]}, list(rows)) for rows in ("pq", "rs", "qp")]
    assert_same(tc.stack(frames[:2]), expected[..., None])
    with pytest.raises(tc.ConversionError, match="has the labels"):
        tc.stack(frames)


def test_concat_labels_may_differ_only_on_joined_axis():
    assert_same(tc.concat([pd.Series({"a": 1}), pd.Series({"b": 2})]), np.array([1, 2]))
    for axis in 1, -1:
        frames = [pd.DataFrame({"a": [1]}), pa.table({"b": [2]})]
        assert_same(tc.concat(frames, axis=axis), np.array([[1, 2]]))
    for first, second in ("pq", "pr"), ([0, 1], [1, 0]):
        frames = [pd.DataFrame({"a": [1, 2]}, list(index)) for index in (first, second)]
        with pytest.raises(tc.ConversionError, match="has the labels"):
            tc.concat(frames, axis=1)


@pytest.mark.parametrize(("first", "second"), [("xy", "yx"), ("xy", "xz"), ([0, 1], [1, 0])])
def test_unstack_fields_with_other_row_labels_raises(first, second):
    batch = {"a": pd.Series([1, 2], list(first)), "b": pd.Series([10, 20], list(first))}
    assert tc.unstack(batch) == [{"a": 1, "b": 10}, {"a": 2, "b": 20}]
    for other in pd.Series([20, 10], list(second)), pd.DataFrame([20, 10], list(second)):
        with pytest.raises(tc.ConversionError, match="has the labels") as caught:
            tc.unstack(batch | {"b": other})
        assert caught.value.path == ("b",)
