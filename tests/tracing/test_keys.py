"""Which arguments share an entry, and the bounds and statistics of the cache."""

import collections
import dataclasses
import decimal
import enum
import gc
import threading
import types
import weakref

import numpy as np
import pytest
from results import run_python

import tensorconv as tc

pytestmark = pytest.mark.filterwarnings("ignore::tensorconv.RetracingWarning")

X = np.ones(2)
Point = collections.namedtuple("Point", "x y")
Color = enum.IntEnum("Color", "red")


@dataclasses.dataclass
class Box:
    item: object


class Offers:
    def __array__(self):
        return X


class Tagged(np.ndarray):
    pass


class Named:
    def __init__(self, name, k=0):
        self.name, self.k = name, k

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


@pytest.fixture(params=["function", "specialize"])
def cached(request):
    if request.param == "function":
        return tc.function(lambda a, b=None: None, strict=True)
    return tc.specialize(lambda a, b=None: lambda a, b: None)


def list_distinct_values():
    scalars = [
        1,
        True,
        1.0,
        1 + 0j,
        Color.red,
        "a",
        np.str_("a"),
        b"a",
        None,
    ]
    return [
        *scalars,
        *[[value] for value in scalars],
        *[{key: 0} for key in (1, True, 1.0, "1")],
        *(2**70, (1,), frozenset([1]), frozenset([1.0]), range(0), range(1, 1), slice(1)),
        *(Named("a"), Named("b"), types.SimpleNamespace(w=X), types.SimpleNamespace(b=X)),
        *({"w": X, "b": X}, {"b": X, "w": X}, collections.OrderedDict(w=X, b=X)),
        *(collections.OrderedDict(b=X, w=X), collections.deque([X]), collections.deque([X], 2)),
        *(Point(X, X), (X, X), [X, X], Box(X), Box(1), X, X[:1], X.astype("f4"), X[0], X[None]),
        *(tc.Variable(X), np.dtype("f4"), np.float32, len, np.array(["a"]), np.array([b"a"])),
    ]


def test_key_distinguishes_values_that_behave_differently(cached):
    for count, value in enumerate(first := list_distinct_values(), 1):
        cached(value)
        assert cached.cache_info().misses == count, value
    for value in list_distinct_values():
        cached(value)
        assert cached.cache_info().misses == len(first), value


def test_key_is_shared_by_array_classes_and_call_forms(cached):
    for value in X, X.view(Tagged), Offers(), np.ones(4)[::2]:
        cached(value, value)
        cached(value, b=X)
        cached(b=value, a=X)
    assert cached.cache_info() == (11, 1, 128, 1)


def test_key_records_which_variables_are_identical(cached):
    v, w = tc.Variable(1), tc.Variable(2)
    for pair, misses in ((v, w), 1), ((w, v), 1), ((v, v), 2), ((w, w), 2):
        cached(*pair)
        assert cached.cache_info().misses == misses


def test_key_unhashable_or_cyclic_argument_raises_with_path(cached):
    with pytest.raises(tc.TensorconvError, match=r"b\['k'\]\[0\](,| is) a set"):
        cached(1, {"k": [set()]})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(tc.TensorconvError, match="cycle"):
        cached(cycle)
    assert cached.cache_info().currsize == 0


def test_cache_evicts_least_recently_used(cached):
    for size in range(200):
        cached(np.zeros(size))
        cached(0)
    assert cached.cache_info() == (199, 201, 128, 128)
    cached(np.zeros(0))
    assert cached.explain_last_miss() == "a: shape (199,) -> (0,)"
    cached.cache_clear()
    assert (cached.cache_info(), cached.explain_last_miss()) == ((0, 0, 128, 0), None)


def test_cache_keeps_no_argument_alive(cached):
    class Model:
        def __init__(self):
            self.again = lambda: self

    values = [Model(), np.ones(2), tc.Variable(1), Named("a"), Box(X), tc.constant(1), lambda: 0]
    references = list(map(weakref.ref, values))
    while values:
        cached(values[-1])
        cached(values.pop())
    gc.collect()
    assert [reference() for reference in references] == [None] * 7
    assert cached.cache_info().currsize == 5


def test_function_concurrent_misses_keep_one_trace():
    double, barrier, results = tc.function(lambda x: x * 2), threading.Barrier(6), []

    def call_repeatedly(number):
        barrier.wait()
        results.extend(double(X * number).tolist() == [2 * number] * 2 for _ in range(50))

    threads = [threading.Thread(target=call_repeatedly, args=[n]) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (double.cache_info().currsize, results) == (1, [True] * 300)


@pytest.mark.parametrize(
    ("on", "shapes"),
    [
        ("shape", [(2,), (3,), (1, 2)]),
        ("ndim", [(None,), (None, None)]),
        ("dtype", [tc.TensorShape(None)]),
    ],
)
def test_specialize_compiler_sees_only_keyed_shape(on, shapes):
    seen = []

    class Kernels:
        @tc.specialize(on=on, dynamic=["alpha"])
        def scale(self, x, *, alpha=1.0):
            seen.append(x.shape)
            return lambda self, x, alpha: (x, alpha)

    kernels = Kernels()
    for alpha, x in enumerate([X, np.ones(3), X[None]]):
        result = kernels.scale(x, alpha=alpha)
        assert result[0] is x
        assert result[1] == alpha
    assert seen == shapes
    kernels.scale(X.astype(">f8"), alpha=1)
    assert kernels.scale.explain_last_miss().endswith("dtype float64 -> >f8")


def test_key_includes_mapping_order_and_default_factory():
    describe = tc.function(lambda d: (list(d), d["a"] - d["b"], getattr(d, "default_factory", 0)))
    items = [("b", np.ones(1)), ("a", np.full(1, 3.0))]
    moved = collections.OrderedDict(items)
    moved.move_to_end("b")
    others = [collections.defaultdict(factory, items) for factory in (list, int)]
    for mapping in [collections.OrderedDict(items), moved, *others] * 2:
        keys, difference, factory = describe(mapping)
        assert (keys, difference.item()) == (list(mapping), 2)
        assert factory is getattr(mapping, "default_factory", 0)
    assert describe.cache_info().misses == 4


def test_key_distinguishes_dtypes_exactly():
    name = tc.specialize(lambda x: lambda _: str(getattr(x, "dtype", x)))
    dtypes = [np.dtype(code) for code in ("f4", "f8", ">f4", "M8[s]", "M8[D]")]
    halves = np.dtype(("f4", [("low", "i2"), ("high", "i2")]))
    for dtype in dtypes * 2:
        assert name(dtype) == name(np.zeros(1, dtype)) == str(dtype)
    assert name.cache_info().misses == 10
    assert name(halves) == str(halves)


def test_function_registered_ordered_dict_keeps_its_order():
    source = """
        from collections import OrderedDict
        import numpy as np, tensorconv as tc
        tc.nest.register_node(
            OrderedDict, lambda d: (d.values(), tuple(d)), lambda k, v: OrderedDict(zip(k, v))
        )
        subtract = tc.function(lambda d: d["b"] - d["a"])
        print(subtract(OrderedDict(b=np.array(10), a=np.array(1))).item())
    """
    assert run_python(source) == "9"


@pytest.mark.parametrize(
    "values",
    [
        [0.0, -0.0, float("nan"), 1.0],
        [decimal.Decimal("1.0"), decimal.Decimal("1.00")],
        [Named("a"), Named("a", 1)],
    ],
)
@pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")
def test_key_equal_values_that_differ_give_own_results(values):
    def describe(value):
        return repr(getattr(value, "k", value))

    def compile_description(value):
        text = describe(value)
        return lambda value: text

    for function in tc.function(describe), tc.specialize(compile_description):
        assert list(map(function, values * 2)) == list(map(describe, values * 2))


def test_key_exponentially_shared_argument_raises(cached):
    shared = [X]
    for _ in range(60):
        shared = [shared, shared]
    with pytest.raises(tc.NestingError, match="expands to more than"):
        cached(shared)
