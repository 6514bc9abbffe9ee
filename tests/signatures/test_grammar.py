import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorconv as tc
from tensorconv.signatures.grammar import AttrParser, InputParser

ATTRS = tc.OpDef("f", attrs={"T": "type", "L": "list(type)", "N": "int", "s": "shape"})._attrs


def parse_attr(text):
    return AttrParser(text, "spec").parse()


def parse_input(text):
    return InputParser(text, "spec", ATTRS, {}).parse()


SPECS = {
    "int>=-2=010": "int >= -2 = 10",
    "float = -inf": "float = -inf",
    "bool = True": "bool = true",
    "{'a', \"b\\n\",} = 'a'": '{"a", "b\\n"} = "a"',
    "{half, float, qint8, double} = DT_FLOAT": "{float16, float32, float64} = float32",
    "list({int32, string}) >= 1 = [string]": "list({int32, string}) >= 1 = [string]",
    "shape = { dim { size: 2 } dim { size: -1 } }": "shape = [2, -1]",
    "list(shape) = [{}, { unknown_rank: true }]": "list(shape) = [[], { unknown_rank: true }]",
    "tensor = { dtype: DT_INT32 int_val: 5 }": "tensor = { dtype: int32 value: 5 }",
    "tensor = { dtype: DT_UINT8 tensor_shape { dim { size: 3 } } int_val: 9 int_val: 1 }": (
        "tensor = { dtype: uint8 value: [9, 1, 1] }"
    ),
    "tensor = { dtype: DT_COMPLEX64 tensor_shape {} }": "tensor = { dtype: complex64 value: 0.0 }",
    r"string = '\303\251\x41\n'": 'string = "éA\\n"',
    "list(any)": "list(any)",
    "int?>=0=3": "int? >= 0 = 3",
    "int? = None": "int?",
    "list({'a'})?": 'list({"a"})?',
}
TOKENS = (
    "list ( ) { } [ ] , >= = * : int float bool type shape tensor any string numbertype int32 "
    "DT_HALF qint8 func T N 1 -1 0.5 nan true 'a' dim size unknown_rank dtype value tensor_shape"
    " ? ... _ n s L None T[ N*T["
)
texts = (
    st.lists(st.sampled_from(TOKENS.split() + list(SPECS)), max_size=6).map(" ".join) | st.text()
)


@pytest.mark.parametrize("text", SPECS)
def test_parse_attr_formats_canonically(text):
    assert str(parse_attr(text)) == SPECS[text]


@given(texts, st.sampled_from([parse_attr, parse_input]))
def test_parse_any_text_round_trips_or_reports_column(text, parse):
    try:
        formatted = str(parse(text))
    except tc.SpecError as error:
        assert "column" in str(error)  # noqa: PT017
    else:
        assert str(parse(formatted)) == formatted


@pytest.mark.parametrize(
    ("inputs", "attrs", "names", "message"),
    [
        ({}, {"a": "list(int"}, "a", "column 9"),
        ({}, {"a": "float >= 0"}, "a", "column 7"),
        ({}, {"a": "{'x'} = 'y'"}, "a", "column 9: the default is 'y'"),
        ({}, {"a": "func"}, "a", "func has no meaning"),
        ({}, {"a": "{qint8}"}, "a", "qint8 has no meaning"),
        ({"x": "Ref(T)"}, {"T": "type"}, "x", "Ref has no meaning"),
        ({"x": "f4"}, {}, "x", "unknown attr"),
        ({"x": "N * T"}, {"T": "type", "N": "float"}, "x", "needs N to be int"),
        ({"x": "int32"}, {}, "xy", "parameter y has no spec"),
        ({"x": "int32"}, {}, "", "input x is not a parameter"),
        ({}, {"a": "int"}, "", "no input determines it"),
    ],
)
def test_from_specs_invalid_declaration_raises(inputs, attrs, names, message):
    with pytest.raises(ValueError, match=message):
        tc.APIInfo.from_specs("f", inputs, attrs, list(names))


def test_op_def_pickle_round_trips():
    op_def = tc.OpDef("f", ["x: N * T"], {"N": "int", "T": "realnumbertype"}, {"y": "T"})
    assert {pickle.loads(pickle.dumps(op_def))} == {op_def}
    assert "bool" not in op_def.attrs["T"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T[]", "T[]"),
        ("T?[n,k,]", "T[n, k]?"),
        ("N*half[...,03]?", "N * float16[..., 3]?"),
        ("L[_, * batch, N]", "L[_, *batch, N]"),
    ],
)
def test_parse_input_formats_canonically(text, expected):
    assert str(parse_input(text)) == expected
    op_def = tc.OpDef("f", {"x": text}, {"T": "type", "L": "list(type)", "N": "int"})
    assert pickle.loads(pickle.dumps(op_def)).inputs == {"x": expected}


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("inputs", "T[n", "column 4: expected ',' or ']'"),
        ("inputs", "T[n + 1]", "column 5: expected ',' or ']'"),
        ("inputs", "T[..., *b]", "column 8: a shape can have only one"),
        ("inputs", "T[-1]", "column 3: .* write _ for any size"),
        ("inputs", "T[None]", "column 3: .* write _ for any size"),
        ("inputs", "T[1.5]", "column 3: expected an integer"),
        ("inputs", f"T[{2**63}]", "column 3: a size must be from 0"),
        ("inputs", "T[" + "1," * 65 + "]", "column 131: a shape has at most 64"),
        ("inputs", "T[T]", "column 3: the attr T is type, but here it must be int"),
        ("inputs", "T[*k]", "column 4: the attr k is int, but here it must be shape"),
        ("inputs", "T[*n]", "column 4: n is used both"),
        ("inputs", "T?[n]?", "column 6: expected the end"),
        ("inputs", "U[n]", "column 1: U is an unknown attr"),
        ("outputs", "T[m]", "column 3: no input or attr defines the size m"),
        ("outputs", "T[n]?", "column 5: an output cannot be optional"),
        ("outputs", "k * T", "column 1: .* cannot be the optional attr k"),
        ("attrs", "int = None", "column 7: the default can be None only"),
        ("attrs", "list(int?)", "column 9: expected '\\)'"),
    ],
)
def test_op_def_invalid_spec_reports_column(kind, text, message):
    specs = {"inputs": {"x": "T[n]"}, "attrs": {"T": "type", "k": "int?"}, "outputs": {}}
    specs[kind]["invalid"] = text
    with pytest.raises(tc.SpecError, match=f"^f: {kind[:-1]} invalid: .*{message}"):
        tc.OpDef("f", **specs)
