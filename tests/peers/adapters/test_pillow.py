"""Every Pillow mode, against Pillow's own `getpixel`."""

import io

import numpy as np
import pytest
from PIL import Image
from source_checks import assert_converts, parametrize_row_functions

import tensorconv as tc

DTYPES = {"1": "bool", "I": "int32", "F": "float32"}


def create_palette_image(palette):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette(palette)
    return image


@pytest.mark.parametrize("mode", Image.MODES)
def test_asarray_mode_matches_getpixel(mode):
    image = Image.frombytes(mode, (3, 2), bytes(range(60, 250, 7)))
    pixels = [[image.getpixel((x, y)) for x in range(3)] for y in range(2)]
    dtype = "uint16" if mode.startswith("I;16") else DTYPES.get(mode, "uint8")
    assert_converts(image, np.array(pixels, dtype))


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_asarray_empty_image_keeps_shape(mode):
    assert tc.asarray(Image.new(mode, (0, 2))).shape[:2] == (2, 0)


def test_asarray_one_bit_image_stores_true_as_one():
    assert tc.asarray(Image.new("1", (1, 1), 1)).view("uint8").tolist() == [[1]]


def test_asarray_truncated_file_raises_with_path():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "PNG")
    with pytest.raises(tc.ConversionError, match=r"records\[0\]\['x'\]: .*truncated") as caught:
        tc.stack([{"x": Image.open(io.BytesIO(file.getvalue()[:1000]))}])
    assert isinstance(caught.value.__cause__, OSError)


@parametrize_row_functions
@pytest.mark.parametrize("modes", [("RGBA", "CMYK"), ("RGB", "HSV"), ("L", "P")], ids=str)
def test_stack_images_of_other_modes_raises(join_rows, modes):
    with pytest.raises(tc.ConversionError, match=f"has the image mode '{modes[1]}'"):
        join_rows([Image.new(mode, (2, 2)) for mode in modes])


def test_stack_grayscale_modes_promotes_dtype():
    batch = tc.stack([Image.new("L", (1, 1), 7), Image.new("I", (1, 1), 300)])
    assert (batch.dtype, batch.tolist()) == ("int32", [[[7]], [[300]]])


@parametrize_row_functions
def test_stack_images_of_other_palettes_raises(join_rows):
    rows = [create_palette_image(palette) for palette in ([0, 0, 0, 9, 9, 9], [9, 9, 9, 0, 0, 0])]
    with pytest.raises(tc.ConversionError, match="palette"):
        join_rows(rows)


def test_stack_images_of_one_palette_gives_indices():
    palette = [0, 0, 0, 9, 9, 9]
    file = io.BytesIO()
    create_palette_image(palette + [0] * 762).save(file, "PNG")
    assert tc.stack([create_palette_image(palette), Image.open(file)]).tolist() == [[[0, 1]]] * 2
