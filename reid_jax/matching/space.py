"""The space in which a refined gallery is searched: centred, whitened, and of unit length."""

from typing import NamedTuple, Self

import numpy as np

from reid_jax.features import unit_length
from reid_jax.matching.distances import blocks, squared_lengths

# A constant extra coordinate, in root-mean-square radii. Without it a crop near the centre, as in
# a gallery that one person fills, would point in an arbitrary direction.
HEIGHT = 0.5
CHANCE_SAMPLES = 300


class Space(NamedTuple):
    centre: np.ndarray
    axes: np.ndarray  # [width, axes], orthonormal. No more of them than there are crops.
    gains: np.ndarray  # What each axis is scaled by. Other directions stay as they are.
    height: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, whitening: tuple[np.ndarray, ...] = ()) -> Self:
        """Fit the centre and the height to a gallery. `whitening` is the axes and their gains."""
        centre = features.mean(0, dtype=np.float64).astype(features.dtype)
        axes, gains = whitening or (np.zeros((len(centre), 0), "f4"), np.zeros(0, "f4"))
        flat = cls(centre, axes, gains, np.zeros((), "f4"))._raised(features)
        radius = np.sqrt(squared_lengths(flat).mean(dtype=float)) or np.linalg.norm(centre) or 1
        return cls(centre, axes, gains, np.array(HEIGHT * radius, "f4"))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return float32 [crops, width + 1]."""
        raised = self._raised(features)
        raised /= np.sqrt(squared_lengths(raised))[:, None]  # The height keeps it above 0.
        return raised

    def _raised(self, features: np.ndarray) -> np.ndarray:
        raised = np.empty((len(features), len(self.centre) + 1), np.float32)
        raised[:, -1] = self.height
        for block in blocks(len(features), len(self.centre)):
            centred = (features[block] - self.centre).astype(np.float32, copy=False)
            raised[block, :-1] = centred + (centred @ self.axes * (self.gains - 1)) @ self.axes.T
        return raised


def principal_axes(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of the scatter left.T @ right.

    With fewer crops than columns, it works within their span, and never forms [width, width].
    """
    if len(left) >= left.shape[1]:
        values, axes = np.linalg.eigh((left.T @ right).astype(float))
        return np.maximum(values, 0), axes.astype(np.float32)
    span = np.linalg.qr(left.T)[0]
    values, axes = principal_axes(left @ span, right @ span)
    return values, span @ axes


def leading_coordinates(features: np.ndarray, count: int) -> np.ndarray:
    """Return float32 coordinates along the `count` axes on which the features spread most."""
    centred = (features - features.mean(0, dtype=np.float64).astype(features.dtype)).astype("f4")
    return centred @ principal_axes(centred, centred)[1][:, -count:]


def chance_similarity(vectors: np.ndarray) -> float:
    """Return how near a crop's nearest would be if the gallery had its spread, but no partners.

    Shuffling each principal coordinate on its own keeps the spread, and breaks up the people.
    """
    rng, mean = np.random.default_rng(0), vectors.mean(0)
    centred = vectors - mean
    coordinates = principal_axes(centred, centred)[1].T @ centred.T
    nearest = []
    for _ in range(np.clip(CHANCE_SAMPLES // len(vectors), 1, 8)):
        rng.permuted(coordinates, axis=1, out=coordinates)
        offset = np.full(len(vectors), np.linalg.norm(mean))
        shuffled = unit_length(np.vstack([coordinates, offset]).T)
        similarity = shuffled[:CHANCE_SAMPLES] @ shuffled.T
        np.fill_diagonal(similarity, -1)
        nearest.append(similarity.max(1))
    return float(np.median(nearest))
