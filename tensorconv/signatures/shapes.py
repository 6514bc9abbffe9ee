"""Matching input shapes against their specs, and inferring output shapes from the named sizes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.errors import ArgumentValueError, Path, ShapeError
from tensorconv.signatures.attributes import format_argument, make_argument_error
from tensorconv.signatures.specs import ELLIPSIS, WILDCARD, ShapeSpec, Size
from tensorconv.tensors.devices import is_on_gpu
from tensorconv.tensors.shapes import Dims, TensorShape, are_compatible, merge_dims


class ShapedInput(NamedTuple):
    """An input that has a shape spec. The spec of a list applies to each item."""

    name: str
    parameter: int
    is_list: bool
    shape: ShapeSpec


class SizeAttr(NamedTuple):
    """An attr that a shape spec names: the argument `parameter`, or the length of `lists`."""

    name: str
    parameter: int
    lists: tuple[int, ...]


class ShapeSignature:
    """The shape specs of an op. `outputs` has `None` for an output without one."""

    def __init__(
        self,
        api_name: str,
        inputs: tuple[ShapedInput, ...],
        attrs: tuple[SizeAttr, ...],
        outputs: tuple[ShapeSpec | None, ...],
    ) -> None:
        self.api_name, self.inputs, self.attrs, self.outputs = api_name, inputs, attrs, outputs

    def match(self, values: Sequence[Any]) -> tuple[ShapeSpec | None, ...]:
        """Check the converted arguments `values`, and return `outputs` with sizes substituted."""
        shapes: list[tuple[Dims, ...]] = []
        for _, parameter, is_list, _ in self.inputs:
            if type(value := values[parameter]) is np.ndarray:
                shapes.append((value.shape,))
            else:
                items = () if value is None else value if is_list else (value,)
                shapes.append(tuple(map(get_dims, items)))
        attr_values = [
            values[parameter] if parameter >= 0 else max(len(values[i] or ()) for i in lists)
            for _, parameter, lists in self.attrs
        ]
        return _match_shapes(self, tuple(shapes), *attr_values)


def get_dims(value: Any) -> Dims:
    """Return the shape of an array, tensor or shape, without making a trace depend on it."""
    dims: Dims = value.shape if type(value) is np.ndarray or is_on_gpu(value) else value._dims
    return dims


def has_unknown_size(value: Any) -> bool:
    """Return whether the array or tensor `value` has an unknown rank or size."""
    return (dims := get_dims(value)) is None or None in dims


@functools.lru_cache(maxsize=1024)
def _match_shapes(
    signature: ShapeSignature, shapes: tuple[tuple[Dims, ...], ...], *attr_values: Any
) -> tuple[ShapeSpec | None, ...]:
    bindings = _SizeBindings(signature.api_name)
    for attr, value in zip(signature.attrs, attr_values, strict=True):
        bindings.bind_attr(attr.name, value)
    for (name, _, is_list, spec), item_shapes in zip(signature.inputs, shapes, strict=True):
        for index, dims in enumerate(item_shapes):
            bindings.bind_input((name, index) if is_list else (name,), spec, dims)
    return tuple([spec and bindings.substitute(spec) for spec in signature.outputs])


class _SizeBindings:
    """The value of each named size in one call. `None` is an unknown size, and matches any."""

    def __init__(self, api_name: str) -> None:
        self._api_name = api_name
        # Each value is stored with a description of its source, for error messages.
        self._sizes: dict[Size, tuple[int, str]] = {}
        self._variadics: dict[str, tuple[Dims, str]] = {}
        self._ellipses: list[tuple[Dims, Path, str]] = []

    def bind_attr(self, name: str, value: int | TensorShape | None) -> None:
        if isinstance(value, TensorShape):
            self._bind_variadic(name, get_dims(value), (name,), f"the attr {name}")
        elif value is not None:
            if value < 0:
                reason = f"is {value}, but it is a size, so it must be at least 0"
                raise make_argument_error(ArgumentValueError, self._api_name, (name,), reason)
            self._sizes[name] = value, f"the attr {name}"

    def bind_input(self, path: Path, spec: ShapeSpec, dims: Dims) -> None:
        if not spec.accepts(dims):
            reason = f"has shape {dims}, but must have shape {spec}"
            raise make_argument_error(ShapeError, self._api_name, path, reason)
        source = f"{format_argument(path)} of shape {dims}"
        if dims is not None:
            for axis, name in spec.enumerate_sizes():
                if isinstance(name, str) and name != WILDCARD and (size := dims[axis]) is not None:
                    expected, first_source = self._sizes.setdefault(name, (size, source))
                    if size != expected:
                        reason = f"size {name} is {size} in {source}, but {expected}"
                        raise self._make_error(f"{reason} in {first_source}", path)
            dims = dims[len(spec.leading) : len(dims) - len(spec.trailing)]
        if spec.variadic == ELLIPSIS:
            self._ellipses.append((dims, path, source))
        elif spec.variadic is not None and spec.variadic != WILDCARD:
            self._bind_variadic(spec.variadic, dims, path, source)

    def _bind_variadic(self, name: str, dims: Dims, path: Path, source: str) -> None:
        expected, first_source = self._variadics.get(name, (None, source))
        if not are_compatible(dims, expected):
            reason = f"*{name} is {dims} in {source}, but {expected} in {first_source}"
            raise self._make_error(reason, path)
        self._variadics[name] = (
            merge_dims(expected, dims),
            source if expected is None else first_source,
        )

    def substitute(self, spec: ShapeSpec) -> ShapeSpec:
        """Return `spec` with each name that has a known value replaced by that value."""
        leading, trailing = self._get_sizes(spec.leading), self._get_sizes(spec.trailing)
        if spec.variadic is None:
            return ShapeSpec(leading)
        if spec.variadic == ELLIPSIS:
            dims = self._broadcast_ellipses()
        else:
            dims = self._variadics[spec.variadic][0] if spec.variadic in self._variadics else None
        if dims is None:
            return ShapeSpec(leading, ELLIPSIS, trailing)
        sizes = [WILDCARD if size is None else size for size in dims]
        return ShapeSpec((*leading, *sizes, *trailing))

    def _get_sizes(self, sizes: tuple[Size, ...]) -> tuple[Size, ...]:
        return tuple([self._sizes[size][0] if size in self._sizes else size for size in sizes])

    def _broadcast_ellipses(self) -> Dims:
        """Broadcast the axes that `...` matched in the inputs, as a generalized ufunc does."""
        if not self._ellipses or any(dims is None for dims, _, _ in self._ellipses):
            return None
        columns = [
            [(size, path, source) for size in reversed(dims or ())]
            for dims, path, source in self._ellipses
        ]
        result: list[int | None] = []
        for axis in itertools.zip_longest(*columns, fillvalue=(1, (), "")):
            known = [entry for entry in axis if entry[0] not in (1, None)]
            for size, path, source in known:
                if size != known[0][0]:
                    reason = f"the axes '...' of {source} and {known[0][2]} do not broadcast"
                    raise self._make_error(reason, path)
            has_unknown_size = any(size is None for size, _, _ in axis)
            result.append(known[0][0] if known else None if has_unknown_size else 1)
        return tuple(reversed(result))

    def _make_error(self, reason: str, path: Path) -> ShapeError:
        return ShapeError(f"{self._api_name}(): {reason}", path)
