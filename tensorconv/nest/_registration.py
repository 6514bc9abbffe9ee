"""Registration of user classes as containers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

from tensorconv.errors import ArgumentError, describe, field_names
from tensorconv.nest._handlers import FieldsHandler, RegisteredHandler
from tensorconv.nest._registry import register_handler


def register_node[T](
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], T],
    *,
    composite: bool = False,
) -> None:
    """Make the instances of exactly `cls` containers.

    Args:
        cls: The class. Its subclasses are not affected.
        flatten: Returns the children of an instance, and metadata that is compared.
        unflatten: Returns an instance for the metadata and a tuple of children.
        composite: Whether an instance remains a leaf unless `expand_composites=True`.

    >>> class Box:
    ...     def __init__(self, item):
    ...         self.item = item
    >>> nest.register_node(Box, lambda box: ([box.item], None), lambda _, items: Box(*items))
    >>> nest.map_structure(abs, Box([-1, 2])).item
    [1, 2]
    """
    for name, function in ("flatten", flatten), ("unflatten", unflatten):
        if not callable(function):
            raise ArgumentError(f"{name} must be callable, got {describe(function)}", ())
    register_handler(cls, RegisteredHandler(flatten, unflatten), composite)


@overload
def register_dataclass[T](cls: type[T], *, static: Iterable[str] | None = None) -> type[T]: ...
@overload
def register_dataclass[T](
    *, static: Iterable[str] | None = None
) -> Callable[[type[T]], type[T]]: ...
def register_dataclass(cls: type | None = None, *, static: Iterable[str] | None = None) -> Any:
    """Make the instances of a dataclass containers of their fields. It is also a decorator.

    Static fields are metadata and not children: they are compared, and copied by a map. They are
    the fields named in `static`, or by default those with `metadata={"static": True}`.

    >>> from dataclasses import dataclass, field
    >>> @nest.register_dataclass
    ... @dataclass
    ... class Layer:
    ...     weight: float
    ...     name: str = field(metadata={"static": True})
    >>> nest.map_structure(lambda x: 2 * x, Layer(1.5, "first"))
    Layer(weight=3.0, name='first')
    """
    names = None
    if static is not None:
        names = (static,) if isinstance(static, str) else tuple(dict.fromkeys(static))
    if cls is None:
        return functools.partial(register_dataclass, static=names)
    fields = field_names(cls) if isinstance(cls, type) else None
    if fields is None:
        raise ArgumentError(f"expected a dataclass, got {describe(cls)}", ())
    if names is None:
        names = get_declared_static_fields(cls)
    if unknown := [name for name in names if name not in fields]:
        raise ArgumentError(f"static: {cls.__name__} has no field {describe(unknown[0])}", ())
    register_handler(cls, FieldsHandler(cls, fields, names))
    return cls


def get_declared_static_fields(cls: Any) -> tuple[str, ...]:
    """Return the fields of a dataclass or an attrs class whose metadata marks them as static."""
    is_attrs = hasattr(cls, "__attrs_attrs__")
    fields = cls.__attrs_attrs__ if is_attrs else cls.__dataclass_fields__.values()
    static = {field.name for field in fields if field.metadata.get("static")}
    return tuple(name for name in field_names(cls) or () if name in static)
