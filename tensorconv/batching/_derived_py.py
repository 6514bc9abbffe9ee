"""The arrays that describe ragged rows: masks, lengths, offsets, positions and segments."""

from itertools import accumulate
from typing import Any

import numpy as np

from tensorconv.batching._context import BatchContext
from tensorconv.batching._layout_py import describe_overflow, get_padded_sizes
from tensorconv.batching._plan import LENGTHS, MASK, OFFSETS, POSITIONS, SEGMENTS
from tensorconv.batching._ragged_options import get_axes, get_axis_rules
from tensorconv.conversion import (
    allocate_array,
)
from tensorconv.conversion.dtypes import Array


def store_pad_layout(context: BatchContext, index: int, mask: Array, lengths: Any) -> None:
    pad = context.plan.get_field(index).pad
    assert pad is not None
    shape = (len(lengths),) if isinstance(pad.axis, int) else (len(lengths), len(pad.axis))
    context.store_derived(index, MASK, lambda: mask)
    context.store_derived(index, LENGTHS, lambda: np.array(lengths, np.int64).reshape(shape))


def make_length_mask(context: BatchContext, index: int, lengths: list[int]) -> Array:
    """Return the mask for rows of `lengths` items, padded on their first axis."""
    (size,) = get_padded_sizes(context, index, [max(lengths)])
    mask = allocate_array((len(lengths), size), np.dtype(bool), context.get_location(index))
    positions = np.arange(size)
    is_left = context.plan.get_field(index).pad.side == "left"  # type: ignore[union-attr]
    return np.less(positions[::-1] if is_left else positions, np.array(lengths)[:, None], out=mask)


def store_item_layout(context: BatchContext, index: int, lengths: list[int]) -> None:
    """Store the derived arrays of a field whose rows have `lengths` items on their first axis."""
    if (pad := context.plan.get_field(index).pad) is None:
        offsets = np.array([0, *accumulate(lengths)], np.int64)
        starts, rows = offsets[:-1], np.arange(len(lengths), dtype=np.int64)
        context.store_derived(index, OFFSETS, lambda: offsets)
        context.store_derived(
            index, POSITIONS, lambda: np.arange(offsets[-1]) - np.repeat(starts, lengths)
        )
        context.store_derived(index, SEGMENTS, lambda: np.repeat(rows, lengths))
    elif get_axes(pad) != (0,):
        reason = f"a list of mappings is padded on axis 0 only, got axis={pad.axis}"
        raise context.make_option_error(index, "pad", reason)
    else:
        rule = get_axis_rules(pad)[0]
        for row, length in enumerate(lengths):
            if rule.limit is not None and length > rule.limit and not pad.truncate:
                reason = describe_overflow(pad, 0, length, rule)
                raise context.get_location(index).make_error((row,), reason)
        lengths = lengths if rule.limit is None else [min(size, rule.limit) for size in lengths]
        store_pad_layout(context, index, make_length_mask(context, index, lengths), lengths)
