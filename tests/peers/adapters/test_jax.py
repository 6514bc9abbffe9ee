import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from source_checks import assert_cast_is_checked, assert_converts, assert_rejects

import tensorconv as tc


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int4"]
)
def test_convert_array_matches_tolist(name):
    array = jax.device_put(np.arange(6).reshape(2, 3).astype(name))
    assert_converts(array, np.array(array.tolist(), name))
    exported = tc.convert(array, to="jax")
    assert (exported.dtype, exported.tolist()) == (array.dtype, array.tolist())


def test_asarray_narrow_dtype_checks_values():
    assert_cast_is_checked(jnp.array)


def test_asarray_array_without_values_raises():
    deleted = jnp.ones(2)
    deleted.delete()
    assert_rejects(deleted, "deleted")
    assert_rejects(jax.random.key(0), "key_data")
    jax.make_jaxpr(lambda tracer: assert_rejects(tracer, "tracer has no values"))(1.0)


def test_convert_to_jax_narrows_only_exact_values():
    result = tc.convert({"n": [1], "x": [0.5, np.nan], "s": "a"}, to="jax")
    assert (result["n"].dtype, result["x"].dtype, result["s"]) == ("int32", "float32", "a")
    with pytest.raises(tc.ConversionError, match=r"\['n'\]\[1\]: 2147483648 does not fit int32"):
        tc.convert({"a": 1, "n": [1, 2**31]}, to="jax")
    with pytest.raises(tc.ConversionError, match=r"records\[1\]\['x'\]: 0.1 .*float_dtype="):
        tc.stack([{"x": 0.5}, {"x": 0.1}], to="jax")
    for value in 1e300, complex(np.nan, 0.1), 2**63:
        with pytest.raises(tc.ConversionError, match="does not fit"):
            tc.convert([value], to="jax")
    assert tc.convert([0.1], to="jax", float_dtype="float32")[0] == np.float32(0.1)
    with jax.enable_x64(True):
        assert tc.convert([0.1], to="jax").tolist() == [0.1]


def test_convert_text_to_jax_raises():
    with pytest.raises(tc.ConversionError, match=r"structure\['x'\]: JAX has no dtype for <U1"):
        tc.convert({"x": np.array(["a"])}, to="jax")


def test_convert_to_jax_does_not_alias_source():
    for _ in range(20):
        array = np.zeros(1000, "float32")
        exported = tc.convert(array, to="jax")
        array += 1
        assert not np.asarray(exported).any()


def test_convert_to_jax_normalizes_bool_bytes():
    array = np.full((64, 64), 255, "uint8").view(bool)
    for exported in tc.convert(array, to="jax"), tc.stack([array], to="jax"):
        assert np.asarray(exported == True).all()  # noqa: E712


def test_stack_failed_export_leaves_out_unchanged():
    out = np.zeros(2)
    with pytest.raises(tc.ConversionError, match="does not fit float32"):
        tc.stack([0.1, 0.2], out=out, to="jax")
    assert not out.any()


def test_convert_to_jax_matches_device_put():
    def get_properties(x):
        return type(x), x.dtype, x.committed, x.weak_type, x.sharding, np.asarray(x).tobytes()

    values = np.float32([1e-44, -0.0, np.nan, np.inf])
    arrays = [values, np.array(7, "i1"), np.zeros((0, 2), bool), values.astype(ml_dtypes.bfloat16)]
    actual, expected = tc.convert(arrays, to="jax"), jax.device_put(arrays)
    assert [*map(get_properties, actual)] == [*map(get_properties, expected)]
