"""Executes a program once, and derives a native plan for inputs with the same memory layout."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorconv.tensors.memory import copy_inputs, get_address, shares_memory
from tensorconv.tensors.native import lowering
from tensorconv.tensors.native.assembler import assemble_plan
from tensorconv.tensors.native.emitter import Emitter
from tensorconv.tensors.native.encoding import EncodedPlan
from tensorconv.tensors.native.instructions import (
    Bind,
    Buffer,
    Invoke,
    Loop,
    Storage,
    Unbox,
    UnsupportedError,
    View,
)
from tensorconv.tensors.native.values import DeferredCall, Value
from tensorconv.tensors.steps import Call, ErrorStateKernel, make_list, make_tuple

_DISPATCHER_TYPE = type(np.sum)
_ERROR_FLAGS = {"divide": 1, "over": 2, "under": 4, "invalid": 8}  # NPY_FPE_*


def _make_register_value(sample: Any, alias_group: object, is_dynamic: bool) -> Value:
    value = Value(sample, alias_group)
    value.register = Buffer(Storage.OBJECT, value.alias_group)
    # Text has a dtype that depends on the values.
    value.is_dynamic = is_dynamic or getattr(getattr(sample, "dtype", None), "kind", "f") in "OSTUV"
    return value


class _Planner:
    """The state of one planning run."""

    def __init__(self, slots: Sequence[Any], inputs: list[Any]) -> None:
        self.emitter = Emitter()
        self.inputs = [_make_register_value(sample, None, False) for sample in inputs]
        self.values: dict[int, Value] = dict(enumerate(self.inputs))
        self.slots = slots
        self.written_groups: set[object] = set()

    def get_value(self, slot: int) -> Value:
        """Return the value in `slot`. A slot that no call has written holds a constant."""
        if slot not in self.values:
            self.values[slot] = Value(self.slots[slot])
            self.values[slot].is_constant = True
        return self.values[slot]

    def execute_call(self, call: Call) -> None:
        """Execute `call` on the samples, and emit the instructions that repeat it."""
        arguments = list(map(self.get_value, call.arguments))
        samples = call.invoke([value.sample for value in arguments])
        self.written_groups.update(self.values[slot].alias_group for slot in call.written)
        results = self._defer_call(call, arguments, samples)
        if results is None:
            results = self._lower_call(call, arguments, samples)
        if results is None:
            results = self._emit_invoke(call, arguments, samples)
        self.values.update(zip(call.results, results, strict=True))
        for slot in call.frees:
            del self.values[slot]

    def _defer_call(
        self, call: Call, arguments: list[Value], samples: list[Any]
    ) -> list[Value] | None:
        """Handle a container or views, whose objects are created only if a kernel needs them."""
        results = list(map(Value, samples))
        deferred_call = DeferredCall(call, arguments, results)
        if call.kernel is make_list or call.kernel is make_tuple:
            results[0].is_dynamic = any(value.is_dynamic for value in arguments)
            results[0].deferred_call = deferred_call
            return results
        if call.written or call.is_opaque or not (call.is_static and arguments and samples):
            return None
        base = arguments[0]
        if base.is_constant or not all(value.is_constant for value in arguments[1:]):
            return None
        for array in samples:
            if type(array) is not np.ndarray or array.dtype != getattr(base.sample, "dtype", None):
                return None
            is_empty_slice = call.kernel is operator.getitem and not array.size
            if not (is_empty_slice or shares_memory(array, base.sample)):
                return None
        try:
            view = base.get_view(self.emitter)
        except UnsupportedError:
            return None
        for result, array in zip(results, samples, strict=True):
            result.alias_group, result.deferred_call = base.alias_group, deferred_call
            if array.size:
                offset = view.offset + get_address(array) - get_address(base.sample)
                result.view = View(view.buffer, offset, array.shape, array.strides, array.dtype)
        return results

    def _lower_call(
        self, call: Call, arguments: list[Value], samples: list[Any]
    ) -> list[Value] | None:
        """Emit the native form of `call`, if it has one."""
        if call.is_opaque or not call.is_static or len(samples) > 1:
            return None
        if any(value.is_dynamic for value in arguments):
            return None
        sample = samples[0] if samples else None
        if any(shares_memory(sample, value.sample) for value in arguments):
            return None
        kernel, modes = call.kernel, {}
        if isinstance(kernel, ErrorStateKernel):
            modes, kernel = kernel.modes, kernel.kernel
        if any(mode != "ignore" for mode in modes.values()):
            return None
        is_constant = all(value.is_constant for value in arguments)
        rule = lowering.lower_constant if is_constant else lowering.get_rule(kernel)
        count = len(arguments) - len(call.keywords)
        if rule is None or not lowering.accepts_arguments(rule, count, call.keywords):
            return None
        state = lowering.Lowering(self.emitter, kernel, sample)
        instructions = self.emitter.instructions
        start = len(instructions)
        try:
            rule(
                state,
                *arguments[:count],
                **dict(zip(call.keywords, arguments[count:], strict=True)),
            )
        except UnsupportedError:
            # The arguments keep the views that they were given.
            instructions[start:] = [i for i in instructions[start:] if type(i) in (Bind, Unbox)]
            return None
        if mask := sum(_ERROR_FLAGS[kind] for kind in modes):
            instructions[start:] = [
                i._replace(ignored_errors=mask) if type(i) is Loop else i
                for i in instructions[start:]
            ]
        if state.result is None:
            return []
        result = Value(sample, state.result.buffer.alias_group)
        result.view = state.result
        return [result]

    def _emit_invoke(self, call: Call, arguments: list[Value], samples: list[Any]) -> list[Value]:
        """Emit a call of the kernel itself."""
        leaves = [leaf for value in arguments for leaf in value.get_leaves()]
        is_dynamic = not call.is_static or any(leaf.is_dynamic for leaf in leaves)
        results, new_group = [], object()
        for sample in samples:
            bases = [leaf for leaf in leaves if shares_memory(sample, leaf.sample)]
            # A dynamic result may be a view in another run, although it is none in this one.
            bases = bases or leaves[:is_dynamic]
            alias_group = bases[0].alias_group if bases else new_group
            results.append(_make_register_value(sample, alias_group, is_dynamic))
        kernel = call.kernel
        if type(kernel) is _DISPATCHER_TYPE:
            kernel = kernel.__wrapped__  # type: ignore[attr-defined]
        objects = tuple([value.get_object(self.emitter) for value in arguments])
        registers: Any = tuple([result.register for result in results])
        self.emitter.instructions.append(Invoke(kernel, objects, call.keywords, registers))
        return results


def _are_identical(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or not isinstance(first, np.ndarray | np.generic | float):
        return type(first) is type(second)
    left, right = np.asarray(first), np.asarray(second)
    is_comparable = left.dtype.kind in "biufc" and left.dtype.char not in "gG"  # No padding bytes.
    return left.shape == right.shape and (not is_comparable or left.tobytes() == right.tobytes())


def build_plan(
    make_plan: Callable[[EncodedPlan], Any],
    slots: Sequence[Any],
    calls: Sequence[Call],
    outputs: Sequence[int],
    inputs: list[Any],
) -> tuple[list[Any], Any]:
    """Execute a program on `inputs`. Return its outputs, and a plan or `None`.

    The lowering rules restate NumPy's implementation, which a release may change. So a plan is
    accepted only if it reproduces this run, unless it has a kernel that must not run again.
    """
    originals = copy_inputs(inputs) if any(call.written for call in calls) else inputs
    planner = _Planner(slots, inputs)
    for call in calls:
        planner.execute_call(call)
    values = list(map(planner.get_value, outputs))
    results = [value.sample for value in values]
    registers = [value.get_object(planner.emitter) for value in values]
    written = [
        index
        for index, value in enumerate(planner.inputs)
        if type(value.sample) is np.ndarray and value.alias_group in planner.written_groups
    ]
    for index, other in itertools.product(written, range(len(inputs))):
        if index != other and shares_memory(inputs[index], inputs[other]):
            return results, None
    try:
        plan = make_plan(assemble_plan(planner.emitter, planner.inputs, written, registers))
    except NotImplementedError:  # This release of NumPy does not export one of the inner loops.
        return results, None
    if any(call.is_opaque for call in calls):
        return results, plan
    with np.errstate(all="ignore"):
        repeated = plan.run(originals)
    if repeated is None:
        return results, None
    actual = [*repeated, *[originals[index] for index in written]]
    expected = [*results, *[inputs[index] for index in written]]
    return results, plan if all(map(_are_identical, actual, expected, strict=True)) else None
