import numpy as np
import pytest
import xarray as xr
from source_checks import assert_converts, parametrize_row_functions

import tensorconv as tc

VALUES = np.int16([[1, 2], [3, 4]])
ARRAY = xr.DataArray(VALUES, {"band": ["r", "g"], "x": [0.5, 1.5]}, attrs={"units": "m"})


def test_convert_data_array_is_exact():
    assert_converts(ARRAY.T, VALUES.T)
    assert_converts(ARRAY.variable, VALUES)


@parametrize_row_functions
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ARRAY.T, "dimension names"),
        (ARRAY.assign_attrs(units="km"), "unit 'km'"),
        (ARRAY.assign_coords(band=["r", "b"]), "labels"),
        (ARRAY[:, ::-1], "labels"),
    ],
    ids=["dimensions", "units", "text labels", "permuted labels"],
)
def test_stack_arrays_with_other_metadata_raises(join_rows, other, message):
    join_rows([ARRAY, ARRAY.assign_coords(x=[2.5, 3.5])])
    with pytest.raises(tc.ConversionError, match=message):
        join_rows([ARRAY, other])
