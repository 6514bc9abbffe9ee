"""The adapters for xarray's labelled arrays."""

import operator
from typing import Any

from tensorconv.adapters.pandas import IndexLabels
from tensorconv.adapters.pint import get_unit
from tensorconv.adapters.results import Adapter, Attribute, Labels


def _get_metadata(array: Any) -> list[Attribute | Labels]:
    hint = "call .transpose() or .rename() to give the arrays the same dimensions"
    metadata: list[Attribute | Labels] = [Attribute("dimension names", array.dims, hint)]
    if (unit := array.attrs.get("units")) is not None:
        metadata.append(Attribute("unit", str(unit), "convert the values to one unit"))
    elif hasattr(array.data, "magnitude"):
        metadata += get_unit(array.data)
    indexes = getattr(array, "indexes", {})
    for axis, dimension in enumerate(array.dims):
        if dimension in indexes:
            metadata.append(IndexLabels(axis, indexes[dimension], "elements"))
    return metadata


ADAPTERS = dict.fromkeys(
    ["DataArray", "Variable"], Adapter(operator.attrgetter("data"), _get_metadata)
)
