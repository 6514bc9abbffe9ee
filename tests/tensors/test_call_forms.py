"""NumPy's functions give NumPy's results for every form and container of their arguments."""

import collections
import operator
import threading

import numpy as np
import pytest

import tensorconv as tc

Pair = collections.namedtuple("Pair", "first second")


class Rows(list):
    pass


CALLS = {
    "namedtuple": lambda a: np.concatenate(Pair(a, a)),
    "list subclass": lambda a: np.stack(Rows([a, a])),
    "deque": lambda a: np.stack(arrays=collections.deque([a, a])),
    "deque operand": lambda a: a + collections.deque([1, 2, 3]),
    "deque of tensors": lambda a: a + collections.deque([a[0], a[1]]),
    "namedtuple index": lambda a: a[Pair(0, 1)],
    "empty index": lambda a: a[[[]]],
    "equals None": lambda a: operator.eq(a, None),
    "differs from an object": lambda a: a != object(),
    "equals a deque": lambda a: a == collections.deque([0, 4, 2]),
    "weak number": lambda a: np.concatenate([a, 1.0], axis=None),
    "stacked number": lambda a: np.stack([a[0, 0], 1.0]),
    "shape by position": lambda a: np.zeros_like(a, None, "K", True, (4,)),
    "full shape by position": lambda a: np.full_like(a, 2, None, "K", True, (4,)),
    "prototype": lambda a: np.empty_like(prototype=a) > np.inf,
    "arr": lambda a: np.take_along_axis(arr=a, indices=a.argmax(1, keepdims=True), axis=1),
    "keywords in any order": lambda a: np.tile(reps=2, A=a) + np.sum(axis=None, a=a),
    "clip dtype": lambda a: a.clip(1, 2, dtype="f8"),
    "astype subok": lambda a: a.astype("f8", "K", "safe", False),
    "tolerance": lambda a: np.isclose(a[0], 1, atol=a),
    "mean": lambda a: np.var(a, axis=0, mean=a.mean(0, keepdims=True)),
    "prepend": lambda a: np.diff(a, prepend=a[:, :1]),
    "conj of bools": lambda a: (a > 1).conj(),
    "round": lambda a: round(a[0, 1] / 3, 2),
    "high rank": lambda a: np.moveaxis(a.reshape(2, 3, *[1] * 20), 0, -1),
}


def run_in_graph(call, value):
    with tc.Graph().as_default() as graph:
        x = tc.placeholder(value.dtype, value.shape)
        tensor = call(x)
    result = tc.Session(graph).run(tensor, {x: value})
    assert (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
    return result


@pytest.mark.parametrize("name", CALLS)
def test_numpy_function_with_any_argument_form_matches_numpy(name):
    call, value = CALLS[name], np.arange(6, dtype="f4").reshape(2, 3)
    for result in run_in_graph(call, value), call(tc.constant(value)).numpy():
        np.testing.assert_array_equal(result, call(value), strict=True)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda t: t.max(), "bcd"),
        (lambda t: np.take(t, 1), "bcd"),
        (lambda t: t[1][None], ["bcd"]),
        (lambda t: t[0].astype("U5") + t[1].astype("U5"), "abcd"),
        (lambda t: np.stack([t[1], t[0]]), ["bcd", "a"]),
    ],
)
def test_string_element_is_scalar_tensor(call, expected):
    value = np.array(["a", "bcd"], "T")
    assert run_in_graph(call, value).tolist() == call(tc.constant(value)).tolist() == expected


def test_np_array_of_string_tensors_reads_values():
    assert np.array(list(tc.constant(["a", "bcd"]))).tolist() == ["a", "bcd"]


@pytest.mark.parametrize(("source_dtype", "target_dtype"), [("O", "S"), ("T", "U"), ("U10", "M8")])
def test_astype_with_value_dependent_dtype_raises(source_dtype, target_dtype):
    with tc.Graph().as_default(), pytest.raises(tc.SymbolicError, match="width or a unit"):
        tc.placeholder(source_dtype, [2]).astype(target_dtype)


def test_gufunc_keeps_known_sizes():
    with tc.Graph().as_default():
        large = tc.placeholder("f4", [10**9, None, 10**9])
        assert np.vecdot(large, large).shape == (10**9, None)
        assert np.vecdot(large, tc.placeholder("f8")).shape.ndims is None
        with pytest.raises(tc.ShapeError, match="do not fit"):
            np.vecdot(large, np.ones(2))


def test_out_with_swapped_byte_order_is_written():
    first, second = np.zeros((2, 2), np.dtype("f8").newbyteorder())
    np.copyto(first, tc.constant([1.0, 2.0]))
    np.cumsum(tc.constant([1.0, 2.0]), 0, None, second)
    assert (first.tolist(), second.tolist()) == ([1, 2], [1, 3])


def test_callback_result_is_copied():
    source = np.ones(2)
    tensor = np.apply_over_axes(lambda a, axis: source, tc.constant([0.0, 0.0]), 0)
    source[0] = 9
    assert tensor.tolist() == [1, 1]


@pytest.mark.parametrize("update", [operator.imul, operator.itruediv, operator.ipow])
def test_augmented_assignment_assigns_variable(update):
    variable = tc.Variable([3.0])
    assert update(variable, 2) is variable
    assert variable.tolist() == [update(3.0, 2)]


def test_variable_update_that_changes_dtype_raises():
    with pytest.raises(tc.ConversionError):
        operator.itruediv(tc.Variable(3), 2)
    with pytest.raises(TypeError, match="would not fit"):
        tc.Variable(np.array("a")).assign_add("b")


def test_variable_supports_python_protocols():
    assert (f"{tc.Variable(1.5):.2f}", complex(tc.Variable(1j))) == ("1.50", 1j)
    assert 1 in tc.Variable([[0, 1]])
    assert (round(tc.Variable(1.75)), tc.Variable([1, 2], "i2").nbytes) == (2, 4)


def test_session_context_is_per_thread():
    with tc.Graph().as_default() as graph:
        one = tc.constant(1)
    session, barrier, results = tc.Session(graph), threading.Barrier(2, timeout=10), []

    def evaluate():
        with session:
            barrier.wait()
            barrier.wait()
            results.append(one.eval())

    thread = threading.Thread(target=evaluate)
    with session:
        thread.start()
        barrier.wait()
    barrier.wait()
    thread.join()
    assert results == [1]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.diff(x, 0),
        lambda x: np.diff(x, n=0),
        lambda x: x.round(),
        lambda x: x.astype(x.dtype, "K", "unsafe", True, False),
    ],
)
def test_op_returning_operand_copies_argument(call):
    source, variable = np.ones(2, "i8"), tc.Variable([0, 0])
    result = tc.function(lambda x: (variable.assign(call(x)), call(x))[1])(source)
    source[:] = 9
    assert result.tolist() == variable.tolist() == [1, 1]


def test_variable_in_graph_has_initial_value():
    with tc.Graph().as_default() as graph:
        variable = tc.Variable(tc.constant([1.0, 2.0]) * 2)
        copied = tc.Variable(variable) + 1
        with pytest.raises(tc.GraphError, match="placeholder"):
            tc.Variable(tc.placeholder("f8", [2]))
    assert tc.Session(graph).run(copied).tolist() == [3, 5]


def test_stacked_list_receives_name():
    with tc.Graph().as_default() as graph:
        x = tc.placeholder("f4", [])
        (tensor,) = tc.convert_n_to_tensor([[[x], [1]]], name="pair")
    assert tensor.name == "pair_0:0"
    assert graph.as_graph_element("pair_0") is graph.get_operations()[-1] is tensor.op


def test_self_referential_list_raises():
    with tc.Graph().as_default():
        cycle = [x := tc.placeholder("f4", [])]
        cycle.append(cycle)
        with pytest.raises(tc.ConversionError, match="at most 64"):
            x + cycle


def test_session_run_with_feed_list_raises():
    with pytest.raises(TypeError, match="feed_dict must be a dict"):
        tc.Session(tc.Graph()).run([], [("x:0", 1)])
