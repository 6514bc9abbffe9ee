"""Fields whose values are on a GPU.

Their own library stacks, pads, packs and joins rows that have one dtype. Any other field, such as
one with null rows or with a cast that must be checked, is copied to the host, built there and
copied back. Both ways give the same values, and every error comes from the host's code.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from tensorconv.adapters import AdapterError, Exporter
from tensorconv.adapters.base_device import Device
from tensorconv.adapters.device_lookup import download_arrays, find_device, find_target
from tensorconv.batching import _outputs_py, _rows_py
from tensorconv.batching._context import BatchContext
from tensorconv.batching._derived_py import store_item_layout
from tensorconv.batching._options import CONCAT
from tensorconv.batching._plan import FieldPlan
from tensorconv.batching._ragged_options import Pad, get_axis_rules, resolve_axes
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.errors import DeviceError, TensorconvError, make_error

type Shape = tuple[int, ...]


def find_field_device(context: BatchContext, index: int, rows: list[Any]) -> Device | None:
    """Return the device of `rows`, or `None` for the host. Raise if they are on several."""
    if not any(map(find_target, set(map(type, rows)))):
        return None
    devices = {row: find_device(value) for row, value in enumerate(rows) if value is not None}
    first_row, device = next(iter(devices.items()))
    for row, other in devices.items():
        if other is not device:
            location = context.get_location(index)
            name, first_name = (each.name if each else "the host" for each in (other, device))
            reason = f"it is on {name}, but {location.format_path((first_row,))} is on {first_name}"
            raise make_error(DeviceError, context.root, location.locate((row,)), reason)
    return device


def make_placeholder(shape: Shape, dtype: DType | type[bool]) -> Array:
    """Return an ndarray of `shape` that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def finish_device_field(
    context: BatchContext,
    index: int,
    rows: list[Any],
    device: Device,
    finish_on_host: Callable[[list[Any]], Any],
) -> Any:
    """Return the output for `rows`, which are on `device`."""
    field = context.plan.get_field(index)
    if field.buffer_index < 0 and _stays_on_device(context.exporter, device):
        derived = [context.plan.derived[each] for each in field.derived_indices if each >= 0]
        for output_index in index, *[each.output_index for each in derived]:
            context.output_devices[output_index] = device
        if (array := _combine_rows(context, index, rows, device)) is not None:
            return array
    return finish_on_host(download_arrays(rows, [None if row is None else device for row in rows]))


def download_leaves(context: BatchContext, leaves: list[Any]) -> set[int]:
    """Prepare the `leaves` of `convert` for its option `device`, in place.

    Returns:
        The indices of the leaves that are finished, because they were on that device already.
        Every other leaf is on the host now.
    """
    devices, finished_indices = list(map(find_device, leaves)), set()
    for index, device in enumerate(devices):
        if device is None:
            continue
        field, leaf = context.plan.get_field(index), leaves[index]
        dtype = device.get_dtype(leaf)
        if (
            device is context.exporter.device
            and _is_result_dtype(context, field, dtype)
            and _matches_spec(field, leaf.shape)
        ):
            leaves[index], devices[index] = device.copy_array(leaf) if context.copy else leaf, None
            finished_indices.add(index)
        elif context.copy is False:
            error = AdapterError(f"copy=False, but it must be copied from {device.name}")
            raise _outputs_py.make_export_error(context, index, error)
    leaves[:] = download_arrays(leaves, devices)
    return finished_indices


def _stays_on_device(exporter: Exporter | None, device: Device) -> bool:
    if exporter is None or exporter.device is device:
        return True
    return exporter.device is None and exporter.target == device.target


def _get_result_dtype(context: BatchContext, field: FieldPlan, dtype: DType) -> DType:
    if field.dtype is not None:
        return field.dtype
    is_float = dtype.kind == "f" or "float" in dtype.name
    float_dtype: DType | None = context.options.float_dtype
    return float_dtype if is_float and float_dtype is not None else dtype


def _is_result_dtype(context: BatchContext, field: FieldPlan, dtype: DType | None) -> bool:
    return dtype is not None and _get_result_dtype(context, field, dtype) == dtype


def _is_exact_widening(source: DType, target: DType) -> bool:
    # NumPy also calls the cast from int64 to float64 safe.
    are_numbers = source.kind in "iuf" and target.kind in "iuf"
    return are_numbers and target.itemsize > source.itemsize and np.can_cast(source, target)


def _matches_spec(field: FieldPlan, shape: Shape) -> bool:
    expected = shape if field.spec_shape is None else field.spec_shape
    return len(expected) == len(shape) and all(
        size in (None, actual) for size, actual in zip(expected, shape, strict=True)
    )


def _combine_rows(context: BatchContext, index: int, rows: list[Any], device: Device) -> Any:
    """Return the output as an array on `device`, or `None` if the host must build it."""
    field = context.plan.get_field(index)
    if any(row is None for row in rows) or field.item_options:
        return None
    source_dtype, *other_dtypes = set(map(device.get_dtype, rows))
    if source_dtype is None or other_dtypes:
        return None
    dtype = _get_result_dtype(context, field, source_dtype)
    is_exact = dtype == source_dtype or _is_exact_widening(source_dtype, dtype)
    shapes = [tuple(row.shape) for row in rows]
    if not (is_exact and device.has_dtype(dtype)) or len(set(map(len, shapes))) > 1:
        return None
    if field.spec_shape is not None and (field.pad or not _matches_spec(field, shapes[0])):
        return None

    # A stacked row is a batch of one row, so both operations join along `axis`.
    is_concat, is_packed = context.options.operation == CONCAT, bool(field.pack and shapes[0])
    is_stacked = not is_concat and not is_packed
    rank = len(shapes[0]) + is_stacked
    axis = context.options.axis if is_concat or (is_stacked and field.moves_batch_axis) else 0
    if not -rank <= axis < rank:
        return None
    axis %= rank
    if is_stacked:
        shapes = [(*shape[:axis], 1, *shape[axis:]) for shape in shapes]
    row_axes = resolve_axes(field.pad, rank - 1) if field.pad else []
    if (field.is_ragged and not row_axes and not is_packed) or (row_axes is None and rank > 1):
        return None
    padded_axes = [each + (each >= axis) for each in row_axes or ()]
    fixed_axes = [each for each in range(rank) if each != axis and each not in padded_axes]
    if len({tuple([shape[each] for each in fixed_axes]) for shape in shapes}) > 1:
        return None

    if padded_axes:
        rows = [device.cast_array(row, dtype) for row in rows] if dtype != source_dtype else rows
        return _pad_rows(context, index, rows, device, dtype, shapes, axis, padded_axes)
    if is_packed:
        if not all(_matches_spec(field, shape) for shape in shapes):
            return None
        store_item_layout(context, index, [shape[0] for shape in shapes])
    array = (device.stack_arrays if is_stacked else device.concatenate_arrays)(rows, axis)
    return array if dtype == source_dtype else device.cast_array(array, dtype)


def _pad_rows(
    context: BatchContext,
    index: int,
    rows: list[Any],
    device: Device,
    dtype: DType,
    shapes: list[Shape],
    axis: int,
    padded_axes: list[int],
) -> Any:
    """Return `rows` padded and joined along `axis`, where they have `shapes`, or `None`."""
    pad, is_concat = context.plan.get_field(index).pad, context.options.operation == CONCAT
    assert pad is not None
    # The host pads rows with one element on each other axis. That checks the lengths and the pad
    # value, stores the mask and the lengths, and gives the padded sizes.
    placeholders = []
    for shape in shapes:
        sizes = [size if i == axis or i in padded_axes else 1 for i, size in enumerate(shape)]
        sizes = sizes if is_concat else [*sizes[:axis], *sizes[axis + 1 :]]
        placeholders.append(make_placeholder(tuple(sizes), dtype))
    try:
        padded = (_rows_py.concat_rows if is_concat else _rows_py.pad_rows)(
            context, index, placeholders
        )
        assert padded is not None
        fill_value = _rows_py.cast_pad_value(pad, dtype, context.get_location(index))
    except TensorconvError:
        return None  # The host raises it again, with the true shapes.
    padded_shape = padded.shape if is_concat else np.moveaxis(padded, 0, axis).shape
    result_shape = tuple(
        padded_shape[i] if i == axis or i in padded_axes else size
        for i, size in enumerate(shapes[0])
    )
    arrays, regions = [], []
    stops = accumulate(shape[axis] for shape in shapes)
    for row, shape, stop in zip(rows, shapes, stops, strict=True):
        source, target = _get_regions(pad, shape, result_shape, padded_axes)
        target[axis] = slice(stop - shape[axis], stop) if is_concat else stop - 1
        if any(each != slice(None) for each in source):
            row = row[tuple(source if is_concat else source[:axis] + source[axis + 1 :])]
        arrays.append(row)
        regions.append(tuple(target))
    return device.pad_arrays(arrays, regions, result_shape, fill_value)


def _get_regions(
    pad: Pad, shape: Shape, result_shape: Shape, padded_axes: list[int]
) -> tuple[list[Any], list[Any]]:
    """Return the part of a row that is kept, and the part of the result that it fills."""
    source, target = [slice(None)] * len(shape), [slice(None)] * len(shape)
    for axis, rule in zip(padded_axes, get_axis_rules(pad), strict=True):
        length = shape[axis] if rule.limit is None else min(shape[axis], rule.limit)
        if length < shape[axis]:
            start = shape[axis] - length if pad.truncate == "left" else 0
            source[axis] = slice(start, start + length)
        start = result_shape[axis] - length if pad.side == "left" else 0
        target[axis] = slice(start, start + length)
    return source, target
