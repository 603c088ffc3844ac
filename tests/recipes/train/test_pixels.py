import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from torchstab.recipes.train.pixels import Preprocessing, read_image
from torchstab.recipes.train.reading import read_folder


@pytest.mark.parametrize(
    ("mode", "color", "name", "expected"),
    [
        ("L", 100, "x.png", (100, 100, 100)),
        ("1", 1, "x.bmp", (255, 255, 255)),
        ("P", (10, 200, 30), "x.gif", (10, 200, 30)),
        ("I;16", 100 * 257, "x.png", (100, 100, 100)),
        ("I;16B", 100 * 257, "x.tif", (100, 100, 100)),
        ("I;16", 100 * 257, "x.pgm", (100, 100, 100)),
        ("F", 0.2, "x.tif", (51, 51, 51)),
        ("CMYK", (255, 0, 0, 0), "x.jpg", (0, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "x.png", (204, 204, 255)),
        ("LA", (0, 0), "x.png", (255, 255, 255)),
    ],
)
def test_images_are_read_as_a_viewer_shows_them(mode, color, name, expected):
    Image.new(mode, (8, 8), color).save(name)
    assert read_image(Path(name), 8).getpixel((4, 4)) == expected


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif"])
def test_exif_rotation_is_applied(name):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # The stored left side is the top.
    image.save(name, exif=exif)
    upright = read_image(Path(name), 32)
    assert upright.size == (16, 32)
    assert (upright.getpixel((8, 4))[0], upright.getpixel((8, 28))[0]) == (255, 0)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["none", "crop", "crop-flip"]))
def test_any_shape_gives_the_networks_input(width, height, augmentation):
    image = Image.new("RGB", (width, height), "white")
    tensor = Preprocessing(16, 18, (0.5,) * 3, (0.25,) * 3).transform(augmentation)(image)
    assert torch.equal(tensor, torch.full((3, 16, 16), 2.0))


RAMP = np.linspace(0, 1, 16).repeat(16).reshape(16, 16)


def write_grey(path, values):
    Image.fromarray(values).save(path)


def write_colour_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">2I5B", *values.shape, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def write_colour_ppm(path, values):
    path.write_bytes(b"P6 16 16 65535\n" + values.repeat(3).astype(">u2").tobytes())


def bright_and_dim(write, suffix, black, white, dtype):
    for name, share in (("bright", 1), ("dim", 0.2)):
        Path("set", name).mkdir(parents=True)
        for i in range(6):
            values = (black + share * (white - black) * RAMP).astype(dtype)
            write(Path("set", name, f"{i}{suffix}"), values)


@pytest.mark.parametrize(
    "files",
    [
        (write_grey, ".png", 0, 255, "uint16"),
        (write_grey, ".png", 0, 1023, "uint16"),
        (write_grey, ".tif", 29000, 31000, "uint16"),
        (write_grey, ".tif", -1024, 3071, "int32"),
        (write_grey, ".tif", -3, 900, "float32"),
        (write_colour_png, ".png", 0, 1023, "uint16"),
        (write_colour_ppm, ".ppm", 0, 4095, "uint16"),
    ],
)
def test_deep_images_share_one_scale_that_spans_them(files):
    bright_and_dim(*files)
    data = read_folder(Path("set"))
    for image, share in ((data.images[0], 1), (data.images[-1], 0.2)):
        pixels = np.asarray(read_image(image.source, 16, data.ranges))
        np.testing.assert_allclose(pixels[..., 1], 255 * share * RAMP, atol=1)


def test_a_hot_pixel_does_not_set_the_scale():
    bright_and_dim(write_grey, ".png", 0, 1023, "uint16")
    for path in Path("set").glob("*/*"):
        values = np.array(Image.open(path))
        values[3, 3] = 65535
        write_grey(path, values)
    assert read_folder(Path("set")).ranges == {"integer": (0, 1023)}


def test_an_image_on_another_scale_is_named():
    bright_and_dim(write_grey, ".png", 0, 1023, "uint16")
    write_grey(Path("set/dim/other.png"), (65535 * RAMP).astype("uint16"))
    with pytest.raises(ValueError, match=r"dim/other\.png: .* far outside .* from 0 to 1023"):
        read_folder(Path("set"))
