"""Calls on rows that a test moves to a device. Each must match the same call on the host."""

import numpy as np
import pytest

import tensorconv as tc
from tensorconv import Pack, Pad


def make_rows(*shapes, dtype="int32"):
    rng = np.random.default_rng(0)
    arrays = [shape if shape is None else rng.integers(1, 200, shape) for shape in shapes]
    return [{"x": array if array is None else np.asarray(array, dtype)} for array in arrays]


DENSE, SCALARS = make_rows((2, 3), (2, 3)), make_rows((), (), ())
RAGGED, IMAGES = make_rows((3, 2), (0, 2), (5, 2)), make_rows((2, 3, 4), (2, 5, 1))
WIDTHS = make_rows((2, 3), (1, 5))
PAIRS = [{**row, "y": other["x"]} for row, other in zip(RAGGED, make_rows(1, 7, 2), strict=True)]
MASKED, PACKED = {"x": Pad(-1, mask="m", lengths="n")}, {"x": Pack(offsets="o", positions="p")}

# The library of the device must build these itself.
DEVICE_CASES = [
    (tc.stack, DENSE, {}),
    (tc.stack, SCALARS, {"pad": 0}),
    (tc.stack, SCALARS, {"pack": True}),
    (tc.stack, DENSE, {"axis": -1}),
    (tc.stack, DENSE, {"spec": {"x": np.zeros((2, 3), "int32")}}),
    (tc.stack, make_rows(3, 3, dtype="uint8"), {"dtype": "float32"}),
    (tc.stack, make_rows(3, 1, dtype="float16"), {"float_dtype": "float32", "pad": 0.5}),
    (tc.stack, make_rows(3, 1, dtype="bool"), {"pad": False}),
    (tc.stack, RAGGED, {"pad": MASKED}),
    (tc.stack, RAGGED, {"pad": MASKED, "axis": 1, "dtype": {"m": "int8"}}),
    (tc.stack, RAGGED, {"pad": Pad(side="left", multiple_of=4)}),
    (tc.stack, RAGGED, {"pad": Pad(length=4, truncate="left")}),
    (tc.stack, RAGGED, {"pad": Pad(max_length=2, truncate=True, side="left")}),
    (tc.stack, IMAGES, {"pad": {"x": Pad(7, axis=(-1, 1), mask="m")}}),
    (tc.stack, PAIRS, {"pad": Pad(group="g")}),
    (tc.stack, RAGGED, {"pack": PACKED}),
    (tc.concat, RAGGED, {}),
    (tc.concat, make_rows((2, 3), (2, 1)), {"axis": -1}),
    (tc.concat, WIDTHS, {"pad": {"x": Pad(9, side="left", mask="m")}}),
    (tc.concat, WIDTHS, {"pad": 0, "axis": 1}),
]
# These go through the host, or raise.
HOST_CASES = [
    (tc.stack, DENSE, {"dtype": "uint8"}),
    (tc.stack, make_rows(2, None), {"missing": -1}),
    (tc.stack, make_rows(2, None), {"missing": -1, "pad": MASKED}),
    (tc.stack, [*make_rows(2, dtype="int8"), *make_rows(2, dtype="uint8")], {}),
    (tc.stack, DENSE, {"dtype": "int8"}),
    (tc.stack, DENSE, {"axis": 3}),
    (tc.stack, DENSE, {"spec": {"x": np.zeros((2, 4), "int32")}}),
    (tc.stack, make_rows(2, None), {}),
    (tc.stack, RAGGED, {}),
    (tc.stack, RAGGED, {"pad": 0.5}),
    (tc.stack, RAGGED, {"pad": Pad(length=4)}),
    (tc.stack, IMAGES, {"pad": 0}),
    (tc.stack, SCALARS, {"pad": MASKED}),
    (tc.concat, WIDTHS, {}),
    (tc.concat, SCALARS, {}),
]
UNSTACK_CASES = [
    (DENSE, {}),
    (DENSE, {"axis": 1}),
    (RAGGED, {"pad": MASKED}),
    (RAGGED, {"pad": {"x": Pad(side="left", mask="m")}, "axis": 1}),
    (RAGGED, {"pack": PACKED}),
]


def move_arrays(move, structure):
    return tc.nest.map_structure(lambda leaf: None if leaf is None else move(leaf), structure)


def assert_same_values(actual, expected, read):
    """Compare two structures. `read` asserts that an array is on the device, and returns it."""
    tc.nest.assert_same_structure(actual, expected)
    for left, right in zip(tc.nest.flatten(actual), tc.nest.flatten(expected), strict=True):
        array = read(left)
        # JAX narrows 64-bit integers.
        assert array.dtype == right.dtype or (right.dtype, array.dtype) == (np.int64, np.int32)
        assert array.shape == right.shape
        assert array.tolist() == right.tolist()


def assert_call_matches_host(function, rows, options, move, read):
    try:
        expected = function(rows, **options)
    except tc.TensorconvError as error:
        expected = error
    if not isinstance(expected, Exception):
        assert_same_values(function(move_arrays(move, rows), **options), expected, read)
        return
    with pytest.raises(type(expected)) as caught:
        function(move_arrays(move, rows), **options)
    assert (str(caught.value), caught.value.path) == (str(expected), expected.path)


def assert_unstack_matches_host(rows, options, move, read):
    batch = move_arrays(move, tc.stack(rows, **options))
    for copy in False, True:
        assert_same_values(tc.unstack(batch, copy=copy, **options), rows, read)
