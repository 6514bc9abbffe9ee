"""Both cores give the same results and errors for the values of other libraries."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from parameter_matrix import find_core_mismatches
from PIL import Image
from source_checks import LARGE_INTEGER

import tensorconv as tc

TABLES = [
    {"a": [1, 2], "b": [0.5, 1], "c": [3, 4]},
    {"a": [LARGE_INTEGER], "b": [0.5]},
    {"a": [True], "b": np.ones(1, "i1")},
    {"a": [-1], "b": np.ones(1, "u8")},
    {"a": [1.5], "b": [2.5]},
    {"a": [1], "b": ["x"]},
    {"a": ["x", "yz"], "b": ["", "w"]},
    {"a": ["x", None], "b": ["", "w"]},
    {"a": np.ones(1, "M8[ms]"), "b": np.ones(1, "M8[us]")},
    {"a": np.ones(0, "i1"), "b": np.ones(0, "f4")},
]
NULLABLE_TABLES = [
    {"a": pa.array([1, None], "int8"), "b": pa.array([None, 0.5], "float32")},
    {"a": pa.array([None, LARGE_INTEGER]), "b": pa.array([1, 2], "uint8")},
    {"a": pa.array([LARGE_INTEGER, None]), "b": pa.array([0.5, 1])},
    {"a": pa.array([None, None], "int16"), "b": pa.array([1, None], "int8")},
    {"a": pa.array([True, None]), "b": pa.array([1, 2], "int8")},
    {"a": pa.array([1, None]), "b": pa.array(["x", None])},
]
MASKED_DTYPES = {
    pa.int8(): pd.Int8Dtype(),
    pa.int64(): pd.Int64Dtype(),
    pa.float32(): pd.Float32Dtype(),
}
NESTED = [
    *[[[1, 2], [3, 300]], [[[0.5]], [[1]]], [[1], [2, 3]], [[1], None], [[1, None]], [[], []]],
    *[[["a"], ["b"]], [[True]], [[1], []]],
]
LABELLED = pd.Series({"x": 1, "y": 300})
COLUMNS = [
    *[
        ([1, None], "int8"),
        ([LARGE_INTEGER, None], "int64"),
        ([1, 2], "uint64"),
        ([None, None], "float32"),
    ],
    *[([0.5, None], "float32"), ([None, 1e300], "float64"), ([None], "int32"), ([], "int16")],
]
VALUES = [
    *[create(table) for table in TABLES for create in (pd.DataFrame, pa.table, pl.DataFrame)],
    *[
        create(table)
        for table in NULLABLE_TABLES
        for create in (pa.table, pa.record_batch, pl.DataFrame)
    ],
    *[pa.table(table).to_pandas(types_mapper=pd.ArrowDtype) for table in NULLABLE_TABLES],
    *[pa.table(table).to_pandas(types_mapper=MASKED_DTYPES.get) for table in NULLABLE_TABLES[:3]],
    *[[LABELLED, other] for other in (LABELLED / 2, LABELLED[::-1], pd.Series([1, 2]), [1, 2])],
    *[pd.Series([1, 2], index) for index in ([1, 0], pd.date_range("2020", periods=2))],
    pd.DataFrame({"a": pd.Categorical([1, 2]), "b": pd.array([3, 4]), "c": [object(), None]}),
    pd.DataFrame({"a": pd.Categorical([1, 2]), "b": pd.array([3, 4]), "c": [0.5, 1]}),
    pd.DataFrame({"a": pd.date_range("2020", periods=2, tz="UTC"), "b": [1, 2]}),
    *[
        create(items)
        for items in NESTED
        for create in (pa.array, pl.Series, lambda x: pa.chunked_array([x]))
    ],
    *[pa.chunked_array([items, items]) for items in NESTED[:2]],
    pa.array([[9], [1, 2], [3, 300], [9]], pa.large_list(pa.int16()))[1:3],
    pa.FixedSizeListArray.from_arrays(pa.array(range(7))[1:], 2)[1:],
    pa.array([[[1], [2]], [[3], [4]], [[5], [6]]], pa.list_(pa.list_(pa.int8(), 1)))[1:],
    *[pl.Series(np.arange(12).reshape(shape))[1:] for shape in ((6, 2), (3, 2, 2))],
    pl.Series([[1, None], [2, 3]], dtype=pl.Array(pl.Int8, 2)),
    pl.Series([[], []], dtype=pl.Array(pl.Int8, 0)),
    pa.chunked_array([pa.array([1, 2], pa.timestamp("ms"))]),
    *[pa.scalar(item, name) for item, name in ((1, "uint8"), (0.1, "float32"), (None, "int8"))],
    *[Image.new(mode, (1, 2), 3) for mode in ("P", "I", "F")],
    pd.DataFrame(np.arange(6.0).reshape(3, 2) * 100, copy=True),
    pa.chunked_array([[], [None], [1], []], "int8"),
    *[pl.Series([1, None], dtype=dtype) for dtype in (pl.Object, pl.Int128, pl.Date)],
    *[pa.array([0, *items], name)[1:] for items, name in COLUMNS],
    *[pa.chunked_array([items, items], name) for items, name in COLUMNS],
    *[pl.Series(pa.array(items, name)) for items, name in COLUMNS],
    *[pd.Series(items, dtype=name.title().replace("Ui", "UI")) for items, name in COLUMNS],
    *[
        create(items)
        for items in (["a", "b"], [None, "a"], [True, None])
        for create in (pd.Series, pa.array, pl.Series)
    ],
    *[pd.Series([None], dtype="str"), pd.Categorical([1, None]), pd.Index([1, None], "Int8")],
    *[pd.RangeIndex(2), pd.Series([1, None], dtype="int8[pyarrow]"), pa.array([1.5], "float16")],
    *[pa.array([1], pa.timestamp("s", zone)) for zone in (None, "UTC")],
    *[pa.array([1, None], pa.timestamp("s")), pa.array([1], pa.duration("s"))],
    *[pa.array([[1, None], [2, 3]], pa.list_(pa.int8(), 2)), pa.table({"a": [1, None]})],
    *[torch.arange(6).reshape(2, 3).T, torch.ones(300, 2).T, torch.tensor([1j, 2]).conj().imag],
    *[torch.tensor([1.5, 300]).bfloat16(), torch.ones(2, 2).bfloat16().T, torch.ones(1).expand(2)],
    *[torch.nn.Parameter(torch.ones(1).bfloat16(), grad) for grad in (False, True)],
    *[
        torch.ones(1, dtype=torch.bfloat16, requires_grad=True),
        torch._neg_view(torch.ones(1).bfloat16()),
    ],
]


@pytest.mark.skipif(tc.CORE != "compiled", reason="needs both cores")
@pytest.mark.parametrize("index", range(len(VALUES)))
def test_cores_library_value_with_any_options_agree(index):
    assert find_core_mismatches(VALUES[index], sample_size=32, seed=index)[:3] == []
