"""The adapter for torchvision's bounding boxes."""

from typing import Any

from tensorconv.adapters.results import Attribute
from tensorconv.adapters.torch import TENSOR_ADAPTER


def _get_box_format(boxes: Any) -> list[Attribute]:
    hint = "call convert_bounding_box_format to give them one format"
    return [Attribute("box format", boxes.format.name, hint)]


ADAPTERS = {"BoundingBoxes": TENSOR_ADAPTER._replace(get_metadata=_get_box_format)}
