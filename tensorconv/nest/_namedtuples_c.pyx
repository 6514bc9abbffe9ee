"""The namedtuple checks. See `_namedtuples_py.py`."""

from tensorconv._cpython cimport copy_docstrings

from tensorconv.nest import _namedtuples_py


cdef bint has_standard_fields(object instance) except -1:
    """Return whether `instance` is a tuple whose `_fields` is an exact tuple of exact strings."""
    if not isinstance(instance, tuple):
        return False
    fields = getattr(type(instance), "_fields", None)
    if type(fields) is not tuple:
        return False
    for field in <tuple>fields:
        if type(field) is not str:
            return False
    return True


def is_namedtuple(instance, strict=False):
    cls = instance.__class__
    if cls is type(instance):
        if cls is tuple or not isinstance(instance, tuple):
            return False
        if has_standard_fields(instance):
            return not strict or cls.__base__ is tuple
    return _namedtuples_py.is_namedtuple(instance, strict)


def same_namedtuples(a, b):
    if has_standard_fields(a) and has_standard_fields(b):
        return type(a) is type(b) or (
            type(a)._fields == type(b)._fields and type(a).__name__ == type(b).__name__
        )
    return _namedtuples_py.same_namedtuples(a, b)


copy_docstrings(globals(), _namedtuples_py)
