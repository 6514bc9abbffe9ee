"""The order in which the keys of a mapping are visited."""

import enum
import itertools
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

_END_OF_TUPLE = object()
_STR_AND_INT = frozenset([str, int])
_SCALAR_TYPES = frozenset([str, bytes, int, float, bool, type(None)])


class UnorderedKeys(tuple[Any, ...]):
    """Keys that have no strict total order, in the iteration order of their mapping."""

    __slots__ = ()


def sort_keys(keys: Iterable[Any]) -> tuple[Any, ...]:
    """Sort `keys` so that equal mappings give equal results, or return `UnorderedKeys`.

    >>> sort_keys(["b", 2, "a", 0.5, None])
    (None, 0.5, 2, 'a', 'b')
    """
    keys = tuple(keys)
    classes: set[Any] = set(map(type, keys))
    if len(classes) == 1:
        if (cls := classes.pop()) is str or cls is int:
            return tuple(sorted(keys))
        if _is_unordered_enum(cls):
            indices = dict(zip(cls.__members__, itertools.count()))
            if all(key._name_ in indices for key in keys):
                return tuple(sorted(keys, key=lambda key: indices[key._name_]))
    if classes == _STR_AND_INT:
        integers = sorted([key for key in keys if type(key) is int])
        return (*integers, *sorted([key for key in keys if type(key) is str]))
    try:
        if not _contain_arrays(keys) and _is_strictly_increasing(ordered := sorted(keys)):
            return tuple(ordered)
    except TypeError:
        pass
    sort_values = [_make_sort_value(key) for key in keys]
    try:
        order = sorted(range(len(keys)), key=sort_values.__getitem__)
        if _is_strictly_increasing([sort_values[index] for index in order]):
            return tuple(keys[index] for index in order)
    except TypeError:
        pass
    return UnorderedKeys(keys)


def _is_unordered_enum(cls: Any) -> bool:
    """Return whether `cls` is an enum whose members do not support `<`."""
    has_order = cls.__lt__ is not object.__lt__ or cls.__gt__ is not object.__gt__  # type: ignore[operator]
    return type(cls) is enum.EnumType and not has_order and not _compares_elementwise(cls)


def _compares_elementwise(cls: type) -> bool:
    return hasattr(cls, "__array__") and not issubclass(cls, np.generic)


def _contain_arrays(keys: Collection[Any]) -> bool:
    """Return whether any key is an array, or a tuple that contains one."""
    while classes := set(map(type, keys)) - _SCALAR_TYPES:
        if any(map(_compares_elementwise, classes)):
            return True
        keys = [item for key in keys if isinstance(key, tuple) for item in key]
    return False


def _is_strictly_increasing(keys: list[Any]) -> bool:
    # `sorted` accepts partial orders (frozensets, NaN). Its result then depends on the input order.
    return all(map(operator.lt, keys, keys[1:], strict=False))


def _make_sort_value(key: Any) -> list[tuple[str, Any]]:
    """Return a list that sorts `key` among keys of any type. It is flat, so `<` never recurses."""
    tokens: list[tuple[str, Any]] = []
    pending = [key]
    while pending:
        item = pending.pop()
        if item is _END_OF_TUPLE:
            tokens.append(("", 0))  # The end of a tuple precedes any further item.
        elif isinstance(item, tuple):
            tokens.append(("builtins.tuple", 0))
            pending += _END_OF_TUPLE, *reversed(item)
        else:
            tokens.append(_make_sort_token(item))
    return tokens


def _make_sort_token(key: Any) -> tuple[str, Any]:
    """Return the type group of `key` and its rank in it. Keys that can be equal share a group."""
    if isinstance(key, numbers.Real):
        return "builtins.int", key
    cls = next((base for base in (str, bytes) if isinstance(key, base)), type(key))
    group = f"{cls.__module__}.{cls.__qualname__}"
    if _compares_elementwise(cls):
        # An array is hashed by identity. Two such sets are incomparable, as the arrays must be.
        return group, frozenset([id(key)])
    if issubclass(cls, enum.Enum):
        names = list(type(key).__members__)
        # A combination of flags has no member name, and follows the named members.
        return group, (0, names.index(key.name)) if key.name in names else (1, key.value)
    return group, key
