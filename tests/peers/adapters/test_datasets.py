import datasets
import numpy as np
import pytest
from results import assert_same
from source_checks import LARGE_INTEGER, assert_converts, assert_null_needs_missing

import tensorconv as tc

DATASET = datasets.Dataset.from_dict(
    {"n": [1, 2, 3], "pair": [[1, 2], [3, 4], [5, 6]], "info": [{"x": 0.5}] * 3}
)


def test_convert_column_gives_one_array():
    assert_converts(DATASET["n"], np.array([1, 2, 3]))
    assert_converts(DATASET.select([2, 0])["pair"], np.array([[5, 6], [1, 2]]))
    assert_converts(DATASET["info"]["x"], np.array([0.5] * 3))
    assert_same(tc.concat([DATASET["n"], DATASET["n"]]), np.array([1, 2, 3] * 2))


@pytest.mark.parametrize("name", ["numpy", "arrow", "pandas", "polars"])
def test_asarray_formatted_column_gives_values(name):
    assert tc.asarray(DATASET.with_format(name)["pair"]).tolist() == DATASET["pair"][:]


def test_asarray_column_with_null_stays_exact():
    assert_null_needs_missing(datasets.Dataset.from_dict({"n": [LARGE_INTEGER, None]})["n"])


def test_stack_dataset_applies_transform():
    dataset = DATASET.with_transform(lambda batch: {"n": [n * 10 for n in batch["n"]]})
    assert_same(tc.asarray(dataset["n"]), np.array([10, 20, 30]))
    assert_same(tc.stack(dataset), {"n": np.array([10, 20, 30])})


def test_asarray_array_feature_keeps_shape():
    values = np.arange(12, dtype="int16").reshape(2, 2, 3)
    features = datasets.Features(x=datasets.Array2D((2, 3), "int16"))
    table = datasets.Dataset.from_dict({"x": values}, features).with_format("arrow")[:]
    assert_same(tc.asarray(table["x"]), values)
