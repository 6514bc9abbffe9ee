"""`api`: a function whose arguments are converted and checked before it runs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, Self, cast, overload

from tensorconv.errors import SpecError
from tensorconv.signatures import _binding
from tensorconv.signatures.info import APIInfo
from tensorconv.signatures.kernel_inputs import get_input_device, prepare_kernel_input
from tensorconv.signatures.op_defs import Specs, build_sorted_op_def
from tensorconv.signatures.parameters import Parameters
from tensorconv.signatures.shapes import ShapeSignature, get_dims, has_unknown_size
from tensorconv.tensors import devices
from tensorconv.tensors.graphs import OWNED, VIEW, VIEWED, SymbolicTensor
from tensorconv.tensors.shapes import make_shape


class CheckedFunction[**P, R](Protocol):
    """The static type of a function that `api` decorated."""

    info: APIInfo
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: None, owner: type, /) -> Self: ...
        @overload
        def __get__[**Q, S](
            self: CheckedFunction[Concatenate[Any, Q], S], instance: object, owner: type, /
        ) -> CheckedFunction[Q, S]: ...


class ApiFunction(_binding.ArgumentChecker):
    """A function, wrapped in the checks of its specs."""

    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], inputs: Specs, attrs: Specs) -> None:
        parameters = Parameters.from_function(function)
        op_def = build_sorted_op_def(parameters.function_name, inputs, attrs)
        if parameters.has_args or parameters.has_kwargs:
            raise SpecError(f"{op_def.name}: *args and **kwargs cannot have specs; take a list", ())
        receiver = {"self", "cls"}.intersection(parameters.names[:1])
        functools.update_wrapper(self, function)
        self.info = info = APIInfo(op_def, parameters, {"name", *receiver})
        fallback = functools.partial(_convert_and_call, info, function)
        super().__init__(info._parameters, info._checks, function, fallback)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<api {self.info.api_name}>"


def _convert_and_call(info: APIInfo, function: Callable[..., Any], values: list[Any]) -> Any:
    """Convert any inputs in `values`, and call `function` with their device current."""
    info._convert_inputs(values)
    inputs = info._flatten_inputs(values)
    device = get_input_device(info.api_name, inputs)
    if info._shapes is not None and any(map(has_unknown_size, inputs)):
        _record_shape_check(info, info._shapes, values)
    info._map_inputs(functools.partial(prepare_kernel_input, device=device), values)
    with devices.use_device(device):
        return info._parameters.call(function, values)


def _record_shape_check(info: APIInfo, signature: ShapeSignature, values: list[Any]) -> None:
    """Pass the symbolic inputs through an identity op, which checks their shapes at run time."""
    tensors = [item for item in info._flatten_inputs(values) if isinstance(item, SymbolicTensor)]
    # The op outlives this call, so it keeps only shapes and size attrs. `...` marks a tensor.
    parameters = {*info._slots, *[attr.parameter for attr in signature.attrs]}
    template = [value if index in parameters else None for index, value in enumerate(values)]
    info._map_inputs(
        lambda item: ... if isinstance(item, SymbolicTensor) else make_shape(get_dims(item)),
        template,
    )

    def check_shapes(*arrays: Any) -> Any:
        runtime_values, iterator = [*template], iter(arrays)
        info._map_inputs(lambda item: next(iterator) if item is ... else item, runtime_values)
        signature.match(runtime_values)
        return arrays[0] if len(arrays) == 1 else list(arrays)

    output_types = [(get_dims(tensor), tensor.dtype, VIEW) for tensor in tensors]
    operation = tensors[0].graph._add_operation(
        "check_shapes", check_shapes, tensors, {}, output_types, has_effect=True
    )
    for tensor, output in zip(tensors, operation.outputs, strict=True):
        output._is_borrowed = tensor._is_borrowed
        tensor._form = VIEWED if tensor._form == OWNED else tensor._form
    outputs = iter(operation.outputs)
    info._map_inputs(lambda v: next(outputs) if isinstance(v, SymbolicTensor) else v, values)


def api[**P, R](
    inputs: Specs = (), attrs: Specs = ()
) -> Callable[[Callable[P, R]], CheckedFunction[P, R]]:
    """Declare the parameters of a function, so that each call converts and checks its arguments.

    The inputs arrive as ndarrays, or as symbolic tensors in a trace. Every parameter but `self`,
    `cls` and `name` needs a spec. The decorated function has its `APIInfo` as `info`.

    Args:
        inputs: For each array a dtype (`"int32"`), the name of a type attr (`"T"`), or a list of
            either with an int attr for its length (`"N * T"`). A shape (`"T[n, 3]"`) may follow,
            and a final `?` allows `None`.
        attrs: For each other parameter, and each dtype or length that the inputs name: `int`,
            `float`, `bool`, `string`, `type`, `shape`, `tensor`, a set (`"{float32, int32}"`,
            `"{'a', 'b'}"`), `list(...)` of one of those, or `any`. A `?` that allows `None`, a
            bound (`>= 1`) and a default (`= 2`) may follow.

    >>> @tc.api(
    ...     inputs={"x": "T[..., k]", "weights": "T[k, m]", "bias": "T[m]?"},
    ...     attrs={"T": "{float32, float64} = float32"},
    ... )
    ... def dense(x, weights, bias=None):
    ...     return x @ weights if bias is None else x @ weights + bias
    >>> dense([1, 2], [[0.5], [1]])
    array([2.5], dtype=float32)
    """
    if callable(inputs):
        raise SpecError("api needs specs: write @tc.api(inputs=..., attrs=...)", ())

    def decorate(function: Callable[P, R]) -> CheckedFunction[P, R]:
        return cast("CheckedFunction[P, R]", ApiFunction(function, inputs, attrs))

    return decorate
