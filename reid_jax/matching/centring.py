"""What each camera adds to every feature that it gives, found without labels.

A camera's mean is its own mark only if many people make it up. Else it is the look of the few who
stood there, as it is where a "camera" is really one person's folder.
"""

from typing import NamedTuple, Self

import numpy as np

from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes, groups, natural_order
from reid_jax.matching.distances import blocks, squared_lengths
from reid_jax.matching.links import margins
from reid_jax.matching.space import Space, chance_similarity, principal_axes

SAMPLE = 2_000  # Crops that show the spread within cameras. A camera is judged on a quarter of it.
PEOPLE = (15, 40)  # Over this range of people in a camera, its mean comes to count.
NOISE = 0.5  # Look-alikes count as one person, so the noise in a mean is less than it seems.
# Means that hold more of the spread than this are as large as people's. They count only if, with
# them taken off, crops have partners in other cameras, by this margin.
LARGE, PARTNERS = 0.25, 0.3
RIDGE = 0.1  # In mean eigenvalues.


class Centring(NamedTuple):
    cameras: np.ndarray
    offsets: np.ndarray  # [cameras, width]
    # A linear discriminant, which tells the camera from a feature.
    weights: np.ndarray  # [cameras, width]
    biases: np.ndarray

    @classmethod
    def none(cls, width: int) -> Self:
        nothing = np.zeros((0, width), np.float32)
        return cls(np.zeros(0, str), nothing, nothing, np.zeros(0))

    @classmethod
    def of(cls, gallery: Crops) -> Self:
        features, names = gallery.features, natural_order(gallery.camera)
        names = names[names != UNKNOWN]
        rows = groups(codes(gallery.camera, names), len(names))
        if sum(len(own) > PEOPLE[0] for own in rows) < 2:
            return cls.none(features.shape[1])
        means = np.array([features[own].mean(0, dtype=float) for own in rows])
        sample = _spaced(np.concatenate(rows), SAMPLE)
        camera = codes(gallery.camera[sample], names)
        residuals = (features[sample] - means[camera]).astype(np.float32)
        space, spread = Space.of(residuals), squared_lengths(residuals).mean(dtype=float)
        if not spread:
            return cls.none(features.shape[1])
        chance = chance_similarity(space(residuals))

        def centred(own: np.ndarray, most: int) -> np.ndarray:
            own = _spaced(own, most)
            return space(features[own] - means[codes(gallery.camera[own], names)])

        people = np.array([_people(centred(own, SAMPLE // 4), chance) for own in rows])
        if np.count_nonzero(trust := np.interp(people, PEOPLE, (0, 1))) < 2:
            return cls.none(features.shape[1])
        centre = np.average(means, 0, trust * people)
        size = squared_lengths(means - centre)
        if np.average(size / (size + spread), weights=trust) > LARGE:
            asking, everyone = _spaced(sample, SAMPLE // 8), np.concatenate(rows)
            similarity = centred(asking, SAMPLE) @ centred(everyone, len(everyone)).T
            similarity[gallery.camera[asking, None] == gallery.camera[everyone]] = -1
            if np.maximum(margins(similarity.max(1), chance), 0).mean() < PARTNERS:
                return cls.none(features.shape[1])
        # James and Stein's shrinkage, by the share of each offset that chance would explain.
        trust *= np.maximum(1 - NOISE * spread / people / np.maximum(size, 1e-30), 0)
        offsets = (trust[:, None] * (means - centre)).astype(np.float32)
        weights = _discriminant(residuals, offsets)
        biases = -np.einsum("cd,cd->c", weights, centre + offsets / 2)
        return cls(names, offsets, weights, biases)

    def grown(self, gallery: Crops, old: np.ndarray) -> Self:
        """Find the offsets of cameras whose crops are mostly not `old`. Other crops stay put."""
        fresh = self.of(gallery)
        if not fresh.offsets.any():
            return self
        camera, count = codes(gallery.camera, fresh.cameras) + 1, len(fresh.cameras) + 1
        settled = (2 * np.bincount(camera[old], None, count) > np.bincount(camera, None, count))[1:]
        if settled.all() or not settled.any():
            return self
        # The last row serves a camera that had no offset.
        earlier = np.vstack([self.offsets, 0 * fresh.offsets[:1]])[
            codes(fresh.cameras, self.cameras)
        ]
        moved = fresh.offsets + (earlier - fresh.offsets)[settled].mean(0)
        return fresh._replace(offsets=np.where(settled[:, None], earlier, moved))

    def __call__(self, crops: Crops) -> np.ndarray:
        """Return the features less their cameras' offsets.

        A crop from any other camera, or an unknown one, loses those of the cameras it looks like.
        """
        if not self.offsets.any():
            return crops.features
        camera = codes(crops.camera, self.cameras)
        offsets, unknown = self.offsets[camera], np.flatnonzero(camera < 0)
        for block in blocks(len(unknown), len(self.cameras) + offsets.shape[1]):
            scores = crops.features[unknown[block]].astype(float) @ self.weights.T + self.biases
            odds = np.exp(scores - scores.max(1, keepdims=True))
            offsets[unknown[block]] = odds / odds.sum(1, keepdims=True) @ self.offsets
        return crops.features - offsets


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: -(-len(rows) // most)]


def _people(vectors: np.ndarray, chance: float) -> float:
    """Return how many independent crops these are worth: those nearer than chance count as one."""
    return len(vectors) ** 2 / max(int((vectors @ vectors.T > chance).sum()), len(vectors))


def _discriminant(residuals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the offsets over the covariance within cameras."""
    values, axes = principal_axes(residuals, residuals)
    values /= len(residuals)
    ridge = RIDGE * values.sum() / residuals.shape[1]
    along = offsets @ axes
    return ((offsets - (along * (values / (values + ridge))) @ axes.T) / ridge).astype(np.float32)
