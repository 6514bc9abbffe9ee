"""Compiles a graph to calls: unused operations are dropped, constants folded, and values freed."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from tensorconv.errors import GraphError
from tensorconv.tensors import _replay, devices
from tensorconv.tensors.graphs import Operation, OutputRef, find_output_refs
from tensorconv.tensors.steps import Call, make_list, make_tuple


def find_dependencies(
    roots: Iterable[Operation], fed: Container[OutputRef] = ()
) -> list[Operation]:
    """Return `roots` and all operations that they read, except through `fed`, in graph order."""
    operations = set(roots)
    pending = list(operations)
    while pending:
        for source in pending.pop()._sources:
            if source not in fed and source.op not in operations:
                operations.add(source.op)
                pending.append(source.op)
    return sorted(operations, key=lambda op: op._index)


class _ProgramBuilder:
    """The slots and the calls of one program."""

    def __init__(self, inputs: Sequence[OutputRef], device: str) -> None:
        self.device = device
        self.slots = {source: slot for slot, source in enumerate(inputs)}
        self.values: list[Any] = [None] * len(inputs)
        self.constant_slots: set[int] = set()
        self.calls: list[Call] = []

    def add_constant(self, value: Any) -> int:
        """Return a new slot that holds `value`."""
        if type(value) is np.ndarray or devices.is_on_gpu(value):
            value = devices.move_to_device(value, self.device)
        self.constant_slots.add(len(self.values))
        self.values.append(value)
        return len(self.values) - 1

    def add_call(self, call: Call, result_count: int, is_foldable: bool) -> tuple[int, ...]:
        """Append `call`, or execute it now if it is foldable. Return the slots of its results."""
        start = len(self.values)
        call = call._replace(results=tuple(range(start, start + result_count)))
        if is_foldable and self.constant_slots.issuperset(call.arguments):
            results = call.invoke([self.values[slot] for slot in call.arguments])
            return tuple(map(self.add_constant, results))
        self.values += [None] * result_count
        self.calls.append(call)
        return call.results

    def add_argument(self, argument: Any) -> int:
        """Return the slot of an argument, which may be a list or a tuple that holds tensors."""
        if type(argument) is OutputRef:
            return self.slots[argument]
        if not find_output_refs([argument]):
            return self.add_constant(argument)
        kernel = make_list if type(argument) is list else make_tuple
        call = Call(kernel, tuple(map(self.add_argument, argument)), (), (), is_static=True)
        return self.add_call(call, 1, is_foldable=True)[0]

    def add_operation(self, op: Operation) -> None:
        """Add the call or the constant that `op` stands for."""
        if op._kernel is None:
            if not op._arguments:
                raise GraphError(f"{op._outputs[0]!r} is a placeholder, and must be fed", ())
            self.slots[OutputRef(op, 0)] = self.add_constant(op._arguments[0])
            return
        call = Call(
            op._kernel,
            tuple(map(self.add_argument, op._arguments)),
            op._keywords,
            (),
            written=tuple([self.slots[source] for source in op._written]),
            is_static=op._is_static and self.device == devices.HOST,
            is_opaque=op._is_opaque or self.device != devices.HOST,
        )
        for index, slot in enumerate(self.add_call(call, len(op._outputs), op._is_foldable)):
            self.slots.setdefault(OutputRef(op, index), slot)


def _insert_frees(calls: list[Call], retained_slots: set[int]) -> list[Call]:
    """Free each slot after the last call that refers to it."""
    live_slots, reversed_calls = set(retained_slots), []
    for call in reversed(calls):
        slots = dict.fromkeys(call.arguments + call.written + call.results)
        frees = tuple([slot for slot in slots if slot not in live_slots])
        live_slots.update(frees)
        reversed_calls.append(call._replace(frees=frees))
    return reversed_calls[::-1]


def compile_program(
    inputs: Sequence[OutputRef],
    outputs: Sequence[OutputRef],
    targets: Iterable[Operation],
    device: str = devices.HOST,
) -> _replay.Program:
    """Return the program that takes `inputs`, runs `targets` and returns `outputs`."""
    builder = _ProgramBuilder(inputs, device)
    roots = [*targets, *[source.op for source in outputs if source not in builder.slots]]
    for op in find_dependencies(roots, builder.slots):
        if op._kernel is not None or OutputRef(op, 0) not in builder.slots:
            builder.add_operation(op)
    results = [builder.slots[source] for source in outputs]
    calls = _insert_frees(builder.calls, {*results, *builder.constant_slots})
    used_slots = {slot for call in calls for slot in call.arguments}.union(results)
    values = [value if slot in used_slots else None for slot, value in enumerate(builder.values)]
    return _replay.Program(values, calls, results)
