"""The tags of a TIFF file that Pillow does not apply, and the layouts that it misreads."""

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from lumora.errors import LumoraError

# Values of the tags PhotometricInterpretation, SampleFormat and PlanarConfiguration.
_WHITE_IS_ZERO, _UNSIGNED, _PLANAR = 0, 1, 2


def load_tiff(image: TiffImageFile, name: str) -> None:
    """Decode the pixels, unless they would come out wrong."""
    tags = image.tag_v2
    if _bits(image) > 16 or set(tags.get(Tag.SampleFormat, ())) - {_UNSIGNED}:
        raise LumoraError(
            f"{name} holds floats, signed or 32-bit levels, which have no fixed white: "
            "save it with 8 or 16 unsigned bits"
        )
    if tags.get(Tag.PlanarConfiguration) == _PLANAR and not _planes_are_readable(image):
        raise LumoraError(
            f"{name} is a planar TIFF of a kind that Pillow misreads: "
            "save it with interleaved channels, or as PNG"
        )
    if image.mode == "YCbCr" and tags.get(Tag.YCbCrSubSampling, (1, 1)) != (1, 1):
        raise LumoraError(
            f"{name} is an uncompressed TIFF with subsampled colours, which Pillow misreads: "
            "save it as RGB"
        )
    # Pillow maps a file whose name it knows, and then scrambles an image that is stored sideways.
    filename, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = filename


def black_and_white(image: Image.Image) -> tuple[int, int]:
    """The levels of black and of white in an image whose greys have more than 8 bits."""
    if not isinstance(image, TiffImageFile):
        return 0, 65535
    highest = 2 ** _bits(image) - 1
    is_inverted = image.tag_v2.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return (highest, 0) if is_inverted else (0, highest)


def _bits(image: TiffImageFile) -> int:
    return int(max(image.tag_v2.get(Tag.BitsPerSample, (1,))))


def _planes_are_readable(image: TiffImageFile) -> bool:
    tags = image.tag_v2
    if len(image.getbands()) == 2:  # The alpha of greys or of a palette is lost.
        return False
    if image.info.get("compression") != "raw":
        return True
    # Uncompressed planes are taken to hold plain bytes, or plain bits if they are bilevel.
    photometric = tags.get(Tag.PhotometricInterpretation, _WHITE_IS_ZERO)
    is_plain = _bits(image) == 8 or image.mode == "1"
    return is_plain and photometric != _WHITE_IS_ZERO and tags.get(Tag.FillOrder, 1) == 1
