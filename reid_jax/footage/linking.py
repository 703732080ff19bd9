"""Links tracklets into tracks by motion and appearance, over short gaps first.

The rounds of growing gaps follow Huang, Wu and Nevatia (ECCV 2008).
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from reid_jax.footage import motion
from reid_jax.footage.appearance import Distances
from reid_jax.footage.tracklets import Tracklet, heads, joined, tails

GAPS = (0.3, 0.6, 1.2, 2.5, 5.0)  # Seconds.
# The evidence that a link needs, and its lead over any rival. It is high, since a track that holds
# two people does far more harm than one that is cut in two.
NEEDED, LEAD = 5.0, 1.0


def link(tracklets: list[Tracklet], distances: Distances) -> list[list[Tracklet]]:
    """Return chains of tracklets, each in time order."""
    chains = [[each] for each in tracklets]
    for longest in GAPS:
        while chains and (links := _links(list(map(joined, chains)), distances, longest)):
            for tail, head in sorted(links, key=lambda pair: -chains[pair[0]][0].first):
                chains[tail], chains[head] = chains[tail] + chains[head], []
            chains = list(filter(None, chains))
    return chains


def _links(tracks: list[Tracklet], distances: Distances, longest: float) -> list[tuple[int, int]]:
    ends, starts = tails(tracks), heads(tracks)
    gap = starts.time - ends.time[:, None]
    earlier, later = np.nonzero((gap > 0) & (gap <= longest + 1e-6))
    both = motion.evidence(ends.rows(earlier), starts.rows(later))
    both += distances.evidence(tracks, earlier, later)
    surplus = np.zeros(gap.shape)
    surplus[earlier, later] = np.maximum(both - NEEDED, 0)
    # Only tracks that are in view together are rivals. Others could follow each other in one chain.
    together = (gap <= 0) & (gap.T <= 0)
    np.fill_diagonal(together, False)

    def is_clear(tail: int, head: int) -> bool:
        rivals = np.r_[surplus[tail, together[head]], surplus[together[tail], head]]
        return surplus[tail, head] > (rivals.max() + LEAD if rivals.any() else 0)

    return [pair for pair in zip(*linear_sum_assignment(-surplus)) if is_clear(*pair)]
