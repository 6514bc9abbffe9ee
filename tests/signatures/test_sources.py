"""Inputs and attrs from every kind of source."""

import ml_dtypes
import numpy as np
import pytest

import tensorconv as tc


@tc.api(inputs={"x": "T", "y": "T"}, attrs={"T": "type"})
def convert_pair(x, y):
    return x, y


@tc.api(inputs={"x": "string"})
def convert_text(x):
    return x


def convert_attr(spec, value):
    return tc.APIInfo.from_specs("f", {}, {"a": spec}, ["a"]).convert(value)[0][0]


@pytest.mark.parametrize("step", [1, -1])
def test_api_mixed_tensors_in_list_raise(step):
    with pytest.raises(TypeError, match="x holds tensors of float32 and float64"):
        convert_pair([tc.constant(1, "f4"), tc.constant(0.1)][::step], 1)


def test_api_fixed_width_text_becomes_string_dtype():
    x, y = convert_pair(tc.constant(np.array(["a"])), np.array(["bcd"]))
    assert x.dtype == y.dtype == np.dtypes.StringDType()


def test_api_string_input_accepts_bytes():
    assert convert_text([np.array([b"a"])]).tolist() == [[b"a"]]
    assert convert_text(tc.constant(np.array([b"a"]))).tolist() == [b"a"]
    with tc.Graph().as_default():
        assert convert_text(x := tc.placeholder("S3", [2])) is x


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ("int", np.timedelta64(3, "ns")),
        ("float", np.datetime64(3, "ns")),
        ("int", np.ma.masked),
        ("bool", np.ma.array(True, mask=True)),
        ("type", tc.constant(1)),
        ("type", np.float32(1)),
        ("type", []),
    ],
)
def test_convert_attr_of_wrong_type_raises(spec, value):
    with pytest.raises(TypeError, match=r"f\(\): a must be"):
        convert_attr(spec, value)


@pytest.mark.parametrize(
    ("spec", "value", "expected"),
    [
        ("string", np.bytes_(b"a"), b"a"),
        ("string", tc.constant("a"), "a"),
        ("int", tc.Variable(3), 3),
        ("float", np.array(0.5, ">f4"), 0.5),
    ],
)
def test_convert_attr_unwraps_library_scalars(spec, value, expected):
    actual = convert_attr(spec, value)
    assert (actual, type(actual)) == (expected, type(expected))


def test_api_conversion_function_receives_declared_dtype():
    class Point:
        pass

    handle = tc.register_tensor_conversion_function(
        (Point, list), lambda value, dtype, name, as_ref: tc.constant((1, 2), dtype)
    )
    try:
        checked = tc.api(inputs={"x": "float32"})(lambda x: x)
        np.testing.assert_array_equal(checked(Point()), np.array([1, 2], "f4"), strict=True)
        assert checked([7]).tolist() == [7]
    finally:
        handle.remove()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_api_array_of_declared_dtype_is_not_copied(dtype, is_fixed):
    attrs = {} if is_fixed else {"T": "type"}
    specs = dict.fromkeys("xy", f"{dtype.__name__ if is_fixed else 'T'}[n]")
    array = np.ones(4, dtype)[::2]
    x, y = tc.api(specs, attrs)(lambda x, y: (x, y))(array, [1, 2])
    assert x is array
    assert (y.dtype, y.tolist()) == (dtype, [1, 2])
