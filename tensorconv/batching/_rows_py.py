"""Padding, packing and concatenating the rows of one field."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any

import numpy as np

from tensorconv.batching._context import BatchContext
from tensorconv.batching._derived_py import make_length_mask, store_item_layout, store_pad_layout
from tensorconv.batching._layout_py import (
    JoinedRows,
    PaddedRows,
    get_array_shape,
    get_padded_sizes,
    is_scalar,
    truncate_rows,
)
from tensorconv.batching._ragged_options import Pad, get_axis_rules, resolve_axes
from tensorconv.conversion import (
    Chunk,
    Region,
    ValueReader,
    allocate_array,
    assemble_array,
    cast_checked,
    convert_fill_value,
    convert_value,
)
from tensorconv.conversion.diagnostics import (
    ErrorLocation,
    describe_cast_failure,
)
from tensorconv.conversion.dtypes import MAX_RANK, Array, DType


def cast_pad_value(pad: Pad, dtype: DType, location: ErrorLocation) -> Array:
    """Return the value of `pad` as a 0-d array of `dtype`, or raise if it does not fit."""
    value = convert_fill_value(pad.value, "pad", dtype)
    if (cast := cast_checked(value, dtype, True)) is None:
        raise location.make_error((), f"the pad value {describe_cast_failure(value[()], dtype)}")
    return cast


def _concatenate_uniform(context: BatchContext, index: int, rows: list[Any]) -> Array | None:
    """Return lists, or ndarrays of one dtype, as one array in one conversion, or `None`."""
    classes = set(map(type, rows))
    request, location = context.make_request(index), context.get_location(index)
    try:
        if classes == {list} and 0 < sum(map(len, rows)) <= 1 << 20:
            values: Any = list(chain.from_iterable(rows))
        elif classes == {np.ndarray} and len({row.dtype for row in rows}) == 1:
            if rows[0].dtype.kind in "OV" and rows[0].dtype.isbuiltin != 2:
                return None
            values = np.concatenate(rows)
            if values.dtype.kind == "b":
                values = values.view(np.uint8) != 0  # A bool byte may be neither 0 nor 1.
        else:
            return None
        return convert_value(values, request, location, source_cache=context.source_cache)
    except ValueError, MemoryError:
        return None  # The general path finds the row at fault.


def pad_rows(context: BatchContext, index: int, rows: list[Any]) -> Array | None:
    """Return the padded array, or `None` if the rows have no axis to pad."""
    field, location = context.plan.get_field(index), context.get_location(index)
    pad = field.pad
    assert pad is not None
    if pad.axis == 0 and (array := _pad_uniform_rows(context, index, rows)) is not None:
        return array
    padded = PaddedRows(context, index, rows)
    if padded.are_scalars() or not padded.split_blocks():
        if field.is_ragged and max(field.derived_indices) >= 0:
            reason = "the field is a scalar, and has no mask or lengths"
            raise context.make_option_error(index, "pad", reason)
        return None
    longest = [max(column) for column in zip(*padded.lengths, strict=True)]
    row_shape = [size or 0 for size in context.get_row_shape(index) or ()] + [0] * padded.depth
    shape = [padded.fixed_sizes.get(axis, (row_shape[axis],))[0] for axis in range(padded.depth)]
    sizes = get_padded_sizes(context, index, longest)
    for axis, size in zip(padded.axes, sizes, strict=True):
        is_open = not size and all(row is None for row in rows)
        shape[axis] = row_shape[axis] if is_open else size
    trailing, request = padded.find_trailing_shape(), padded.request
    if request.dtype is None and not any(
        all(block.spans) or get_array_shape(block.source) for block in padded.blocks
    ):
        value = convert_fill_value(pad.value, "pad")
        request = request._replace(dtype=convert_value(value, request, location).dtype)
    batch_shape = (len(rows), *shape, *trailing)
    array = assemble_array(
        batch_shape, lambda: padded.iter_chunks(trailing), request, padded.location
    )
    mask_axes = [0, *sorted(axis + 1 for axis in padded.axes)]
    mask = np.zeros([batch_shape[axis] for axis in mask_axes], bool)
    for block in padded.blocks:
        mask[tuple([block.target[axis] for axis in mask_axes])] = True
    _fill_padding(array, mask, mask_axes, cast_pad_value(pad, array.dtype, location))
    store_pad_layout(context, index, mask, padded.lengths)
    return array


def _fill_padding(array: Array, mask: Array, mask_axes: list[int], value: Array) -> None:
    other_axes = [axis for axis in range(array.ndim) if axis not in mask_axes]
    np.copyto(array, value, where=np.expand_dims(~mask, other_axes))


def _pad_uniform_rows(context: BatchContext, index: int, rows: list[Any]) -> Array | None:
    """Return the rows padded on their first axis, if `_concatenate_uniform` takes them."""
    pad = context.plan.get_field(index).pad
    assert pad is not None
    limit = get_axis_rules(pad)[0].limit
    if not all(type(row) is list or (type(row) is np.ndarray and row.ndim) for row in rows):
        return None
    if limit is not None and max(map(len, rows)) > limit:
        if not pad.truncate:
            return None
        rows = truncate_rows(rows, pad)
    lengths = list(map(len, rows))
    values = _concatenate_uniform(context, index, rows) if any(lengths) else None
    if values is None or len(values) != sum(lengths) or values.ndim == MAX_RANK:
        return None
    location = context.get_location(index)
    (size,) = get_padded_sizes(context, index, [max(lengths)])
    array = allocate_array((len(rows), size, *values.shape[1:]), values.dtype, location)
    array[...] = cast_pad_value(pad, array.dtype, location)
    for row, (length, end) in enumerate(zip(lengths, accumulate(lengths), strict=True)):
        start = size - length if pad.side == "left" else 0
        array[row, start : start + length] = values[end - length : end]
    store_pad_layout(context, index, make_length_mask(context, index, lengths), lengths)
    return array


def make_empty_field(context: BatchContext, index: int, dtype: DType) -> Array:
    """Return the output for no rows, which the field's spec describes."""
    field = context.plan.get_field(index)
    shape = [size or 0 for size in field.spec_shape or ()]
    if field.pack is not None and shape:
        store_item_layout(context, index, [])
        return np.empty((0, *shape[1:]), dtype)
    if field.pad is not None and (axes := resolve_axes(field.pad, len(shape))):
        sizes = get_padded_sizes(context, index, [shape[axis] for axis in axes])
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        mask = np.empty((0, *[shape[axis] for axis in sorted(axes)]), bool)
        store_pad_layout(context, index, mask, [])
    return np.empty((0, *shape), dtype)


def concat_rows(context: BatchContext, index: int, parts: list[Any]) -> Array:
    """Return the arrays of all batches joined, and padded if the field has a `Pad`."""
    field = context.plan.get_field(index)
    axis = context.options.axis if field.moves_batch_axis else 0
    is_row_join = field.pad is None and not axis
    if is_row_join and (array := _concatenate_uniform(context, index, parts)) is not None:
        return np.ascontiguousarray(array)
    return _join_rows(context, index, parts, JoinedRows(context, index, parts, axis))


def pack_rows(context: BatchContext, index: int, rows: list[Any]) -> Array | None:
    """Return the rows joined along their first axis, or `None` if a `Pack` skips scalars."""
    field, location = context.plan.get_field(index), context.get_location(index)
    reader = ValueReader(location, True, 1, context.source_cache)
    if not field.is_ragged and all(
        is_scalar(reader.read_value(row, (i,))) for i, row in enumerate(rows)
    ):
        return None
    rows = [[] if row is None and field.allows_null_rows else row for row in rows]
    if (array := _concatenate_uniform(context, index, rows)) is not None:
        lengths = list(map(len, rows))
    else:
        joined = JoinedRows(context, index, rows, 0)
        lengths = [joined.shapes.get(row, (0,))[0] for row in range(len(rows))]
        array = _join_rows(context, index, rows, joined)
    expected = field.spec_shape[0] if field.spec_shape else None
    for row, length in enumerate(lengths if expected is not None else ()):
        if length != expected:
            raise location.make_error((row,), f"it has {length} items, but its spec has {expected}")
    store_item_layout(context, index, lengths)
    return np.ascontiguousarray(array)


def _join_rows(context: BatchContext, index: int, parts: list[Any], joined: JoinedRows) -> Array:
    pad, location, axis = context.plan.get_field(index).pad, joined.location, joined.axis
    ends = list(accumulate(shape[axis] for shape in joined.shapes.values()))
    shape = [*joined.shape[:axis], ends[-1], *joined.shape[axis + 1 :]]
    if pad is not None and joined.axes:
        for each, rule in zip(joined.axes, get_axis_rules(pad), strict=True):
            for row, actual in joined.shapes.items():
                if rule.limit is not None and actual[each] > rule.limit:
                    reason = f"it has shape {actual}, and the Pad allows {rule.limit} items"
                    raise location.make_error((row,), f"{reason}; concat does not truncate")
        sizes = get_padded_sizes(context, index, joined.get_longest())
        for each, size in zip(joined.axes, sizes, strict=True):
            shape[each] = size
    regions = []
    for (row, actual), end in zip(joined.shapes.items(), ends, strict=True):
        stops = list(shape if pad is not None and pad.side == "left" else actual)
        stops[axis] = end
        slices = [slice(stop - size, stop) for stop, size in zip(stops, actual, strict=True)]
        regions.append(Region((tuple(slices),), actual, (row,)))
    joined.reader.joined_axis = axis

    def iter_chunks() -> Iterator[Chunk]:
        for region in regions:
            yield from joined.reader.iter_chunks(parts[region.path[0]], region)

    array = assemble_array(tuple(shape), iter_chunks, context.make_request(index), location)
    if pad is not None and joined.axes:
        mask_axes = sorted([axis, *joined.axes])
        mask = np.zeros([shape[each] for each in mask_axes], bool)
        lengths = []
        for region in regions:
            mask[tuple([region.indices[0][each] for each in mask_axes])] = True
            lengths += [[region.shape[each] for each in joined.axes]] * region.shape[axis]
        _fill_padding(array, mask, mask_axes, cast_pad_value(pad, array.dtype, location))
        store_pad_layout(context, index, mask, lengths)
    return array
