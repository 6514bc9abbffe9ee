import collections
import pickle
import traceback

import numpy as np
import pytest

import tensorconv as tc
from tensorconv import nest

CYCLE = []
CYCLE.append(CYCLE)
FAILURES = [
    (lambda: tc.asarray([[1], [300]], "uint8"), (TypeError, ValueError), (1, 0)),
    (lambda: nest.assert_same_structure({"a": [1]}, {"a": (1,)}), (TypeError,), ("a",)),
    (lambda: nest.assert_same_structure([[1]], [[1, 2]]), (ValueError,), (0,)),
    (lambda: nest.flatten([0, CYCLE]), (RecursionError,), (1, 0)),
    (lambda: nest.same_namedtuples((), ()), (RuntimeError,), ()),
    (lambda: nest.map_structure(abs), (ValueError,), ()),
    (
        lambda: tc.stack([{"it's": {"a]": 1}}, {"it's": {"a]": "x"}}]),
        (ValueError,),
        (1, "it's", "a]"),
    ),
    (lambda: tc.asarray([[[0] * 10**5] * 10**5] * 10**5), (MemoryError,), ()),
]


@pytest.mark.parametrize(("call", "builtins", "path"), FAILURES)
def test_error_has_path_and_survives_pickling(call, builtins, path):
    with pytest.raises(tc.TensorconvError) as caught:
        call()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert all(isinstance(copy, builtin) for builtin in builtins)
    assert (type(copy), str(copy), copy.path) == (caught.type, str(caught.value), path)


def test_error_from_traceback_text_recovers_path():
    with pytest.raises(tc.ConversionError) as caught:
        tc.stack([{"it's": {"a]": 1}}, {"it's": {"a]": "x"}}])
    text = (
        "Caught in a worker.\n"
        + "long line\n" * 900
        + "".join(traceback.format_exception(caught.value))
    )
    recreated = caught.type(text)
    assert recreated.path == (1, "it's", "a]")
    assert str(caught.value) in str(recreated)


@pytest.mark.parametrize(
    "large",
    [
        list(range(10**5)),
        "é" * 10**5,
        {"日" * 5000 + str(n): n for n in range(50)},
        collections.deque([[np.zeros(10**5)] * 50] * 50),
        10**9000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_message_of_large_value_is_under_two_kilobytes(large):
    for call in (
        lambda: nest.assert_same_structure([large, [0]], [large, 0]),
        lambda: nest.assert_same_structure({"a": 1}, large),
        lambda: tc.asarray([1, large], "uint8"),
        lambda: nest.map_structure(large, 1),
    ):
        with pytest.raises(tc.TensorconvError) as caught:
            call()
        assert len(str(caught.value).encode()) < 2000


@pytest.mark.parametrize("error", [KeyError("mine"), StopIteration(), TypeError("mine")])
def test_user_exception_propagates_unchanged(error):
    def raise_error(*args):
        raise error

    class Producer:
        __array__ = raise_error

    for call in (
        lambda: nest.map_structure(raise_error, [1]),
        lambda: nest.map_structure_with_tuple_paths(raise_error, [1]),
        lambda: nest.flatten([1], is_leaf=raise_error),
        lambda: tc.tree.traverse(raise_error, [1]),
        lambda: tc.asarray(Producer()),
        lambda: tc.asarray([1, Producer()]),
        lambda: tc.convert([1], to=raise_error),
    ):
        with pytest.raises(type(error)) as caught:
            call()
        assert caught.value is error
