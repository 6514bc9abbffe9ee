"""What cannot be replayed runs as plain Python, with each side effect happening exactly once."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
from results import assert_same, run_python

import tensorconv as tc

X = np.array([1.0, 2.0])
ignore_fallback = pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")


def invert_or_zero(a):
    try:
        return np.linalg.inv(a)
    except Exception:
        return a * 0


def invert_or_none(a):
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.inv(a)


@ignore_fallback
@pytest.mark.parametrize("body", [invert_or_zero, invert_or_none])
def test_function_exception_handler_runs_when_plain_would(body):
    cached = tc.function(body, to="numpy")
    for matrix in np.eye(2) * 2, np.eye(2), np.ones((2, 2)), np.eye(2):
        assert_same(cached(matrix), body(matrix))


@ignore_fallback
@pytest.mark.parametrize("reduce_retracing", [False, True])
@pytest.mark.parametrize(
    "test",
    [
        lambda x: isinstance(x, np.ndarray),
        lambda x: isinstance(x, float),
        lambda x: type(x) is np.ndarray,
        lambda x: np.ndarray in map(type, [x]),
        lambda x: x.__class__.__name__ == "ndarray",
        lambda x: hasattr(x, "__len__"),
        lambda x: hasattr(x, "graph"),
        np.isscalar,
        np.iterable,
        tc.is_tensor,
    ],
)
def test_function_class_test_takes_plain_branch(test, reduce_retracing):
    for body in lambda x: x * 2 if test(x) else x, lambda x: x * (1 + test(x)):
        cached = tc.function(body, to="numpy", reduce_retracing=reduce_retracing, maxsize=None)
        for x in X * 0, X, np.zeros(3), np.ones(3), np.float64(0), np.float64(3), np.array(3.0):
            assert_same(cached(x), body(x))
        cached.cache_clear()
        for x in 1.0, 0.0, 3.0:
            assert_same(cached(x), body(x))


SIDE_EFFECTS = {
    "attribute": ("obj.steps += 1", "obj.steps"),
    "list": ("log.append(1)", "len(log)"),
    "bound method": ("append(1)", "len(log)"),
    "callback": ("list(map(log.append, [1]))", "len(log)"),
    "item": ("table['n'] += 1", "table['n']"),
    "new item": ("table[len(table)] = 0", "len(table) - 1"),
    "global": ("global count; count += 1", "count"),
    "class attribute": ("Model.count += 1", "Model.count"),
    "function attribute": ("body.count = getattr(body, 'count', 0) + 1", "body.count"),
    "setattr": ("setattr(obj, 'steps', obj.steps + 1)", "obj.steps"),
    "array": ("buffer[0] += 1", "buffer[0]"),
    "out": ("np.add(buffer, 1, out=buffer)", "buffer[0]"),
    "iterator": ("next(numbers)", "next(numbers)"),
    "stream": ("stream.write('a')", "len(stream.getvalue())"),
    "print to a file": ("print(file=stream)", "len(stream.getvalue())"),
    "before a branch": ("log.append(1); x = x if x.sum() > 0 else -x", "len(log)"),
    "nested function": ("tc.function(lambda: log.append(1))()", "len(log)"),
}


@pytest.mark.parametrize(("statement", "count"), SIDE_EFFECTS.values(), ids=SIDE_EFFECTS)
def test_function_side_effect_happens_once_per_call(statement, count):
    source = f"""
import io, itertools
class Model:
    count = 0
obj = Model()
obj.steps, log, table, count, buffer = 0, [], {{"n": 0}}, 0, np.zeros(1)
append, numbers, stream = log.append, itertools.count(), io.StringIO()
def body(x):
    {statement}
    return x * 2
"""
    exec(source, namespace := {"np": np, "tc": tc, "__name__": "user"})
    cached = tc.function(namespace["body"])
    with pytest.warns(tc.FallbackWarning, match=r"<string>:9: "):
        assert [cached(X).tolist() for _ in range(5)] == [[2, 4]] * 5
    assert eval(count, namespace) == 5


@ignore_fallback
def test_function_reverted_change_is_not_left_by_aborted_trace():
    state = types.SimpleNamespace(depth=0, stack=[], w=np.zeros(1))

    def with_attribute(x):
        state.depth += 1
        result = x if x.sum() > 0 else -x
        state.depth -= 1
        return result

    def with_list(x):
        state.stack.append(1)
        return (x if x.sum() > 0 else -x) * state.stack.pop()

    def with_array(x):
        state.w[0] += 1
        result = x if x.sum() > 0 else -x
        state.w[0] -= 1
        return result

    for body in with_attribute, with_list, with_array:
        assert tc.function(body)(X).tolist() == [1, 2]
    assert (state.depth, state.stack, state.w[0]) == (0, [], 0)


@ignore_fallback
def test_function_assignment_of_current_value_is_not_lost():
    state, flags, last = types.SimpleNamespace(last=X), {"done": np.False_}, X

    def store_attribute(x):
        state.last = x

    def store_item(x):
        flags["done"] = x.sum() > 5

    def store_cell(x):
        nonlocal last
        last = x

    functions = [tc.function(body) for body in (store_attribute, store_item, store_cell)]
    for x, is_done in (X, np.False_), (X * 2, np.True_), (X, np.False_):
        for function in functions:
            function(x)
        assert state.last is x
        assert last is x
        assert flags["done"] is is_done


RNG, OWN_RNG = np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: x + RNG.normal(size=x.shape),
        lambda x: x + OWN_RNG.random(),
        lambda x: x + np.random.default_rng().random(),
        lambda x: x + random.Random().random(),
        lambda x: x + max(map(random.uniform, [0], [1], strict=True)),
        lambda x: x + time.perf_counter_ns(),
    ],
)
def test_function_nondeterministic_call_is_not_frozen(body):
    cached = tc.function(body)
    with pytest.warns(tc.FallbackWarning):
        assert len({cached(X)[0].item() for _ in range(5)}) == 5


def test_function_random_draw_on_another_thread_is_ignored():
    is_done = threading.Event()

    def draw():
        while not is_done.is_set():
            random.random()

    (thread := threading.Thread(target=draw)).start()
    try:
        cached = tc.function(lambda x: sum(x * k for k in range(200)), strict=True)
        assert cached(X).tolist() == cached(X).tolist() == [19900, 39800]
    finally:
        is_done.set()
        thread.join()


@ignore_fallback
def test_function_identity_comparison_gives_plain_result():
    cached = tc.function(lambda a, b: a * (a is b), to="numpy")
    assert [cached(X, b)[0] for b in (X.copy(), X.copy(), X)] == [0, 0, 1]


@ignore_fallback
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * float(x[0]),
        lambda x: np.ones(2) * len(str(x)),
        lambda x: f"{x[0]:.1f}",
        lambda x: x.tolist(),
        lambda x: len(x[x > 0]),
        lambda x: types.SimpleNamespace(y=x * 2).y,
    ],
)
def test_function_value_read_is_not_frozen(body):
    cached = tc.function(body, to="numpy")
    for x in X, X, -X, X * 100:
        assert_same(cached(x), body(x))


def test_function_generator_result_is_new_at_each_call():
    cached = tc.function(lambda x: (x * k for k in range(2)))
    with pytest.warns(tc.FallbackWarning, match="returns a new generator"):
        assert [[y[0] for y in cached(X)] for _ in range(3)] == [[0, 1]] * 3


def read_clock(x):
    y = x * 2
    return y + time.time()


def test_function_warning_names_file_line_and_reason_once():
    cached, line = tc.function(read_clock), read_clock.__code__.co_firstlineno + 2
    with pytest.warns(tc.FallbackWarning) as caught:
        assert [cached(np.ones(size)).shape for size in (1, 2, 3)] == [(1,), (2,), (3,)]
    reason = f"{__file__}:{line}: read_clock() uses time.time, which is not known to be pure"
    assert [str(w.message) for w in caught] == [f"{reason}. It runs as plain Python."]
    assert (caught[0].filename, cached.explain_last_miss()) == (__file__, reason)
    assert cached.cache_info() == (0, 3, 128, 0)


def test_function_strict_raises_at_every_call():
    cached = tc.function(lambda x, is_checked: -x if is_checked and x[0] > 0 else x, strict=True)
    for _ in range(3):
        with pytest.raises(tc.TracingError, match=r"test_fallback.py:\d+: <lambda>\(\) cannot be"):
            cached(X, True)
    assert (cached(X, False).tolist(), cached.cache_info().currsize) == ([1, 2], 1)


@pytest.mark.parametrize("argument", [X, tc.TensorSpec([None], "f8")])
def test_get_concrete_function_impure_body_raises_before_side_effect(argument):
    log = []
    with pytest.raises(tc.TracingError, match=r"time\.time"):
        tc.function(read_clock).get_concrete_function(argument)
    with pytest.raises(tc.TracingError, match="changes log"):
        tc.function(lambda x: log.append(x)).get_concrete_function(argument)
    assert log == []


def test_function_lazy_initialization_replays_afterwards():
    class Layer:
        w = None

        @tc.function
        def apply(self, x):
            if self.w is None:
                self.w = np.full(x.shape, 2.0)
            return x * self.w

    layer = Layer()
    with pytest.warns(tc.FallbackWarning, match="changes self.w"):
        assert [layer.apply(X).tolist() for _ in range(4)] == [[2, 4]] * 4
    assert layer.apply.cache_info().hits == 2


def test_function_output_happens_once_on_miss_and_not_on_hit(capsys, caplog):
    logger = logging.getLogger("model")

    @tc.function
    def report(x):
        print("sum", f"{x.sum():.1f}")
        print("error", file=sys.stderr)
        logger.warning("shape %s", x.shape)
        warnings.warn("deprecated", stacklevel=1)
        return x / 0

    with warnings.catch_warnings(record=True, action="always") as caught:
        report(X)
        assert [w.category for w in caught] == [UserWarning, RuntimeWarning]
        report(X)
    assert (*capsys.readouterr(), caplog.messages) == ("sum 3.0\n", "error\n", ["shape (2,)"])
    assert (report.cache_info().hits, logger.filters) == (1, [])


def test_function_exception_propagates_and_caches_nothing():
    cached = tc.function(np.linalg.inv, to="numpy")
    with pytest.raises(np.linalg.LinAlgError):
        cached(np.ones((2, 2)))
    assert cached.cache_info().currsize == 0
    assert_same(cached(np.eye(2)), np.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        cached(np.ones((2, 2)))
    assert "tensorconv" not in map(sys.monitoring.get_tool, range(6))


def test_function_without_free_monitoring_tool_falls_back():
    with contextlib.ExitStack() as stack:
        for tool_id in 3, 4:
            if sys.monitoring.get_tool(tool_id) is None:  # Hypothesis may hold one.
                sys.monitoring.use_tool_id(tool_id, "other")
                stack.callback(sys.monitoring.free_tool_id, tool_id)
        with pytest.warns(tc.FallbackWarning, match="no free tool ID"):
            assert tc.function(lambda x: x * 2)(X).tolist() == [2, 4]


def test_function_steady_retracing_pauses_until_key_recurs():
    cached = tc.function(lambda x, step: x * step, to="numpy", maxsize=None)
    with pytest.warns(tc.RetracingWarning, match="step: 6 -> 7") as caught:
        assert [cached(X, step)[0] for step in range(1000)] == [*range(1000)]
    assert ([w.filename for w in caught], cached.cache_info().currsize) == ([__file__], 16)
    assert {cached(X, -1)[0] for _ in range(100)} == {-1}
    assert cached.cache_info()[::3] == (35, 17)


def test_function_guard_costlier_than_body_falls_back():
    table = np.ones((1000, 100))
    cached = tc.function(lambda x: x * table[0, :2])
    with pytest.warns(tc.FallbackWarning, match="would not pay"):
        assert cached(X).tolist() == [1, 2]


def test_function_long_loop_falls_back():
    cached = tc.function(lambda x: x * sum(k for k in range(200_000)))
    with pytest.warns(tc.FallbackWarning, match="so many instructions"):
        assert cached(X)[0].item() == sum(range(200_000))


@ignore_fallback
@pytest.mark.parametrize("to", ["numpy", "tensor"])
def test_function_fallback_result_is_converted_like_replayed_one(to):
    log, state = [], np.ones(2)
    cached = tc.function(
        lambda x: {"log": log.append(1) or log, "y": [x, state, x * 2, x[0]]}, to=to
    )
    for _ in range(4):
        result = cached(x := X.copy())
        assert result["log"] is log
        assert [tc.is_tensor(y) for y in result["y"]] == [to == "tensor"] * 4
        x[0] = state[0] = 5
        assert [y.tolist() for y in result["y"][::2]] == [[1 if to == "tensor" else 5, 2], [2, 4]]


class Offers:
    def __array__(self, dtype=None, copy=None):
        return X


class Tagged(np.ndarray):
    pass


@ignore_fallback
@pytest.mark.parametrize("is_pure", [False, True])
def test_function_neutral_array_is_converted(is_pure):
    cached = tc.function(lambda d: d["x"] * 2 if is_pure or time.time() else None, to="numpy")
    for x in [X, Offers(), X.view(Tagged)] * 2:
        assert_same(cached({"x": x}), X * 2)
    assert cached.cache_info().hits == (5 if is_pure else 0)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("create", [lambda a: np.ma.array(a, mask=a > 2), np.matrix])
def test_function_array_with_own_operations_is_not_converted(create):
    def body(a):
        return (a * a).sum()

    cached, value = tc.function(body, to="numpy"), create(np.array([[1.0, 2], [3, 4]]))
    cached(np.ones((2, 2)))
    with pytest.warns(tc.FallbackWarning, match="receives a, .*promote=True"):
        assert [cached(value) for _ in range(3)] == [body(value)] * 3


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_function_promote_converts_array_with_own_operations():
    cached = tc.function(lambda a: (a * a).sum(), to="numpy", promote=True)
    assert [cached(np.matrix([[1, 2], [3, 4]])) for _ in range(2)] == [30, 30]
    with pytest.raises(tc.ConversionError, match=r"a\[1\]"):
        cached(np.ma.array([1, 2], mask=[0, 1]))


@pytest.mark.parametrize("value", [{0}, np.array([0], object)])
def test_function_argument_without_key_falls_back(value):
    cached = tc.function(lambda x, options: x * len(options["axes"]))
    with pytest.warns(tc.FallbackWarning, match=r"receives options\['axes'\]"):
        assert [cached(X, {"axes": value}).tolist() for _ in range(3)] == [[1, 2]] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("decorator", ["tc.function(strict=True)", "tc.function", "tc.specialize"])
def test_fork_during_trace_does_not_hang(decorator):
    source = f"""
        import gc, os, signal, sys, threading, warnings
        import numpy as np, tensorconv as tc
        warnings.simplefilter("ignore")
        is_tracing, is_forked = threading.Event(), threading.Event()

        class Blocking:
            def write(self, text):
                if threading.current_thread() is not threading.main_thread():
                    is_tracing.set()
                    is_forked.wait()
            def flush(self): ...

        @{decorator}
        def body(x):
            print()
            return abs

        sys.stdout = Blocking()
        (thread := threading.Thread(target=body, args=[np.ones(1)])).start()
        is_tracing.wait()
        if os.fork() == 0:
            signal.alarm(60)
            body(np.ones(1)), body(np.ones(1))
            os._exit(0 if body.cache_info().hits == 1 and gc.isenabled() else 1)
        is_forked.set()
        print(os.wait()[1], file=sys.__stdout__)
    """
    assert run_python(source) == "0"


@ignore_fallback
def test_function_cached_property_of_argument_is_filled_and_read():
    @dataclasses.dataclass
    class Sample:
        x: object

        @functools.cached_property
        def total(self):
            return self.x.sum()

    cached = tc.function(lambda sample: sample.total * 2, to="numpy")
    for _ in range(3):
        sample = Sample(X.copy())
        assert cached(sample) == 6
        sample.x[0] = 10
        assert cached(sample) == 6


def test_function_coroutine_runs_once_when_awaited():
    @tc.function
    async def double(x):
        return x * 2

    with pytest.warns(tc.FallbackWarning, match="returns a new coroutine"):
        assert asyncio.run(double(X)).tolist() == [2, 4]


@ignore_fallback
def test_function_fallback_with_conversion_edits_callers_containers():
    @tc.function
    def swap(state, alias):
        state["pair"].reverse()
        state["last"] = state["pair"]
        return isinstance(state["pair"][0], np.ndarray), alias is state["pair"]

    for _ in range(4):
        first, second = pair = [Offers(), Offers()]
        assert swap(state := {"pair": pair}, pair) == (True, True)
        assert state["last"] is state["pair"] is pair
        assert (pair[0] is second, pair[1] is first) == (True, True)


def test_function_assignment_of_equal_container_is_not_lost():
    state = types.SimpleNamespace(items=[])

    @tc.function
    def reset_items():
        state.items = []

    with pytest.warns(tc.FallbackWarning, match=r"changes state\.items"):
        lists = [reset_items() or state.items for _ in range(4)]
    assert len(set(map(id, lists))) == 4


def test_function_new_object_in_result_is_created_once():
    finalized = []

    class Handle:
        def __del__(self):
            finalized.append(1)

    with pytest.warns(tc.FallbackWarning, match="returns a new Handle"):
        tc.function(lambda x: (x, Handle()))(X)
    gc.collect()
    assert finalized == [1]


def test_function_numpy_clock_is_not_cached():
    with pytest.warns(tc.FallbackWarning, match="may read the clock"):
        tc.function(lambda text: np.datetime64(text))("now")


@ignore_fallback
def test_function_state_that_registered_flatten_reads_is_not_frozen():
    class Box:
        pass

    options = {"k": 2}
    tc.nest.register_node(Box, lambda box: ([options["k"]], None), lambda _, children: Box())
    cached = tc.function(lambda x: x * tc.nest.flatten(Box())[0])
    assert cached(X).tolist() == cached(X).tolist() == [2, 4]
    options["k"] = 3
    assert cached(X).tolist() == [3, 6]


@ignore_fallback
def test_function_structured_scalar_is_written_once():
    @tc.function
    def increment(record):
        record["a"] += 1

    records = np.zeros(1, [("a", "f8")])
    assert [increment(records[0]) or records["a"][0] for _ in range(3)] == [1, 2, 3]


@ignore_fallback
def test_function_array_with_methods_or_attributes_is_not_converted():
    class Vector(Offers):
        @tc.function(to="numpy")
        def scale(self, k):
            return self.__array__() * k

    tagged, read_scale = X.view(Tagged), tc.function(lambda x: getattr(x, "scale", 1))
    tagged.scale = 3
    assert [Vector().scale(2).tolist() for _ in range(2)] == [[2, 4]] * 2
    assert [read_scale(x) for x in (X.view(Tagged), tagged) * 2] == [1, 3] * 2


def test_function_print_to_own_writer_is_not_lost():
    class Writer:
        def write(self, text):
            lines.append(text)

    lines, writer = [], Writer()
    cached = tc.function(lambda: print("a", end="", file=writer))
    with pytest.warns(tc.FallbackWarning, match="changes lines"):
        assert [cached() or "".join(lines) for _ in range(3)] == ["a", "aa", "aaa"]


@ignore_fallback
@pytest.mark.parametrize(
    "body",
    [
        lambda x, t: print(t) or x * {"2.5": 10}.get(f"{t:.1f}", 1),
        lambda x, t: print(x) or x * ("-" in str(x[0])),
        lambda x, t: x * 2 if (t > 2) is True else x,
    ],
)
def test_function_text_or_identity_of_traced_value_is_not_frozen(body):
    cached = tc.function(body, to="numpy")
    for x, t in (X, 0.5), (X, 1.5), (X, 2.5), (-X, 1.5):
        assert_same(cached(x, t), body(x, t))


@ignore_fallback
def test_function_reverted_change_is_seen_through_alias():
    offsets = np.zeros(2)

    def count_items(items, other):
        items.append(0)
        return len(other) + items.pop()

    def read_shifted(x):
        np.add(offsets, 1, out=offsets)
        result = x * 1
        np.subtract(offsets, 1, out=offsets)
        return result

    items, count, read = [1], tc.function(count_items), tc.function(read_shifted)
    assert [count(items, other) for other in ([1], [1], items)] == [1, 1, 2]
    assert [read(x).tolist() for x in (X, X, offsets)] == [[1, 2], [1, 2], [1, 1]]


@ignore_fallback
@pytest.mark.parametrize("compute", [np.sum, np.any, np.asarray])
@pytest.mark.parametrize(
    "create", [collections.OrderedDict.fromkeys, collections.Counter, collections.deque]
)
def test_function_leaves_no_traced_value_in_container(create, compute):
    container = create([0])

    @tc.function
    def store(x):
        container[0] = compute(x)

    for x in X, X, X, X * 0:
        store.cache_clear()
        store(x)
        assert type(container[0]) is type(compute(x))
        assert_same(container[0], compute(x))


@dataclasses.dataclass(eq=False)
class Particle:
    position: object
    neighbours: list = dataclasses.field(default_factory=list)


def test_function_argument_that_cannot_be_traversed_falls_back():
    cyclic, unset = Particle(X), Particle(X)
    cyclic.neighbours.append(cyclic)
    del unset.neighbours
    for particle in cyclic, unset:
        cached = tc.function(lambda particle: particle.position * 2)
        with pytest.warns(tc.FallbackWarning, match="particle, whose traversal raises"):
            assert [cached(particle).tolist() for _ in range(3)] == [[2, 4]] * 3


@ignore_fallback
def test_function_dataclass_compared_by_identity_gives_plain_result():
    first, second = Particle(X), Particle(X)
    masses = {first: 2}
    compare = tc.function(lambda a, b: a.position * (a == b), to="numpy")
    look_up = tc.function(lambda a: a.position * masses.get(a, 1), to="numpy")
    assert [compare(first, b)[0] for b in (second, second, first)] == [0, 0, 1]
    assert [look_up(a)[0] for a in (second, second, first)] == [1, 1, 2]


@ignore_fallback
def test_function_custom_sequence_is_read_only_by_body():
    class Dataset(collections.abc.Sequence):
        read_count = 0

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.read_count += 1
            return [X, X, X][index]

    dataset, cached = Dataset(), tc.function(lambda dataset: dataset[0] * 2)
    assert [cached(dataset).tolist() for _ in range(3)] == [[2, 4]] * 3
    assert dataset.read_count == 3


def test_get_concrete_function_leaves_no_traced_value_in_state():
    table, items = {}, []

    def store_item(x):
        table["x"] = x

    def extend_items(x):
        nonlocal items
        items += [x]

    for body in store_item, extend_items:
        with pytest.raises(tc.TracingError, match="changes"):
            tc.function(body).get_concrete_function(X)
    assert (table, items) == ({}, [])
