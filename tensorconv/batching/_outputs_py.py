"""The final steps of a call: derived arrays, shape checks, `axis`, `out`, export and unflatten."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorconv.adapters import AdapterError, Exporter
from tensorconv.batching._buffers import find_targets, write_targets
from tensorconv.batching._containers import update_container
from tensorconv.batching._context import BatchContext
from tensorconv.batching._options import CONCAT, CONVERT, STACK
from tensorconv.batching._plan import format_key_conflict
from tensorconv.conversion import ConversionRequest, convert_value
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.conversion.dtypes import Array, DType
from tensorconv.errors import Path, TensorconvError

type Allocate = Callable[[list[tuple[tuple[int, ...], DType]]], Sequence[Array | None] | None]
"""Takes the shape and dtype of each array of a batch, and returns the memory for any of them."""

MIN_ALLOCATED_BYTES = 1 << 15
"""The size below which a batch does not use an `Allocate`."""


def finish_batch(
    context: BatchContext, outputs: list[Any], owned: bool | list[bool], allocate: Allocate | None
) -> Any:
    """Return the result of a call from `outputs`, which holds the value of each leaf.

    `owned` says for each output, or for all, whether its memory is the call's own.
    """
    plan = context.plan
    outputs += [None] * (len(plan.fields) - len(outputs) if plan.derived else 0)
    for derived_index, derived in enumerate(plan.derived):
        index = derived.output_index
        outputs[index] = get_derived_output(context, derived_index, outputs[index])
    if not plan.is_uniform:
        for index in range(len(outputs)):
            outputs[index] = check_shape(context, index, outputs[index])
    if context.options.operation == STACK and context.options.axis:
        outputs = [move_batch_axis(context, index, array) for index, array in enumerate(outputs)]
    return deliver_batch(context, outputs, owned, allocate)


def deliver_batch(
    context: BatchContext, outputs: list[Any], owned: bool | list[bool], allocate: Allocate | None
) -> Any:
    """Copy the checked `outputs` to `out` or to memory from `allocate`, and return the result."""
    targets = find_targets(context, outputs) if context.buffers else {}
    for index, device in context.output_devices.items():
        if type(outputs[index]) is np.ndarray and index not in targets:
            try:
                (outputs[index],) = Exporter(*device.start_upload())([outputs[index]], True)
            except AdapterError as error:
                raise make_export_error(context, index, error) from error.__cause__
    if allocate is not None:
        _copy_to_allocated(outputs, targets, allocate)
    if not targets:
        return build_result(context, outputs, owned)
    is_owned = [index not in targets for index in range(len(outputs))]
    return write_targets(
        context, outputs, targets, lambda: build_result(context, outputs, is_owned)
    )


def get_derived_output(context: BatchContext, derived_index: int, leaf: Any) -> Any:
    """Return a derived array in its final dtype, or `leaf`, the output that has its key."""
    derived = context.plan.derived[derived_index]
    source_index, array = context.derived_arrays[derived_index] or (0, None)
    index, reason = derived.output_index, derived.error_reason
    field = context.plan.fields[index]
    is_unfilled = array is leaf is None and index < context.treedef.num_leaves
    if is_unfilled and field.has_spec and field.missing is ...:
        reason = f"it is None, and no field has an axis to make the {derived.argument_name} from"
        raise context.get_location(index).make_error((0,), reason)
    if array is None or (leaf is not None and context.options.operation == CONCAT):
        return leaf
    if leaf is not None:
        reason = format_key_conflict(derived.key)
    if reason:
        raise context.make_option_error(source_index, derived.option_name, reason)
    request = ConversionRequest(field.dtype)
    location = context.get_location(index)
    if derived.option_name == "pack":  # Its first axis does not count records.
        location = ErrorLocation("result").descend(context.get_path(index))
    return convert_value(array, request, location)


def check_shape(context: BatchContext, index: int, array: Any) -> Any:
    """Return `array` once it has the shape that its spec requires.

    An empty list has no inner axes, so an array made of such lists takes them from the spec.
    """
    field = context.plan.fields[index]
    if type(array) is not np.ndarray:
        return array
    row_rank = int(context.options.operation != CONVERT and field.pack is None)
    row_shape = context.get_row_shape(index) or ()
    if array.shape[-1:] == (0,) and 0 < array.ndim - row_rank < len(row_shape):
        inner_sizes = [size or 0 for size in row_shape[array.ndim - row_rank :]]
        array = array.reshape(*array.shape, *inner_sizes)
    expected = field.expected_shape
    if expected is not None and (
        len(expected) != array.ndim
        or any(
            size not in (None, actual) for size, actual in zip(expected, array.shape, strict=True)
        )
    ):
        row_rank = len(expected) - len(field.spec_shape or ())
        reason = f"it has shape {array.shape[row_rank:]}, but its spec has {field.spec_shape}"
        raise context.get_location(index).make_error((0,) * row_rank, reason)
    return array


def move_batch_axis(context: BatchContext, index: int, array: Any) -> Any:
    """Return `array` with its first axis moved to the option `axis`, in C order."""
    axis = context.options.axis
    if type(array) is not np.ndarray or not context.plan.get_field(index).moves_batch_axis:
        return array
    if not -array.ndim <= axis < array.ndim:
        reason = f"its rows have shape {array.shape[1:]}, so the batch has no axis {axis}"
        raise context.get_location(index).make_error((), reason)
    return np.ascontiguousarray(np.moveaxis(array, 0, axis))


def _copy_to_allocated(outputs: list[Any], targets: dict[int, Array], allocate: Allocate) -> None:
    indices = [
        index
        for index, array in enumerate(outputs)
        if type(array) is np.ndarray and is_numeric(array.dtype) and index not in targets
    ]
    if sum(outputs[index].nbytes for index in indices) < MIN_ALLOCATED_BYTES:
        return
    allocated = allocate([(outputs[index].shape, outputs[index].dtype) for index in indices])
    for index, array in zip(indices, allocated or (), strict=allocated is not None):
        if array is not None:
            array[...] = outputs[index]
            outputs[index] = array


def is_numeric(dtype: DType) -> bool:
    """Return whether `dtype` is a bool or number type, extension types included."""
    return dtype.kind in "biufc" or dtype.isbuiltin == 2


def build_result(context: BatchContext, outputs: list[Any], owned: bool | list[bool]) -> Any:
    """Export the arrays in `outputs`, and return them in the containers of the first record."""
    if context.exporter is not None:
        indices = [index for index, array in enumerate(outputs) if type(array) is np.ndarray]
        arrays = [outputs[index] for index in indices]
        owned = owned if isinstance(owned, bool) else [owned[index] for index in indices]
        try:
            arrays = context.exporter(arrays, owned, context.copy)
        except AdapterError as error:
            raise make_export_error(context, indices[error.array_index], error) from error.__cause__
        for index, array in zip(indices, arrays, strict=True):
            outputs[index] = array
    batch = context.treedef.unflatten(outputs[: context.treedef.num_leaves])
    return insert_derived_arrays(context, batch, outputs)


def make_export_error(context: BatchContext, index: int, error: AdapterError) -> TensorconvError:
    """Return the error for the output at `index`, which the exporter refused with `error`."""
    location = context.get_location(index)
    if context.options.operation == CONCAT:
        location = ErrorLocation("result", has_options=False).descend(context.get_path(index))
    return location.wrap_adapter_error(error)


def insert_derived_arrays(context: BatchContext, batch: Any, outputs: list[Any]) -> Any:
    """Return `batch` with a new key for each derived array that has no placeholder."""
    items: dict[Path, dict[Any, Any]] = {}
    for derived, array in zip(context.plan.derived, context.derived_arrays, strict=True):
        if array is not None and derived.output_index >= context.treedef.num_leaves:
            items.setdefault(derived.parent_path, {})[derived.key] = outputs[derived.output_index]
    for path, added in items.items():
        parent = batch
        for step in path:
            parent = parent[step] if type(parent) in (dict, list, tuple) else None
        if type(parent) is dict:
            parent.update(added)
        else:
            batch = update_container(batch, path, lambda children: children.update(added))  # noqa: B023
    return batch
