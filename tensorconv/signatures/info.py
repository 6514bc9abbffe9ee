"""`APIInfo`: the parameters of an API, analyzed once, and the complete conversion of a call."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from tensorconv.errors import ArgumentValueError, SpecError, describe
from tensorconv.signatures import records
from tensorconv.signatures._binding_py import (
    AttrCheck,
    Checks,
    DtypeCheck,
    InputSlot,
    LengthCheck,
    ShapeCheck,
)
from tensorconv.signatures.attributes import (
    BUILTIN_TYPES,
    check_length,
    convert_attr,
    convert_list,
    make_argument_error,
)
from tensorconv.signatures.inference import DtypeGroup, ValuesByPath
from tensorconv.signatures.op_defs import OpDef, Specs, build_sorted_op_def, get_referenced_attrs
from tensorconv.signatures.parameters import REQUIRED, Parameters
from tensorconv.signatures.shapes import ShapedInput, ShapeSignature, SizeAttr
from tensorconv.signatures.specs import NO_DEFAULT, WILDCARD, format_dtype
from tensorconv.tensors.conversion import convert_to_tensor

REGISTERED_OPS: dict[str, Any] = {}
"""The `Op` of each name that was passed to `register_op`."""

_DEBUG_FIELDS = (
    "param_names defaults_tuple attributes inputs inputs_with_fixed_dtype inputs_with_type_attrs "
    "inputs_with_type_list_attrs inputs_with_number_attrs inferred_type_attrs "
    "inferred_type_list_attrs inferred_length_attrs"
)


class APIInfo:
    """The parameters of an API, and how each call converts them. Use a `from_` method.

    Attributes:
        api_name: The name in error messages.
        param_names: The parameters. An attr that is not among them is inferred.
        defaults_tuple: The defaults of the last parameters.

    >>> info = tc.APIInfo.from_specs("add", {"x": "T", "y": "T"}, {"T": "type"}, ["x", "y"])
    >>> info.convert(6, 0.5)
    ([EagerTensor(6., dtype=float64), EagerTensor(0.5, dtype=float64)], {'T': dtype('float64')})
    """

    def __init__(
        self, op_def: OpDef, parameters: Parameters, unchecked_names: Iterable[str] = ("name",)
    ) -> None:
        self.op_def, self.api_name, self.param_names = op_def, op_def.name, parameters.names
        trailing_defaults = itertools.takewhile(
            lambda default: default is not REQUIRED, reversed(parameters.defaults)
        )
        self.defaults_tuple = tuple(trailing_defaults)[::-1]
        self._attrs = op_def._attrs
        self._indices = {name: index for index, name in enumerate(parameters.names)}
        self._check_parameters(unchecked_names)
        defaults = tuple(
            _get_spec_default(op_def, name, REQUIRED) if default is REQUIRED else default
            for name, default in zip(parameters.names, parameters.defaults, strict=True)
        )
        self._parameters = parameters._replace(defaults=defaults)
        self._build_records()
        self._shapes = self._build_shape_signature()
        self._checks = self._build_checks()
        for check in self._checks.attrs:
            if (default := defaults[check.parameter]) is not REQUIRED:
                try:
                    check.convert(default)
                except (TypeError, ValueError) as error:
                    raise SpecError(f"{error}, as its default", ()) from None

    @classmethod
    def from_specs(
        cls,
        api_name: str,
        inputs: Specs,
        attrs: Specs,
        param_names: Sequence[str],
        defaults: Sequence[Any] = (),
    ) -> Self:
        """Build an `APIInfo` from specs. Its records list inputs and attrs sorted by name.

        >>> tc.APIInfo.from_specs("scale", {"x": "float32[n]"}, {"k": "int"}, ["x", "k"], [2])
        <APIInfo scale(x, k)>
        """
        return cls.from_op_def(build_sorted_op_def(api_name, inputs, attrs), param_names, defaults)

    @classmethod
    def from_op_def(
        cls, op_def: Any, param_names: Sequence[str] | None = None, defaults: Sequence[Any] = ()
    ) -> Self:
        """Build an `APIInfo` from an `OpDef`, or from TensorFlow's message of that name.

        >>> tc.APIInfo.from_op_def(tc.OpDef("Sum", {"x": "T"}, {"T": "type", "axis": "int?"}))
        <APIInfo Sum(x, axis, name)>
        """
        if not isinstance(op_def, OpDef):
            if not hasattr(op_def, "input_arg"):
                raise SpecError(f"expected an OpDef, got {describe(op_def)}", ())
            op_def = _import_op_def(op_def)
        if param_names is None:
            param_names, op_defaults = _get_op_parameters(op_def)
            defaults = defaults or op_defaults
        if isinstance(param_names, str) or not all(type(name) is str for name in param_names):
            raise SpecError(f"param_names must be a list of names, got {describe(param_names)}", ())
        names = tuple(map(sys.intern, param_names))
        if len(set(names)) < len(names):
            raise SpecError(f"{op_def.name}: param_names has duplicates: {list(names)}", ())
        if len(defaults) > len(names):
            raise SpecError(f"{op_def.name}: defaults has more items than param_names", ())
        all_defaults = (*[REQUIRED] * (len(names) - len(defaults)), *defaults)
        return cls(op_def, Parameters(op_def.name, names, all_defaults, 0, len(names)))

    @classmethod
    def from_registered_op(cls, op_name: str) -> Self:
        """Build the `APIInfo` of an op that was passed to `register_op`.

        >>> _ = tc.register_op("Negate", np.negative, {"x": "int64"}, outputs={"y": "int64"})
        >>> tc.APIInfo.from_registered_op("Negate")
        <APIInfo Negate(x, name)>
        """
        if op_name not in REGISTERED_OPS:
            raise ArgumentValueError(f"no op is registered as {describe(op_name)}", ())
        return cls.from_op_def(REGISTERED_OPS[op_name].op_def)

    def _check_parameters(self, unchecked_names: Iterable[str]) -> None:
        inputs, indices = self.op_def._inputs, self._indices
        declared = {*inputs, *self._attrs, *unchecked_names}
        determined = {*indices, *get_referenced_attrs(inputs.values())}
        for names, valid_names, template in (
            (indices, declared, "the parameter {} has no spec"),
            (inputs, indices, "the input {} is not a parameter"),
            (self._attrs, determined, "the attr {} is not a parameter, and no input determines it"),
        ):
            for name in names:
                if name not in valid_names:
                    raise SpecError(f"{self.api_name}: {template.format(name)}", ())

    def _build_records(self) -> None:
        attrs, indices = self._attrs, self._indices
        specs = {indices[name]: spec for name, spec in self.op_def._inputs.items()}
        type_attrs = {i: spec.element for i, spec in specs.items() if isinstance(spec.element, str)}
        self._slots = slots = {
            i: InputSlot(
                i,
                bool(spec.number_attr) or (i in type_attrs and attrs[type_attrs[i]].is_list),
                spec.is_optional,
            )
            for i, spec in specs.items()
        }
        inferred = {
            kind: tuple(n for n, attr in attrs.items() if attr.type == kind and n not in indices)
            for kind in ("type", "list(type)", "int")
        }
        get_default = functools.partial(_get_spec_default, self.op_def)

        def find_inputs(name: str, is_list: bool) -> tuple[int, ...]:
            return tuple(
                i for i, n in type_attrs.items() if (n, slots[i].is_list) == (name, is_list)
            )

        self.inferred_type_attrs = inferred["type"]
        self.inferred_type_list_attrs = inferred["list(type)"]
        self.inferred_length_attrs = inferred["int"]
        self.attributes = tuple(
            records.Attribute(name, attr.type, indices[name], -1)
            if name in indices
            else records.Attribute(name, attr.type, -1, inferred[attr.type].index(name))
            for name, attr in attrs.items()
        )
        self.inputs = tuple(records.Input(i, slot.is_list) for i, slot in slots.items())
        self.inputs_with_fixed_dtype = tuple(
            records.InputWithFixedDtype(spec.element, i, slots[i].is_list)
            for i, spec in specs.items()
            if not isinstance(spec.element, str)
        )
        self.inputs_with_type_attrs = tuple(
            records.InputsWithTypeAttr(
                name,
                get_default(name),
                attr.allowed,
                find_inputs(name, False),
                find_inputs(name, True),
            )
            for name, attr in attrs.items()
            if attr.type == "type"
        )
        self.inputs_with_type_list_attrs = tuple(
            records.InputsWithTypeListAttr(
                name, get_default(name) or (), attr.allowed, find_inputs(name, True)
            )
            for name, attr in attrs.items()
            if attr.type == "list(type)"
        )
        self.inputs_with_number_attrs = tuple(
            records.InputsWithNumberAttr(name, get_default(name), lists)
            for name in attrs
            if (lists := tuple(i for i, spec in specs.items() if spec.number_attr == name))
        )

    def _build_shape_signature(self) -> ShapeSignature | None:
        inputs = tuple(
            ShapedInput(name, index, self._slots[index].is_list, shape)
            for name, index in self._indices.items()
            if index in self._slots and (shape := self.op_def._inputs[name].shape)
        )
        outputs = tuple(spec.shape for spec in self.op_def._outputs.values())
        shapes = [shape for shape in (*[item.shape for item in inputs], *outputs) if shape]
        names = {name for s in shapes for name in (*s.leading, s.variadic, *s.trailing)}
        lists = {name: indices for name, _, indices in self.inputs_with_number_attrs}
        attrs = tuple(
            SizeAttr(name, self._indices.get(name, -1), lists.get(name, ()))
            for name in self._attrs
            if name in names - {WILDCARD}
        )
        return ShapeSignature(self.api_name, inputs, attrs, outputs) if shapes else None

    def _build_checks(self) -> Checks:
        def get_slots(*indices: int) -> tuple[InputSlot, ...]:
            return tuple(self._slots[index] for index in indices)

        attrs = tuple(
            AttrCheck(
                self._indices[name],
                spec.is_optional,
                BUILTIN_TYPES.get(spec.type),
                spec.minimum,
                frozenset(spec.allowed) or None,
                functools.partial(convert_attr, spec, self.api_name, name),
            )
            for name, spec in self._attrs.items()
            if name in self._indices
        )
        lengths = tuple(
            LengthCheck(
                get_slots(*lists),
                self._indices.get(name, -1),
                min(max(self._attrs[name].minimum or 0, 0), sys.maxsize),
            )
            for name, _, lists in self.inputs_with_number_attrs
        )
        dtypes = [DtypeCheck(get_slots(i), dtype) for dtype, i, _ in self.inputs_with_fixed_dtype]
        dtypes += [
            DtypeCheck(
                get_slots(*arrays, *lists), None, self._indices.get(name, -1), default, allowed
            )
            for name, default, allowed, arrays, lists in self.inputs_with_type_attrs
            if arrays or lists
        ]
        shapes = ShapeCheck(self._shapes) if self._shapes else None
        has_type_lists = any(item.tensor_list_params for item in self.inputs_with_type_list_attrs)
        return Checks(attrs, lengths, tuple(dtypes), shapes, not has_type_lists)

    def debug_info(self) -> str:
        """Return every record as text.

        >>> info = tc.APIInfo.from_specs("f", {"x": "int32"}, {}, ["x"])
        >>> info.debug_info().splitlines()[:2]
        ['APIInfo for f', "  param_names: ('x',)"]
        """
        lines = [f"APIInfo for {self.api_name}"]
        for name in _DEBUG_FIELDS.split():
            value = getattr(self, name)
            if value and hasattr(value[0], "_fields") and name != "defaults_tuple":
                lines += [f"  {name}:", *[f"    {record}" for record in value]]
            else:
                lines.append(f"  {name}: {value}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<APIInfo {self.api_name}({', '.join(self.param_names)})>"

    def convert(self, /, *args: Any, **kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """Bind and convert a call. Return the arguments, inputs as tensors, and inferred attrs.

        An inferred dtype is `None` if it has no default and all its inputs are omitted.

        >>> tc.APIInfo.from_specs("f", {"x": "T", "y": "T?"}, {"T": "type"}, ["x", "y"]).convert(1)
        ([EagerTensor(1, dtype=int64), None], {'T': dtype('int64')})
        """
        values = self._bind_arguments(args, kwargs)
        inferred = self._convert_inputs(values)
        self._map_inputs(convert_to_tensor, values)
        return values, inferred

    def _bind_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return the value of each parameter, with the attrs converted."""
        values = self._parameters.bind(args, kwargs)
        for check in self._checks.attrs:
            check.apply(values)
        return values

    def _flatten_inputs(self, values: list[Any]) -> list[Any]:
        """Return every array or tensor among the converted inputs in `values`."""
        return [
            item
            for index, is_list in self.inputs
            if values[index] is not None
            for item in (values[index] if is_list else [values[index]])
        ]

    def _map_inputs(self, function: Callable[[Any], Any], values: list[Any]) -> None:
        """Replace each item of `_flatten_inputs(values)` with `function(item)`, in place."""
        for index, is_list in self.inputs:
            if (value := values[index]) is not None:
                values[index] = list(map(function, value)) if is_list else function(value)

    def _convert_inputs(self, values: list[Any]) -> dict[str, Any]:
        """Convert and check the inputs in place, and return the inferred attrs.

        A tensor stays a tensor, and other data becomes an ndarray.
        """
        names = self.param_names
        inferred: dict[str, Any] = {}
        omitted = {i for i, slot in self._slots.items() if slot.is_optional and values[i] is None}

        def drop_omitted(*indices: int) -> list[int]:
            return [index for index in indices if index not in omitted]

        for index, is_list in self.inputs:
            if is_list and index not in omitted:
                values[index] = convert_list(values[index], self.api_name, names[index])
        for name, _, lists in self.inputs_with_number_attrs:
            inferred[name] = self._infer_length(name, drop_omitted(*lists), values)
        for dtype, index, _ in self.inputs_with_fixed_dtype:
            group = self._build_group(drop_omitted(index), values)
            self._store(group.convert_to(dtype, f"it must be {format_dtype(dtype)}"), values)
        for name, default, _, arrays, lists in self.inputs_with_type_attrs:
            inferred[name] = default
            if indices := drop_omitted(*arrays, *lists):
                group, explicit = self._build_group(indices, values), self._get_attr(name, values)
                inferred[name] = self._convert_group(name, group, explicit, default, values)
        for name, defaults, _, lists in self.inputs_with_type_list_attrs:
            indices, explicit = drop_omitted(*lists), self._get_attr(name, values)
            inferred[name] = [
                self._convert_group(
                    name,
                    DtypeGroup(self.api_name, {(names[i], item): values[i][item] for i in indices}),
                    None if explicit is None else explicit[item],
                    defaults[item] if item < len(defaults) else None,
                    values,
                )
                for item in range(self._infer_length(name, indices, values))
            ]
        if self._shapes is not None:
            self._shapes.match(values)
        return {name: inferred[name] for name in self._attrs if name not in self._indices}

    def _get_attr(self, name: str, values: list[Any]) -> Any:
        """Return the argument for the attr `name`, or `None` if it is not a parameter."""
        return values[self._indices[name]] if name in self._indices else None

    def _build_group(self, indices: Sequence[int], values: list[Any]) -> DtypeGroup:
        members: ValuesByPath = {}
        for index in indices:
            name = self.param_names[index]
            if self._slots[index].is_list:
                members |= {(name, item): value for item, value in enumerate(values[index])}
            else:
                members[name,] = values[index]
        return DtypeGroup(self.api_name, members)

    def _convert_group(
        self, name: str, group: DtypeGroup, dtype: Any, default: Any, values: list[Any]
    ) -> Any:
        """Convert `group` to `dtype`, or infer that if it is `None`, and return the dtype."""
        if dtype is None:
            dtype, results = group.infer_dtype(name, self._attrs[name].allowed, default)
        else:
            results = group.convert_to(dtype, f"{name} is {format_dtype(dtype)}")
        self._store(results, values)
        return dtype

    def _store(self, results: ValuesByPath, values: list[Any]) -> None:
        for (name, *item), result in results.items():
            if item:
                values[self._indices[name]][item[0]] = result
            else:
                values[self._indices[name]] = result

    def _infer_length(self, name: str, lists: Sequence[int], values: list[Any]) -> int:
        """Return the length that the inputs at `lists` share, which is 0 if there are none."""
        if not lists:
            return 0
        lengths = sorted((self.param_names[index], len(values[index])) for index in lists)
        first_name, expected = lengths[0]
        source = f"{first_name} has {expected}"
        if (explicit := self._get_attr(name, values)) is not None:
            expected = explicit if isinstance(explicit, int) else len(explicit)
            source = f"{name} asks for {expected}"
        for list_name, length in lengths:
            if length != expected:
                reason = f"has {length} items, but {source}"
                raise make_argument_error(ArgumentValueError, self.api_name, (list_name,), reason)
        check_length(self.api_name, first_name, expected, self._attrs[name].minimum)
        return expected


def _get_spec_default(op_def: OpDef, name: str, missing: Any = None) -> Any:
    """Return the default that the spec of `name` implies, or `missing`."""
    if name in op_def._inputs:
        return None if op_def._inputs[name].is_optional else missing
    default = op_def._attrs[name].default if name in op_def._attrs else NO_DEFAULT
    return missing if default is NO_DEFAULT else default


def _import_op_def(definition: Any) -> OpDef:
    try:
        return OpDef.from_tensorflow(definition)
    except SpecError:
        pass  # A call can be checked even if an output has a dtype that NumPy lacks.
    return OpDef.from_tensorflow(definition, with_outputs=False)


def _get_op_parameters(op_def: OpDef) -> tuple[list[str], list[Any]]:
    """Return the parameter names of an op, and the defaults of the last ones."""
    inferred = get_referenced_attrs(op_def._inputs.values())
    attrs = {name: attr.default for name, attr in op_def._attrs.items() if name not in inferred}
    defaults = {name: default for name, default in attrs.items() if default is not NO_DEFAULT}
    names = [*op_def._inputs, *[name for name in attrs if name not in defaults], *defaults]
    if "name" in names:
        return names, [*defaults.values()]
    return [*names, "name"], [*defaults.values(), op_def.name]
