import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from dm_env import specs
from results import assert_same
from source_checks import LARGE_INTEGER, assert_cast_is_checked, assert_converts, assert_rejects

import tensorconv as tc


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (tf.constant([[1.5]], tf.float16), np.float16([[1.5]])),
        (tf.constant([1.5], tf.bfloat16), np.array([1.5], ml_dtypes.bfloat16)),
        (tf.constant(3), np.array(3, "int32")),
        (tf.Variable([LARGE_INTEGER], dtype=tf.int64), np.array([LARGE_INTEGER])),
        (tf.constant([b"a\0"]), np.array([b"a\0"], object)),
    ],
)
def test_convert_tensor_is_exact(value, expected):
    assert_converts(value, expected)


def test_asarray_narrow_dtype_checks_values():
    assert_cast_is_checked(tf.constant)


def test_asarray_tensor_without_dense_values_raises():
    with tf.Graph().as_default():
        assert_rejects(tf.constant(1), "symbolic")
    for value in tf.sparse.from_dense([1]), tf.ragged.constant([[1], []]):
        with pytest.raises(tc.ConversionError, match=type(value).__name__):
            tc.asarray(value)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_asarray_constant_is_read_only(dtype):
    constant = tf.constant([1, 2], dtype)
    assert not tc.asarray(constant).flags.writeable
    assert not tc.unstack(constant[None])[0].flags.writeable
    tc.asarray(constant, copy=True)[:] = 0
    with pytest.raises(tc.TensorconvError, match=r"written|writable"):
        tc.stack([7, 8], out=constant)
    assert constant.numpy().tolist() == [1, 2]


def test_convert_tensorflow_or_dm_env_spec_sets_dtype_and_shape():
    for spec in (
        {"x": tf.TensorSpec([None], tf.float32), "n": tf.TensorSpec(None, tf.int64)},
        {"x": specs.Array((2,), "float32"), "n": specs.DiscreteArray(3, np.int64)},
    ):
        expected = {"x": np.float32([1, 2]), "n": np.array(1)}
        assert_same(tc.convert({"x": (1, 2), "n": 1.0}, spec=spec), expected)
        with pytest.raises(ValueError, match="its spec has"):
            tc.stack([{"x": [[1, 2]], "n": 1}], spec=spec)
