"""Records, specs and `out` arrays as users have them."""

import builtins
import collections
import itertools
import sqlite3
import types

import numpy as np
import pytest
from results import assert_same

import tensorconv as tc

A = np.array
frozendict = getattr(builtins, "frozendict", None)


def make_spec(shape, dtype):
    return types.SimpleNamespace(shape=shape, dtype=dtype)


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
@pytest.mark.parametrize("size", [2, 10_000])
def test_stack_failing_export_leaves_out_unchanged(cls, size):
    def raise_error(array):
        raise KeyError

    out = {"x": np.zeros((2, size))}
    with pytest.raises(KeyError):
        tc.stack([cls(x=np.ones(size))] * 2, out=out, to=raise_error)
    assert not out["x"].any()
    assert tc.stack([cls(x=np.ones(size))] * 2, out=out, to=np.ndarray.sum)["x"] == 2 * size


def test_stack_unplaceable_mask_leaves_out_unchanged():
    out = (np.zeros((1, 1), int),)
    with pytest.raises(tc.ArgumentError, match="no dict around the field"):
        tc.stack([([1],)], pad=tc.Pad(mask="m"), out=out)
    assert not out[0].any()


@pytest.mark.parametrize("size", [2, 10_000])
def test_stack_padded_rows_may_be_views_of_out(size):
    out = np.arange(2.0 * size).reshape(2, size)
    expected = tc.stack([out[1, 1:], out[0]], pad=0)
    assert_same(tc.stack([out[1, 1:], out[0]], pad=0, out=out), expected)


def test_stack_out_of_many_column_views_needs_no_pairwise_test(monkeypatch):
    calls, shares_memory = [], np.shares_memory
    monkeypatch.setattr(
        np, "shares_memory", lambda *a, **k: calls.append(a) or shares_memory(*a, **k)
    )
    table = np.zeros((2, 300))
    rows = [dict.fromkeys(range(300), value) for value in (1, 2)]
    out = dict(enumerate(table.T))
    tc.stack(rows, out=out)
    assert (table.tolist(), len(calls)) == ([[1] * 300, [2] * 300], 0)
    with pytest.raises(tc.ArgumentError, match=r"it overlaps out\[(7|200)\]"):
        tc.stack(rows, out=out | {200: table[::-1, 7]})


@pytest.mark.parametrize("order", [list, reversed])
def test_stack_out_accepts_a_tuple_and_an_array_in_either_order(order):
    rows = list(order([(3, 4), np.ones(2)]))
    assert tc.stack(rows, out=np.zeros((2, 2))).tolist() == list(order([[3, 4], [1, 1]]))
    records = [{"x": row} for row in rows]
    assert_same(tc.stack(records, out={"x": np.zeros((2, 2))}), {"x": A(rows, float)})


def test_stack_lists_of_text_and_nulls_equal_tuples_in_any_order():
    for rows in itertools.permutations([["a", None], ["b", 1], [None, None], [None, 2.5]]):
        assert_same(tc.stack(rows, missing=0), list(tc.stack(map(tuple, rows), missing=0)))
    with pytest.raises(tc.ConversionError, match="missing") as caught:
        tc.stack([{"x": ["a", None]}, {"x": ["b", 1]}])
    assert caught.value.path == (0, "x", 1)


@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"pad": {"b": tc.Pad(mask="m")}}])
@pytest.mark.parametrize("row", [[], (), np.empty(0)])
def test_stack_empty_rows_take_inner_axes_from_spec(options, row):
    spec = {"b": make_spec([None, 4], "float32")}
    assert_same(
        tc.stack([{"b": row}] * 2, spec=spec, **options)["b"], np.empty((2, 0, 4), "float32")
    )
    assert_same(tc.convert({"b": row}, spec=spec)["b"], np.empty((0, 4), "float32"))
    assert tc.stack([{"b": row}], spec=spec, pad=tc.Pad(length=3))["b"].shape == (1, 3, 4)
    assert tc.stack([{"b": row}], spec=spec, pack=True)["b"].shape == (0, 4)


def test_stack_dtype_and_spec_name_an_added_key():
    rows, pad = [{"x": [1]}, {"x": []}], tc.Pad(mask="m", lengths="n")
    batch = tc.stack(rows, pad=pad, dtype={"m": "int64"}, spec={"n": make_spec((), "uint8")})
    assert_same(batch, {"x": A([[1], [0]]), "m": A([[1], [0]]), "n": A([1, 0], "uint8")})


def test_stack_many_fields_get_a_mask_each():
    rows = [{index: [1] * size for index in range(500)} for size in (1, 2)]
    batch = tc.stack(rows, pad={index: tc.Pad(mask=f"m{index}") for index in range(500)})
    assert [batch[f"m{index}"].sum() for index in range(500)] == [3] * 500


@pytest.mark.skipif(frozendict is None, reason="frozendict is new in Python 3.15")
def test_stack_frozendict_records_take_a_mask():
    class Row(frozendict):
        def __new__(cls, ids):
            return super().__new__(cls, x=ids)

    pad = tc.Pad(mask="m")
    for make_row in lambda ids: frozendict(x=ids), Row:
        rows = [make_row([1]), make_row([])]
        for batch in tc.stack(rows, pad=pad), tc.stack([(row,) for row in rows], pad=pad)[0]:
            assert type(batch) is type(rows[0])
            assert_same(dict(batch), {"x": A([[1], [0]]), "m": A([[True], [False]])})
        assert [row["x"].tolist() for row in tc.unstack(batch, pad=pad)] == [[1], []]


def test_stack_sqlite_rows_give_a_dict_of_columns():
    with sqlite3.connect(":memory:") as connection:
        connection.row_factory = sqlite3.Row
        rows = connection.execute("select 1 as a, 'x' as b union all select 2, 'y'").fetchall()
    connection.close()
    assert_same(tc.stack(rows), {"a": A([1, 2]), "b": ["x", "y"]})


def test_stack_namespaces_are_batched_by_field():
    batch = tc.stack(
        [types.SimpleNamespace(x=[1], m=None), types.SimpleNamespace(x=[], m=None)],
        pad=tc.Pad(mask="m"),
    )
    assert_same(vars(batch), {"x": A([[1], [0]]), "m": A([[True], [False]])})


@pytest.mark.parametrize(
    ("rows", "options", "path", "message"),
    [
        (["1"], {"dtype": {"x": "float32"}}, (0, "x"), "str"),
        ([1, "a"], {"pad": 0}, (1, "x"), "text cannot mix"),
        ([1, "a"], {"pad": {"x": 0}}, (1, "x"), "text cannot mix"),
        ([[1], "a"], {"pad": 0}, (1, "x"), "a str has no axis"),
        ([[1], ["a"]], {"pad": 0}, (1, "x", 0), "text cannot mix"),
        ([None, [1, 2]], {}, (0, "x"), "missing="),
        ([1, None], {"pad": 0}, (1, "x"), "missing"),
    ],
)
def test_stack_error_names_the_row_and_the_cause(rows, options, path, message):
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.stack([{"x": row} for row in rows], **options)
    assert caught.value.path == path
