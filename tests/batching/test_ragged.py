"""Padding on any axis, packing, kept and optional fields, `axis`, and their inverses."""

import collections
import dataclasses
import tracemalloc
import types
from decimal import Decimal

import numpy as np
import pytest
from results import assert_same

import tensorconv as tc

A = np.array
T, F = True, False


def stack_field(rows, **options):
    return tc.stack([{"x": row} for row in rows], **options)


def pad_field(rows, *args, **kwargs):
    return stack_field(rows, pad={"x": tc.Pad(*args, **kwargs)})


ROW_FORMS = {
    "array": lambda row: row,
    "list": np.ndarray.tolist,
    "list of arrays": list,
    "Fortran order": np.asfortranarray,
    "big-endian": lambda row: row.astype(">i8"),
    "masked": np.ma.array,
    "reversed strides": lambda row: row[::-1].copy()[::-1],
}


@pytest.mark.parametrize("form", ROW_FORMS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("value", [0, -1])
@pytest.mark.parametrize("axes", [(0,), (-1,), (1, 2), (2, 0), (0, 1, 2)])
def test_stack_pad_axes_equals_numpy_pad(form, side, value, axes):
    shapes = [[size if axis in np.mod(axes, 3) else 2 for axis, size in enumerate(sizes)]
              for sizes in ((1, 3, 2), (3, 1, 4), (2, 2, 1))]  # fmt: skip
    rows = [np.arange(1, 1 + np.prod(shape)).reshape(shape) for shape in shapes]
    pad = tc.Pad(value, axis=axes, side=side, mask="m", lengths="n")
    batch = stack_field(map(ROW_FORMS[form], rows), pad={"x": pad})
    widths = [
        [(0, n) if side == "right" else (n, 0) for n in np.max(shapes, 0) - s] for s in shapes
    ]
    expected = A(
        [np.pad(row, w, constant_values=value) for row, w in zip(rows, widths, strict=True)]
    )
    other_axes = tuple(1 + axis for axis in range(3) if axis not in np.mod(axes, 3))
    mask = (expected > 0).any(axis=other_axes)
    assert_same(batch, {"x": expected, "m": mask, "n": A(shapes)[:, axes].copy()})
    assert_same(tc.unstack(batch, pad={"x": pad}), [{"x": row} for row in rows])


@pytest.mark.parametrize("side", ["left", "right"])
def test_stack_large_rows_pad_every_element(side):
    rows = [np.full((3, 150 + n, 200 - n), n + 1, "uint8") for n in range(4)]
    batch = pad_field(rows, axis=(1, 2), side=side, lengths="n")
    assert batch["x"].sum() == sum(row.sum() for row in rows)
    assert_same(
        [row["x"] for row in tc.unstack(batch, pad=tc.Pad(axis=(1, 2), side=side, lengths="n"))],
        rows,
    )


@pytest.mark.parametrize(("side", "value"), [("left", 0), ("right", 0), ("left", 255)])
@pytest.mark.parametrize("shape", [(3, 200, 300), (2000, 4, 30)])
def test_stack_many_large_rows_equal_slice_loop(side, value, shape):
    rows = [np.full((*shape[:2], shape[2] - n % 7), n + 1, "uint8") for n in range(40)]
    expected = np.full((40, *shape), value, "uint8")
    for target, row in zip(expected, rows, strict=True):
        target[..., slice(-row.shape[2], None) if side == "left" else slice(row.shape[2])] = row
    pad = tc.Pad(value, axis=-1, side=side)
    assert np.array_equal(tc.stack(rows, pad=pad), expected)
    assert np.array_equal(tc.stack(rows, pad=pad, out=np.ones_like(expected)), expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("value", [0, -100])
@pytest.mark.parametrize("last", [True, 2**40, 0.5, np.int8(3)])
def test_stack_int_lists_with_one_other_item_keep_every_value(side, value, last):
    rows = [[1], [2, 3], [4, 5, last], [6]]
    padding = [[value] * (3 - len(row)) for row in rows]
    pairs = zip(*((padding, rows) if side == "left" else (rows, padding)), strict=True)
    assert_same(tc.stack(rows, pad=tc.Pad(value, side=side)), A([a + b for a, b in pairs]))


def test_stack_lists_ragged_at_two_levels_get_exact_mask():
    rows = [[[1], [], [2, 3]], [], [[4], []]]
    pad = tc.Pad(-1, axis=(0, 1), mask="m", lengths="n")
    batch = stack_field(rows, pad={"x": pad})
    assert batch["x"].tolist() == [
        [[1, -1], [-1, -1], [2, 3]],
        [[-1, -1]] * 3,
        [[4, -1], [-1, -1], [-1, -1]],
    ]
    assert_same(batch["m"], batch["x"] > 0)
    assert batch["n"].tolist() == [[3, 2], [0, 0], [2, 1]]
    assert [[list(item) for item in row["x"]] for row in tc.unstack(batch, pad=pad)] == rows


@pytest.mark.parametrize("form", [list, A])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_length": 9}, [[1, 2, 3], [4, 0, 0]]),
        ({"max_length": 8, "multiple_of": 4}, [[1, 2, 3, 0], [4, 0, 0, 0]]),
        ({"max_length": 2, "truncate": True}, [[1, 2], [4, 0]]),
        ({"max_length": 2, "truncate": "right", "side": "left"}, [[1, 2], [0, 4]]),
        ({"max_length": 2, "truncate": "left"}, [[2, 3], [4, 0]]),
        ({"length": 2, "truncate": "left", "side": "left"}, [[2, 3], [0, 4]]),
    ],
)
def test_stack_max_length_and_truncate(form, options, expected):
    batch = pad_field([form([1, 2, 3]), form([4])], lengths="n", **options)
    assert_same(batch, {"x": A(expected), "n": np.count_nonzero(expected, axis=1).astype("int64")})


def test_stack_sizes_per_axis():
    rows = [np.arange(6).reshape(2, 3), np.ones((1, 1), int)]
    batch = pad_field(rows, axis=(1, 0), max_length=(2, None), multiple_of=(1, 3), truncate="left")
    assert batch["x"].tolist() == [[[1, 2], [4, 5], [0, 0]], [[1, 0], [0, 0], [0, 0]]]


def test_stack_group_shares_one_length():
    rows = [{"a": [1], "b": [1, 2, 3], "c": [1], "d": ["w"]}]
    pad = {"a": tc.Pad(group="g"), "b": tc.Pad(group="g"), "c": 0, "d": tc.Pad("", group="g")}
    assert {key: array.shape[1] for key, array in tc.stack(rows, pad=pad).items()} == {
        "a": 3,
        "b": 3,
        "c": 1,
        "d": 3,
    }


def test_stack_list_of_mappings_gives_one_array_per_key():
    boxes = [[], [{"at": [1, 2], "id": 7, "name": "a"}, {"name": "b", "id": 8, "at": [3, 4]}]]
    pad = {"x": tc.Pad(-1, mask="m")}
    batch = stack_field(boxes, pad=pad, dtype={"x": {"at": "float32"}})
    expected = {
        "at": A([[[-1, -1], [-1, -1]], [[1, 2], [3, 4]]], "float32"),
        "id": A([[-1, -1], [7, 8]]),
        "name": [[], ["a", "b"]],
    }
    assert_same(batch, {"x": expected, "m": A([[F, F], [T, T]])})
    rows = tc.unstack(batch, pad=pad)
    assert [[box | {"at": box["at"].tolist()} for box in row["x"]] for row in rows] == boxes
    packed = stack_field(boxes, pack={"x": tc.Pack(offsets="o")}, to=np.ndarray.tolist)
    assert (packed["x"]["id"], packed["o"]) == ([7, 8], [0, 0, 2])


@pytest.mark.parametrize("form", [list, tuple, A])
def test_stack_pack_adds_offsets_positions_and_segments(form):
    pack = {"x": tc.Pack(offsets="o", positions="p", segments="s")}
    rows = [{"x": form(ids), "n": n} for n, ids in enumerate([[5, 6, 7], [], [8]])]
    batch = tc.stack(rows, pack=pack)
    expected = {"o": A([0, 3, 3, 4], "int32"), "p": A([0, 1, 2, 0]), "s": A([0, 0, 0, 2])}
    assert_same(batch, {"x": A([5, 6, 7, 8]), "n": A([0, 1, 2])} | expected)
    assert [(r["x"].tolist(), r["n"]) for r in tc.unstack(batch, pack=pack)] == [
        ([5, 6, 7], 0),
        ([], 1),
        ([8], 2),
    ]
    assert tc.stack(rows, pack=pack, dtype={"o": "int64", "p": "uint8"})["p"].dtype == np.uint8


def test_stack_one_pad_for_all_skips_packed_and_kept_fields():
    rows = [dict.fromkeys("abc", ids) for ids in ([1], [2, 3])]
    batch = tc.stack(rows, pad=0, pack={"b": True}, keep={"c"})
    assert_same(batch, {"a": A([[1, 0], [2, 3]]), "b": A([1, 2, 3]), "c": [[1], [2, 3]]})


def test_stack_keep_returns_the_rows_own_values():
    cycle = []
    cycle.append(cycle)
    values = [cycle, {"a": 1}, np.zeros(2), None, (1, 2)]
    for keep in {"x"}, frozenset("x"), {"x": True}:
        kept = stack_field(values, keep=keep)["x"]
        assert list(map(id, kept)) == list(map(id, values))
    assert stack_field([{"y": 1}, {"y": 2}], keep={"x": {"y": True}}) == {"x": {"y": [1, 2]}}


@pytest.mark.parametrize(
    "cls", [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]
)
def test_stack_optional_key_counts_as_none(cls):
    rows = [cls({"a": 1}), cls({"c": [5], "a": 2}), cls({"a": 3, "b": 0.5})]
    options = {"optional": {"b", "c", "d"}, "missing": {"b": -1, "d": 0}}
    pad = {"c": 0, "d": tc.Pad(mask="m")}
    batch = tc.stack(rows, pad=pad, dtype={"d": "int8", "m": "int8"}, **options)
    assert type(batch) is cls
    assert_same(dict(batch), {"a": A([1, 2, 3]), "c": A([[0], [5], [0]]), "b": A([-1, -1, 0.5])})


def test_stack_optional_mapping_makes_its_keys_optional():
    infos = [{}, {"lives": 3, "episode": {"r": 1.5}}, {"note": "a"}]
    rows = [{"info": info} for info in infos] + [{}]
    expected = {
        "lives": A([0, 3, 0, 0]),
        "episode": {"r": A([0, 1.5, 0, 0])},
        "note": [None, None, "a", None],
    }
    assert_same(tc.stack(rows, optional={"info"}, missing=0), {"info": expected})
    assert tc.stack(rows, optional={"info"}, keep={"info"}) == {"info": [*infos, None]}


@pytest.mark.parametrize("axis", [1, -1])
def test_stack_axis_moves_the_batch_axis(axis):
    rows = [{"x": np.ones((n, 2)), "s": "a"} for n in (1, 3, 2, 0)]
    pad = {"x": tc.Pad(mask="m", lengths="n")}
    batch, first = tc.stack(rows, pad=pad, axis=axis), tc.stack(rows, pad=pad)
    assert_same(batch, first | {key: np.moveaxis(first[key], 0, axis) for key in "xm"})
    assert batch["x"].flags.c_contiguous
    assert_same(tc.unstack(batch, axis=axis, pad=pad), rows)
    out = {"x": np.zeros_like(batch["x"])}
    assert_same(tc.stack(rows, pad=pad, axis=axis, out=out), batch)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("axis", [0, 1])
def test_concat_pad_equals_stack_of_all_records(side, axis):
    rows = [{"x": np.full((n, 2), n), "y": [n]} for n in (1, 0, 3, 2)]
    pad = tc.Pad(-1, side=side, mask="m", lengths="n", multiple_of=2)
    options = {"pad": {"x": pad}, "axis": axis}
    batches = [tc.stack(part, **options) for part in (rows[:2], rows[2:])]
    assert_same(tc.concat(batches, **options), tc.stack(rows, **options))


def test_unstack_and_concat_treat_a_kept_list_as_rows():
    rows = [{"boxes": np.full((2, 2), n), "ids": np.arange(n)} for n in (1, 2)]
    options = {"keep": {"boxes"}, "pad": tc.Pad(mask="m")}
    batch = tc.stack(rows, **options)
    assert_same(tc.unstack(batch, **options), rows)
    assert_same(tc.concat([tc.stack([row], **options) for row in rows], **options), batch)
    with pytest.raises(tc.ArgumentError, match="matches nothing"):
        tc.unstack(batch, keep={"box"})


def test_unstack_ignores_entries_for_an_absent_optional_key():
    options = {"pad": {"x": tc.Pad(mask="m"), "y": 0}, "optional": {"y"}}
    assert_same(tc.unstack(stack_field([[1]], **options), **options), [{"x": A([1])}])


def test_stack_truncated_list_of_mappings_truncates_its_text():
    items = [{"k": 1, "s": "p"}, {"k": 2, "s": "q"}]
    batch = pad_field([items], max_length=1, truncate="left")
    assert_same(batch, {"x": {"k": A([[2]]), "s": [["q"]]}})
    with pytest.raises(tc.ConversionError, match="max_length is 1"):
        pad_field([[{"s": "p"}] * 2], max_length=1)


def test_concat_pad_adds_an_absent_mask():
    batch = tc.concat(
        [{"x": A([[1]]), "n": A([1])}, {"x": [[2, 3]], "n": [2]}], pad=tc.Pad(mask="m")
    )
    assert_same(batch, {"x": A([[1, 0], [2, 3]]), "n": A([1, 2]), "m": A([[T, F], [T, T]])})


def test_unstack_sets_a_placeholder_back_to_none():
    record = dataclasses.make_dataclass("Record", ["x", "m"])
    pad = {"x": tc.Pad(mask="m")}
    rows = tc.unstack(tc.stack([record([1], None), record([2, 3], None)], pad=pad), pad=pad)
    assert [(row.x.tolist(), row.m) for row in rows] == [([1], None), ([2, 3], None)]


def test_stack_no_records_pads_and_packs_the_spec():
    spec = {"x": types.SimpleNamespace(shape=(None, 2), dtype="int8")}
    packed = tc.stack([], spec=spec, pack={"x": tc.Pack(offsets="o")})
    assert_same(packed, {"x": np.empty((0, 2), "int8"), "o": A([0], "int32")})
    padded = tc.stack([], spec=spec, pad={"x": tc.Pad(length=3, lengths="n")})
    assert_same(padded, {"x": np.empty((0, 3, 2), "int8"), "n": np.empty(0, "int64")})


def test_stack_decimal_pad_value_takes_the_requested_dtype():
    batch = stack_field([[1], []], pad={"x": tc.Pad(Decimal("0.5"))}, dtype="float32")
    assert_same(batch["x"], A([[1], [0.5]], "float32"))


@pytest.mark.parametrize(
    ("rows", "options", "path", "message"),
    [
        ([np.ones((2, 1)), np.ones((2, 3))], {}, (1, "x"), r"axis 1 differs.*Pad\(axis=1\)"),
        (
            [np.ones((3, 1, 1)), np.ones((3, 1, 2)), np.ones((3, 2, 1))],
            {},
            (1, "x"),
            r"Pad\(axis=\(1, 2\)\)",
        ),
        ([np.ones((1, 1)), np.ones((2, 3))], {"pad": 0}, (1, "x"), r"Pad\(axis=\(0, 1\)\)"),
        ([[[1], [2, 3]]], {}, (0, "x", 1), r"Pad\(axis=\(0, 1\)\)"),
        ([[[1], [2, 3]]], {"pad": tc.Pad(axis=1)}, (0, "x", 1), r"Pad\(axis=\(0, 1\)\)"),
        (
            [np.ones((1, 1)), np.ones((2, 3))],
            {"pad": tc.Pad(axis=1)},
            (1, "x"),
            "2 items on axis 0",
        ),
        (
            [[1], [1, 2, 3]],
            {"pad": tc.Pad(max_length=2)},
            (1, "x"),
            "max_length is 2; set truncate",
        ),
        (
            [[0, 1, 2, 300]],
            {"pad": tc.Pad(length=2, truncate="left"), "dtype": "u1"},
            (0, "x", 3),
            "300",
        ),
        (
            [[1]],
            {"pad": {"x": tc.Pad(axis=1)}},
            ("x",),
            "axis=1 does not fit rows that have 1 axes",
        ),
        ([[{"a": 1}], [{"a": 1}, {"b": 1}]], {"pad": {"x": 0}}, (1, "x", 1), "key 'a' is missing"),
        ([[{"a": 1}], [{"a": 1}, {"a": None}]], {"pad": {"x": 0}}, (1, "x", 1, "a"), "missing"),
        ([[{"a": 1}], []], {}, (1, "x"), "`keep`.*`pad`"),
        ([[1], 2], {"pack": {"x": True}}, (1, "x"), "no axis 0"),
        ([np.ones((1, 2)), np.ones((1, 3))], {"pack": True}, (1, "x"), r"shape \(1, 3\)"),
        ([[1] * 200] * 2, {"pack": tc.Pack(offsets="o"), "dtype": {"o": "u1"}}, ("o", 2), "400"),
        ([[1]], {"pack": {"x": True}, "pad": {"x": 0}}, ("x",), "pack names the field too"),
        ([[1]], {"keep": {"x"}, "pad": {"x": 0}}, ("x",), "keep names the field too"),
        ([[1]], {"keep": {"x"}, "pack": {"x": True}}, ("x",), "keep names the field too"),
        ([[1]], {"keep": {"y"}}, (), "key 'y' matches nothing"),
        ([[1]], {"pack": True, "axis": 1}, (), "pack cannot be combined with axis"),
        ([1], {"axis": 1}, ("x",), "no axis 1"),
        ([{"a": 1}, {}], {}, (1, "x"), "`optional`"),
        ([{"a": 1}, {}], {"optional": {"x"}}, (1, "x", "a"), "missing="),
        ([{"a": 1, "b": 1}, {}], {"optional": {"x": {"a": True}}}, (1, "x"), "key 'b' is missing"),
        (
            [{"a": [1], "b": [1]}],
            {"pad": {"x": {"a": tc.Pad(group=0), "b": tc.Pad(group=0, length=2)}}},
            ("x", "b"),
            "group",
        ),
    ],
)
def test_stack_invalid_input_raises_with_path_and_hint(rows, options, path, message):
    with pytest.raises(tc.TensorconvError, match=message) as caught:
        stack_field(rows, **options)
    assert caught.value.path == path


@pytest.mark.parametrize(
    "options",
    [
        {"axis": ()},
        {"axis": (0, 0)},
        {"axis": 0.5},
        {"length": (1, 2)},
        {"length": 2, "max_length": 2},
        {"max_length": 6, "multiple_of": 4},
        {"max_length": 2, "truncate": "middle"},
        {"mask": "m", "lengths": "m"},
        {"mask": []},
    ],
)
def test_pad_invalid_argument_raises(options):
    with pytest.raises(tc.ArgumentError):
        tc.Pad(**options)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"x": np.ones((1, 2))}, {"pad": {"x": 0}}, "needs a mask or lengths"),
        ({"x": np.ones(2)}, {"pack": {"x": True}}, "needs offsets"),
        ({"x": np.ones((1, 2))}, {"pad": {"x": tc.Pad(mask="m")}}, "no key 'm'"),
        ({"x": np.ones((1, 2))}, {"pad": {"y": 0}}, "matches nothing"),
        ({"x": np.ones((1, 2)), "n": [3]}, {"pad": tc.Pad(lengths="n")}, "must lie between"),
        ({"x": np.ones((1, 2)), "m": [[F, T]]}, {"pad": tc.Pad(mask="m")}, "padding on the right"),
        ({"x": np.ones(2), "o": [0, 1]}, {"pack": {"x": tc.Pack(offsets="o")}}, "must rise from 0"),
        (
            {"x": np.ones(2), "o": [0, 2, 2]},
            {"pack": tc.Pack(offsets="o")},
            "name the packed fields",
        ),
    ],
)
def test_unstack_unusable_layout_raises(batch, options, message):
    with pytest.raises(tc.TensorconvError, match=message):
        tc.unstack(batch, **options)


def test_concat_pad_never_truncates():
    with pytest.raises(tc.ConversionError, match="concat does not truncate"):
        tc.concat([A([[1, 2, 3]])], pad=tc.Pad(length=2, truncate=True))


@pytest.mark.skipif(tc.CORE != "compiled", reason="the pure core converts before it pads")
@pytest.mark.parametrize("form", [list, A])
@pytest.mark.parametrize("options", [{"pad": tc.Pad(mask="m")}, {"pack": tc.Pack(positions="p")}])
def test_stack_ragged_peak_memory_is_the_outputs(form, options):
    rows = [{"x": form(range(100 + row % 100))} for row in range(2000)]
    tracemalloc.start()
    size = sum(array.nbytes for array in tc.stack(rows, **options).values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * size
