"""Classification of the values of one field across many records."""

from collections.abc import Iterable
from typing import Any

from tensorconv.nest._registry import get_value_kind
from tensorconv.nest._value_kinds import NODE

_CHUNK_SIZE = 1024  # The number of lists that are scanned together, which bounds the cache.


def get_value_kinds(values: Iterable[Any]) -> int:
    """Return the union of the kinds that `values` have in a record."""
    kinds, lists = 0, []
    for value in values:
        if type(value) is list:
            lists.append(value)
            if len(lists) == _CHUNK_SIZE:
                kinds, lists = kinds | _get_list_kinds(lists), []
        else:
            kinds |= get_value_kind(value)
    return kinds | _get_list_kinds(lists)


def _get_list_kinds(lists: list[Any]) -> int:
    # If all lists are fields of one kind, so is the list of them, and shared rows are read once.
    if len(lists) > 1 and (combined := get_value_kind(lists)) != NODE:
        return combined
    kinds = 0
    for value in {id(value): value for value in lists}.values():
        kinds |= get_value_kind(value)
    return kinds
