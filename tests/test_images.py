import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from reid_jax import UserError
from reid_jax.data import images

GREY = np.repeat(np.array([[20], [200]], np.uint8), 16, axis=0).repeat(16, axis=1)  # Dark on top.


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(GREY).rotate(90, expand=True), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "data",
    [
        *(saved(Image.fromarray(GREY).convert(mode), "PNG") for mode in ("L", "P", "LA", "RGBA")),
        *(
            saved(Image.fromarray(GREY), format, lossless=True)
            for format in ("BMP", "WEBP", "TIFF")
        ),
        saved(Image.fromarray(GREY).convert("CMYK"), "JPEG"),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"),
        rotated(),
    ],
    ids=lambda data: str(len(data)),
)
def test_every_kind_of_image_becomes_upright_rgb(data):
    decoded = np.asarray(images.decode(data, "crop"))
    np.testing.assert_allclose(decoded, np.dstack([GREY] * 3), atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_a_cut_off_image_is_named(format):
    noise = np.random.default_rng(0).integers(255, size=(64, 32, 3), dtype=np.uint8)
    with pytest.raises(UserError, match=r"crop.img is damaged"):
        images.decode(saved(Image.fromarray(noise), format)[:-400], "crop.img")


@pytest.mark.parametrize("side", [8_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(UserError, match="more than 50,000,000 pixels"):
        images.decode(
            png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], "big.png"
        )
