"""Opening an image, the same way when its row is checked and when a model reads it."""

import hashlib
import io
import warnings
from functools import lru_cache
from pathlib import Path

import numpy
from PIL import Image, ImageOps

from rlhf.errors import UserError, first_line
from rlhf.types import ImageFile

MAX_BYTES = 64 << 20
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to another program


def digest_of(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def read_bytes(path: str) -> bytes:
    if not Path(path).is_file():
        raise UserError("does not exist")
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot be read ({error.strerror})") from None


def decoded(content: bytes) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. An error's text continues "the image ..."."""
    if len(content) > MAX_BYTES:
        raise UserError(f"is over the limit of {MAX_BYTES >> 20} MiB")
    too_large = UserError(f"is over the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(content), formats=FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):
            image = _in_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise UserError(f"is damaged, or is not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"is damaged ({first_line(error)})") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips the values to 0..255, and does not scale them."""
    shades = numpy.asarray(image)
    white = 65535 if image.mode.startswith("I;16") else 1 if image.mode == "F" else None
    if white is None or not (shades.min() >= 0 and shades.max() <= white):
        kind = "floats that are not all from 0 to 1" if white else "32-bit or signed integers"
        raise UserError(f"holds {kind}, so it is not known which value is white. Save it with 8 or 16 bits")
    return Image.fromarray((shades * (255 / white)).round().astype(numpy.uint8))


@lru_cache(maxsize=8)  # the samples of a group ask for the same
def open_image(file: ImageFile) -> Image.Image:
    if isinstance(file.source, bytes):
        return decoded(file.source)
    try:
        content = read_bytes(file.source)
        if digest_of(content) != file.digest:
            raise UserError("has other contents")
    except UserError as error:
        raise UserError(f"The image '{file.source}' was there at the start, and now {error}. Restore it.") from None
    return decoded(content)
