"""Arrays and tables of other libraries as inputs of `api`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import tensorconv as tc


def test_convert_table_as_list_input_gives_rows():
    info = tc.APIInfo.from_specs("f", {"rows": "N * int64"}, {"N": "int"}, ["rows"])
    (rows,), _ = info.convert(pd.DataFrame({1: [5], 2: [6]}))
    assert [row.tolist() for row in rows] == [[5, 6]]


@pytest.mark.parametrize("make_array", [torch.tensor, jnp.array, pd.DataFrame])
def test_api_checks_shapes_of_library_arrays(make_array):
    function = tc.api({"x": "T[n, k]", "y": "T[k]"}, {"T": "type"})(lambda x, y: x @ y)
    x = make_array(np.ones((1, 2), "f4"))
    np.testing.assert_array_equal(function(x, [1, 2]), np.array([3], "f4"), strict=True)
    with pytest.raises(tc.ShapeError, match=r"size k is 1 in y .* 2 in x of shape \(1, 2\)"):
        function(x, [1])
