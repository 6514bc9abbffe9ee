"""The rules that hold for the tables of every library."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from source_checks import ROW_FUNCTIONS, assert_rejects

import tensorconv as tc

parametrize_tables = pytest.mark.parametrize(
    "create_table", [pd.DataFrame, pa.table, pa.record_batch, pl.DataFrame]
)


@parametrize_tables
def test_concat_table_as_batches_raises(create_table):
    with pytest.raises(tc.TensorconvError, match="iterates over its columns"):
        tc.concat(create_table({"a": [5, 7], "b": [6, 8]}))


@parametrize_tables
@pytest.mark.parametrize("join_rows", [*ROW_FUNCTIONS.values(), tc.concat])
@pytest.mark.parametrize("number", [2, 2.5])
def test_stack_tables_with_other_columns_raises(create_table, join_rows, number):
    first = create_table({"a": [1], "b": [number]})
    join_rows([first, pd.DataFrame({"a": [1], "b": [number]}, index=[9]), first])
    for other in {"b": [number], "a": [1]}, {"a": [1], "c": [number]}:
        with pytest.raises(tc.ConversionError, match=r"has the labels .* has \['a', 'b'\]"):
            join_rows([first, create_table(other)])


@parametrize_tables
def test_asarray_list_column_names_column(create_table):
    assert_rejects(create_table({"a": [1, 2], "b": [[1], [2]]}), "column 'b' holds lists", (0, 1))
    assert_rejects(create_table({"b": [None, [2]]}), "column 'b' holds lists", (0, 0))


@pytest.mark.parametrize("function", [tc.asarray, tc.stack, tc.stack_columns])
@pytest.mark.parametrize(
    "convert_table",
    [pa.table, pl.from_arrow, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)],
)
def test_table_zoned_nanoseconds_error_names_column(function, convert_table):
    table = pa.table({"a": [1], "time": pa.array([1], pa.timestamp("ns", "UTC"))})
    with pytest.raises(tc.ConversionError, match="cannot represent nanoseconds") as raised:
        function(convert_table(table))
    assert raised.value.path == ("time",)
