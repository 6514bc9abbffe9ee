import copy
import ctypes
import operator
import os
import pickle
import threading

import numpy as np
import pytest
from results import assert_same, run_python

import tensorconv as tc


def test_tensor_shape_with_unknown_sizes_behaves_as_tuple():
    shape, unknown = tc.TensorShape([2, 3]), tc.TensorShape(None)
    assert shape == (2, 3) == np.zeros(shape).shape
    assert hash(shape) == hash((2, 3))
    assert (shape.ndims, shape.dims, shape.as_list(), shape.num_elements()) == (
        2,
        [2, 3],
        [2, 3],
        6,
    )
    assert (unknown.ndims, unknown.dims, unknown.is_fully_defined()) == (None, None, False)
    assert unknown.merge_with([None, 3]).merge_with(shape) == shape != unknown
    assert not shape.is_compatible_with([None])
    assert tc.nest.flatten([shape, unknown]) == [shape, unknown]
    for misuse in unknown.as_list, lambda: shape.merge_with([3, 3]), lambda: tc.TensorShape([-1]):
        with pytest.raises(tc.ShapeError):
            misuse()
    with pytest.raises((TypeError, ValueError)):
        np.zeros(unknown)
    assert len({tc.TensorSpec([2], "f4"), tc.TensorSpec((2,), np.float32)}) == 1


BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("name", BINARY.split())
@pytest.mark.parametrize("make", [tc.constant, tc.Variable])
def test_operator_with_tensor_on_either_side_matches_numpy(name, make):
    function, a, b = getattr(operator, name), np.array([5, 2], "i2"), np.array([1, 2], "i1")
    pairs = [(make(a), make(b)), (make(a), b), (a, make(b))]
    for left, right in pairs:
        assert_same(function(left, right).numpy(), np.asarray(function(a, b)))
    if name != "matmul":
        assert_same(function(3, make(b)).numpy(), function(3, b))
        assert_same(function(make(a), [1, 2]).numpy(), function(a, [1, 2]))


WRITES = {
    "numpy": lambda t: t.numpy().__setitem__(0, 9),
    "flag": lambda t: t.numpy().setflags(write=True),
    "asarray": lambda t: np.asarray(t).fill(9),
    "view of a view": lambda t: t[1:].numpy()[:].setflags(write=True),
    "item": lambda t: t.__setitem__(0, 9),
    "out": lambda t: np.add(t, 1, out=t),
    "out by position": lambda t: np.add(t, t, t),
    "a method's out": lambda t: t.cumsum(0, None, t),
    "copyto": lambda t: np.copyto(t, 9),
    "at": lambda t: np.add.at(t, [0], 9),
    "nan_to_num": lambda t: np.nan_to_num(t, copy=False),
    "dlpack": lambda t: np.from_dlpack(t.__class__(t)).copy().fill(9) or t.__dlpack__(copy=False),
}


@pytest.mark.parametrize("name", WRITES)
def test_eager_tensor_write_raises(name):
    tensor = tc.constant([1.0, 2.0])
    with pytest.raises((TypeError, ValueError)):
        WRITES[name](tensor)
    assert tensor.tolist() == [1.0, 2.0]


def test_export_ignoring_readonly_flag_leaves_tensor_unchanged():
    for holder in tc.constant([1, 2]), tc.Variable([1, 2]):
        for exported in holder.numpy(), np.asarray(holder), tc.asarray(holder):
            ctypes.memset(exported.ctypes.data, 0, exported.nbytes)
        assert holder.tolist() == [1, 2]


def test_eager_tensor_after_source_write_is_unchanged():
    source = np.ones(2)
    tensors = [
        tc.constant(source),
        tc.convert(source, to="tensor"),
        tc.promote([source])[0],
        tc.Variable(source).read_value(),
        np.broadcast_arrays(tc.constant(1), source)[1],
        np.atleast_1d(tc.constant(1), source)[1],
    ]
    source[:] = 9
    assert [tensor.tolist() for tensor in tensors] == [[1, 1]] * 6


def test_eager_tensor_supports_python_protocols():
    tensor = tc.constant([[1, 2], [3, 4]])
    assert [row.tolist() for row in tensor] == [[1, 2], [3, 4]]
    assert (len(tensor), tensor.ndim, tensor.size, tensor.device) == (2, 2, 4, "cpu")
    assert (float(tensor[0, 1]), "abc"[tensor[0, 0]], bool(tensor[0, 0] == 1)) == (2.0, "b", True)
    assert f"{tensor.mean():.1f}" == "2.5"
    assert len({tensor, tc.constant(tensor.numpy())}) == 2
    assert copy.deepcopy(tensor) is tensor
    assert_same(np.linalg.qr(tensor).R.numpy(), np.linalg.qr(tensor.numpy()).R)
    for invalid in tensor > 0, tensor[0, 0]:
        with pytest.raises(ValueError, match="only a scalar bool"):
            bool(invalid)


@pytest.mark.parametrize(
    "value", [["a", "b" * 20], [b"a\0"], 1.5, np.zeros((0, 2), "i1"), np.datetime64("2020")]
)
def test_eager_tensor_of_any_dtype_survives_pickling(value):
    tensor = pickle.loads(pickle.dumps(tc.constant(value), 5))
    assert_same(tensor.numpy(), tc.asarray(value))
    assert_same(tensor[...].numpy(), tc.asarray(value))
    assert not tensor.numpy().flags.writeable


@pytest.mark.parametrize("name", "op graph name value_index consumers set_shape eval".split())
def test_eager_tensor_graph_attribute_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        getattr(tc.constant(1), name)
    assert not hasattr(tc.constant(1), name)


def test_override_operator_applies_once_to_subclass():
    class Custom(tc.Tensor):
        pass

    Custom.override_operator("__add__", lambda self, other: other * 2)
    assert Custom() + 4 == 8
    for cls, name in (
        (Custom, "__add__"),
        (Custom, "__len__"),
        (tc.Tensor, "__mul__"),
        (tc.EagerTensor, "__mul__"),
    ):
        with pytest.raises(tc.ArgumentValueError):
            cls.override_operator(name, max)


def test_variable_assign_keeps_shape_and_dtype():
    variable = tc.Variable([1, 2], "int32")
    before = tc.convert_to_tensor(variable)
    variable.assign_add(3)
    variable -= [1, 1]
    assert (before.tolist(), variable.numpy().tolist(), variable.dtype) == ([1, 2], [3, 4], "int32")
    assert tc.convert_to_tensor(variable, as_ref=True) is variable
    assert pickle.loads(pickle.dumps(variable)).tolist() == [3, 4]
    for wrong in [1, 2, 3], 1, [0.5, 1], tc.constant([1, 2]):
        with pytest.raises((tc.ShapeError, tc.ConversionError)):
            variable.assign(wrong)
    assert variable.tolist() == [3, 4]


def test_assign_add_from_threads_loses_no_update():
    total = tc.Variable(np.zeros(3000))
    threads = [
        threading.Thread(target=lambda: [total.assign_add(1) for _ in range(200)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(total.tolist()) == {800}


def test_observe_reports_only_current_thread():
    seen, x, started = [], tc.constant([1.0]), threading.Event()
    thread = threading.Thread(target=lambda: started.wait() and x * 2)
    thread.start()
    with tc.observe(
        lambda name, inputs, outputs: seen.append((name, inputs, (outputs[0] + 1).tolist()))
    ):
        np.negative(x)[0]
        started.set()
        thread.join()
    x + x
    assert [(name, result) for name, _, result in seen] == [("negative", [0.0]), ("getitem", 0.0)]
    assert seen[0][1][0] is x


def test_array_namespace_computes_on_tensors():
    tensor = tc.constant([1.0, 4.0])
    namespace = tensor.__array_namespace__(api_version="2023.12")
    assert namespace.concat([namespace.sqrt(tensor), tensor]).tolist() == [1, 2, 1, 4]
    assert tensor.to_device(tensor.device) is tensor
    with pytest.raises(ValueError, match="1999"):
        tensor.__array_namespace__(api_version="1999.01")
    with pytest.raises(tc.ArgumentValueError, match="'tpu'"):
        tensor.to_device("tpu")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("delta", ["1e308", "tc.constant([1e308])"])
def test_fork_during_assign_add_does_not_hang(delta):
    # The overflow callback stops the thread inside the assignment.
    source = f"""
        import os, signal, threading
        import numpy as np, tensorconv as tc
        variable, entered, forked = tc.Variable([1e308]), threading.Event(), threading.Event()

        def update():
            with np.errstate(over="call", call=lambda *_: entered.set() or forked.wait()):
                variable.assign_add({delta})

        threading.Thread(target=update).start()
        entered.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(variable.assign_sub(1e308).item()))
        forked.set()
        print(os.waitpid(pid, 0)[1])
    """
    assert run_python(source) == "0"
