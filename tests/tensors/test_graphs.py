import asyncio
import gc
import weakref

import numpy as np
import pytest
from results import assert_same

import tensorconv as tc


@pytest.fixture
def graph():
    with tc.Graph().as_default() as graph:
        yield graph


def test_symbolic_tensor_attributes_identify_operation(graph):
    x = tc.placeholder("f4", None, "x")
    first, second = x + 1, x + x
    assert (first.name, second.name, second.op.type, second.value_index) == (
        "add:0",
        "add_1:0",
        "add",
        0,
    )
    assert x.consumers() == [first.op, second.op]
    assert first.op.inputs[0] is x
    assert first.graph is graph
    x.set_shape([None, 2])
    assert x.shape == (None, 2)
    with pytest.raises(tc.ShapeError):
        x.set_shape([3])
    assert [t.name for t in tc.convert_n_to_tensor([1, 2], name="n")] == ["n_0:0", "n_1:0"]


def test_session_run_executes_only_dependencies(graph):
    x, unfed = tc.placeholder("i4", [2]), tc.placeholder("i4", [], "unfed")
    double, constant = x * 2, tc.constant([1, 2])

    class Wrapper:
        def _as_graph_element(self):
            return double

    with tc.Session(graph) as session:
        result = session.run({"a": [Wrapper(), double.op], "b": "multiply:0"}, {x: [1, 2]})
        assert_same(result, {"a": [np.array([2, 4], "i4"), None], "b": np.array([2, 4], "i4")})
        assert (double + 1).eval({double: [5, 5]}).tolist() == [6, 6]
        constant.eval()[0] = 9
        assert constant.eval().tolist() == [1, 2]
        with pytest.raises(tc.GraphError, match=r"unfed.*must be fed"):
            (double + unfed).eval({x: [1, 2]})
        with pytest.raises(tc.ShapeError, match=r"shape \(3,\), but the tensor has \(2,\)"):
            double.eval({x: [1, 2, 3]})
        with pytest.raises(tc.ConversionError, match=r"\[1\]: 0.5 does not fit int32"):
            double.eval({x: [1, 0.5]})
    with pytest.raises(tc.GraphError, match="needs a session"):
        double.eval()


@pytest.mark.parametrize(
    ("misuse", "pattern"),
    [
        (bool, "np.where"),
        (iter, "index it"),
        (np.asarray, "np.stack"),
        (float, "Python number"),
        (np.linalg.svd, "numpy.linalg.svd.*register_op"),
        (lambda x: np.add(x, 1, out=np.zeros(2)), "out"),
        (lambda x: np.sum(x, None, None, np.zeros(())), "out"),
        (lambda x: x.__setitem__(0, 1), "cannot be written"),
        (lambda x: x.__iadd__(1), "an argument"),
        (lambda x: (x + 1)[:1].__iadd__(1), "a view"),
        (lambda x: ((y := x + 1).T, y.__imul__(2)), "has views"),
        (lambda x: (x > 0).__iadd__(1.5), "cast"),
    ],
)
def test_symbolic_tensor_unsupported_use_raises_with_hint(graph, misuse, pattern):
    with pytest.raises(TypeError, match=pattern):
        misuse(tc.placeholder("f8", [2]))


def test_operation_on_two_graphs_raises(graph):
    x = tc.placeholder("f8", [])
    with tc.Graph().as_default() as other:
        y = tc.placeholder("f8", [])
    for mix in (
        lambda: x + y,
        lambda: tc.Session(other).run(x),
        lambda: tc.convert_to_tensor([x, y]),
    ):
        with pytest.raises(tc.GraphError, match="another graph"):
            mix()


def apply_updates(x):
    y = x * 2
    alias, early = y, y + 0
    y += np.array([0.1, 0.2])
    total = other = y.sum()
    total += 1
    return alias, early, total, other


def test_augmented_assignment_matches_numpy(graph):
    x, value = tc.placeholder("f4", [2]), np.array([1, 2], "f4")
    assert_same(
        tc.Session(graph).run(apply_updates(x), {x: value}),
        tuple(map(np.asarray, apply_updates(value))),
    )


def test_convert_to_tensor_in_graph_adds_constant_or_stack(graph):
    x, source = tc.placeholder("f4", []), np.ones(2, "f4")
    stacked, shifted = tc.convert_to_tensor([[x, 2], [3, x]]), x + source
    source[:] = 9
    result = tc.Session(graph).run([stacked, shifted], {x: 1})
    assert_same(result, [np.array([[1, 2], [3, 1]], "f4"), np.array([2, 2], "f4")])
    with pytest.raises(tc.ConversionError, match=r"value\[1\]"):
        tc.convert_to_tensor([x, tc.placeholder("i4", [])])


def test_variable_in_graph_changes_only_when_fetched(graph):
    variable = tc.Variable(1)
    step, session = variable.assign_add(2), tc.Session(graph)
    assert variable.numpy() == 1
    assert [session.run(step), session.run(step), session.run(variable * 2)] == [3, 5, 10]


def test_as_default_applies_to_one_task():
    async def build():
        with tc.Graph().as_default():
            await asyncio.sleep(0)
            return tc.executing_eagerly()

    async def get_mode():
        return tc.executing_eagerly()

    async def run_tasks():
        return await asyncio.gather(build(), get_mode())

    assert asyncio.run(run_tasks()) == [False, True]


def test_graph_with_long_chain_runs_and_is_freed():
    with tc.Graph().as_default() as graph:
        x = y = tc.placeholder("i8", [2])
        for _ in range(100_000 if tc.CORE == "compiled" else 5000):
            y = -y
    assert tc.Session(graph).run(y, {x: [1, 2]}).tolist() == [1, 2]
    alive = weakref.ref(graph)
    del graph, x, y
    gc.collect()
    assert alive() is None
