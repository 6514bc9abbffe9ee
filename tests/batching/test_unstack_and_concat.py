import array

import numpy as np
import pytest
from results import assert_same
from strategies import Sample

import tensorconv as tc

A = np.array


def test_unstack_gives_views_scalars_items_and_none():
    batch = Sample({"x": np.arange(6).reshape(3, 2).T, "n": A([1, 2], ">i2")}, (["a", "b"], None))
    rows = tc.unstack(batch)
    assert_same(rows[1], Sample({"x": A([1, 3, 5]), "n": np.int16(2)}, ("b", None)))
    assert np.shares_memory(rows[1].first["x"], batch.first["x"])
    assert not np.shares_memory(tc.unstack(batch, copy=True)[1].first["x"], batch.first["x"])


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefdgFDG", "U2", "T", "M8[D]", "O", "i2,f4"])
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_unstack_equals_indexing(dtype, shape):
    column = np.ones(shape, int).astype(dtype)[::-1]
    assert_same(tc.unstack([column]), [[column[0]], [column[1]]])


def test_unstack_keeps_masks_and_the_read_only_flag():
    assert tc.unstack(np.ma.array([[1], [2]], mask=[[0], [1]]))[1].mask.all()
    assert not tc.unstack(np.broadcast_to(0, (2, 2)))[0].flags.writeable
    assert_same(tc.unstack(array.array("h", [1])), [np.int16(1)])
    assert tc.unstack({"x": np.empty((0, 2))}) == []


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": np.zeros(2), "b": ["x"]}, r"batch\['b'\]: it has 1 rows, but batch\['a'\] has 2"),
        ({"a": np.zeros(2), "b": 1}, r"batch\['b'\]: 1 has no batch axis"),
        ({"a": np.zeros(2), "b": "xy"}, "has no batch axis"),
        ({"a": A(1)}, "has no batch axis"),
        ({"a": None}, "to count the rows by"),
    ],
)
def test_unstack_invalid_batch_raises(batch, message):
    with pytest.raises(ValueError, match=message):
        tc.unstack(batch)


@pytest.mark.parametrize(
    ("parts", "axis", "expected"),
    [
        ((A([1], "int8"), A([0.5], "float32")), 0, A([1, 0.5], "float32")),
        ((A([2**63], "uint64"), A([1])), 0, A([2**63, 1], "uint64")),
        ((A([], "float32"), A([2**24 + 1])), 0, A([2**24 + 1])),
        (([], A([[1, 2]])), 0, A([[1, 2]])),
        ((A([[1], [2]]), [[3, 4], [5, 6]]), -1, A([[1, 3, 4], [2, 5, 6]])),
        ((np.ones((2, 2), order="F"),) * 2, 1, np.ones((2, 4))),
        ((["a"], [], ["b", None]), 0, ["a", "b", None]),
        ((None, None), 0, None),
    ],
)
def test_concat_promotes_and_joins_parts(parts, axis, expected):
    result = tc.concat([{"x": part} for part in parts], axis=axis)["x"]
    assert_same(result, expected)
    assert not isinstance(result, np.ndarray) or result.flags.c_contiguous


def test_concat_counts_the_rows_of_a_field_that_is_none_in_one_batch():
    batches = [tc.stack([{"n": 1, "s": None}] * 2), tc.stack([{"n": 2, "s": "a"}])]
    assert tc.concat(batches, to=np.ndarray.tolist) == {"n": [1, 1, 2], "s": [None, None, "a"]}


@pytest.mark.parametrize(
    ("parts", "axis", "path", "message"),
    [
        ((A([2**53 + 1]), A([0.5])), 0, (0, "x", 0), "does not fit float64"),
        ((np.ones((1, 2)), np.ones((1, 3))), 0, (1, "x"), r"\(1, 3\), but batches\[0\]\['x'\] has"),
        ((A([1]), A([1])), 1, (0, "x"), "no axis 1"),
        ((A([1]), 1), 0, (1, "x"), "no axis 0"),
        ((A([1]), None), 0, (1, "x"), "no axis 0"),
        ((["a"], ["b"]), 1, (0, "x"), "no axis 1"),
        ((A([1]), ["a"]), 0, (1, "x", 0), "text cannot mix"),
        ((A([1]), np.ma.array([1], mask=True)), 0, (1, "x", 0), "missing"),
        (({"a": A([1])}, {"b": A([1])}), 0, (1, "x"), "key 'a' is missing"),
    ],
)
def test_concat_invalid_parts_raise_with_path(parts, axis, path, message):
    with pytest.raises(ValueError, match=message) as caught:
        tc.concat([{"x": part} for part in parts], axis=axis)
    assert caught.value.path == path


class Masked:
    def __array__(self):
        return np.ma.array([1, 2], mask=[0, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: tc.unstack(Masked()),
        lambda: tc.concat([[1], [None]]),
        lambda: tc.concat([[2**53 + 1], [0.5]]),
        lambda: tc.concat([(A([1]),), (A([1]), A([2]))]),
        lambda: tc.concat([[{"a": A([1])}], []]),
    ],
)
def test_unstack_and_concat_errors_suggest_no_absent_option(call):
    with pytest.raises(tc.TensorconvError) as caught:
        call()
    assert "`" not in str(caught.value)


@pytest.mark.parametrize(
    "empty", [np.ones((0, 2), "M8[s]"), np.ones((0, 2), "g"), np.ma.ones((0, 2))], ids=repr
)
def test_concat_empty_part_with_other_axes_raises(empty):
    with pytest.raises(tc.ConversionError, match=r"it has shape \(1,\)"):
        tc.concat([{"x": empty}, {"x": np.ones(1)}])
