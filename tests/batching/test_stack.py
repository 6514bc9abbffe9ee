import collections
import functools
import itertools
import pickle
import tracemalloc
import types
from typing import NamedTuple

import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from results import assert_same, normalize_result
from strategies import Point, Sample

import tensorconv as tc

A = np.array


class Spec(NamedTuple):
    shape: tuple
    dtype: object


def stack_field(*values, **options):
    return tc.stack([{"x": value} for value in values], **options)["x"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (([1, 2, 3], [4, 5, 6]), A([[1, 2, 3], [4, 5, 6]])),
        (([1, 2], [0.5, 1.5]), A([[1, 2], [0.5, 1.5]])),
        ((A(1, "int8"), np.float32(2)), A([1, 2], "float32")),
        (([], np.empty(0, "int8")), np.empty((2, 0), "int8")),
        (((1, 2), A([3, 4])), A([[1, 2], [3, 4]])),
        (([A([1]), A([2])], A([[3], [4]])), A([[[1], [2]], [[3], [4]]])),
        (((1, 2), [3, 4], A([5, 6])), A([[1, 2], [3, 4], [5, 6]])),
        ((A([[1, 2], [3, 4]], ">i2").T,), A([[[1, 3], [2, 4]]], "int16")),
        (("a", None, b"b"), ["a", None, b"b"]),
        ((["a"], [], ["b", "c"]), [["a"], [], ["b", "c"]]),
    ],
)
def test_stack_field_result_is_independent_of_row_order(values, expected):
    for step in 1, -1:
        result = stack_field(*values[::step])
        assert_same(result, expected[::step])
        assert isinstance(result, list) or (result.flags.c_contiguous and result.flags.writeable)


@pytest.mark.parametrize("row", [1, 254, 255, 256, 598, 599])
@pytest.mark.parametrize("change", [{"a": 0.5}, {"a": 2**40}, {"b": 1}, {"b": True}, {}])
def test_stack_flat_records_with_one_other_row_keep_every_value(row, change):
    rows = [{"a": index, "b": index / 2, "s": str(index)} for index in range(600)]
    rows[row] = rows[row] | change
    rows[row - 1] = dict(reversed(rows[row - 1].items())) if row > 1 else rows[0]
    expected = {key: A([record[key] for record in rows]) for key in "ab"}
    assert_same(tc.stack(rows), expected | {"s": [record["s"] for record in rows]})


def test_stack_uses_first_containers_and_matches_by_key():
    rows = [collections.OrderedDict(w=1, b=(2, 3)), {"b": (5, 6), "w": 4}]
    assert_same(tc.stack(rows), collections.OrderedDict(w=A([1, 4]), b=(A([2, 5]), A([3, 6]))))
    assert_same(tc.stack(iter([Sample(1, None), Sample(2, None)])), Sample(A([1, 2]), None))


def test_stack_unsortable_keys_match():
    assert_same(tc.stack([{int: 1, str: 2}, {str: 4, int: 3}]), {int: A([1, 3]), str: A([2, 4])})


@pytest.mark.parametrize(
    ("values", "error", "path", "message"),
    [
        (({"a": 1}, {"a": 2, "w": 9}), ValueError, (1, "x"), "key 'w' is extra"),
        (
            ({"a": 1}, {"b": 2}),
            ValueError,
            (1, "x"),
            r"'a' is missing \(records\[0\]\['x'\] has it",
        ),
        (
            (A([1, 2]), A([1])),
            ValueError,
            (1, "x"),
            r"\(1,\), but records\[0\]\['x'\] .*\(2,\).*pad",
        ),
        ((A([1]), 1), ValueError, (1, "x"), "a scalar"),
        (((1, 2), (1,)), ValueError, (1, "x"), "has 1 items"),
        (((1, 2), [1, 2]), TypeError, (1, "x"), "it is a list"),
        (([1, 2], (1, 2)), TypeError, (1, "x"), "it is a tuple"),
        ((Point(1, 2), (1, 2)), TypeError, (1, "x"), "it is a tuple"),
        (({"a": 1}, None), ValueError, (1, "x"), "it is a NoneType"),
        ((None, {"a": 1}), ValueError, (1, "x"), "it is a dict"),
        (("a", "b", ("c",)), ValueError, (2, "x"), "it is a tuple"),
        ((1, 2, "a"), ValueError, (2, "x"), "text cannot mix with numbers"),
        ((1, None), ValueError, (1, "x"), "missing"),
        ((1, object()), ValueError, (1, "x"), "got object"),
        (([1, 2**53 + 1], [1, 0.5]), ValueError, (0, "x", 1), "does not fit"),
    ],
)
def test_stack_invalid_record_raises_with_path(values, error, path, message):
    before = normalize_result(values)
    with pytest.raises(error, match=message) as caught:
        stack_field(*values)
    assert caught.value.path == path
    assert normalize_result(values) == before


class AliasedDict(dict):
    def __init__(self, items):
        super().__init__(items)
        vars(self).update(items)


class Slotted(dict):
    __slots__ = ("note",)


class SelfDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


MAPPINGS = [
    *[collections.OrderedDict, collections.UserDict, collections.Counter, collections.ChainMap],
    *[type("Plain", (dict,), {}), AliasedDict, Slotted],
]


@pytest.mark.parametrize("cls", [*MAPPINGS, SelfDict, types.MappingProxyType])
def test_stack_any_mapping_keeps_its_class(cls):
    rows = [cls({"a": 1, "b": 2}), cls({"b": 4, "a": 3})]
    batch = tc.stack(rows)
    assert (type(batch), batch["a"].tolist(), batch["b"].tolist()) == (cls, [1, 3], [2, 4])
    for mismatched in {"a": 1, "c": 2}, {"a": 1}, {"a": 1, "b": 2, "c": 3}:
        with pytest.raises(tc.StructureError, match=r"records\[2\]: key '[bc]' is"):
            tc.stack([*rows, cls(mismatched)])


@pytest.mark.parametrize("cls", [dict, collections.UserDict, types.MappingProxyType])
def test_stack_equal_keys_with_other_hashes_raise(cls):
    for first, second in (0.1, np.float32(0.1)), (np.int64(1), (1, 1)):
        with pytest.raises(tc.StructureError, match=r"records\[1\]: key .* is missing"):
            tc.stack([cls({first: 1}), cls({second: 2})])


def test_stack_attribute_in_one_record_raises():
    rows = list(map(type("Row", (collections.OrderedDict,), {}), [{"x": 1}, {"x": 2}]))
    rows[1].x = rows[1]["x"]
    with pytest.raises(tc.StructureError, match="attribute 'x' is 2, but absent"):
        tc.stack(rows)


def test_stack_ordered_dict_as_instance_dict_has_no_stale_item():
    rows = [collections.OrderedDict(a=1), collections.OrderedDict(a=2)]
    for row in rows:
        row.__dict__ = row
    assert_same(batch := tc.stack(rows), collections.OrderedDict(a=A([1, 2])))
    assert vars(batch) == {}


def test_stack_deques_must_have_equal_lengths():
    rows = [collections.deque([A(1), A(2)]), collections.deque([A(3), A(4)], 2)]
    assert_same(tc.stack(rows), collections.deque([A([1, 3]), A([2, 4])]))
    with pytest.raises(ValueError, match=r"records\[2\]"):
        tc.stack([*rows, collections.deque([A(1)])])


@pytest.mark.parametrize(
    "make",
    [
        *[lambda: Sample(1, 2), lambda: type_with_dict(1, 2)],
        *[functools.partial(cls, {"a": 1}) for cls in MAPPINGS],
    ],
)
def test_stack_differing_attribute_raises(make):
    rows = [make(), make()]
    rows[1].note = "b"
    for records in rows, rows[::-1]:
        with pytest.raises(ValueError, match=r"records\[1\]: attribute 'note' is"):
            tc.stack(records)
    rows[0].note = "b"
    assert tc.stack(rows).note == "b"


type_with_dict = type("Row", (Point,), {})


def test_stack_dtype_missing_and_to_apply():
    rows = [{"a": 1, "b": 0.1, "c": None, "d": "x"}, {"a": 2, "b": 1, "c": [1, 2], "d": None}]
    result = tc.stack(rows, dtype={"a": "int8"}, float_dtype="float32", missing={"c": 0})
    expected = {"a": A([1, 2], "int8"), "b": A([0.1, 1], "float32"), "c": A([[0, 0], [1, 2]])}
    assert_same(result, expected | {"d": ["x", None]})
    assert stack_field("a", "bc", dtype={"x": str}).dtype == np.dtypes.StringDType()
    assert stack_field(1, 2, to=np.ndarray.tolist) == [1, 2]


def test_stack_is_leaf_makes_container_one_field():
    assert stack_field(
        {"a": 1}, {}, is_leaf=lambda value: type(value) is dict and "x" not in value
    ) == [
        {"a": 1},
        {},
    ]
    assert_same(
        stack_field((1, 2), (3, 4), is_leaf=lambda v: type(v) is tuple), A([[1, 2], [3, 4]])
    )


def test_stack_spec_sets_dtype_and_checks_shape():
    spec = {"x": Spec((2,), "float32")}
    assert_same(stack_field((1, 2), [3, 4], spec=spec), A([[1, 2], [3, 4]], "float32"))
    assert_same(stack_field(None, spec=spec, missing=0), np.zeros((1, 2), "float32"))
    assert_same(stack_field(spec=spec), np.empty((0, 2), "float32"))
    split = {"x": [Spec((), "int8"), Spec((), "bool")]}
    assert_same(stack_field([5, 1], [6, 0], spec=split), [A([5, 6], "int8"), A([True, False])])
    with pytest.raises(ValueError, match=r"records\[0\]\['x'\]: it has shape \(1,\), but its spec"):
        stack_field([1], [2], spec=spec)


@pytest.mark.parametrize("records", [[], {"a": [1]}, "ab", 3])
def test_stack_non_sequence_raises(records):
    with pytest.raises(tc.ArgumentError):
        tc.stack(records)


@pytest.mark.parametrize("width", [2, 10_000])
def test_stack_rows_may_be_views_of_out(width):
    out = {"x": np.zeros((width, 3), "float32").T, "n": np.zeros(3, ">i2")}
    rows = [{"x": np.full(width, n, "float32"), "n": n, "s": "a"} for n in range(3)]
    batch = tc.stack(rows, out=out)
    assert batch["x"] is out["x"]
    assert batch["n"] is out["n"]
    tc.stack(tc.unstack(batch)[::-1], out=out)
    assert out["x"][:, 0].tolist() == out["n"].tolist() == [2, 1, 0]


def test_stack_failure_leaves_out_unchanged():
    frame = np.ones(10_000)
    out = {"a": np.zeros((2, 10_000)), "b": np.zeros(2, "uint8")}
    with pytest.raises(tc.ConversionError, match=r"records\[1\]\['b'\]: 300 does not fit uint8"):
        tc.stack([{"a": frame, "b": 1}, {"a": frame, "b": 300}], out=out)
    assert not out["a"].any()
    assert not out["b"].any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"x": np.zeros((2, 1))}, r"it has shape \(2, 1\), but the batch has \(2,\)"),
        ({"x": np.broadcast_to(0, 2)}, "can be written"),
        ({"x": np.ma.zeros(2)}, "can be written"),
        ({"x": [0, 0]}, "matches nothing"),
        ({"y": np.zeros(2)}, "matches nothing"),
        (np.zeros(2), "an array of its own"),
    ],
)
def test_stack_invalid_out_raises(out, message):
    with pytest.raises(tc.ArgumentError, match=message):
        stack_field(1, 2, out=out)


def test_stack_partial_pickles_under_public_names():
    collate = functools.partial(tc.stack, pad=tc.Pad(-1, multiple_of=2))
    assert b"_core" not in pickle.dumps(collate)
    assert b"_rules" not in pickle.dumps(collate)
    assert_same(pickle.loads(pickle.dumps(collate))([[1]]), A([[1, -1]]))


def test_stack_peak_memory_is_the_outputs():
    rows = [{"a": n, "b": [0.5, n], "c": (True, np.ones(2, "float32"))} for n in range(20_000)]
    tracemalloc.start()
    size = sum(array.nbytes for array in tc.nest.flatten(tc.stack(rows)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The pure core gathers a column that mixes types before it converts it.
    assert peak < size * (1.05 if tc.CORE == "compiled" else 2.5)


def try_stack(rows, **options):
    try:
        return tc.stack(rows, **options)
    except tc.TensorconvError:
        return None


def normalize_fields(structure):
    return [(path, normalize_result(leaf)) for path, leaf in get_fields(structure)]


def get_fields(batch):
    def unwrap_sample(value):
        return vars(value) if isinstance(value, Sample) else value

    def is_list_field(value):
        return type(value) is list and not any(isinstance(item, np.ndarray) for item in value)

    return tc.nest.flatten_with_tuple_paths(unwrap_sample(batch), is_leaf=is_list_field)


@given(strategies.record_lists(), st.randoms(), st.sampled_from([None, 0]))
def test_stack_shuffled_rows_change_only_order(rows, random, pad):
    order = random.sample(range(len(rows)), len(rows))
    batch = try_stack(rows, pad=pad)
    shuffled = try_stack([rows[index] for index in order], pad=pad)
    assert (batch is None) == (shuffled is None)
    if batch is not None:
        for (path, original), (_, permuted) in zip(
            get_fields(batch), get_fields(shuffled), strict=True
        ):
            if isinstance(original, list):
                original = [original[index] for index in order]
            assert normalize_result(
                original[order] if isinstance(original, np.ndarray) else original
            ) == normalize_result(permuted), path


@given(strategies.record_lists(), st.booleans())
def test_unstack_inverts_stack_and_concat_joins(rows, copy):
    batch = try_stack(rows)
    if batch is not None and any(leaf is not None for _, leaf in get_fields(batch)):
        records = tc.unstack(batch, copy=copy)
        assert len(records) == len(rows)
        assert_same(tc.stack(records), batch)
        assert normalize_fields(tc.concat([batch, batch])) == normalize_fields(
            tc.stack(records + records)
        )


def test_stack_overlapping_out_arrays_raise():
    records, memory = [{"a": 1, "b": 2}] * 2, np.zeros(4)
    for a, b in (np.zeros(2),) * 2, (memory[:2], memory[1:3]), (memory[1::-1], memory[::3]):
        with pytest.raises(tc.TensorconvError, match=r"it overlaps out\['a'\]"):
            tc.stack(records, out={"a": a, "b": b})
    assert not memory.any()
    tc.stack(records, out={"a": memory[::2], "b": memory[::-2]})
    assert memory.tolist() == [1, 2, 1, 2]


def test_stack_out_mask_overlapping_a_field_raises():
    out = dict.fromkeys("am", np.zeros((1, 1), bool))
    with pytest.raises(tc.TensorconvError, match="it overlaps"):
        tc.stack([{"a": [False]}], pad={"a": tc.Pad(mask="m")}, out=out)


@pytest.mark.parametrize("strides", [(0, 8), (8, 8), (16, 4)])
def test_stack_self_overlapping_out_raises(strides):
    out = np.lib.stride_tricks.as_strided(np.zeros(4), (2, 2), strides)
    with pytest.raises(tc.TensorconvError, match="its entries overlap"):
        tc.stack([[1, 2], [3, 4]], out=out)


def test_stack_missing_fills_named_null_field():
    assert_same(stack_field(None, None, dtype={"x": "f4"}, missing=7), A([7, 7], "f4"))
    assert_same(stack_field(None, out={"x": np.zeros((1, 2), "i1")}, missing=7), A([[7, 7]], "i1"))
    assert_same(tc.convert({"x": None}, dtype={"x": "f4"}, missing=7), {"x": A(7, "f4")})
    for options in {"missing": 7}, {"dtype": {"x": "f4"}}, {"dtype": "f4", "missing": 7}:
        assert stack_field(None, None, **options) is None


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("others", [[[{"a": 1}] * 2], [[]], [[], [{"a": 1}] * 2], [["a"]]])
def test_stack_differing_lists_of_records_need_is_leaf(others, pad):
    for rows in itertools.permutations([[{"a": 1}], *others]):
        with pytest.raises(ValueError, match=r"records\[1\]\['x'\]: .* with `is_leaf`"):
            stack_field(*rows, pad=pad)
        assert stack_field(*rows, pad=pad, is_leaf=lambda value: type(value) is list) == list(rows)


def test_stack_accepts_attribute_dicts_as_options():
    class Config(dict):
        __getattr__ = dict.__getitem__

    assert_same(stack_field([1], [], dtype=Config(x="i1"), pad=Config(x=9)), A([[1], [9]], "i1"))
    assert_same(stack_field(1, spec=Config(x=Config(shape=(), dtype="i1"))), A([1], "i1"))
    with pytest.raises(tc.ConversionError, match="convert and stack take whole structures"):
        tc.asarray(Config(x=1))


def test_stack_null_row_with_spec_raises_with_row_path():
    with pytest.raises(tc.ConversionError, match="missing") as caught:
        tc.stack([None, [1, 2]], spec=np.zeros(2))
    assert caught.value.path == (0,)
