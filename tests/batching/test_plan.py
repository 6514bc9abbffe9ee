"""The plan cache, and the one data path of stack, concat and convert."""

import collections
import dataclasses
import enum
import gc
import pickle
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
from results import assert_same

import tensorconv as tc
from tensorconv import batching
from tensorconv.batching import _fields, _lookup_py, _plan
from tensorconv.bench import inputs

A = np.array
compiled_only = pytest.mark.skipif(tc.CORE != "compiled", reason="the pure core has no fast path")


def record_calls(monkeypatch, name, *modules):
    """Return the list that receives the arguments of each call of the function `name`."""
    calls, function = [], getattr(modules[0], name)
    for module in modules:
        monkeypatch.setattr(module, name, lambda *args: (calls.append(args), function(*args))[1])
    return calls


def make_token_rows(convert_ids=list):
    return [{"ids": convert_ids(range(1, n)), "label": n, "text": "a"} for n in (4, 1, 3)]


STEPS = [inputs.make_rl_step(seed) for seed in range(4)]
FLAT_RECORDS = [inputs.make_flat_record(row) for row in range(4)]
IMAGES = [np.ones((3, size, 9 - size), "uint8") for size in (4, 5)]
HEADLINE_CALLS = {
    "steps": lambda: tc.stack(STEPS),
    "flat records": lambda: tc.stack(FLAT_RECORDS, float_dtype="float32"),
    "frames": lambda: tc.stack([{"frame": np.ones((84, 84, 4), "uint8")}] * 3),
    "ints, then floats": lambda: tc.stack([{"reward": 0}, {"reward": 0.5}]),
    "nulls": lambda: tc.stack([{"x": None}, {"x": [1, None]}], missing=0),
    "padded lists": lambda: tc.stack(make_token_rows(), pad={"ids": tc.Pad(mask="m", lengths="n")}),
    "padded arrays": lambda: tc.stack(make_token_rows(lambda ids: A(ids, int)), pad=-1),
    "padded images": lambda: tc.stack(IMAGES, pad=tc.Pad(axis=(1, 2))),
    "nested lists": lambda: tc.stack([[[1], []], [[2, 3]]], pad=tc.Pad(axis=(0, 1))),
    "groups": lambda: tc.stack([{"a": [1], "b": [2, 3]}], pad=tc.Pad(group=0)),
    "pack": lambda: tc.stack(make_token_rows(), pack={"ids": tc.Pack(offsets="o", positions="p")}),
    "keep, optional": lambda: tc.stack([{"a": {}}, {"b": 1}], keep={"a"}, optional=True, missing=0),
    "axis": lambda: tc.stack([[1], [2, 3]], pad=0, axis=1),
    "combined options": lambda: tc.stack(
        FLAT_RECORDS,
        spec=tc.convert(FLAT_RECORDS[0]),
        out={"weight": np.zeros(4)},
        missing=0,
        pad={"features": tc.Pad(mask="m")},
        to=np.ndarray.copy,
    ),
    "convert": lambda: tc.convert([STEPS[0], inputs.make_parameters(), {"ids": [1], "s": "a"}]),
    "convert with options": lambda: tc.convert(
        {"a": [1], "b": 0.5}, dtype={"a": "int8"}, copy=True
    ),
    "concat": lambda: tc.concat([tc.stack(make_token_rows(), pad=0)] * 2),
    "concat with pad": lambda: tc.concat([{"x": np.ones((2, n))} for n in (1, 2)], pad=0),
}


@compiled_only
@pytest.mark.parametrize("name", HEADLINE_CALLS)
def test_headline_call_never_reaches_fallback(name, monkeypatch):
    calls = record_calls(monkeypatch, "finish_field", _fields)
    HEADLINE_CALLS[name]()
    assert calls == []


@compiled_only
def test_stack_uncommon_field_goes_alone_to_fallback(monkeypatch):
    calls = record_calls(monkeypatch, "finish_field", _fields)
    batch = tc.stack([{"a": 1, "b": np.datetime64(day, "D"), "c": [0.5]} for day in (1, 2)])
    assert [index for _, index, _ in calls] == [1]
    assert_same(batch["b"], A([1, 2], "M8[D]"))


class Producer:
    def __init__(self, values):
        self.values, self.call_count = values, 0

    def __array__(self, dtype=None, copy=None):
        self.call_count += 1
        return A(self.values)


@pytest.mark.parametrize("values", [([1, 2], [0.5, 2]), (["a", "b"], ["c", "d"]), ([1, 2], ["a"])])
@pytest.mark.parametrize(
    "call",
    [
        tc.stack,
        tc.concat,
        tc.convert,
        lambda rows: tc.convert(rows, dtype="float32"),
        lambda rows: tc.stack(rows, pad={"x": tc.Pad(mask="m", group=0)}),
        lambda rows: tc.stack(rows, pack={"x": True}),
        lambda rows: tc.stack([rows[0] | {"y": (1,)}, rows[1] | {"y": A([1])}]),
        lambda rows: tc.stack(rows, out={"x": np.zeros((2, 2))}, spec={"x": np.zeros(2)}),
    ],
)
def test_array_protocol_runs_at_most_once(call, values):
    rows = [{"x": Producer(each)} for each in values]
    try:
        call(rows)
    except tc.TensorconvError:
        assert {row["x"].call_count for row in rows} <= {0, 1}
    else:
        assert [row["x"].call_count for row in rows] == [1, 1]


def test_stack_equal_options_compile_one_plan(monkeypatch):
    calls = record_calls(monkeypatch, "compile_plan", _plan, _lookup_py)
    for length in range(1, 5):
        rows = [{"once": (1,) * length, "info": {str(length): 0}}]
        tc.stack(rows, pad={"once": tc.Pad(0.0, mask="m")}, keep={"info"}, dtype={"once": "f4"})
    assert len(calls) == 1


def test_stack_many_containers_that_become_leaves_compile_one_more_plan(monkeypatch):
    calls = record_calls(monkeypatch, "compile_plan", _plan, _lookup_py)
    keys = [f"forced {index}" for index in range(200)]
    rows = [dict.fromkeys(keys, (1, 2))]
    rows += [
        {key: A([3, 4]) if i % 3 == n else (3, 4) for i, key in enumerate(keys)} for n in range(3)
    ]
    batch = tc.stack(rows, dtype={keys[0]: "int8"})
    assert len(calls) == 2
    assert all(array.tolist() == [[1, 2], [3, 4], [3, 4], [3, 4]] for array in batch.values())


@pytest.mark.parametrize("wrap", [lambda value: value, tc.Pad, lambda value: {"x": tc.Pad(value)}])
def test_stack_equal_pad_values_of_other_types_get_their_own_plans(wrap):
    for value in 0, -0.0, False, 0.0, np.float32(-0.0), np.int8(0), 0j:
        assert_same(tc.stack([{"x": []}], pad=wrap(value))["x"].dtype, A(value).dtype)
        padding = tc.stack([{"x": []}, {"x": [1.5]}], pad=wrap(value))["x"][0, 0]
        assert np.signbit(padding) == np.signbit(np.real(value))


def test_stack_mutated_options_take_effect():
    dtype, spec, fill = (
        {"x": {"y": "int8"}},
        dataclasses.make_dataclass("S", ["shape", "dtype"]),
        A(1),
    )
    rows, spec = [{"x": {"y": [1, None]}}], spec((2,), "int8")
    for name, size, value in ("int8", 2, 1), ("float32", None, 2):
        dtype["x"]["y"], spec.dtype, spec.shape, fill[()] = name, name, (size,), value
        assert tc.stack(rows, dtype=dtype, missing=0)["x"]["y"].dtype == name
        assert_same(
            tc.stack(rows, spec={"x": {"y": spec}}, missing=fill)["x"]["y"], A([[1, value]], name)
        )


def test_stack_equal_structures_keep_their_own_keys_and_classes():
    for record in {1: 1, 0: 2}, {False: 2, True: 1}, collections.OrderedDict({0: 2, 1.0: 1}):
        batch = tc.stack([record], dtype={1: "int8"})
        assert (type(batch), list(map(repr, batch))) == (type(record), list(map(repr, record)))
        assert (batch[1].dtype, batch[0].dtype) == (np.int8, np.int64)


def test_stack_enum_keys_match_options_and_take_masks():
    key = enum.StrEnum("Key", "a b")
    for outer in key:
        rows = [{outer: {key.a: [1]}}, {outer: {key.a: []}}]
        assert tc.stack(rows, pad=tc.Pad(mask="m"))[outer]["m"].tolist() == [[True], [False]]
        assert tc.stack(rows, pad={outer.value: {"a": 7}})[outer]["a"].tolist() == [[1], [7]]


def test_plan_cache_keeps_no_class_or_buffer_alive():
    record, key = dataclasses.make_dataclass("Record", ["x"]), enum.Enum("Key", "a")
    out = np.zeros(1, "int8")
    tc.stack([record({key.a: [1]})], pad=tc.Pad(mask="m"), dtype=record("int8"))
    tc.stack([record({key.a: 1})], dtype={"x": "int8"})
    tc.stack([record(1)], out={"x": out})
    references = list(map(weakref.ref, (record, key, out)))
    del record, key, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_plan_cache_is_bounded():
    def count_plans():
        return sum(type(each) is _plan.BatchPlan for each in gc.get_objects())

    before = count_plans()
    for index in range(600):
        tc.stack([{"x": 1, index: 2}], missing={"x": 0})
        tc.stack([{"x": 1}], missing={"x": index})
    assert count_plans() - before < 250


def test_stack_notices_registered_mapping():
    class Row:
        def __init__(self, items):
            self.data = dict(items)

        def __getitem__(self, key):
            return self.data[key]

        def __iter__(self):
            return iter(self.data)

        def __len__(self):
            return len(self.data)

        def keys(self):
            return self.data.keys()

    rows = [{"row": Row({"a": 1}), "n": 1}]
    assert tc.stack(rows, dtype={"n": "int8"})["row"] == [rows[0]["row"]]
    Mapping.register(Row)
    assert_same(tc.stack(rows, dtype={"n": "int8"})["row"]["a"], A([1]))


@pytest.mark.parametrize(
    "option",
    [
        tc.Pad(-1, axis=(0, 1), max_length=(2, None), truncate="left", lengths="n", group="g"),
        tc.Pack(offsets="o", segments="s"),
    ],
)
def test_pickled_option_gives_the_same_batch(option):
    loaded, name = pickle.loads(pickle.dumps(option)), type(option).__name__.lower()
    rows = [{"x": [[1], [2], [3]]}, {"x": [[4]]}]
    assert loaded == option
    assert_same(tc.stack(rows, **{name: loaded}), tc.stack(rows, **{name: option}))


@pytest.mark.parametrize(
    "options", [{}, {"pad": tc.Pad(-1, side="left", mask="m")}, {"pack": True}]
)
def test_stack_into_writes_every_numeric_array_to_allocated_memory(options):
    allocated = []

    def allocate(layouts):
        allocated.extend(np.full(shape, 7, dtype) for shape, dtype in layouts)
        return allocated

    sizes = (3000, 2000, 0) if options else (3000,) * 3
    rows = [{"x": np.arange(size), "n": size, "s": "a"} for size in sizes]
    batch = batching.stack_into(rows, allocate, **options)
    assert_same(batch, tc.stack(rows, **options))
    assert {id(value) for value in batch.values()} - {id(batch["s"])} == set(map(id, allocated))
    assert_same(batching.stack_into(rows, lambda layouts: None, **options), batch)


@pytest.mark.parametrize(
    "options", [{"dtype": "x"}, {"pack": 1}, {"keep": ["a"]}, {"to": "x"}, {"spec": 1}, {"paad": 0}]
)
def test_check_options_invalid_option_raises_without_records(options):
    with pytest.raises(TypeError):
        batching.check_options(**options)
