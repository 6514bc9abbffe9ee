import array
import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from results import assert_same
from strategies import Point

import tensorconv as tc

A = np.array


def pad_rows(*rows, pad=0, **options):
    return tc.stack([{"x": row} for row in rows], pad={"x": pad}, **options)["x"]


@given(
    rows=st.lists(st.lists(st.integers(-9, 9), max_size=6), min_size=1, max_size=4),
    form=st.sampled_from([list, tuple, lambda r: A(r, "int64"), lambda r: array.array("q", r)]),
    value=st.sampled_from([0, -100]),
    side=st.sampled_from(["left", "right"]),
    length=st.sampled_from([None, 0, 4]),
    multiple_of=st.sampled_from([1, 4]),
)
def test_stack_pad_equals_row_loop(rows, form, value, side, length, multiple_of):
    pad = tc.Pad(
        value,
        side=side,
        length=length,
        multiple_of=multiple_of,
        truncate=length is not None,
        mask="m",
    )
    batch = tc.stack([{"x": form(row)} for row in rows], pad={"x": pad})
    width = -(-max(map(len, rows)) // multiple_of) * multiple_of if length is None else length

    def extend_row(row, fill_value):
        rest = [fill_value] * (width - len(row))
        return row[:width] + rest if side == "right" else rest + row[:width]

    ids = A([extend_row(row, value) for row in rows], "int64")
    assert_same(batch, {"x": ids, "m": A([extend_row([True] * len(r), False) for r in rows], bool)})


@pytest.mark.parametrize(
    ("rows", "pad", "expected"),
    [
        (([], [2**24 + 1]), 0, A([[0], [2**24 + 1]])),
        ((A([], "float32"), [2**24 + 1]), 0, A([[0], [2**24 + 1]])),
        (([1], [0.5, 2]), -1, A([[1, -1], [0.5, 2]])),
        (
            ([A([1, 2])], [], np.ones((2, 2), int)),
            7,
            A([[[1, 2], [7, 7]], [[7, 7]] * 2, [[1, 1]] * 2]),
        ),
        ((np.empty((0, 3), "int8"), []), 0, np.empty((2, 0, 3), "int8")),
        ((A([1], "float32"), A([], "float32")), 0.1, A([[1], [0.1]], "float32")),
        ((["a"], ["b", "c"]), "", A([["a", ""], ["b", "c"]], np.dtypes.StringDType())),
        ((1, 2), -100, A([1, 2])),
    ],
)
def test_stack_pad_infers_dtype_in_either_order(rows, pad, expected):
    assert_same(pad_rows(*rows, pad=pad), expected)
    assert_same(pad_rows(*rows[::-1], pad=pad), expected[::-1])


def test_stack_pad_null_row_is_empty():
    assert_same(pad_rows(None, [1, None], pad=9, missing=0), A([[9, 9], [1, 0]]))


def test_stack_single_pad_applies_to_fields_with_an_axis():
    rows = [Point({"a": [1], "s": "x", "n": 1}, [A([1])]), Point({"a": [], "s": "y", "n": 2}, [])]
    expected = Point({"a": A([[1], [0]]), "s": ["x", "y"], "n": A([1, 2])}, A([[[1]], [[0]]]))
    assert_same(tc.stack(rows, pad=0), expected)
    assert_same(tc.stack([[1], [2, 3]], pad=0), A([[1, 0], [2, 3]]))


def test_stack_mask_follows_lengths_and_is_a_sibling():
    pad = tc.Pad(mask="m")
    mask = A([[True, False], [True, True]])
    batch = tc.stack([{"text": {"a": [0]}}, {"text": {"a": [0, 0]}}], pad={"text": {"a": pad}})
    assert_same(batch["text"]["m"], mask)
    assert_same(tc.stack([{"a": [0], "b": [1]}, {"a": [0, 0], "b": [1, 1]}], pad=pad)["m"], mask)
    row = dataclasses.make_dataclass("Row", ["a", "m"])
    assert_same(tc.stack([row([0], None), row([0, 0], None)], pad={"a": pad}).m, mask)
    out = {"a": np.ones((2, 2), "int8"), "m": np.zeros((2, 2), "int64")}
    assert tc.stack([{"a": [0]}, {"a": [0, 0]}], pad={"a": pad}, out=out)["m"] is out["m"]
    assert_same(out, {"a": np.zeros((2, 2), "int8"), "m": mask.astype("int64")})


@pytest.mark.parametrize(
    ("rows", "pad", "path", "message"),
    [
        ((A([1], "uint8"),), -100, ("x",), "the pad value -100 does not fit uint8"),
        (([1], []), 0.5, ("x",), "the pad value 0.5 does not fit int64"),
        (([1], [1, 2, 3]), tc.Pad(length=2), (1, "x"), "3 items, and Pad's length is 2"),
        (([[1, 2]], [[1], [2]]), 0, (1, "x", 0), "ragged"),
        ((np.ones((1, 2)), np.ones((0, 3))), 0, (1, "x"), "ragged"),
        (([1], 2), 0, (1, "x"), "has no axis to pad"),
        (([1], None), 0, (1, "x"), "with `missing`"),
        (("some text",), 0, (0, "x"), "a str has no axis to pad"),
        (([1], [2, "a"]), tc.Pad(side="left"), (1, "x", 1), "text cannot mix"),
        (([1],), tc.Pad(mask="x"), ("x",), "already have 'x'"),
        ((1,), tc.Pad(mask="m"), ("x",), "has no mask"),
    ],
)
def test_stack_pad_invalid_rows_raise_with_path(rows, pad, path, message):
    with pytest.raises(tc.TensorconvError, match=message) as caught:
        pad_rows(*rows, pad=pad)
    assert caught.value.path == path


def test_stack_mask_that_cannot_be_added_raises():
    pad = tc.Pad(mask="m")
    for rows, message in (
        ([{"a": [1], "b": []}, {"a": [1], "b": [1]}], "other lengths and the same mask"),
        ([Point([1], 2)], "no dict around the field"),
        ([[1]], "no place for a mask"),
    ):
        with pytest.raises(tc.ArgumentError, match=message):
            tc.stack(rows, pad=pad)


@pytest.mark.parametrize(
    "options",
    [
        {"side": "top"},
        {"length": -1},
        {"length": 2.0},
        {"multiple_of": 0},
        {"length": 6, "multiple_of": 4},
        {"truncate": True},
        {"value": None},
        {"value": [0, 0]},
    ],
)
def test_pad_invalid_size_or_value_raises(options):
    with pytest.raises(tc.ArgumentError):
        tc.Pad(**options)


@pytest.mark.parametrize(
    ("rows", "pad", "message"),
    [
        (["a"], 0, "a str has no axis to pad"),
        ([None], 0, "the value is missing"),
        ([1], tc.Pad(mask="mask"), "the field is a scalar"),
    ],
)
def test_stack_pad_names_root_leaf(rows, pad, message):
    with pytest.raises(ValueError, match=message):
        tc.stack(rows, pad=pad)


def test_stack_single_pad_joins_lists_of_arrays():
    batch = tc.stack([{"f": [np.ones(2)]}, {"f": [np.ones(2)] * 2}], pad=0)
    assert_same(batch, {"f": A([[[1.0, 1], [0, 0]], [[1, 1], [1, 1]]])})


@pytest.mark.parametrize("order", [list, reversed])
def test_stack_list_and_tuple_need_a_named_pad(order):
    records = list(order([{"f": [1]}, {"f": (1, 2)}]))
    with pytest.raises(TypeError, match=r"records\[1\]\['f'\]: it is a (list|tuple), but"):
        tc.stack(records, pad=0)
    assert tc.stack(records, pad={"f": 0})["f"].tolist() == list(order([[1, 0], [1, 2]]))


@pytest.mark.parametrize("order", [list, reversed])
def test_stack_pad_null_items_do_not_set_trailing_shape(order):
    assert pad_rows(*order([[None], [[1]]]), missing=7).tolist() == list(order([[[7]], [[1]]]))
    assert pad_rows(*order([[None], np.zeros((0, 3))]), missing=7).shape == (2, 1, 3)


def test_stack_pad_error_has_untruncated_shapes():
    with pytest.raises(tc.ConversionError, match=r"shape \(5, 3\), but .* shape \(4, 2\)"):
        pad_rows(np.ones((4, 2)), np.ones((5, 3)), pad=tc.Pad(length=1, truncate=True))


def test_stack_mask_placeholder_takes_dtype_and_spec():
    records, pad = [{"a": [1], "m": None}, {"a": [2, 3], "m": None}], {"a": tc.Pad(mask="m")}
    spec = {"a": np.zeros(2, "int64"), "m": np.zeros(2, "int8")}
    mask = A([[True, False], [True, True]])
    for options in {"dtype": {"m": "int8"}}, {"spec": spec}, {"spec": spec, "missing": 5}:
        assert_same(tc.stack(records, pad=pad, **options)["m"], mask.astype("int8"))
    assert_same(tc.stack(records, pad=pad, dtype="int8")["m"], mask)
    assert_same(tc.stack([], pad=pad, spec=spec)["m"], np.empty((0, 2), "int8"))
    with pytest.raises(tc.ConversionError, match=r"\['m'\]: it has shape \(2,\), but its spec"):
        tc.stack(records, pad=pad, spec={"m": np.zeros(3, bool)})


def test_stack_field_is_no_placeholder_for_its_own_mask():
    pad = tc.Pad(mask="x")
    assert_same(tc.stack([], spec={"x": np.int8(0)}, pad=pad), {"x": np.empty(0, "int8")})
    with pytest.raises(tc.ArgumentError, match="has no mask"):
        pad_rows(None, pad=pad)


def test_stack_pad_all_null_rows_are_empty():
    assert_same(pad_rows(None, None, missing=7), pad_rows([], []))
    assert_same(pad_rows(None, missing=7, spec={"x": np.zeros((1, 2))}), np.zeros((1, 1, 2)))
    batch = tc.stack([{"x": None}], pad={"x": tc.Pad(-1, length=2, mask="m")}, missing=7)
    assert_same(batch, {"x": A([[-1, -1]]), "m": A([[False, False]])})


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_stack_pad_extension_floats_keep_dtype(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    rows = [{"x": np.array(row, dtype)} for row in ([1.5], [], [2, -0.0])]
    batch = tc.stack(rows, pad=tc.Pad(-1, side="left", mask="m"))
    assert batch["x"].dtype == dtype
    assert batch["x"].tobytes() == np.array([[-1, 1.5], [-1, -1], [2, -0.0]], dtype).tobytes()
    assert batch["m"].tolist() == [[False, True], [False, False], [True, True]]
    with pytest.raises(tc.ConversionError, match="the pad value"):
        tc.stack(rows, pad=1e300)
