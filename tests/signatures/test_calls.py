import inspect
import itertools

import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from results import assert_same, normalize_result

import tensorconv as tc


def make_info(spec, names="xy"):
    return tc.APIInfo.from_specs("f", dict.fromkeys(names, "T"), {"T": spec}, list(names))


@pytest.mark.parametrize(
    ("spec", "values", "dtype"),
    [
        ("type", (9, np.array([1.5])), "float64"),
        ("type", (6, 0.5), "float64"),
        ("type", (np.float32(1), 0.1), "float32"),
        ("type", (tc.Variable(1, "int8"), [1]), "int8"),
        ("type", (2**63, 1), "uint64"),
        ("type", ([], 1), "int64"),
        ("type = int32", (1, 2.0), "int32"),
        ("type = int32", (1, 2.5), "float64"),
        ("{int8, int32, float32}", (1, 2), "int32"),
        ("{int32, float32, complex64}", (1, 0.5), "float32"),
        ("{string}", ("a", np.array(["b"])), "T"),
        ("{string}", (b"a", [b"b"]), "O"),
    ],
)
def test_convert_shared_dtype_is_inferred_in_either_order(spec, values, dtype):
    function = tc.api({"x": "T", "y": "T"}, {"T": spec})(lambda x, y: (x, y))
    for order in values, values[::-1]:
        params, inferred = make_info(spec).convert(*order)
        assert {inferred["T"], *[p.dtype for p in params]} == {np.dtype(dtype)}
        assert_same(function(*order), tuple(p.numpy() for p in params))


values = strategies.scalars | st.lists(strategies.small_numbers, max_size=2)
values |= strategies.numpy_scalars().map(np.atleast_1d) | strategies.numpy_scalars().map(
    tc.constant
)


@given(
    st.lists(values, min_size=3, max_size=3),
    st.sampled_from(["type", "type = int32", "{int8, float32}", "numbertype = half"]),
)
def test_api_permuted_arguments_give_same_result(arguments, spec):
    def capture_arrays(call, order):
        try:
            arrays = call(*[arguments[i] for i in order])
        except TypeError:
            return None
        return [normalize_result(np.asarray(arrays[order.index(i)])) for i in range(3)]

    function = tc.api(dict.fromkeys("xyz", "T"), {"T": spec})(lambda x, y, z: (x, y, z))
    info = make_info(spec, "xyz")
    expected = capture_arrays(lambda *args: info.convert(*args)[0], (0, 1, 2))
    assert all(
        capture_arrays(function, order) == expected for order in itertools.permutations(range(3))
    )


@tc.api(
    inputs={"x": "T", "y": "T", "parts": "N * int32", "more": "N * T"},
    attrs={
        "T": "{float32, float64} = float32",
        "N": "int",
        "mode": "{'add', 'sub'}",
        "k": "int >= 1",
    },
)
def combine(x, y, parts=(1,), more=(1,), *, mode="add", k=1):
    """Return the converted arguments."""
    return x, y, parts, more, mode, k


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((np.ones(1, "f4"), np.ones(1)), {}, TypeError, "y is float64, but x set T to float32"),
        ((np.ones(1, "i4"), 1), {}, TypeError, "x is int32, but T must be one of"),
        ((1, 1, [1, 2.5], [1, 1]), {}, TypeError, r"parts\[1\]: 2.5 does not fit int32"),
        ((1, 1, [tc.constant(1)]), {}, TypeError, r"parts\[0\] is a tensor of int64"),
        ((1, 1, "a"), {}, TypeError, "parts must be a list"),
        ((1, 1, [1, 2]), {}, ValueError, "parts has 2 items, but more has 1"),
        ((1, 1, [], []), {}, ValueError, "more has 0 items, but needs at least 1"),
        ((1, 1), {"mode": "mul"}, ValueError, "mode is 'mul'"),
        ((1, 1), {"k": 0}, ValueError, "k is 0, but must be at least 1"),
        ((1, 1), {"k": 2.9}, TypeError, "k must be an integer"),
        ((1,), {}, TypeError, "missing the required argument 'y'"),
        ((1, 1), {"x": 1}, TypeError, "multiple values for argument 'x'"),
        ((1, 1), {"z": 1}, TypeError, "unexpected keyword argument 'z'"),
    ],
)
def test_api_invalid_call_names_function_and_argument(args, kwargs, error, message):
    with pytest.raises(error, match=rf"^combine\(\).*{message}"):
        combine(*args, **kwargs)


def test_api_function_keeps_metadata_and_arguments():
    parts = [1, np.int64(2)]
    result = combine(y=1, x=tc.constant([2.0]), parts=parts, more=iter([3, 4]), k=3.0)
    ints = [np.array(n, "i4") for n in (1, 2)]
    assert_same(
        result, (np.array([2.0]), np.array(1.0), ints, [np.array(3.0), np.array(4.0)], "add", 3)
    )
    assert_same(parts, [1, np.int64(2)])
    assert not result[0].flags.writeable
    assert (combine.__name__, combine.__doc__) == ("combine", "Return the converted arguments.")
    assert list(inspect.signature(combine).parameters)[-1] == "k"

    class Scaler:
        @tc.api(inputs={"x": "float"})
        def scale(self, x):
            return self, x

    assert Scaler().scale(1)[1].dtype == "float32"


@pytest.mark.parametrize(
    ("spec", "valid", "result", "invalid"),
    [
        ("int", 3.0, 3, "3"),
        ("float", 3, 3.0, 10**400),
        ("bool", np.True_, True, 1),
        ("string", np.str_("a"), "a", None),
        ("type", np.int8, np.dtype("i1"), None),
        ("{int8}", "int8", np.dtype("i1"), "int16"),
        ("shape", [2, None], tc.TensorShape([2, None]), [2.0]),
        ("tensor", [1], tc.constant([1]), object()),
        ("list(int)", range(2), [0, 1], "12"),
    ],
)
def test_convert_attr_is_exact(spec, valid, result, invalid):
    info = tc.APIInfo.from_specs("f", {}, {"a": spec}, ["a"])
    assert repr(info.convert(valid)) == repr(([result], {}))
    with pytest.raises(TypeError, match=r"f\(\): a"):
        info.convert(invalid)


def test_convert_type_lists_and_explicit_attrs_fill_records():
    attrs = {"L": "list({int32, float32}) = [float32]", "N": "int", "T": "type"}
    inputs = {"b": "L", "a": "L", "c": "N * T", "d": "bool"}
    info = tc.APIInfo.from_specs("f", inputs, attrs, ["a", "b", "c", "d", "N", "T"], [1, "int8"])
    params, inferred = info.convert([1, 1], [2, 2], [np.ones(1)], 1)
    assert inferred == {"L": [np.dtype("f4"), np.dtype("i4")]}
    assert params[2][0].dtype == "int8"
    with pytest.raises(ValueError, match="c has 1 items, but N asks for 2"):
        info.convert([1], [2], [3], 1, N=2)
    assert info.attributes == (
        ("L", "list(type)", -1, 0),
        ("N", "int", 4, -1),
        ("T", "type", 5, -1),
    )
    assert info.inputs == ((0, True), (1, True), (2, True), (3, False))
    assert info.inputs_with_fixed_dtype == ((np.dtype(bool), 3, False),)
    assert info.inputs_with_type_attrs == (("T", None, (), (), (2,)),)
    assert info.inputs_with_type_list_attrs[0].tensor_list_params == (0, 1)
    assert info.inputs_with_number_attrs == (("N", None, (2,)),)
    assert (info.inferred_type_list_attrs, info.defaults_tuple) == (("L",), (1, "int8"))
    assert "type_list_attr='L'" in info.debug_info()


def test_api_none_for_required_input_suggests_optional_spec():
    shifted = tc.api({"x": "T", "bias": "T"}, {"T": "type"})(lambda x, bias=None: x)
    with pytest.raises(tc.ConversionError, match=r"bias is None; .* unless its spec ends with"):
        shifted([1])


def test_api_variable_is_read_eagerly_or_recorded_once():
    variable = tc.Variable([1.0])
    function = tc.api({"x": "T", "y": "T"}, {"T": "type"})(lambda x, y: x)
    snapshot = function(variable, 1)
    with tc.Graph().as_default() as graph:
        symbolic = function(variable, 1)
    variable.assign([2])
    assert (snapshot.tolist(), snapshot.flags.writeable) == ([1], False)
    assert (tc.Session(graph).run(symbolic).tolist(), len(graph.get_operations())) == ([2], 1)
    with pytest.raises(TypeError, match="x is a tensor of float64, but it must be float32"):
        tc.api({"x": "float32"})(lambda x: x)(variable)


def test_api_under_function_to_numpy_replays_and_returns_ndarray():
    @tc.api(inputs={"x": "T[n]", "bias": "T"}, attrs={"T": "{float32, float64}"})
    def add_in_place(x, bias):
        x += bias
        return x * 2

    cached, values = tc.function(add_in_place, to="numpy", strict=True), np.zeros(2, "float32")
    results = [cached(values, 0.5) for _ in range(3)]
    assert {(type(result), result.dtype.name) for result in results} == {(np.ndarray, "float32")}
    assert [result[0] for result in results] == [1, 2, 3]
    assert cached.cache_info().hits == 2
