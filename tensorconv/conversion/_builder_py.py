"""Writing chunks into a new array, with dtype inference and the checked cast."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorconv import adapters
from tensorconv.conversion._cast_py import cast_checked, cast_into
from tensorconv.conversion._reader_py import Chunk, Region, ValueReader, group_scalars, split_times
from tensorconv.conversion._scalars import TIME_TYPES, round_number
from tensorconv.conversion.diagnostics import (
    ErrorLocation,
    describe_cast_failure,
    make_allocation_error,
)
from tensorconv.conversion.dtypes import (
    FLOAT64,
    INT64,
    Array,
    DType,
    Shape,
    get_dtype_category,
    is_unitless_time_dtype,
    list_candidate_dtypes,
    to_native_order,
)
from tensorconv.errors import ArgumentError, describe, type_name

type Order = Literal["C", "F"]

_LARGE_SIZE = 1 << 28


class ConversionRequest(NamedTuple):
    """The parsed options for one array. If `missing` is `...`, a null raises."""

    dtype: DType | None = None
    float_dtype: DType | None = None
    missing: Any = ...
    copy: bool | None = None


def allocate_array(
    shape: Shape, dtype: DType | None, location: ErrorLocation, order: Order = "C"
) -> Array:
    """Return an uninitialized array, or raise `AllocationError`. `None` is a one-byte dtype."""
    try:
        return np.empty(shape, bool if dtype is None else dtype, order)
    except MemoryError, ValueError:
        raise make_allocation_error(location, shape, dtype) from None


def convert_fill_value(value: Any, name: str, dtype: DType | None = None) -> Array:
    """Convert the scalar argument `name`, such as `missing`, to an array with no axes.

    The requested `dtype` applies only to a value that has none of its own, such as a `Decimal`.
    """
    location = ErrorLocation(name)
    reader = ValueReader(location, False)
    if adapters.is_null(value):
        raise ArgumentError(f"{name} must be a number, text or bytes, got {describe(value)}", ())
    if shape := reader.measure_shape(value):
        raise ArgumentError(f"{name} must be one value, got one of shape {shape}", ())
    chunks = list(reader.iter_chunks(value, Region((), (), ())))
    request = ConversionRequest(dtype if adapters.is_object_scalar(value) else None)
    return assemble_array((), lambda: chunks, request, location)


def assemble_array(
    shape: Shape,
    iter_chunks: Callable[[], Iterable[Chunk]],
    request: ConversionRequest,
    location: ErrorLocation,
    order: Order = "C",
) -> Array:
    """Write chunks into a new array. `iter_chunks` is called again if the dtype has to change."""
    dtype = request.dtype
    if dtype is not None and is_unitless_time_dtype(dtype):
        dtype = None  # The values determine the unit.
    if dtype is None and math.prod(shape) > _LARGE_SIZE:
        allocate_array(shape, None, location)  # Fail before the first chunk is read.
    first = _ArrayBuilder(shape, request, location, order, dtype, allows_rounding=True)
    first.write_chunks(iter_chunks())
    failure = None  # Not an exception, which would form a cycle with this frame and hold the value.
    for candidate in first.list_candidates():
        builder = first
        if first.out is None or (first.out.dtype, first.allows_rounding) != candidate:
            first.out = None
            builder = _ArrayBuilder(shape, request, location, order, *candidate)
            builder.write_chunks(iter_chunks())
        if builder.failure is None:
            assert builder.out is not None
            return builder.out
        failure = failure or builder.failure
    assert failure is not None
    raise location.make_error(*failure)


def _starts_with_nan(chunk: Chunk) -> bool:
    values = chunk.values
    return isinstance(values, np.ndarray) and values.dtype.kind == "f" and np.isnan(values.flat[0])


class _ArrayBuilder:
    """One pass over the chunks into one dtype. If `dtype` is `None`, the first chunk sets it.

    Attributes:
        failure: The path of the first value that does not fit, and the reason.
    """

    def __init__(
        self,
        shape: Shape,
        request: ConversionRequest,
        location: ErrorLocation,
        order: Order,
        dtype: DType | None,
        allows_rounding: bool,
    ) -> None:
        self.out = None if dtype is None else allocate_array(shape, dtype, location, order)
        self.allows_rounding = allows_rounding
        self.failure: tuple[Shape, str] | None = None
        self._shape, self._request, self._location, self._order = shape, request, location, order
        self._infers_dtype = dtype is None
        self._seen_dtypes: dict[DType, None] = {}
        self._empty_dtypes: dict[DType, None] = {}
        self._first_chunk: Chunk | None = None
        self._fill_value: Array | None = None

    def write_chunks(self, chunks: Iterable[Chunk]) -> None:
        try:
            for chunk in chunks:
                self._write_chunk(chunk)
        except RuntimeError as error:
            # A generator turns a StopIteration from user code into a RuntimeError.
            if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
                raise error.__cause__ from None
            raise

    def list_candidates(self) -> list[tuple[DType, bool]]:
        """List the dtypes to try for the chunks written, each with whether it allows rounding."""
        dtype, float_dtype = self._request.dtype, self._request.float_dtype
        if dtype is not None and not (self._infers_dtype and self._seen_dtypes):
            return [(dtype if self.out is None else self.out.dtype, self.allows_rounding)]
        dtypes = list(self._seen_dtypes or self._empty_dtypes)
        if len(set(map(get_dtype_category, dtypes))) > 1:
            dtypes = [min(dtypes, key=str)]
        if (fill_value := self._fill_value) is not None:
            if dtypes and get_dtype_category(fill_value.dtype) == get_dtype_category(dtypes[0]):
                if cast_checked(fill_value, *list_candidate_dtypes(dtypes, float_dtype)[0]) is None:
                    dtypes.append(fill_value.dtype)
            elif not self._seen_dtypes:
                dtypes = [fill_value.dtype]
        return list_candidate_dtypes(dtypes, float_dtype)

    def _write_chunk(self, chunk: Chunk) -> None:
        values = chunk.values
        if values is None:
            self._write_nulls(chunk)
        elif not isinstance(values, list):
            if values.size:
                self._write_array(chunk, values, self._record_dtype(chunk, values.dtype))
            else:
                self._empty_dtypes[to_native_order(values.dtype)] = None
        elif isinstance(values[0], TIME_TYPES):
            self._write_times(chunk, values)
        else:
            self._write_numbers(chunk, values)

    def _record_dtype(self, chunk: Chunk, dtype: DType) -> Array:
        """Include `dtype` in the inference, and return the array to write to."""
        if self._infers_dtype and dtype not in self._seen_dtypes:
            category = get_dtype_category(dtype)
            if (requested := self._request.dtype) is not None:
                if category != get_dtype_category(requested):
                    assert chunk.values is not None
                    reason = describe_cast_failure(np.ravel(chunk.values)[0], requested)
                    raise self._location.make_error(chunk.get_path(), reason)
            elif self._first_chunk is None:
                self._first_chunk = chunk
            elif category != (expected := get_dtype_category(next(iter(self._seen_dtypes)))):
                first = self._location.format_path(self._first_chunk.get_path())
                reason = f"{category} cannot mix with {expected}, as at {first}"
                if _starts_with_nan(chunk) or _starts_with_nan(self._first_chunk):
                    reason += "; if NaN stands for a missing entry, as in pandas, put None there"
                raise self._location.make_error(chunk.get_path(), reason)
            self._seen_dtypes[dtype] = None
        return self._get_output(dtype)

    def _get_output(self, source_dtype: DType) -> Array:
        if self.out is None:
            candidates = list_candidate_dtypes([source_dtype], self._request.float_dtype)
            dtype, self.allows_rounding = candidates[0]
            self.out = allocate_array(self._shape, dtype, self._location, self._order)
        return self.out

    def _write_array(
        self, chunk: Chunk, values: Array, out: Array, originals: list[Any] | None = None
    ) -> None:
        view = _select_view(out, chunk)
        target = np.empty(values.shape, out.dtype) if view is None else view
        if (index := cast_into(target, values, self.allows_rounding)) is not None:
            value = originals[index] if originals else values[np.unravel_index(index, values.shape)]
            self._record_failure(chunk.get_path(index), value, out.dtype)
        elif view is None:
            _scatter_values(out, chunk, target)

    def _write_numbers(self, chunk: Chunk, numbers: list[Any]) -> None:
        """Write ints that need more than 64 bits, or instances of `Decimal` or `Fraction`."""
        is_integer = type(numbers[0]) is int
        if not is_integer and self._request.dtype is None and self._request.float_dtype is None:
            raise self._make_dtype_required_error(chunk, numbers[0], "a float `dtype` to round it")
        out = self._record_dtype(chunk, INT64 if is_integer else FLOAT64)
        is_supported = self.allows_rounding and get_dtype_category(out.dtype) == "numbers"
        scalars = [round_number(number, out.dtype) if is_supported else None for number in numbers]
        assert chunk.positions is not None
        for dtype, group, indices in group_scalars(scalars, range(len(scalars)), _get_scalar_dtype):
            originals = [numbers[index] for index in indices]
            part = chunk._replace(positions=np.asarray(chunk.positions)[indices])
            if dtype is None:
                self._record_failure(part.get_path(), originals[0], out.dtype)
            else:
                self._write_array(part, np.array(group, dtype), out, originals)

    def _write_times(self, chunk: Chunk, times: list[Any]) -> None:
        """Write instances of `date`, `datetime` or `timedelta`."""
        if self._request.dtype is None:
            dtype_name = "datetime64" if isinstance(times[0], TIME_TYPES[0]) else "timedelta64"
            raise self._make_dtype_required_error(chunk, times[0], f'dtype="{dtype_name}"')
        scalars: list[Any] = []
        try:
            scalars.extend(map(adapters.read_time, times))
        except adapters.AdapterError as error:
            path = chunk.get_path(len(scalars))
            raise self._location.wrap_adapter_error(error, path) from error.__cause__
        for part in split_times(chunk._replace(values=scalars)):
            self._write_chunk(part)

    def _write_nulls(self, chunk: Chunk) -> None:
        if self._request.missing is ...:
            hint = self._location.filter_hint("; asarray, convert and stack take `missing=`")
            reason = f"the value is missing (None, null or masked){hint}"
            raise self._location.make_error(chunk.get_path(), reason)
        if self._fill_value is None:
            self._fill_value = convert_fill_value(
                self._request.missing, "missing", self._request.dtype
            )
        out = self._get_output(self._fill_value.dtype)
        if (element := cast_checked(self._fill_value, out.dtype, self.allows_rounding)) is None:
            self._record_failure(chunk.get_path(), self._fill_value[()], out.dtype, "missing=")
        elif (view := _select_view(out, chunk)) is None:
            _scatter_values(out, chunk, element)
        else:
            view[...] = element

    def _make_dtype_required_error(self, chunk: Chunk, value: Any, option: str) -> Exception:
        hint = self._location.filter_hint(f"; pass {option}")
        reason = f"got {type_name(value)}, which converts only to a requested dtype{hint}"
        return self._location.make_error(chunk.get_path(), reason)

    def _record_failure(self, path: Shape, value: object, dtype: DType, prefix: str = "") -> None:
        """Keep the first failure. The pass continues, since a later chunk may change the dtype."""
        if self.failure is not None and self.failure[0] <= path:
            return
        reason = prefix + describe_cast_failure(value, dtype)
        is_inferred = self._request.dtype is None and not self.allows_rounding
        if is_inferred and not prefix and get_dtype_category(dtype) == "numbers":
            hint = self._location.filter_hint("; a float `dtype` permits rounding")
            reason += f", and no other dtype holds every value{hint}"
        self.failure = path, reason


def _get_scalar_dtype(scalar: Any) -> Any:
    if type(scalar) is int:
        return np.int64 if scalar < 2**63 else np.uint64
    return None if scalar is None else type(scalar)


def _select_region(out: Array, region: Region) -> Array:
    for index in region.indices:
        out = out[(*index, ...)]
    return out


def _select_view(out: Array, chunk: Chunk) -> Array | None:
    """Return the elements of `out` that `chunk` fills, or `None` if no view selects them."""
    positions = chunk.positions
    if isinstance(positions, np.ndarray):
        return None
    view = _select_region(out, chunk.region)
    if positions is None:
        return view
    is_linear = view.ndim == 1 or view.flags.c_contiguous
    return view.reshape(-1)[positions.start : positions.stop] if is_linear else None


def _scatter_values(out: Array, chunk: Chunk, values: Array) -> None:
    view, positions = _select_region(out, chunk.region), np.asarray(chunk.positions)
    if values.dtype.kind == "T":
        # NumPy 2.0.0 loses strings of 16 bytes or more that are assigned through an index array.
        values = np.broadcast_to(values, positions.shape).astype(object)
    if view.flags.c_contiguous:
        view.reshape(-1)[positions] = values
    else:
        view[np.unravel_index(positions, view.shape)] = values
