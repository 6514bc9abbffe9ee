"""Predicates on classes that traversal and conversion share: arrays, nulls and converters.

Third-party classes are identified by package and class name, so no library is imported.
"""

import abc

NULL_TYPE_NAMES = ("MaskedConstant", "NAType", "NaTType")
"""The classes of the objects that NumPy and pandas use for a missing value."""

ARRAY_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__array_struct__",
    "__dlpack__",
    "__arrow_c_array__",
)
"""The attributes through which an object offers itself as an array."""

# Classes that an adapter reads as arrays although they implement no array protocol.
_LIBRARY_ARRAY_TYPES = frozenset(
    [("datasets", "Column"), ("pandas", "ExtensionArray"), ("pyarrow", "Scalar")]
)

_converter_types: tuple[type, ...] = ()


class Convertible:
    """The base class of all that a conversion function may return: tensors and variables."""

    __slots__ = ()
    _is_variable = False


class LeafTuple(tuple):  # type: ignore[type-arg]
    """A tuple that traversal treats as a leaf."""

    __slots__ = ()


def invalidate_type_caches() -> None:
    """Change the ABC cache token. Every per-type cache entry is valid for one token only."""
    abc.ABCMeta("CacheInvalidation", (), {}).register(Convertible)


def set_converter_types(base_types: tuple[type, ...]) -> None:
    """Replace the base classes that have a registered conversion function."""
    global _converter_types
    _converter_types = base_types
    invalidate_type_caches()


def get_qualified_names(cls: type) -> list[tuple[str, str]]:
    """Return the top-level package and the name of each class in the MRO of `cls`."""
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]


def is_reserved_type(cls: type) -> bool:
    """Return whether `cls` always gets the built-in conversion."""
    is_numpy_type = str(cls.__module__).partition(".")[0] == "numpy"
    return is_numpy_type or cls in (bool, int, float, complex) or issubclass(cls, Convertible)


def has_registered_converter(cls: type) -> bool:
    """Return whether a conversion function applies to the instances of `cls` in a structure."""
    return (
        issubclass(cls, _converter_types)
        and cls not in (str, bytes, type(None))
        and not is_reserved_type(cls)
    )


def has_array_protocol(cls: type) -> bool:
    """Return whether `cls` implements an array protocol or has a conversion function."""
    return any(hasattr(cls, name) for name in ARRAY_PROTOCOLS) or has_registered_converter(cls)


def is_array_type(cls: type) -> bool:
    """Return whether every instance of `cls` is converted as one array."""
    return has_array_protocol(cls) or not _LIBRARY_ARRAY_TYPES.isdisjoint(get_qualified_names(cls))


def is_array(value: object) -> bool:
    """Return whether `value` is an array of any library, or exports a buffer."""
    if isinstance(value, type | str | bytes):
        return False
    if is_array_type(value.__class__) or hasattr(value, "__array_interface__"):
        return True
    try:
        memoryview(value)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def is_null(value: object) -> bool:
    """Return whether `value` is `None` or a missing-value marker of NumPy or pandas."""
    return value is None or type(value).__name__ in NULL_TYPE_NAMES
