"""What the planner knows about the value in a slot."""

from typing import Any

import numpy as np

from tensorconv.tensors.native.emitter import Emitter, Operand, WeakFloat, is_native_dtype
from tensorconv.tensors.native.instructions import (
    Bind,
    Box,
    Buffer,
    Constant,
    Invoke,
    Storage,
    Unbox,
    UnsupportedError,
    View,
    allocate_view,
)
from tensorconv.tensors.steps import Call


class DeferredCall:
    """A call that is emitted only if one of its results is needed as an object."""

    def __init__(self, call: Call, arguments: list[Value], results: list[Value]) -> None:
        self.call, self.arguments = call, arguments
        self.registers = {id(result): Buffer(Storage.OBJECT) for result in results}
        self.is_emitted = False

    def get_register(self, result: Value, emitter: Emitter) -> Buffer:
        """Return the register that holds the object of `result`."""
        if not self.is_emitted:
            self.is_emitted = True
            arguments = tuple([value.get_object(emitter) for value in self.arguments])
            results = tuple(self.registers.values())
            emitter.instructions.append(
                Invoke(self.call.kernel, arguments, self.call.keywords, results)
            )
        return self.registers[id(result)]


class Value:
    """One value of the planning run, and where it will be in later runs.

    A value exists as an object, as memory, or as both. The missing form is emitted on first use.

    Attributes:
        sample: The value in the planning run.
        register: The buffer that holds the object, if there is one yet.
        view: The memory that holds the elements, if its address is known yet.
        deferred_call: The call that creates the object, for a view or a container.
        is_dynamic: Whether the type, the shape or the dtype may differ in another run.
    """

    __slots__ = (
        "alias_group",
        "deferred_call",
        "is_constant",
        "is_dynamic",
        "register",
        "sample",
        "view",
    )

    def __init__(self, sample: Any, alias_group: object = None) -> None:
        self.sample, self.is_constant, self.is_dynamic = sample, False, False
        self.alias_group = object() if alias_group is None else alias_group
        self.register: Buffer | None = None
        self.view: View | None = None
        self.deferred_call: DeferredCall | None = None

    def get_items(self) -> list[Value] | None:
        """Return the items if this is a list or a tuple that the program builds."""
        is_container = type(self.sample) in (list, tuple)
        return self.deferred_call.arguments if self.deferred_call and is_container else None

    def get_leaves(self) -> list[Value]:
        """Return this value, or the values in it if it is a container that the program builds."""
        items = self.get_items()
        return [self] if items is None else [leaf for item in items for leaf in item.get_leaves()]

    def get_constant(self) -> Any:
        """Return the value, which must be the same in every run."""
        if not self.is_constant:
            raise UnsupportedError
        return self.sample

    def get_view(self, emitter: Emitter) -> View:
        """Return the memory of an array or a scalar."""
        if self.view is not None:
            return self.view
        sample = self.sample
        is_numeric = type(sample) in (np.ndarray, float) or isinstance(sample, np.generic)
        if self.is_dynamic or not is_numeric:
            raise UnsupportedError
        array = np.asarray(sample)
        if self.is_constant:
            self.view = emitter.add_constant(array)
            return self.view
        if self.register is None or not (
            is_native_dtype(array.dtype) and array.size and array.flags.aligned
        ):
            raise UnsupportedError
        if type(sample) is np.ndarray:
            self.view = View(self.register, 0, array.shape, array.strides, array.dtype)
            emitter.instructions.append(Bind(self.view))
        else:
            self.view = allocate_view((), array.dtype)
            emitter.instructions.append(Unbox(self.register, self.view, type(sample)))
        return self.view

    def get_operand(self, emitter: Emitter) -> Operand:
        """Return the operand of a ufunc. A Python number stays weak, as NumPy defines that."""
        if self.is_constant and type(self.sample) in (bool, int, float, complex):
            return self.sample  # type: ignore[no-any-return]
        view = self.get_view(emitter)
        return WeakFloat(view) if type(self.sample) is float else view

    def get_object(self, emitter: Emitter) -> Buffer | Constant:
        """Return the register that holds the Python object."""
        if self.is_constant:
            return Constant(self.sample)
        if self.deferred_call is not None:
            return self.deferred_call.get_register(self, emitter)
        if self.register is None:
            view = self.get_view(emitter)
            if isinstance(self.sample, np.generic):
                self.register = Buffer(Storage.OBJECT)
                emitter.instructions.append(Box(self.register, view))
            else:
                self.register, view.buffer.needs_object = view.buffer, True
        return self.register
