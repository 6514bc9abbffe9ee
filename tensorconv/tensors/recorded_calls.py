"""What one call of NumPy on traced arrays reads, writes, aliases and returns."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.conversion.dtypes import MAX_RANK
from tensorconv.errors import type_name
from tensorconv.tensors import numpy_functions
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.memory import shares_memory
from tensorconv.tensors.numpy_functions import Variability
from tensorconv.tensors.traced_array import Storage, TracedArray
from tensorconv.tensors.variables import Variable

_MIN_REUSED_BYTES = 256 * 1024  # NPY_MIN_ELIDE_BYTES
_REUSING_OPERATORS = frozenset(
    getattr(operator, f"__{name}__")
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
)
_NUMBER_TYPES = bool, int, float, complex
LITERAL_TYPES = (
    *_NUMBER_TYPES,
    str,
    bytes,
    range,
    type,
    np.dtype,
    np.generic,
    type(None),
    type(...),
)
"""The immutable arguments that a recorded call may have."""


def get_real_value(value: Any) -> Any:
    """Return `value` with each traced array replaced by its value, also in lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(get_real_value, value))
    return value._value if isinstance(value, TracedArray) else value


def find_traced(value: Any, depth: int = 0) -> list[TracedArray]:
    """Return the traced arrays in `value`, which may be a nested list or tuple."""
    if isinstance(value, TracedArray):
        return [value]
    if not isinstance(value, list | tuple) or depth > MAX_RANK:
        return []
    return [traced for item in value for traced in find_traced(item, depth + 1)]


def find_nonconstant(value: Any) -> list[TracedArray]:
    """Return the traced arrays in `value` whose contents depend on an input."""
    return [traced for traced in find_traced(value) if traced._storage.dependencies]


def _get_axis_order(value: Any) -> tuple[int, ...]:
    array = get_real_value(value)
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return tuple(sorted(axes, key=lambda axis: -abs(array.strides[axis])))


class RecordedCall:
    """One call. Its `args` and `kwargs` are the caller's, with a snapshot of each constant.

    Attributes:
        traced: The traced arrays among the arguments.
        targets: Those that the call writes.
        dependencies: The inputs that the results depend on.
        items: After `execute`, the arrays and the scalars in the result.
    """

    def __init__(
        self,
        recorder: Any,
        kernel: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        targets: list[TracedArray],
    ) -> None:
        self._recorder, self._kernel, self.targets = recorder, kernel, targets
        self._snapshots: list[np.ndarray[Any, Any]] = []
        self.name = numpy_functions.get_name(kernel)
        self.traced: list[TracedArray] = []
        self.items: list[Any] = []
        self.args = [self._freeze_argument(value, 0) for value in args]
        self.kwargs = {name: self._freeze_argument(value, 0) for name, value in kwargs.items()}
        self.dependencies = frozenset[int]().union(*[t._storage.dependencies for t in self.traced])
        self.variability = max([t._variability for t in self.traced], default=Variability.NONE)

    def _freeze_argument(self, value: Any, depth: int) -> Any:
        if isinstance(value, Variable):
            value = value.read_value()
        elif type(value) is EagerTensor:
            value = self._recorder._add_constant(value._array)
        if isinstance(value, TracedArray):
            self.traced.append(value)
            return value
        if type(value) is np.ndarray and value.dtype.kind != "O":
            self._snapshots.append(self._recorder._capture_array(value))
            return self._snapshots[-1]
        if isinstance(value, list | tuple) and depth <= MAX_RANK:
            items = [self._freeze_argument(item, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if type(value) is slice:
            bounds = value.start, value.stop, value.step
            return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
        if not isinstance(value, LITERAL_TYPES) or isinstance(value, np.void):
            self._recorder.fail(f"a {type_name(value)} passed to {self.name} cannot be recorded")
        return value

    def execute(self) -> Any:
        """Return the result of the kernel on the real values."""
        args = list(map(get_real_value, self.args))
        kwargs = {name: get_real_value(value) for name, value in self.kwargs.items()}
        with set_context_var(GRAPH, None if self.dependencies else self._recorder):
            return self._kernel(*args, **kwargs)

    def needs_recording(self, result: Any) -> bool:
        """Analyze `result`. Return false if it is an immutable value that every call would get."""
        if self.name in numpy_functions.METADATA_FUNCTIONS:
            for traced in self.traced:
                traced._require_static("shape")
            return False
        if self.dependencies:
            self.variability = max(self.variability, self._find_variability())
        is_squeezing = self.variability and self.name in ("squeeze", "cov", "corrcoef")
        if is_squeezing or find_nonconstant(self.kwargs.get("keepdims")):
            self._recorder.fail(f"the rank of the result of {self.name} depends on values")
        if self._may_reuse_temporary():
            self._recorder.is_layout_sensitive = True
            if len(set(map(_get_axis_order, self.args))) > 1:
                self._recorder.fail(
                    "this result's memory order depends on the reuse of temporaries"
                )
        self._split_result(result)
        arrays = [item for item in self.items if type(item) is np.ndarray]
        if any(shares_memory(array, other) for array in arrays for other in self._snapshots):
            self._recorder.fail(f"the result of {self.name} shares memory with an untraced array")
        if not self.targets:
            # An argument that the function returns may have been passed as `out`, by position.
            candidates = self.traced[numpy_functions.RETURNED_OPERAND_COUNTS.get(self.name, 0) :]
            self.targets = [t for t in candidates if any(t._value is array for array in arrays)]
        return bool(self.dependencies or self.targets or arrays)

    def _may_reuse_temporary(self) -> bool:
        """Return whether the plain call may write the result over an operand, in its axis order."""
        values = get_real_value(self.args)
        if self._kernel not in _REUSING_OPERATORS or {*map(type, values)} != {np.ndarray}:
            return False
        intermediates = [traced._value for traced in self.traced if not traced._storage.inputs]
        return values[0].shape == values[1].shape and any(
            array.ndim > 1 and array.nbytes >= _MIN_REUSED_BYTES and array.base is None
            for array in intermediates
        )

    def _find_variability(self) -> Variability:
        """Return what the values of the arguments may change in the result, besides elements."""
        kernel, name, args = self._kernel, self.name, self.args
        if any(traced._dtype.kind in "STU" for traced in self.traced):
            return Variability.DTYPE  # The width of a string is part of its dtype.
        if kernel is operator.getitem:
            is_masked = any(index._dtype.kind == "b" for index in find_nonconstant(args[1]))
            return Variability.SHAPE if is_masked else Variability.NONE
        if kernel is operator.pow and all(type(v) in _NUMBER_TYPES for v in get_real_value(args)):
            # A power of Python numbers is complex for a negative base, and a float for `2 ** -1`.
            is_real = type(args[1]) is int or (type(args[0]) is float and args[0] > 0)
            return Variability.NONE if is_real else Variability.DTYPE
        if numpy_functions.is_elementwise(kernel):
            return Variability.NONE
        if name in numpy_functions.VALUE_DEPENDENT_SHAPES or (name == "where" and len(args) == 1):
            return Variability.SHAPE
        count = numpy_functions.DATA_ARGUMENT_COUNTS.get(name)
        # A negative exponent of `matrix_power` turns integers into floats.
        if count is None or (name == "matrix_power" and find_nonconstant(args[1:])):
            return Variability.DTYPE
        settings = [v for k, v in self.kwargs.items() if k not in numpy_functions.DATA_KEYWORDS]
        settings += args[:1] if name == "full" else args[count:]
        has_bin_estimator = name == "histogram" and any(type(value) is str for value in settings)
        is_varying = has_bin_estimator or find_nonconstant(settings)
        return Variability.SHAPE if is_varying else Variability.NONE

    def _split_result(self, result: Any) -> None:
        if isinstance(result, list | tuple):
            has_varying_length = self.variability and (
                type(result) is list or self.name == "unstack"
            )
            if has_varying_length or self._kernel is operator.mul:  # `[0] * count`
                self._recorder.fail(f"the number of results of {self.name} depends on values")
            self.items = list(result)
        elif result is not None or not self.targets:
            self.items = [result]
        for item in self.items:
            is_array = type(item) is np.ndarray and item.dtype.kind not in "OV"
            is_scalar = isinstance(item, np.generic) and item.dtype.kind in "biufcmM"
            if not (is_array or is_scalar or type(item) in _NUMBER_TYPES):
                self._recorder.fail(
                    f"the {type_name(item)} that {self.name} returns is not numeric"
                )

    def find_storage(self, item: Any, is_tensor: bool) -> Storage:
        """Return the storage of `item`, a result. It is that of an argument if it may be a view."""
        owner = next((one for one in self.traced if shares_memory(item, one._value)), None)
        if owner is None and type(item) is np.ndarray and not is_tensor:
            # For other strides or values, the same call may return a view of its first argument.
            first = self.args[0] if self.args else None
            is_array = type(first) is TracedArray and not first._is_tensor
            if is_array and (
                self.variability or self.name in numpy_functions.RETURNED_OPERAND_COUNTS
            ):
                owner = first
        if owner is None:
            return Storage(self.dependencies)
        if is_tensor != owner._is_tensor:
            self._recorder.fail("a tensor shares memory with an ndarray")
        owner._storage.dependencies |= self.dependencies  # A traced index may select the view.
        return owner._storage
