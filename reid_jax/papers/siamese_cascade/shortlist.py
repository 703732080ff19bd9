"""The cascade's first level: cluster the gallery, and search only the clusters nearest a probe."""

import warnings

import numpy as np

from reid_jax.matching.distances import Euclidean, nearest

ELBOW_POINTS = 12
MAX_ELBOW_CLUSTERS = 500


class Shortlist:
    def __init__(self, descriptors: np.ndarray, clusters: int, seed: int = 0) -> None:
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        with warnings.catch_warnings():  # Duplicates can leave clusters empty, which is harmless.
            warnings.simplefilter("ignore", ConvergenceWarning)
            means = KMeans(min(clusters, len(descriptors)), random_state=seed).fit(descriptors)
        used, self.cluster_of = np.unique(means.labels_, return_inverse=True)
        self.clusters, self.error = len(used), float(means.inertia_)
        self._centres = Euclidean(means.cluster_centers_[used])

    def nearest_clusters(self, probes: np.ndarray, count: int) -> np.ndarray:
        return nearest(self._centres.squared(probes), min(count, self.clusters))

    def __call__(self, probes: np.ndarray, searched: int) -> np.ndarray:
        """Mark [probes, gallery] where the gallery item is in one of the nearest clusters."""
        chosen = np.zeros((len(probes), self.clusters), bool)
        np.put_along_axis(chosen, self.nearest_clusters(probes, searched), True, axis=1)
        return chosen[:, self.cluster_of]

    def recall_curve(
        self, probes: np.ndarray, matches: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For 1, 2, ... clusters searched: the share of the gallery and the recall, in percent.

        `matches` holds each probe's true gallery rows, of which a shortlist must keep one.
        """
        order = self.nearest_clusters(probes, self.clusters)
        share = np.bincount(self.cluster_of)[order].mean(0).cumsum() / len(self.cluster_of)
        needed = [
            place[self.cluster_of[rows]].min() for place, rows in zip(order.argsort(1), matches)
        ]
        return 100 * share, 100 * np.bincount(needed, minlength=self.clusters).cumsum() / len(
            probes
        )


def elbow_curve(descriptors: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return numbers of clusters, and the clustering error at each."""
    largest = min(len(descriptors), MAX_ELBOW_CLUSTERS)
    counts = np.unique((np.linspace(1, largest**0.5, ELBOW_POINTS) ** 2).round().astype(int))
    return counts, np.array([Shortlist(descriptors, count, seed).error for count in counts])


def knee(counts: np.ndarray, errors: np.ndarray) -> int:
    """Return the count at which the curve sags farthest below the line between its ends."""
    return int(counts[np.argmax(np.interp(counts, counts[[0, -1]], errors[[0, -1]]) - errors)])
