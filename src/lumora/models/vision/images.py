"""Reading an image file as a viewer would show it: in RGB, upright, and over a white background."""

from __future__ import annotations

import io
import os
import warnings
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lumora.errors import LumoraError

if TYPE_CHECKING:
    from PIL import Image

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image"

MAX_PIXELS = 150_000_000  # A larger image would take gigabytes to decode.
# Pillow reads more formats, but runs external programs for some of them, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_image(image: ImageInput) -> Image.Image:
    """A file, its bytes or a Pillow image as a new RGB image: upright, and over white.

    For an animated file, this is the first frame.
    """
    from PIL import Image, UnidentifiedImageError

    if isinstance(image, Image.Image):
        return _decode(image, "the image")
    if not isinstance(image, str | os.PathLike | bytes):
        raise LumoraError(
            f"an image must be a path or a Pillow image, not {type(image).__name__}: "
            "PIL.Image.fromarray makes one from an array"
        )
    name = "the image" if isinstance(image, bytes) else os.fspath(image)
    try:
        with _open(image) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            Image.init()
            return _decode(Image.open(file, formats=[x for x in _FORMATS if x in Image.ID]), name)
    except Image.DecompressionBombError as error:
        raise _oversized(name) from error
    except UnidentifiedImageError as error:
        raise LumoraError(
            f"{name} is damaged, has a bit depth or channels that Pillow does not read, or is not "
            f"an image in one of {', '.join(_FORMATS)}: save it as JPEG or PNG"
        ) from error
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise LumoraError(f"cannot read {name} ({error.strerror}): check the path") from error
        raise _damaged(name, error) from error


def image_batch(name: str, given: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """A caller's array, which must hold floats for one or more images of this shape."""
    array = np.asarray(given)
    if array.shape[1:] != shape or not array.size or array.dtype.kind != "f":
        wanted, found = ", ".join(map(str, shape)), f"{array.dtype}{list(array.shape)}"
        raise LumoraError(f"{name} must be floats of the shape [batch, {wanted}], not {found}")
    return array.astype(np.float32, copy=False)


def _open(image: str | os.PathLike[str] | bytes) -> BinaryIO:
    return io.BytesIO(image) if isinstance(image, bytes) else open(os.path.expanduser(image), "rb")


def _decode(image: Image.Image, name: str) -> Image.Image:
    from PIL import Image, ImageOps
    from PIL.TiffImagePlugin import TiffImageFile

    from lumora.models.vision.tiff import black_and_white, load_tiff

    if image.width * image.height > MAX_PIXELS:
        raise _oversized(name)
    if not image.width or not image.height:
        raise LumoraError(f"{name} has no pixels: give another")
    # Mode I is scaled as the 16 bits that files have in it, which would turn 8-bit levels black.
    if image.mode == "I" and image.format is None and 0 < np.asarray(image).max() <= 255:
        raise LumoraError(
            f"{name} holds 32-bit levels, which have no fixed white: "
            "make it from an array of uint8 or uint16"
        )
    transparent = _transparent_colour(image)
    try:
        if isinstance(image, TiffImageFile):
            load_tiff(image, name)
        image.load()
        black, white = black_and_white(image)
        image = ImageOps.exif_transpose(image)  # This copy has no TIFF tags.
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Decoders raise each of these.
        raise _damaged(name, error) from error
    if transparent is not None:
        image.info["transparency"] = transparent
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image, black, white, name)
    elif image.mode == "La":  # Pillow undoes premultiplied alpha only on the way to this mode.
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _transparent_colour(image: Image.Image) -> int | tuple[int, ...] | None:
    """A PNG's transparent colour in 8 bits. Pillow rescales the pixels to 8 bits, but not it."""
    transparent, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format != "PNG" or transparent is None or not tiles:
        return None
    stored_as = tiles[0][3]
    if stored_as == "RGB;16B":
        return tuple(level >> 8 for level in transparent)
    step = {"L;2": 85, "L;4": 17}.get(stored_as)
    return int(transparent * step) if step and transparent * step <= 255 else None


def _to_8_bits(image: Image.Image, black: int, white: int, name: str) -> Image.Image:
    """Scales 16-bit greys to 8 bits. Pillow's own conversion clips them, leaving most white."""
    from PIL import Image

    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise LumoraError(
            f"{name} holds floats or 32-bit levels, which have no fixed white: "
            "save it with 8 or 16 bits"
        )
    scale = np.rint((np.arange(65536) - black) * 255 / (white - black))
    greys = scale.clip(0, 255).astype(np.uint8)[levels]
    if (transparent := image.info.get("transparency")) is not None:
        greys[levels == transparent] = 255
    return Image.fromarray(greys)


def _oversized(name: str) -> LumoraError:
    return LumoraError(f"{name} has more than {MAX_PIXELS:,} pixels: scale it down first")


def _damaged(name: str, cause: Exception) -> LumoraError:
    return LumoraError(f"{name} is damaged or cut short ({cause}): copy or save it again")
