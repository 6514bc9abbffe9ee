import collections
import dataclasses
import functools
import tracemalloc

import numpy as np
import pytest
from results import assert_same, capture_result

import tensorconv as tc
from tensorconv.adapters import ListArray
from tensorconv.batching import stack_into


@dataclasses.dataclass
class Point:
    x: float
    y: float


# The pure core's NumPy calls take temporary arrays for casts, truncation and positions.
MAX_PEAK_RATIO = 1.1 if tc.CORE == "compiled" else 2.3
COLUMNS = [
    [1, 2.5],
    [1, None],
    [None, None],
    [1, "a"],
    ["a", None],
    [[1, 2], [3]],
    [[], []],
    [["a"], ["b", "c"]],
    [[1, "a"], [2, "b"]],
    [(1, 2), (3, 4.5)],
    [np.ones(2, "float32"), np.ones(2, "uint8")],
    [np.ones(2), (1, 2)],
    [[np.ones(2)], [np.ones(2)]],
    [{"a": 1}, {"a": 2}],
    [{"a": 1}, {"b": 2}],
    [None, {"a": 2}],
    [{"a": [1]}, None],
    [Point(1, 2), Point(3, 4.5)],
    [[{"a": 1}], [{"a": 2}]],
    [[], [{"a": 1}, {"a": 2}]],
]
OPTIONS = [
    {},
    {"pad": 0},
    {"pad": {"x": tc.Pad(mask="mask")}, "missing": 0},
    {"pack": {"x": tc.Pack(offsets="offsets")}},
    {"keep": {"x"}},
    {"keep": True},
    {"optional": {"x"}, "missing": -1},
    {"dtype": {"x": "int8"}},
    {"dtype": {"absent": "int8"}},
    {"spec": {"x": np.zeros(2, "float32")}},
    {"spec": {"x": [np.zeros((), "int8"), np.zeros((), "float32")]}},
    {"is_leaf": lambda value: type(value) in (list, tuple)},
    {"is_leaf": lambda value: type(value) is dict},
]


@pytest.mark.parametrize("column", COLUMNS, ids=str)
def test_stack_columns_of_lists_equals_stack_of_records(column):
    records = [{"label": index, "x": value} for index, value in enumerate(column)]
    for options in OPTIONS:
        expected = capture_result(tc.stack, records, **options)
        actual = capture_result(tc.stack_columns, {"label": [0, 1], "x": column}, **options)
        assert actual == expected, options


@pytest.mark.parametrize("options", OPTIONS)
def test_stack_columns_of_nested_mapping_equals_stack_of_records(options):
    records = [
        {"x": {"empty": {}, "a": [1, 2], "b": "p"}},
        {"x": {"empty": {}, "a": [3], "b": "q"}},
    ]
    columns = {"x": {"empty": {}, "a": [[1, 2], [3]], "b": ["p", "q"]}}
    expected = capture_result(tc.stack, records, **options)
    assert capture_result(tc.stack_columns, columns, **options) == expected


@pytest.mark.parametrize("mapping_type", [dict, collections.OrderedDict, collections.UserDict])
@pytest.mark.parametrize(
    "column",
    [
        (1, 2),
        range(1, 3),
        collections.deque([1, 2]),
        np.array([1, 0, 2])[::2],
        np.array([1, 2], ">i8"),
        np.array([1, 2], object),
        np.ma.array([1, 2]),
    ],
    ids=repr,
)
def test_stack_columns_with_any_sequence_returns_dict(mapping_type, column):
    assert_same(tc.stack_columns(mapping_type({"x": column})), {"x": np.array([1, 2])})


def test_stack_columns_with_arrays_keeps_dtypes_and_copies():
    columns = {"x": np.ones((2, 3), "float16"), "t": np.array([1, 2], "M8[ns]"), "text": ["a", "b"]}
    batch = tc.stack_columns(columns)
    assert_same(batch, columns)
    assert batch["text"] is not columns["text"]
    assert not any(np.shares_memory(batch[key], columns[key]) for key in "xt")


def test_stack_columns_with_text_array_returns_list():
    assert tc.stack_columns({"x": np.array(["a", "bc"])}) == {"x": ["a", "bc"]}


def test_stack_columns_with_kept_array_returns_its_rows():
    array = np.ones((2, 3), "float32")
    assert_same(tc.stack_columns({"x": array}, keep={"x"}), {"x": list(array)})


def test_stack_columns_with_masked_array_requires_missing():
    columns = {"x": np.ma.array([[1, 2], [3, 4]], "int8", mask=[[0, 0], [0, 1]])}
    assert_same(tc.stack_columns(columns, missing=9), {"x": np.array([[1, 2], [3, 9]], "int8")})
    with pytest.raises(tc.ConversionError, match="missing") as caught:
        tc.stack_columns(columns)
    assert caught.value.path == (1, "x", 1)


def test_stack_columns_with_no_rows_requires_spec():
    spec = {"x": np.zeros(3, "int8")}
    assert_same(tc.stack_columns({"x": []}, spec=spec), tc.stack([], spec=spec))
    for columns in {}, {"x": []}:
        assert capture_result(tc.stack_columns, columns) == capture_result(tc.stack, [])


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        (
            {"a": [1], "b": [1, 2]},
            tc.StructureError,
            r"\['b'\]: .*2 rows, but columns\['a'\] has 1",
        ),
        ({"a": [], "b": {"c": np.ones(2)}}, tc.StructureError, r"columns\['b'\]\['c'\]: .*2 rows"),
        ({"a": [1], "b": "x"}, tc.ArgumentError, r"columns\['b'\]: expected a column"),
        ({"a": 1}, tc.ArgumentError, r"columns\['a'\]: expected a column"),
        ({"a": np.float32(1)}, tc.ArgumentError, r"columns\['a'\]: expected a column"),
        ({"a": {1, 2}}, tc.ArgumentError, r"columns\['a'\]: expected a column"),
        ([{"a": 1}], tc.ArgumentError, "got a list; pass records to stack"),
        (np.ones((2, 2)), tc.ArgumentError, "must be a table or a mapping"),
    ],
)
def test_stack_columns_with_invalid_columns_raises(columns, error, message):
    with pytest.raises(error, match=message):
        tc.stack_columns(columns)


def test_stack_columns_with_cyclic_mapping_raises():
    columns = {"a": [1]}
    columns["b"] = columns
    with pytest.raises(tc.NestingError):
        tc.stack_columns(columns)


def test_stack_with_mapping_raises_with_hint():
    with pytest.raises(tc.ArgumentError, match="stack_columns"):
        tc.stack({"a": [1, 2]})


def make_list_column(row_count, dtype="int64"):
    offsets = np.cumsum([0, *(np.arange(row_count) % 5)])
    return ListArray(offsets, np.arange(offsets[-1]).astype(dtype))


def test_stack_into_with_columns_returns_allocated_arrays():
    allocated = []

    def allocate_arrays(layouts):
        allocated.extend(np.full(shape, 7, dtype) for shape, dtype in layouts)
        return allocated

    columns = {"ids": make_list_column(5000), "x": np.ones((5000, 4), "float32")}
    pad = {"ids": tc.Pad(mask="mask")}
    batch = stack_into(columns, allocate_arrays, pad=pad)
    assert_same(batch, tc.stack_columns(columns, pad=pad))
    assert set(map(id, batch.values())) == set(map(id, allocated))


@pytest.mark.parametrize("name", ["pad", "pack"])
def test_stack_columns_with_out_that_overlaps_column_gives_same_batch(name):
    memory = np.arange(30_000)
    columns = {"ids": ListArray(np.arange(0, 10_001, 5), memory[:10_000])}
    options = {"pad": tc.Pad(-1, side="left", length=8)} if name == "pad" else {"pack": True}
    expected = tc.stack_columns(columns, **options)
    out = {"ids": memory[3 : 3 + expected["ids"].size].reshape(expected["ids"].shape)}
    assert_same(tc.stack_columns(columns, out=out, **options), expected)


def measure_peak_ratio(build_batch):
    """Return the peak of the memory that `build_batch` allocates, over the size of its result."""
    build_batch()
    tracemalloc.start()
    try:
        batch = build_batch()
        return tracemalloc.get_traced_memory()[1] / sum(array.nbytes for array in batch.values())
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"pad": tc.Pad(-1)},
        {"pad": tc.Pad(mask="mask", side="left"), "dtype": {"ids": "int32"}},
        {"pad": tc.Pad(max_length=100, truncate="left")},
        {"pack": tc.Pack(offsets="offsets", positions="positions")},
    ],
    ids=["pad", "cast", "truncate", "pack"],
)
def test_stack_columns_peak_memory_is_output_size(options):
    offsets = np.cumsum([0, *(np.arange(10_000) % 100 + 100)])
    columns = {"ids": ListArray(offsets, np.arange(offsets[-1]))}
    assert (
        measure_peak_ratio(functools.partial(tc.stack_columns, columns, **options)) < MAX_PEAK_RATIO
    )


@pytest.mark.parametrize("options", [{"pad": tc.Pad(axis=(0, 1))}, {"pack": True}], ids=str)
def test_stack_of_array_rows_peak_memory_is_output_size(options):
    records = [{"x": np.ones((200 + index, 300), "float32")} for index in range(32)]
    assert measure_peak_ratio(functools.partial(tc.stack, records, **options)) < MAX_PEAK_RATIO
