import numpy as np
import pytest
import torch
from source_checks import assert_converts, parametrize_row_functions
from torchvision import tv_tensors

import tensorconv as tc


def create_boxes(box_format):
    return tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format=box_format, canvas_size=(9, 9))


@pytest.mark.parametrize(
    "tensor",
    [
        create_boxes("XYXY"),
        tv_tensors.Image(torch.arange(12).reshape(3, 2, 2).permute(0, 2, 1)),
        tv_tensors.Video(torch.arange(6).reshape(2, 3, 1, 1)),
        tv_tensors.Mask(torch.arange(4).reshape(2, 2)),
        tv_tensors.KeyPoints([[1, 2]], canvas_size=(9, 9)),
    ],
    ids=lambda tensor: type(tensor).__name__,
)
def test_convert_subclass_matches_tolist(tensor):
    assert_converts(tensor, np.array(tensor.tolist()))


@parametrize_row_functions
def test_stack_boxes_of_other_formats_raises(join_rows):
    rows = [create_boxes("XYXY"), create_boxes("XYWH")]
    for join in join_rows, tc.concat:
        with pytest.raises(tc.ConversionError, match=r"box format 'XYWH', but .* has 'XYXY'"):
            join(rows)
