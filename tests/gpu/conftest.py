"""These tests need a GPU, and PyTorch, CuPy and JAX with CUDA support."""

import importlib.util
import os

import pytest

# JAX would reserve most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def has_gpu():
    if not all(map(importlib.util.find_spec, ["cupy", "jax", "torch"])):
        return False
    return importlib.import_module("torch").cuda.is_available()


@pytest.fixture(scope="session", autouse=True)
def _require_gpu():
    if not has_gpu():
        pytest.skip("it needs a GPU, PyTorch, CuPy and JAX")


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")
