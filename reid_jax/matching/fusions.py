"""Fusions: from several views of a person to one distance for each gallery crop.

A fusion works in three steps, so that each piece of work is done as seldom as it can be:

    fusion = Mean(gallery)              # once
    fuse = fusion.compare(views, rows)  # once for some views and some gallery rows
    distances = fuse(sets, searched)    # for any number of sets of those views

It is given features, cameras and times, and never a test label.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from reid_jax.features import Crops, Rows, unit_length
from reid_jax.labels import codes, groups, natural_order
from reid_jax.matching.distances import Euclidean, products, root, squared_lengths

# A GRU keeps this many copies of the gallery, or more while they fit in this many bytes.
KEPT_GALLERIES, KEPT_BYTES = 8, 1 << 28

# From `sets` [n, k], which index the views, to distances [n, rows]. `searched` [n, cameras] marks
# the gallery's cameras, in natural order, that each set searches; None is all of the rows.
Fuse = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class Fusion(Protocol):
    def compare(self, views: Crops, rows: Rows) -> Fuse: ...


# A learned fusion: from each step's views [n, features] to the fused features after that step.
Steps = Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]


def average_rows(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Return values[sets].mean(1) without the three-dimensional array."""
    total = values[sets[:, 0]]
    for column in sets.T[1:]:
        total += values[column]
    if sets.shape[1] > 1:
        total *= 1 / sets.shape[1]
    return total


class Score:
    """The mean of the views' distances."""

    def __init__(self, gallery: Crops) -> None:
        self.euclidean = Euclidean(gallery.features)

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        distances = self.euclidean(views.features, rows)
        return lambda sets, searched: average_rows(distances, sets)


class FirstView(Score):
    """No fusion: the query alone."""

    view = 0

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        distances = self.euclidean(views.features, rows)
        return lambda sets, searched: distances[sets[:, self.view]]


class LastView(FirstView):
    """No fusion: the view that was confirmed last."""

    view = -1


class Mean(Score):
    """The distance from the mean of the views."""

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        squared = self.euclidean.squared(views.features, rows)

        def fuse(sets: np.ndarray, searched: np.ndarray | None) -> np.ndarray:
            # It is the views' mean squared distance less their variance, so needs no new product.
            members = views.features[sets]
            variance = squared_lengths(members - members.mean(1, keepdims=True)).mean(1)
            fused = average_rows(squared, sets)
            fused -= variance[:, None].astype(np.float32)
            return root(fused)

        return fuse


class UnitMean(Mean):
    """The same, with every feature first made unit length."""

    def __init__(self, gallery: Crops) -> None:
        super().__init__(gallery.with_features(unit_length(gallery.features)))

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        return super().compare(views.with_features(unit_length(views.features)), rows)


class Cosine:
    """One less the cosine to the mean of the views, for features of unit length."""

    def __init__(self, gallery: Crops) -> None:
        self.vectors = gallery.features

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        def fuse(sets: np.ndarray, searched: np.ndarray | None) -> np.ndarray:
            # Summed in float64, so that the order of the views moves nothing.
            fused = unit_length(views.features[sets].sum(1, dtype=np.float64)).astype(np.float32)
            distances = products(-fused, vectors, among)
            distances += 1
            return distances

        # Many views come in many sets, and then the rows are gathered once.
        vectors, among = (
            (self.vectors[rows], slice(None)) if len(views) > 8 else (self.vectors, rows)
        )
        return fuse


class Max(Score):
    """The distance from the element-wise maximum of the views."""

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        return lambda sets, searched: self.euclidean(views.features[sets].max(1), rows)


class MaxProbability(Score):
    """Each crop takes the distance of the view whose softmax over the gallery favours it most."""

    def __init__(self, gallery: Crops) -> None:
        super().__init__(gallery)
        self.camera, self.cameras = codes(gallery.camera), len(natural_order(gallery.camera))

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        distances = self.euclidean(views.features, rows)
        by_camera = groups(self.camera[rows], self.cameras)
        log_sums = np.column_stack([_log_sum_exp(-distances[:, part]) for part in by_camera])

        def fuse(sets: np.ndarray, searched: np.ndarray | None) -> np.ndarray:
            sums = log_sums[sets]
            sums = sums if searched is None else np.where(searched[:, None], sums, -np.inf)
            normalisers = np.logaddexp.reduce(sums, axis=-1).astype(np.float32).T[..., None]
            fused = distances[sets[:, 0]]
            best = fused + normalisers[0]
            for column, normaliser in zip(sets.T[1:], normalisers[1:]):
                own = distances[column]
                surprise = own + normaliser
                # Arithmetic, as a masked copy branches on every element and is far slower.
                better = surprise < best
                fused *= ~better
                fused += np.multiply(own, better, out=own)
                np.minimum(best, surprise, out=best)
            return fused

        return fuse


class Recurrent:
    """The distance between the fused views and each gallery crop repeated as many times."""

    def __init__(self, steps: Steps, gallery: Crops, *, repeat: bool = True) -> None:
        self.steps, self.repeat, self.features = steps, repeat, gallery.features
        self._repeats, self._repeated = steps(itertools.repeat(self.features)), 0
        self._galleries: dict[int, Euclidean] = {}  # By the number of views.
        self._lock = threading.Lock()  # Searches in several threads share a fusion.

    def compare(self, views: Crops, rows: Rows) -> Fuse:
        def fuse(sets: np.ndarray, searched: np.ndarray | None) -> np.ndarray:
            *_, fused = self.steps(views.features[sets.T])
            return self._gallery(sets.shape[1] if self.repeat else 1)(fused, rows)

        return fuse

    def _gallery(self, k: int) -> Euclidean:
        with self._lock:
            if k not in self._galleries:
                if k <= self._repeated:
                    self._repeats, self._repeated = self.steps(itertools.repeat(self.features)), 0
                fused = next(itertools.islice(self._repeats, k - self._repeated - 1, None))
                self._repeated = k
                if len(self._galleries) >= max(KEPT_GALLERIES, KEPT_BYTES // fused.nbytes):
                    del self._galleries[max(self._galleries)]
                self._galleries[k] = Euclidean(fused)
            return self._galleries[k]


def _log_sum_exp(values: np.ndarray) -> np.ndarray:
    if not values.shape[1]:
        return np.full(len(values), -np.inf)
    top = values.max(1, keepdims=True)
    return np.log(np.exp(values - top).sum(1, dtype=np.float64)) + top[:, 0]
