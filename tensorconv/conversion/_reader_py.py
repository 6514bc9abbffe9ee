"""Measuring the shape of a nested value, and splitting it into chunks that have one dtype each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tensorconv import adapters
from tensorconv.adapters import SCALAR_TYPES, NullableArray, Table
from tensorconv.conversion._cast_py import is_valid_unicode, iter_blocks
from tensorconv.conversion._sources_py import (
    ARRAY_TYPES,
    BUILTIN_TYPES,
    SourceCache,
    get_source_shape,
    read_items,
    read_source,
)
from tensorconv.conversion.diagnostics import (
    ErrorLocation,
    make_ragged_error,
    make_rank_error,
    make_sequence_mutation_error,
)
from tensorconv.conversion.dtypes import (
    BYTES,
    INT64,
    MAX_RANK,
    TEXT,
    UINT64,
    Array,
    Shape,
    is_same_dtype,
)
from tensorconv.errors import TensorconvError, describe

type Positions = range | Array

_CHUNK_SIZE = 2048
_NUMPY_TIME_TYPES = {np.datetime64, np.timedelta64}
_GROUPED_TYPES = SCALAR_TYPES | _NUMPY_TIME_TYPES
_SEQUENCE_TYPES = {list, tuple}
_DTYPES_BY_TYPE: dict[type, Any] = {int: INT64, str: TEXT, bytes: BYTES}


class Region(NamedTuple):
    """A part of the result, and the path of the value that fills it.

    Attributes:
        indices: The index tuples that select the part, applied to the result in turn.
        shape: The shape of the part.
        path: The path of the value.
        path_suffix: The steps after an element's index in its path: the column, in a table.
    """

    indices: tuple[tuple[Any, ...], ...]
    shape: Shape
    path: Shape
    path_suffix: Shape = ()


class Chunk(NamedTuple):
    """Values for a region.

    Attributes:
        values: An array, `None` for nulls, or a list of scalars of one type that has no dtype.
        positions: Their flat indices in the region, or `None` if they fill it.
        null_source: The array that a chunk of nulls comes from, if any.
    """

    region: Region
    values: Array | list[Any] | None
    positions: Positions | None = None
    null_source: NullableArray | None = None

    def get_path(self, flat_index: int = 0) -> Shape:
        """Return the path of the value at `flat_index` in `values`."""
        _, shape, path, suffix = self.region
        is_null_value = self.values is None and self.positions is None
        if not math.prod(shape) or (is_null_value and shape):
            return path
        position = flat_index if self.positions is None else int(self.positions[flat_index])
        index = tuple(map(int, np.unravel_index(position, shape)))
        if self.null_source is not None:
            index = self.null_source.locate_null(index)
        return path + index + suffix


def _is_scalar(source: Any) -> bool:
    cls = type(source)
    if cls in _GROUPED_TYPES:
        return True
    return cls not in _SEQUENCE_TYPES and adapters.is_object_scalar(source)


class ValueReader:
    """Reads the values that go into one array, and raises errors with their path.

    Args:
        location: The location of the value that paths start from.
        skips_nulls: Whether nulls have a fill value, and so do not determine the shape.
        outer_rank: The number of leading path steps that are not axes of the result.
        source_cache: Adapter results to reuse and extend, so that no `__array__` runs twice.

    Attributes:
        joined_axis: The axis of the result along which labels may differ between values.
    """

    def __init__(
        self,
        location: ErrorLocation,
        skips_nulls: bool,
        outer_rank: int = 0,
        source_cache: SourceCache | None = None,
    ) -> None:
        self.location = location
        self.joined_axis: int | None = None
        self._skips_nulls = skips_nulls
        self._outer_rank = outer_rank
        self._source_cache = {} if source_cache is None else source_cache
        self._metadata_checker: adapters.MetadataChecker | None = None
        self._reference_path: Shape = ()
        self._measured_lengths: list[tuple[Any, int]] = []

    def read_source(self, value: Any, path: Shape, keeps_result: bool = False) -> Any:
        """Read `value` through its adapter, and cache the result if `keeps_result` is set."""
        return read_source(value, self._source_cache, keeps_result, self.location, path)

    def read_value(self, value: Any, path: Shape) -> Any:
        """Read `value`, and compare its metadata with that of the values read before it."""
        source = self.read_source(value, path)
        cls = type(value)
        if cls in BUILTIN_TYPES or adapters.get_adapter(cls).get_metadata is None:
            return source
        if self._metadata_checker is None:
            self._metadata_checker = adapters.MetadataChecker(self.joined_axis)
        conflict = self._metadata_checker.add(value, len(path) - self._outer_rank, path)
        if conflict is not None:
            first = self.location.format_path(conflict.first_location)
            raise self.location.make_error(path, conflict.format_reason(first))
        return source

    def measure_shape(self, value: Any, path: Shape = ()) -> Shape:
        """Return the shape that the first items of `value` indicate."""
        return self.find_reference_shape([(value, path)])[0]

    def find_reference_shape(self, rows: Iterable[tuple[Any, Shape]]) -> tuple[Shape, Shape]:
        """Return the shape and path of the first row whose rank is certain, or of the deepest."""
        candidates: list[tuple[Shape, Shape]] = []
        for value, path in rows:
            shape, is_final = self._measure_value(value, path, [], {})
            if len(path) + len(shape) > MAX_RANK + self._outer_rank:
                raise make_rank_error(self.location, [], path)
            if is_final:
                return shape, path
            candidates.append((shape, path))
        return max(candidates, key=lambda candidate: len(candidate[0]), default=((), ()))

    def _measure_value(
        self, value: Any, path: Shape, ancestors: list[Any], visited: dict[int, Any]
    ) -> tuple[Shape, bool]:
        """Return a shape, and whether it is final. Nulls and empty lists may hide more axes."""
        source = self.read_source(value, path, keeps_result=True)
        self._reference_path = path
        if type(source) in ARRAY_TYPES:
            return get_source_shape(source), True
        if _is_scalar(source):
            return (), source is not None or not self._skips_nulls
        if len(path) >= MAX_RANK + self._outer_rank:
            raise make_rank_error(self.location, [*ancestors, value], path)
        length = len(source)
        self._measured_lengths.append((source, length))
        item_shape: Shape = ()
        reference_path = path
        items = source if isinstance(source, Sequence) else (source[i] for i in range(length))
        for index, item in enumerate(items if length else ()):
            if id(item) not in visited:
                shape, is_final = self._measure_value(
                    item, (*path, index), [*ancestors, value], visited
                )
                if is_final and (0 not in item_shape or shape[: len(item_shape)] == item_shape):
                    return (length, *shape), True
                if is_final:
                    break  # This item is the ragged one.
                visited[id(item)] = item
                if len(shape) > len(item_shape):
                    item_shape, reference_path = shape, self._reference_path
        if 0 in item_shape:
            self._reference_path = reference_path
        return (length, *item_shape), False

    def iter_chunks(self, value: Any, region: Region) -> Iterator[Chunk]:
        """Yield the chunks of `value`, which must have the shape of `region`."""
        buffer = _ScalarBuffer(region, self.location)
        yield from self._visit_source(self.read_value(value, region.path), (), buffer, {})
        yield from buffer.flush_chunks()

    def _visit_source(
        self, source: Any, index: Shape, buffer: _ScalarBuffer, empty_rows: dict[Any, Any]
    ) -> Iterator[Chunk]:
        indices, shape, path, suffix = buffer.region
        shape, path = shape[len(index) :], path + index
        is_scalar = _is_scalar(source)
        if is_scalar and not shape:
            buffer.scalars.append(source)
        elif source is None or type(source) in ARRAY_TYPES:
            yield from buffer.flush_chunks(skip_count=math.prod(shape))
            yield from self._split_array(source, Region((*indices, index), shape, path, suffix))
        elif is_scalar:
            raise self._make_shape_error(path + suffix, (), shape)
        elif not shape:
            reader = ValueReader(self.location, False, self._outer_rank, self._source_cache)
            raise self._make_shape_error(path + suffix, reader.measure_shape(source, path), shape)
        elif len(source) != shape[0]:
            raise self._make_shape_error(path + suffix, (len(source), *shape[1:]), shape)
        else:
            yield from self._visit_items(source, index, buffer, empty_rows)

    def _visit_items(
        self, row: Any, index: Shape, buffer: _ScalarBuffer, empty_rows: dict[Any, Any]
    ) -> Iterator[Chunk]:
        region = buffer.region
        length, item_shape = region.shape[len(index)], region.shape[len(index) + 1 :]
        item_size = math.prod(item_shape)
        if type(row) not in (list, tuple, range):
            row = read_items(row, length)
        start, step = 0, max(_CHUNK_SIZE // max(item_size, 1), 1)
        while start < length:
            block = row[start : start + step]
            if len(row) != length or len(block) != min(step, length - start):
                raise make_sequence_mutation_error()
            flat = _flatten_block(block, item_shape) if 0 < item_size <= _CHUNK_SIZE else None
            if isinstance(flat, np.ndarray):
                yield from buffer.flush_chunks(skip_count=flat.size)
                yield Chunk(region, flat, range(buffer.position - flat.size, buffer.position))
            elif flat is not None:
                buffer.scalars += flat
            elif type(row) is list:
                row = tuple(row)  # User code can run from here on, and modify the list.
                continue
            else:
                for position, item in enumerate(block, start):
                    if not item_size:
                        # Shared references can encode any number of empty rows in little memory.
                        if (id(item), len(index)) in empty_rows:
                            continue
                        empty_rows[id(item), len(index)] = item
                    source = self.read_value(
                        item, (*region.path, *index, position, *region.path_suffix)
                    )
                    yield from self._visit_source(source, (*index, position), buffer, empty_rows)
            if len(buffer.scalars) >= _CHUNK_SIZE:
                yield from buffer.flush_chunks()
            start += step

    def _make_shape_error(self, path: Shape, actual: Shape, expected: Shape) -> TensorconvError:
        if any(len(sequence) != length for sequence, length in self._measured_lengths):
            return make_sequence_mutation_error()
        return make_ragged_error(self.location, path, actual, expected, self._reference_path)

    def _split_array(
        self, source: Array | NullableArray | Table | None, region: Region
    ) -> Iterator[Chunk]:
        if source is not None and (shape := get_source_shape(source)) != region.shape:
            raise self._make_shape_error(region.path + region.path_suffix, shape, region.shape)
        if isinstance(source, Table):
            yield from self._split_table(source, region)
        elif isinstance(source, NullableArray):
            null_rows = source.null_rows
            if null_rows is not None and len(null_rows) * _CHUNK_SIZE < source.stored.size:
                yield from _split_row_runs(source, null_rows.tolist(), region)
                return
            for index, start in iter_blocks(region.shape):
                is_null = source.null_mask[index].ravel()
                if region.shape:
                    values = source.values[index].ravel()[~is_null]
                    yield Chunk(region, values, start + np.flatnonzero(~is_null))
                if is_null.any():
                    yield Chunk(region, None, start + np.flatnonzero(is_null), source)
        else:
            yield Chunk(region, source)

    def _split_table(self, table: Table, region: Region) -> Iterator[Chunk]:
        for index, source in enumerate(table.columns):
            indices = (*region.indices, (slice(None), index))
            yield from self.iter_chunks(
                source, Region(indices, region.shape[:1], region.path, (index,))
            )


def _split_row_runs(source: NullableArray, null_rows: list[int], region: Region) -> Iterator[Chunk]:
    """Yield a chunk for each of `null_rows`, and one for each run of rows between them."""
    row_size, start = math.prod(region.shape[1:]), 0
    for null_count, stop in enumerate([*null_rows, len(source)]):
        values = source.stored[start - null_count : stop - null_count].reshape(-1)
        yield Chunk(region, values, range(start * row_size, stop * row_size))
        start = stop + 1
        if null_count < len(null_rows):
            yield Chunk(region, None, range(stop * row_size, start * row_size), source)


def _flatten_block(items: Sequence[Any], item_shape: Shape) -> Sequence[Any] | Array | None:
    """Return the elements of `items` in C order, or `None` if an item needs an adapter."""
    element_count = len(items) * math.prod(item_shape)
    for axis in range(len(item_shape) + 1):
        types = set(map(type, items))
        if types == {np.ndarray}:
            dtype, shape = items[0].dtype, item_shape[axis:]
            if dtype.kind in "OT" or not all(
                item.shape == shape and is_same_dtype(item.dtype, dtype) for item in items
            ):
                return None
            flat = np.array(items, dtype).reshape(-1)
            return flat if flat.size == element_count else None
        if axis < len(item_shape):
            if not types <= _SEQUENCE_TYPES or set(map(len, items)) != {item_shape[axis]}:
                return None
            items = list(chain.from_iterable(items))
    is_flat = all(cls.__module__ == "ml_dtypes" for cls in types - _GROUPED_TYPES)
    return items if is_flat and len(items) == element_count else None


class _ScalarBuffer:
    """Consecutive scalars of a region, collected so that NumPy can convert many at once."""

    def __init__(self, region: Region, location: ErrorLocation) -> None:
        self.region = region
        self.scalars: list[Any] = []
        self.position = 0  # The flat index of the first scalar.
        self._location = location

    def flush_chunks(self, skip_count: int = 0) -> Iterator[Chunk]:
        """Yield chunks for each type, then skip `skip_count` elements that other chunks fill."""
        scalars, positions = self.scalars, range(self.position, self.position + len(self.scalars))
        self.scalars, self.position = [], positions.stop + skip_count
        for cls, group, group_positions in group_scalars(scalars, positions, type):
            yield from self._make_chunks(cls, group, group_positions)

    def _make_chunks(self, cls: type, scalars: list[Any], positions: Positions) -> Iterator[Chunk]:
        if cls is type(None):
            yield Chunk(self.region, None, positions)
        elif cls in _NUMPY_TIME_TYPES:
            yield from split_times(Chunk(self.region, scalars, positions))
        elif cls not in SCALAR_TYPES and not issubclass(cls, np.generic):
            yield Chunk(self.region, scalars, positions)
        else:
            try:
                array = np.array(scalars, _DTYPES_BY_TYPE.get(cls, cls))
            except OverflowError:
                for dtype, group, indices in group_scalars(scalars, positions, _get_integer_dtype):
                    yield Chunk(self.region, np.array(group, dtype) if dtype else group, indices)
            except UnicodeError, TypeError:
                index = next(i for i, text in enumerate(scalars) if not is_valid_unicode(text))
                reason = f"{describe(scalars[index])} has a lone surrogate, which is not Unicode"
                path = Chunk(self.region, None, positions).get_path(index)
                raise self._location.make_error(path, reason) from None
            else:
                yield Chunk(self.region, array, positions)


def split_times(chunk: Chunk) -> Iterator[Chunk]:
    """Split a chunk of `datetime64` or `timedelta64` scalars into one array for each unit."""
    assert isinstance(chunk.values, list)
    assert chunk.positions is not None
    for _, times, positions in group_scalars(chunk.values, chunk.positions, _get_time_unit):
        yield Chunk(chunk.region, np.array(times, times[0].dtype), positions)


def _get_time_unit(scalar: np.datetime64 | np.timedelta64) -> tuple[str, int]:
    return np.datetime_data(scalar.dtype)


def _get_integer_dtype(integer: int) -> str | None:
    return (
        INT64.str if -(2**63) <= integer < 2**63 else UINT64.str if 0 <= integer < 2**64 else None
    )


def group_scalars(
    scalars: list[Any], positions: Positions, get_key: Callable[[Any], Any]
) -> Iterator[tuple[Any, list[Any], Positions]]:
    """Yield each key, in order of first appearance, with its scalars and their positions."""
    keys = list(map(get_key, scalars))
    if keys and keys.count(keys[0]) == len(keys):
        yield keys[0], scalars, positions
        return
    groups: dict[Any, list[int]] = {key: [] for key in dict.fromkeys(keys)}
    for index, key in enumerate(keys):
        groups[key].append(index)
    for key, indices in groups.items():
        if isinstance(positions, range):
            group_positions = np.array(indices) + positions.start
        else:
            group_positions = positions[indices]
        yield key, [scalars[index] for index in indices], group_positions
