"""An inverted index over one camera's crops, built by FAISS, for galleries too large to scan."""

import numpy as np

from reid_jax.errors import import_extra
from reid_jax.labels import groups

CROPS_PER_CELL = 100


class InvertedFile:
    """K-means cells. Any method can rank their centres, so the index suits learned ones too."""

    def __init__(self, features: np.ndarray) -> None:
        faiss = import_extra("faiss", "faiss")
        features = np.ascontiguousarray(features, np.float32)
        count = max(1, len(features) // CROPS_PER_CELL)
        sampling = {"min_points_per_centroid": 1, "max_points_per_centroid": 32}
        means = faiss.Kmeans(features.shape[1], count, niter=8, seed=0, **sampling)
        means.train(features)
        self.centres = means.centroids
        self._members = groups(means.index.search(features, 1)[1][:, 0], count)
        self._sizes = np.array([len(members) for members in self._members])

    def candidates(self, distances: np.ndarray, count: int) -> np.ndarray:
        """Return, in order, the rows of the nearest cells that together hold `count` or more."""
        order = np.argsort(distances)
        enough = np.searchsorted(self._sizes[order].cumsum(), count) + 1
        return np.sort(np.concatenate([self._members[cell] for cell in order[:enough]]))
