"""Reading, writing and comparing the instance attributes of a container."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

_ATTRS_HASH_CACHE = "_attrs_cached_hash"


def get_slot_names(cls: type) -> list[str]:
    """Return the names of the slots of `cls` that hold state."""
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        # The slots of an attrs class are its fields and the storage of its cached properties.
        and ("__attrs_attrs__" not in vars(base) or name == _ATTRS_HASH_CACHE)
    ]


def get_attributes(instance: Any) -> dict[str, Any]:
    """Return the contents of the `__dict__` and the slots of `instance`, without cached values."""
    cls = type(instance)
    attributes = {}
    if cls.__dictoffset__:
        instance_dict = object.__getattribute__(instance, "__dict__")
        if instance_dict is not instance:
            attributes.update(instance_dict)
    for name in get_slot_names(cls):
        try:
            attributes[name] = object.__getattribute__(instance, name)
        except AttributeError:
            continue
    if _ATTRS_HASH_CACHE in attributes:
        attributes[_ATTRS_HASH_CACHE] = None
    return {
        name: value
        for name, value in attributes.items()
        if not isinstance(getattr(cls, str(name), None), functools.cached_property)
    }


def set_attributes(instance: object, attributes: Mapping[str, Any]) -> None:
    """Store `attributes` without running the class's `__setattr__`, properties or validators."""
    for name, value in attributes.items():
        if isinstance(getattr(type(instance), str(name), None), types.MemberDescriptorType):
            object.__setattr__(instance, name, value)
        else:
            object.__getattribute__(instance, "__dict__")[name] = value


def are_equal(left: Any, right: Any, depth: int = 8) -> bool:
    """Compare attributes or metadata, which may contain arrays down to `depth` levels."""
    if left is right:
        return True
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return type(left) is type(right) and np.array_equal(left, right)
    if type(left) is type(right) and depth:
        if type(left) in (list, tuple):
            pairs = zip(left, right, strict=False)
            return len(left) == len(right) and all(are_equal(a, b, depth - 1) for a, b in pairs)
        if type(left) is dict:
            return left.keys() == right.keys() and all(
                are_equal(value, right[key], depth - 1) for key, value in left.items()
            )
    result = left == right
    return bool(result.all() if hasattr(result, "all") else result)
