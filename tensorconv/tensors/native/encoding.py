"""The instructions that `_replay_c` executes."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorconv.tensors.steps import Call

MAX_BLOCKED_LOOPS = 64
ABSOLUTE_BASE, ARENA_BASE = -2, -1
"""The bases of addresses that are not in the array of a register."""


class Opcode(enum.IntEnum):
    """The operations. Each comment lists the instruction's `numbers`, then its `payload`."""

    LOOP = (
        0  # Outer rank, dimension count, (length, strides) per outer axis, dimensions, steps; name
    )
    MOVE = 1  # As LOOP, for a copy of 8 bytes.
    ADD = 2  # This and the next three: as LOOP, for float64 scalars.
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    BLOCKS = 6  # The number of following loops to run without the GIL, the number of blocks
    CALL = 7  # Argument count, result count, arguments, results; (kernel, keywords)
    FREE = 8  # Register
    ALLOCATE = 9  # Register, rank, shape, strides; dtype
    BIND = 10  # As ALLOCATE.
    BOX = 11  # Register; dtype
    UNBOX = 12  # Register; the class of the scalar


class EncodedInstruction(NamedTuple):
    """One instruction.

    Attributes:
        addresses: For each operand its base, its offset, and its advance per block, in bytes.
        function: The inner loop.
        ignored_errors: As in `instructions.Loop`.
    """

    opcode: Opcode
    numbers: tuple[int, ...]
    payload: Any = None
    addresses: tuple[tuple[int, int, int], ...] = ()
    function: Any = None
    ignored_errors: int = 0


class EncodedPlan(NamedTuple):
    """A program for the compiled core. A negative register `r` is `constants[~r]`.

    Attributes:
        input_checks: For each input, a BIND with its layout or an UNBOX with its class.
        written_inputs: The inputs that must be writable, and must not overlap another.
    """

    instructions: list[EncodedInstruction]
    outputs: tuple[int, ...]
    constants: tuple[Any, ...]
    register_count: int
    arena_size: int = 0
    input_checks: Sequence[EncodedInstruction] = ()
    written_inputs: tuple[int, ...] = ()


def encode_call(
    kernel: Callable[..., Any],
    arguments: Sequence[int],
    keywords: tuple[str, ...],
    results: Sequence[int],
) -> EncodedInstruction:
    """Return the instruction that calls `kernel` on registers."""
    numbers = len(arguments), len(results), *arguments, *results
    return EncodedInstruction(Opcode.CALL, numbers, (kernel, keywords))


def encode_generic_plan(
    slots: Sequence[Any], calls: Sequence[Call], outputs: Sequence[int]
) -> EncodedPlan:
    """Return the plan that makes each call as it is, and so accepts inputs of any layout."""

    def encode_slot(slot: int) -> int:
        return slot if slots[slot] is None else ~slot

    instructions = []
    for call in calls:
        arguments = list(map(encode_slot, call.arguments))
        instructions.append(encode_call(call.kernel, arguments, call.keywords, call.results))
        instructions += [EncodedInstruction(Opcode.FREE, (slot,)) for slot in call.frees]
    return EncodedPlan(instructions, tuple(map(encode_slot, outputs)), tuple(slots), len(slots))
