import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from reid_jax import Run, UserError, from_bgr
from reid_jax.data import images

GREY = np.repeat(np.array([[20], [200]], np.uint8), 16, axis=0).repeat(16, axis=1)  # Dark on top.
NOISE = np.random.default_rng(0).integers(255, size=(32, 16, 3), dtype=np.uint8)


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
        *(saved(Image.fromarray(GREY.astype(np.uint16) << bits), "PNG") for bits in (0, 2, 4, 6)),
        *(saved(Image.fromarray(GREY.astype(kind)), "TIFF") for kind in (np.int32, np.float32)),
        saved(Image.fromarray(GREY / np.float32(255)), "TIFF"),
        saved(Image.fromarray(GREY), "AVIF", quality=100),
        saved(Image.fromarray(GREY), "JPEG2000"),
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_once_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(NOISE), "PNG", exif=exif)
    twice = images.as_seen(images.decode(data, "crop"), "crop")
    np.testing.assert_array_equal(twice, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_wrongly_typed_exif_tag_does_not_stop_the_turn():
    orientation, text_as_resolution = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, text_as_resolution))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    data = saved(Image.fromarray(GREY).rotate(90, expand=True), "JPEG", exif=exif)
    np.testing.assert_allclose(np.asarray(images.decode(data, "crop"))[..., 0], GREY, atol=2)


@pytest.mark.parametrize("mode", ["1", "PA", "RGBa", "RGBX", "YCbCr", "HSV", "I;16B", "F"])
def test_a_pil_image_of_any_mode_is_seen(mode):
    source = Image.fromarray(np.where(GREY > 100, 255, 0).astype(np.uint8))
    between = {"RGBa": "RGBA", "I;16B": "I"}.get(mode, "RGB")
    seen = images.as_seen(source.convert(between).convert(mode), "crop")
    np.testing.assert_allclose(seen, source.convert("RGB"), atol=1)


def cut_out():
    """Return a crop with a clear margin and a half-clear row, and what a viewer sees of it."""
    alpha = np.pad(np.full((24, 8), 255), 4)
    alpha[10] = 51
    seen = NOISE * (alpha / 255)[..., None] + 128 * (1 - alpha / 255)[..., None]
    return Image.fromarray(np.dstack([NOISE, alpha]).astype(np.uint8)), seen


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_what_is_transparent_is_seen_as_grey(format):
    image, seen = cut_out()
    decoded = images.decode(saved(image, format, lossless=True, exact=True), "crop")
    np.testing.assert_allclose(decoded, seen, atol=1)


@pytest.mark.parametrize(("mode", "format", "key"), [("P", "GIF", 20), ("RGB", "PNG", (20,) * 3)])
def test_a_transparent_colour_is_seen_as_grey(mode, format, key):
    data = saved(Image.fromarray(GREY).convert(mode), format, transparency=key, optimize=False)
    assert np.unique(images.decode(data, "crop")).tolist() == [128, 200]


def test_every_route_to_the_model_sees_the_same_pixels(run, tmp_path):
    image = cut_out()[0]
    image.save(tmp_path / "crop.png")
    rgb = np.asarray(images.decode((tmp_path / "crop.png").read_bytes(), "crop"))
    model = Run.load(run)
    *same, swapped = model.embed(
        [tmp_path / "crop.png", image, rgb, from_bgr(rgb[..., ::-1]), rgb[..., ::-1]]
    )
    assert (same == same[0]).all() and (swapped != same[0]).any()
    with pytest.raises(UserError, match=r"pictures\[1\] is 0×25 pixels"):
        model.embed([image, image.crop((5, 5, 5, 30))])


@pytest.mark.parametrize("values", [GREY - np.float32(100), GREY * np.float32("nan"), GREY * 1e4])
def test_values_of_no_usual_depth_are_named(values):
    with pytest.raises(UserError, match=r"crop.tif has values from .* no usual depth"):
        images.decode(saved(Image.fromarray(values.astype(np.float32)), "TIFF"), "crop.tif")


def test_twelve_bits_of_colour_in_sixteen_are_not_read_as_black():
    def png(bits):
        return cv2.imencode(".png", NOISE[..., ::-1].astype(np.uint16) << bits - 8)[1].tobytes()

    np.testing.assert_array_equal(images.decode(png(16), "crop"), NOISE)
    with pytest.raises(UserError, match="low bits of 16-bit colour"):
        images.decode(png(12), "crop")


BODY = GREY > 100


@pytest.mark.parametrize(
    ("mask", "format"),
    [
        (BODY, "PNG"),
        (BODY.astype(np.uint8), "PNG"),
        (BODY.astype(np.uint16), "PNG"),
        (BODY * (NOISE[..., 0] % 19 + 1), "PNG"),  # Numbered parts of a body.
        (BODY * np.uint8(255), "JPEG"),
        (np.dstack([NOISE, BODY * np.uint8(255)]), "PNG"),
    ],
)
def test_a_mask_marks_the_foreground_however_it_is_stored(mask, format):
    decoded = images.decode_mask(saved(Image.fromarray(mask), format), "mask")
    np.testing.assert_array_equal(decoded, 255 * BODY)


def test_deep_grey_keeps_its_transparency_and_odd_floats_are_refused():
    grey = Image.fromarray(np.array([[0, 65535, 7]], np.uint16))
    seen = images.decode(images.encode(grey, "PNG", transparency=7), "deep.png")
    assert np.asarray(seen)[0, :, 0].tolist() == [0, 255, 128]
    with pytest.raises(UserError, match="no usual depth"):
        images.as_seen(Image.fromarray(np.array([[0, 2.5]], np.float32)), "floats.tif")
