"""A trained Siamese network: encode a gallery once, then score probes against it."""

from typing import Any

import jax
import numpy as np
from jax import Array

from reid_jax.models.siamese import SiameseNetwork
from reid_jax.retrieval.batches import padded_batches
from reid_jax.workdir.model_files import StoredModel


@jax.jit
def _encode(variables: Any, pixels: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return SiameseNetwork().apply(variables, pixels / 255, method="encode")


@jax.jit
def _compare(variables: Any, probe: Array, gallery: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return SiameseNetwork().apply(variables, probe[None], gallery, method="compare")[0]


class Siamese:
    """With `mirror`, a pair's score is the mean of itself and of both images mirrored."""

    def __init__(self, stored: StoredModel) -> None:
        self.variables, self.mirror = (
            jax.device_put(stored.variables),
            stored.architecture["mirror"],
        )

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Encode [images, 156, 60, 3], whose values run from 0 to 255, as [images, sides, ...]."""
        sides = np.stack([pixels, pixels[:, :, ::-1]] if self.mirror else [pixels], axis=1)
        batches = padded_batches(sides.reshape(-1, *pixels.shape[1:]), (2, 16))
        maps = np.concatenate([_encode(self.variables, b.astype(np.float32)) for b in batches])
        return maps.reshape(-1, sides.shape[1], *maps.shape[1:])[: len(pixels)]

    def similarity(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Score every pair of encoded images, [probes, gallery]."""
        total = np.zeros((len(probes), len(gallery)), np.float32)
        for side in range(gallery.shape[1]):
            batches = jax.device_put(list(padded_batches(gallery[:, side], (8, 32, 256))))
            for row, probe in zip(total, probes[:, side]):
                row += np.hstack([_compare(self.variables, probe, b) for b in batches])[: len(row)]
        return total / gallery.shape[1]
