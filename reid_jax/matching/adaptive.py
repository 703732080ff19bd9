"""Adaptive fusion: the gallery is cleaned by its own links, and the views are averaged.

The constants here, in links.py and in travel.py were chosen on held-out training people.
docs/adaptive.md explains the method, and what each part gives.
"""

import itertools

import numpy as np
from scipy import sparse

from reid_jax.features import Crops, Rows, unit_length
from reid_jax.labels import codes, groups, natural_order
from reid_jax.matching.fusions import Fuse, average_rows
from reid_jax.matching.links import link
from reid_jax.matching.travel import TravelTimes

RIDGE = 0.01  # Added before whitening, in mean eigenvalues.
TIME_WEIGHT = 0.06  # Similarity per nat of travel evidence, in units of the features' variance.


class Adaptive:
    """With `local`, a crop is linked within its own camera alone. `timed` adds travel times."""

    def __init__(
        self,
        gallery: Crops,
        train: Crops | None,
        *,
        local: bool = False,
        timed: bool = False,
        whiten: bool = True,
        rounds: int = 4,
    ) -> None:
        self.local, self.travel = local, TravelTimes(train) if timed and train else None
        self.cameras = natural_order(gallery.camera)
        self.camera = codes(gallery.camera, self.cameras)
        self.time = (
            gallery.time if self.travel and gallery.time is not None else np.zeros(len(gallery))
        )
        vectors = _unit(gallery.features)
        # An order from content alone, so that the rows' order breaks no tie and moves no rounding.
        content = np.unique(vectors.view(f"V{vectors[0].nbytes}").ravel(), return_inverse=True)[1]
        self._order = np.lexsort((self.time, content, self.camera))
        vectors = vectors[self._order]

        self.whitening = np.eye(vectors.shape[1], dtype=np.float32)
        if whiten and not local:
            self.whitening = _whitening(*_linked_scatter(vectors, self._link(vectors)))
        elif whiten and train:
            self.whitening = _whitening(*_within_person_scatter(train))
        averaged = vectors = unit_length(vectors @ self.whitening)
        links = self._link(vectors)
        for _ in range(rounds):
            averaged = unit_length(vectors + links @ averaged)
        self.vectors, self.time_scale = averaged[np.argsort(self._order)], _time_scale(vectors)

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        vectors, gallery = unit_length(_unit(views.features) @ self.whitening), self.vectors[rows]
        bonus = self._travel_bonus(views, rows)

        def fuse(sets: np.ndarray, searched: np.ndarray | None) -> np.ndarray:
            # Summed in float64, so that the order of the views moves nothing.
            fused = unit_length(vectors[sets].sum(1, dtype=np.float64)).astype(np.float32)
            distances = -fused @ gallery.T
            distances += 1
            if bonus is not None:
                distances -= average_rows(bonus, sets)
            return distances

        return fuse

    def _link(self, vectors: np.ndarray) -> sparse.csr_array:
        edges = [0, *np.cumsum(np.bincount(self.camera)).tolist()]
        cameras = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        if self.local:
            own = [link(vectors[rows], [slice(0, rows.stop - rows.start)]) for rows in cameras]
            return sparse.block_diag(own, "csr")
        travel, time, scale = self.travel, self.time[self._order], _time_scale(vectors)
        if not travel:
            return link(vectors, cameras)

        def bonus(end: int, near: np.ndarray) -> np.ndarray:
            gaps, names = time[near] - time[:, None], self.cameras
            parts = [travel.evidence(a, names[end], gaps[rows]) for a, rows in zip(names, cameras)]
            return scale * np.concatenate(parts)

        return link(vectors, cameras, bonus)

    def _travel_bonus(self, views: Crops, rows: Rows) -> np.ndarray | None:
        if not self.travel or views.time is None:
            return None
        time = self.time[rows]
        bonus = np.zeros((len(views), len(time)), np.float32)
        for end, columns in zip(self.cameras, groups(self.camera[rows])):
            for start in set(views.camera.tolist()):
                own = np.flatnonzero(views.camera == start)[:, None]
                bonus[own, columns] = self.travel.evidence(
                    start, end, time[columns] - views.time[own]
                )
        # On a binary grid, sums of bonuses are exact in any order.
        return np.round(bonus * (self.time_scale * 2**18)) / 2**18


def _unit(features: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(unit_length(features), np.float32)


def _time_scale(vectors: np.ndarray) -> float:
    """Features that all point one way have close similarities, and must get a small bonus."""
    return TIME_WEIGHT * float(vectors.var(0).sum())


def _linked_scatter(vectors: np.ndarray, links: sparse.csr_array) -> tuple[np.ndarray, float]:
    """Return the scatter of the differences between linked crops, and how much it rests on."""
    links = links + links.T
    differences = links.sum(axis=1)[:, None] * vectors - links @ vectors
    return vectors.T @ differences, min(links.sum(), len(vectors))


def _within_person_scatter(train: Crops) -> tuple[np.ndarray, float]:
    residuals = _unit(train.features)
    for rows in groups(codes(train.people)):
        residuals[rows] -= residuals[rows].mean(0)
    return residuals.T @ residuals, len(train)


def _whitening(scatter: np.ndarray, samples: float) -> np.ndarray:
    """Shrink the directions in which one person varies. Few samples leave it near a rotation."""
    values, directions = np.linalg.eigh(scatter.astype(np.float64))
    ridge = RIDGE + 0.2 * len(values) / max(samples, 1)
    relative = np.maximum(values, 0) / max(values.mean(), 1e-6)
    return (directions / np.sqrt(relative + ridge)).astype(np.float32)
