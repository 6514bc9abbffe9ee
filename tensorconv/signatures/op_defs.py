"""`OpDef`: the name and specs of an op, and their import from TensorFlow."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tensorconv.errors import SpecError, describe
from tensorconv.signatures.grammar import AttrParser, InputParser
from tensorconv.signatures.literals import lookup_dtype
from tensorconv.signatures.specs import AttrSpec, InputSpec, format_value

type Specs = Mapping[str, str] | Iterable[str]
"""Specs by name, or each as `"name: spec"`."""


class OpDef:
    """The name of an op and its validated specs. It is immutable, hashable and picklable.

    >>> tc.OpDef("Sum", inputs={"terms": "N*T"}, attrs={"N": "int", "T": "{half, float}"}).attrs
    mappingproxy({'N': 'int >= 1', 'T': '{float16, float32}'})
    """

    __slots__ = ("_attrs", "_inputs", "_name", "_outputs")

    def __init__(
        self, name: str, inputs: Specs = (), attrs: Specs = (), outputs: Specs = ()
    ) -> None:
        if not isinstance(name, str) or not name:
            raise SpecError(f"an op needs a name, got {describe(name)}", ())
        self._name = name
        self._attrs: dict[str, AttrSpec] = _parse_specs(attrs, AttrParser, f"{name}: attr")
        input_parser = functools.partial(InputParser, attrs=self._attrs, size_names={})
        output_parser = functools.partial(input_parser, is_output=True)
        self._inputs: dict[str, InputSpec] = _parse_specs(inputs, input_parser, f"{name}: input")
        self._outputs: dict[str, InputSpec] = _parse_specs(
            outputs, output_parser, f"{name}: output"
        )
        for attr_name in self._attrs:
            if attr_name in self._inputs:
                raise SpecError(f"{name}: {attr_name} is both an input and an attr", ())
        for attr_name in get_referenced_attrs([*self._inputs.values(), *self._outputs.values()]):
            attr = self._attrs[attr_name]
            if attr.type != "type" and attr.minimum is None:
                # A list has at least one item by default. Parsing checks the attr's default value.
                label = f"{name}: attr {attr_name}, which is the length of a list"
                self._attrs[attr_name] = AttrParser(str(attr._replace(minimum=1)), label).parse()

    @classmethod
    def from_tensorflow(cls, definition: Any, *, with_outputs: bool = True) -> Self:
        """Read a TensorFlow `OpDef` message, without importing TensorFlow."""
        inputs = {arg.name: _format_arg_def(arg) for arg in definition.input_arg}
        attrs = {attr.name: _format_attr_def(attr) for attr in definition.attr}
        outputs = {arg.name: _format_arg_def(arg) for arg in definition.output_arg}
        return cls(definition.name, inputs, attrs, outputs if with_outputs else ())

    @property
    def name(self) -> str:
        """The name of the op."""
        return self._name

    @property
    def inputs(self) -> Mapping[str, str]:
        """The spec of each input."""
        return _format_specs(self._inputs)

    @property
    def attrs(self) -> Mapping[str, str]:
        """The spec of each attr."""
        return _format_specs(self._attrs)

    @property
    def outputs(self) -> Mapping[str, str]:
        """The spec of each output."""
        return _format_specs(self._outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpDef, (self._name, dict(self.inputs), dict(self.attrs), dict(self.outputs))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other) if isinstance(other, OpDef) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return "OpDef({!r}, inputs={}, attrs={}, outputs={})".format(*self.__reduce__()[1])


def build_sorted_op_def(name: str, inputs: Specs, attrs: Specs) -> OpDef:
    """Return an `OpDef` whose inputs and attrs are sorted by name."""
    op_def = OpDef(name, inputs, attrs)
    op_def._inputs = dict(sorted(op_def._inputs.items()))
    op_def._attrs = dict(sorted(op_def._attrs.items()))
    return op_def


def get_referenced_attrs(specs: Iterable[InputSpec]) -> list[str]:
    """Return the names of the attrs that are a dtype or a list length in `specs`."""
    references = [name for spec in specs for name in (spec.number_attr, spec.element)]
    return [name for name in references if isinstance(name, str)]


def _parse_specs(specs: Specs, parser: Callable[[str, str], Any], label: str) -> dict[str, Any]:
    if isinstance(specs, str) or not isinstance(specs, Iterable):
        raise SpecError(f"{label}s must be a dict of specs, got {describe(specs)}", ())
    parsed_specs = {}
    for name, text in specs.items() if isinstance(specs, Mapping) else map(_split_spec, specs):
        if not isinstance(name, str) or not name.isidentifier() or name in parsed_specs:
            raise SpecError(f"{label} {describe(name)} needs a unique identifier as its name", ())
        parsed_specs[name] = parser(text, f"{label} {name}").parse()
    return parsed_specs


def _split_spec(line: Any) -> tuple[str, str]:
    name, _, text = str(line).partition(":")
    return name.strip(), text.strip()


def _format_specs(specs: Mapping[str, object]) -> Mapping[str, str]:
    return types.MappingProxyType({name: str(spec) for name, spec in specs.items()})


def _format_data_type(message: Any, enum_value: int) -> str:
    values = message.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number
    return str(values[enum_value].name).removeprefix("DT_").lower()


def _format_arg_def(arg: Any) -> str:
    text = arg.type_attr or arg.type_list_attr or _format_data_type(arg, arg.type)
    text = f"{arg.number_attr} * {text}" if arg.number_attr else text
    return f"Ref({text})" if arg.is_ref else text


def _format_attr_values(message: Any, base: str) -> list[str]:
    """Return a literal for each value in an `AttrValue` or a `ListValue` message."""
    field = getattr(message, {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(base, base))
    items = list(field) if hasattr(field, "extend") else [field]
    if base == "type":
        return [_format_data_type(message, item) for item in items]
    if base in ("shape", "tensor"):
        return [f"{{ {item} }}" for item in items]
    return [format_value(item.decode() if base == "string" else item) for item in items]


def _format_attr_def(attr: Any) -> str:
    base: str = attr.type.removeprefix("list(").removesuffix(")")
    is_list, text = base != attr.type, base
    if base == "func":
        return str(attr.type)
    if attr.HasField("allowed_values"):
        allowed = _format_attr_values(attr.allowed_values.list, base)
        text = "{" + ", ".join(allowed) + "}" if allowed else text
    text = f"list({text})" if is_list else text
    text += f" >= {attr.minimum}" if attr.has_minimum else ""
    if not attr.HasField("default_value"):
        return text
    values = _format_attr_values(attr.default_value.list if is_list else attr.default_value, base)
    # A default dtype that NumPy lacks is omitted, as it is from a set.
    if base == "type" and any(isinstance(lookup_dtype(name), str | None) for name in values):
        return text
    return f"{text} = [{', '.join(values)}]" if is_list else f"{text} = {values[0]}"
