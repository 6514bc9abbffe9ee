"""Every Arrow type, against PyArrow's own `to_pylist`."""

import datetime
import gc
import tracemalloc
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from results import assert_same
from source_checks import (
    LARGE_INTEGER,
    TEXT,
    assert_cast_is_checked,
    assert_converts,
    assert_matches_items,
    assert_null_needs_missing,
    assert_rejects,
)

import tensorconv as tc
from tensorconv import adapters, nest

DATES = [datetime.date(1969, 12, 31), datetime.date(2024, 2, 29), datetime.date(1, 1, 1)]
DATETIMES = [datetime.datetime(1969, 12, 31, 23, 59, 59), datetime.datetime(2024, 2, 29, 1)]
DURATIONS = [datetime.timedelta(seconds=-1), datetime.timedelta(days=400)]
TIMES = [datetime.time(0, 0, 1), datetime.time(23, 59, 59)]
STRINGS = ["", "é\0", "exactly 12 b", "longer than twelve bytes"]
BYTES = [text.encode() for text in STRINGS]
UNITS = ["s", "ms", "us", "ns"]
INTEGER_NAMES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

# The type, some values, and the dtype of the converted array, or `None` if there is none.
FLAT_TYPES = [
    (pa.bool_(), [True, False, False], "bool"),
    *[
        (pa.type_for_alias(name), [np.iinfo(name).min, np.iinfo(name).max, 2], name)
        for name in INTEGER_NAMES
    ],
    *[(pa.type_for_alias(f"float{n}"), [0.5, -0.0, np.inf], f"float{n}") for n in (16, 32, 64)],
    (pa.date32(), DATES, "M8[D]"),
    (pa.date64(), DATES, "M8[ms]"),
    *[(pa.timestamp(unit), DATETIMES, f"M8[{unit}]") for unit in UNITS],
    *[(pa.duration(unit), DURATIONS, f"m8[{unit}]") for unit in UNITS],
    *[(create(), STRINGS, TEXT) for create in (pa.string, pa.large_string, pa.string_view)],
    *[(create(), BYTES, object) for create in (pa.binary, pa.large_binary, pa.binary_view)],
    (pa.binary(2), [b"a\0", b"\0\0"], object),
    *[(pa.timestamp("ms", zone), DATETIMES, None) for zone in ("UTC", "Asia/Tokyo", "-03:30")],
    *[(pa.time32(unit), TIMES, None) for unit in UNITS[:2]],
    *[(pa.time64(unit), TIMES, None) for unit in UNITS[2:]],
    *[
        (create(9, 2), [Decimal("-1.25"), Decimal("1234567.89")], None)
        for create in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
    ],
    (pa.decimal256(70, -2), [Decimal("1" * 60 + "00")], None),
    (pa.month_day_nano_interval(), [(1, -2, 3)], None),
    (pa.null(), [None], None),
]
LIST_TYPES = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


def repeat_with_nulls(values):
    """Return enough values to fill several bytes of a bitmap."""
    return [None if index % 5 == 3 else values[index % len(values)] for index in range(21)]


def generate_layouts(array):
    """Yield `array` whole, sliced, empty and chunked."""
    yield from (array, array[1:3], array[9:], array[2:2])
    yield pa.chunked_array([array[9:], array[:0], array[1:5], array[2:3]])
    yield pa.chunked_array([], array.type)


def normalize_times(item):
    if isinstance(item, list):
        return [normalize_times(child) for child in item]
    if isinstance(item, dict):
        return {key: normalize_times(child) for key, child in item.items()}
    if isinstance(item, datetime.date) and getattr(item, "tzinfo", None) is None:
        return np.datetime64(item)
    return np.timedelta64(item) if isinstance(item, datetime.timedelta) else item


def assert_matches_pylist(array):
    for column in generate_layouts(array):
        expected = normalize_times(column.to_pylist())
        assert adapters.column_to_list(adapters.read_column(column)) == expected
        table = adapters.read_table(pa.table({"x": column}))
        assert adapters.column_to_list(table.columns[0]) == expected


def get_type_name(parameter):
    return str(parameter) if isinstance(parameter, pa.DataType) else ""


@pytest.mark.parametrize(("arrow_type", "values", "dtype"), FLAT_TYPES, ids=get_type_name)
def test_asarray_flat_type_matches_pylist(arrow_type, values, dtype):
    for items in values * 8, repeat_with_nulls(values):
        array = pa.array(items, arrow_type)
        assert_matches_pylist(array)
        if dtype is None:
            with pytest.raises(tc.ConversionError):
                tc.asarray(array)
            continue
        for column in filter(len, generate_layouts(array)):
            assert_matches_items(column, column.to_pylist(), dtype)
        assert_matches_items(array[0], array[0].as_py(), dtype)


@pytest.mark.parametrize(("arrow_type", "values", "dtype"), FLAT_TYPES, ids=get_type_name)
def test_read_column_nested_type_matches_pylist(arrow_type, values, dtype):
    flat = pa.array(repeat_with_nulls(values) * 2, arrow_type)
    null_mask = pa.array(np.arange(21) % 4 == 1)
    offsets = np.arange(22) ** 2 // 11
    for mask in None, null_mask:
        # The null rows have values, which must not appear.
        assert_matches_pylist(pa.ListArray.from_arrays(offsets, flat[1:], mask=mask))
        assert_matches_pylist(pa.LargeListArray.from_arrays(offsets, flat, mask=mask))
        assert_matches_pylist(pa.FixedSizeListArray.from_arrays(flat, 2, mask=mask))
        assert_matches_pylist(pa.StructArray.from_arrays([flat[:21], flat[21:]], "ab", mask=mask))
        for cls in pa.ListViewArray, pa.LargeListViewArray:
            assert_matches_pylist(
                cls.from_arrays(offsets[20::-1], offsets[:21] % 3, flat, mask=mask)
            )
    indices = pa.array([None, 3, 0, 1] * 5, pa.uint8())
    assert_matches_pylist(pa.DictionaryArray.from_arrays(indices, flat[1:]))
    assert_matches_pylist(pa.RunEndEncodedArray.from_arrays([1, 4, 5, 11, 20], flat[1:6]))


@pytest.mark.parametrize("outer", [*LIST_TYPES, lambda inner: pa.list_(inner, 2)])
@pytest.mark.parametrize("inner", [*LIST_TYPES, lambda inner: pa.list_(inner, 2)])
def test_asarray_lists_of_lists_match_pylist(outer, inner):
    rows = [[[1, 2], [3, None]], [[5, 6], [7, 8]], None, [None, [9, 10]]] * 3
    array = pa.array(rows, outer(inner(pa.int16())))
    assert_matches_pylist(array)
    expected = [[[1, 2], [3, 0]], [[5, 6], [7, 8]], [[0, 0], [0, 0]], [[0, 0], [9, 10]]] * 3
    assert_converts(array[1:], np.array(expected[1:], "int16"), missing=0)
    assert_converts(array[1:2], np.array(expected[1:2], "int16"))
    for start, path in (0, (0, 1, 1)), (2, (0,)), (3, (0, 0)):
        assert_rejects(array[start : start + 2], "missing", path)


@pytest.mark.parametrize("null_rows", [[0], [999], [0, 1, 500, 999], range(0, 1000, 3)], ids=str)
def test_asarray_long_list_column_fills_null_rows(null_rows):
    rows = [None if row in null_rows else [row, row % 7 or None] for row in range(1000)]
    expected = [[-1, -1] if row is None else [row[0], row[1] or -1] for row in rows]
    assert tc.asarray(pa.array(rows), missing=-1).tolist() == expected


def test_read_column_other_types_match_pylist():
    type_ids = pa.array([0, 1, 1] * 4, pa.int8())
    numbers, strings = pa.array([1, None, 3] * 4), pa.array(["a", "b", None] * 4)
    assert_matches_pylist(pa.UnionArray.from_sparse(type_ids, [numbers, strings]))
    offsets = pa.array(np.arange(12) // 2, pa.int32())
    assert_matches_pylist(pa.UnionArray.from_dense(type_ids, offsets, [numbers, strings]))
    map_type = pa.map_(pa.string(), pa.int8())
    assert_matches_pylist(pa.array([[("a", 1), ("b", None)], None, []] * 4, map_type))
    assert_matches_pylist(pa.array([{"a": [{"b": 1}, None]}, None, {"a": None}] * 4))
    assert_matches_pylist(pa.array([{}, None] * 6, pa.struct([])))
    assert_matches_pylist(pa.array([[], None] * 6, pa.list_(pa.int8(), 0)))
    assert_matches_pylist(pa.array([uuid.UUID(int=7).bytes, None] * 6, pa.uuid()))
    assert_matches_pylist(pa.array(["{}", None] * 6, pa.json_()))
    assert_matches_pylist(pa.array([2, 0, None] * 4, pa.bool8()))
    assert_matches_pylist(pa.array([1, None] * 6, pa.opaque(pa.int8(), "name", "vendor")))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pa.array([0, 1, 2], pa.int8())[1:], np.int8([1, 2])),
        (pa.chunked_array([[1], [2]]), np.array([1, 2])),
        (pa.array(["a", "b"]).dictionary_encode(), np.array(["a", "b"], TEXT)),
        (pa.array([1.5, 2.5, 1.5]).dictionary_encode(), np.array([1.5, 2.5, 1.5])),
        (pa.DictionaryArray.from_arrays([999, 5], np.arange(1000)), np.array([999, 5])),
        (pc.run_end_encode(pa.array([1, 1, 2], pa.int8())), np.int8([1, 1, 2])),
        (pa.array([2, 0], pa.bool8()), np.array([True, False])),
        (pa.array([[], []], pa.list_(pa.int8())), np.zeros((2, 0), "int8")),
        (pa.table({"a": [LARGE_INTEGER], "b": [1.0]}), np.array([[LARGE_INTEGER, 1]])),
        (pa.scalar(3, pa.uint8()), np.array(3, "uint8")),
        (pa.scalar([1, 2]), np.array([1, 2])),
    ],
)
def test_convert_arrow_value_is_exact(value, expected):
    assert_converts(value, expected)


def test_asarray_chunks_with_different_dictionaries_gives_values():
    chunks = [pa.array(items).dictionary_encode() for items in (["a", "b"], ["c", None, "a"])]
    result = tc.asarray(pa.chunked_array(chunks), missing="")
    assert_same(result, np.array(["a", "b", "c", "", "a"], TEXT))


@pytest.mark.parametrize(
    "value",
    [
        pa.array([LARGE_INTEGER, None]),
        pa.chunked_array([[LARGE_INTEGER], [None]], pa.int64()),
        pa.DictionaryArray.from_arrays([0, 1], [LARGE_INTEGER, None]),
        pa.array([[LARGE_INTEGER, None]]),
        pa.array([[LARGE_INTEGER], None]),
        pa.table({"a": [LARGE_INTEGER], "b": pa.array([None], pa.int8())}),
        [LARGE_INTEGER, pa.scalar(None, pa.int64())],
    ],
)
def test_asarray_integers_with_null_stay_exact(value):
    assert_null_needs_missing(value)


def test_asarray_nan_is_not_null():
    assert_same(tc.asarray(pa.array([np.nan, None]), missing=1), np.array([np.nan, 1]))


def test_asarray_narrow_dtype_checks_values():
    assert_cast_is_checked(pa.array)


@pytest.mark.parametrize(
    ("value", "message", "path"),
    [
        (pa.array([0], pa.timestamp("s", "UTC")), "time zone", ()),
        (pa.array([1], pa.timestamp("ns", "UTC")), "time zone", ()),
        (pa.array([Decimal(1)]), "Decimal", (0,)),
        (pa.array([[1], [1, 2]]), "ragged", (1,)),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), r"map .* \.keys", ()),
        (pa.array([1], pa.opaque(pa.int8(), "name", "vendor")), r"has no dtype; .* \.storage", ()),
        (pa.table({"id": [1, 2], "emb": [[1, 2], [3, 4]]}), "column 'emb' holds lists", (0, 1)),
        (pa.array([b"\xff"]).view(pa.string()), "UnicodeDecodeError", ()),
    ],
)
def test_asarray_unrepresentable_value_raises(value, message, path):
    assert_rejects(value, message, path)


def create_tensors(rows, shape, **options):
    storage = pa.array(rows, pa.list_(pa.int64(), int(np.prod(shape))))
    tensor_type = pa.fixed_shape_tensor(pa.int64(), shape, **options)
    return pa.ExtensionArray.from_storage(tensor_type, storage)


def test_asarray_tensor_column_respects_offset_of_values():
    column = pa.array([[0, 1], [2, 3], [4, 5]])[1:].cast(pa.fixed_shape_tensor(pa.int64(), [2]))
    assert_converts(column, np.array([[2, 3], [4, 5]]))


def test_asarray_permuted_tensors_transposes_storage():
    column = create_tensors([range(24)], [2, 3, 4], permutation=[2, 0, 1])
    expected = np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)
    assert_converts(column, expected[None])
    assert_converts(column[0], expected)
    assert tc.asarray(column).ravel()[:4].tolist() == [0, 4, 8, 12]


def test_stack_tensor_column_keeps_shape():
    column = create_tensors([range(6), range(6, 12)], [2, 3])
    expected = np.arange(12).reshape(2, 2, 3)
    assert_same(tc.stack(column), expected)
    assert_same(tc.stack(list(column)), expected)
    assert_same(tc.asarray(pa.chunked_array([column[1:], column[:1]])), expected[::-1])


def test_asarray_tensor_column_fills_nulls():
    column = create_tensors([[1, 2, 3, None], None, [5, 6, 7, 8]], [2, 2], permutation=[1, 0])
    expected = np.array([[[1, 3], [2, 0]], [[0, 0], [0, 0]], [[5, 7], [6, 8]]])
    assert_converts(column, expected, missing=0)
    assert_rejects(column[1:], "missing", (0,))


def test_concat_tensors_with_other_dimension_names_raises():
    first, second = (create_tensors([range(4)], [2, 2], dim_names=list(n)) for n in ("HW", "WH"))
    assert tc.concat([first, first]).shape == (2, 2, 2)
    for join, rows in (tc.concat, [first, second]), (tc.stack, [first[0], second[0]]):
        with pytest.raises(tc.ConversionError, match="dimension names"):
            join(rows)


@pytest.mark.parametrize(
    "rows", [[[9], [1, 2], [], [3]], [[9], [1, None], None, [3]], [[None], [1]]]
)
def test_stack_list_column_pads_like_lists(rows):
    options = {"pad": -1, "missing": 0}
    assert (
        tc.stack(pa.array(rows)[1:], **options).tolist() == tc.stack(rows[1:], **options).tolist()
    )


@pytest.mark.parametrize("name", ["int8", "uint16", "float32", "int64"])
@pytest.mark.parametrize("offset", [0, 3, 8])
@pytest.mark.parametrize("dtype", [None, "f8", "D"])
def test_asarray_long_column_fills_each_null(name, offset, dtype):
    rng = np.random.default_rng(offset)
    values, null_mask = rng.integers(100, size=40_000).astype(name), rng.random(40_000) < 0.3
    column = pa.array(values, mask=null_mask)[offset:]
    expected = np.where(null_mask, 101, values)[offset:].astype(dtype or name)
    chunks = pa.chunked_array([column[:5], column[5:4101], column[4101:]])
    for source in column, chunks:
        assert np.array_equal(result := tc.asarray(source, dtype, missing=101), expected)
        assert result.dtype == expected.dtype
    result = tc.asarray(pa.table({"a": chunks, "b": column}), dtype, missing=101)
    assert np.array_equal(result, np.stack([expected] * 2, 1))


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: pa.chunked_array([array])])
def test_asarray_view_holds_memory_until_dropped(wrap):
    gc.collect()
    allocated = pa.total_allocated_bytes()
    view = tc.asarray(wrap(pa.array(range(100_000))), copy=False)
    assert pa.total_allocated_bytes() >= allocated + view.nbytes
    assert not view.flags.writeable
    assert np.array_equal(view, np.arange(100_000))
    del view
    assert pa.total_allocated_bytes() == allocated


@pytest.mark.parametrize("name", ["int64", "uint64"])
def test_asarray_64_bit_column_has_default_scalar_type(name):
    flat, nested = pa.array([1], name), pa.array([[1]], pa.list_(pa.type_for_alias(name)))
    for column in flat, nested, pa.chunked_array([flat] * 2):
        assert tc.asarray(column).dtype.type is np.dtype(name).type


def test_asarray_capsule_interface_wins_over_lossy_array_method():
    class Column:
        def __arrow_c_array__(self, requested_schema=None):
            return pa.array([LARGE_INTEGER, None]).__arrow_c_array__()

        def __array__(self):
            return np.array([LARGE_INTEGER, np.nan])

    assert_null_needs_missing(Column())


def test_asarray_stream_is_consumed_once():
    assert tc.asarray(pa.table({"a": [1], "b": [2]}).to_reader()).tolist() == [[1, 2]]


def test_asarray_failing_stream_raises_its_message():
    def generate_batches():
        yield pa.record_batch({"a": [1]})
        raise OSError("truncated file")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), generate_batches())
    with pytest.raises(tc.ConversionError, match="truncated file"):
        tc.asarray(reader)


def test_map_structure_arrow_map_is_leaf():
    pairs = pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int8()))
    assert nest.map_structure(lambda leaf: leaf, pairs) is pairs
    with pytest.raises(tc.ConversionError, match=r"structure\['x'\]: an Arrow map"):
        tc.convert({"x": pairs})


@pytest.mark.parametrize("value", [[1, 2], [], {"a": 1}])
def test_map_structure_arrow_container_raises(value):
    with pytest.raises(TypeError, match=r"\['x'\]: cannot rebuild a \w+Scalar"):
        nest.map_structure(lambda leaf: leaf, {"x": pa.scalar(value)})


@pytest.mark.parametrize("null_rows", [[0], [999], [0, 1, 500, 999]], ids=str)
@pytest.mark.parametrize("missing", [-1, 0.5])
def test_asarray_null_rows_allocates_only_result(null_rows, missing):
    expected = np.arange(200_000).reshape(1000, 200).astype(type(missing))
    rows = [None if index in null_rows else row for index, row in enumerate(expected.astype(int))]
    column = pa.array(rows)
    expected[null_rows] = missing
    assert_same(tc.asarray(column, missing=missing), expected)
    assert_same(tc.asarray([column, column], missing=missing), np.stack([expected, expected]))
    assert_rejects(column, "missing", (null_rows[0],))
    tracemalloc.start()
    try:
        tc.asarray(column, missing=-1)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * expected.nbytes
    finally:
        tracemalloc.stop()
