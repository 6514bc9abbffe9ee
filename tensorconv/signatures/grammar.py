"""The parser of specs: the grammar of TensorFlow's op definitions, with shapes and `?`."""

import sys
from collections.abc import Mapping
from typing import Any

from tensorconv.conversion.dtypes import MAX_RANK, DType
from tensorconv.errors import TensorconvError
from tensorconv.signatures.attributes import convert_attr
from tensorconv.signatures.literals import DTYPES, TENSORFLOW_ONLY, LiteralParser, lookup_dtype
from tensorconv.signatures.specs import ELLIPSIS, WILDCARD, AttrSpec, InputSpec, ShapeSpec, Size

_REAL_DTYPES = [name for name, dtype in DTYPES.items() if dtype.kind in "iuf"] + ["bfloat16"]
_DTYPE_FAMILIES = {
    **dict.fromkeys(["realnumbertype", "realnumerictype"], _REAL_DTYPES),
    **dict.fromkeys(["numbertype", "numerictype"], (*_REAL_DTYPES, "complex64", "complex128")),
}
_BASE_TYPES = ("string", "int", "float", "bool", "type", "shape", "tensor", "any")


class AttrParser(LiteralParser):
    """Parses `type ["?"] [">=" minimum] ["=" default]`."""

    def parse(self) -> AttrSpec:
        """Parse the complete text."""
        if is_list := self.accept("list"):
            self.expect("(")
        base, allowed = self._parse_base_type()
        if is_list:
            self.expect(")")
        spec = AttrSpec(base, is_list, allowed)
        if self.accept("?"):
            spec = spec._replace(is_optional=True, default=None)
        if self.accept(">="):
            if base != "int" and not is_list:
                self.raise_error("only an int or a list can have a bound")
            spec = spec._replace(minimum=(minimum := self.parse_int()))
            if is_list and minimum < 0:
                self.raise_error("a length cannot be negative")
        if self.accept("="):
            spec = spec._replace(default=self._parse_default(spec))
        self.consume("end", "the end")
        return spec

    def _parse_base_type(self) -> tuple[str, tuple[Any, ...]]:
        """Return the base type and its allowed values."""
        start = self.position
        if self.accept("{"):
            if self.peek("string"):
                return "string", tuple(dict.fromkeys(self.parse_items(self.parse_string, "}")))
            families = self.parse_items(self._parse_dtype_family, "}")
            members = [member for family in families for member in family]
        elif self.peek() in _BASE_TYPES:
            return self.consume(), ()
        elif self.peek() in _DTYPE_FAMILIES or TENSORFLOW_ONLY.fullmatch(self.peek()):
            members = self._parse_dtype_family()
        else:
            self.raise_unexpected(f"one of {', '.join(_BASE_TYPES)}, a dtype family or a set")
        dtypes = tuple(dict.fromkeys(member for member in members if not isinstance(member, str)))
        if not dtypes:
            self.raise_error(members[0] if members else "a set cannot be empty", start)
        return "type", dtypes

    def _parse_dtype_family(self) -> list[Any]:
        """Return the result of `lookup_dtype` for a dtype, or for each member of a family."""
        name = self.consume("name", "a dtype or a dtype family")
        members = [lookup_dtype(member) for member in _DTYPE_FAMILIES.get(name, [name])]
        if members[0] is None:
            self.raise_error(f"{name} is not a dtype")
        return members

    def _parse_default(self, spec: AttrSpec) -> Any:
        start = self.position
        if self.accept("None"):
            if not spec.is_optional:
                self.raise_error("the default can be None only if the type ends with '?'")
            return None
        if spec.base == "any":
            self.raise_error("an attr of type any cannot have a default", start)
        parse_literal = getattr(self, f"parse_{spec.base}")
        if spec.is_list:
            self.expect("[")
        value = self.parse_items(parse_literal, "]") if spec.is_list else parse_literal()
        try:
            value = convert_attr(spec, "", "the default", value)
        except TensorconvError as error:
            self.raise_error(str(error), start)
        return tuple(value) if spec.is_list else value


class InputParser(LiteralParser):
    """Parses `[length "*"] dtype [shape] ["?"]`, and checks each name that it refers to.

    Args:
        attrs: The attrs of the op.
        size_names: Whether each size name of the op is variadic. An input adds its names.
        is_output: Whether the spec is that of an output.
    """

    def __init__(
        self,
        text: str,
        label: str,
        attrs: Mapping[str, AttrSpec],
        size_names: dict[str, bool],
        is_output: bool = False,
    ) -> None:
        super().__init__(text, label)
        self._attrs, self._size_names, self._is_output = attrs, size_names, is_output

    def parse(self) -> InputSpec:
        """Parse the complete text."""
        number_attr = None
        if self.peek("name") and self.tokens[1].text == "*":
            if lookup_dtype(number_attr := self.consume()) is not None:
                self.raise_error("the length of a list must be an int attr, not a dtype")
            self._check_attr(number_attr, ("int",))
            self.expect("*")
        element = self._parse_element(("type",) if number_attr else ("type", "list(type)"))
        is_optional = self._accept_optional()
        shape = self._parse_shape_spec() if self.accept("[") else None
        is_optional = is_optional or self._accept_optional()
        self.consume("end", "the end")
        return InputSpec(element, number_attr, shape, is_optional)

    def _accept_optional(self) -> bool:
        is_optional = self.accept("?")
        if is_optional and self._is_output:
            self.raise_error("an output cannot be optional")
        return is_optional

    def _parse_element(self, attr_types: tuple[str, ...]) -> DType | str:
        name = self.consume("name", "a dtype or an attr")
        if isinstance(dtype := lookup_dtype(name), str):
            self.raise_error(dtype)
        if dtype is not None:
            return dtype
        self._check_attr(name, attr_types)
        return name

    def _check_attr(self, name: str, attr_types: tuple[str, ...]) -> None:
        if (attr := self._attrs.get(name)) is None:
            self.raise_error(f"{name} is an unknown attr or dtype")
        if attr.type not in attr_types:
            expected = " or ".join(attr_types)
            self.raise_error(f"the spec needs {name} to be {expected}, but it is {attr.type}")
        if attr.is_optional and self._is_output:
            self.raise_error(f"the dtype or length of an output cannot be the optional attr {name}")

    def _parse_shape_spec(self) -> ShapeSpec:
        leading: list[Size] = []
        trailing: list[Size] = []
        variadic = None

        def parse_axis() -> None:
            nonlocal variadic
            if self.peek() not in (ELLIPSIS, "*"):
                (leading if variadic is None else trailing).append(self._parse_size_spec())
            elif variadic is not None:
                self.raise_error("a shape can have only one '...' or '*name'", self.position)
            else:
                variadic = ELLIPSIS if self.consume() == ELLIPSIS else self._parse_size_name(True)
            if len(leading) + len(trailing) > MAX_RANK:
                self.raise_error(f"a shape has at most {MAX_RANK} dimensions")

        self.parse_items(parse_axis, "]")
        return ShapeSpec(tuple(leading), variadic, tuple(trailing))

    def _parse_size_spec(self) -> Size:
        if not self.peek("number"):
            return self._parse_size_name(False)
        size = self.parse_int()
        if not 0 <= size <= sys.maxsize:
            self.raise_error(f"a size must be from 0 to {sys.maxsize}; write _ for any size")
        return size

    def _parse_size_name(self, is_variadic: bool) -> str:
        name = self.consume("name", "a name" if is_variadic else "a size, a name or '...'")
        attr_type = "shape" if is_variadic else "int"
        if name == WILDCARD:
            return name
        if name == "None":
            self.raise_error("None is not a size; write _ for any size")
        if (attr := self._attrs.get(name)) is not None:
            if attr.type != attr_type:
                self.raise_error(f"the attr {name} is {attr.type}, but here it must be {attr_type}")
        elif self._is_output and name not in self._size_names:
            self.raise_error(f"no input or attr defines the size {name}; write _ for any size")
        elif self._size_names.setdefault(name, is_variadic) != is_variadic:
            self.raise_error(f"{name} is used both as one size and as *{name}")
        return name
