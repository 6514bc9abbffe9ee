"""The adapter for Pint's quantities."""

import operator
from typing import Any

from tensorconv.adapters.results import Adapter, Attribute


def get_unit(quantity: Any) -> list[Attribute]:
    """Return the physical unit of `quantity`."""
    return [Attribute("unit", f"{quantity.units:D}", "call .to() to give the values one unit")]


ADAPTERS = {"PlainQuantity": Adapter(operator.attrgetter("magnitude"), get_unit)}
