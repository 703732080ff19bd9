"""Who cannot be one person, because one camera saw them at once."""

import numpy as np

from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes, pairs_up_to

CROWD = 500  # More who start at one time in one camera are a stopped clock, and not a frame.
# A detector that boxes people twice, or a clock that ticks more slowly than the frames, puts many
# people beside themselves: at least this many, and this share of all who are beside anyone.
DOUBLED_PEOPLE, DOUBLED_SHARE = 10, 0.1
# Fewer people also show a slow clock, if it gives whole seconds and doubles nearly all of them.
FEW_DOUBLED, NEARLY_ALL = 3, 0.75


def at_once(crops: Crops, track: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: the tracks that are two people, as their times overlap in one camera.

    `track` numbers each crop's track, and `alike` groups the tracks by appearance.
    """
    assert crops.time is not None
    row = np.unique(track, return_index=True)[1]
    start, end = np.full((2, len(row)), np.nan)
    time = np.where(crops.camera == UNKNOWN, np.nan, crops.time)
    np.fmin.at(start, track, time)
    np.fmax.at(end, track, time)
    pairs = overlapping(codes(crops.camera)[row], start, end)
    instant = end[pairs[0]] == start[pairs[1]]  # Those that share no more than one time.
    one, other = alike[pairs]
    beside_themselves = len(np.unique(one[instant & (one == other)]))
    beside_anyone = len(np.union1d(one[instant], other[instant]))
    fractions = (time % 1 > 0).any()
    needed = max(DOUBLED_PEOPLE, DOUBLED_SHARE * beside_anyone)
    if not fractions:
        needed = min(needed, max(FEW_DOUBLED, NEARLY_ALL * np.sum(np.bincount(alike) > 1)))
    if beside_themselves >= needed:
        # Then an instant parts only those who look different, and a whole second parts nobody.
        pairs = pairs[:, ~instant | ((one != other) & fractions)]
    return pairs


def overlapping(camera: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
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
