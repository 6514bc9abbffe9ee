"""Strides, byte order and container classes do not affect the result."""

import collections
import math

import ml_dtypes
import numpy as np
import pytest
import strategies
from results import assert_same, capture_result

import tensorconv as tc

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
VIEWS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, 1:, ::-3],
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], (4, 5, 700)),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder())[:, ::2],
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("source_dtype", ["u1", "i2", "f2", "f4", "i8", "F", "D"])
def test_asarray_any_memory_layout_casts(view, source_dtype):
    source = VIEWS[view]((np.arange(3 * 5 * 301).reshape(3, 5, 301) % 251).astype(source_dtype))
    assert_same(tc.asarray(source, "D", copy=True), source.astype("D"))
    assert_same(tc.asarray(source, "f8"), source.real.astype("f8"))


@pytest.mark.parametrize(("source_dtype", "sign"), [("i8", 1), ("i8", -1), ("u8", 1)])
def test_asarray_integers_with_floats_are_exact_or_raise(source_dtype, sign):
    halves = np.full(40, 0.5)
    for large in 2**53 - 1, 2**53, 2**53 + 2:
        assert (
            int(tc.asarray([np.full(40, sign * large, source_dtype), halves])[0, -1])
            == sign * large
        )
    with pytest.raises(tc.ConversionError, match="no other dtype holds"):
        tc.asarray([np.full(40, sign * (2**53 + 1), source_dtype), halves])


def test_asarray_float16_widens_exactly():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    assert_same(tc.asarray(halves, "f8"), halves.astype("f8"))


def test_asarray_bfloat16_rounds_once_and_raises_on_overflow():
    above_a_tie = 1 + 2.0**-8 + 2.0**-40
    values = [above_a_tie, 1 + 2.0**-8, -math.inf, 2.0**-134 * 1.5, 1e-300]
    assert tc.asarray(values, BFLOAT16).tolist() == [1 + 2.0**-7, 1, -math.inf, 2.0**-133, 0]
    for large in 3.4e38, 1e300, np.float32(3.4e38):
        with pytest.raises(tc.ConversionError, match=r"value\[0\]"):
            tc.asarray([large], BFLOAT16)


def test_asarray_bfloat16_round_trip_is_exact():
    bfloats = np.arange(1 << 16, dtype="u2").view(BFLOAT16)
    assert_same(tc.asarray(tc.asarray(bfloats, "f4"), BFLOAT16), bfloats)


def test_asarray_sequence_and_number_subclasses_convert():
    rows = [strategies.Point(strategies.Level.HIGH, True), collections.deque([2, 3]), range(2)]
    assert_same(tc.asarray(rows), np.array([[300, 1], [2, 3], [0, 1]]))
    with pytest.raises(tc.ConversionError, match=r"value\[0\]\[0\]: 300 does not fit uint8"):
        tc.asarray(rows, "u1")


@pytest.mark.parametrize("step", [1, -1])
def test_stack_empty_list_and_empty_array_match_in_either_order(step):
    rows = [{"boxes": []}, {"boxes": np.zeros((0, 4), "f4")}][::step]
    assert_same(tc.stack(rows), {"boxes": np.zeros((2, 0, 4), "f4")})


def test_stack_broadcast_pad_applies_to_buffers():
    rows = [{"x": memoryview(bytes([1, 2]))}] * 2
    assert tc.stack(rows, pad=tc.Pad(9, length=3))["x"].tolist() == [[1, 2, 9]] * 2


def test_concat_and_unstack_leaf_lists_act_as_rows():
    episode = {"obs": [np.array([1, 2]), np.array([3, 4])], "info": [{}, {"x": 1}]}
    is_list = list.__instancecheck__
    joined = tc.concat([episode, episode], is_leaf=is_list)
    assert_same(joined, {"obs": np.array([[1, 2], [3, 4]] * 2), "info": [{}, {"x": 1}] * 2})
    assert_same(
        tc.unstack(episode, is_leaf=is_list)[1], {"obs": np.array([3, 4]), "info": {"x": 1}}
    )


def test_stack_nan_among_text_raises_with_hint():
    with pytest.raises(tc.ConversionError, match="if NaN stands for a missing entry"):
        tc.stack([{"s": "a"}, {"s": math.nan}], missing="")


@pytest.mark.parametrize("form", [tuple, list, lambda pads: strategies.Point(*pads)])
def test_stack_pad_accepts_any_container(form):
    rows = [strategies.Point((1, 2), 0), strategies.Point((3, 4), 1)]
    rows = rows if isinstance(form([0, 0]), strategies.Point) else list(map(tuple, rows))
    assert tc.stack(rows, pad=form([tc.Pad(length=3), None]))[0].tolist() == [[1, 2, 0], [3, 4, 0]]
    with pytest.raises(tc.ArgumentError, match="key 'typo' matches nothing"):
        tc.stack([{"x": [1]}], pad=collections.OrderedDict(typo=0))


def test_asarray_durations_in_similar_units_are_exact():
    rows = [np.array([1000], "m8[2s]"), np.array([1000], "m8[2001ms]")]
    assert tc.asarray(rows).astype("m8[s]").astype(int).tolist() == [[2000], [2001]]


def test_asarray_self_containing_object_array_raises():
    holder = np.empty(1, object)
    holder[0] = scalar = holder.reshape(())
    for call in tc.asarray, tc.convert, lambda value: tc.stack([value]):
        with pytest.raises(tc.ConversionError, match="wrapped more than"):
            call(scalar)


def test_asarray_ragged_text_raises_before_reading():
    row = ["a"] * 100_000
    with pytest.raises(tc.ConversionError, match=r"value\[1\]: ragged"):
        tc.asarray([[row], [row] * 100_000])


def test_stack_large_rows_are_written_to_out():
    out = {"x": np.zeros((2, 3000)), "n": np.zeros(2, "u1")}
    rows = [{"x": np.full(3000, row + 1.0), "n": row} for row in range(2)]
    assert tc.stack(rows, out=out)["x"] is out["x"]
    swapped = [{"x": out["x"][1], "n": 5}, {"x": out["x"][0], "n": 6}]
    assert_same(tc.stack(swapped, out=out)["x"], np.array([[2.0] * 3000, [1.0] * 3000]))
    for invalid_rows in (
        rows[:1],
        [rows[0], {"x": np.zeros(2999), "n": 1}],
        [rows[0], rows[1] | {"n": -1}],
    ):
        with pytest.raises(tc.TensorconvError):
            tc.stack(invalid_rows, out=out)
        assert (out["x"][0, 0], out["n"].tolist()) == (2, [5, 6])


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8"])
@pytest.mark.parametrize("missing", [0, -1, 2, 0.1, math.nan, 2**53 + 1, 1e300])
def test_asarray_masked_array_matches_list_with_none(dtype, missing):
    one = np.dtype(dtype).type(1)
    masked = np.ma.array([one, one], mask=[False, True])
    listed, filled = (
        capture_result(tc.asarray, value, missing=missing) for value in ([one, None], masked)
    )
    assert filled == listed
