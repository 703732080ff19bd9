"""Augmentations as other tools have them. Each changes one image of floats from 0 to 1."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

ATTEMPTS = 32  # At a rectangle that fits. About four in five do.


def pad_crop(key: Array, image: Array, pixels: int = 10) -> Array:
    """Pad each side with black, and crop back to size at a random place."""
    top, left = random.randint(key, (2,), 0, 2 * pixels + 1)
    padded = jnp.pad(image, [(pixels, pixels), (pixels, pixels), (0, 0)])
    return lax.dynamic_slice(padded, (top, left, 0), image.shape)


def random_erasing(
    key: Array,
    image: Array,
    chance: float = 0.5,
    area: Sequence[float] = (0.02, 0.4),
    fill: float | Sequence[float] = 0.45,
    noise: float = 0.0,
    log_aspect: bool = False,
) -> Array:
    """Cover a rectangle with a colour, plus Gaussian noise (Zhong et al., arXiv:1708.04896).

    Its height over its width is drawn evenly from 0.3 to 1 / 0.3; or its logarithm is.
    """
    size = np.array(image.shape[:2])
    shape_key, place_key, chance_key, noise_key = random.split(key, 4)
    share, slant = random.uniform(shape_key, (2, ATTEMPTS))
    covered = (area[0] + share * (area[1] - area[0])) * size.prod()
    aspect = 0.3 ** (2 * slant - 1) if log_aspect else 0.3 + slant * (1 / 0.3 - 0.3)
    sides = jnp.round(jnp.sqrt(jnp.stack([covered * aspect, covered / aspect], 1))).astype(int)
    fits = (sides < size).all(1)
    side = sides[fits.argmax()] * (fits.any() & random.bernoulli(chance_key, float(chance)))
    corner = random.randint(place_key, (2,), 0, size - side + 1)
    y, x = np.arange(size[0])[:, None] - corner[0], np.arange(size[1]) - corner[1]
    inside = (y >= 0) & (y < side[0]) & (x >= 0) & (x < side[1])
    cover = jnp.array(fill) + (noise and noise * random.normal(noise_key, image.shape))
    return jnp.where(inside[..., None], cover, image)


TRANSFORMS: dict[str, Callable[..., Array]] = {
    "pad_crop": pad_crop,
    "random_erasing": random_erasing,
}
