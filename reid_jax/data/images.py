"""Decoding. Pillow is the one decoder, so a crop has the same pixels on every route."""

import io
import re
import warnings

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from reid_jax.errors import UserError

MAX_PIXELS = 50_000_000
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "BMP": ".bmp",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "AVIF": ".avif",
    "JPEG2000": ".jp2",
}
SUFFIXES = tuple(" ".join(FORMATS.values()).split())
BACKDROP = (128, 128, 128)  # Mid-grey is near the mean that a network subtracts.
DEPTHS = (1, 8, 10, 12, 14, 16)  # Masks and sensors fill only the low bits of a file's samples.
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, ...]  # Height, width.

# MAX_PIXELS is stricter than Pillow's own limit, and gives the clearer message.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def decode(data: bytes, name: object) -> Image.Image:
    """Return the RGB image that a viewer sees, or an error that names the file."""
    return as_seen(_open(data, name), name)


def decode_mask(data: bytes, name: object) -> Image.Image:
    """Return 255 on the foreground: a cut-out's opaque part, or else whatever is not black."""
    image = _upright(_open(data, name), name)
    values = np.asarray(image.convert("RGBA"))
    levels = values[..., 3] if values[..., 3].min() < 128 else values[..., :3].max(-1)
    # Small values number the parts of a body. Beside white, they are a JPEG's noise.
    return Image.fromarray(np.where(levels > 127 * (levels.max() > 127), 255, 0).astype(np.uint8))


def as_seen(image: Image.Image, name: object) -> Image.Image:
    """Return the image upright, as 8-bit RGB, with a backdrop behind whatever is transparent."""
    image = _upright(image, name)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, BACKDROP), image).convert("RGB")


def from_array(array: np.ndarray, name: object = "An image array") -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise UserError(
            f"{name} is {array.dtype} of shape {array.shape}; "
            "it must be uint8 RGB of shape [height, width, 3]."
        )
    return Image.fromarray(array)


def from_bgr(array: np.ndarray) -> Image.Image:
    """Return the picture in one of OpenCV's arrays: uint8 [height, width, 3], with blue first."""
    return Image.merge("RGB", from_array(np.asarray(array)).split()[::-1])


def pixels(image: Image.Image, size: Size, filter: str = "bilinear") -> np.ndarray:
    """Return uint8 [height, width, channels]."""
    return np.asarray(image.resize((size[1], size[0]), FILTERS[filter]))


def encode(image: Image.Image, format: str = "JPEG", **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=90, **options)
    return buffer.getvalue()


def signed_png(image: Image.Image) -> bytes:
    """Return a PNG that names reid-jax as its maker, so that it can be told from a user's own."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", "reid-jax")
    return encode(image, "PNG", pnginfo=text)


def _open(data: bytes, name: object) -> Image.Image:
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Crop it to the person first."
    try:
        image = Image.open(io.BytesIO(data), formats=list(FORMATS))
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image. Save it as JPEG or PNG.") from error
    except Exception as error:
        raise _damaged(name, error) from error
    if image.width * image.height > MAX_PIXELS:
        raise UserError(too_large)
    return image


def _upright(image: Image.Image, name: object) -> Image.Image:
    """Return an upright 8-bit copy: RGBA if it has transparency, and otherwise RGB."""
    if not (image.width and image.height):
        raise UserError(f"{name} is {image.width}×{image.height} pixels. Leave empty crops out.")
    # Of 16-bit colour, Pillow keeps only the high bytes.
    halved = re.search(r"(RGB.?|LA);16[BLN]", str(getattr(image, "tile", "")))
    try:
        image.load()
        # Pillow's own `exif_transpose` writes every tag again, and fails on a faulty one.
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if not image.has_transparency_data:
            image = _eight_bits(image, name).convert("RGB")
        elif image.mode.startswith("I"):  # One of its grey values is transparent.
            opaque = Image.fromarray(np.asarray(image) != image.info["transparency"])
            image = Image.merge("LA", [_eight_bits(image, name), opaque.convert("L")]).convert(
                "RGBA"
            )
        else:
            image = image.convert("RGBA")
    except UserError:
        raise
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise _damaged(name, error) from error
    if halved and np.asarray(image)[..., :3].max() < 2 ** (DEPTHS[-2] - 8):
        raise UserError(
            f"{name} fills only the low bits of 16-bit colour, and would be almost black. "
            "Save it with 8 bits a channel."
        )
    image.info = {}  # Or a second pass would turn it again.
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image, name: object) -> Image.Image:
    """Scale grey values from the least depth that holds them. Pillow would clip them."""
    if not image.mode.startswith(("I", "F")) and image.mode != "L":
        return image
    values = np.asarray(image)
    depth = next((bits for bits in DEPTHS if values.max() < 2**bits), None)
    # Floats run to 1 or to 255. Those that stop just past 1 would turn black.
    between = image.mode == "F" and 2 <= values.max() < 16
    if depth is None or values.min() < 0 or between:
        raise UserError(
            f"{name} has values from {values.min()} to {values.max()}, which fit no usual depth. "
            "Save it with values from 0 to 255."
        )
    scaled = values.clip(0, 1) * 255.0 if depth == 1 else values // 2 ** (depth - 8)
    return Image.fromarray(scaled.round().astype(np.uint8))


def _damaged(name: object, error: Exception) -> UserError:
    return UserError(f"{name} is damaged ({error}). Copy it again, or remove it.")
