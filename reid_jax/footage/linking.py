"""Links tracklets into tracks by motion and appearance, over short gaps first.

The rounds of growing gaps follow Huang, Wu and Nevatia (ECCV 2008).
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from reid_jax.footage import motion
from reid_jax.footage.appearance import Distances
from reid_jax.footage.tracklets import BOX, TIME, Tracklet, heads, joined, tails

GAPS = (0.3, 0.6, 1.2, 2.5, 5.0)  # Seconds.
# The evidence that a link needs, and its lead over any rival. It is high, since a track that holds
# two people does far more harm than one that is cut in two.
NEEDED, LEAD = 5.0, 2.0
UNLIKE = 0.0  # Under this evidence from appearance, no motion makes two runs of crops one person.
OUTSIDE = 1.0  # Whoever steps out at one side for more seconds comes back as another track.
FRAYED = 0.35  # Seconds at a tracklet's ends. A bad box there is often why it ended.
COMPARED_LOOKS = 2, 6  # The fewest and the most crops on each side of a change of person.
LONGEST_CUT = 2.0  # Seconds between them. The boxes there are nobody's for sure, and are dropped.


def link(tracklets: list[Tracklet], distances: Distances, width: int) -> list[list[Tracklet]]:
    """Return chains of tracklets, each in time order. `width` is the picture's."""
    chains = [[part] for each in tracklets for part in _split(each, distances)]
    for longest in GAPS:
        while chains and (links := _links(list(map(joined, chains)), distances, longest, width)):
            for tail, head in sorted(links, key=lambda pair: -chains[pair[0]][0].first):
                chains[tail], chains[head] = chains[tail] + chains[head], []
            chains = list(filter(None, chains))
    return chains


def _split(tracklet: Tracklet, distances: Distances) -> list[Tracklet]:
    """Cut a tracklet wherever its crops turn from one person's into another's."""
    (fewest, most), looks, rows = COMPARED_LOOKS, tracklet.looks, tracklet.rows
    steps = np.diff([look.row[TIME] for look in looks])
    places = [at for at in range(fewest, len(looks) - fewest + 1) if steps[at - 1] <= LONGEST_CUT]
    if not places:
        return [tracklet]
    sides = [looks[max(at - most, 0) : at] for at in places] + [looks[at:][:most] for at in places]
    same = distances.evidence(sides, *np.arange(len(sides)).reshape(2, -1))
    if same.min() >= UNLIKE:
        return [tracklet]
    at = places[same.argmin()]
    before = Tracklet(rows[rows[:, TIME] <= looks[at - 1].row[TIME]], looks[:at])
    after = replace(tracklet, rows=rows[rows[:, TIME] >= looks[at].row[TIME]], looks=looks[at:])
    return _split(before, distances) + _split(after, distances)


def _links(
    tracks: list[Tracklet], distances: Distances, longest: float, width: int
) -> list[tuple[int, int]]:
    first, last = np.array([(each.first, each.last) for each in tracks]).T
    gap, by_motion = first - last[:, None], np.full((len(tracks),) * 2, -np.inf)
    follows = (first > first[:, None]) & (last > last[:, None]) & (gap <= longest + 1e-6)
    left_at, came_at = (_side(np.array([t.rows[end] for t in tracks]), width) for end in (-1, 0))
    follows &= (left_at[:, None] * came_at <= 0) | (gap <= OUTSIDE)
    for rows in ([each.rows for each in tracks], [_trimmed(each.rows) for each in tracks]):
        ends, starts = tails(rows), heads(rows)
        pairs = np.nonzero(follows & (starts.time > ends.time[:, None]))
        evidence = motion.evidence(ends.rows(pairs[0]), starts.rows(pairs[1]))
        by_motion[pairs] = np.maximum(by_motion[pairs], evidence)
    pairs, surplus = np.nonzero(np.isfinite(by_motion)), np.zeros(gap.shape)
    by_looks = distances.evidence([each.looks for each in tracks], *pairs)
    surplus[pairs] = np.maximum(by_motion[pairs] + by_looks - NEEDED, 0) * (by_looks >= UNLIKE)
    # Only tracks that are in view together are rivals. Others could follow each other in one chain.
    together = (gap <= 0) & (gap.T <= 0)
    np.fill_diagonal(together, False)

    def is_clear(tail: int, head: int) -> bool:
        rivals = np.r_[surplus[tail, together[head]], surplus[together[tail], head]]
        return surplus[tail, head] > (rivals.max() + LEAD if rivals.any() else 0)

    return [pair for pair in zip(*linear_sum_assignment(-surplus)) if is_clear(*pair)]


def _side(rows: np.ndarray, width: int) -> np.ndarray:
    """Return -1 for each box at the picture's left side, 1 at its right, and otherwise 0."""
    left, _, across, _ = rows[:, BOX].T
    return (left + 1.5 * across > width).astype(int) - (left < across / 2)


def _trimmed(rows: np.ndarray) -> np.ndarray:
    time = rows[:, TIME]
    inner = rows[(time >= time[0] + FRAYED) & (time <= time[-1] - FRAYED)]
    return inner if len(inner) >= motion.FITTED_BOXES and time[1] - time[0] < FRAYED else rows
