"""The namedtuple checks."""

from collections.abc import Sequence

from tensorconv.errors import StateError, type_name


def get_namedtuple_fields(cls: type, strict: bool = False) -> tuple[str, ...] | None:
    """Return the fields of a namedtuple class, or `None` for any other class."""
    if not issubclass(cls, tuple) or (strict and cls.__base__ is not tuple):
        return None
    fields = getattr(cls, "_fields", None)
    if isinstance(fields, Sequence) and all(isinstance(field, str) for field in fields):
        return tuple(fields)
    return None


def is_namedtuple(instance: object, strict: bool = False) -> bool:
    """Return whether `instance` is a tuple whose `_fields` is a sequence of strings.

    With `strict`, `tuple` must also be the direct base of its class.

    >>> from collections import namedtuple
    >>> Point = namedtuple("Point", "x y")
    >>> nest.is_namedtuple(Point(1, 2)), nest.is_namedtuple((1, 2))
    (True, False)
    """
    return get_namedtuple_fields(instance.__class__, strict) is not None


def same_namedtuples(a: object, b: object) -> bool:
    """Return whether the namedtuples `a` and `b` have the same class name and the same fields.

    An argument with no `_fields` raises `RuntimeError`.

    >>> from collections import namedtuple
    >>> nest.same_namedtuples(namedtuple("P", "x")(1), namedtuple("P", "x")(2))
    True
    """
    fields = []
    for instance in a, b:
        if not hasattr(instance, "_fields"):
            message = f"expected a namedtuple, but a {type_name(instance)} has no `_fields`"
            raise StateError(message, ())
        fields.append(tuple(instance._fields))
    return fields[0] == fields[1] and type_name(a) == type_name(b)
