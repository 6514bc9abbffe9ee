"""Tables of Arrow, Polars, pandas and datasets give the batches that their records give."""

import datetime

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from results import assert_same, capture_result

import tensorconv as tc

COLUMNS = [
    [1, 2, 300],
    [0.5, None, 2.0],
    [True, False, True],
    [None, None, None],
    ["a", None, "c"],
    [b"a", b"", b"c"],
    [[1, 2], [3, 4], [5, 300]],
    [[1, 2, 3], [], [300]],
    [[1, 2], None, [3]],
    [None, [1, 2], [3, 4]],
    [[1, None], [], [3]],
    [[True], [False, True], []],
    [[0.5], [1.5, 2.0], [3.0]],
    [["a"], [], ["b", "c"]],
    [[[1, 2]], [], [[3, 4], [5, 300]]],
    [[[1, 2]], [[3], []], [[4, 5, 6]]],
    [[[1, 2]], [None, [3, 4]], None],
    [{"a": 1, "b": [1]}, {"a": 2, "b": [2, 3]}, {"a": 300, "b": []}],
    [{"a": 1}, None, {"a": 3}],
    [None, {"a": 2}, {"a": None}],
    [{"a": [[1], [2]]}, None, {"a": [[3], [4]]}],
    [[{"a": 1}], [{"a": 2}], [{"a": 3}]],
    [[], [{"a": 1, "b": [1.0, 2.0], "c": "p"}] * 2, [{"a": 300, "b": [3.0, 4.0], "c": "q"}]],
    [[{"a": 1}], None, [{"a": None}, {"a": 3}]],
]
OPTIONS = [
    {},
    {"missing": -1},
    {"pad": 0},
    {"pad": {"x": tc.Pad(mask="mask", lengths="lengths")}},
    {"pad": {"x": tc.Pad(side="left", multiple_of=4, mask="mask")}, "missing": 1},
    {"pad": {"x": tc.Pad(max_length=1, truncate="left")}, "missing": 1, "dtype": {"x": "uint8"}},
    {"pad": {"x": tc.Pad(length=1)}},
    {"pad": {"x": tc.Pad(axis=(0, 1), mask="mask", lengths="lengths")}, "optional": {"x"}},
    {"pad": {"x": 0}, "axis": -1, "float_dtype": "float32"},
    {"pack": {"x": tc.Pack(offsets="offsets", positions="positions", segments="segments")}},
    {"pack": True, "missing": 1, "dtype": {"x": "uint8"}},
    {"pad": {"x": tc.Pad(axis=-1)}},
    {"keep": {"x"}},
    {"optional": {"x"}, "missing": 0},
    {"spec": {"x": np.zeros(2, "float32")}},
]


def make_sliced_table(table):
    return pa.concat_tables([table] * 3).combine_chunks().slice(len(table), len(table))


def make_chunked_table(table):
    return pa.concat_tables([table.slice(0, 1), table.slice(1, 0), table.slice(1)])


SOURCES = {
    "table": lambda table: table,
    "record batch": lambda table: table.to_batches()[0],
    "sliced": make_sliced_table,
    "chunked": make_chunked_table,
    "struct array": lambda table: table.to_struct_array(),
    "Arrow arrays": lambda table: dict(zip(table.column_names, table.columns, strict=True)),
    "Polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dataset slice": lambda table: datasets.Dataset(table)[:],
}


def capture_outline(function, *args, **options):
    """Return the result, or the class and path of the error, whose text may name other types."""
    result = capture_result(function, *args, **options)
    return result if result[0] == "returned" else (result[1], result[3])


@pytest.mark.parametrize("column", COLUMNS, ids=str)
def test_stack_columns_of_any_source_equals_stack_of_records(column):
    table = pa.table({"label": [0, 1, 2], "x": column})
    sources = [(name, convert(table)) for name, convert in SOURCES.items()]
    for index, options in enumerate(OPTIONS):
        expected = capture_outline(tc.stack, table.to_pylist(), **options)
        # Every option runs on the table, and on every fourth of the other sources.
        for name, source in sources[0], *sources[1 + index % 4 :: 4]:
            assert capture_outline(tc.stack_columns, source, **options) == expected, (name, options)


@pytest.mark.parametrize("name", ["table", "record batch", "Polars", "pandas"])
def test_stack_with_table_equals_stack_columns(name):
    source = SOURCES[name](pa.table({"ids": [[1, 2], [3]], "name": ["a", "b"]}))
    assert_same(tc.stack(source, pad=0), {"ids": np.array([[1, 2], [3, 0]]), "name": ["a", "b"]})


@pytest.mark.parametrize(
    "options", [{}, {"is_leaf": lambda value: False}], ids=["plain", "is_leaf"]
)
def test_stack_columns_with_typed_columns_keeps_dtypes(options):
    day = datetime.date(2024, 2, 29)
    columns = {
        "small": pa.array([1, None], pa.int8()),
        "lists": pa.array([[1], [2, 3]], pa.large_list(pa.uint16())),
        "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "struct": pa.array([{"a": 1}, None], pa.struct({"a": pa.int16()})),
        "items": pa.array([[{"a": 1}], []], pa.list_(pa.struct({"a": pa.uint8()}))),
        "day": pa.array([day, day]),
        "category": pa.array(["p", "q"]).dictionary_encode(),
    }
    options |= {"pad": {"lists": 0, "items": 9}, "missing": {"small": 0, "struct": -1}}
    expected = {
        "small": np.array([1, 0], "int8"),
        "lists": np.array([[1, 0], [2, 3]], "uint16"),
        "fixed": np.array([[1, 2], [3, 4]], "float32"),
        "struct": {"a": np.array([1, -1], "int16")},
        "items": {"a": np.array([[1], [9]], "uint8")},
        "day": np.array([day, day], "M8[D]"),
        "category": ["p", "q"],
    }
    assert_same(tc.stack_columns(pa.table(columns), optional={"struct"}, **options), expected)


@pytest.mark.parametrize("column", COLUMNS, ids=str)
def test_stack_with_arrow_array_equals_stack_of_its_rows(column):
    for options in {}, {"pad": 0, "missing": 1}, {"pack": True}, {"keep": True}:
        expected = capture_outline(tc.stack, column, **options)
        assert capture_outline(tc.stack, pa.array(column), **options) == expected, options


def test_stack_columns_with_pandas_objects_pads_them():
    frame = pa.table({"ids": pa.array([[1, 2], [3]], pa.list_(pa.int32()))}).to_pandas()
    frame["score"] = np.array([0.5, np.nan], "float32")
    expected = {"ids": np.array([[3, 0], [1, 2]], "int32"), "score": np.float32([np.nan, 0.5])}
    assert_same(tc.stack_columns(frame[::-1], pad=0), expected)


@pytest.mark.parametrize("format_name", [None, "numpy", "torch", "pandas", "polars", "arrow"])
def test_stack_columns_with_formatted_dataset_slice_pads_it(format_name):
    dataset = datasets.Dataset.from_dict({"ids": [[1], [2, 3], [4]], "meta": [{"a": 1}] * 3})
    batch = tc.stack_columns(dataset.with_format(format_name)[[2, 1]], pad=0)
    assert_same(batch, {"ids": np.array([[4, 0], [2, 3]]), "meta": {"a": np.array([1, 1])}})


def test_stack_columns_with_whole_dataset_raises_with_hint():
    with pytest.raises(tc.ArgumentError, match=r"dataset\[:32\]"):
        tc.stack_columns(datasets.Dataset.from_dict({"a": [1]}))


def test_stack_columns_with_kept_tensor_returns_tensors():
    tensor = torch.arange(4).reshape(2, 2)
    batch = tc.stack_columns({"kept": tensor, "x": tensor}, keep={"kept"})
    assert torch.equal(torch.stack(batch["kept"]), tensor)
    assert_same(batch["x"], tensor.numpy())


def test_stack_columns_with_permuted_series_raises():
    series = pd.Series([1, 2], index=["p", "q"])
    with pytest.raises(tc.ConversionError, match=r"columns\['b'\]: .*labels.*columns\['a'\]"):
        tc.stack_columns({"a": series, "b": series[::-1]})


@pytest.mark.parametrize(
    "table",
    [pa.table([[1], [2]], names=["a", "a"]), pd.DataFrame([[1, 2]], columns=["a", "a"])],
    ids=["Arrow", "pandas"],
)
def test_stack_columns_with_repeated_name_raises(table):
    with pytest.raises(tc.ArgumentError, match="two columns have the name 'a'"):
        tc.stack_columns(table)


def test_stack_columns_with_lazy_frame_raises_with_hint():
    with pytest.raises(tc.ConversionError, match="collect"):
        tc.stack_columns(pl.LazyFrame({"a": [1]}))
