"""An `input_signature`: the specs to which the arguments of a function are converted."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tensorconv.conversion import asarray
from tensorconv.errors import ArgumentError, ConversionError, Path, describe, format_path
from tensorconv.nest import _diagnostics, _treedef
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._comparison import Mismatch, SameStructure
from tensorconv.nest._handlers import COMPOSITES, RECORDS, TEMPLATES
from tensorconv.signatures.parameters import REQUIRED, Parameters
from tensorconv.tensors import devices
from tensorconv.tensors.conversion import convert_to_tensor, find_operands, relocate_error
from tensorconv.tensors.indexing import get_dims
from tensorconv.tensors.shapes import Dims, TensorSpec, are_compatible
from tensorconv.tracing.arguments import ArgumentNode


def _is_spec(value: object) -> bool:
    return isinstance(value, TensorSpec)


def _get_default(value: Any) -> Any:
    """Return the value of a parameter without a spec. Only `**kwargs` can lack a default."""
    return {} if value is REQUIRED else value


class InputSignature:
    """The specs of the first parameters, after `self`. The others keep their defaults."""

    def __init__(self, parameters: Parameters, specs: Any) -> None:
        self._parameters = parameters
        names, name = parameters.names, parameters.function_name
        self._start = int(names[:1] in (("self",), ("cls",)))
        if not isinstance(specs, list | tuple):
            raise ArgumentError(f"input_signature must be a list, got {describe(specs)}", ())
        capacity = parameters.positional_count - self._start
        self._specs = (
            [*specs[:capacity], tuple(specs[capacity:])] if parameters.has_args else [*specs]
        )
        if len(specs) > capacity and not parameters.has_args:
            raise ArgumentError(
                f"{name}() takes {capacity} arguments, but has {len(specs)} specs", ()
            )
        self._end = self._start + len(self._specs)
        for index in range(self._end, len(names) - parameters.has_kwargs):
            if parameters.defaults[index] is REQUIRED:
                raise ArgumentError(f"{name}(): {names[index]} has no spec and no default", ())
        self._flat_specs = list(map(_flatten_spec, names[self._start :], self._specs, strict=False))
        for leaves, _, _ in self._flat_specs:
            for leaf in leaves:
                if not _is_spec(leaf):
                    raise ArgumentError(
                        f"input_signature holds {describe(leaf)}, which is not a TensorSpec", ()
                    )

    def bind_specs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Parameters
    ) -> list[Any]:
        """Return the specs as the value of each parameter, after checking any other arguments."""
        if kwargs or len(args) > self._start:
            self.convert_values(parameters.bind(args, kwargs), parameters)
        rest = [_get_default(value) for value in parameters.defaults[self._end :]]
        return [*args[: self._start], *self._specs, *rest]

    def list_shapes(self, nodes: Sequence[ArgumentNode]) -> list[Dims]:
        """Return the shape to trace for each array of a converted call."""
        dims_by_path = {
            path: spec.shape._dims
            for specs, _, paths in self._flat_specs
            for path, spec in zip(paths, specs, strict=True)
        }
        return [
            dims_by_path.get(node.path, node.description.spec[1])
            for node in nodes
            if node.description.spec
        ]

    def convert_values(self, values: list[Any], parameters: Parameters) -> list[Any]:
        """Return the arguments as the specs describe them, or raise."""
        values = values.copy()
        for index, (specs, treedef, paths) in enumerate(self._flat_specs, self._start):
            matched = _treedef.flatten_up_to(treedef, values[index], COMPOSITES, _MATCHER)
            if isinstance(matched, Mismatch):
                path = (
                    parameters.names[index],
                    *_diagnostics.get_node_path(_treedef.get_nodes(treedef), matched.index),
                )
                raise self._make_error(
                    path, f"does not have the structure of its spec. {matched.reason}"
                )
            values[index] = treedef.unflatten(
                list(map(self._convert_leaf, paths, specs, matched, strict=True))
            )
        for index in range(self._end, len(values)):
            value, default = values[index], _get_default(parameters.defaults[index])
            if type(value) is not type(default) or not are_equal(value, default):
                raise self._make_error(
                    (parameters.names[index],), "has no spec, so it keeps its default"
                )
        return values

    def _convert_leaf(self, path: Path, spec: TensorSpec, value: Any) -> Any:
        if _is_spec(value):
            if value.dtype != spec.dtype:
                raise self._make_error(
                    path, f"has dtype {value.dtype}, but its spec has {spec.dtype}"
                )
        else:
            is_data = not find_operands([value]) and devices.get_device(value) == devices.HOST
            try:
                value = (asarray if is_data else convert_to_tensor)(value, spec.dtype)
            except ConversionError as error:
                raise relocate_error(error, self._parameters.function_name, path) from None
        dims = value.shape._dims if _is_spec(value) else get_dims(value)
        if not are_compatible(spec.shape._dims, dims):
            raise self._make_error(path, f"has shape {dims}, but its spec has {spec.shape}")
        return value

    def _make_error(self, path: Path, reason: str) -> ArgumentError:
        label = format_path(path[1:], path[0])
        return ArgumentError(f"{self._parameters.function_name}(): {label} {reason}", path)


_MATCHER = SameStructure(True, COMPOSITES)


def _flatten_spec(name: str, spec: Any) -> tuple[list[Any], _treedef.TreeDefBase, list[Path]]:
    # In a record, a list of specs would be a leaf.
    records = RECORDS if dataclasses.is_dataclass(spec) else 0
    specs, treedef = _treedef.flatten_structure(
        _treedef.TreeDefBase, spec, COMPOSITES | TEMPLATES | records, None
    )
    return specs, treedef, [(name, *path) for path in _treedef.get_leaf_paths(treedef)]
