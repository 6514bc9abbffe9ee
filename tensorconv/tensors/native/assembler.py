"""Assigns registers and arena memory, and encodes instructions as `_replay_c` executes them."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorconv.tensors.native.blocking import block_loops, get_buffers
from tensorconv.tensors.native.emitter import Emitter
from tensorconv.tensors.native.encoding import (
    ABSOLUTE_BASE,
    ARENA_BASE,
    EncodedInstruction,
    EncodedPlan,
    Opcode,
    encode_call,
)
from tensorconv.tensors.native.instructions import (
    Bind,
    BlockedLoops,
    Box,
    Buffer,
    Constant,
    Instruction,
    Invoke,
    Loop,
    Shape,
    Storage,
    Unbox,
    View,
    coalesce_axes,
)
from tensorconv.tensors.native.values import Value

_MAX_ARENA_BUFFER = 1 << 15  # In bytes. NumPy allocates a larger buffer, and frees it after use.
_ALIGNMENT = 32
_MIN_INNER_LENGTH = 16
_MIN_UNLOCKED_SIZE = 8192  # A loop over this many elements releases the GIL.
_SCALAR_OPCODES: dict[Any, Opcode] = {
    np.add: Opcode.ADD,
    np.subtract: Opcode.SUBTRACT,
    np.multiply: Opcode.MULTIPLY,
    np.divide: Opcode.DIVIDE,
}


def _encode_layout(array: View | np.ndarray[Any, Any]) -> Shape:
    return len(array.shape), *array.shape, *array.strides


class _Assembler:
    """The locations of the live buffers, while the instructions are encoded in order."""

    def __init__(self, inputs: Sequence[Buffer]) -> None:
        self.code: list[EncodedInstruction] = []
        self.constants: list[Any] = []
        self.registers = {buffer: index for index, buffer in enumerate(inputs)}
        self.register_count, self.arena_size = len(inputs), 0
        self.free_registers: list[int] = []
        self.arena_blocks: dict[Buffer, tuple[int, int]] = {}  # The offset and the size of each.
        self.free_blocks: dict[int, list[int]] = collections.defaultdict(list)

    def allocate_buffer(self, buffer: Buffer) -> None:
        """Give `buffer` a location, unless it has one."""
        if (
            buffer.storage is Storage.CONSTANT
            or buffer in self.registers
            or buffer in self.arena_blocks
        ):
            return
        if buffer.storage is Storage.LOCAL and not buffer.needs_object:
            size = buffer.layout.size * buffer.layout.dtype.itemsize
            if size <= _MAX_ARENA_BUFFER:
                # Blocks must not touch: NumPy takes that for an overlap, and runs scalar code.
                size += _ALIGNMENT - size % _ALIGNMENT
                if not self.free_blocks[size]:
                    self.free_blocks[size].append(self.arena_size)
                    self.arena_size += size
                self.arena_blocks[buffer] = self.free_blocks[size].pop(), size
                return
        if not self.free_registers:
            self.free_registers.append(self.register_count)
            self.register_count += 1
        self.registers[buffer] = self.free_registers.pop()
        if buffer.storage is Storage.LOCAL:
            self._emit_layout(Opcode.ALLOCATE, buffer.layout)

    def release_buffer(self, buffer: Buffer) -> None:
        """Make the location of `buffer` available to later instructions."""
        if buffer in self.arena_blocks:
            offset, size = self.arena_blocks.pop(buffer)
            self.free_blocks[size].append(offset)
        elif buffer in self.registers:
            self.free_registers.append(self.registers.pop(buffer))
            self.code.append(EncodedInstruction(Opcode.FREE, (self.free_registers[-1],)))

    def encode_object(self, source: Buffer | Constant) -> int:
        """Return the index of a register, or the complement of the index of a constant."""
        if isinstance(source, Buffer):
            return self.registers[source]
        self.constants.append(source.value)
        return -len(self.constants)

    def _encode_address(self, view: View, advance: int = 0) -> tuple[int, int, int]:
        if view.buffer.storage is Storage.CONSTANT:
            return ABSOLUTE_BASE, view.offset, advance
        if view.buffer in self.arena_blocks:
            return ARENA_BASE, self.arena_blocks[view.buffer][0] + view.offset, advance
        return self.registers[view.buffer], view.offset, advance

    def _emit_layout(self, opcode: Opcode, view: View) -> None:
        numbers = self.registers[view.buffer], *_encode_layout(view)
        self.code.append(EncodedInstruction(opcode, numbers, view.dtype))

    def _encode_loop(self, loop: Loop, advances: Shape = (0, 0, 0, 0)) -> EncodedInstruction:
        views = coalesce_axes(loop.operands) if loop.is_reorderable else list(loop.operands)
        addresses = tuple(map(self._encode_address, views, advances, strict=False))
        shape, outer_axes = views[0].shape, list(range(len(views[0].shape)))
        if loop.core is not None:
            dimensions, steps = loop.core
        elif shape:
            is_short = loop.is_reorderable and shape[-1] < _MIN_INNER_LENGTH
            inner = max(reversed(outer_axes), key=shape.__getitem__) if is_short else outer_axes[-1]
            outer_axes.remove(inner)
            dimensions, steps = (shape[inner],), tuple([view.strides[inner] for view in views])
        else:
            dimensions, steps = (1,), (0,) * len(views)
        outer = [n for i in outer_axes for n in (shape[i], *[view.strides[i] for view in views])]
        numbers = (len(outer_axes), len(dimensions), *outer, *dimensions, *steps)
        opcode = Opcode.LOOP
        if loop.function == "copy_8" and not shape:
            opcode = Opcode.MOVE
        elif not shape and all(view.dtype == np.float64 for view in views):
            opcode = _SCALAR_OPCODES.get(loop.function[0], opcode)
        return EncodedInstruction(
            opcode, numbers, loop.name.encode(), addresses, loop.function, loop.ignored_errors
        )

    def emit_instruction(self, instruction: Instruction) -> None:
        """Encode `instruction`, whose buffers have their locations."""
        match instruction:
            case Loop():
                if instruction.operands[0].size >= _MIN_UNLOCKED_SIZE:
                    self.code.append(EncodedInstruction(Opcode.BLOCKS, (1, 1)))
                self.code.append(self._encode_loop(instruction))
            case BlockedLoops(loops, advances, block_count):
                self.code.append(EncodedInstruction(Opcode.BLOCKS, (len(loops), block_count)))
                self.code += map(self._encode_loop, loops, advances, strict=True)
            case Invoke(kernel, arguments, keywords, results):
                sources, targets = ([*map(self.encode_object, r)] for r in (arguments, results))
                self.code.append(encode_call(kernel, sources, keywords, targets))
            case Bind(view):
                self._emit_layout(Opcode.BIND, view)
            case Unbox(register, view, scalar_type):
                numbers, address = (self.registers[register],), self._encode_address(view)
                self.code.append(EncodedInstruction(Opcode.UNBOX, numbers, scalar_type, (address,)))
            case Box(register, view):
                numbers, address = (self.registers[register],), self._encode_address(view)
                self.code.append(EncodedInstruction(Opcode.BOX, numbers, view.dtype, (address,)))


def assemble_plan(
    emitter: Emitter,
    inputs: Sequence[Value],
    written_inputs: Sequence[int],
    outputs: Sequence[Buffer | Constant],
) -> EncodedPlan:
    """Encode the instructions of `emitter`, for inputs with the layouts of `inputs`."""
    registers: list[Any] = [value.register for value in inputs]
    # The check that selects the plan also binds the inputs.
    unbound = set(registers)
    instructions = [
        i for i in emitter.instructions if type(i) is not Bind or i.view.buffer not in unbound
    ]
    instructions = block_loops(instructions, {value.alias_group for value in inputs})
    uses = [dict.fromkeys(get_buffers(instruction)) for instruction in instructions]
    last_uses = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    last_uses |= {r: len(uses) for r in (*registers, *outputs) if isinstance(r, Buffer)}
    assembler = _Assembler(registers)
    for index, (instruction, buffers) in enumerate(zip(instructions, uses, strict=True)):
        for buffer in buffers:
            assembler.allocate_buffer(buffer)
        assembler.emit_instruction(instruction)
        for buffer in buffers:
            if last_uses[buffer] == index:
                assembler.release_buffer(buffer)
    for output in outputs:
        if isinstance(output, Buffer):
            assembler.allocate_buffer(output)  # No instruction writes the result of `np.empty`.
    checks = [
        EncodedInstruction(Opcode.BIND, (index, *_encode_layout(sample)), sample.dtype)
        if type(sample) is np.ndarray
        else EncodedInstruction(Opcode.UNBOX, (index,), type(sample))
        for index, sample in enumerate(value.sample for value in inputs)
    ]
    return EncodedPlan(
        assembler.code,
        tuple(map(assembler.encode_object, outputs)),
        (*assembler.constants, emitter.retained),
        assembler.register_count,
        assembler.arena_size,
        checks,
        tuple(written_inputs),
    )
