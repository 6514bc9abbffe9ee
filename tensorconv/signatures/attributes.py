"""Exact conversion of attr values and of list arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorconv.conversion import asarray
from tensorconv.conversion.dtypes import BYTES, TEXT, DType, as_dtype
from tensorconv.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ConversionError,
    Path,
    ShapeError,
    TensorconvError,
    describe,
    format_path,
)
from tensorconv.signatures.specs import AttrSpec, format_dtype, format_value
from tensorconv.tensors import devices
from tensorconv.tensors.conversion import is_array_like
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tensors.shapes import TensorShape
from tensorconv.tensors.variables import Variable

BUILTIN_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "string": str}
"""For each attr type, the class whose exact instances need no conversion."""


def canonicalize_dtype(dtype: DType) -> DType:
    """Return the dtype that a kernel receives: text and bytes have no fixed width."""
    return {"U": TEXT, "S": BYTES}.get(dtype.kind, dtype)


def is_allowed_dtype(dtype: DType, allowed: tuple[DType, ...]) -> bool:
    """Return whether `allowed` is empty or contains `dtype`. `string` covers text and bytes."""
    return not allowed or (TEXT if dtype == BYTES else dtype) in allowed


def format_argument(path: Path) -> str:
    """Format a path that starts with a parameter name, such as `terms[1]`."""
    return format_path(path[1:], str(path[0]))


def make_argument_error[E: TensorconvError](
    cls: type[E], api_name: str, path: Path, reason: str
) -> E:
    """Return an error of class `cls` for the argument at `path`."""
    prefix = f"{api_name}(): " if api_name else ""
    return cls(f"{prefix}{format_argument(path)} {reason}", path)


def convert_list(value: Any, api_name: str, name: str) -> list[Any]:
    """Return the items of the list argument `name`: any ordered iterable other than text."""
    is_iterable = hasattr(value, "__iter__") and getattr(value, "ndim", 1) != 0
    if not is_iterable or isinstance(value, str | bytes | bytearray | Mapping | set | frozenset):
        reason = f"must be a list, got {describe(value)}"
        raise make_argument_error(ArgumentTypeError, api_name, (name,), reason)
    if isinstance(value, SymbolicTensor):
        return [value[index] for index in range(len(value))]
    return list(asarray(value) if _is_table(value) else value)


def _is_table(value: Any) -> bool:
    """Return whether `value` has rows but may iterate over something else, such as columns."""
    is_host_array = is_array_like(value) and devices.get_device(value) == devices.HOST
    is_third_party = is_host_array and not isinstance(value, np.ndarray)
    return is_third_party and len(getattr(value, "shape", ())) > 1


def check_length(api_name: str, name: str, length: int, minimum: int | None) -> None:
    """Raise if the list argument `name` has fewer than `minimum` items."""
    if length < (minimum or 0):
        reason = f"has {length} items, but needs at least {minimum}"
        raise make_argument_error(ArgumentValueError, api_name, (name,), reason)


def convert_attr(spec: AttrSpec, api_name: str, name: str, value: Any) -> Any:
    """Convert `value` to the type of the attr `name`, and check its bound and choices."""
    if value is None and spec.is_optional:
        return None
    if not spec.is_list:
        return _convert_item(spec, api_name, (name,), value)
    items = convert_list(value, api_name, name)
    check_length(api_name, name, len(items), spec.minimum)
    return [_convert_item(spec, api_name, (name, index), item) for index, item in enumerate(items)]


def _convert_item(spec: AttrSpec, api_name: str, path: Path, value: Any) -> Any:
    if spec.base == "any":
        return value
    convert, expected = _CONVERTERS[spec.base]
    try:
        result, cause = convert(value), ""
    except TensorconvError as error:
        result, cause = None, f" ({error})" * isinstance(error, ConversionError | ShapeError)
    if result is None:
        reason = f"must be {expected}, got {describe(value)}{cause}"
        raise make_argument_error(ArgumentTypeError, api_name, path, reason)
    if spec.base == "type" and not is_allowed_dtype(result, spec.allowed):
        reason = f"is {format_dtype(result)}, but must be one of {format_value(spec.allowed)}"
        raise make_argument_error(ArgumentTypeError, api_name, path, reason)
    if spec.base == "string" and spec.allowed and result not in spec.allowed:
        reason = f"is {describe(result)}, but must be one of {list(spec.allowed)}"
    elif not spec.is_list and spec.minimum is not None and result < spec.minimum:
        reason = f"is {describe(result)}, but must be at least {spec.minimum}"
    else:
        return result
    raise make_argument_error(ArgumentValueError, api_name, path, reason)


def _unwrap_scalar(value: Any) -> Any:
    """Return the Python value of a scalar of any library, and any other value unchanged."""
    if getattr(value, "shape", None) != () or isinstance(value, str | bytes | np.dtype):
        return value
    tensor = _convert_tensor(value)
    # `item()` of a datetime64 or timedelta64 can be an int.
    return None if tensor.dtype.kind in "mM" else tensor.item()


def _convert_int(value: Any) -> int | None:
    value = _unwrap_scalar(value)
    is_integer = isinstance(value, int | float) and value.is_integer()
    return int(value) if is_integer else None


def _convert_float(value: Any) -> float | None:
    value = _unwrap_scalar(value)
    try:
        return float(value) if isinstance(value, int | float) else None
    except OverflowError:
        return None


def _convert_bool(value: Any) -> bool | None:
    value = _unwrap_scalar(value)
    return value if type(value) is bool else None


def _convert_string(value: Any) -> str | bytes | None:
    value = _unwrap_scalar(value)
    if isinstance(value, str):
        return str.__str__(value)
    return bytes(value) if isinstance(value, bytes) else None


def _convert_dtype(value: Any) -> DType | None:
    if isinstance(value, str) and value in ("string", "float"):
        return TEXT if value == "string" else np.dtype("float32")  # As in the spec grammar.
    # `np.dtype` would read the dtype of a tensor or scalar, and treat a list as a structured dtype.
    is_data = hasattr(value, "dtype") and not isinstance(value, type)
    if value is None or is_data or isinstance(value, list):
        return None
    return canonicalize_dtype(as_dtype(value))


def _convert_tensor(value: Any) -> EagerTensor:
    return EagerTensor(value.read_value() if isinstance(value, Variable) else value)


# For each attr type: a converter that returns `None` on failure, and the expected value in words.
_CONVERTERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "int": (_convert_int, "an integer"),
    "float": (_convert_float, "a real number"),
    "bool": (_convert_bool, "True or False"),
    "string": (_convert_string, "a string"),
    "type": (_convert_dtype, "a dtype"),
    "shape": (TensorShape, "a shape"),
    "tensor": (_convert_tensor, "a tensor"),
}
