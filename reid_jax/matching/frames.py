"""Who cannot be one person, because one camera saw them at once."""

import numpy as np
from scipy import sparse

from reid_jax.labels import pairs_up_to
from reid_jax.matching.linkage import average_linkage

CROWD = 500  # More than this at one time in one camera is a stopped clock, and not a frame.
# A detector that boxes people twice, or a clock that ticks more slowly than the frames, puts many
# people beside themselves: at least this many, and this share of all who are beside anyone.
DOUBLED_PEOPLE, DOUBLED_SHARE = 10, 0.1
ALIKE = 0.05  # The mean link among crops that seem to show one person.


def simultaneous(camera: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: the spans of time in one camera that overlap or touch."""
    rows = np.flatnonzero(np.isfinite(start))
    moments = np.unique(np.r_[start[rows], end[rows]])
    first, last = (
        camera[rows].astype(np.int64) * len(moments) + np.searchsorted(moments, time[rows])
        for time in (start, end)
    )
    order = np.argsort(first, kind="stable")
    first, last = first[order], last[order]
    crowd = np.searchsorted(first, first, "right") - np.searchsorted(first, first) > CROWD
    return rows[order][pairs_up_to(np.searchsorted(first, last, "right") * ~crowd)]


def doubled(pairs: np.ndarray, weights: sparse.csr_array) -> bool:
    """Say whether crops of equal time, as `pairs`, are often one person at this site."""
    if pairs.shape[1] < DOUBLED_PEOPLE:
        return False
    one, other = average_linkage(weights / 2, ALIKE)[pairs]
    beside_themselves = len(np.unique(one[one == other]))
    return beside_themselves >= max(DOUBLED_PEOPLE, DOUBLED_SHARE * len(np.union1d(one, other)))
