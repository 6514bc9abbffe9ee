"""Tensors exchanged with TensorFlow."""

import numpy as np
import tensorflow as tf

import tensorconv as tc


def test_tensorflow_tensor_converts_and_shares_trace():
    source = tf.constant(np.array([1, 2], "f4"))
    assert (tc.convert_to_tensor(source) + source).tolist() == [2, 4]
    double = tc.function(lambda x: x * 2, promote=True)
    kernel = tc.specialize(lambda x: lambda y: (x, y))
    for value in np.ones(2, "f4"), source:
        assert double(value).dtype == "float32"
        assert kernel(value)[0] == tc.TensorSpec([2], "float32")
        assert kernel(value)[1] is value
    assert double.cache_info().misses == kernel.cache_info().misses == 1


def test_export_to_tensorflow_keeps_values():
    assert tf.convert_to_tensor(tc.constant([1, 2], "float32")).numpy().tolist() == [1, 2]
