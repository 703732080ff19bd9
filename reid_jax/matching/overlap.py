"""Whether a gallery's cameras share anybody, judged with no label.

Among strangers, the nearest in a camera is only as far ahead of the next as the tail of any
distribution makes it. A true partner is farther ahead. That holds however good the features are.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reid_jax.features import unit_length
from reid_jax.labels import groups
from reid_jax.matching.distances import blocks
from reid_jax.matching.linkage import average_linkage, contracted, membership

SHARED = 0.75  # The overlap above which cameras share people.
# The mean link within one person's crops in one camera. As a crop has few links, a long stay comes
# in pieces, which join at the second level, of summed links over the geometric mean of their sizes.
STAY, PIECES = 0.02, 0.04
RANKS = 8  # The steps from the third nearest to this one show the tail.
MOST_ASKING = 3_000
DOUBT = 2.0  # Standard errors that are taken off.


class Overlap(NamedTuple):
    """How far the nearest person in another camera leads, in steps of the tail behind them.

    An exponential tail gives 1, and strangers give about 0.7.
    """

    lead: float
    error: float  # Its standard error.

    @property
    def at_least(self) -> float:
        """A lower bound, which is also low where there is too little to tell."""
        return max(self.lead - DOUBT * self.error, 0)


def overlap(vectors: np.ndarray, camera: np.ndarray, stay: np.ndarray) -> Overlap:
    """`stay` numbers each person's crops in each camera, from 0."""
    looks, seen_by = unit_length(membership(stay) @ vectors[:, :-1]), np.empty(stay.max() + 1, int)
    seen_by[stay] = camera
    asking, parts = np.arange(len(looks))[:: -(-len(looks) // MOST_ASKING)], []
    for own in (own for own in groups(seen_by) if len(own) >= RANKS):
        others = asking[seen_by[asking] != seen_by[own[0]]]
        for block in blocks(len(others), len(own)):
            distances = np.partition(-looks[others[block]] @ looks[own].T, RANKS - 1)[:, :RANKS]
            parts.append(np.diff(np.sort(distances)) * np.arange(1, RANKS))
    if not parts:
        return Overlap(1, math.inf)
    steps = np.concatenate(parts)
    lead = steps[:, 0] / max(steps[:, 2:].mean(), 1e-6)
    # Two who are each other's nearest are counted twice.
    return Overlap(float(lead.mean()), float(lead.std() / np.sqrt(len(lead) / 2)))


def stays(camera: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
    """Group the crops within each camera."""
    within = weights.tocoo(copy=True)
    within.data *= (camera[within.row] == camera[within.col]) / 2
    piece = average_linkage(within, STAY)
    between, size = contracted(within, piece), np.bincount(piece)
    between.data /= np.sqrt(size[between.row] * size[between.col])
    return average_linkage(between, PIECES)[piece]
