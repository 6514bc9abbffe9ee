"""Parsing of dtype arguments, and dtype inference for values of several dtypes."""

import functools
import importlib
from collections import deque
from collections.abc import Collection
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorconv.errors import ArgumentError, describe

DType = np.dtype[Any]
Array = np.ndarray[Any, Any]
type Shape = tuple[int, ...]

MAX_RANK = 64
BOOL, INT64, UINT64, FLOAT32, FLOAT64, BYTES = map(np.dtype, ("?", "i8", "u8", "f4", "f8", "O"))
TEXT = np.dtypes.StringDType()

CORE_DTYPES = tuple(
    map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "D", "F"))
)
"""NumPy's dtypes that the compiled core handles, by dtype code. bfloat16 has the next code."""

DTYPES_BY_NAME: dict[object, DType] = {
    **{name: dtype for dtype in CORE_DTYPES for name in (dtype.name, dtype.str[1:], dtype.type)},
    **{cls: np.dtype(cls) for cls in (bool, int, float, complex)},
}
"""The common names of `CORE_DTYPES`."""

PARSED_DTYPES: dict[str | int, tuple[DType, object]] = {}
"""The cache of `as_dtype`. A key is a string, or the `id` of the object that its entry holds."""

_FRAMEWORK_DTYPE_CLASSES = {("torch", "dtype"), ("tensorflow", "DType"), ("jax", "_ScalarMeta")}
_CONTAINER_TYPES = (list, tuple, dict, MappingProxyType, set, frozenset, deque)
_CATEGORIES = {"U": "text", "T": "text", "S": "bytes", "O": "bytes", "M": "dates", "m": "durations"}


def as_dtype(argument: Any, name: str = "dtype") -> DType:
    """Return the native-order dtype that `argument` specifies. Errors refer to it as `name`."""
    if type(argument) in (str, type) and argument in DTYPES_BY_NAME:
        return DTYPES_BY_NAME[argument]
    if isinstance(argument, np.dtype) and argument.isbuiltin == 1 and argument.itemsize:
        return argument
    key = argument if type(argument) is str else id(argument)
    if entry := PARSED_DTYPES.get(key):
        return entry[0]
    dtype = _parse_dtype(argument, name)
    if _is_cacheable(argument) and dtype.names is None and len(PARSED_DTYPES) < 256:
        PARSED_DTYPES[key] = dtype, argument
    return dtype


def _is_cacheable(argument: Any) -> bool:
    """Return whether `argument` is immutable, and so always specifies the same dtype."""
    cls = type(argument)
    if cls is type:
        return issubclass(argument, np.generic) or argument in (str, bytes, object)
    package = str(cls.__module__).partition(".")[0]
    return cls is str or (package, cls.__name__) in _FRAMEWORK_DTYPE_CLASSES


def _parse_dtype(argument: Any, name: str) -> DType:
    is_string = isinstance(argument, str)
    if is_string and argument.startswith(("bfloat", "float8_", "float6_", "float4_")):
        try:
            importlib.import_module("ml_dtypes")  # The import registers these names with NumPy.
        except ImportError:
            message = f"{name}: {describe(argument)} is not a dtype without ml_dtypes"
            raise ArgumentError(f"{message}; install that package", ()) from None
    if type(argument).__module__ in ("torch", "tensorflow.python.framework.dtypes"):
        dtype_name = getattr(argument, "name", None) or str(argument).removeprefix("torch.")
        return as_dtype(dtype_name, name)
    if _exceeds_max_depth(argument):
        raise ArgumentError(f"{name}: it is nested more than {MAX_RANK} levels deep", ())
    try:
        dtype = np.dtype(argument)
    except TypeError, ValueError, SyntaxError:
        raise ArgumentError(f"{name}: {describe(argument)} is not a dtype", ()) from None
    if dtype.subdtype is not None:
        raise ArgumentError(f"{name}: {dtype} has a shape; give its element type", ())
    if dtype.itemsize == 0 and dtype.kind in "US":
        return TEXT if dtype.kind == "U" else BYTES
    return to_native_order(dtype)


def _exceeds_max_depth(argument: Any) -> bool:
    # NumPy recurses on the C stack, both to parse a description and to quote it in an error.
    level = [argument]
    for _ in range(MAX_RANK + 1):
        containers = {id(item): item for item in level if isinstance(item, _CONTAINER_TYPES)}
        if not containers:
            return False
        level = [
            item
            for parent in containers.values()
            for item in (parent.items() if isinstance(parent, dict | MappingProxyType) else parent)
        ]
    return True


def as_float_dtype(argument: Any) -> DType:
    """Return the dtype that a `float_dtype` argument specifies."""
    dtype = as_dtype(argument, "float_dtype")
    if dtype.kind != "f" and get_dtype_kind(dtype) != "f":
        raise ArgumentError(f"float_dtype: {dtype} is not a float dtype", ())
    return dtype


@functools.cache
def find_bfloat16() -> DType | None:
    """Return the bfloat16 dtype, or `None` if `ml_dtypes` is not installed."""
    try:
        return as_dtype("bfloat16")
    except ArgumentError:
        return None


def to_native_order(dtype: DType) -> DType:
    """Return `dtype` in native byte order."""
    return dtype if dtype.isnative and dtype.byteorder in "=|" else dtype.newbyteorder("=")


def is_same_dtype(left: DType, right: DType) -> bool:
    """Compare exactly. NumPy's `==` equates some different time units, and is not symmetric."""
    return left is right or (left == right and (left.kind not in "Mm" or left.str == right.str))


def is_extension_dtype(dtype: DType) -> bool:
    """Return whether `dtype` is one of the numeric types of `ml_dtypes`."""
    return dtype.type.__module__ == "ml_dtypes"


def is_unitless_time_dtype(dtype: DType) -> bool:
    """Return whether `dtype` is `datetime64` or `timedelta64` with no unit."""
    return dtype.kind in "Mm" and np.datetime_data(dtype)[0] == "generic"


def get_compute_dtype(dtype: DType) -> DType:
    """Return a built-in NumPy dtype that represents every value of `dtype`."""
    if not is_extension_dtype(dtype):
        return dtype
    name = dtype.type.__name__
    return DTYPES_BY_NAME["i1" if "int" in name else "c8" if "complex" in name else "f4"]


def get_dtype_kind(dtype: DType) -> str:
    """Return `dtype.kind`, corrected for `ml_dtypes`, whose types report other kinds."""
    return get_compute_dtype(dtype).kind


def get_dtype_category(dtype: DType) -> str:
    """Return the name of the category of `dtype`. No conversion changes a value's category."""
    kind = get_dtype_kind(dtype)
    return "numbers" if kind in "biufc" else _CATEGORIES.get(kind) or str(to_native_order(dtype))


def list_candidate_dtypes(
    source_dtypes: Collection[DType], float_dtype: DType | None
) -> list[tuple[DType, bool]]:
    """List the dtypes to try for values of one category, each with whether it allows rounding."""
    # Only numeric dtypes are reliable cache keys: see `is_same_dtype`.
    is_cacheable = all(dtype.isbuiltin for dtype in source_dtypes)
    promote = _promote_numeric_dtypes if is_cacheable else _promote_dtypes
    promoted = promote(frozenset(source_dtypes or (FLOAT64,)))
    kind = get_dtype_kind(promoted)
    if kind not in "biufc":
        return [(promoted, False)]
    if kind == "f" and source_dtypes and all(get_dtype_kind(d) in "biu" for d in source_dtypes):
        promoted = INT64  # NumPy promotes int64 with uint64 to float64.
    elif kind == "f" and float_dtype is not None:
        return [(float_dtype, True)]
    return [(dtype, False) for dtype in dict.fromkeys([promoted, INT64, UINT64])]


def _promote_dtypes(source_dtypes: frozenset[DType]) -> DType:
    first, *others = sorted(map(to_native_order, source_dtypes), key=str)
    if not others:
        return np.dtype(first.str) if first in CORE_DTYPES else first  # Drops dtype metadata.
    try:
        return np.result_type(*map(get_compute_dtype, (first, *others)))
    except TypeError, OverflowError:
        # Units with no common one, such as years and seconds. The cast reports the first value.
        return first


_promote_numeric_dtypes = functools.lru_cache(maxsize=256)(_promote_dtypes)


def promote_dtype_codes(code_bits: int) -> int:
    """Return the code of the first candidate dtype, given one bit for each source dtype code."""
    bfloat16_code = len(CORE_DTYPES)
    if code_bits == 1 << bfloat16_code:
        return bfloat16_code
    dtypes = [dtype for code, dtype in enumerate((*CORE_DTYPES, FLOAT32)) if code_bits >> code & 1]
    return CORE_DTYPES.index(list_candidate_dtypes(dtypes, None)[0][0])
