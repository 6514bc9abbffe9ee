import numpy as np
import pytest
from results import assert_same

import tensorconv as tc


class Meters:
    def __init__(self, value):
        self.value = value


def convert_by_value(value, dtype, name, as_ref):
    return tc.constant(value.value, dtype)


def make_constant_converter(result):
    return lambda value, dtype, name, as_ref: result


@pytest.fixture
def register():
    handles = []
    yield lambda *args: handles.append(tc.register_tensor_conversion_function(*args))
    for handle in handles:
        handle.remove()


def test_convert_to_tensor_returns_tensor_without_cast():
    tensor = tc.constant([1])
    assert tc.convert_to_tensor(tensor, "int64", preferred_dtype="f4") is tensor
    assert tc.convert_to_tensor(tensor, preferred_dtype="f4") is tensor
    for value in tensor, tc.Variable(1):
        with pytest.raises(tc.ConversionError, match="int64, but float64"):
            tc.convert_to_tensor(value, "f8")
    assert tc.convert_to_tensor(0.5, preferred_dtype="i4").dtype == "f8"
    with pytest.raises(TypeError, match="must be a sequence"):
        tc.convert_n_to_tensor(1)
    with pytest.raises(tc.ConversionError, match=r"values\[1\]\[0\]: 300") as caught:
        tc.convert_n_to_tensor([1, [300]], "u1")
    assert caught.value.path == (1, 0)


def test_registered_function_applies_until_removed():
    handle = tc.register_tensor_conversion_function(Meters, convert_by_value)
    assert_same(tc.asarray([Meters(1), 2], "i1"), np.array([1, 2], "i1"))
    assert_same(tc.convert({"x": Meters([1])}), {"x": np.array([1])})
    with tc.Graph().as_default():
        assert_same(tc.stack([{"x": Meters(1)}, {"x": Meters(2)}]), {"x": np.array([1, 2])})
    handle.remove()
    assert tc.stack([Meters(1)])[0].value == 1
    with pytest.raises(TypeError, match="no conversion function registered"):
        tc.convert_to_tensor(Meters(1))


def test_registered_functions_run_by_priority_then_order(register):
    register(Meters, make_constant_converter(tc.constant(3)), 300)
    assert tc.convert_to_tensor(Meters(0)).item() == 3
    register(Meters, make_constant_converter(NotImplemented), 1)
    register(Meters, make_constant_converter(tc.constant(1)), 50)
    register(Meters, make_constant_converter(tc.constant(2)), 50)
    assert tc.convert_to_tensor(Meters(0)).item() == 1


@pytest.mark.parametrize("base", [list, tuple, float, str, dict, np.ndarray])
def test_registered_subclass_of_builtin_bypasses_fast_paths(register, base):
    cls = type("Custom", (base,), {})
    value = np.ones(1).view(cls) if base is np.ndarray else cls()
    register(cls, make_constant_converter(tc.constant(7)), 1000)
    assert tc.convert_to_tensor(value).item() == tc.asarray([value]).item() == 7
    assert tc.convert({"x": value})["x"] == tc.stack([{"x": value}])["x"] == 7
    assert tc.TensorConverter().convert(value)[2] is True


def test_registered_function_may_convert_own_value(register):
    class Doubled(list):
        pass

    register(Doubled, lambda value, dtype, name, as_ref: tc.constant(value, dtype) * 2)
    assert tc.asarray(Doubled([1, 2])).tolist() == [2, 4]


def test_registered_function_receives_preferred_dtype_first(register):
    register(Meters, convert_by_value)
    assert tc.convert_to_tensor(Meters(1), preferred_dtype="i1").dtype == "i1"
    assert tc.convert_to_tensor(Meters(0.5), preferred_dtype="i1").dtype == "f8"


@pytest.mark.parametrize(
    "result", [None, np.ones(1, "f4"), tc.Variable(np.float32(1)), tc.constant(1)]
)
def test_registered_function_with_invalid_result_raises(register, result):
    register(Meters, make_constant_converter(result))
    with pytest.raises(RuntimeError, match="for Meters returned"):
        tc.convert_to_tensor(Meters(1), "f4")


@pytest.mark.parametrize(
    "base", [int, bool, float, complex, np.ndarray, np.float32, (Meters, int), 3]
)
def test_register_with_reserved_type_raises(base):
    with pytest.raises(tc.ArgumentTypeError):
        tc.register_tensor_conversion_function(base, convert_by_value)


def test_tensor_converter_reports_fallback():
    convert = tc.TensorConverter().convert
    values = [tc.constant(1), tc.Variable(1), 1, [[1]], "a", np.ones(2)]
    assert [convert(value)[2] for value in values] == [False] * 6
    with tc.Graph().as_default():
        assert [convert(value)[2] for value in [*values, tc.constant(1)]] == [True] * 6 + [False]


def test_promote_replaces_only_arrays():
    class ArrayProvider:
        def __array__(self):
            return np.ones(1)

    others = [1, 0.5, "a", b"b", np.str_("c"), np.ndarray, None, tc.constant(1), tc.Variable(1)]
    assert tc.promote(others) is others
    promoted = tc.promote({"a": (np.float64(1), ArrayProvider(), np.ma.ones(1)), "b": others})
    assert {type(value) for value in promoted["a"]} == {tc.EagerTensor}
    with pytest.raises(tc.ConversionError, match=r"structure\['a'\]\[0\]: the value is missing"):
        tc.promote({"a": np.ma.array([1], mask=[True])})
    with pytest.raises(TypeError, match="needs a property `name`"):
        tc.register_tensor_like(ArrayProvider)


@pytest.mark.parametrize("value", [[1], (1,), "a"], ids=repr)
def test_registered_builtin_applies_only_to_convert_to_tensor(value):
    def convert_elsewhere():
        return repr([tc.asarray(value), tc.stack([{"a": value}]), tc.promote({"a": value})])

    before = convert_elsewhere()
    handle = tc.register_tensor_conversion_function(type(value), lambda *_, **__: tc.constant(7))
    try:
        tensor, _, used_fallback = tc.TensorConverter().convert(value)
        assert (tensor.item(), used_fallback, convert_elsewhere()) == (7, True, before)
    finally:
        handle.remove()
