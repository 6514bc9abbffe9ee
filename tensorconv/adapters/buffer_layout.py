"""The layout of several arrays in one buffer."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

type ArrayLayout = tuple[tuple[int, ...], np.dtype[np.generic]]
"""The shape and the dtype of a C-contiguous array."""

ALIGNMENT = 256
"""The alignment of each array in bytes. DLPack specifies it, and `cudaMalloc` guarantees it."""

SMALL_FIELD_RATIO = 8
"""A field that is this many times smaller than the largest does not keep the buffer alive."""

MIN_LARGE_FIELD_SIZE = 256 * 1024


def compute_sizes(layouts: Iterable[ArrayLayout]) -> list[int]:
    """Return the size in bytes of each array."""
    return [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]


def compute_offsets(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return an aligned offset for each of `sizes`, and the size of the buffer, all in bytes."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += (size + ALIGNMENT - 1) & -ALIGNMENT
    return offsets, end


class BufferLayout(NamedTuple):
    """Where each array lies in a buffer of `size` bytes.

    Attributes:
        prefix_size: The first `prefix_size` bytes hold the arrays that are much smaller than the
            largest. They get their own allocation, so keeping one does not keep the rest.
    """

    offsets: list[int]
    size: int
    prefix_size: int


def plan_buffer(sizes: list[int]) -> BufferLayout:
    """Return the layout of a transfer buffer for arrays of `sizes` bytes."""
    largest_size = max(sizes, default=0)
    if largest_size < MIN_LARGE_FIELD_SIZE:
        offsets, size = compute_offsets(sizes)
        return BufferLayout(offsets, size or ALIGNMENT, 0)
    limit = largest_size // SMALL_FIELD_RATIO
    small_offsets, prefix_size = compute_offsets((size or 1) * (size <= limit) for size in sizes)
    large_offsets, suffix_size = compute_offsets(size * (size > limit) for size in sizes)
    offsets = [
        small_offset if size <= limit else prefix_size + large_offset
        for size, small_offset, large_offset in zip(
            sizes, small_offsets, large_offsets, strict=True
        )
    ]
    return BufferLayout(offsets, prefix_size + suffix_size, prefix_size)
