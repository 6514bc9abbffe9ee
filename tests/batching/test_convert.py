import array
import collections
from typing import NamedTuple

import numpy as np
import pytest
from results import assert_same
from strategies import Items, Point, Sample

import tensorconv as tc

A = np.array


class Spec(NamedTuple):
    shape: tuple
    dtype: object


def test_convert_lists_follow_the_list_rule():
    frame = np.zeros(2)
    record = {"ids": [1, 2], "spans": [(0, 1)], "pair": (1, 2.0), "frames": [frame, frame]}
    result = tc.convert(record)
    assert_same(result, {**record, "ids": A([1, 2]), "spans": A([[0, 1]]), "pair": (A(1), A(2.0))})
    assert result["frames"][0] is frame


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([], A([])),
        ([np.int8(1)], A([1], "int8")),
        (Items([1, 2]), A([1, 2])),
        ([Items([1]), range(1)], A([[1], [0]])),
        (["a", 1], ["a", A(1)]),
        ([{"a": 1}], [{"a": A(1)}]),
        ([[1], [A(2)]], [A([1]), [A(2)]]),
        ([Point(1, 2)], [Point(A(1), A(2))]),
        (collections.deque([1], 3), collections.deque([A(1)], 3)),
        (Sample([1], "a"), Sample(A([1]), "a")),
        (array.array("h", [1]), A([1], "int16")),
        (A([1], ">i2"), A([1], "int16")),
    ],
)
def test_convert_sequence_is_data_or_container(value, expected):
    assert_same(tc.convert({"x": value}), {"x": expected})


@pytest.mark.parametrize("value", [None, "a", b"a", ["a", None], [["a"], []], object(), {1}, int])
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"missing": 0}, {"copy": True}])
def test_convert_non_data_is_unchanged(value, options):
    assert tc.convert({"x": value}, **options)["x"] is value


def test_convert_error_has_full_path():
    with pytest.raises(
        tc.ConversionError, match=r"structure\['a'\]\['y'\]\[1\]: the value is miss"
    ):
        tc.convert({"a": Point(0, [1, None])})


def test_convert_options_are_partial_structures():
    record = {"obs": {"image": [1], "depth": [0.1, None]}, "at": Point(1, 0.1), "n": [None, 1]}
    result = tc.convert(
        record,
        dtype={"obs": {"image": "uint8"}, "at": {"x": "int8"}},
        float_dtype="float32",
        missing={"obs": 0, "n": -1},
    )
    obs = {"image": A([1], "uint8"), "depth": A([0.1, 0], "float32")}
    assert_same(result, {"obs": obs, "at": Point(A(1, "int8"), A(0.1, "float32")), "n": A([-1, 1])})


def test_convert_float_dtype_skips_named_fields():
    record = {"a": np.ones(1), "b": [1.0], "c": [2**53 + 1, 0.5], "d": 1, "e": 1j}
    result = tc.convert(record, float_dtype="float32", dtype={"b": "float64"})
    assert [
        str(a.dtype) for a in result.values()
    ] == "float32 float64 float32 int64 complex128".split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": {"obs": {"imag": "uint8"}}}, r"dtype\['obs'\]: key 'imag' matches nothing"),
        ({"missing": {"other": 0}}, "key 'other' matches nothing"),
        ({"dtype": {"obs": {"image": {"deeper": "uint8"}}}}, "matches nothing"),
        ({"spec": {"other": Spec((), "int8")}}, "matches nothing"),
        ({"spec": {"obs": "int8"}}, "has no shape and dtype"),
        (
            {"spec": {"obs": {"image": Spec((), "int8")}}, "dtype": {"obs": {"image": "f4"}}},
            "int8, but",
        ),
        ({"float_dtype": "int32"}, "not a float dtype"),
        ({"to": "tf"}, "to must be"),
    ],
)
def test_convert_invalid_option_raises(options, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.convert({"obs": {"image": 1}}, **options)


def test_convert_spec_sets_dtypes_and_overrides_list_rule():
    spec = {"pair": Spec((2,), "int8"), "list": [Spec((), "uint8"), Spec((), "float32")]}
    spec["frames"] = Spec((None, 1), "float32")
    result = tc.convert({"pair": (1, 2), "list": [1, 2], "frames": [A([1])], "n": 1}, spec=spec)
    expected = {"pair": A([1, 2], "int8"), "list": [A(1, "uint8"), A(2, "float32")]}
    assert_same(result, expected | {"frames": A([[1]], "float32"), "n": A(1)})


@pytest.mark.parametrize("value", [[1], [[1, 2]], 1, None, "ab"])
def test_convert_spec_with_other_shape_raises(value):
    with pytest.raises(tc.ConversionError) as caught:
        tc.convert({"x": value}, spec={"x": Spec((2,), "int8")})
    assert caught.value.path[0] == "x"


def test_convert_is_leaf_overrides_list_rule():
    record = {"pair": (1, 2), "frames": [A([1]), A([2])], "info": {"a": 1}, "names": ("a",)}
    result = tc.convert(record, is_leaf=lambda value: value is not record)
    assert_same(result, record | {"pair": A([1, 2]), "frames": A([[1], [2]])})


def test_convert_copy_and_to_apply_to_arrays():
    original = np.zeros(2)
    assert not np.shares_memory(tc.convert([original], copy=True)[0], original)
    assert tc.convert({"a": [1], "b": "text"}, to=np.ndarray.tolist) == {"a": [1], "b": "text"}
    with pytest.raises(ValueError, match=r"structure\[1\]: copy=False"):
        tc.convert((original, [1]), copy=False)


@pytest.mark.parametrize("text", ["a", b"a"])
def test_convert_dtype_names_root_leaf(text):
    with pytest.raises(tc.ConversionError, match="does not fit uint8"):
        tc.convert(text, dtype="uint8")


@pytest.mark.parametrize("cls", [list, type("Rows", (list,), {})])
@pytest.mark.parametrize("call", [tc.convert, tc.unstack, lambda record: tc.stack([record])])
def test_list_cleared_during_classification_raises(cls, call):
    class Emptying:
        def __getattr__(self, name):
            if name != "__array_interface__":
                raise AttributeError(name)
            items.clear()
            return memory.__array_interface__

    memory = np.zeros(2)
    items = cls([Emptying()])
    with pytest.raises(RuntimeError, match="changed"):
        call({"x": items})


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_convert_cycle_has_the_path_that_flatten_gives(cls):
    structure = {"a": [1], "b": cls()}
    structure["b"][0] = structure
    with pytest.raises(tc.NestingError) as expected:
        tc.nest.flatten(structure)
    with pytest.raises(tc.NestingError) as caught:
        tc.convert(structure)
    assert caught.value.path == expected.value.path
