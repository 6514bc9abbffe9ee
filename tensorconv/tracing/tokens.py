"""What one argument contributes to the key of a call.

The key selects candidate entries and refers to no argument. An object that the key cannot describe
exactly becomes a *root*, which the guard of each candidate verifies.
"""

import enum
import functools
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv._array_types import has_array_protocol, is_array
from tensorconv.adapters import HOST_DEVICE, get_device_name
from tensorconv.conversion.dtypes import as_dtype
from tensorconv.errors import ArgumentError, ConversionError
from tensorconv.nest._handlers import COMPOSITES, RECORDS, REGISTERED, TEMPLATES, Node
from tensorconv.nest._registry import flatten_one_level, get_handler
from tensorconv.tensors import devices
from tensorconv.tensors.base import Operand
from tensorconv.tensors.eager import as_array
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tracing import purity
from tensorconv.tracing.checks import ABSENT, get_namespace

DETAILS = SHAPE, NDIM, DTYPE = 0, 1, 2
"""How much of an array's shape is in a key."""

MODES = DESCRIBE, TRACE, PROMOTE = 0, 1, 2
"""Whether arrays are only described, converted where that is neutral, or always converted."""

CLASS_KINDS = UNKNOWN, BY_IDENTITY, FOREIGN_ARRAY = 0, 1, 2
"""What the compiled core may assume about every instance of a class."""

type ArraySpec = tuple[Any, Any, str]
"""A dtype, a shape and a device."""

# An array class may have these attributes and still behave as its converted form does.
_NEUTRAL_ATTRIBUTES = purity.parse_names(
    "shape dtype ndim itemsize nbytes strides tolist tobytes data device __array__"
)
_NDARRAY_BEHAVIOUR = (
    {name for name in dir(np.ndarray) if not name.startswith("_")}
    | {f"__{name}__" for name in ["add", "sub", "mul", "truediv", "matmul", "pow", "neg", "and"]}
    | {"__array_ufunc__", "__array_function__", "__array_wrap__"}
) - _NEUTRAL_ATTRIBUTES


class Argument(NamedTuple):
    """The description of an argument, or of an item of one.

    Attributes:
        token: What must be equal between two calls. For an ndarray it is `None`.
        leaf: The input of a replay: an array, a NumPy scalar or a variable.
        is_converted: Whether the body receives `leaf` in place of the argument.
        root: What the guard has to verify.
    """

    token: Any
    children: Sequence[Any] = ()
    leaf: Any = None
    spec: ArraySpec | None = None
    is_converted: bool = False
    root: Any = ABSENT
    node: Node | None = None
    is_container: bool = False


def _is_mock(cls: type) -> bool:
    mock = sys.modules.get("unittest.mock")
    return mock is not None and issubclass(cls, getattr(mock, "NonCallableMock", ()))


def is_array_value(value: Any) -> bool:
    """Tell whether `value` is an array of any library, even if it has a `__getattr__`."""
    if not hasattr(type(value), "__getattr__") or has_array_protocol(value.__class__):
        return is_array(value)
    try:
        return isinstance(value.__array_interface__, dict)
    except AttributeError, LookupError:
        return False


def is_host_array(value: Any) -> bool:
    """Tell whether `value` is an array whose bytes can be read without a transfer."""
    return is_array_value(value) and get_device_name(value) == HOST_DEVICE


def _has_own_behaviour(cls: type) -> bool:
    """Tell whether an array class has operations that its converted form lacks or changes."""
    if hasattr(cls, "__getitem__") and not has_array_protocol(cls):
        return True  # The items of a buffer, such as a memoryview, are Python numbers.
    is_subclass = issubclass(cls, np.ndarray)
    for base in cls.__mro__:
        names = vars(base).keys() - _NEUTRAL_ATTRIBUTES if base not in (np.ndarray, object) else ()
        if not _NDARRAY_BEHAVIOUR.isdisjoint(names) or (is_subclass and "__getitem__" in names):
            return True
        has_methods = any(name == "__call__" or not name.startswith("_") for name in names)
        if has_methods and purity.is_python_class(base):
            return True
    return False


def _has_foreign_operations(value: Any) -> bool:
    """Tell whether converting the array `value` could change what a body computes with it."""
    has_attributes = isinstance(value, np.ndarray) and bool(get_namespace(value))
    return not devices.is_on_gpu(value) and (has_attributes or _has_own_behaviour(type(value)))


def _has_value_equality(cls: Any) -> bool:
    has_own_equality = cls.__eq__ is not object.__eq__ and cls.__hash__ is not None
    return has_own_equality and not issubclass(cls, enum.Enum)


def is_bound_method(value: object) -> bool:
    """Tell whether `value` is a method that is bound to an instance."""
    return type(value) is types.MethodType or type(value).__qualname__ == "BoundCachedMethod"


def get_scalar_token(value: Any) -> Any:
    """Return a token that distinguishes `1` from `True` and `0.0` from `-0.0`, and equates NaNs."""
    return type(value), repr(value) if type(value) in (float, complex) else value


def _compute_hash(value: object) -> int | None:
    try:
        return hash(value)
    except TypeError:
        return None


def describe_container(value: Any) -> Argument | None:
    """Describe a container and list its items, or return `None` for a leaf."""
    cls = type(value)
    if cls is dict and all(type(key) in (str, int) for key in value):
        items = value.copy()
        return Argument((dict, *items), [*items.values()], is_container=True)
    if cls is list or cls is tuple:
        return Argument((cls, len(children := [*value])), children, is_container=True)
    if cls in purity.SCALAR_TYPES or issubclass(cls, Operand) or _is_mock(cls):
        return None
    mode = COMPOSITES | TEMPLATES | (0 if isinstance(value, list) else RECORDS)
    if (description := flatten_one_level(value, mode)) is None:
        return None
    node, children = description
    keys_hash = _compute_hash(tuple(value.keys()) if node.is_mapping else node.metadata)
    has_root = node.metadata is not None or node.template is not None
    root = (node.metadata, node.template) if has_root else ABSENT
    # A filled `cached_property` is in no template, yet it changes what the body reads.
    token = cls, node.arity, keys_hash, len(get_namespace(value))
    return Argument(token, children, root=root, node=node, is_container=True)


def _runs_user_code(value: Any) -> bool:
    """Tell whether reading the items of `value`, or discarding a copy, could have side effects."""
    if hasattr(cls := type(value), "__del__"):
        return True
    getter = getattr(cls, "__getitem__", None)
    is_custom = type(getter) is types.FunctionType and purity.get_library_name(getter) is None
    return is_custom and get_handler(value, COMPOSITES | RECORDS).kind != REGISTERED


def has_identity(value: Any, description: Argument) -> bool:
    """Tell whether a body can observe which other arguments are the same object as `value`."""
    if description.node is not None:
        return purity.compares_by_identity(type(value))
    return bool(getattr(description.leaf, "_is_variable", False))


def describe_argument(value: Any, mode: int) -> Argument | None:
    """Describe `value`, or return `None` if no key can."""
    cls = type(value)
    if cls is float and mode != DESCRIBE:
        return Argument((float,), root=value)  # The guard compares it, unless it is an input.
    if cls in purity.SCALAR_TYPES:
        return Argument(get_scalar_token(value))
    if cls is np.ndarray:
        return _describe_array(value, mode)
    if issubclass(cls, Operand):
        return _describe_operand(value, mode)
    is_opaque = mode != DESCRIBE and _runs_user_code(value)
    if not is_opaque and (container := describe_container(value)) is not None:
        return container
    if _is_mock(cls):
        return Argument((id(value),), root=value)
    if cls in (functools.partial, weakref.ref):
        return Argument((cls,), root=value)
    if issubclass(cls, np.void) and mode != DESCRIBE:
        return None  # It is a writable view of its array.
    if issubclass(cls, np.generic) and not issubclass(cls, str | bytes):
        token = None if mode == DESCRIBE else np.generic
        return Argument(token, leaf=value, spec=(value.dtype, (), HOST_DEVICE))
    if purity.is_immutable(value):
        return Argument((cls, repr(value)), root=ABSENT if isinstance(value, np.dtype) else value)
    if not isinstance(value, int | float) and is_array_value(value):
        return _describe_foreign_array(value, mode)
    if (value_hash := _compute_hash(value)) is None:
        return None
    if not _has_value_equality(cls):
        return Argument((cls, id(value)), root=value)
    if is_bound_method(value) or purity.is_guardable(cls):
        return Argument((cls, value_hash), root=value)
    # Its state is hidden in C, so the key keeps the value itself.
    return Argument((cls, value, repr(value)), root=ABSENT if mode == DESCRIBE else value)


def _describe_array(array: Any, mode: int, is_converted: bool = False) -> Argument | None:
    if mode != DESCRIBE and array.dtype.kind == "O":
        return None
    spec = array.dtype, array.shape, get_device_name(array)
    return Argument(None, leaf=array, spec=spec, is_converted=is_converted)


def _describe_operand(value: Any, mode: int) -> Argument | None:
    if issubclass(type(value), SymbolicTensor):
        if mode != DESCRIBE:
            return None
        if isinstance(value, float) and not isinstance(value, np.generic):
            return Argument(get_scalar_token(float(value)))
        dims = None if value._dims is None else tuple(value.shape)
        return Argument(None, spec=(value.dtype, dims, value.device))
    spec = value.dtype, value._dims, value.device
    if value._is_variable:
        is_subclass = type(value).__module__ != purity.PACKAGE and mode != DESCRIBE
        return Argument(type(value), leaf=value, spec=spec, root=value if is_subclass else ABSENT)
    return Argument(None if mode == DESCRIBE else Operand, leaf=value._array, spec=spec)


def _describe_foreign_array(value: Any, mode: int) -> Argument | None:
    if mode == DESCRIBE and hasattr(value, "shape") and hasattr(value, "dtype"):
        try:
            dtype = value.dtype if isinstance(value.dtype, np.dtype) else as_dtype(value.dtype)
        except ArgumentError:
            pass  # A dtype of the library's own, such as a nullable integer.
        else:
            return Argument(None, spec=(dtype, tuple(value.shape), get_device_name(value)))
    if mode == TRACE and _has_foreign_operations(value):
        return None
    try:
        array = as_array(value)
    except ConversionError:
        if mode == TRACE:
            return None
        raise
    return _describe_array(array, mode, is_converted=array is not value)


def get_class_kind(value: Any) -> int:
    """Return what holds for every instance of the class of `value`, which is not a container."""
    cls: Any = type(value)
    if issubclass(cls, Operand | np.generic | functools.partial) or _is_mock(cls):
        return UNKNOWN
    if is_array_value(value):
        is_foreign = _has_own_behaviour(cls) and not devices.is_on_gpu(value)
        return FOREIGN_ARRAY if is_foreign else UNKNOWN
    is_identity = cls.__hash__ is not None and not _has_value_equality(cls)
    return BY_IDENTITY if is_identity and not purity.is_immutable(value) else UNKNOWN
