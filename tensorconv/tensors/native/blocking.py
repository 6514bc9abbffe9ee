"""Runs consecutive elementwise loops on large arrays in blocks, to keep temporaries in cache."""

import collections
from collections.abc import Collection, Iterator, Sequence

from tensorconv.tensors.native.encoding import MAX_BLOCKED_LOOPS
from tensorconv.tensors.native.instructions import (
    Bind,
    BlockedLoops,
    Box,
    Buffer,
    Instruction,
    Invoke,
    Loop,
    Storage,
    Unbox,
    View,
    allocate_view,
    coalesce_axes,
)

_BLOCK_SIZE = 2048  # In elements.
_MIN_BLOCKED_SIZE = 4 * _BLOCK_SIZE


def get_buffers(instruction: Instruction) -> list[Buffer]:
    """Return the buffers that `instruction` reads or writes."""
    match instruction:
        case Loop(operands=operands):
            return [view.buffer for view in operands]
        case Invoke(arguments=arguments, results=results):
            return [register for register in (*arguments, *results) if type(register) is Buffer]
        case Bind(view=view):
            return [view.buffer]
        case Box() | Unbox():
            return [instruction.register, instruction.view.buffer]
    return [buffer for loop in instruction.loops for buffer in get_buffers(loop)]


def _has_dependency(loop: Loop, group: Sequence[Loop], allows_same_view: bool) -> bool:
    """Return whether `loop` and a loop of `group` access the same memory, and one writes it."""
    for other in group:
        for writer, accessor in (loop, other), (other, loop):
            target = writer.operands[-1]
            for view in accessor.operands:
                is_aliased = view.buffer.alias_group is target.buffer.alias_group
                if is_aliased and not (allows_same_view and view == target):
                    return True
    return False


def _split_group(group: list[Loop], use_counts: dict[Buffer, int]) -> Iterator[Instruction]:
    """Yield the instructions that run `group` on full blocks, and then on the remainder."""
    if len(group) < 2:
        yield from group
        return
    operands = [view for loop in group for view in loop.operands]
    views = coalesce_axes(operands)
    row_count, *row_shape = views[0].shape
    block_rows = max(1, _BLOCK_SIZE * row_count // views[0].size)
    temporaries: dict[Buffer, View] = {}
    for view, count in collections.Counter(views).items():
        buffer = view.buffer
        is_private = buffer.storage is Storage.LOCAL and use_counts[buffer] == count
        if is_private and not buffer.needs_object:
            temporaries[buffer] = allocate_view((block_rows, *row_shape), view.dtype)
    block_count, remainder = divmod(row_count, block_rows)
    for start, length, count in (0, block_rows, block_count), (row_count - remainder, remainder, 1):
        blocks = iter(
            temporaries[view.buffer].slice_axis(0, 0, length)
            if view.buffer in temporaries
            else view.slice_axis(0, start, length)
            for view in views
        )
        steps = iter(
            0 if view.buffer in temporaries else view.strides[0] * length for view in views
        )
        if length:
            loops = [
                loop._replace(operands=tuple([next(blocks) for _ in loop.operands]))
                for loop in group
            ]
            advances = [tuple([next(steps) for _ in loop.operands]) for loop in group]
            yield BlockedLoops(loops, advances, count)


def block_loops(
    instructions: list[Instruction], input_groups: Collection[object]
) -> list[Instruction]:
    """Replace each run of large elementwise loops of one shape by `BlockedLoops`.

    A loop that writes to an input stays apart, so that it does not run if an earlier one raises.
    """
    use_counts = collections.Counter(
        b for instruction in instructions for b in get_buffers(instruction)
    )
    output: list[Instruction] = []
    group: list[Loop] = []
    for instruction in instructions:
        if isinstance(instruction, Bind | Unbox):
            output.append(instruction)
            continue
        if isinstance(instruction, Loop) and instruction.is_reorderable:
            target = instruction.operands[-1]
            if target.buffer.alias_group not in input_groups:
                if target.size >= _MIN_BLOCKED_SIZE:
                    if group and (
                        len(group) == MAX_BLOCKED_LOOPS
                        or target.shape != group[0].operands[-1].shape
                        or _has_dependency(instruction, group, allows_same_view=True)
                    ):
                        output += _split_group(group, use_counts)
                        group = []
                    group.append(instruction)
                    continue
                if not _has_dependency(instruction, group, allows_same_view=False):
                    output.append(instruction)
                    continue
        output += [*_split_group(group, use_counts), instruction]
        group = []
    return [*output, *_split_group(group, use_counts)]
