"""A trained Siamese network: encode a gallery once, then score probes against it."""

import functools
from typing import Any

import jax
import numpy as np

from reid_jax.models.siamese import SiameseNetwork
from reid_jax.retrieval.batches import padded_batches
from reid_jax.workdir.model_files import StoredModel


@functools.partial(jax.jit, static_argnums=0)
def _apply(method: str, variables: Any, *inputs: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return SiameseNetwork().apply(variables, *inputs, method=method)


class Siamese:
    def __init__(self, stored: StoredModel) -> None:
        self.variables = jax.device_put(stored.variables)

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Encode [images, 156, 60, 3], whose values run from 0 to 255."""
        batches = (part.astype(np.float32) / 255 for part in padded_batches(pixels, (1, 16)))
        return np.concatenate([_apply("encode", self.variables, b) for b in batches])[: len(pixels)]

    def similarity(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Score every pair of encoded images, [probes, gallery]."""
        batches = [jax.device_put(part) for part in padded_batches(gallery, (8, 32, 256))]
        rows = [
            np.hstack([_apply("compare", self.variables, probe[None], part) for part in batches])
            for probe in probes
        ]
        return np.vstack(rows)[:, : len(gallery)]
