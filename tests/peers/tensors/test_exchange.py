"""Tensors exchanged with PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorconv as tc

MAKERS = [torch.tensor, jnp.array]


@pytest.mark.parametrize("make", MAKERS)
def test_framework_array_converts_and_shares_trace(make):
    source = make(np.array([1, 2], "f4"))
    assert (tc.convert_to_tensor(source) + source).tolist() == [2, 4]
    double, kernel = (
        tc.function(lambda x: x * 2, promote=True),
        tc.specialize(lambda x: lambda y: (x, y)),
    )
    for value in np.ones(2, "f4"), source:
        assert double(value).dtype == "float32"
        assert kernel(value)[0] == tc.TensorSpec([2], "float32")
        assert kernel(value)[1] is value
    assert double.cache_info().misses == kernel.cache_info().misses == 1


def test_export_to_framework_copies():
    tensor = tc.constant([1, 2], "float32")
    for exported in (
        torch.from_dlpack(tensor),
        torch.asarray(tensor),
        tc.convert(tensor, to="torch"),
    ):
        assert exported.add_(1).tolist() == [2, 3]
    for exported in (
        jnp.asarray(tensor),
        jax.dlpack.from_dlpack(tensor),
    ):
        assert np.asarray(exported).tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")
def test_torch_tensor_in_state_is_not_stale():
    weight = torch.ones(2)
    scaled = tc.function(lambda x: x * np.asarray(weight))
    assert scaled(np.ones(2)).tolist() == [1, 1]
    weight.mul_(3)
    assert scaled(np.ones(2)).tolist() == [3, 3]
