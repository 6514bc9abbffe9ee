"""The adapters for TensorFlow."""

from typing import Any

import numpy as np

from tensorconv.adapters.results import Adapter, AdapterError, make_readonly_view


def _read_tensor(tensor: Any) -> Any:
    if isinstance(result := tensor.__array__(), bytes):
        return result
    # A tensor is immutable, but `__array__` returns a writable view of its memory.
    array = np.asarray(result)
    return array if array.base is None else make_readonly_view(array)


def _reject_symbolic_tensor(tensor: Any) -> Any:
    raise AdapterError("a symbolic TensorFlow tensor has no values; convert it outside tf.function")


ADAPTERS = {
    "EagerTensor": Adapter(_read_tensor),
    "SymbolicTensor": Adapter(_reject_symbolic_tensor),
}
