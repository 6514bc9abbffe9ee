"""The adapters for NumPy's scalars and for subclasses of `ndarray`."""

from typing import Any

import numpy as np

from tensorconv.adapters import protocols
from tensorconv.adapters.results import Adapter, Attribute, apply_null_mask


def _read_masked_array(array: Any) -> Any:
    null_mask = array.mask
    if null_mask is np.ma.nomask:
        return np.asarray(array)
    if null_mask.dtype.names is not None:  # An element is null if any of its fields is.
        field_mask = np.ascontiguousarray(null_mask).view(bool).reshape(*null_mask.shape, -1)
        null_mask = field_mask.any(axis=-1)
    return apply_null_mask(np.asarray(array), np.asarray(null_mask))


def _get_unit(array: Any) -> list[Attribute]:
    """Return the physical unit of a subclass, under the names that Astropy and unyt use."""
    for name in "unit", "units":
        unit = getattr(array, name, None)
        if unit is not None and not isinstance(unit, np.ndarray):
            return [Attribute("unit", str(unit), "convert the values to one unit")]
    return []


def _select_array_adapter(cls: type) -> Adapter:
    is_numpy_class = str(cls.__module__).partition(".")[0] == "numpy"
    return Adapter(np.asarray, None if is_numpy_class else _get_unit)


def _select_scalar_adapter(cls: type) -> Adapter:
    if issubclass(cls, np.void | str | bytes | float | complex):
        return protocols.select_adapter(cls)
    return Adapter(np.asarray)


ADAPTERS = {
    "MaskedArray": Adapter(_read_masked_array),
    "MaskedConstant": protocols.NULL_ADAPTER,
    "generic": _select_scalar_adapter,
    "ndarray": _select_array_adapter,
}
