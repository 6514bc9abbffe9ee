"""The tokenizer of the spec grammar, and the parser of its literals."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorconv.conversion.dtypes import CORE_DTYPES, MAX_RANK, TEXT, DType, as_dtype
from tensorconv.errors import ArgumentError, SpecError, TensorconvError, describe
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.shapes import TensorShape

DTYPES = {dtype.name: dtype for dtype in CORE_DTYPES} | {"string": TEXT}
TENSORFLOW_ONLY = re.compile(r"qu?int\d+|quantizedtype|resource|variant|func|Ref")

_TOKEN = re.compile(
    r"""\s*(?:(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
    r"|(?P<number>[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?:inf|nan)\b))"
    r"|(?P<name>[A-Za-z_]\w*)|(?P<symbol>>=|\.\.\.|\S))",
    re.ASCII | re.DOTALL,
)
_BYTE = r"\\(?:x[0-9a-fA-F]{1,2}|[0-3]?[0-7]{1,2})"
_ESCAPE = re.compile(rf"(?P<bytes>(?:{_BYTE})+)|\\(?P<code>u[0-9a-fA-F]{{4}}|.)", re.DOTALL)
_CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
_ML_DTYPES = re.compile(r"bfloat16|float[468]_\w+|u?int[24]")
_VALUE_FIELD = re.compile(r"(?:u?int(?:32|64)?|float|double|bool|string)_val")
_MAX_ELEMENT_COUNT = 1 << 16
_BOOLEANS = {"true": True, "True": True, "1": True, "false": False, "False": False, "0": False}


def lookup_dtype(name: str) -> DType | str | None:
    """Return the dtype called `name`, the reason why it is unavailable, or `None` if unknown."""
    name = _DTYPE_ALIASES.get(name, name)
    if TENSORFLOW_ONLY.fullmatch(name):
        return f"{name} has no meaning outside TensorFlow"
    if not _ML_DTYPES.fullmatch(name):
        return DTYPES.get(name)
    try:
        as_dtype("bfloat16")  # Imports ml_dtypes, which registers its dtypes with NumPy.
        return as_dtype(name)
    except ArgumentError:
        return f"{name} needs a version of ml_dtypes that defines it"


def _decode_escape(match: re.Match[str]) -> str:
    if code := match["code"]:
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROL_CHARACTERS.get(code, code)
    # TensorFlow escapes each byte of a UTF-8 sequence separately.
    codes = match["bytes"].split("\\")[1:]
    encoded = bytes(int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in codes)
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("latin-1")


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


class LiteralParser:
    """A recursive-descent parser over the tokens of `text`. `label` starts each error message."""

    def __init__(self, text: str, label: str) -> None:
        if not isinstance(text, str):
            raise SpecError(f"{label}: a spec must be a string, got {describe(text)}", ())
        self.text, self.label, self.position = text, label, 0
        matches = [(match.lastgroup or "", match) for match in _TOKEN.finditer(text.rstrip())]
        self.tokens = [_Token(kind, match[kind], match.start(kind)) for kind, match in matches]
        self.tokens.append(_Token("end", "", len(text)))

    def raise_error(self, reason: str, position: int | None = None) -> NoReturn:
        """Raise `SpecError` for the token at `position`, by default the last one consumed."""
        column = self.tokens[self.position - 1 if position is None else position].offset + 1
        raise SpecError(f"{self.label}: {describe(self.text)}, column {column}: {reason}", ())

    def raise_unexpected(self, expected: str) -> NoReturn:
        """Raise `SpecError` for the next token."""
        actual = describe(self.peek()) if self.peek() else "the end"
        self.raise_error(f"expected {expected}, got {actual}", self.position)

    def peek(self, kind: str | None = None) -> str:
        """Return the text of the next token, or `""` if it is not of `kind`."""
        token = self.tokens[self.position]
        return token.text if kind in (None, token.kind) else ""

    def accept(self, text: str) -> bool:
        """Consume the next token if it is `text`, and return whether it was."""
        is_match = self.peek() == text
        self.position += is_match
        return is_match

    def expect(self, text: str) -> None:
        """Consume the next token, which must be `text`."""
        if not self.accept(text):
            self.raise_unexpected(repr(text))

    def consume(self, kind: str | None = None, expected: str = "") -> str:
        """Consume and return the next token, which must be of `kind` if that is given."""
        token = self.tokens[self.position]
        if kind not in (None, token.kind):
            self.raise_unexpected(expected)
        self.position += 1
        return token.text

    def parse_items[T](self, parse_item: Callable[[], T], terminator: str) -> list[T]:
        """Parse comma-separated items, up to and including `terminator`."""
        items = []
        while not self.accept(terminator):
            items.append(parse_item())
            if not self.accept(",") and self.peek() != terminator:
                self.raise_unexpected(f"',' or {terminator!r}")
        return items

    def parse_int(self) -> int:
        if not re.fullmatch(r"[-+]?\d{1,100}", self.peek("number")):
            self.raise_unexpected("an integer")
        return int(self.consume())

    def parse_float(self) -> float:
        return float(self.consume("number", "a number"))

    def parse_bool(self) -> bool:
        if self.peek() not in _BOOLEANS:
            self.raise_unexpected("true or false")
        return _BOOLEANS[self.consume()]

    def parse_string(self) -> str:
        return _ESCAPE.sub(_decode_escape, self.consume("string", "a quoted string")[1:-1])

    def parse_type(self) -> DType:
        name = self.consume("name", "a dtype")
        dtype = lookup_dtype(name[3:].lower() if name.startswith("DT_") else name)
        if dtype is None or isinstance(dtype, str):
            self.raise_error(dtype or f"{name} is not a dtype")
        return dtype

    def parse_shape(self) -> TensorShape:
        if self.accept("["):
            return TensorShape(self.parse_items(self._parse_size, "]"))
        self.expect("{")
        sizes, has_unknown_rank = [], False
        while not self.accept("}"):
            if self.accept("unknown_rank"):
                self.expect(":")
                has_unknown_rank = self.parse_bool()
                continue
            self.expect("dim")
            self.accept(":")
            self.expect("{")
            sizes.append(self._parse_size() if self.accept("size") and self.accept(":") else 0)
            self.expect("}")
        return TensorShape(None if has_unknown_rank else sizes)

    def _parse_size(self) -> int | None:
        size = self.parse_int()
        if size < -1:
            self.raise_error("a size must be at least 0, or -1 if it is unknown")
        return None if size < 0 else size

    def parse_tensor(self) -> EagerTensor:
        start = self.position
        value, dtype = self._parse_message() if self.accept("{") else (self._parse_data(), None)
        try:
            return EagerTensor(value, dtype)
        except TensorconvError as error:
            self.raise_error(str(error), start)

    def _parse_data(self, depth: int = 0) -> Any:
        if depth < MAX_RANK and self.accept("["):
            return self.parse_items(lambda: self._parse_data(depth + 1), "]")
        if self.peek("number"):
            return self.parse_int() if self.peek().lstrip("+-").isdigit() else self.parse_float()
        return self.parse_string() if self.peek("string") else self.parse_bool()

    def _parse_message(self) -> tuple[Any, DType]:
        """Parse the fields of `{ dtype: ... }`, and return the data and the dtype."""
        self.expect("dtype")
        self.expect(":")
        dtype = self.parse_type()
        if self.accept("value"):
            self.expect(":")
            value = self._parse_data()
        else:
            value = self._parse_elements("" if dtype == TEXT else 0)
        self.expect("}")
        return value, dtype

    def _parse_elements(self, zero: Any) -> Any:
        """Parse the shape and values of a `TensorProto`. The last value repeats to fill it."""
        start, shape = self.position, TensorShape(())
        if self.accept("tensor_shape"):
            self.accept(":")
            shape = self.parse_shape()
        if not shape.is_fully_defined() or math.prod(n or 1 for n in shape) > _MAX_ELEMENT_COUNT:
            reason = f"a tensor needs a known shape of at most {_MAX_ELEMENT_COUNT} elements"
            self.raise_error(reason, start)
        if len(shape) > MAX_RANK:
            self.raise_error(f"a tensor has at most {MAX_RANK} dimensions", start)
        values = []
        while self.peek() != "}":
            if not _VALUE_FIELD.fullmatch(self.peek()):
                self.raise_unexpected("a value, such as `int_val: 5`")
            self.consume()
            self.expect(":")
            data = self._parse_data(MAX_RANK - 1)
            values += data if isinstance(data, list) else [data]
        if (missing_count := math.prod(shape) - len(values)) < 0:
            self.raise_error(f"{len(values)} values do not fit the shape {shape}", start)
        values += (values[-1:] or [zero]) * missing_count
        return np.array(values, object).reshape(shape).tolist()
