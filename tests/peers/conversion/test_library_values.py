"""Values of other libraries inside lists: metadata, time scalars, and the cause of each error."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from PIL import Image
from results import assert_same

import tensorconv as tc


@pytest.mark.parametrize("dtype", [None, "float32", "longdouble"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([pd.Series(v).value_counts() for v in ([0, 0, 0, 1], [1, 1, 1, 0])], "labels"),
        ([pd.DataFrame({name: [1], "c": [0.5]}) for name in "ab"], "labels"),
        ([Image.new(mode, (2, 2)) for mode in ("RGBA", "CMYK")], "CMYK"),
    ],
)
def test_asarray_conflicting_metadata_raises_with_both_paths(rows, message, dtype):
    with pytest.raises(tc.ConversionError, match=rf"{message}.* but value\[0\]\[0\]") as caught:
        tc.asarray([[row] for row in rows], dtype)
    assert caught.value.path == (1, 0)


@pytest.mark.parametrize(
    ("item", "path", "message"),
    [
        (scipy.sparse.csr_array(np.eye(2)), (), r"sparse; call \.toarray\(\)"),
        (scipy.sparse.coo_matrix(np.eye(2)), (), r"sparse; call \.toarray\(\)"),
        (pa.table({"emb": [[1, 2], [3, 4]]}), (0, 0), "column 'emb' holds lists"),
        (torch.ones(2, requires_grad=True), (), r"\.detach\(\)"),
    ],
    ids=["csr", "coo", "table", "grad"],
)
def test_asarray_unreadable_library_value_raises_with_cause(item, path, message):
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.asarray([item])
    assert caught.value.path == (0, *path)


def test_asarray_library_exception_is_wrapped_and_chained():
    image = Image.new("L", (2, 2))
    image.close()
    with pytest.raises(tc.ConversionError, match=r"value\[1\]: .*closed image") as caught:
        tc.asarray([np.zeros((2, 2)), image])
    assert type(caught.value.__cause__) is ValueError


def test_asarray_pandas_time_scalars_keep_nanoseconds():
    timestamp = pd.Timestamp("2020-01-01 00:00:00.000000001")
    assert_same(tc.asarray([timestamp], "datetime64"), np.array([timestamp.value], "M8[ns]"))
    assert_same(tc.asarray(pd.Timedelta(5, "ns"), "m8[ns]"), np.array(5, "m8[ns]"))
    with pytest.raises(tc.ConversionError, match=r"value\[0\]: .* does not fit datetime64\[us\]"):
        tc.asarray([timestamp], "M8[us]")


def test_asarray_arrow_decimals_with_float_dtype_round():
    column = pa.array([Decimal("0.1"), None])
    assert_same(tc.asarray(column, "float32", missing=0), np.array([0.1, 0], "float32"))


def test_asarray_bfloat16_tensors_stack_and_widen():
    rows = [torch.tensor([0.5, 3], dtype=torch.bfloat16), torch.tensor([1, 2], dtype=torch.int8)]
    assert_same(tc.asarray(rows[:1]), np.array([[0.5, 3]], "bfloat16"))
    assert_same(tc.asarray(rows), np.array([[0.5, 3], [1, 2]], "float32"))


@pytest.mark.parametrize(
    "function",
    [
        lambda tensor: tc.asarray(tensor, copy=True),
        lambda tensor: tc.asarray(tensor, "float64"),
        lambda tensor: tc.asarray(tensor, "longdouble"),
        lambda tensor: tc.asarray([tensor]),
    ],
)
def test_asarray_copy_leaves_tensor_resizable(function):
    tensor = torch.ones(2)
    array = function(tensor)
    assert tensor.resize_(1000).shape == (1000,)
    assert array.ravel().tolist() == [1, 1]
