"""Resizing and augmentation, which run on the device inside the compiled step."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, random

from reid_jax import components
from reid_jax.components import Component, Part
from reid_jax.data.images import Size
from reid_jax.data.transforms import TRANSFORMS
from reid_jax.errors import check_range


@dataclass(frozen=True)
class Augmentation:
    flip: float = 0.5  # The chance of a mirror image.
    crop: float = 1.0  # The share of each side that a random crop keeps.
    shift: float = 0.0  # Pad and crop: the largest shift, as a share of the height.
    zoom: float = 0.0  # The largest relative change of scale.
    colour: float = 0.0  # The largest relative change of brightness and of contrast.
    erase: float = 0.0  # The chance of random erasing (Zhong et al., arXiv:1708.04896).
    transforms: tuple[Component, ...] = ()  # More, in order after those: `pad_crop`, and others.

    def __post_init__(self) -> None:
        shares = dict.fromkeys(("flip", "shift", "colour", "erase"), (0, 1))
        check_range("augment", self, crop=(0.1, 1), zoom=(0, 0.9), **shares)
        self.parts()

    def parts(self) -> list[Part]:
        return [components.find("augment.transforms", each, TRANSFORMS) for each in self.transforms]


def resize(images: Array, size: Size) -> Array:
    """Return uint8 [batch, height, width, 3] as floats from 0 to 1, at another size."""
    return images / 255 if images.shape[1:3] == size else bilinear(images / 255, size)


@functools.partial(jax.jit, static_argnums=1)  # The ONNX export knows it by this name.
def bilinear(images: Array, size: Size) -> Array:
    return jax.image.resize(images, (images.shape[0], *size, 3), "bilinear")


def augment(key: Array, images: Array, size: Size, settings: Augmentation) -> Array:
    """Do as `resize` does, with a fresh random change to each image."""

    def one(key: Array, image: Array) -> Array:
        flip, place, tone, erase = random.split(key, 4)
        image = jnp.where(random.bernoulli(flip, float(settings.flip)), image[:, ::-1], image) / 255
        if settings.colour:
            brightness, contrast = 1 + settings.colour * random.uniform(tone, (2,), minval=-1)
            image = jnp.clip(brightness * (image.mean() + contrast * (image - image.mean())), 0, 1)
        image = _place(place, image, size, settings)
        image = _erase(erase, image, settings.erase) if settings.erase else image
        for index, transform in enumerate(settings.parts()):
            image = transform(random.fold_in(erase, 2**20 + index), image)
        return image

    return jax.vmap(one)(random.split(key, len(images)), images)


def _place(key: Array, image: Array, size: Size, settings: Augmentation) -> Array:
    """Resize, crop, zoom and shift in one resampling. What lies outside the image is black."""
    if (settings.crop, settings.zoom, settings.shift) == (1, 0, 0):
        return jax.image.resize(image, (*size, 3), "bilinear")
    draws = random.uniform(key, (5,), minval=-1)
    target = jnp.array(size, jnp.float32)
    extent = target / settings.crop * (1 + settings.zoom * draws[4])
    slack = (target / settings.crop - target) / 2
    # Whole pixels, since a fractional shift would blur an image that is not resized.
    corner = jnp.round(
        (target - extent) / 2 + slack * draws[:2] + settings.shift * size[0] * draws[2:4]
    )
    scale = extent / jnp.array(image.shape[:2])
    return jax.image.scale_and_translate(image, (*size, 3), (0, 1), scale, corner, "linear")


def _erase(key: Array, image: Array, chance: float) -> Array:
    height, width, _ = image.shape
    happens, area, aspect, top, left = random.uniform(key, (5,))
    area = (0.02 + 0.38 * area) * height * width
    aspect = 0.3 ** (2 * aspect - 1)
    tall = jnp.minimum(jnp.sqrt(area * aspect), height)
    wide = jnp.minimum(jnp.sqrt(area / aspect), width)
    y = jnp.arange(height)[:, None, None] - top * (height - tall)
    x = jnp.arange(width)[:, None] - left * (width - wide)
    inside = (y >= 0) & (y < tall) & (x >= 0) & (x < wide)
    return jnp.where(inside & (happens < chance), 0.45, image)
