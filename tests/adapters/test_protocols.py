"""Values that belong to no supported library, and the lookup of adapters."""

import collections
import datetime
import enum
import gc
import weakref

import numpy as np
import pytest
from results import assert_same, run_python
from source_checks import assert_converts, assert_rejects, parametrize_row_functions

import tensorconv as tc
from tensorconv import adapters


class Quantity(np.ndarray):
    unit = None


def create_quantity(unit):
    quantity = np.ones(2).view(Quantity)
    quantity.unit = unit
    return quantity


@pytest.mark.parametrize("base", [enum.Enum, enum.Flag])
def test_asarray_enum_member_raises_with_hint(base):
    member = base("Color", ["RED"]).RED
    with pytest.raises(tc.ConversionError, match=r"value\[0\]: .* got Color.*\.value") as caught:
        tc.asarray([member])
    assert caught.value.path == (0,)
    with pytest.raises(tc.ConversionError, match="got EnumType"):
        tc.asarray(type(member))


def test_asarray_integer_enum_gives_value():
    assert_same(tc.asarray([*enum.IntFlag("Color", ["RED", "BLUE"])]), np.array([1, 2]))


def test_asarray_own_array_method_error_propagates():
    class Source:
        def __array__(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        tc.asarray([Source()])


def test_asarray_released_buffer_raises_with_path():
    buffer = memoryview(b"ab")
    buffer.release()
    with pytest.raises(tc.ConversionError, match=r"value\[0\]: .*released"):
        tc.asarray([buffer])


def test_asarray_tuple_subclass_uses_its_array_method():
    class Point(collections.namedtuple("Point", "x y")):
        __slots__ = ()

        def __array__(self):
            return np.int8([self.y, self.x])

    assert_same(tc.asarray([Point(1, 2)]), np.int8([[2, 1]]))


def test_asarray_masked_array_needs_missing():
    masked = np.ma.array([[1, 2], [3, 4]], "int8", mask=[[0, 1], [0, 0]]).T
    assert_converts(masked, np.int8([[1, 3], [-1, 4]]), missing=-1)
    assert_rejects(masked, "missing", (1, 0))


@parametrize_row_functions
def test_stack_subclass_with_other_unit_raises(join_rows):
    join_rows([create_quantity("m"), np.ones(2), create_quantity("m")])
    for join in join_rows, tc.concat:
        with pytest.raises(tc.ConversionError, match=r"has the unit 'km', but .* has 'm'"):
            join([create_quantity("m"), create_quantity("km")])


@pytest.mark.parametrize("step", [1, 2])
def test_convert_to_function_normalizes_bool_bytes(step):
    array = np.uint8([255, 0, 0, 2]).view(bool)[::step]
    assert tc.convert(array, to=np.ndarray.tobytes) == b"\1\0\0\1"[::step]
    assert array.tobytes() == b"\xff\0\0\2"[::step]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime.date(1, 1, 1), np.datetime64("0001-01-01")),
        (datetime.datetime.max, np.datetime64("9999-12-31T23:59:59.999999")),
        (datetime.timedelta(microseconds=-1), np.timedelta64(-1, "us")),
        (datetime.timedelta.min, np.timedelta64(-999_999_999 * 86_400_000, "ms")),
    ],
)
def test_read_time_is_exact(value, expected):
    assert_same(adapters.read_time(value), expected)


@pytest.mark.parametrize(
    "value", [datetime.timedelta.max, datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)]
)
def test_read_time_unrepresentable_value_raises(value):
    with pytest.raises(adapters.AdapterError, match=r"does not fit|time zone"):
        adapters.read_time(value)


def test_read_value_keeps_no_class_alive():
    cls = type("Source", (), {"__array__": lambda self: np.ones(1)})
    assert_same(adapters.read_value(cls()), np.ones(1))
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None


def test_import_adapter_modules_imports_no_library():
    source = """
        import importlib, pkgutil, sys
        from tensorconv import adapters
        names = {module.name for module in pkgutil.iter_modules(adapters.__path__)}
        for name in names:
            if not name.endswith(("_c", "_device")):
                importlib.import_module(f"tensorconv.adapters.{name}")
        print(sorted({*names, "PIL", "pyarrow"} & sys.modules.keys()))
    """
    assert run_python(source) == "['numpy']"
