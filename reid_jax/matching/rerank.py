"""k-reciprocal re-ranking (Zhong et al., arXiv:1701.08398), with sparse matrices throughout."""

import numpy as np
from scipy import sparse

from reid_jax.matching.distances import Euclidean, blocks, nearest, squared_lengths


class Reranker:
    """Gives re-ranked distances for query rows. As published, all queries are in the graph."""

    def __init__(
        self, query: np.ndarray, gallery: np.ndarray, k1: int = 20, k2: int = 6, mix: float = 0.3
    ) -> None:
        self.query, self.mix = query, mix
        points = np.concatenate([query, gallery])
        self.euclidean = Euclidean(points)
        neighbours = np.empty((len(points), min(max(k1 + 1, k2), len(points))), np.int32)
        self.farthest = np.empty(len(points), np.float32)
        for block in blocks(len(points), len(points), at_least=256):
            squared = self.euclidean.squared(points[block])
            self.farthest[block] = np.maximum(squared.max(1), 1e-30)
            # A crop is its own nearest neighbour, even among exact copies of it.
            np.fill_diagonal(squared[:, block], -np.inf)
            neighbours[block] = nearest(squared, neighbours.shape[1])

        weights = _expanded_sets(neighbours, k1)
        row, column = weights.nonzero()
        for block in blocks(len(row), points.shape[1], 1 << 18):
            squared = squared_lengths(points[row[block]] - points[column[block]])
            weights.data[block] = np.exp(-squared / self.farthest[row[block]])
        weights.data /= weights.sum(axis=1)[row]
        local = neighbours[:, :k2]
        weights = _graph(local) @ weights / np.float32(local.shape[1])
        self.of_query, self.of_gallery = weights[: len(query)], weights[len(query) :].T.tocsr()

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        own = self.of_query[rows]
        # One row for each neighbour of each query: the gallery crops that share that neighbour.
        shared = self.of_gallery[own.indices]
        np.minimum(shared.data, np.repeat(own.data, np.diff(shared.indptr)), out=shared.data)
        owners = sparse.csr_array((np.ones_like(own.data), np.arange(own.nnz), own.indptr))
        overlap = (owners @ shared).tocoo()
        distances = self.euclidean.squared(self.query[rows], slice(len(self.query), None))
        distances *= self.mix / self.farthest[rows, None]
        distances += 1 - self.mix
        distances[overlap.coords] -= (1 - self.mix) * overlap.data / (2 - overlap.data)
        return distances


def _graph(neighbours: np.ndarray) -> sparse.csr_array:
    points, count = neighbours.shape
    starts = np.arange(0, neighbours.size + 1, count)
    edges = np.ones(neighbours.size, np.float32), neighbours.flatten(), starts
    return sparse.csr_array(edges, (points, points))


def _expanded_sets(neighbours: np.ndarray, k1: int) -> sparse.csr_array:
    """Join each reciprocal set with those of its members' smaller sets that lie mostly in it."""
    wide, narrow = _graph(neighbours[:, : k1 + 1]), _graph(neighbours[:, : round(k1 / 2) + 1])
    wide, narrow = wide * wide.T, narrow * narrow.T
    overlap = (wide @ narrow.T) * wide
    overlap.data = (3 * overlap.data > 2 * narrow.sum(axis=1)[overlap.indices]).astype(np.float32)
    sets = wide + overlap @ narrow
    sets.eliminate_zeros()
    return sets
