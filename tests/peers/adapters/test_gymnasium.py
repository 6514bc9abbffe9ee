import numpy as np
import pytest
from gymnasium import spaces
from results import assert_same

import tensorconv as tc


def test_convert_space_as_spec_sets_dtype_and_shape():
    spec = spaces.Dict(x=spaces.Box(0, 9, (2,)), n=spaces.Discrete(3))
    expected = {"x": np.float32([1, 2]), "n": np.array(1)}
    assert_same(tc.convert({"x": (1, 2), "n": 1.0}, spec=spec), expected)
    with pytest.raises(ValueError, match="its spec has"):
        tc.stack([{"x": [[1, 2]], "n": 1}], spec=spec)
