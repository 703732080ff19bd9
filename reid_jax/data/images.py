"""Decoding. Pillow is the one decoder, so a crop has the same pixels on every route."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from reid_jax.errors import UserError

MAX_PIXELS = 50_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

Size = tuple[int, ...]  # Height, width.

# MAX_PIXELS is stricter than Pillow's own limit, and gives the clearer message.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def is_image(name: str) -> bool:
    """Say whether a file is an image, and not litter such as `Thumbs.db` or `._x.jpg`."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def decode(data: bytes, name: object) -> Image.Image:
    """Return an upright RGB image, or an error that names the file."""
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Crop it to the person first."
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        image.load()
        return upright_rgb(image)
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image. Save it as JPEG or PNG.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{name} is damaged ({error}). Copy it again, or remove it.") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Converting 16-bit grey directly would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def pixels(image: Image.Image, size: Size) -> np.ndarray:
    """Return uint8 [height, width, channels]."""
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def encode(image: Image.Image, format: str = "JPEG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=90)
    return buffer.getvalue()
