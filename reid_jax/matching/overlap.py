"""Whether a gallery's cameras share anybody, judged with no label.

Among strangers, the nearest in a camera is only as far ahead of the next as the tail of any
distribution makes it. A true partner is farther ahead. That holds however good the features are.
"""

import numpy as np
from scipy import sparse, special

from reid_jax.features import unit_length
from reid_jax.labels import groups
from reid_jax.matching.distances import blocks
from reid_jax.matching.linkage import average_linkage, membership

SHARED = 1.0  # The overlap above which cameras share people.
STAY = 0.02  # The mean link within one person's crops in one camera.
RANKS = 8  # The steps from the third nearest to this one show the tail.
MOST_ASKING = 3_000
DOUBT = 2.0  # Standard errors that are taken off.


def overlap(vectors: np.ndarray, camera: np.ndarray, weights: sparse.csr_array) -> float:
    """Return how far the nearest person in another camera leads, over a normal tail's lead.

    It is a lower bound, so it is also low where there is too little to tell.
    """
    within = weights.tocoo(copy=True)
    within.data *= camera[within.row] == camera[within.col]
    stay = average_linkage(within / 2, STAY)
    looks, seen_by = unit_length(membership(stay) @ vectors[:, :-1]), np.empty(stay.max() + 1, int)
    seen_by[stay] = camera
    asking, parts = np.arange(len(looks))[:: -(-len(looks) // MOST_ASKING)], []
    for own in (own for own in groups(seen_by) if len(own) >= RANKS):
        others = asking[seen_by[asking] != seen_by[own[0]]]
        normal = -np.diff(special.ndtri(1 - (np.arange(RANKS) + 0.625) / (len(own) + 0.25)))
        for block in blocks(len(others), len(own)):
            distances = np.partition(-looks[others[block]] @ looks[own].T, RANKS - 1)[:, :RANKS]
            parts.append(np.diff(np.sort(distances)) / normal)
    if not parts:
        return 0.0
    steps = np.concatenate(parts)
    # Two who are each other's nearest are counted twice.
    lead = steps[:, 0].mean() - DOUBT * steps[:, 0].std() / np.sqrt(len(steps) / 2)
    return float(max(lead, 0) / max(steps[:, 2:].mean(), 1e-6))
