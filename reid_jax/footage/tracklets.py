"""Tracklets: runs of boxes that are surely one person, cut wherever there is any doubt."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from reid_jax.footage import boxes, motion

FRAME, TIME, BOX, SCORE = 0, 1, slice(2, 6), 6  # The columns of a tracklet's rows.
STARTS = 0.4  # A detection with a lower score can only carry on a tracklet.
NEEDED, LEAD = 3.0, 3.0  # The evidence that a box needs to do so, and its lead over any rival.
MISSED_SECONDS = 0.25  # A tracklet ends once it has been missed for longer.
LOOK_SECONDS = 0.5  # It keeps one crop for each such stretch.
BEHIND = 0.3  # How much someone farther away spoils a crop, beside someone nearer.
END_ROWS = 32  # More than the motion at an end is ever fitted to.


@dataclass
class Look:
    """A crop of a tracklet."""

    row: np.ndarray
    quality: float  # Up to 1: sure, whole, and with nobody else in it.
    picture: bytes
    vector: np.ndarray | None = None


@dataclass(eq=False)
class Tracklet:
    rows: np.ndarray
    looks: list[Look] = field(default_factory=list)
    is_open: bool = False
    looked_until: float = -np.inf  # The end of the stretch that its last crop stands for.

    @property
    def first(self) -> float:
        return self.rows[0, TIME]

    @property
    def last(self) -> float:
        return self.rows[-1, TIME]


def joined(chain: list[Tracklet]) -> Tracklet:
    """Where two overlap, the earlier one's boxes and crops stand."""
    rows, looks, reached = [], [], -np.inf
    for each in chain:
        rows.append(each.rows[each.rows[:, TIME] > reached])
        looks += [look for look in each.looks if look.row[TIME] > reached]
        reached = each.last
    return Tracklet(np.vstack(rows), looks, chain[-1].is_open)


def heads(runs: Iterable[np.ndarray]) -> motion.Ends:
    """Return the motion at the start of each of some tracklets' rows."""
    return motion.Ends.of([(rows[:END_ROWS, TIME], rows[:END_ROWS, BOX]) for rows in runs])


def tails(runs: Iterable[np.ndarray]) -> motion.Ends:
    return heads(rows[::-1] for rows in runs)


def carry_on(
    tracklets: list[Tracklet],
    rows: np.ndarray,
    time: float,
    size: tuple[int, int],
    crop: Callable[[np.ndarray], bytes],
) -> None:
    """Give one frame's detections to the open tracklets, or start new ones with them."""
    live = [each for each in tracklets if each.is_open]
    owners = _owners(live, rows) if live and len(rows) else {}
    for each in live:
        each.is_open &= each in owners.values() or time - each.last <= MISSED_SECONDS
    taken = [index for index, row in enumerate(rows) if index in owners or row[SCORE] >= STARTS]
    for index, row, quality in zip(taken, rows[taken], _qualities(rows[taken], size)):
        if owner := owners.get(index):
            owner.rows = np.vstack([owner.rows, row])
        else:
            tracklets.append(owner := Tracklet(row[None], is_open=True))
        if time >= owner.looked_until:
            owner.looked_until = time + 0.99 * LOOK_SECONDS
            owner.looks.append(Look(row, quality, crop(row[BOX])))
        elif quality > 1.1 * owner.looks[-1].quality:
            owner.looks[-1] = Look(row, quality, crop(row[BOX]))


def _owners(live: list[Tracklet], rows: np.ndarray) -> dict[int, Tracklet]:
    """Return the tracklet of each row that clearly has one, and close those that are in doubt."""
    earlier, later = np.indices((len(live), len(rows))).reshape(2, -1)
    ends, starts = tails(each.rows for each in live), heads(rows[:, None])
    evidence = motion.evidence(ends.rows(earlier), starts.rows(later)).reshape(len(live), -1)
    claims = evidence - LEAD * (rows[:, SCORE] < STARTS)  # So that a stray box is no rival.
    owners = {}
    for index, row in enumerate(claims.argmax(1).tolist()):
        near = claims[index, row] - LEAD
        if evidence[index, row] <= NEEDED:
            continue
        if (claims[index] > near).sum() == (claims[:, row] > near).sum() == 1:
            owners[row] = live[index]
        elif claims[index, row] > claims[:, row].max() - LEAD:
            live[index].is_open = False
    return owners


def _qualities(rows: np.ndarray, size: tuple[int, int]) -> list[float]:
    box, feet = rows[:, BOX], rows[:, BOX][:, 1::2].sum(1)
    shared = boxes.overlaps(box, box) * np.where(feet[:, None] > feet, BEHIND, 1)
    np.fill_diagonal(shared, 0)
    clear = np.maximum(1 - shared.sum(1) / boxes.areas(box), 0.1)
    is_cut = (box[:, 0] < 0.005 * size[0]) | (box[:, 0] + box[:, 2] > 0.995 * size[0])
    return (rows[:, SCORE] * clear**2 / (1 + is_cut)).tolist()
