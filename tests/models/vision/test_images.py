import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import tiff

from lumora import LumoraError
from lumora.models.vision.images import read_image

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


def random_levels(bits, samples=1):
    return np.random.default_rng(0).integers(0, 2**bits, (6, 10, samples))


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("photometric", "bits"),
    [
        *((tiff.WHITE_IS_ZERO, bits) for bits in (1, 2, 4, 8, 16)),
        *((tiff.BLACK_IS_ZERO, bits) for bits in (1, 2, 4, 8, 12, 16)),
    ],
)
def test_tiff_greys_of_each_depth_and_polarity(photometric, bits, deflate):
    levels = random_levels(bits)
    greys = np.rint(levels * 255 / (2**bits - 1)).repeat(3, axis=2)
    expected = 255 - greys if photometric == tiff.WHITE_IS_ZERO else greys
    data = tiff.tiff(levels, bits, photometric, deflate=deflate)
    np.testing.assert_array_equal(read_image(data), expected)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_tiff_is_upright_by_its_path_and_opened(tmp_path, orientation, turns):
    greys, path = random_levels(8), tmp_path / "a.tif"
    tags = {tiff.ORIENTATION: [orientation]}
    path.write_bytes(tiff.tiff((255 - greys) * 257, 16, tiff.WHITE_IS_ZERO, tags))
    with Image.open(path) as opened:
        for given in (path, opened, opened):
            np.testing.assert_array_equal(read_image(given), np.rot90(greys, turns).repeat(3, 2))


@pytest.mark.parametrize(("bits", "deflate"), [(8, False), (16, True)])
def test_tiff_colours_may_lie_in_planes(bits, deflate):
    levels = COLOURS.astype(int) * (2**bits - 1) // 255
    data = tiff.tiff(levels, bits, tiff.RGB, {tiff.PLANAR: [2]}, deflate=deflate)
    np.testing.assert_array_equal(read_image(data), COLOURS)


def test_greys_with_premultiplied_alpha():
    image = Image.frombytes("La", (2, 1), bytes([10, 255, 0, 51]))
    assert np.asarray(read_image(image)).tolist() == [[[10] * 3, [204] * 3]]


@pytest.mark.parametrize(
    ("bits", "photometric", "samples", "tags", "message"),
    [
        (8, tiff.BLACK_IS_ZERO, 1, {tiff.SAMPLE_FORMAT: [2]}, "no fixed white"),
        (16, tiff.BLACK_IS_ZERO, 1, {tiff.SAMPLE_FORMAT: [2]}, "no fixed white"),
        (32, tiff.BLACK_IS_ZERO, 1, {}, "no fixed white"),
        (16, tiff.RGB, 3, {tiff.PLANAR: [2]}, "planar TIFF"),
        (8, tiff.WHITE_IS_ZERO, 1, {tiff.PLANAR: [2]}, "planar TIFF"),
        (8, tiff.BLACK_IS_ZERO, 2, {tiff.PLANAR: [2], tiff.EXTRA_SAMPLES: [2]}, "planar TIFF"),
        (8, tiff.YCBCR, 3, {tiff.SUBSAMPLING: [2, 2]}, "subsampled colours"),
        (12, tiff.WHITE_IS_ZERO, 1, {}, "bit depth"),
    ],
)
def test_a_tiff_that_would_be_misread_is_refused(bits, photometric, samples, tags, message):
    with pytest.raises(LumoraError, match=message):
        read_image(tiff.tiff(random_levels(7, samples), bits, photometric, tags))


@pytest.mark.parametrize(
    ("bits", "clear", "other", "stored"),
    [
        (2, [1], 170, bytes([0b0110_0000])),
        (4, [5], 170, bytes([0x5A])),
        (16, [0x1234] * 3, 0x34, b"\x12\x34" * 3 + b"\x34\x34" * 3),
    ],
)
def test_a_clear_colour_has_the_depth_of_its_png(bits, clear, other, stored):
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", 2, 1, bits, 2 if len(clear) == 3 else 0),
        b"tRNS" + struct.pack(f">{len(clear)}H", *clear),
        b"IDAT" + zlib.compress(b"\0" + stored),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    image = read_image(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert np.asarray(image).tolist() == [[[255] * 3, [other] * 3]]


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
        (Image.fromarray(COLOURS[..., 0].astype(np.int32)), "uint8 or uint16"),
        (Image.new("RGB", (0, 2)), "no pixels"),
    ]
    for given, message in cases:
        with pytest.raises(LumoraError, match=message):
            read_image(given)
