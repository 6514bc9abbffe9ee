"""The result of a body: its conversion to tensors, and the steps that rebuild it on a hit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.errors import Path, TensorconvError, type_name
from tensorconv.nest import _treedef
from tensorconv.tensors import devices
from tensorconv.tensors.base import Operand
from tensorconv.tensors.conversion import convert_to_tensor
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tensors.shapes import TensorShape
from tensorconv.tracing import purity
from tensorconv.tracing.arguments import (
    ArgumentNode,
    get_child_keys,
    list_nodes,
    substitute_leaves,
)
from tensorconv.tracing.check_list import UncacheableError
from tensorconv.tracing.checks import is_same_value
from tensorconv.tracing.guard_builder import GuardBuilder
from tensorconv.tracing.tokens import Argument, describe_container

STEP_KINDS = tuple(range(9))
OUTPUT, TENSOR, CONSTANT, REGISTER, TUPLE, LIST, DICT, CALL, ARGUMENT = STEP_KINDS

_LEAF = Argument(None)
_BUILTIN_KINDS: dict[type, int] = {tuple: TUPLE, list: LIST, dict: DICT}


class Step(NamedTuple):
    """How to obtain one value of a result. The last step gives the result itself.

    Attributes:
        argument: For `OUTPUT` and `TENSOR` the index of an output of the program, for `REGISTER`
            that of a guard's register, and for `DICT` the keys. For `CALL` it is a function of the
            children, and for `ARGUMENT` a function of the values of the parameters.
        children: The indices of earlier steps.
    """

    kind: int
    argument: Any = None
    children: tuple[int, ...] = ()


def _describe_result(path: Path, value: Any) -> Argument:
    return describe_container(value) or _LEAF


def is_traced(value: Any) -> bool:
    """Tell whether `value` is traced, whatever its `__class__` claims."""
    return issubclass(type(value), SymbolicTensor)


def _becomes_tensor(value: Any) -> bool:
    if is_traced(value):
        return value.__class__ not in (float, bool, int, complex)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind not in "OV" or value.dtype.isbuiltin == 2
    return isinstance(value, Operand) or devices.is_on_gpu(value)


def _convert_leaf(node: ArgumentNode) -> Any:
    is_text = type(node.value) in (np.str_, np.bytes_)
    return (
        convert_to_tensor(node.value) if _becomes_tensor(node.value) and not is_text else node.value
    )


def convert_result(result: Any) -> Any:
    """Return `result` with a tensor for each array and variable. Other objects are not copied."""
    try:
        return substitute_leaves(list_nodes("result", result, _describe_result), _convert_leaf)[0]
    except TensorconvError:
        return result  # It has a cycle, or a container that cannot hold tensors.


def is_same_array(left: Any, right: Any) -> bool:
    """Tell whether two arrays have the same dtype, shape and bytes."""
    left, right = (devices.to_host(a) if devices.is_on_gpu(a) else a for a in (left, right))
    return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())


def is_same_result(left: Any, right: Any) -> bool:
    """Tell whether two results have the same structure, types and bits."""
    pending = [(left, right)]
    while pending:
        left, right = pending.pop()
        if left is right:
            continue
        if type(left) is not type(right):
            return False
        if (description := describe_container(left)) is not None:
            other = describe_container(right)
            if other is None or description.token != other.token:
                return False
            pending += zip(description.children, other.children, strict=True)
        elif type(left) is EagerTensor:
            if not is_same_array(left._array, right._array):
                return False
        elif type(left) is np.ndarray or devices.is_on_gpu(left):
            if not is_same_array(left, right):
                return False
        elif not (is_same_value(left, right) if purity.is_immutable(left) else left == right):
            return False
    return True


def check_result(result: Any, builder: GuardBuilder) -> None:
    """Raise if the plain run returned a new object, which a traced run would create again."""
    for node in list_nodes(
        "result",
        result,
        lambda path, value: (
            _LEAF if id(value) in builder.registers else _describe_result(path, value)
        ),
    ):
        value = node.value
        is_data = _becomes_tensor(value) or type(value) in (set, frozenset) or _is_constant(value)
        if not (is_data or node.description.is_container or id(value) in builder.registers):
            raise _make_new_object_error(value)


def _is_constant(value: Any) -> bool:
    is_library = purity.get_library_name(value) is not None
    return is_library or purity.is_immutable(value) or type(value) in (EagerTensor, TensorShape)


def _make_new_object_error(value: Any) -> UncacheableError:
    return UncacheableError(f"returns a new {type_name(value)}, which a replay cannot rebuild")


def _get_argument(parameter_index: int, keys: Path, values: Sequence[Any]) -> Any:
    value = values[parameter_index]
    for key in keys:
        description = _describe_result((), value)
        value = description.children[list(get_child_keys(description)).index(key)]
    return value


def _make_container_step(node: ArgumentNode, children: tuple[int, ...]) -> Step:
    description = node.description
    if description.node is None:
        return Step(_BUILTIN_KINDS[type(node.value)], description.token[1:], children)
    if description.node.template is not None:
        attributes = description.node.handler.get_attributes(description.node.template).values()
        if not all(map(purity.is_immutable, attributes)):
            raise UncacheableError(f"returns {node.label}, which has attributes besides its items")
    treedef = _treedef.build_treedef(_treedef.TreeDefBase, [description.node], len(children))
    return Step(CALL, treedef.unflatten, children)


class ResultPlanner:
    """Translates the result of a traced run to steps.

    Attributes:
        outputs: The traced values that the program has to compute.
    """

    def __init__(
        self,
        builder: GuardBuilder,
        argument_paths: dict[int, tuple[int, Path]],
        returns_tensors: bool,
    ) -> None:
        self.steps: list[Step] = []
        self.outputs: list[Any] = []
        self._builder, self._argument_paths = builder, argument_paths
        self._returns_tensors = returns_tensors
        self._constant_arrays: list[Any] = []

    def add_result(self, result: Any) -> None:
        """Append the steps for `result`. It must be called while the graph is recording."""
        step_indices: dict[int, int] = {}
        finished: list[tuple[int, bool]] = []  # A step, and whether its value holds a tensor.
        for node in reversed(list_nodes("result", result, self._describe_value)):
            children = [finished.pop() for _ in node.description.children]
            is_converted = self._returns_tensors and (
                any(flag for _, flag in children) or _becomes_tensor(node.value)
            )
            if id(node.value) not in step_indices:
                step = None if is_converted else self._find_existing(node.value)
                if step is None and node.description.is_container:
                    step = _make_container_step(node, tuple(index for index, _ in children))
                self.steps.append(step or self._make_leaf_step(node, is_converted))
                step_indices[id(node.value)] = len(self.steps) - 1
            finished.append((step_indices[id(node.value)], is_converted))

    def _describe_value(self, path: Path, value: Any) -> Argument:
        is_reused = not self._returns_tensors and self._find_existing(value) is not None
        return _LEAF if is_reused else _describe_result(path, value)

    def _find_existing(self, value: Any) -> Step | None:
        """Return the step for an object that exists before each call."""
        if id(value) in self._argument_paths:
            return Step(
                ARGUMENT, functools.partial(_get_argument, *self._argument_paths[id(value)])
            )
        register = self._builder.registers.get(id(value))
        return None if register is None else Step(REGISTER, register)

    def _make_leaf_step(self, node: ArgumentNode, is_converted: bool) -> Step:
        value, cls = node.value, type(node.value)
        if is_converted and getattr(cls, "_is_variable", False):
            value = value.read_value()
        if is_traced(value):
            self.outputs.append(value)
            is_tensor = is_converted or getattr(value, "_is_tensor", False)
            return Step(TENSOR if is_tensor else OUTPUT, len(self.outputs) - 1)
        if is_converted:
            return Step(CONSTANT, _make_eager_constant(node))
        if _is_constant(value):
            return Step(CONSTANT, value)
        if cls is np.ndarray and not value.dtype.hasobject:
            return self._make_array_step(node)
        if cls in (set, frozenset) and all(map(purity.is_immutable, value)):
            return _make_call_step(value.copy)
        raise _make_new_object_error(value)

    def _make_array_step(self, node: ArgumentNode) -> Step:
        array = node.value
        if any(np.may_share_memory(array, other) for other in self._builder.arrays.values()):
            return _make_call_step(array.view)
        is_shared = any(np.may_share_memory(array, other) for other in self._constant_arrays)
        if is_shared or not array.flags.writeable:
            raise UncacheableError(f"returns {node.label}, a view that a replay cannot rebuild")
        self._constant_arrays.append(array)
        return _make_call_step(functools.partial(array.copy, "K"))


def _make_eager_constant(node: ArgumentNode) -> Any:
    """Convert a leaf as `convert_result` does, although a graph is recording."""
    with set_context_var(GRAPH, None):
        return _convert_leaf(node)


def _make_call_step(function: Callable[[], Any]) -> Step:
    return Step(CALL, lambda children: function())
