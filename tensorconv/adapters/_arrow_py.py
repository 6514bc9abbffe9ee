"""Reading any Arrow producer through the C data interface, with no Arrow library.

`_arrow_c.pyx` is the compiled implementation. A column is decoded from *segments*: ranges of rows
of exported arrays that have one schema. So chunks are joined as they are decoded, and a slice of a
large array costs only its own rows.
"""

import ctypes
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorconv.adapters import _arrow_types
from tensorconv.adapters.results import (
    AdapterError,
    Array,
    ListArray,
    ObjectColumn,
    StructArray,
    apply_null_mask,
    column_to_list,
    compute_offsets,
    gather_lists,
    get_shape,
    insert_nulls,
    map_arrays,
    read_field,
    take_rows,
    view_memory,
)

_BOOL, _INT8, _UINT8, _INT32, _INT64 = map(np.dtype, ("?", "i1", "u1", "i4", "i8"))
_MAX_INLINE_LENGTH = 12  # Of a value that a view stores in itself.
MAX_DEPTH = 64


class ArrowSchema(ctypes.Structure):
    """The C struct of that name."""


class ArrowArray(ctypes.Structure):
    """The C struct of that name."""


class ArrowArrayStream(ctypes.Structure):
    """The C struct of that name."""


_Release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_Getter = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
ArrowSchema._fields_ = [
    ("format", ctypes.c_char_p),
    ("name", ctypes.c_char_p),
    ("metadata", ctypes.c_void_p),
    ("flags", ctypes.c_int64),
    ("n_children", ctypes.c_int64),
    ("children", ctypes.POINTER(ctypes.POINTER(ArrowSchema))),
    ("dictionary", ctypes.POINTER(ArrowSchema)),
    ("release", _Release),
    ("private_data", ctypes.c_void_p),
]
ArrowArray._fields_ = [
    *[(name, ctypes.c_int64) for name in ("length", "null_count", "offset")],
    *[(name, ctypes.c_int64) for name in ("n_buffers", "n_children")],
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(ArrowArray))),
    ("dictionary", ctypes.POINTER(ArrowArray)),
    ("release", _Release),
    ("private_data", ctypes.c_void_p),
]
ArrowArrayStream._fields_ = [
    ("get_schema", _Getter),
    ("get_next", _Getter),
    ("get_last_error", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)),
]
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExportedStruct:
    """An `ArrowSchema` or `ArrowArray` that a stream fills. It is released with this object."""

    def __init__(self, struct: ArrowSchema | ArrowArray) -> None:
        self.struct, self.address = struct, ctypes.addressof(struct)

    def __del__(self) -> None:
        if self.struct.release:
            self.struct.release(self.address)


class Segment(NamedTuple):
    """`length` rows of `array`, from index `start` of its buffers, which `owner` keeps alive."""

    array: ArrowArray
    start: int
    length: int
    owner: object

    def get_child(self, index: int, start: int, length: int) -> Segment:
        """Return `length` rows of a child array, from its row `start`."""
        child = self.array.children[index].contents
        return Segment(child, child.offset + start, length, self.owner)

    def view_buffer(self, index: int, dtype: np.dtype[Any], start: int, count: int) -> Array:
        """Return `count` elements of a buffer, from element `start`, without copying."""
        if not count:
            return np.empty(0, dtype)
        address = self.array.buffers[index] + start * dtype.itemsize
        return view_memory(address, dtype, (count,), self.owner)


def read_column(producer: Any) -> Any:
    """Return what an object with `__arrow_c_array__` or `__arrow_c_stream__` holds, as a column."""
    if hasattr(type(producer), "__arrow_c_array__"):
        schema_capsule, capsule = producer.__arrow_c_array__()
        schema = ArrowSchema.from_address(_get_capsule_pointer(schema_capsule, b"arrow_schema"))
        array = ArrowArray.from_address(_get_capsule_pointer(capsule, b"arrow_array"))
        return decode_column(schema, [Segment(array, array.offset, array.length, capsule)], 0)
    capsule = producer.__arrow_c_stream__()
    address = _get_capsule_pointer(capsule, b"arrow_array_stream")
    stream = ArrowArrayStream.from_address(address)
    exported_schema = ExportedStruct(schema := ArrowSchema())
    segments: list[Segment] = []
    error_code = stream.get_schema(address, exported_schema.address)
    while not error_code:
        chunk = ExportedStruct(array := ArrowArray())
        if not (error_code := stream.get_next(address, chunk.address)):
            if not array.release:
                return decode_column(schema, segments, 0)
            segments.append(Segment(array, array.offset, array.length, chunk))
    raise make_stream_error(stream.get_last_error(address))


def make_stream_error(message: bytes | None) -> AdapterError:
    """Return the error for a stream that failed with `message`."""
    return AdapterError(f"the Arrow stream failed: {(message or b'').decode(errors='replace')}")


def decode_addresses(schema_address: int, segments: list[tuple[Any, ...]], depth: int) -> Any:
    """Call `decode_column` for the compiled core, which passes structs by address."""
    decoded = [Segment(ArrowArray.from_address(first), *rest) for first, *rest in segments]
    return decode_column(ArrowSchema.from_address(schema_address), decoded, depth)


def decode_column(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    """Return the rows of `segments` as one column. `depth` counts the enclosing types."""
    if depth > MAX_DEPTH:
        raise AdapterError(f"the Arrow type is nested more than {MAX_DEPTH} levels deep")
    column = _decode_storage(schema, [segment for segment in segments if segment.length], depth)
    metadata = _read_metadata(schema.metadata)
    if (name := metadata.get(b"ARROW:extension:name")) is None:
        return column
    parameters = metadata.get(b"ARROW:extension:metadata", b"")
    return _arrow_types.apply_extension(name.decode(), parameters, column)


def _decode_storage(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    format_string = schema.format.decode()
    if schema.dictionary:
        return _decode_dictionary(schema, segments, depth + 1)
    if format_string == "n":
        return [None] * _count_rows(segments)
    if format_string[0] == "+":
        if (decode := _NESTED_DECODERS.get(format_string.partition(":")[0])) is not None:
            return decode(schema, segments, depth + 1)
    elif format_string in ("u", "U", "z", "Z", "vu", "vz"):
        return _decode_strings(format_string, segments)
    elif format_string == "b":
        bits = _concatenate([_read_bits(segment, 1) for segment in segments], _BOOL)
        return apply_null_mask(bits, _read_null_mask(segments))
    elif (dtype := _arrow_types.get_storage_dtype(format_string)) is not None:
        values = _read_buffer(segments, 1, dtype)
        return _arrow_types.apply_logical_type(format_string, values, _read_null_mask(segments))
    raise AdapterError(f"the Arrow format {format_string!r} is not supported")


def _read_metadata(address: int | None) -> dict[bytes, bytes]:
    if not address:
        return {}
    strings, position = [], address + 4
    for _ in range(2 * ctypes.c_int32.from_address(address).value):
        size = ctypes.c_int32.from_address(position).value
        strings.append(ctypes.string_at(position + 4, size))
        position += 4 + size
    return dict(zip(strings[::2], strings[1::2], strict=True))


def _count_rows(segments: list[Segment]) -> int:
    return sum(segment.length for segment in segments)


def _concatenate(arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if arrays else np.empty(0, dtype)


def _read_buffer(segments: list[Segment], index: int, dtype: np.dtype[Any]) -> Array:
    views = [each.view_buffer(index, dtype, each.start, each.length) for each in segments]
    return _concatenate(views, dtype)


def _read_bits(segment: Segment, index: int) -> Array:
    skipped = segment.start % 8
    bit_count = skipped + segment.length
    data = segment.view_buffer(index, _UINT8, segment.start // 8, (bit_count + 7) // 8)
    return np.unpackbits(data, count=bit_count, bitorder="little")[skipped:].view(bool)


def _read_null_mask(segments: list[Segment]) -> Array | None:
    # A `null_count` of -1 means that it is unknown.
    has_bitmap = [bool(each.array.null_count and each.array.buffers[0]) for each in segments]
    if not any(has_bitmap):
        return None
    masks = [
        ~_read_bits(segment, 0) if has_nulls else np.zeros(segment.length, bool)
        for segment, has_nulls in zip(segments, has_bitmap, strict=True)
    ]
    null_mask = _concatenate(masks, _BOOL)
    return null_mask if null_mask.any() else None


def _decode_strings(format_string: str, segments: list[Segment]) -> list[Any]:
    items: list[Any] = []
    for segment in segments:
        if format_string[0] == "v":
            items += _read_string_views(segment)
            continue
        dtype = _INT32 if format_string.islower() else _INT64
        offsets = segment.view_buffer(1, dtype, segment.start, segment.length + 1)
        first = int(offsets[0])
        data = segment.view_buffer(2, _UINT8, first, int(offsets[-1]) - first).tobytes()
        items += [data[start:stop] for start, stop in pairwise((offsets - first).tolist())]
    insert_nulls(items, _read_null_mask(segments))
    if format_string[-1] in "zZ":
        return items
    return [None if item is None else item.decode() for item in items]


def _read_string_views(segment: Segment) -> list[bytes]:
    # A view is four int32: the length, then either the bytes or a prefix, a buffer and an offset.
    views = segment.view_buffer(1, _INT32, 4 * segment.start, 4 * segment.length).reshape(-1, 4)
    if (null_mask := _read_null_mask([segment])) is not None:
        views = np.where(null_mask[:, None], np.int32(0), views)  # A null's view is arbitrary.
    inline, buffers = views.tobytes(), segment.array.buffers
    return [
        inline[16 * row + 4 : 16 * row + 4 + length]
        if length <= _MAX_INLINE_LENGTH
        else ctypes.string_at(buffers[2 + buffer_index] + offset, length)
        for row, (length, _, buffer_index, offset) in enumerate(views.tolist())
    ]


def _decode_lists(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    dtype = _INT64 if schema.format == b"+L" else _INT32
    children, segment_lengths = [], []
    for segment in segments:
        offsets = segment.view_buffer(1, dtype, segment.start, segment.length + 1)
        children.append(segment.get_child(0, int(offsets[0]), int(offsets[-1] - offsets[0])))
        segment_lengths.append(offsets[1:] - offsets[:-1])
    lengths, null_mask = _concatenate(segment_lengths, dtype), _read_null_mask(segments)
    offsets = compute_offsets(lengths)
    values = decode_column(schema.children[0].contents, children, depth)
    if null_mask is not None and lengths[null_mask].any():
        return gather_lists(values, offsets[:-1], lengths, null_mask)
    return ListArray(offsets, values, null_mask)


def _decode_fixed_size_lists(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    width, row_count = int(schema.format[3:]), _count_rows(segments)
    children = [each.get_child(0, each.start * width, each.length * width) for each in segments]
    values = decode_column(schema.children[0].contents, children, depth)
    return group_rows(values, row_count, width, _read_null_mask(segments))


def group_rows(values: Any, row_count: int, width: int, null_mask: Array | None) -> Any:
    """Return the column `values` as `row_count` lists of `width` elements."""
    if null_mask is None and not isinstance(values, list | ListArray | StructArray):
        shape = (row_count, width, *get_shape(values)[1:])
        return map_arrays(lambda array: array.reshape(shape), values)
    lists = ListArray(np.arange(row_count + 1, dtype=np.int64) * width, values)
    return lists if null_mask is None else take_rows(lists, np.arange(row_count), null_mask)


def _decode_structs(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    names, fields = [], []
    for index in range(schema.n_children):
        child_schema = schema.children[index].contents
        children = [each.get_child(index, each.start, each.length) for each in segments]
        names.append((child_schema.name or b"").decode())
        fields.append(read_field(names[-1], decode_column, child_schema, children, depth))
    records = StructArray(names, fields, _count_rows(segments))
    null_mask = _read_null_mask(segments)
    return records if null_mask is None else take_rows(records, np.arange(len(records)), null_mask)


def _decode_maps(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    lists = _decode_lists(schema, segments, depth)
    pairs = list(zip(*map(column_to_list, lists.values.fields), strict=True))
    reason = "an Arrow map has no dtype; convert its .keys and .items instead"
    return ObjectColumn(lists.split_values(pairs), reason)


def _decode_list_views(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    dtype = _INT64 if schema.format == b"+vL" else _INT32
    children, segment_starts, value_count = [], [], 0
    for segment in segments:
        starts, lengths = (_read_buffer([segment], index, dtype).astype(_INT64) for index in (1, 2))
        first = int(starts.min())
        children.append(segment.get_child(0, first, int((starts + lengths).max()) - first))
        segment_starts.append(starts + (value_count - first))
        value_count += children[-1].length
    values = decode_column(schema.children[0].contents, children, depth)
    starts, lengths = _concatenate(segment_starts, _INT64), _read_buffer(segments, 2, dtype)
    return gather_lists(values, starts, lengths, _read_null_mask(segments))


def _decode_dictionary(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    dtype = _arrow_types.FIXED_WIDTH_DTYPES[schema.format.decode()]
    children: list[Segment] = []
    segment_indices, value_count = [], 0
    for segment in segments:
        indices = _read_buffer([segment], 1, dtype).astype(_INT64)
        if (null_mask := _read_null_mask([segment])) is not None:
            indices[null_mask] = 0
        values = segment.array.dictionary.contents
        ranges = [(0, values.length)]
        if values.length > 64 * segment.length:  # Decode only the entries that are used.
            used, indices = np.unique(indices, return_inverse=True)
            ranges = [(index, 1) for index in used.tolist()]
        children += [Segment(values, values.offset + i, n, segment.owner) for i, n in ranges]
        segment_indices.append(indices + value_count)
        value_count += sum(length for _, length in ranges)
    column = decode_column(schema.dictionary.contents, children, depth)
    return take_rows(column, _concatenate(segment_indices, _INT64), _read_null_mask(segments))


def _decode_runs(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    dtype = _arrow_types.FIXED_WIDTH_DTYPES[schema.children[0].contents.format.decode()]
    children, segment_indices, value_count = [], [], 0
    for segment in segments:
        run_count = segment.array.children[0].contents.length
        run_ends = _read_buffer([segment.get_child(0, 0, run_count)], 1, dtype)
        rows = np.arange(segment.start, segment.start + segment.length)
        runs = np.searchsorted(run_ends, rows, side="right")
        first = int(runs[0])
        children.append(segment.get_child(1, first, int(runs[-1]) + 1 - first))
        segment_indices.append(runs + (value_count - first))
        value_count += children[-1].length
    values = decode_column(schema.children[1].contents, children, depth)
    return take_rows(values, _concatenate(segment_indices, _INT64))


def _decode_unions(schema: ArrowSchema, segments: list[Segment], depth: int) -> Any:
    mode, _, type_ids = schema.format.decode().partition(":")
    items: list[Any] = []
    for segment in segments:
        row_types = _read_buffer([segment], 0, _INT8)
        indices = np.arange(segment.start, segment.start + segment.length)
        if mode == "+ud":
            indices = _read_buffer([segment], 1, _INT32)
        segment_items = np.empty(segment.length, object)
        for child_index, type_id in enumerate(type_ids.split(",")):
            if len(rows := np.flatnonzero(row_types == int(type_id))):
                first, last = int(indices[rows].min()), int(indices[rows].max())
                child = segment.get_child(child_index, first, last + 1 - first)
                column = decode_column(schema.children[child_index].contents, [child], depth)
                values = column_to_list(take_rows(column, indices[rows] - first))
                segment_items[rows] = np.fromiter(values, object, len(values))
        items += segment_items.tolist()
    return items


_NESTED_DECODERS: dict[str, Callable[[ArrowSchema, list[Segment], int], Any]] = {
    "+l": _decode_lists,
    "+L": _decode_lists,
    "+w": _decode_fixed_size_lists,
    "+s": _decode_structs,
    "+m": _decode_maps,
    "+vl": _decode_list_views,
    "+vL": _decode_list_views,
    "+r": _decode_runs,
    "+ud": _decode_unions,
    "+us": _decode_unions,
}
