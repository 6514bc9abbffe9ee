"""Executes the calls that a graph was compiled to."""

from collections.abc import Sequence
from typing import Any

from tensorconv.tensors.steps import Call


class Program:
    """Calls on a list of slots. Any number of threads may run one program concurrently.

    Args:
        slots: The initial slots: the constants, and `None` elsewhere. The inputs come first.
        calls: The calls, in order.
        outputs: The slots to return.

    Attributes:
        plans: The native plans, one per memory layout of the inputs. This core makes none.
    """

    def __init__(self, slots: Sequence[Any], calls: Sequence[Call], outputs: Sequence[int]) -> None:
        self._slots, self._calls, self._outputs = list(slots), tuple(calls), tuple(outputs)
        self.plans: list[Any] = []

    def run(self, inputs: list[Any]) -> list[Any]:
        """Execute the calls with `inputs` in the first slots, and return the outputs."""
        slots = inputs + self._slots[len(inputs) :]
        for call in self._calls:
            values = [slots[slot] for slot in call.arguments]
            if call.keywords or len(call.results) != 1:
                for slot, result in zip(call.results, call.invoke(values), strict=True):
                    slots[slot] = result
                result = None
            else:
                slots[call.results[0]] = call.kernel(*values)
            for slot in call.frees:
                slots[slot] = None
        return [slots[slot] for slot in self._outputs]
