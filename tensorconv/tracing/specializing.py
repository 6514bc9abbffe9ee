"""`specialize`: the signature cache in front of a compiler of the user's own."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.errors import ArgumentError, ArgumentTypeError, describe, type_name
from tensorconv.tensors.shapes import TensorSpec
from tensorconv.tracing import purity, results, tokens
from tensorconv.tracing.arguments import ArgumentCopies, ArgumentNode
from tensorconv.tracing.caching import CachedCallable, Call, Record
from tensorconv.tracing.check_list import UncacheableError
from tensorconv.tracing.decorating import make_decorator, read_parameters
from tensorconv.tracing.monitoring import suspend_listener
from tensorconv.tracing.observer import Observer
from tensorconv.tracing.protocols import CachedFunction

type Detail = Literal["shape", "ndim", "dtype"]

_DETAILS = {"shape": tokens.SHAPE, "ndim": tokens.NDIM, "dtype": tokens.DTYPE}


def _is_user_module(compiler_package: str, module_name: object) -> bool:
    """Tell whether a module is in the compiler's package, or else is not installed."""
    if purity.is_trusted_module(module_name) or purity.is_stdlib_module(module_name):
        # A class claims this module if `exec` created it in globals without a name.
        return module_name == "builtins"
    filename = str(getattr(sys.modules.get(str(module_name)), "__file__", None))
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return not is_installed or purity.get_package(module_name) == compiler_package


class Specialized(CachedCallable):
    """A compiler and the kernels that it returned."""

    def __init__(
        self, compiler: Callable[..., Any], dynamic: Iterable[str], on: str, maxsize: int | None
    ) -> None:
        parameters = read_parameters(compiler)
        names = [dynamic] if isinstance(dynamic, str) else list(dynamic)
        for name in names:
            if name not in parameters.names:
                reason = f"{parameters.function_name}() has no parameter {describe(name)}"
                raise ArgumentError(f"dynamic: {reason}", ())
        if not isinstance(on, str) or on not in _DETAILS:
            raise ArgumentError(f"on must be one of {list(_DETAILS)}, got {describe(on)}", ())
        indices = tuple(sorted({parameters.names.index(name) for name in names}))
        super().__init__(
            compiler,
            parameters,
            maxsize,
            tokens.DESCRIBE,
            dynamic_indices=indices,
            detail=_DETAILS[on],
        )
        function = compiler.func if isinstance(compiler, functools.partial) else compiler
        package = purity.get_package(getattr(inspect.unwrap(function), "__module__", None))
        self._is_observed = functools.cache(functools.partial(_is_user_module, package))

    def _handle_miss(self, values: list[Any]) -> Any:
        record = self._get_record(Call(self, values))
        return self._parameters.call(record.target, values, by_position=True)

    def _call_nested(self, values: list[Any]) -> Any:
        """Compile outside the enclosing trace, which then guards the kernel and observes it."""
        key_values = [
            GRAPH.get().get_value(value)
            if index in self._dynamic_indices
            and value.__class__ is not type(value)
            and results.is_traced(value)
            else value
            for index, value in enumerate(values)
        ]
        with suspend_listener() as listener:
            record = self._get_record(call := Call(self, key_values))
        if isinstance(listener, Observer):
            try:
                if not record.entries:
                    raise UncacheableError(f"calls {self!r}, which keeps no kernel")
                listener.builder.add_guard(record.guard.checks, record.suffixes, call.roots)
                listener.builder.add_constant(record.target, f"the kernel of {self!r}")
            except UncacheableError as error:
                listener.fail(error)
        return self._parameters.call(record.target, values, by_position=True)

    def _get_record(self, call: Call) -> Record:
        if (node := call.unkeyed_node) is not None:
            raise ArgumentError(
                f"{self._parameters.function_name}(): {node.label} is a {type_name(node.value)}, "
                "which is unhashable, so the call cannot be cached; pass a tuple, a frozenset or a "
                "dataclass, or register the class as a node",
                node.path,
            )
        with self._build_lock, set_context_var(GRAPH, None):
            for record in self._iterate_records(call):
                if record.accepts_roots(call.roots):
                    self._hit_count += 1
                    return record
            record = self._compile(call)
        self._warn_if_steady()
        return record

    def _compile(self, call: Call) -> Record:
        copies = ArgumentCopies(call.nodes, self._replace_array)
        observer = Observer(self._is_observed, call.roots)
        builder = observer.builder
        try:
            call.start_guard(builder, self._body)
            observer.start()
        except Exception as error:
            observer.fail(error)
        try:
            kernel = self._parameters.call(self._body, copies.values)
        finally:
            observer.stop()
            copies.apply_edits()
        if not callable(kernel):
            reason = f"must return the function to call, got {describe(kernel)}"
            raise ArgumentTypeError(f"{self._parameters.function_name}() {reason}", ())
        if builder.has_unobserved_code:
            # A kernel in Python reads its state anew at each call.
            is_python = type(kernel) is types.FunctionType
            observer.guard_unexecuted_code(kernel.__code__ if is_python else None)
        builder.remove_failing_tests(call.roots)
        call.summaries = [
            s._replace(spec=s.spec and self._reduce_spec(s.spec)) for s in call.summaries
        ]
        self._count_miss(call)
        record = Record(call.summaries, builder, kernel)
        if observer.error is None and not copies.find_edits():
            self._add_record(record, call, builder.pins)
        return record

    def _reduce_spec(self, spec: tokens.ArraySpec) -> tokens.ArraySpec:
        """Return the part of `spec` that is in the key."""
        dtype, dims, device = spec
        if dims is None or self._detail == tokens.DTYPE:
            return dtype, None, device
        return dtype, dims if self._detail == tokens.SHAPE else (None,) * len(dims), device

    def _replace_array(self, node: ArgumentNode) -> Any:
        if node.description.spec is None:
            return node.value
        dtype, dims, device = self._reduce_spec(node.description.spec)
        return TensorSpec(dims, dtype, device=device)


@overload
def specialize[R](
    compiler: Callable[..., Callable[..., R]],
    /,
    *,
    dynamic: Iterable[str] = (),
    on: Detail = "shape",
    maxsize: int | None = 128,
) -> CachedFunction[R]: ...
@overload
def specialize[R](
    *, dynamic: Iterable[str] = (), on: Detail = "shape", maxsize: int | None = 128
) -> Callable[[Callable[..., Callable[..., R]]], CachedFunction[R]]: ...
def specialize(
    compiler: Any = None,
    /,
    *,
    dynamic: Iterable[str] = (),
    on: Detail = "shape",
    maxsize: int | None = 128,
) -> Any:
    """Call `compiler` once for each signature, and the kernel that it returns at every call.

    The compiler receives a `TensorSpec` for each array. Nothing is converted or copied. The result
    has `cache_info`, `cache_clear` and `explain_last_miss`.

    Args:
        compiler: Returns a kernel, which is called with the arguments by position.
        dynamic: The parameters that are keyed by their type alone.
        on: How much of an array's shape is in the key, besides its dtype and its device.
        maxsize: How many kernels to keep, or `None` for all.

    >>> @tc.specialize(dynamic=["alpha"])
    ... def scale(x, alpha):
    ...     print("compiling for", x.shape)
    ...     return lambda x, alpha: alpha * x
    >>> scale(np.ones(2), 2.0), scale(np.ones(2), alpha=3.0)
    compiling for (2,)
    (array([2., 2.]), array([3., 3.]))
    """
    create = functools.partial(Specialized, dynamic=dynamic, on=on, maxsize=maxsize)
    return make_decorator(create) if compiler is None else make_decorator(create)(compiler)
