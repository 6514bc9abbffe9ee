"""The cases for tensors."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job, define_inputs

_TO_TENSOR = Job("convert_to_tensor", 15, 6)
_EAGER = Job("eager a + b", 2.5, 2)

_VALUES: dict[str, Callable[[], Any]] = {
    "a float": lambda: 0.25,
    "3 floats": lambda: [0.5, 1.5, 2.5],
    "10,000 floats": lambda: inputs.make_numbers(random.Random.random, 10_000),
    "32 by 16 ints": lambda: np.arange(512).reshape(32, 16).tolist(),
    "an array of 16 by 16": lambda: inputs.make_floats(16, 16),
}
_CONSTRUCTORS = {
    "PyTorch": "torch.tensor",
    "JAX": "jax.numpy.array",
    "TensorFlow": "tensorflow.constant",
}


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    for name, make_value in _VALUES.items():
        # For Python numbers the frameworks would choose 32 bits, so they are given the dtype.
        value = make_value()
        dtype = "" if isinstance(value, np.ndarray) else f", dtype={{}}.{np.asarray(value).dtype}"
        baselines = {
            "PyTorch": f"torch.as_tensor(x{dtype.format('torch')})",
            "TensorFlow": f"tensorflow.convert_to_tensor(x{dtype.format('tensorflow')})",
        }
        variables = define_inputs(x=make_value)
        yield Case(_TO_TENSOR, name, variables, "tc.convert_to_tensor(x)", baselines)
    for name, size, call in ("16 floats", 16, "a + b"), ("256 floats and a number", 256, "a + 2.0"):
        template = f"a = {{0}}(x); b = {{0}}(x); {call}"
        baselines = {label: template.format(function) for label, function in _CONSTRUCTORS.items()}
        variables = define_inputs(x=functools.partial(inputs.make_floats, size))
        yield Case(_EAGER, name, variables, template.format("tc.constant"), baselines)
