"""PyTorch's dtypes, layouts and tensor subclasses, against `Tensor.tolist`, and export."""

import functools
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from results import assert_same, run_python
from source_checks import LARGE_INTEGER, assert_cast_is_checked, assert_converts, assert_rejects
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader

import tensorconv as tc
from tensorconv import nest

DTYPE_NAMES = [
    *[f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
    *["bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
]
ONES = torch.ones(2)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


with warnings.catch_warnings(action="ignore"):
    MASKED = torch.masked.masked_tensor(torch.tensor([1, 2]), torch.tensor([True, False]))
    NESTED = [
        torch.nested.nested_tensor([ONES, ONES[:1]], layout=layout)
        for layout in (torch.strided, torch.jagged)
    ]
    UNREADABLE = {
        "requires grad": ONES.clone().requires_grad_(),
        "grad": (ONES.clone().requires_grad_() * 2)[:],
        "detach": torch.nn.Parameter(ONES.bfloat16()),
        r"\.detach": ONES.clone().as_subclass(Subclass).requires_grad_(),
        "device meta": ONES.to("meta"),
        "sparse": ONES.to_sparse(),
        "to_dense": ONES[None].to_sparse_csr(),
        "opaque": ONES.to_mkldnn(),
        "no memory": torch._efficientzerotensor(3)[1:],
        "no dtype for torch.bits8": torch.empty(2, dtype=torch.bits8),
        "not initialized": torch.nn.UninitializedBuffer(),
        "FakeTensor has no values": FakeTensorMode().from_tensor(ONES),
        "Wrapper does not store": torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
    }


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_stack_tensors_of_any_dtype_match_tolist(name):
    source = torch.arange(24).reshape(4, 3, 2).to(getattr(torch, name))
    views = source, source.permute(2, 1, 0), source[:, 1, 1], source[1:, :1].expand(3, 2, 2)
    for tensor in *views, source[:, :0]:
        for result in tc.stack(list(tensor), to="torch"), tc.convert(tensor, to="torch"):
            assert (result.dtype, result.tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.arange(6)[4:], np.array([4, 5])),
        (torch.tensor(True), np.array(True)),
        (torch.tensor([1 + 2j]).conj().imag, np.float32([-2])),
        (torch.tensor(1 + 2j).conj().imag, np.array(-2, "float32")),
        (torch.tensor([1 + 2j]).conj(), np.complex64([1 - 2j])),
        (torch._neg_view(torch.arange(2)), np.array([0, -1])),
        (torch._neg_view(ONES.bfloat16()), np.array([-1, -1], ml_dtypes.bfloat16)),
        (torch.nn.Parameter(ONES, requires_grad=False), np.float32([1, 1])),
        (torch.nn.Buffer(ONES), np.float32([1, 1])),
        (torch.arange(6).reshape(2, 3).as_subclass(Subclass).T, np.arange(6).reshape(2, 3).T),
    ],
    ids=lambda value: "",
)
def test_convert_tensor_is_exact(value, expected):
    assert_converts(value, expected)
    if expected.ndim:
        assert_same(tc.concat([value, value]), np.concatenate([expected, expected]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
def test_stack_masked_or_nested_tensor_keeps_values():
    assert_converts(MASKED, np.array([1, 0]), missing=0)
    assert_rejects(MASKED, "missing", (1,))
    for nested in NESTED:
        assert_rejects(nested, "ragged", (1,))


@pytest.mark.parametrize("message", UNREADABLE)
def test_stack_unreadable_tensor_raises_with_path(message, capfd):
    with torch.no_grad():
        assert_rejects(UNREADABLE[message], message)
    for join in tc.stack, tc.concat:
        with pytest.raises(tc.ConversionError, match=message) as caught:
            join([ONES, UNREADABLE[message]])
        assert caught.value.path == (1,)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("offset", "element_count"), [(0, 0), (200_000, 0), (0, 2), (9, 11)])
def test_stack_tensor_with_shrunk_storage_raises(dtype, offset, element_count):
    base = torch.ones(300_000, dtype=dtype)
    row = base[offset : offset + 4 : 2]
    base.untyped_storage().resize_(element_count * dtype.itemsize)
    calls = (tc.stack, [ONES.to(dtype), row]), (tc.asarray, row), (tc.convert, [row])
    for function, argument in calls:
        with pytest.raises(tc.ConversionError, match="has no memory"):
            function(argument)


def test_stack_inside_vmap_raises_with_path():
    with pytest.raises(tc.ConversionError, match=r"records\[1\]: .*vmap"):
        torch.vmap(lambda row: tc.stack([ONES, row], to="torch"))(torch.ones(3, 2))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_asarray_under_fake_tensor_mode_raises():
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, pytest.raises(tc.ConversionError, match="FakeTensorMode hides"):
        tc.asarray(ONES)


def test_stack_inference_tensor_is_read():
    with torch.inference_mode():
        row = ONES * 2
    assert_same(tc.stack([ONES, row]), np.float32([[1, 1], [2, 2]]))


@pytest.mark.skipif(tc.CORE != "compiled", reason="only the compiled core calls the C interface")
@pytest.mark.parametrize(
    "patch",
    [
        "adapter.load_shim = lambda names, load=adapter.load_shim: load([*names, 'torch_absent'])",
        "adapter.HANDLE_OFFSET = 8",
    ],
    ids=["missing function", "other object layout"],
)
def test_stack_with_other_c_interface_gives_same_results(patch):
    source = f"""
        import torch, tensorconv as tc
        from tensorconv.adapters import torch as adapter
        {patch}
        print(tc.stack([torch.arange(2), torch._neg_view(torch.arange(2))]).tolist())
    """
    assert run_python(source) == "[[0, 1], [0, -1]]"


def test_stack_tensors_follow_promotion_rules():
    assert_cast_is_checked(torch.tensor)
    with pytest.raises(tc.ConversionError, match="does not fit"):
        tc.stack([torch.tensor([LARGE_INTEGER]), torch.tensor([0.5])])
    integer, half = torch.tensor([2**24 + 1]), torch.tensor([0.5])
    assert_same(tc.stack([integer, half]), np.array([[2**24 + 1], [0.5]]))
    assert_same(tc.stack([torch.tensor([]), integer], pad=0), np.array([[0], [2**24 + 1]]))
    assert_same(tc.stack([[1], [torch.tensor(2)]]), np.array([[1], [2]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "share",
    [
        tc.asarray,
        functools.partial(tc.asarray, copy=False),
        lambda tensor: tc.asarray(tensor, tensor.dtype),
        lambda tensor: tc.convert([tensor])[0],
        lambda tensor: tc.unstack({"x": tensor})[0]["x"],
    ],
)
def test_asarray_shared_tensor_cannot_be_reallocated(share, dtype):
    tensor = torch.zeros(2, 2, dtype=dtype)
    array = share(tensor)
    assert array.ctypes.data == tensor.data_ptr()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(9)
    tensor.set_(torch.ones(2, dtype=dtype))
    assert not array.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "copy",
    [
        functools.partial(tc.asarray, copy=True),
        functools.partial(tc.asarray, dtype="float64"),
        lambda tensor: tc.asarray([tensor]),
        lambda tensor: tc.convert({"x": tensor}, copy=True),
        lambda tensor: tc.stack([tensor, tensor]),
        lambda tensor: tc.stack([tensor, tensor[:1]], pad=0),
        lambda tensor: tc.concat([tensor, tensor]),
        lambda tensor: tc.stack([1, 2], out=tensor),
    ],
)
def test_asarray_copied_tensor_stays_resizable(copy, dtype):
    tensor = torch.zeros(2, dtype=dtype)
    copy(tensor)
    assert tensor.resize_(9).shape == (9,)


def test_asarray_lazy_conjugate_without_copy_raises():
    with pytest.raises(ValueError, match="copy=False"):
        tc.asarray(torch.tensor([1j]).conj(), copy=False)


def test_stack_out_invalidates_saved_tensor():
    weight, inputs = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * inputs).sum()
    tc.stack([5.0, 6.0], out=inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_stack_out_fills_shared_memory():
    out = {"x": torch.zeros(2, 2, dtype=torch.int16).share_memory_()}
    assert tc.stack([{"x": [1]}, {"x": [2, 3]}], pad=0, out=out, to="torch")["x"] is out["x"]
    assert out["x"].tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(1).expand(2), "overlap"),
        (torch._neg_view(torch.zeros(2)), "written|writable"),
        (np.zeros(2, np.dtype("i4").newbyteorder()), "PyTorch has no dtype for"),
    ],
)
def test_stack_unusable_out_raises(out, message):
    with pytest.raises(tc.TensorconvError, match=message):
        tc.stack([1, 2], out=out, to="torch")
    assert not out.any()


def test_convert_to_torch_shares_writable_memory():
    array = np.zeros((2, 3)).T
    assert tc.convert(array, to="torch").data_ptr() == array.ctypes.data
    assert tc.convert(array, to="torch", copy=True).data_ptr() != array.ctypes.data


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3)[::-1],
        np.frombuffer(bytes(16)),
        np.broadcast_to(np.arange(2), (2, 2)),
        np.zeros(2, "i1,i4")["f1"],
        np.arange(2, dtype=">i4"),
        np.uint8([255, 0]).view(bool),
    ],
)
def test_convert_to_torch_copies_other_memory(array):
    before = array.tobytes()
    tensor = tc.convert({"x": array}, to="torch")["x"]
    assert tensor.long().tolist() == array.tolist()
    tensor.fill_(1)
    assert array.tobytes() == before
    with pytest.raises(ValueError, match="copy=False"):
        tc.convert(array, to="torch", copy=False)


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefdFD", ml_dtypes.bfloat16])
def test_convert_to_torch_keeps_dtype(dtype):
    array = np.ones(2, dtype)
    for tensor in tc.convert(array, to="torch"), tc.stack(list(array), to="torch"):
        assert (str(tensor.dtype), tensor.tolist()) == (f"torch.{array.dtype.name}", [1, 1])


def test_convert_text_to_torch_raises():
    with pytest.raises(tc.ConversionError, match=r"structure\['x'\]: PyTorch has no dtype for <U1"):
        tc.convert({"a": 1, "x": np.array(["a"])}, to="torch")


def test_convert_tensor_as_spec_sets_dtype_and_shape():
    spec = {"x": torch.zeros(2), "n": torch.tensor(0)}
    expected = {"x": np.float32([1, 2]), "n": np.array(1)}
    assert_same(tc.convert({"x": (1, 2), "n": 1.0}, spec=spec), expected)
    with pytest.raises(ValueError, match="its spec has"):
        tc.stack([{"x": [[1, 2]], "n": 1}], spec=spec)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_stack_in_data_loader_worker_keeps_error_path(start_method):
    rows = [{"ids": [1]}, {"ids": [2, 3]}, {"ids": [4]}, {"ids": [5, None]}]
    collate = functools.partial(tc.stack, pad={"ids": tc.Pad(mask="mask")}, to="torch")
    batches = iter(
        DataLoader(rows, 2, collate_fn=collate, num_workers=1, multiprocessing_context=start_method)
    )
    first = next(batches)
    assert (first["ids"].tolist(), first["mask"].dtype) == ([[1, 0], [2, 3]], torch.bool)
    with pytest.raises(tc.ConversionError, match=r"records\[1\]\['ids'\]\[1\]: ") as caught:
        next(batches)
    assert caught.value.path == (1, "ids", 1)
    assert next(batches, None) is None


def test_stack_size_needs_is_leaf():
    assert_same(tc.asarray([torch.Size([1, 2])]), np.array([[1, 2]]))
    records = [{"s": torch.Size([1, 2])}] * 2
    with pytest.raises(tc.TensorconvError, match="cannot rebuild a Size") as caught:
        tc.stack(records)
    assert caught.value.path == ("s",)
    batch = tc.stack(records, is_leaf=lambda value: isinstance(value, torch.Size))
    assert_same(batch, {"s": np.array([[1, 2], [1, 2]])})


def test_map_structure_return_type_keeps_class():
    maximum = torch.tensor([1, 5]).max(0)
    mapped = nest.map_structure(int, maximum)
    assert (type(mapped), mapped.values, mapped.indices) == (type(maximum), 5, 1)


@pytest.mark.parametrize("size", [1, 2])
def test_flatten_tensor_keys_raises(size):
    weights = [torch.nn.Parameter(torch.full((size,), float(i))) for i in range(3)]
    optimizer = torch.optim.SGD(weights, momentum=0.5)
    for step, weight in enumerate(weights):
        optimizer.state[weight]["step"] = step
    for state in optimizer.state, {(weight, 0): {"step": i} for i, weight in enumerate(weights)}:
        result = nest.map_structure(lambda a, b: a + b, state, dict(reversed(state.items())))
        assert list(map(id, result)) == list(map(id, state))
        assert [entry["step"] for entry in result.values()] == [0, 2, 4]
        with pytest.raises(TypeError, match="no strict order"):
            nest.flatten(state)
