"""Dtype widening, resuming after an adapter, and the causes that errors name."""

import collections
import enum
import itertools
import math
import os
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
from results import assert_same, run_python

import tensorconv as tc
from tensorconv.conversion import _promote_py

Point = collections.namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED")
Permission = enum.Flag("Permission", "READ WRITE")
NONCANONICAL_BOOLS = np.array([2, 255, 0, 1] * 5000, "u1").view(bool)


class CountingSource:
    def __init__(self, result):
        self.result, self.call_count = result, 0

    def __array__(self):
        self.call_count += 1
        return self.result


@pytest.mark.parametrize(
    "function",
    [
        tc.asarray,
        lambda rows: tc.asarray(rows, preferred_dtype="uint8"),
        lambda rows: tc.asarray(rows, "float8_e5m2"),
        lambda rows: tc.asarray(rows, missing=0.5),
    ],
)
@pytest.mark.parametrize("last_row", [[0.5], [2**63], [2**53 + 1], ["a"], [None], [1, 2], [1j]])
@pytest.mark.parametrize("result", [np.array([-1]), np.array([2.0], object), "no array"])
def test_asarray_array_method_runs_at_most_once_on_any_outcome(function, last_row, result):
    sources = [CountingSource(np.array([1.0])), CountingSource(result)]
    try:
        function([*sources, last_row])
    except tc.ConversionError:
        assert {source.call_count for source in sources} <= {0, 1}
    else:
        assert [source.call_count for source in sources] == [1, 1]


def test_asarray_array_method_that_reuses_its_buffer_gives_each_value():
    buffer = np.zeros(10_000)

    class Frame:
        def __init__(self, number):
            self.number = number

        def __array__(self):
            buffer[:] = self.number
            return buffer

    assert tc.asarray([Frame(number) for number in range(3)])[:, -1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("names", list(itertools.permutations(["?", "u1", "i2", "i8", "f4"], 3)))
@pytest.mark.parametrize("missing", [1, -1, -0.0, 0.1])
def test_asarray_widening_preserves_earlier_rows_and_nulls(names, missing):
    rows = [np.ones(600, name) for name in names]
    result = tc.asarray([None, rows[0], None, *rows[1:]], missing=missing)
    dtype = np.result_type(*rows)
    if float(np.array(missing).astype(dtype)) != missing:
        dtype = np.result_type(dtype, np.array(missing))
    expected = np.ones((5, 600), dtype)
    expected[[0, 2]] = missing
    assert_same(result, expected)
    assert result.flags.owndata


@pytest.mark.skipif(tc.CORE != "compiled", reason="needs the compiled core")
@pytest.mark.parametrize(
    ("item", "options", "expected"),
    [
        (np.ma.masked, {"missing": 7}, 7),
        (None, {"missing": math.inf}, math.inf),
        (Decimal("2.5"), {"dtype": "float32"}, 2.5),
        (2**70, {"dtype": "float64"}, 2.0**70),
        (np.longdouble(3), {"dtype": "int16"}, 3),
        (ml_dtypes.float8_e5m2(1.5), {}, 1.5),
        (ml_dtypes.bfloat16(1.5), {}, 1.5),
        (np.array(4, object), {}, 4),
        (CountingSource(np.array(5)), {}, 5),
        (2**63, {}, 2**63),
        (300, {"preferred_dtype": "uint8"}, 300),
    ],
)
def test_asarray_irregular_item_does_not_reach_fallback(item, options, expected, monkeypatch):
    monkeypatch.delattr(_promote_py, "convert_array")
    assert tc.asarray([1, 2, item, 3], **options).tolist() == [1, 2, expected, 3]


@pytest.mark.skipif(tc.CORE != "compiled", reason="needs the compiled core")
def test_asarray_irregular_row_does_not_reach_fallback(monkeypatch):
    monkeypatch.delattr(_promote_py, "convert_array")
    masked = np.ma.array([1, -999], mask=[0, 1])
    rows = [[0, 1], Point(0, 1), range(2), collections.deque([0, 1]), bytearray([0, 1]), masked]
    assert tc.asarray(rows, "uint8", missing=9).tolist() == [[0, 1]] * 5 + [[1, 9]]


@pytest.mark.parametrize("length", [4, 20_000])
@pytest.mark.parametrize(
    "function",
    [
        lambda array: tc.asarray(array, copy=True),
        lambda array: tc.asarray([array, array])[1],
        lambda array: tc.asarray([array.repeat(2)[::2]])[0],
        lambda array: tc.asarray(np.ma.array(array, mask=~array), missing=False),
        lambda array: tc.asarray(array, "uint8"),
        lambda array: tc.convert(array, copy=True),
        lambda array: tc.stack([{"x": array}] * 2)["x"][1],
        lambda array: tc.stack([array, array[:1]], pad=False)[0],
        lambda array: tc.concat([array[:2], array[2:]]),
    ],
)
def test_copy_of_noncanonical_bools_has_only_zero_and_one(function, length):
    assert function(NONCANONICAL_BOOLS[:length]).tobytes() == bytes([1, 1, 0, 1] * (length // 4))


@pytest.mark.parametrize("dtype", ["i1", "i8", "f2", "f8", "F", "bfloat16", "float8_e5m2", "int4"])
def test_asarray_noncanonical_bools_cast_to_zero_and_one(dtype):
    assert tc.asarray(NONCANONICAL_BOOLS, dtype)[:4].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("item", "dtype", "message"),
    [
        (Color.RED, None, r"got Color, .*\.value"),
        (Permission.READ, None, r"got Permission, .*\.value"),
        (Permission.READ | Permission.WRITE, "int8", r"got Permission, .*\.value"),
        ("1", "float32", "'1' does not fit float32: it is a str"),
        (np.array("1"), "float32", "it is a str"),
        (b"1", "float32", "it is bytes"),
        (b"1", str, "it is bytes"),
        (1, "U3", "it is a number"),
        (np.timedelta64(1, "s"), "int64", "it is a duration"),
        (np.array("\ud800"), str, "does not fit StringDType"),
    ],
    ids=repr,
)
def test_asarray_unsupported_item_error_names_its_type(item, dtype, message):
    with pytest.raises(tc.ConversionError, match=message) as caught:
        tc.asarray([item], dtype)
    assert caught.value.path == (0,)


def make_shared_tree(leaf, depth=40):
    for _ in range(depth):
        leaf = [leaf, leaf]
    return leaf


@pytest.mark.parametrize("leaf", [1, "a", None, Decimal(1), np.zeros(2), Point(1, 2)], ids=repr)
@pytest.mark.parametrize("options", [{}, {"missing": 0}, {"dtype": "float32"}], ids=str)
def test_asarray_exponentially_shared_lists_raise_allocation_error(leaf, options):
    with pytest.raises(tc.AllocationError):
        tc.asarray(make_shared_tree(leaf, 58), **options)


@pytest.mark.parametrize("leaf", [[], np.zeros(0), collections.deque()], ids=repr)
def test_asarray_exponentially_shared_empty_lists_are_read_once(leaf):
    tree = make_shared_tree(leaf)
    assert tc.asarray(tree).shape == (2,) * 40 + (0,)
    with pytest.raises(tc.ConversionError, match=r"value\[1\]: ragged"):
        tc.asarray([1, tree])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_register_converter_after_fork_during_registration_does_not_hang():
    source = """
        import os, signal, threading, time, warnings
        import tensorconv as tc

        warnings.simplefilter("ignore", DeprecationWarning)
        register = tc.register_tensor_conversion_function
        is_sorting = threading.Event()

        class SlowPriority(float):
            def __lt__(self, other):
                if not is_sorting.is_set():
                    is_sorting.set()
                    time.sleep(0.3)
                return False

        register(type("First", (), {}), print)
        arguments = type("Second", (), {}), print, SlowPriority()
        threading.Thread(target=register, args=arguments).start()
        is_sorting.wait()
        if os.fork() == 0:
            signal.alarm(20)
            register(type("Third", (), {}), print).remove()
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(source) == "0"
