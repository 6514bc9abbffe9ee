"""The adapter for Pillow's images."""

from typing import Any

import numpy as np

from tensorconv.adapters.results import Adapter, Array, Attribute

# The dtype and the shape of a pixel, for the modes whose `tobytes` is the array's memory.
_PIXEL_TYPES = {
    "L": (np.dtype("u1"), ()),
    "P": (np.dtype("u1"), ()),
    "RGB": (np.dtype("u1"), (3,)),
    "RGBA": (np.dtype("u1"), (4,)),
}
# These modes hold one intensity per pixel, and differ only in dtype.
_GRAYSCALE_MODES = frozenset(["1", "L", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"])


def _read_image(image: Any) -> Array:
    image.load()  # Loading a file can change the size and the mode.
    width, height = image.size
    if (pixel_type := _PIXEL_TYPES.get(image.mode)) is not None:
        dtype, pixel_shape = pixel_type
        return np.ndarray((height, width, *pixel_shape), dtype, image.tobytes())
    array = np.asarray(image)
    if image.mode == "LAB":  # `tobytes` makes A and B signed, but the array's dtype is uint8.
        return array ^ np.array([0, 128, 128], np.uint8)
    # Pillow stores the true pixels of a 1-bit image as 255.
    return array.view(np.uint8) != 0 if array.dtype == bool else array


def _get_metadata(image: Any) -> list[Attribute]:
    mode = "grayscale" if image.mode in _GRAYSCALE_MODES else image.mode
    metadata = [Attribute("image mode", mode, "call .convert() to give the images one mode")]
    if mode in ("P", "PA"):
        # File formats pad a palette with black entries.
        palette = bytes(image.getpalette() or ()).rstrip(b"\0")
        hint = 'call .convert("RGB") for the colors, or np.asarray for the indices'
        metadata.append(Attribute("palette", palette, hint))
    return metadata


ADAPTERS = {"Image": Adapter(_read_image, _get_metadata)}
