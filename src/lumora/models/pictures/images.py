"""Pictures as users have them, read as they would be shown."""

from __future__ import annotations

import io
import os
import warnings
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lumora.errors import LumoraError

if TYPE_CHECKING:
    from PIL import Image

Picture: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image"

MOST_PIXELS = 150_000_000
# Pillow knows more, but hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_image(image: Picture) -> Image.Image:
    """A file, its bytes or a Pillow image as a new RGB image: upright, and over white.

    Of an animation in a file, this is the first frame.
    """
    from PIL import Image, UnidentifiedImageError

    if isinstance(image, Image.Image):
        return _decoded(image, "the image")
    if not isinstance(image, str | os.PathLike | bytes):
        raise LumoraError(
            f"an image must be a path or a Pillow image, not {type(image).__name__}: "
            "PIL.Image.fromarray makes one from an array"
        )
    name = "the image" if isinstance(image, bytes) else os.fspath(image)
    try:
        with (
            io.BytesIO(image)
            if isinstance(image, bytes)
            else open(os.path.expanduser(name), "rb") as file,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            Image.init()
            return _decoded(Image.open(file, formats=[x for x in _FORMATS if x in Image.ID]), name)
    except Image.DecompressionBombError as error:
        raise _oversized(name) from error
    except UnidentifiedImageError as error:
        raise LumoraError(
            f"{name} is damaged, or is not an image in one of {', '.join(_FORMATS)}: "
            "save it as JPEG or PNG"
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


def _decoded(image: Image.Image, name: str) -> Image.Image:
    from PIL import Image, ImageOps

    if image.width * image.height > MOST_PIXELS:
        raise _oversized(name)
    if not image.width or not image.height:
        raise LumoraError(f"{name} has no pixels: give another")
    try:
        image.load()
        image = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Decoders raise each of these.
        raise _damaged(name, error) from error
    if image.mode == "F" or image.mode.startswith("I"):
        image = _narrowed(image, name)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _narrowed(image: Image.Image, name: str) -> Image.Image:
    """16-bit greys in 8 bits. Pillow's own conversion clips them, which leaves nearly all white."""
    from PIL import Image

    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise LumoraError(
            f"{name} holds floats or 32-bit levels, which have no fixed white: "
            "save it with 8 or 16 bits"
        )
    greys = ((levels.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        greys[levels == clear] = 255
    return Image.fromarray(greys)


def _oversized(name: str) -> LumoraError:
    return LumoraError(f"{name} has more than {MOST_PIXELS:,} pixels: scale it down first")


def _damaged(name: str, cause: Exception) -> LumoraError:
    return LumoraError(f"{name} is damaged or cut short ({cause}): copy or save it again")
