"""Reading the callable that `function` or `specialize` decorates."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorconv.signatures import _binding
from tensorconv.signatures.parameters import Parameters

_VARIADIC_KINDS = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_VARIADIC_SIGNATURE = inspect.signature(lambda *args, **kwargs: None)


def make_decorator(create: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a decorator that calls `create`, and also accepts a static or a class method."""

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(create(function.__func__))
        return create(function)

    return decorate


def read_parameters(function: Any, needs_names: bool = True) -> Parameters:
    """Return the parameters to which the arguments of a call of `function` are bound.

    Without `needs_names`, a user's wrapper with only `*args` and `**kwargs` keeps those, since it
    may depend on how the arguments are passed.
    """
    if isinstance(function, np.ufunc):  # It rejects the defaults that its signature shows.
        return _convert_signature(function, _VARIADIC_SIGNATURE)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except TypeError, ValueError:
        return Parameters.from_function(function)
    kinds = tuple(parameter.kind for parameter in signature.parameters.values())
    is_unwrapped = needs_names or isinstance(function, _binding.FunctionWrapper)
    if is_unwrapped and kinds in (_VARIADIC_KINDS, _VARIADIC_KINDS[:1]):
        return Parameters.from_function(function)  # Those of the wrapped function.
    return _convert_signature(function, signature)


def _convert_signature(function: Any, signature: inspect.Signature) -> Parameters:
    def placeholder() -> None: ...

    placeholder.__name__ = getattr(function, "__name__", type(function).__name__)
    vars(placeholder)["__signature__"] = signature
    return Parameters.from_function(placeholder)
