"""Batching with the arrays, records and specs of other libraries."""

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from results import assert_same
from torchvision import tv_tensors

import tensorconv as tc

A = np.array
spaces = gymnasium.spaces


def test_stack_inexact_jax_export_leaves_out_unchanged():
    out = np.zeros(2)
    with pytest.raises(tc.ConversionError, match="float32"):
        tc.stack([0.1, 0.2], out=out, to="jax")
    assert not out.any()


def test_stack_failing_torch_export_leaves_out_unchanged():
    out = {"a": np.zeros(1)}
    with pytest.raises(tc.ConversionError, match="PyTorch has no dtype") as caught:
        tc.stack([{"a": 1, "b": np.datetime64(1, "D")}], out=out, to="torch")
    assert (caught.value.path, out["a"].any()) == (("b",), False)
    assert tc.stack([{"a": 1}], out=out, to="torch")["a"].data_ptr() == out["a"].ctypes.data


@pytest.mark.parametrize("step", [1, 2])
def test_stack_into_saved_tensor_makes_backward_raise(step):
    weight, out = torch.ones(2, requires_grad=True), torch.ones(2 * step)[::step]
    loss = (weight * out).sum()
    tc.stack([3.0, 4.0], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"pack": True}, {"pad": tc.Pad(axis=(0, 1))}])
def test_stack_leaves_tensors_resizable(options):
    rows = [torch.ones(2, 2), torch.zeros(2, 2)]
    assert_same(
        tc.stack(rows, **options),
        tc.stack([row.numpy().copy() for row in map(torch.clone, rows)], **options),
    )
    assert rows[0].resize_(9).shape == (9,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_stack_pads_tensor_images_of_any_strides(dtype):
    rows = [torch.rand(2, 3, 3).to(dtype).permute(2, 0, 1), torch.rand(3, 4, 2).to(dtype)]
    expected = torch.zeros(2, 3, 4, 3, dtype=dtype)
    expected[0, :, :2], expected[1, :, :, :2] = rows
    for each in rows, [row.contiguous() for row in rows]:
        assert torch.equal(tc.stack(each, pad=tc.Pad(axis=(1, 2)), to="torch"), expected)


def test_unstack_copy_leaves_tensor_resizable():
    batch = torch.ones(2, 2)
    assert_same(tc.unstack(batch, copy=True), [np.ones(2, "float32")] * 2)
    assert batch.resize_(9).shape == (9,)


def test_unstack_cuts_a_batch_of_tensors():
    pad = {"x": tc.Pad(mask="m")}
    batch = tc.stack([{"x": [1]}, {"x": [2, 3]}], pad=pad, dtype={"m": "int64"}, to="torch")
    assert_same(tc.unstack(batch, pad=pad), [{"x": A([1])}, {"x": A([2, 3])}])


def make_palette_image(color):
    image = Image.new("P", (2, 2))
    image.putpalette(color)
    return image


def make_boxes(box_format):
    return tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format=box_format, canvas_size=(4, 4))


@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"pad": tc.Pad(axis=-1)}, {"pack": True}])
@pytest.mark.parametrize(
    "rows",
    [
        [make_palette_image([1, 2, 3]), make_palette_image([3, 2, 1])],
        [Image.new("RGBA", (2, 2)), Image.new("CMYK", (2, 2))],
        [make_boxes("XYXY"), make_boxes("XYWH")],
        [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})],
    ],
)
def test_stack_rows_with_different_metadata_raise(rows, options):
    with pytest.raises(tc.ConversionError) as caught:
        tc.stack([{"x": row} for row in rows], **options)
    assert caught.value.path == (1, "x")
    with pytest.raises(tc.ConversionError):
        tc.concat([{"x": row} for row in rows])
    assert len(tc.stack([{"x": rows[0]}] * 2, **options)["x"]) >= 2


@pytest.mark.parametrize("options", [{}, {"pad": 0}])
def test_stack_series_with_reordered_labels_raise(options):
    rows = [pd.Series(values).value_counts() for values in ([0, 0, 0, 1], [1, 1, 1, 0])]
    with pytest.raises(tc.ConversionError, match="labels"):
        tc.stack(rows, **options)
    assert tc.stack(rows, pack=True).tolist() == tc.concat(rows).tolist() == [3, 1, 3, 1]


def test_unstack_series_with_reordered_labels_raise():
    batch = {"a": pd.Series([1, 2], ["x", "y"]), "b": pd.Series([20, 10], ["y", "x"])}
    with pytest.raises(tc.ConversionError, match="labels") as caught:
        tc.unstack(batch)
    assert caught.value.path == ("b",)
    assert tc.unstack(batch | {"b": batch["b"].sort_index()})[0] == {"a": 1, "b": 10}


def test_stack_arrow_tensor_column_gives_its_shape():
    values = np.arange(12).reshape(2, 2, 3)
    assert_same(tc.stack(pa.FixedShapeTensorArray.from_numpy_ndarray(values)), values)


def test_stack_arrow_lists_with_a_null_row():
    column = pa.array([[1, 2], None, [3]], pa.list_(pa.int16()))
    assert_same(tc.stack(column, pad=0, missing=0), A([[1, 2], [0, 0], [3, 0]], "int16"))


def test_stack_no_records_with_composite_spaces():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Box(0, 1, (3,))]))
    expected = {"a": np.empty(0, "int64"), "b": (np.empty((0, 3), "float32"),)}
    assert_same(tc.stack([], spec=space), expected)
    assert tc.stack([space.sample()], spec=space)["b"][0].shape == (1, 3)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_stack_space_with_no_shape_is_named_in_the_error(space):
    with pytest.raises(tc.ArgumentError, match=f"a {type(space).__name__} space") as caught:
        tc.stack([{"x": space.sample()}], spec={"x": space})
    assert caught.value.path == ("x",)
