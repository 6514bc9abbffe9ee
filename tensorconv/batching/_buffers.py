"""The option `out`: the caller's arrays that receive the batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tensorconv.adapters import mark_modified
from tensorconv.batching._context import BatchContext
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import describe, format_path

_MAX_PAIRWISE_COUNT = 4
_MAX_OVERLAP_WORK = 1 << 20  # An exact test for shared memory can take exponential time.


def find_targets(context: BatchContext, outputs: list[Any]) -> dict[int, Array]:
    """Return the view of `out` for each output index, once each is known to fit its output."""
    targets = {}
    absent = {
        derived.output_index
        for derived, array in zip(context.plan.derived, context.derived_arrays, strict=True)
        if array is None and derived.output_index >= context.treedef.num_leaves
    }
    for index, field in enumerate(context.plan.fields):
        if field.buffer_index >= 0 and index not in absent:
            targets[index] = context.buffers[field.buffer_index][1]
    check_disjoint(context, targets)
    for index, view in targets.items():
        array = outputs[index]
        if type(array) is not np.ndarray:
            reason = f"the batch has no array there, but {describe(array)}"
            raise context.make_option_error(index, "out", reason)
        if array.shape != view.shape:
            reason = f"it has shape {view.shape}, but the batch has {array.shape}"
            raise context.make_option_error(index, "out", reason)
    return targets


def check_disjoint(context: BatchContext, targets: dict[int, Array]) -> None:
    """Raise if two of `targets` share memory. It takes time linear in their sizes, plus a sort."""
    for cluster in _cluster_by_bounds(targets):
        if len(cluster) > _MAX_PAIRWISE_COUNT:
            suspects = _find_first_overlap({index: targets[index] for index in cluster})
        else:
            suspects = cluster
        for index in suspects:
            for other in cluster[: cluster.index(index)]:
                if _share_memory(targets[index], targets[other]):
                    name = format_path(context.get_path(other), "out")
                    reason = f"it overlaps {name}; each field needs memory of its own"
                    raise context.make_option_error(index, "out", reason)


def _cluster_by_bounds(targets: dict[int, Array]) -> Iterator[list[int]]:
    """Yield each set of two or more targets whose address ranges form one range."""
    bounds = [(*byte_bounds(view), index) for index, view in targets.items() if view.size]
    cluster: list[int] = []
    cluster_end = 0
    for start, end, index in [*sorted(bounds, key=lambda each: each[0]), (math.inf, 0, 0)]:
        if start >= cluster_end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(index)
        cluster_end = max(cluster_end, end)


def _find_first_overlap(views: dict[int, Array]) -> list[int]:
    """Mark the bytes of each view in turn, and return the first index whose bytes are marked."""
    start = min(byte_bounds(view)[0] for view in views.values())
    end = max(byte_bounds(view)[1] for view in views.values())
    offsets = [view.__array_interface__["data"][0] - start for view in views.values()]
    unit = math.gcd(
        *offsets, *{s for view in views.values() for s in (*view.strides, view.itemsize)}
    )
    marks = np.zeros((end - start) // unit, bool)
    for (index, view), offset in zip(views.items(), offsets, strict=True):
        strides = [stride // unit for stride in view.strides]
        own = as_strided(
            marks[offset // unit :], (*view.shape, view.itemsize // unit), (*strides, 1)
        )
        if own.any():
            return [index]
        own[...] = True
    return []


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def write_targets(
    context: BatchContext, outputs: list[Any], targets: dict[int, Array], finish: Callable[[], Any]
) -> Any:
    """Copy `outputs` into `targets`, and return `finish()`. If that raises, undo the copies.

    `finish` exports and unflattens `outputs`. It runs last since it may read their values.
    """
    backups = [(view, view.copy()) for view in targets.values()]
    arrays = [context.buffers[context.plan.fields[index].buffer_index][0] for index in targets]
    try:
        for (index, view), array in zip(targets.items(), arrays, strict=True):
            view[...] = outputs[index]
            outputs[index] = array
        batch = finish()
    except BaseException:
        for view, backup in backups:
            view[...] = backup
        raise
    for array in arrays:
        if type(array) is not np.ndarray:
            mark_modified(array)
    return batch
