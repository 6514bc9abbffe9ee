"""The kinds of value in a record, as bit flags, and the list rule that combines them."""

import numpy as np

from tensorconv._array_types import (
    NULL_TYPE_NAMES,
    has_registered_converter,
    is_array,
    is_array_type,
    is_null,
)

NONE = 1
NUMBER = 2
OBJECT = 4  # A string, bytes, or any other value that is not converted.
ARRAY = 8
NODE = 16
LIST = 32  # A list that is one field. It is combined with the kinds of the list's contents.

BUILTIN_VALUE_KINDS: dict[type, int] = {
    type(None): NONE,
    **dict.fromkeys((bool, int, float, complex), NUMBER),
    **dict.fromkeys((np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"), NUMBER),
    **dict.fromkeys((str, bytes), OBJECT),
    np.ndarray: ARRAY,
    dict: NODE,
}


def classify_leaf_type(cls: type) -> int:
    """Return the kind of every leaf of class `cls`, or 0 if an instance may export its memory."""
    if cls is type(None) or cls.__name__ in NULL_TYPE_NAMES:
        return NONE
    if has_registered_converter(cls):
        return ARRAY
    if issubclass(cls, str | bytes):
        return OBJECT
    if issubclass(cls, int | float | complex | np.generic):
        return NUMBER
    if cls is range:
        return NUMBER | LIST
    if issubclass(cls, type):
        return OBJECT
    return ARRAY if is_array_type(cls) else 0


def classify_leaf(value: object) -> int:
    """Return the kind of `value`, which is not a container."""
    if has_registered_converter(type(value)) and not is_null(value):
        return ARRAY  # For a proxy, `type(value)` differs from `value.__class__`.
    return classify_leaf_type(value.__class__) or (ARRAY if is_array(value) else OBJECT)


def apply_list_rule(content_kinds: int) -> int:
    """Return the kind of a list: a field if it holds only numbers or only objects, else a node."""
    if content_kinds & (ARRAY | NODE) or (content_kinds & NUMBER and content_kinds & OBJECT):
        return NODE
    return content_kinds | LIST
