"""Inferring the dtype that inputs share, independently of their order, and converting to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorconv.conversion import asarray, cast_checked
from tensorconv.conversion.dtypes import (
    BYTES,
    MAX_RANK,
    TEXT,
    DType,
    get_dtype_category,
    get_dtype_kind,
    list_candidate_dtypes,
)
from tensorconv.errors import ArgumentTypeError, ConversionError, Path
from tensorconv.signatures.attributes import (
    canonicalize_dtype,
    format_argument,
    is_allowed_dtype,
    make_argument_error,
)
from tensorconv.signatures.specs import format_dtype, format_value
from tensorconv.tensors import devices
from tensorconv.tensors.base import Operand
from tensorconv.tensors.conversion import (
    convert_to_tensor,
    find_operands,
    has_conversion_function,
    is_array_like,
    relocate_error,
)

type ValuesByPath = dict[Path, Any]


class DtypeGroup:
    """The input values that share a dtype, by path. Each converts to a tensor or an ndarray."""

    def __init__(self, api_name: str, arguments: Mapping[Path, Any]) -> None:
        self._api_name, self._arguments = api_name, arguments
        self._values = {path: arguments[path] for path in sorted(arguments)}
        self._source_dtypes: dict[Path, DType] = {}
        for path, value in self._values.items():
            if (array := self._convert_typed_value(path, value)) is not None:
                self._values[path] = array
                self._source_dtypes[path] = canonicalize_dtype(array.dtype)

    def _convert_typed_value(self, path: Path, value: Any) -> Any:
        """Return `value` as a tensor or an ndarray, or `None` if it is Python data."""
        if value is None:
            reason = "is None; an input cannot be left out unless its spec ends with '?'"
            reason = reason if len(path) == 1 else "is None, but must be an array"
            raise make_argument_error(ConversionError, self._api_name, path, reason)
        if isinstance(value, list | tuple) and (operands := find_operands(value)):
            dtypes = {operand.dtype for operand in operands}
            if len(dtypes) > 1:
                names = " and ".join(sorted(map(format_dtype, dtypes)))
                reason = f"holds tensors of {names}, and a tensor is never cast"
                raise make_argument_error(ArgumentTypeError, self._api_name, path, reason)
            return self._convert_value(path, convert_to_tensor, value, dtypes.pop())
        if isinstance(value, Operand) and isinstance(value, np.ndarray) and value.dtype.isnative:
            return value  # A trace's proxy of an ndarray, which must not become a tensor.
        if isinstance(value, Operand) or has_conversion_function(value):
            return self._convert_value(path, convert_to_tensor, value, None)
        if not is_array_like(value):
            return None
        convert = asarray if devices.get_device(value) == devices.HOST else convert_to_tensor
        return self._convert_value(path, convert, value, None)

    def _convert_value(self, path: Path, convert: Any, value: Any, dtype: DType | None) -> Any:
        try:
            return convert(value, dtype)
        except ConversionError as error:
            raise relocate_error(error, self._api_name, path) from None

    def convert_to(self, dtype: DType, requirement: str = "") -> ValuesByPath:
        """Convert every value to `dtype`. `requirement` explains that dtype in an error."""
        results = {}
        for path, value in self._values.items():
            source_dtype = self._source_dtypes.get(path)
            is_bytes = dtype == TEXT and (source_dtype == BYTES or _starts_with_bytes(value))
            target_dtype = BYTES if is_bytes else dtype
            if not isinstance(value, Operand):
                results[path] = self._convert_value(path, asarray, value, target_dtype)
            elif source_dtype == target_dtype:
                results[path] = value
            elif has_conversion_function(argument := self._arguments[path]):
                results[path] = self._convert_value(path, convert_to_tensor, argument, target_dtype)
            else:
                reason = f"is a tensor of {format_dtype(value.dtype)}, but {requirement}"
                reason += "; it is never cast"
                raise make_argument_error(ArgumentTypeError, self._api_name, path, reason)
        return results

    def infer_dtype(
        self, attr_name: str, allowed: tuple[DType, ...], default: DType | None
    ) -> tuple[DType, ValuesByPath]:
        """Return the dtype of the attr `attr_name`, and the values converted to it."""
        if not self._source_dtypes:
            return self._infer_from_python_data(attr_name, allowed, default)
        first_path, dtype = next(iter(self._source_dtypes.items()))
        origin = f"{format_argument(first_path)} set {attr_name}"
        for path, source_dtype in self._source_dtypes.items():
            if source_dtype != dtype:
                reason = f"is {format_dtype(source_dtype)}, but {origin} to {format_dtype(dtype)}"
                raise make_argument_error(ArgumentTypeError, self._api_name, path, reason)
        if not is_allowed_dtype(dtype, allowed):
            reason = f"is {format_dtype(dtype)}, but {attr_name} must be one of"
            reason += f" {format_value(allowed)}"
            raise make_argument_error(ArgumentTypeError, self._api_name, first_path, reason)
        try:
            return dtype, self.convert_to(dtype)
        except ConversionError as error:
            raise ConversionError(f"{error} ({origin})", error.path) from None

    def _infer_from_python_data(
        self, attr_name: str, allowed: tuple[DType, ...], default: DType | None
    ) -> tuple[DType, ValuesByPath]:
        if not self._values and default is None:
            reason = f"there is no value to infer {attr_name} from"
            raise ArgumentTypeError(f"{self._api_name}(): {reason}", ())
        if default is not None and (results := self._try_convert_to(default)) is not None:
            return default, results
        try:
            natural_dtype, failure = self._infer_natural_dtype(attr_name), None
        except ConversionError as error:
            natural_dtype, failure = None, (str(error), error.path)
        if natural_dtype is not None and is_allowed_dtype(natural_dtype, allowed):
            return natural_dtype, self.convert_to(natural_dtype)
        for dtype in sorted(allowed, key=lambda dtype: _rank_dtype(dtype, natural_dtype)):
            if (results := self._try_convert_to(dtype)) is not None:
                return dtype, results
        if failure is not None:
            raise ConversionError(*failure)
        names = ", ".join(map(format_argument, self._values))
        reason = f"no dtype of {attr_name}, {format_value(allowed)}, holds {names}"
        raise ConversionError(f"{self._api_name}(): {reason}", min(self._values))

    def _try_convert_to(self, dtype: DType) -> ValuesByPath | None:
        try:
            return self.convert_to(dtype)
        except ConversionError:
            return None

    def _infer_natural_dtype(self, attr_name: str) -> DType:
        """Return the dtype that `asarray` would infer for all the values together."""
        arrays = [
            self._convert_value(path, asarray, value, None) for path, value in self._values.items()
        ]
        seen_dtypes = [array.dtype for array in arrays if array.size]
        if len(set(map(get_dtype_category, seen_dtypes))) <= 1:
            for dtype, _ in list_candidate_dtypes(seen_dtypes, None):
                if all(cast_checked(array, dtype, False) is not None for array in arrays):
                    return dtype
        names = " and ".join(map(format_argument, self._values))
        reason = f"{names} share {attr_name}, but no one dtype holds all their values"
        raise ConversionError(f"{self._api_name}(): {reason}", max(self._values))


def _starts_with_bytes(value: Any) -> bool:
    for _ in range(MAX_RANK):
        if isinstance(value, list | tuple) and value:
            value = value[0]
    return isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.dtype.kind == "S")


def _rank_dtype(dtype: DType, natural_dtype: DType | None) -> tuple[Any, ...]:
    """Return a sort key: widest component first, then the kind nearest to `natural_dtype`."""
    kinds = "biufc"
    natural_kind = "f" if natural_dtype is None else get_dtype_kind(natural_dtype)
    distance = abs(kinds.find(get_dtype_kind(dtype)) - kinds.find(natural_kind))
    return -dtype.itemsize // (2 if dtype.kind == "c" else 1), distance, dtype.isbuiltin, dtype.name
