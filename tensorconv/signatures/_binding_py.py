"""Binding call arguments to parameters, and the fast path that checks them against specs."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorconv.conversion.dtypes import CORE_DTYPES, DType
from tensorconv.signatures.parameters import Parameters
from tensorconv.signatures.shapes import ShapeSignature


class FunctionWrapper:
    """A callable that binds its arguments to `parameters`, and passes the values to `_invoke`."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parameters = self._parameters
        if not kwargs and len(args) == parameters.positional_count == len(parameters.names):
            return self._invoke([*args])
        return self._invoke(parameters.bind(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _invoke(self, values: list[Any]) -> Any:
        raise NotImplementedError


class InputSlot(NamedTuple):
    """The parameter of an input."""

    parameter: int
    is_list: bool
    is_optional: bool


class AttrCheck(NamedTuple):
    """An attr parameter. An exact instance of `builtin_type` that is in range needs no call."""

    parameter: int
    is_optional: bool
    builtin_type: type | None
    minimum: int | None
    choices: frozenset[str] | None
    convert: Callable[[Any], Any]

    def apply(self, values: list[Any]) -> None:
        """Convert the argument in place, or raise."""
        values[self.parameter] = self.convert(values[self.parameter])


class LengthCheck(NamedTuple):
    """List inputs that share a length. `parameter` gives it, or is -1 if it is inferred."""

    inputs: tuple[InputSlot, ...]
    parameter: int
    minimum: int

    def apply(self, values: list[Any]) -> bool:
        """Replace each list with a private copy, and return whether the lengths are valid."""
        length = None if self.parameter < 0 else values[self.parameter]
        for index, _, is_optional in self.inputs:
            if is_optional and values[index] is None:
                continue
            if type(values[index]) not in (list, tuple):
                return False
            values[index] = items = list(values[index])
            if len(items) < self.minimum or length not in (None, len(items)):
                return False
            length = len(items)
        return True


class DtypeCheck(NamedTuple):
    """Inputs that share a dtype.

    Attributes:
        fixed: The dtype, if the spec names it.
        parameter: The parameter that gives the dtype, or -1.
        default: The default of an inferred dtype.
        allowed: The dtypes that may be inferred. Empty allows all.
    """

    inputs: tuple[InputSlot, ...]
    fixed: DType | None
    parameter: int = -1
    default: DType | None = None
    allowed: tuple[DType, ...] = ()

    def apply(self, values: list[Any]) -> bool:
        """Return whether every input is a numeric ndarray of one valid dtype, or is omitted.

        The compiled implementation also converts Python data, tensors and variables in place.
        """
        dtype = self.fixed if self.parameter < 0 else values[self.parameter]
        for index, is_list, is_optional in self.inputs:
            if (value := values[index]) is None and is_optional:
                continue
            if is_list and not value:
                return False
            for item in value if is_list else (value,):
                if type(item) is not np.ndarray or (dtype is not None and item.dtype != dtype):
                    return False
                dtype = item.dtype
                if dtype not in CORE_DTYPES or (self.allowed and dtype not in self.allowed):
                    return False
        return True


class ShapeCheck(NamedTuple):
    """The shape specs of the inputs."""

    signature: ShapeSignature

    def apply(self, values: list[Any]) -> None:
        """Raise if the shapes of the converted inputs do not match."""
        self.signature.match(values)


class Checks(NamedTuple):
    """The checks of one signature. Without `has_fast_path`, every call uses the fallback."""

    attrs: tuple[AttrCheck, ...]
    lengths: tuple[LengthCheck, ...]
    dtypes: tuple[DtypeCheck, ...]
    shapes: ShapeCheck | None
    has_fast_path: bool


class ArgumentChecker(FunctionWrapper):
    """Calls `function` with converted attrs, and with an ndarray for each input.

    If the fast path cannot convert the inputs, it returns `fallback(values)` instead. The attrs in
    `values` are converted, and the inputs are as the caller passed them.
    """

    def __init__(
        self,
        parameters: Parameters,
        checks: Checks,
        function: Callable[..., Any],
        fallback: Callable[[list[Any]], Any],
    ) -> None:
        super().__init__(parameters)
        self._checks, self._function, self._fallback = checks, function, fallback

    def _invoke(self, values: list[Any]) -> Any:
        checks = self._checks
        for check in checks.attrs:
            check.apply(values)
        if not self._convert_inputs(values):
            return self._fallback(values)
        if checks.shapes is not None:
            checks.shapes.apply(values)
        return self._parameters.call(self._function, values)

    def _convert_inputs(self, values: list[Any]) -> bool:
        checks = self._checks
        if not checks.has_fast_path:
            return False
        for check in checks.lengths + checks.dtypes:  # noqa: SIM110 (a generator is slower)
            if not check.apply(values):
                return False
        return True
