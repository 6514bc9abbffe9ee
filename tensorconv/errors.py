"""The exceptions that tensorconv raises, and the paths and descriptions in their messages."""

import ast
import re
import reprlib
from collections.abc import Iterable, Mapping, MappingView, Sequence, Sized
from itertools import islice
from typing import Any, cast

import numpy as np

Path = tuple[Any, ...]
"""The keys, indices and field names that lead from the top of a structure to one value."""

_MESSAGE_BYTES = 1900
_PATH_STEPS = 24
_FLAT = (str, bytes, bytearray, range)


class TensorconvError(Exception):
    """The base of every error that tensorconv raises.

    Attributes:
        path: The keys, indices and field names that lead to the value at fault.
    """

    _reason: str | None = None

    def __init__(self, message: str, path: Iterable[Any] | None = None) -> None:
        super().__init__(_truncate_text(message, _MESSAGE_BYTES))
        self.path: Path = _parse_path(message, type(self)) if path is None else tuple(path)

    def __str__(self) -> str:
        # KeyError would print the message as a quoted string.
        return str(self.args[0])


class StructureError(TensorconvError, ValueError):
    """Structures differ in nesting, length or keys."""


class StructureKeyError(StructureError, KeyError):
    """A key, index or field of a shallow structure is not in the full one."""


class StructureTypeError(TensorconvError, TypeError):
    """A container has the wrong type, has keys with no order, or cannot be rebuilt."""


class NestingError(TensorconvError, RecursionError):
    """A structure contains itself, or is nested more than 1,000 levels deep."""


class ConversionError(TensorconvError, TypeError, ValueError):
    """A value cannot become an array without changing."""


class AllocationError(TensorconvError, MemoryError):
    """An array is too large to allocate."""


class ArgumentError(TensorconvError, TypeError, ValueError):
    """An argument other than the data cannot be used."""


class ArgumentTypeError(TensorconvError, TypeError):
    """An argument has the wrong type or dtype."""


class ArgumentValueError(TensorconvError, ValueError):
    """An argument has the right type, and a value or a length that is not allowed."""


class StateError(TensorconvError, RuntimeError):
    """An object is not in the state that the call needs, or changed during the call."""


class ShapeError(TensorconvError, ValueError):
    """Shapes do not agree, or one is not known well enough."""


class IndexingError(TensorconvError, IndexError):
    """An index does not fit the shape of a symbolic tensor."""


class SymbolicError(TensorconvError, TypeError):
    """A symbolic tensor was asked for its value, or for an op that cannot be recorded."""


class EagerError(TensorconvError, NotImplementedError, AttributeError):
    """An eager tensor was asked for what only a symbolic one has."""


class GraphError(TensorconvError, ValueError):
    """A graph lacks a feed or an element, or tensors of two graphs met."""


class DeviceError(TensorconvError, RuntimeError):
    """A device is not there, or tensors on two devices met."""


class ExportError(TensorconvError, BufferError, ValueError):
    """A tensor was asked to share its memory with a library that could write to it."""


class SpecError(TensorconvError, ValueError):
    """The declaration of a signature is malformed, or contradicts itself."""


class TracingError(TensorconvError, RuntimeError):
    """A function did something that a cached call could not repeat."""


class FallbackWarning(UserWarning):
    """A function that cannot be cached safely runs as plain Python."""


class RetracingWarning(UserWarning):
    """A cached function is traced on most of its calls."""


def make_error[E: TensorconvError](cls: type[E], root: str, path: Iterable[Any], reason: str) -> E:
    """Return an error of class `cls` for the value at `path` in the argument named `root`.

    >>> print(make_error(tc.ConversionError, "records", (1, "x"), "300 does not fit uint8"))
    records[1]['x']: 300 does not fit uint8
    """
    path = tuple(path)
    error = cls(f"{format_path(path, root)}: {reason}", path)
    error._reason = _truncate_text(reason, _MESSAGE_BYTES)
    return error


def prefix_error_path[E: TensorconvError](error: E, root: str, prefix: Path) -> E:
    """Return a copy of `error` whose path starts with `prefix`, in the argument named `root`."""
    reason = str(error) if error._reason is None else error._reason
    relocated = make_error(type(error), root, (*prefix, *error.path), reason)
    relocated.__cause__ = error.__cause__
    return relocated


def _truncate_text(text: str, limit: int) -> str:
    """Cut the middle out of `text`, so that it takes at most about `limit` bytes."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= limit:
        return data.decode()
    half = limit // 2
    return f"{data[:half].decode(errors='ignore')}...{data[-half:].decode(errors='ignore')}"


def _parse_path(message: str, cls: type) -> Path:
    """Read the path back from a traceback that quotes an error of class `cls`.

    PyTorch's DataLoader does not pickle a worker's error: it calls the class with the traceback.
    """
    step = r"""\[((?:'[^']*'|"[^"]*"|[^]'"])+)\]"""
    matches = re.findall(rf"\.{cls.__name__}: \w+((?:{step})+): ", message)
    if not matches or "..." in matches[-1][0]:
        return ()
    try:
        return tuple(map(ast.literal_eval, re.findall(step, matches[-1][0])))
    except SyntaxError, ValueError:
        return ()


def field_names(cls: type) -> tuple[str, ...] | None:
    """Return the field names of an attrs class or a dataclass, and `None` for another class."""
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if hasattr(cls, "__dataclass_fields__"):
        import dataclasses

        return tuple(field.name for field in dataclasses.fields(cls))
    return None


class _Abbreviator(reprlib.Repr):
    """A repr that is bounded in time and depth for every container, not only the builtin ones."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxstring = self.maxother = 60

    def repr1(self, x: Any, level: int) -> str:
        cls = type(x)
        if cls in (list, tuple, set, frozenset, str):
            return super().repr1(x, level)
        if cls is int and x.bit_length() > 128:
            return f"<an integer of {x.bit_length()} bits>"
        if isinstance(x, np.ndarray):
            return f"array(shape={x.shape}, dtype={x.dtype})"
        if isinstance(x, Mapping):
            # Not by key: another thread may remove one.
            pairs = (
                f"{self.repr1(k, level - 1)}: {self.repr1(v, level - 1)}" for k, v in x.items()
            )
            body = f"{{{self._join_items(pairs, x, level)}}}"
            return body if cls is dict else f"{cls.__name__}({body})"
        if names := getattr(cls, "_fields", None) if isinstance(x, tuple) else field_names(cls):
            pairs = (f"{name}={self.repr1(getattr(x, name, ...), level - 1)}" for name in names)
            return f"{cls.__name__}({self._join_items(pairs, names, level)})"
        if isinstance(x, Sequence | MappingView) and not isinstance(x, _FLAT):
            items = (self.repr1(item, level - 1) for item in cast("Sequence[Any]", x))
            return f"{cls.__name__}([{self._join_items(items, x, level)}])"
        return self.repr_instance(x, level)

    def _join_items(self, texts: Iterable[str], container: Sized, level: int) -> str:
        shown = list(islice(texts, self.maxlist if level > 0 else 0))
        return ", ".join(shown + ["..."] * (len(container) > len(shown)))


_abbreviator = _Abbreviator()


def describe(value: object) -> str:
    """Return a repr of `value` that takes at most 300 bytes, whatever its size."""
    return _truncate_text(_abbreviator.repr(value), 300)


def type_name(value: object) -> str:
    """Return the name of the class that `value` presents."""
    return value.__class__.__name__


def format_path(path: Path, root: str = "") -> str:
    """Write a path as subscripts of `root`.

    >>> format_path((17, "obs"), "records")
    "records[17]['obs']"
    """
    if len(path) > _PATH_STEPS:
        half = _PATH_STEPS // 2
        return f"{format_path(path[:half], root)}...{format_path(path[-half:])}"
    return root + _truncate_text("".join(f"[{describe(step)}]" for step in path), 400)
