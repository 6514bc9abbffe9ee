"""The static types of cached functions."""

from collections.abc import Callable
from typing import Any, Concatenate, Protocol, Self, overload

from tensorconv.tracing.caching import CacheInfo


class _Statistics(Protocol):
    __name__: str

    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...
    def explain_last_miss(self) -> str | None: ...


class CachedFunction[R](_Statistics, Protocol):
    """The result of `specialize`. It takes arrays where the compiler takes specs."""

    def __call__(self, *args: Any, **kwargs: Any) -> R: ...


class TracedFunction[**P, R](_Statistics, Protocol):
    """The result of `function`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__[**Q](
        self: TracedFunction[Concatenate[Any, Q], R], instance: object, owner: type, /
    ) -> TracedFunction[Q, R]: ...


class NumpyDecorator(Protocol):
    """`function(to="numpy")`, which keeps the return type."""

    def __call__[**P, R](self, body: Callable[P, R], /) -> TracedFunction[P, R]: ...


class TensorDecorator(Protocol):
    """`function(to="tensor")`, whose results hold tensors where the body's hold arrays."""

    def __call__[**P](self, body: Callable[P, Any], /) -> TracedFunction[P, Any]: ...
