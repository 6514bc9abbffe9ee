import array
import collections
import ctypes
import enum
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import wrapt
from results import assert_same

import tensorconv as tc

TEXT = np.dtypes.StringDType()


class Level(enum.IntEnum):
    HIGH = 3


class Name(enum.StrEnum):
    CAT = "cat"


class Interface:
    def __init__(self, array, **more):
        self.array = array
        self.__array_interface__ = array.__array_interface__ | more


class Indexable:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [4, 5][index]


class ListWithArray(list):
    def __array__(self):
        return np.array([9], "int8")


class ArraySource:
    def __init__(self, result):
        self.result, self.calls = result, 0

    def __array__(self):
        self.calls += 1
        return self.result


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, np.array(True)),
        ([], np.array([])),
        ([[], []], np.empty((2, 0))),
        ([[], np.empty(0, "int8")], np.empty((2, 0), "int8")),
        ([True, 2], np.array([1, 2])),
        ([1] * 300 + [0.5], np.array([1] * 300 + [0.5])),
        ([1, 2j], np.array([1, 2j])),
        ([7, 2**63 + 1], np.array([7, 2**63 + 1], "uint64")),
        ([2**53 + 1, 2.0], np.array([2**53 + 1, 2])),
        ([np.uint64(1), np.int8(-1)], np.array([1, -1])),
        ([16777217.0, 1e-60], np.array([16777217.0, 1e-60])),
        ([np.zeros(1, "int8"), np.ones(1, "uint8")], np.array([[0], [1]], "int16")),
        (
            [(1, 2), range(2), collections.deque([3, 4]), Indexable()],
            np.array([[1, 2], [0, 1], [3, 4], [4, 5]]),
        ),
        (np.array([1, 2], ">i4"), np.array([1, 2], "int32")),
        (np.array([[1, 2.5]], object), np.array([[1, 2.5]])),
        ([np.frombuffer(bytes(9), "f8", offset=1)], np.zeros((1, 1))),
        ([Level.HIGH], np.array([3])),
        (["cat", "é\0"], np.array(["cat", "é\0"], TEXT)),
        (
            [[Name.CAT, np.str_("b"), collections.UserString("c")]],
            np.array([["cat", "b", "c"]], TEXT),
        ),
        ([np.array(["a"]), np.array(["bcd"])], np.array([["a"], ["bcd"]])),
        ([b"id\0", b"id"], np.array([b"id\0", b"id"], object)),
        (b"id\0", np.array(b"id\0", object)),
        (array.array("i", [1, 2]), np.array([1, 2], "int32")),
        (bytearray(b"ab"), np.array([97, 98], "uint8")),
        ((ctypes.c_int16.__ctype_be__ * 2)(1, 2), np.array([1, 2], "int16")),
        (Interface(np.arange(4)[::2]), np.array([0, 2])),
        (ListWithArray([1, 2]), np.array([9], "int8")),
        (np.ma.array([1, 2], mask=[0, 0]), np.array([1, 2])),
        (
            [np.datetime64("2020"), np.datetime64("2020-01-02")],
            np.array(["2020", "2020-01-02"], "M8[D]"),
        ),
        ([np.zeros(1, "i4,f4")], np.zeros((1, 1), "i4,f4")),
    ],
)
def test_asarray_supported_source_returns_same_values(value, expected):
    assert_same(tc.asarray(value), expected)


def make_nested_list(depth):
    return 1 if depth == 0 else [make_nested_list(depth - 1)]


CYCLIC_LIST = []
CYCLIC_LIST += [CYCLIC_LIST, CYCLIC_LIST]


@pytest.mark.parametrize(
    ("value", "dtype", "path", "message"),
    [
        ([2**53 + 1, 0.5], None, (0,), "9007199254740993 does not fit float64"),
        ([2**63, -1], None, (0,), "no other dtype holds every value"),
        (2**64, None, (), "does not fit"),
        (np.array([1, 300]), "uint8", (1,), "300 does not fit uint8"),
        (np.array([[2.0], [2.7]]), "int32", (1, 0), "2.7 does not fit int32"),
        (np.arange(10**5).reshape(-1, 10).T, "uint16", (0, 6554), "65540 does not fit"),
        ([0.5] * 5000 + [1, 1e40], "float32", (5001,), r"1e\+40 does not fit float32"),
        ([1, 2.5, 300], "uint8", (1,), "2.5 does not fit"),
        (["cat", 3], None, (1,), r"numbers cannot mix with text, as at value\[0\]"),
        ([3, "cat"], None, (1,), "text cannot mix with numbers"),
        (["a", b"a"], None, (1,), "bytes cannot mix with text"),
        (["1"], "int32", (0,), "'1' does not fit int32"),
        ([1], str, (0,), "1 does not fit StringDType"),
        ([1], object, (0,), "no other object array"),
        (["ab", "abcd"], "U3", (1,), "does not fit <U3"),
        (["a\0"], "U3", (0,), "does not fit"),
        ([b"a\0"], "S3", (0,), "does not fit"),
        (["a", "\ud800"], None, (1,), "lone surrogate"),
        (np.array(["2020-01-02"], "M8[D]"), "M8[M]", (0,), "2020-01-02 does not fit"),
        (np.array([1], "m8[s]"), "int64", (0,), "does not fit int64"),
        (
            [[], [1, 2]],
            None,
            (1,),
            r"ragged: it is of shape \(2,\), but value\[0\] is of shape \(0,",
        ),
        ([[1, 2], 3], None, (1,), "it is a scalar"),
        ([1, [2]], None, (1,), r"value\[0\] is a scalar"),
        ([np.zeros(2), np.zeros(1)], None, (1,), r"shape \(1,\)"),
        ([[1, None]], None, (0, 1), "missing"),
        (np.ma.array([1, -999], mask=[0, 1]), None, (1,), "missing"),
        ([[1, 2], np.ma.array([1, 2], mask=[0, 1])], None, (1, 1), "missing"),
        ([1.0, np.ma.masked], None, (1,), "missing"),
        (ArraySource(np.ma.array([1], mask=True)), None, (0,), "missing"),
        (Interface(np.arange(2), mask=np.array([True, False])), None, (1,), "missing"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), None, (1,), "missing"),
        ([{"a": 1}], None, (0,), "got dict"),
        ([{1}], None, (0,), "got set"),
        ([Fraction(1, 2)], None, (0,), "got Fraction"),
        ([np.ndarray], None, (0,), "got type"),
        (ArraySource([1]), None, (), r"ArraySource.__array__ returned a list"),
        (make_nested_list(65), None, (0,) * 64, "at most 64 dimensions"),
        ([np.zeros((1,) * 64)], None, (), "at most 64 dimensions"),
        (CYCLIC_LIST, None, (0,), "a cycle"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_asarray_invalid_value_raises_with_path(value, dtype, path, message):
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.asarray(value, dtype)
    assert caught.value.path == path


def test_asarray_rank_64_converts():
    assert tc.asarray(make_nested_list(64)).ndim == 64


def test_asarray_shared_sublists_raises_before_reading():
    oversized = [[[0] * 10**5] * 10**5] * 10**5
    for call in tc.asarray, tc.convert, tc.stack:
        with pytest.raises(MemoryError, match="cannot allocate"):
            call(oversized)
    assert tc.asarray([[[]] * 10**5] * 10**5).shape == (10**5, 10**5, 0)
    with pytest.raises(MemoryError):
        tc.asarray(range(10**15))


@pytest.mark.parametrize(
    ("value", "missing", "expected"),
    [
        (np.ma.array([1, -999], "int16", mask=[0, 1]), 0, np.array([1, 0], "int16")),
        (np.ma.array([1, 2], "float32", mask=[1, 0]), np.nan, np.array([np.nan, 2], "float32")),
        (np.ma.array([300, 2], "uint16", mask=[1, 0]), -1, np.array([-1, 2])),
        (np.ma.array(1, mask=True), 5, np.array(5)),
        ([None, 2**53 + 1], 0, np.array([0, 2**53 + 1])),
        ([None, True], 0, np.array([False, True])),
        ([1, None], np.nan, np.array([1, np.nan])),
        ([1, 2], np.nan, np.array([1, 2])),
        ([np.nan, None], 0, np.array([np.nan, 0])),
        ([None, None], 7, np.array([7, 7])),
        ([[None, None], [[1], [2]]], 0, np.array([[[0], [0]], [[1], [2]]])),
        ([None, "a"], "", np.array(["", "a"], TEXT)),
    ],
)
def test_asarray_missing_fills_nulls(value, missing, expected):
    assert_same(tc.asarray(value, missing=missing), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "missing"),
    [([1, None], "uint8", -1), ([2**53 + 1, None], None, np.nan), (["a", None], None, 0)],
)
def test_asarray_missing_that_does_not_fit_raises(value, dtype, missing):
    with pytest.raises(tc.ConversionError, match="does not fit"):
        tc.asarray(value, dtype, missing=missing)


def test_asarray_masked_value_is_not_checked():
    masked = np.ma.array([1, -999], mask=[0, 1])
    assert_same(tc.asarray(masked, "uint8", missing=0), np.array([1, 0], "uint8"))
    assert masked.data.tolist() == [1, -999]


def test_asarray_preferred_dtype_applies_if_values_fit():
    assert tc.asarray([1, 2], preferred_dtype="uint8").dtype == "uint8"
    assert tc.asarray([1, 300], preferred_dtype="uint8").dtype == "int64"
    assert tc.asarray(np.array([0.1]), preferred_dtype="float32").dtype == "float32"
    assert tc.asarray([1], "int16", preferred_dtype="uint8").dtype == "int16"


def test_asarray_copy_option_controls_sharing():
    original = np.arange(4)
    original.flags.writeable = False
    assert tc.asarray(original) is tc.asarray(original, "int64", copy=False) is original
    assert not np.shares_memory(tc.asarray(original, copy=True), original)
    for source in ArraySource(original), Interface(original), memoryview(original):
        shared = tc.asarray(source, copy=False)
        assert np.shares_memory(shared, original)
        assert not shared.flags.writeable
        assert not np.shares_memory(tc.asarray(source, copy=True), original)

    class Copies:
        def __array__(self):
            return original.copy()

    for value, dtype in (
        ([1], None),
        (1, None),
        (original, "int32"),
        (Copies(), None),
        (np.int8(1), None),
    ):
        with pytest.raises(ValueError, match="copy=False"):
            tc.asarray(value, dtype, copy=False)


def test_asarray_array_method_runs_once():
    rows = [ArraySource(np.zeros(2)), ArraySource(np.ones(2))]
    tc.asarray(rows)
    assert [row.calls for row in rows] == [1, 1]


@pytest.mark.parametrize(
    "options", [{"dtype": "floaty"}, {"dtype": "(2,)f4"}, {"copy": "no"}, {"missing": [1, 2]}]
)
def test_asarray_invalid_option_raises(options):
    with pytest.raises(tc.ArgumentError):
        tc.asarray([1, None], **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (([0.5] * n,), {}),
        lambda n: (([1] * n + [0.5],), {}),
        lambda n: (([[1, 2, 3, 4]] * (n // 8), "float64"), {}),
        lambda n: (([1, None] * (n // 2),), {"missing": 0}),
        lambda n: ((np.ones(2 * n), "int32"), {}),
        lambda n: ((np.ones(4 * n)[::2], "float32"), {}),
        lambda n: ((np.ma.array(np.ones(n), mask=np.arange(n) % 2),), {"missing": 0}),
    ],
)
def test_asarray_peak_memory_equals_result_size(make):
    arguments, options = make(400_000)
    tracemalloc.start()
    size = tc.asarray(*arguments, **options).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size + 2**20


@pytest.mark.parametrize("length", [15, 16, 300])
def test_asarray_long_text_is_preserved(length):
    text, fill_value = "a" * length, "b" * length
    assert tc.asarray((text, "c")).tolist() == [text, "c"]
    for value in [text, None], np.ma.array([text, ""], mask=[0, 1]):
        assert tc.asarray(value, missing=fill_value).tolist() == [text, fill_value]
    batch = tc.stack([{"x": [text]}, {"x": []}], pad={"x": tc.Pad(fill_value, length=2)})
    assert batch["x"].tolist() == [[text, fill_value], [fill_value] * 2]


def test_asarray_dict_proxy_raises():
    with pytest.raises(tc.ConversionError, match="got dict"):
        tc.asarray(wrapt.ObjectProxy({0: 5}))


@pytest.mark.parametrize(
    "item", [np.array(1, object), np.array("a", np.dtypes.StringDType(na_object=None))]
)
def test_asarray_oversized_object_array_raises_before_reading(item):
    with pytest.raises(MemoryError, match=r"value\[0\]: cannot allocate"):
        tc.asarray([np.broadcast_to(item, (10**8, 10**8))])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: [inner],
        lambda inner: [("a", inner)],
        lambda inner: (inner, ()),
        lambda inner: {"names": ["a"], "formats": [inner]},
    ],
)
def test_asarray_deeply_nested_dtype_raises(wrap):
    dtype = "i1"
    for _ in range(200):
        dtype = wrap(dtype)
    with pytest.raises(tc.TensorconvError, match="dtype: it is nested more than 64 levels"):
        tc.asarray([1], dtype)


@pytest.mark.parametrize("value", ["", "é" * 300, range(5, -4, -3), range(2**62, 2**62 + 2)])
def test_asarray_string_or_range_preserves_values(value):
    assert tc.asarray(value).tolist() == (value if isinstance(value, str) else list(value))
