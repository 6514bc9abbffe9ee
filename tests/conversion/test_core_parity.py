"""The compiled and the pure core agree on uncommon values and options."""

import collections
import ctypes
import enum
import itertools
import math
import tracemalloc

import numpy as np
import pytest
from parameter_matrix import BFLOAT16, FLOAT8, Pair, find_core_mismatches
from results import assert_same, capture_result

import tensorconv as tc
from tensorconv.bench.cores import load_cores


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self):
        return self.array


requires_both_cores = pytest.mark.skipif(tc.CORE != "compiled", reason="needs both cores")
Word = enum.StrEnum("Word", "a")
Real = type("Real", (float,), {})
Row = type("Row", (list,), {})
DAY, TEXT = np.datetime64("2020-01-02"), np.dtypes.StringDType()
NAT = np.array([-(2**63)]).view("M8")[0]  # It has no unit.
NUMBERS = np.array([1.5, 2])
InterfaceSource = type("Described", (), {"__array_interface__": NUMBERS.__array_interface__})
VALUES = [
    *[None, [None], [1, None], [None, True], [[None, None], [1, 2.5]], [None, [1, 2]], [[], None]],
    *[[np.int8(1), None, np.int16(1000)], [np.float16(1), None], [None, np.uint64(2**63)]],
    *[[2**70, -(2**63) - 1], [0.5, 10**400], [2**53 + 1, None], [1j, None], [Real(2), 1]],
    *[[447.9, -464.0], [464.1], [1e-3, math.inf], [16777217, 1], np.arange(6.0)[::2], range(0)],
    *["a", ["ab", None], [None, "abc"], ["a\0"], ["\ud800"], [np.str_("é"), Word.a], [b"a\0", b""]],
    *[np.array(["ab", "c"]), np.array(["a", None]), [np.array(["a"], TEXT)], [b"ab", None]],
    *[
        DAY,
        [DAY, np.datetime64(1500, "ms")],
        [DAY, np.datetime64("NaT", "h")],
        [np.timedelta64(2, "W")],
    ],
    *[np.array([2**62, 1], "M8[s]"), np.array([-2000, 0, "NaT"], "M8[ms]"), np.ones(1, "M8[Y]")],
    *[[np.ones(1, "m8[h]"), np.ones(1, "m8[2h]")], [np.ones(1, "M8[s]"), np.ones(1, ">M8[s]")]],
    *[
        BFLOAT16.type(3),
        [BFLOAT16.type(1), FLOAT8.type(2)],
        [np.ones(2, BFLOAT16), np.ones(2, "i1")],
    ],
    *[np.full(2, 300, BFLOAT16), np.ones(2, FLOAT8), np.zeros(2, "i1,f4"), np.zeros(1, "i1,>f4")],
    *[np.ma.array([1, 2], "i1", mask=[0, 1]), np.ma.array([0.5, 1e300], mask=[0, 1])],
    *[np.ma.array([1.5], "f4", mask=True), np.ma.array([1], mask=False), np.ma.masked],
    *[np.ma.array(["a", "b"], object, mask=[1, 0]), NUMBERS.view(np.recarray), bytearray(2)],
    *[Row([1, 2]), collections.UserList([1.5]), (ctypes.c_int * 2)(1, 2), Wrapper(NUMBERS)],
    *[[Wrapper(NUMBERS), [1, 2]], InterfaceSource(), [np.zeros(0, BFLOAT16), []]],
    np.zeros(1, {"names": ["a"], "formats": ["i1"], "offsets": [2], "itemsize": 4}),
    np.array(["a"], np.dtypes.StringDType(coerce=False)),
    *[[2**64 - 1, 0, 2**40, True], [1, 2**63, -1], [2**63, 2**64], [2**63, -(2**40)], [2**63, 0.5]],
    *[[NAT, DAY], [DAY, NAT], [NAT], [np.ones(1, "i8").view("m8")[0], np.timedelta64(1, "s")]],
    *[[np.array(["a"]), np.array(["abc"], order)] for order in ("U", ">U3", "S", TEXT)],
    *[[np.array([], "U1"), np.array([], "U9")], [None, 0.5, 1]],
    *[
        np.array("a"),
        np.array(b"a"),
        np.array([1, 2, None], object)[::2],
        np.arange(2).view("M8[s]"),
    ],
    *[[np.ma.array([1, 300], mask=[0, mask]), np.ones(2, "i1")] for mask in (0, 1)],
    [np.ma.array([1, 2], mask=True), [0.5, None]],
    *[[np.ones(2), np.ones(2), other] for other in (np.ones(4)[::2], np.ones(3), np.ones(2, "i8"))],
    np.ones(2, np.dtype("i2", metadata={"unit": "m"})),
]


@requires_both_cores
@pytest.mark.parametrize("index", range(len(VALUES)))
def test_cores_any_value_and_options_agree(index):
    assert find_core_mismatches(VALUES[index])[:3] == []


@requires_both_cores
@pytest.mark.parametrize("name", ["dtype", "missing", "pad"])
@pytest.mark.parametrize(
    "shape",
    [
        lambda one: {"x": one},
        lambda one: {"x": {"a": one}, "y": {1: one}},
        lambda one: {"y": [None, one]},
        lambda one: {"y": (one,)},
        lambda one: {"y": ()},
        lambda one: {"x": {"a": {"b": one}}},
        lambda one: {"x": {"b": None}},
        lambda one: Pair({"a": one}, None),
        lambda one: (None, one),
    ],
)
def test_cores_any_option_structure_agree(name, shape):
    rows = [Pair({"a": [1, None][: 1 + (name == "missing")]}, ("t", [2])) for _ in range(2)]
    options = {name: shape("f4" if name == "dtype" else 7)}
    for function, argument in [("stack", rows), ("convert", rows[0])][: 2 - (name == "pad")]:
        compiled, pure = (
            capture_result(getattr(core, function), argument, **options)
            for core in load_cores().values()
        )
        assert compiled == pure


def test_asarray_missing_widens_dtype_only_on_overflow():
    assert tc.asarray([np.int8(1), None, np.int16(2)], missing=300).dtype == "int16"
    assert_same(tc.asarray([np.float16(1), None], missing=0.5), np.array([1, 0.5], "f2"))
    assert_same(tc.asarray([None, [1, 2]], missing=0.5), np.array([[0.5, 0.5], [1, 2]]))


def test_stack_nested_field_gets_sibling_mask():
    rows = [{"text": {"ids": [1]}, "n": 1}, {"text": {"ids": [2, 3]}, "n": 2}]
    batch = tc.stack(rows, pad={"text": {"ids": tc.Pad(mask="real")}}, to=np.ndarray.tolist)
    assert batch == {"text": {"ids": [[1, 0], [2, 3]], "real": [[1, 0], [1, 1]]}, "n": [1, 2]}


@pytest.mark.parametrize("placeholder", [{}, {"m": None}])
def test_stack_export_function_runs_once_per_array(placeholder):
    exported = []
    rows = [{"x": [1] * n, "y": [2] * n} | placeholder for n in (1, 2)]
    tc.stack(rows, pad=tc.Pad(mask="m"), to=exported.append)
    assert sorted(array.dtype.kind for array in exported) == ["b", "i", "i"]


def test_stack_mask_without_free_key_raises_despite_export():
    with pytest.raises(tc.ArgumentError, match="a bare field"):
        tc.stack([[1], [1, 2]], pad=tc.Pad(mask="m"), to=lambda array: {"own": array})
    with pytest.raises(tc.ArgumentError, match="already have 'm'"):
        tc.stack([{"x": [1], "m": 1}], pad={"x": tc.Pad(mask="m")}, to=len)


def test_stack_broadcast_pad_applies_after_null_row():
    batch = tc.stack([{"x": None}, {"x": [2, 3]}], pad=tc.Pad(9, length=3), missing=-1)
    assert batch["x"].tolist() == [[9, 9, 9], [2, 3, 9]]


@pytest.mark.parametrize("shape", [(700_001,), (3, 200_001), (1, 5001, 100)])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT8])
def test_asarray_extension_float_peak_memory_is_bounded(shape, dtype):
    values = (np.arange(math.prod(shape)) % 16).astype("u1").reshape(shape)
    for source in values, values.tolist():
        tracemalloc.start()
        array = tc.asarray(source, dtype)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < array.nbytes + 2_500_000
        assert np.array_equal(array.astype("u1"), values)
    with pytest.raises(tc.ConversionError, match="ragged"):
        tc.asarray([values, values[1:]], dtype)
    assert tc.convert([0, *values.flat, 0.5], float_dtype=dtype).dtype == dtype
    assert tc.convert(values.tolist(), float_dtype=dtype).dtype == "int64"


def test_asarray_cycle_among_large_rows_raises_ragged():
    rows = [np.zeros(40_000)]
    rows.append(rows)
    with pytest.raises(tc.ConversionError, match="ragged"):
        tc.asarray(rows, BFLOAT16)


@pytest.mark.parametrize(("count", "unit"), [(2**62, "ms"), (1, "as")])
def test_asarray_duration_overflow_raises_with_path(count, unit):
    with pytest.raises(tc.ConversionError, match=r"value\[0\]\[[01]\]: .* does not fit"):
        tc.asarray(np.array([[0, count]], "m8[D]"), f"m8[{unit}]")


def test_asarray_equivalent_time_units_are_distinguished():
    for source_dtype, expected_value in itertools.permutations(["m8[s]", "m8[1000ms]"]):
        assert (
            tc.asarray(np.ones(1, source_dtype), expected_value).dtype.str
            == np.dtype(expected_value).str
        )
    for source_dtype, expected_value in itertools.permutations(["m8[2s]", "m8[2001ms]"]):
        with pytest.raises(tc.ConversionError, match="does not fit"):
            tc.asarray(np.ones(1, source_dtype), expected_value)


def test_asarray_dict_attributes_are_not_read():
    value = type("Attributes", (dict,), {"__getattr__": dict.__getitem__})(a=1)
    with pytest.raises(tc.ConversionError, match="convert and stack take whole structures"):
        tc.asarray(value)


def test_stack_padded_rows_are_written_to_out():
    out = {"ids": np.ones((2, 2), "i2")}
    assert tc.stack([{"ids": [5]}, {"ids": [6, 7]}], pad=0, out=out)["ids"] is out["ids"]
    with pytest.raises(tc.ArgumentError, match="shape"):
        tc.stack([{"ids": [8]}, {"ids": [9]}], pad=0, out=out)
    assert out["ids"].tolist() == [[5, 0], [6, 7]]


def test_stack_user_dicts_match_by_key_and_compare_attributes():
    rows = [collections.UserDict(a=1, b=2), collections.UserDict(b=4, a=3)]
    assert_same(tc.stack(rows), collections.UserDict(a=np.array([1, 3]), b=np.array([2, 4])))
    rows[1].note = "x"
    with pytest.raises(tc.StructureError, match="attribute 'note'"):
        tc.stack(rows)


def test_asarray_array_method_runs_once_per_item():
    calls = []

    class Counted:
        def __array__(self):
            calls.append(self)
            return NUMBERS

    rows = [Counted() for _ in range(20)]
    assert tc.asarray(rows).shape == (20, 2)
    assert calls == rows


def test_stack_dtype_metadata_is_dropped():
    annotated, unannotated = np.ones(2, np.dtype("i2", metadata={"unit": "m"})), np.ones(2, "i2")
    for rows in (
        [annotated, unannotated],
        [annotated, annotated],
        [annotated[::-1], annotated.astype(">i2")],
    ):
        assert tc.stack(rows).dtype.metadata is None
        assert tc.concat(rows).dtype.metadata is None
        assert tc.concat([row[None] for row in rows], axis=1).dtype.metadata is None


def test_concat_empty_text_does_not_affect_width():
    parts = [np.array(["a"]), np.array([], "U9"), np.array(["bc"])]
    assert_same(tc.concat(parts), np.array(["a", "bc"]))
    assert_same(tc.concat(parts[1:]), np.array(["bc"]))


def test_stack_truncated_item_does_not_affect_dtype():
    pad = tc.Pad(length=1, truncate=True)
    assert_same(tc.stack([[None, 0.5], [1]], missing=0, pad=pad), np.array([[0], [1]]))


def test_asarray_ints_above_int64_are_exact():
    values = [2**bits + step for bits in range(1, 64) for step in (-1, 0, 1)] + [2**64 - 1, 0]
    for dtype in None, "u8":
        assert tc.asarray(values, dtype).tolist() == values
    with pytest.raises(
        tc.ConversionError, match=r"value\[191\]: 18446744073709551616 does not fit"
    ):
        tc.asarray([*values, 2**64], "u8")
