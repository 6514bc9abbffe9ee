import numpy as np
import pint
import pytest
from source_checks import assert_converts, parametrize_row_functions

import tensorconv as tc

Quantity = pint.get_application_registry().Quantity


@pytest.mark.parametrize("magnitude", [3, np.int8([1, 2])])
def test_convert_quantity_gives_magnitude(magnitude):
    assert_converts(Quantity(magnitude, "m"), np.asarray(magnitude))


@parametrize_row_functions
def test_stack_quantities_of_other_units_raises(join_rows):
    for join in join_rows, tc.concat:
        join([Quantity(np.ones(2), unit) for unit in ("m * s", "second * meter")])
        with pytest.raises(tc.ConversionError, match=r"unit 'kilometer', but .* has 'meter'"):
            join([Quantity(np.ones(2), unit) for unit in ("m", "km")])


def test_stack_scalar_quantities_of_other_units_raises():
    with pytest.raises(tc.ConversionError, match=r"records\[1\]\['x'\]: it has the unit"):
        tc.stack([{"x": Quantity(1, "m")}, {"x": Quantity(1, "s")}])


def test_unstack_fields_may_have_other_units():
    rows = tc.unstack({"x": Quantity(np.ones(1), "m"), "t": Quantity(np.zeros(1), "s")})
    assert rows == [{"x": 1, "t": 0}]
