"""The parameters of a function, and the binding of call arguments to them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tensorconv.errors import ArgumentTypeError, describe

REQUIRED: Any = inspect.Parameter.empty


class Parameters(NamedTuple):
    """Parameters in declaration order. `*args` binds to one tuple and `**kwargs` to one dict.

    Attributes:
        defaults: The default value of each parameter, or `REQUIRED`.
        positional_only_count: The number of parameters that cannot be passed by keyword.
        positional_count: The number of parameters that can be passed by position.
    """

    function_name: str
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional_only_count: int
    positional_count: int
    has_args: bool = False
    has_kwargs: bool = False

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Self:
        """Read the parameters from the signature of `function`."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except TypeError, ValueError:
            raise ArgumentTypeError(f"expected a function, got {describe(function)}", ()) from None
        kinds = [parameter.kind for parameter in parameters]
        positional_only_count = kinds.count(inspect.Parameter.POSITIONAL_ONLY)
        return cls(
            getattr(function, "__name__", type(function).__name__),
            tuple(parameter.name for parameter in parameters),
            tuple(parameter.default for parameter in parameters),
            positional_only_count,
            positional_only_count + kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD),
            inspect.Parameter.VAR_POSITIONAL in kinds,
            inspect.Parameter.VAR_KEYWORD in kinds,
        )

    @property
    def keyword_only(self) -> tuple[str, ...]:
        """The names of the keyword-only parameters."""
        return self.names[self.positional_count + self.has_args : len(self.names) - self.has_kwargs]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the value of each parameter for a call with `args` and `kwargs`."""
        count = min(len(args), self.positional_count)
        values = [*args[:count], *self.defaults[count:]]
        if self.has_args:
            values[self.positional_count] = tuple(args[count:])
        elif count < len(args):
            reason = f"takes {count} positional arguments, but {len(args)} were given"
            raise self._make_error(reason)
        keywords = self.names[self.positional_only_count : self.positional_count]
        keywords += self.keyword_only
        extra_kwargs = {}
        for name, value in kwargs.items():
            if name not in keywords:
                extra_kwargs[name] = value
            elif (index := self.names.index(name)) < count:
                raise self._make_error(f"got multiple values for argument {name!r}")
            else:
                values[index] = value
        if self.has_kwargs:
            values[-1] = extra_kwargs
        elif extra_kwargs:
            name = next(iter(extra_kwargs))
            raise self._make_error(f"got an unexpected keyword argument {describe(name)}")
        for name, value in zip(self.names, values, strict=True):
            if value is REQUIRED:
                raise self._make_error(f"is missing the required argument {name!r}")
        return values

    def call(self, function: Any, values: Sequence[Any], by_position: bool = False) -> Any:
        """Call `function` with bound `values`. With `by_position`, only `**kwargs` keep names."""
        count = self.positional_count
        if count == len(values):
            return function(*values)
        args = [*values[:count], *(values[count] if self.has_args else ())]
        kwargs = dict(zip(self.keyword_only, values[count + self.has_args :], strict=False))
        if by_position:
            args, kwargs = [*args, *kwargs.values()], {}
        return function(*args, **kwargs, **(values[-1] if self.has_kwargs else {}))

    def _make_error(self, reason: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{self.function_name}() {reason}", ())
