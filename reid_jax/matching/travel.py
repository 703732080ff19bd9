"""Travel times between cameras, learned from the training people."""

import collections
import itertools
from collections.abc import Callable

import numpy as np

from reid_jax.features import Crops
from reid_jax.labels import codes, groups, natural_order

WEIGHT = 0.05  # Similarity for each nat of evidence.
UNUSUAL = 0.1  # The share of people assumed to take any time at all. It bounds the penalty.
MAX_SIGHTINGS = 64  # Of one person in one camera; more would add only pairs that look alike.


class TravelTimes:
    """For each ordered pair of cameras, how much likelier a gap is for one person than for two."""

    def __init__(self, train: Crops) -> None:
        assert train.time is not None
        train = train[np.isfinite(train.time)]
        assert train.time is not None
        gaps: dict[tuple[str, str], list[np.ndarray]] = collections.defaultdict(list)
        for rows in groups(codes(train.people)):
            seen = _times_by_camera(train.camera[rows], train.time[rows], MAX_SIGHTINGS)
            for (a, leaving), (b, arriving) in itertools.product(seen.items(), repeat=2):
                gap = arriving - leaving[:, None]
                gap = gap[~np.eye(len(gap), dtype=bool)] if a == b else gap.ravel()
                if len(gap):
                    gaps[a, b].append(gap)
        everyone = _times_by_camera(train.camera, train.time, len(train))
        self._tables = {
            (a, b): _table(by_person, everyone[a], everyone[b])
            for (a, b), by_person in gaps.items()
        }

    @property
    def cameras(self) -> set[str]:
        """Those for which any travel time is known."""
        return {start for start, _ in self._tables}

    def knows(self, views: Crops) -> bool:
        """Say whether any view's time and camera give evidence."""
        return views.time is not None and not self.cameras.isdisjoint(
            views.camera[np.isfinite(views.time)].tolist()
        )

    def between(self, crops: Crops) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Return the extra similarity of rows [n] to others [n, k], which share one camera."""
        assert crops.time is not None
        time, names, camera = crops.time, natural_order(crops.camera), codes(crops.camera)

        def bonus(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
            gaps, end = time[others] - time[rows, None], crops.camera[others[0, 0]]
            evidence = np.empty(gaps.shape, np.float32)
            for start, own in zip(names, groups(camera[rows])):
                evidence[own] = self.evidence(start, end, gaps[own])
            return WEIGHT * evidence

        return bonus

    def bonus(self, views: Crops, camera: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the extra similarity of timed views to crops with those cameras and times."""
        assert views.time is not None
        evidence = np.zeros((len(views), len(time)), np.float32)
        for end in self.cameras:
            columns = np.flatnonzero(camera == end)
            for start in set(views.camera.tolist()):
                own = np.flatnonzero(views.camera == start)[:, None]
                evidence[own, columns] = self.evidence(start, end, time[columns] - views.time[own])
        # On a binary grid, sums of bonuses are exact in any order.
        return np.round(evidence * (WEIGHT * 2**18)) / 2**18

    def evidence(self, start: str, end: str, gaps: np.ndarray) -> np.ndarray:
        """Return log-likelihood ratios: 0 for an unknown time, or a pair that nobody walked."""
        if (start, end) not in self._tables:
            return np.zeros(gaps.shape, np.float32)
        edges, ratios = self._tables[start, end]
        return ratios[np.searchsorted(edges, gaps)] * np.isfinite(gaps)


def with_times(crops: Crops) -> Crops:
    """Return anonymous crops with a time column, so that joining them drops no known time."""
    time = np.full(len(crops), np.nan) if crops.time is None else crops.time
    return Crops(crops.features, crops.camera, time=time)


def _times_by_camera(camera: np.ndarray, time: np.ndarray, most: int) -> dict[str, np.ndarray]:
    times = {name: np.sort(time[camera == name]) for name in set(camera.tolist())}
    return {name: own[:: -(-len(own) // most)] for name, own in times.items()}


def _table(
    by_person: list[np.ndarray], leaving: np.ndarray, arriving: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of equally full bins of the gap, and each bin's evidence."""
    people, gaps = len(by_person), np.concatenate(by_person)
    edges = np.unique(np.quantile(gaps, np.linspace(0, 1, int(4 * people**0.5))))
    # Each person counts once, however many crops they have.
    weights = np.concatenate([np.full(len(own), 1 / len(own) / people) for own in by_person])
    same = np.bincount(np.searchsorted(edges, gaps), weights, len(edges) + 1)
    below = np.searchsorted(arriving, leaving + edges[:, None], "right").mean(1) / len(arriving)
    anyone = np.maximum(np.diff(below, prepend=0, append=1), 1 / (len(leaving) * len(arriving)))
    trust = (1 - UNUSUAL) * people / (people + 5)
    return edges, np.log(1 - trust + trust * same / anyone).astype(np.float32)
