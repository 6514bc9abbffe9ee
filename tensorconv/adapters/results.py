"""The types that adapters return and raise.

A *column* is an ndarray, a `NullableArray`, a `ListArray`, a `StructArray` or a list. Each has a
length, and takes an index or a slice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

type Array = np.ndarray[Any, Any]

_MIN_RUN_LENGTH = 200  # From this many rows on, one slice is faster than an index per row.


class AdapterError(Exception):
    """A value cannot be read or exported exactly. The caller adds the location of the value.

    Attributes:
        reason: The message, without a location.
        path: The index of the failing element inside the value.
        hint: Advice about a dtype option, for callers that take one.
        array_index: The index of the failing array in the argument of an exporter.
    """

    def __init__(
        self, reason: str, path: tuple[Any, ...] = (), hint: str = "", array_index: int = 0
    ) -> None:
        super().__init__(reason)
        self.reason, self.path, self.hint, self.array_index = reason, path, hint, array_index


class OversizedError(AdapterError):
    """The elements of a value of `shape` do not fit in memory."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(f"an array of shape {shape} does not fit in memory")
        self.shape = shape


class Adapter(NamedTuple):
    """The functions that read the instances of one class.

    Attributes:
        read: Returns a column, a `Table`, a scalar, or another value to read in its place.
        get_metadata: Returns the `Labels` and `Attribute`s that must agree between rows.
        read_table: Returns a `Table`. It is `None` unless the class holds labelled columns.
        retain_memory: Keeps the library from reallocating the memory that `read` returned.
        mark_modified: Tells the library that the memory that `read` returned was written.
        is_array: Whether an instance is one array, as opposed to a container or another object.
        is_library: Whether `read` runs no code of the caller's own. An exception from it is then
            wrapped in an `AdapterError`, and calling it twice has no side effect.
    """

    read: Callable[[Any], Any]
    get_metadata: Callable[[Any], Iterable[Any]] | None = None
    read_table: Callable[[Any], Table] | None = None
    retain_memory: Callable[[Any], object] | None = None
    mark_modified: Callable[[Any], object] | None = None
    is_array: bool = True
    is_library: bool = True

    @property
    def is_table(self) -> bool:
        """Whether an instance holds labelled columns."""
        return self.read_table is not None


class Attribute(NamedTuple):
    """Metadata that gives all the elements of a value their meaning, such as a physical unit.

    Attributes:
        name: The noun for it in a message. Attributes with one `name` must have equal values.
        hint: How to make the values agree.
    """

    name: str
    value: Any
    hint: str


class Labels:
    """The labels along one axis of a value. This class holds a list of column names.

    Attributes:
        axis_kind: `"columns"` or `"rows"` for an axis of a table, and `"elements"` for an axis of
            any other value.
    """

    __slots__ = ("axis", "axis_kind", "labels")

    def __init__(self, axis: int, labels: Any, axis_kind: str = "columns") -> None:
        self.axis, self.labels, self.axis_kind = axis, labels, axis_kind

    def equals(self, other: Labels) -> bool:
        """Return whether `other` has the same labels in the same order."""
        return self.to_list() == other.to_list()

    def is_strict(self, is_joined: bool) -> bool:
        """Return whether other labels are an error, as opposed to only a permutation of these.

        `is_joined` is true if the values are parts of the same samples, side by side.
        """
        return True

    def is_sorted(self) -> bool:
        """Return whether the labels are known to be in increasing order."""
        return False

    def to_list(self) -> list[Any]:
        """Return the labels as Python objects."""
        return list(self.labels)


class Table:
    """Columns of `row_count` rows that each have their own type."""

    __slots__ = ("column_names", "columns", "row_count")

    def __init__(self, columns: list[Any], row_count: int, column_names: list[Any]) -> None:
        self.columns, self.row_count, self.column_names = columns, row_count, column_names


class NullableArray:
    """An array with at least one null.

    Attributes:
        values: The elements. Those under a null are arbitrary.
        null_mask: A C-contiguous bool array of the same shape, true at each null.
        null_rows: The sorted int64 indices of the null rows, if `stored` omits them, or `None`.
            `values` and `null_mask` are then computed on first access.
        stored: `values`, without the rows in `null_rows`.
    """

    __slots__ = ("_source", "null_mask", "null_rows", "stored", "values")

    def __init__(
        self,
        stored: Array,
        null_mask: Array | None,
        source: ListArray | None = None,
        null_rows: Array | None = None,
    ) -> None:
        self.stored, self.null_rows, self._source = stored, null_rows, source
        if null_mask is not None:
            self.values, self.null_mask = stored, null_mask

    def __getattr__(self, name: str) -> Array:
        if name not in ("values", "null_mask") or self.null_rows is None:
            raise AttributeError(name)
        values = _insert_rows(self.stored, self.null_rows)
        null_mask = np.zeros(values.shape, bool)
        null_mask[self.null_rows] = True
        self.values, self.null_mask = values, null_mask
        return values if name == "values" else null_mask

    def __len__(self) -> int:
        return len(self.stored) + (0 if self.null_rows is None else len(self.null_rows))

    def __getitem__(self, index: int | slice) -> Any:
        null_mask = self.null_mask[index]
        if null_mask.ndim == 0:
            return None if null_mask else self.values[index]
        return apply_null_mask(self.values[index], null_mask)

    def locate_null(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Shorten the `index` of a null element to that of the null list that contains it."""
        column: Any = self._source
        for depth, position in enumerate(index):
            if type(column) is not ListArray:
                break
            if (column := column[position]) is None:
                return index[: depth + 1]
        return index


class ListArray(Sequence[Any]):
    """Rows of variable length, stored as one column of values.

    Attributes:
        offsets: C-contiguous int64, from 0 to `len(values)`. Row `i` is
            `values[offsets[i]:offsets[i + 1]]`.
        values: A column.
        null_mask: True at each null row, whose length is 0. It is `None` if no row is null.
    """

    __slots__ = ("null_mask", "offsets", "values")

    def __init__(self, offsets: Array, values: Any, null_mask: Array | None = None) -> None:
        self.offsets, self.values, self.null_mask = offsets, values, null_mask

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return take_rows(self, np.arange(row.start, row.stop, row.step))
        if self.null_mask is not None and self.null_mask[row]:
            return None
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.split_values(self.values))

    def split_values(self, values: Any) -> list[Any]:
        """Split `values`, which is as long as `self.values`, into rows. A null row is `None`."""
        rows = [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return insert_nulls(rows, self.null_mask)


class StructArray(Sequence[Any]):
    """Records with the same keys, stored as one column per key.

    Attributes:
        null_mask: True at each null record, where every field is null too. It is `None` if no
            record is null.
    """

    __slots__ = ("field_names", "fields", "length", "null_mask")

    def __init__(
        self, field_names: list[str], fields: list[Any], length: int, null_mask: Array | None = None
    ) -> None:
        self.field_names, self.fields = field_names, fields
        self.length, self.null_mask = length, null_mask

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        row = range(self.length)[index]
        if isinstance(row, range):
            return take_rows(self, np.arange(row.start, row.stop, row.step))
        if self.null_mask is not None and self.null_mask[row]:
            return None
        return {name: field[row] for name, field in zip(self.field_names, self.fields, strict=True)}


class ObjectColumn(list[Any]):
    """Python objects of a type that no dtype holds. `reason` says why, and what to do."""

    def __init__(self, items: Iterable[Any], reason: str) -> None:
        super().__init__(items)
        self.reason = reason

    def __getitem__(self, index: Any) -> Any:
        items = super().__getitem__(index)
        return ObjectColumn(items, self.reason) if isinstance(index, slice) else items


def read_field(name: Any, read: Callable[..., Any], *arguments: Any) -> Any:
    """Return `read(*arguments)`, and prepend `name` to the path of an `AdapterError` from it."""
    try:
        return read(*arguments)
    except AdapterError as error:
        error.path = (name, *error.path)
        raise


def make_readonly_view(array: Array) -> Array:
    """Return a view of `array` that cannot be written."""
    view = array.view()
    view.setflags(write=False)
    return view


def apply_null_mask(values: Array, null_mask: Array | None) -> Array | NullableArray:
    """Return `values`, as a `NullableArray` if `null_mask` has a true element."""
    if null_mask is None or not np.count_nonzero(null_mask):
        return values
    return NullableArray(values, np.asarray(null_mask, order="C"))


def insert_nulls(items: list[Any], null_mask: Array | None) -> list[Any]:
    """Set the elements of `items` to `None` where `null_mask` is true, and return `items`."""
    if null_mask is not None:
        for index in np.flatnonzero(null_mask).tolist():
            items[index] = None
    return items


def compute_offsets(lengths: Array) -> Array:
    """Return the int64 offsets of rows that have `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def gather_lists(values: Any, starts: Array, lengths: Array, null_mask: Array | None) -> ListArray:
    """Return the lists `values[start:start + length]`, which may overlap or be out of order."""
    if null_mask is not None:
        lengths = np.where(null_mask, 0, lengths)
    offsets = compute_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return ListArray(offsets, take_rows(values, indices), null_mask)


def _take_elements(array: Array, indices: Array, null_mask: Array | None) -> Array:
    if null_mask is not None:
        if not len(array):
            return np.zeros((len(indices), *array.shape[1:]), array.dtype)
        indices = np.where(null_mask, 0, indices)
    elements: Array = array[indices]
    return elements


def _take_null_mask(column: Any, indices: Array, null_mask: Array | None) -> Array | None:
    if column.null_mask is not None:
        taken = _take_elements(column.null_mask, indices, null_mask)
        null_mask = taken if null_mask is None else taken | null_mask
    return null_mask if null_mask is not None and null_mask.any() else None


def take_rows(column: Any, indices: Array, null_mask: Array | None = None) -> Any:
    """Return the rows of `column` at `indices`, with a null wherever `null_mask` is true."""
    if isinstance(column, list):
        if null_mask is None:
            items = list(map(column.__getitem__, indices.tolist()))
        else:
            items = list(
                map([*column, None].__getitem__, np.where(null_mask, -1, indices).tolist())
            )
        return ObjectColumn(items, column.reason) if type(column) is ObjectColumn else items
    if type(column) is StructArray:
        fields = [take_rows(field, indices, null_mask) for field in column.fields]
        null_mask = _take_null_mask(column, indices, null_mask)
        return StructArray(column.field_names, fields, len(indices), null_mask)
    if type(column) is ListArray:
        starts = _take_elements(column.offsets[:-1], indices, null_mask)
        lengths = _take_elements(column.offsets[1:], indices, null_mask) - starts
        null_mask = _take_null_mask(column, indices, null_mask)
        return gather_lists(column.values, starts, lengths, null_mask)
    is_nullable = type(column) is NullableArray
    if null_mask is not None and (column.values if is_nullable else column).ndim > 1:
        return take_rows(split_first_axis(column), indices, null_mask)
    if is_nullable:
        values = _take_elements(column.values, indices, null_mask)
        return apply_null_mask(values, _take_null_mask(column, indices, null_mask))
    return apply_null_mask(_take_elements(column, indices, null_mask), null_mask)


def map_arrays(function: Callable[[Array], Array], column: Any) -> Array | NullableArray:
    """Apply `function`, which rearranges elements, to an ndarray, or to values and null mask."""
    if type(column) is NullableArray:
        return apply_null_mask(function(column.values), function(column.null_mask))
    return function(column)


def get_shape(column: Array | NullableArray) -> tuple[int, ...]:
    """Return the shape of an ndarray or a `NullableArray`."""
    if not isinstance(column, NullableArray):
        return tuple(column.shape)
    shape = tuple(column.stored.shape)
    return shape if column.null_rows is None else (len(column), *shape[1:])


def split_first_axis(column: Array | NullableArray) -> ListArray:
    """Return an array of two or more axes as a `ListArray`, in which a row can be null."""
    row_count, width, *inner_shape = get_shape(column)
    values = map_arrays(lambda array: array.reshape(row_count * width, *inner_shape), column)
    return ListArray(np.arange(row_count + 1, dtype=np.int64) * width, values)


def _insert_rows(rows: Array, indices: Array) -> Array:
    """Return a copy of `rows` that has an extra, arbitrary row at each of the sorted `indices`."""
    if len(indices) * _MIN_RUN_LENGTH < len(rows):
        bounds = [0, *(indices - np.arange(len(indices))).tolist(), len(rows)]
        runs = [part for start, stop in pairwise(bounds) for part in (rows[start:stop], rows[:1])]
        return np.ascontiguousarray(np.concatenate(runs[:-1]))
    steps = np.ones(len(rows) + len(indices), np.intp)
    steps[indices] = 0
    # `take` copies whole rows, several times faster than assignment through a mask.
    return rows.take(np.cumsum(steps) - 1, axis=0, mode="clip")


def densify_lists(lists: ListArray) -> Any:
    """Return `lists` as an array if its rows are numeric and have one shape, or else unchanged."""
    values = densify_lists(lists.values) if type(lists.values) is ListArray else lists.values
    if type(values) is not np.ndarray and type(values) is not NullableArray:
        return lists
    row_mask, row_count = lists.null_mask, len(lists)
    valid_count = row_count - (0 if row_mask is None else int(np.count_nonzero(row_mask)))
    if row_count and not valid_count:
        return lists
    width = len(values) // max(valid_count, 1)
    lengths = lists.offsets[1:] - lists.offsets[:-1]
    if np.count_nonzero(lengths != width) != row_count - valid_count:
        return lists
    row_shape = (width, *get_shape(values)[1:]) if row_count else ()
    if row_mask is not None and 0 in row_shape:
        return lists  # A null row would have no element to mark.
    rows: Any = map_arrays(lambda array: array.reshape(valid_count, *row_shape), values)
    if row_mask is None:
        is_nullable = type(rows) is NullableArray
        return NullableArray(rows.values, rows.null_mask, lists) if is_nullable else rows
    null_rows = np.flatnonzero(row_mask).astype(np.int64, copy=False)
    if type(rows) is not NullableArray:
        return NullableArray(rows, None, lists, null_rows)
    null_mask = _insert_rows(rows.null_mask, null_rows)
    null_mask[null_rows] = True
    return NullableArray(_insert_rows(rows.values, null_rows), null_mask, lists)


def column_to_list(column: Any) -> list[Any]:
    """Return the rows of `column` as Python objects. Dates and durations stay NumPy scalars."""
    if type(column) is ListArray:
        return column.split_values(column_to_list(column.values))
    if type(column) is StructArray:
        rows = zip(*map(column_to_list, column.fields), strict=True)
        records = [dict(zip(column.field_names, row, strict=True)) for row in rows]
        return insert_nulls(records or [{} for _ in range(column.length)], column.null_mask)
    if isinstance(column, list):
        return list(column)
    if len(get_shape(column)) > 1:
        return column_to_list(split_first_axis(column))
    if type(column) is NullableArray:
        return insert_nulls(column_to_list(column.values), column.null_mask)
    # `tolist` returns integers for the time units that `datetime` lacks.
    items: list[Any] = list(column) if column.dtype.kind in "Mm" else column.tolist()
    return items


class _MemoryOwner:
    """The base of an ndarray over another library's memory. It keeps that memory's owner alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def view_memory(
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    owner: object,
    strides: tuple[int, ...] | None = None,
    is_writable: bool = False,
) -> Array:
    """Return an ndarray over the memory at `address`, which stays valid while `owner` lives."""
    has_no_typestr = dtype.isbuiltin == 2 or dtype.names is not None
    interface = {
        "data": (address, not is_writable),
        "shape": shape,
        "strides": strides,
        "typestr": f"V{dtype.itemsize}" if has_no_typestr else dtype.str,
        "version": 3,
    }
    array = np.asarray(_MemoryOwner(interface, owner))
    return array.view(dtype) if has_no_typestr else array
