"""A hit returns what the plain function returns, where NumPy or the interpreter reads the state."""

import collections.abc
import functools
import sys

import numpy as np
import pytest
from results import assert_same
from tensors.mock_cupy import make_mock_cupy

import tensorconv as tc

X = np.array([1.0, 2.0])
ignore_fallback = pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")


def forward_arguments(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize("input_signature", [None, [tc.TensorSpec([2], "float64")]])
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, functools.partial, forward_arguments, tc.function(to="numpy")],
    ids=["function", "partial", "wrapper", "decorated"],
)
def test_function_changed_defaults_are_used(wrap, input_signature):
    def body(x, scale=1, *, shift=0):
        return x * scale + shift

    cached = tc.function(wrap(body), to="numpy", input_signature=input_signature)
    for change_defaults in [
        lambda: None,
        lambda: body.__kwdefaults__.update(shift=5),
        lambda: setattr(body, "__defaults__", (3,)),
        lambda: setattr(body, "__kwdefaults__", {"shift": 7}),
    ]:
        change_defaults()
        for _ in range(2):
            assert_same(cached(X), body(X))
    assert cached.cache_info().hits == 4
    body.__defaults__ = None
    with pytest.raises(TypeError, match="scale"):
        cached(X)


def test_function_added_default_of_method_is_used():
    class Layer:
        @tc.function(to="numpy")
        def apply(self, x, scale):
            return x * scale

    Layer.apply.__wrapped__.__defaults__ = (4,)
    assert_same(Layer().apply(x=X), X * 4)


def test_specialize_changed_defaults_are_used():
    def compile_kernel(x, scale=1):
        return np.multiply

    cached = tc.specialize(compile_kernel)
    assert_same(cached(X), X)
    compile_kernel.__defaults__ = (3,)
    assert_same(cached(X), X * 3)


def test_function_variadic_wrapper_receives_arguments_as_passed():
    def body(x, scale=1):
        return x * scale

    @functools.wraps(body)
    def wrapper(*args, **kwargs):
        return body(*args, **{"scale": 2, **kwargs})

    cached = tc.function(wrapper, to="numpy", strict=True)
    for _ in range(2):
        assert_same([cached(X), cached(X, scale=3)], [X * 2, X * 3])


@ignore_fallback
@pytest.mark.parametrize(
    "holder", [np.linalg.LinAlgError, np.ones, np.sum], ids=lambda h: h.__name__
)
@pytest.mark.parametrize("uses_setattr", [False, True])
def test_function_attribute_of_library_object_is_assigned(holder, uses_setattr, monkeypatch):
    monkeypatch.setattr(holder, "last_total", None, raising=False)

    def assign_by_name(x):
        holder.last_total = x.sum()

    def assign_by_call(x):
        setattr(holder, "last_total", x.sum())  # noqa: B010

    cached = tc.function(assign_by_call if uses_setattr else assign_by_name)
    for x in X, X, X * 2, X * 3:
        cached(x)
        assert (type(holder.last_total), holder.last_total) == (np.float64, x.sum())


def test_function_attribute_of_library_class_is_guarded(monkeypatch):
    cached = tc.function(lambda x: x * np.linalg.LinAlgError.scale, to="numpy")
    for scale in 2, 2, 3:
        monkeypatch.setattr(np.linalg.LinAlgError, "scale", scale, raising=False)
        assert_same(cached(X), X * scale)


@pytest.mark.parametrize("namespace", [{}, {"__slots__": ["dtype"]}])
@pytest.mark.parametrize("is_on_class", [False, True])
def test_function_object_used_as_dtype_is_guarded(namespace, is_on_class):
    options = type("Options", (), namespace)()
    cached = tc.function(lambda x: x * np.full(2, 0.1, dtype=options), to="numpy")
    for name in "f4", "f4", "f2", "f2":
        (type(options) if is_on_class else options).dtype = np.dtype(name)
        assert_same(cached(X), X * np.full(2, 0.1, name))
    assert cached.cache_info().hits == 2


@pytest.mark.parametrize("source", ["state", "argument", "dtype"])
def test_function_renamed_fields_are_guarded(source):
    records = np.array([((1.0, 2.0),)], [("point", [("a", "f8"), ("b", "f8")])])
    dtype = records.dtype
    flat_records = np.array([(1.0, 2.0)], [("a", "f8"), ("b", "f8")])
    body, argument = {
        "state": (lambda x: x * records["point"]["a"], X),
        "argument": (lambda x: x["b"] * 2, flat_records),
        "dtype": (lambda x: x * dtype["point"].names.index("a"), X),
    }[source]
    cached = tc.function(body, to="numpy")
    for names in ("a", "b"), ("b", "a"):
        dtype["point"].names = flat_records.dtype.names = names
        for _ in range(2):
            assert_same(cached(argument), body(argument))


class Window:
    def __init__(self, values, start):
        self.values, self.start = values, start

    def __getitem__(self, index):
        return self.values[self.start + index]


class SequenceWindow(Window, collections.abc.Sequence):
    def __len__(self):
        return 3


@ignore_fallback
@pytest.mark.parametrize("cls", [Window, SequenceWindow])
@pytest.mark.parametrize("limit", [2, 9])
def test_function_iteration_by_traced_index_ends_where_plain_does(cls, limit):
    def body(x, start):
        return [item for _, item in zip(range(limit), cls(x, start), strict=False)]

    cached = tc.function(body, to="numpy")
    for start in np.array([1, 1, 2, 0]):
        assert_same(cached(np.arange(3.0), start), body(np.arange(3.0), start))


def test_function_subscript_by_traced_index_replays():
    cached = tc.function(lambda x, start: Window(x, start)[0], to="numpy", strict=True)
    assert [cached(X, start) for start in np.arange(2)] == [1, 2]
    assert cached.cache_info().hits == 1


def test_function_big_endian_result_is_same_on_hit():
    cached = tc.function(lambda x: x.copy(), strict=True)
    for _ in range(3):
        assert_same(cached(X.astype(">f8")).numpy(), X)


def test_function_integer_beyond_int64_is_same_on_hit():
    cached = tc.function(lambda t: np.array([round(t)]), strict=True)
    assert [cached(t).tolist() for t in (1.0, 2.0, 3.0)] == [[1], [2], [3]]
    result = cached(1e30)
    assert (type(result), result.tolist()) == (np.ndarray, [round(1e30)])
    assert cached.cache_info().hits == 2


def test_function_memoryview_is_not_converted():
    cached = tc.function(lambda view: (view[0], view == view), to="numpy")
    with pytest.warns(tc.FallbackWarning, match="memoryview"):
        assert_same([cached(memoryview(X)) for _ in range(2)], [(1.0, True)] * 2)
    assert_same(tc.function(np.negative, to="numpy", promote=True)(memoryview(X)), -X)


def test_function_reused_temporary_requires_same_strides():
    def body(a, b):
        return a * 2 + b

    cached, square = tc.function(body, to="numpy", strict=True), np.ones((200, 200))
    for _ in range(2):
        assert cached(square, square).strides == body(square, square).strides
    assert cached(square.T, square.T).strides == body(square.T, square.T).strides
    assert cached.cache_info()[:2] == (1, 2)


def test_function_unused_op_with_unknown_sizes_raises():
    @tc.function(input_signature=[tc.TensorSpec([None], "float64")])
    def double(x):
        x[2]
        return x * 2

    assert [double(np.ones(size)).shape for size in (3, 4)] == [(3,), (4,)]
    assert double.cache_info().misses == 1
    with pytest.raises(IndexError):
        double(X)


def test_function_underflow_in_constant_with_unknown_sizes_raises():
    signature = [tc.TensorSpec([None], "float64")]
    cached = tc.function(lambda x: x + np.exp(np.full(1, -1e4)), input_signature=signature)
    assert [cached(X).tolist() for _ in range(2)] == [[1, 2]] * 2
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        cached(X)


def test_function_gpu_array_in_closure_is_read_at_each_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := make_mock_cupy())
    weights, x = cupy.array(X), cupy.array(X)
    cached = tc.function(lambda x: x * weights)
    with pytest.warns(tc.FallbackWarning):
        assert cached(x).tolist() == [1, 4]
    for value in 3.0, 5.0:
        weights[0] = value
        assert cached(x).tolist() == [value, 4]
