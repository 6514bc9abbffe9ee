"""Calling adapters to read and to export. `_readers_c.pyx` is the compiled implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorconv.adapters.lookup import get_adapter
from tensorconv.adapters.protocols import SCALAR_TYPES
from tensorconv.adapters.results import (
    AdapterError,
    Array,
    ListArray,
    NullableArray,
    ObjectColumn,
    OversizedError,
    StructArray,
    Table,
    densify_lists,
    get_shape,
)
from tensorconv.errors import TensorconvError, describe, type_name

MAX_WRAPPER_DEPTH = 64
WRAPPER_DEPTH_REASON = f"the value is wrapped more than {MAX_WRAPPER_DEPTH} levels deep"
UNWRAPPED_ERRORS = (AdapterError, MemoryError, TensorconvError)
UNCHANGED_TYPES = SCALAR_TYPES | {list, tuple}
RESULT_TYPES = frozenset([np.ndarray, NullableArray, ListArray, StructArray, ObjectColumn, Table])


def read_value(
    value: Any, temporary: bool = False, convert_registered: Callable[[Any], Any] | None = None
) -> Any:
    """Return `value` as a scalar, an ndarray, a `NullableArray`, a `Table` or a sequence.

    A null is `None`, and an array of objects is nested lists. A `Decimal`, a `Fraction` and the
    types of `datetime` are returned unchanged.

    Args:
        value: Any object.
        temporary: Whether the caller drops the result before it returns. If not, the source is
            kept from reallocating memory that the result shares.
        convert_registered: Returns an ndarray for a value that has a conversion function, and
            `None` for any other.

    Raises:
        AdapterError: `value` cannot be read exactly.
    """
    for _ in range(MAX_WRAPPER_DEPTH):
        cls = type(value)
        if cls in UNCHANGED_TYPES:
            return value
        if cls in RESULT_TYPES:
            result = normalize_result(value)
            if result is value or type(result) is list:
                return result
        elif convert_registered is None or (result := convert_registered(value)) is None:
            adapter = get_adapter(cls)
            result = (
                call_adapter(adapter.read, value) if adapter.is_library else adapter.read(value)
            )
            if result is value:
                return value
            if not temporary and adapter.retain_memory is not None:
                call_adapter(adapter.retain_memory, value)
        # `retain_memory(value)` cannot reach an array inside a wrapper later.
        value, temporary = result, False
    raise AdapterError(WRAPPER_DEPTH_REASON)


class Exporter:
    """Converts all the arrays of one call to the arrays of a library.

    Args:
        export_arrays: Takes the arguments of a call, with bool arrays normalized.
        allocate: Provides the memory in which to build the arrays, or is `None` for any memory.
        wrap_array: Converts one owned array faster than `export_arrays`, or raises `TypeError` or
            `ValueError` for its dtype.
        target: The option `to`, if it is a name.
        device: The `Device` of the results, `HOST_DEVICE`, or `None` if the caller named none.
    """

    def __init__(
        self,
        export_arrays: Callable[..., list[Any]],
        allocate: Callable[..., Any] | None = None,
        wrap_array: Callable[[Array], Any] | None = None,
        target: str | None = None,
        device: Any = None,
    ) -> None:
        self.target, self.device = target, device
        self._export_arrays, self.allocate, self._wrap_array = export_arrays, allocate, wrap_array

    def __call__(
        self, arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None = None
    ) -> list[Any]:
        """Return the exported arrays, or raise `AdapterError`. No input is written.

        Args:
            arrays: Arrays of any dtype.
            owned: For all arrays or for each, whether nothing else refers to its memory.
            copy: The caller's `copy` option. For `True` the arrays are copies already.
        """
        arrays = normalize_bools(arrays, copy)
        if owned is True and self._wrap_array is not None:
            try:
                return list(map(self._wrap_array, arrays))
            except TypeError, ValueError:
                pass
        return self._export_arrays(arrays, owned, copy)


def normalize_bools(arrays: list[Array], copy: bool | None) -> list[Array]:
    """Return `arrays`, with a copy of 0s and 1s for each bool array that has a larger byte.

    NumPy reads any nonzero byte as true, and Pillow stores 255. Other libraries assume 0 or 1.
    """
    result = list(arrays)
    for index, array in enumerate(arrays):
        if array.dtype.kind == "b" and array.size and array.view(np.uint8).max() > 1:
            if copy is False:
                reason = "copy=False, but the bool array has bytes other than 0 and 1"
                raise AdapterError(reason, array_index=index)
            result[index] = np.asarray(array.view(np.uint8) != 0, order="C")
    return result


def call_adapter(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `function(value)`, and wrap an exception of the library in an `AdapterError`."""
    try:
        return function(value)
    except UNWRAPPED_ERRORS:
        raise
    except Exception as error:
        raise wrap_error(error, value) from error


def wrap_error(error: Exception, value: Any) -> AdapterError:
    """Return the `AdapterError` for an exception that the library of `value` raised."""
    summary = str(error).strip().partition("\n")[0]
    return AdapterError(f"cannot read this {type_name(value)}: {type_name(error)}: {summary}")


def normalize_result(result: Any) -> Any:
    """Convert a column or a `Table` to the form that `read_value` returns."""
    cls = type(result)
    if cls is ListArray:
        return densify_lists(result)
    if cls is ObjectColumn:
        raise AdapterError(result.reason)
    if cls is Table:
        _check_scalar_columns(result)
    elif cls is not StructArray:
        dtype = (result.stored if cls is NullableArray else result).dtype
        if dtype.kind == "O" or hasattr(dtype, "na_object"):
            if cls is NullableArray:
                return _convert_objects(result.values, result.null_mask)
            return _convert_objects(result, None)
    return result


def _check_scalar_columns(table: Table) -> None:
    for index, column in enumerate(table.columns if table.row_count else ()):
        if type(column) is ObjectColumn:
            raise AdapterError(column.reason, (0, index))
        if isinstance(column, list):
            first = next((item for item in column if item is not None), None)
            is_nested = isinstance(first, list | tuple) or (
                type(first) is np.ndarray and first.ndim
            )
        else:
            is_nested = type(column) in (ListArray, StructArray) or len(get_shape(column)) > 1
        if is_nested:
            contents = "records" if type(column) is StructArray else "lists"
            raise AdapterError(
                f"column {describe(table.column_names[index])} holds {contents}, but a table "
                "converts to a 2-D array; convert that column alone, or use stack_columns",
                (0, index),
            )


def _convert_objects(values: Array, null_mask: Array | None) -> Any:
    """Convert an array of objects, or of text that may be missing, to nested lists."""
    if values.size == 0:
        return np.empty(values.shape)
    try:
        # A broadcast array can have more elements than fit in memory. Lists grow row by row, so
        # they would exhaust the memory before they failed.
        np.empty(values.shape, np.intp)
    except MemoryError, ValueError:
        raise OversizedError(values.shape) from None
    if values.ndim == 0 and values[()] is values:
        raise AdapterError(WRAPPER_DEPTH_REASON)
    if values.dtype.kind == "T":
        values = np.vectorize(lambda text: text if type(text) is str else None, "O")(values)
    return (values if null_mask is None else np.where(null_mask, np.array(None), values)).tolist()
