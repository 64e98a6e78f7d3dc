import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from lumora import LumoraError
from lumora.models.pictures.images import read_image

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def reread(image, path, **settings):
    image.save(path, **settings)
    result = read_image(path)
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright_once(tmp_path, orientation, turns):
    exif, path = Image.Exif(), tmp_path / "a photo.JPG"
    exif[0x0112] = orientation
    upright = reread(Image.fromarray(COLOURS), path, exif=exif)
    with Image.open(path) as stored:
        np.testing.assert_array_equal(upright, np.rot90(np.asarray(stored), turns))
        np.testing.assert_array_equal(read_image(read_image(stored)), upright)


def test_alpha_is_laid_over_white(tmp_path):
    pixels = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 51]]], np.uint8)
    found = reread(Image.fromarray(pixels), tmp_path / "a.png")
    assert found.tolist() == [[[10, 20, 30], [255] * 3, [204] * 3]]


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_palette_may_have_a_clear_entry(tmp_path, name):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([9, 8, 7, 200, 100, 50])
    assert reread(image, tmp_path / name, transparency=0).tolist() == [[[255] * 3, [200, 100, 50]]]


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 1), (np.uint16, 257)])
def test_greys_keep_their_brightness(tmp_path, name, dtype, step):
    image = Image.fromarray(COLOURS[..., 0].astype(dtype) * dtype(step))
    np.testing.assert_array_equal(reread(image, tmp_path / name), COLOURS[..., [0, 0, 0]])


def test_cyan_ink_is_cyan(tmp_path):
    found = reread(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), tmp_path / "a.jpg")
    assert np.abs(found - [0, 255, 255]).max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.7])
def test_a_file_cut_short_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    Image.fromarray(COLOURS).resize((90, 90)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(LumoraError, match=f"{name} is damaged"):
        read_image(path)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "a.png"
    Image.fromarray(COLOURS).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(LumoraError, match="more than 150,000,000 pixels"):
        read_image(path)


def test_what_is_not_a_picture_is_refused(tmp_path):
    cases = [
        (tmp_path / "absent.png", "No such file"),
        (tmp_path, "Is a directory"),
        (COLOURS, "not ndarray"),
        (Image.new("F", (2, 2)), "no fixed white"),
        (Image.new("RGB", (0, 2)), "no pixels"),
    ]
    for given, message in cases:
        with pytest.raises(LumoraError, match=message):
            read_image(given)
