"""The adapter and the exporter for JAX."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.adapters.results import Adapter, AdapterError, Array

_ROUNDING_HINTS = {
    "f": 'pass float_dtype="float32" to round it',
    "c": 'pass dtype="complex64" to round it',
}


def _reject_tracer(tracer: Any) -> Any:
    raise AdapterError("a JAX tracer has no values; convert it outside jit, grad and vmap")


def _reject_key_array(keys: Any) -> Any:
    raise AdapterError("NumPy has no dtype for JAX's random keys; call jax.random.key_data first")


def export_arrays(arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None) -> Any:
    """Return `arrays` as a list of JAX arrays, which share no memory that the caller can write."""
    return sys.modules["jax"].device_put(prepare_arrays(arrays, owned, copy))


def prepare_arrays(
    arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None
) -> list[Array]:
    """Return private ndarrays that have the values of `arrays`, in dtypes that JAX keeps."""
    jax = sys.modules["jax"]
    if copy is False and arrays:
        raise AdapterError("copy=False, but a JAX array must not share memory that can change")
    sources = []
    for index, array in enumerate(arrays):
        dtype = array.dtype
        is_number = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
        if not is_number or dtype.char in "gG":
            raise AdapterError(f"JAX has no dtype for {dtype}", array_index=index)
        target_dtype = jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.name)
        if target_dtype != dtype:
            array = _narrow_array(array, target_dtype, index)
        elif not (owned if isinstance(owned, bool) else owned[index]):
            array = array.copy()  # On the CPU `device_put` may alias its argument.
        sources.append(array)
    return sources


def _narrow_array(array: Array, dtype: np.dtype[Any], array_index: int) -> Array:
    """Cast `array` to the 32-bit `dtype`, and raise if an element changes."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
    is_changed = result != array
    if np.count_nonzero(is_changed):
        is_changed = np.zeros(array.shape, bool)
        for get_part in np.real, np.imag:  # NaN differs from itself, in either part.
            is_changed |= (get_part(result) != get_part(array)) & ~np.isnan(get_part(array))
        if is_changed.any():
            index = tuple(map(int, np.unravel_index(is_changed.argmax(), array.shape)))
            reason = (
                f"{array[index]} does not fit {dtype}, which JAX narrows {array.dtype} to unless "
                "jax_enable_x64 is set"
            )
            raise AdapterError(reason, index, _ROUNDING_HINTS.get(dtype.kind, ""), array_index)
    return result


ADAPTERS = {
    "ArrayImpl": Adapter(np.asarray),
    "PRNGKeyArray": Adapter(_reject_key_array),
    "Tracer": Adapter(_reject_tracer),
}
