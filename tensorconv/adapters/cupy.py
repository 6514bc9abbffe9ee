"""The adapter for CuPy's arrays."""

from typing import Any

from tensorconv.adapters.results import Adapter, AdapterError


def _reject_array(array: Any) -> Any:
    raise AdapterError(
        'the CuPy array is on a GPU; call .get() on it first, or pass device="cpu" to convert'
    )


ADAPTERS = {"ndarray": Adapter(_reject_array)}
