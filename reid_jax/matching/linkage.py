"""Average linkage on a sparse graph, in which a pair with no edge has weight 0."""

import numpy as np
from scipy import sparse


def average_linkage(weights: sparse.sparray, threshold: float) -> np.ndarray:
    """Return each node's cluster, merging while two clusters' mean weight is over `threshold`.

    A pair's weight is the sum of its two directions. Clusters are numbered from 0, in the order
    of their first nodes.

    No merge brings a third cluster nearer than the nearer of its parts was. So all clusters that
    are each other's nearest merge at once, and one with nobody over the threshold is finished.
    """
    nodes = weights.shape[0]
    cluster, size = np.arange(nodes), np.ones(nodes)
    edges = contracted(weights, cluster)
    while edges.nnz:
        first, second = edges.coords
        mean = edges.data / (size[first] * size[second])
        first, second, mean = (each[mean > threshold] for each in (first, second, mean))
        merged, into = mutual_best(first, second, mean), np.arange(nodes)
        into[second[merged]] = first[merged]
        cluster, size = into[cluster], np.bincount(into, size, nodes)
        unfinished = np.bincount(np.r_[first, second], minlength=nodes) > 0
        edges = contracted(edges, np.where(unfinished, into, -1))
    return np.unique(cluster, return_inverse=True)[1]


def contracted(weights: sparse.sparray, group: np.ndarray) -> sparse.coo_array:
    """Return the summed weight between each two groups, above the diagonal. -1 is no group."""
    weights, count = weights.tocoo(), int(group.max(initial=0)) + 1
    one, other = (group[end] for end in weights.coords)
    first, second = np.minimum(one, other), np.maximum(one, other)
    kept = (first >= 0) & (first < second)
    edges = weights.data[kept].astype(float), (first[kept], second[kept])
    return sparse.csr_array(edges, (count, count)).tocoo()


def membership(group: np.ndarray) -> sparse.csr_array:
    """Return [groups, nodes], whose product with the nodes' values sums them by group."""
    return sparse.csr_array((np.ones(len(group), np.float32), (group, np.arange(len(group)))))


def mutual_best(first: np.ndarray, second: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Mark the edges that are the best of both their ends. Ties go to the earlier edge."""
    nodes, edge = max(first.max(initial=0), second.max(initial=0)) + 1, np.arange(len(score))
    best, chosen = np.full(nodes, -np.inf), np.full(nodes, len(score))
    for end in (first, second):
        np.maximum.at(best, end, score)
    for end in (first, second):
        np.minimum.at(chosen, end[score == best[end]], edge[score == best[end]])
    return (chosen[first] == edge) & (chosen[second] == edge)
