"""Travel times between cameras, learned from the training people."""

import collections
import itertools

import numpy as np

from reid_jax.features import Crops
from reid_jax.labels import codes, groups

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

    def evidence(self, start: str, end: str, gaps: np.ndarray) -> np.ndarray:
        """Return log-likelihood ratios: 0 for an unknown time, or a pair that nobody walked."""
        if (start, end) not in self._tables:
            return np.zeros(gaps.shape, np.float32)
        edges, ratios = self._tables[start, end]
        return ratios[np.searchsorted(edges, gaps)] * np.isfinite(gaps)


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
