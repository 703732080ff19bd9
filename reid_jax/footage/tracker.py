"""Turns detections into tracks. It looks ahead, but holds only the last half minute or so."""

import base64
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from reid_jax.footage.appearance import Distances
from reid_jax.footage.boxes import SURE, centres
from reid_jax.footage.linking import GAPS, link
from reid_jax.footage.tracklets import BOX, FRAME, SCORE, TIME, Look, Tracklet, carry_on, joined

Embed = Callable[[Sequence[bytes]], np.ndarray]

LOOKAHEAD = 2 * GAPS[-1]  # Seconds after which a link, or the lack of one, is final.
LONGEST = 600.0  # Whoever stays for longer gets another track.
SHORTEST, FEWEST = 0.5, 3  # The seconds and the boxes that a track needs.
# A quarter of them must be sure. What never moves may be a post, so needs more.
SURE_IF_STILL = 0.7
SMOOTHING = 0.12  # Seconds.
CROPS, HELD_CROPS = 5, 24  # Of a finished track, and of one that goes on.
GOOD = 0.6  # A crop that is kept has this share of the best one's quality.


class Track(NamedTuple):
    rows: np.ndarray  # One for every frame from its first to its last, as a tracklet's are.
    looks: list[Look]


class Tracker:
    def __init__(self, saved: str = "") -> None:
        """`saved` is what another tracker's `save` gave."""
        state = json.loads(saved or "{}")
        self.frame: int = state.get("frame", -1)  # The last that it has seen.
        self.time: float = state.get("time", -np.inf)
        self.width: int = state.get("width", 0)
        self.distances = Distances(*map(tuple, state.get("distances", ())))
        self.tracklets = [
            Tracklet(np.array(rows), [_look(*each) for each in looks], *rest)
            for rows, looks, *rest in state.get("tracklets", ())
        ]

    def save(self) -> str:
        def look(each: Look) -> tuple[object, ...]:
            return each.row.tolist(), each.quality, base64.b64encode(each.picture).decode()

        tracklets = [
            (each.rows.tolist(), list(map(look, each.looks)), bool(each.is_open), each.looked_until)
            for each in self.tracklets
        ]
        state = {"frame": self.frame, "time": self.time, "width": self.width}
        return json.dumps(state | {"distances": self.distances, "tracklets": tracklets})

    def see(
        self,
        frame: int,
        time: float,
        found: np.ndarray,
        size: tuple[int, int],
        crop: Callable[[np.ndarray], bytes],
    ) -> None:
        """Take one frame's boxes and scores, [people, 5]. `crop` gives a box's picture."""
        self.frame, self.time, self.width = frame, time, size[0]
        rows = np.column_stack([np.tile([frame, time], (len(found), 1)), found])
        carry_on(self.tracklets, rows, time, size, crop)

    def forget_before(self, time: float) -> None:
        for each in self.tracklets:
            each.rows = each.rows[each.rows[:, TIME] >= time]
            each.looks = [look for look in each.looks if look.row[TIME] >= time]
        self.tracklets = [each for each in self.tracklets if each.looks]

    def finished(self, embed: Embed, at_end: bool = False) -> list[Track]:
        """Return, and forget, the tracks that nothing to come can change."""
        if new := [look for each in self.tracklets for look in each.looks if look.vector is None]:
            for look, vector in zip(new, embed([look.picture for look in new])):
                look.vector = vector
        self.distances = self.distances.after(self.tracklets)
        chains, horizon = link(self.tracklets, self.distances, self.width), self.time - LOOKAHEAD
        done, self.tracklets = [], []
        for chain in chains:
            if at_end or chain[-1].last < horizon:
                done.append(joined(chain))
                continue
            if settled := [each for each in chain if each.first < horizon]:
                whole = joined(settled)
                whole.looks = _spread(whole.looks, HELD_CROPS)
                (done if whole.last - whole.first > LONGEST else self.tracklets).append(whole)
            self.tracklets += chain[len(settled) :]
        done.sort(key=lambda each: each.first)
        return [Track(_every_frame(t.rows), _best(t.looks)) for t in done if _is_person(t)]


def _look(row: list[float], quality: float, picture: str) -> Look:
    return Look(np.array(row), quality, base64.b64decode(picture))


def _is_person(track: Tracklet) -> bool:
    is_long = len(track.rows) >= FEWEST and track.last - track.first >= SHORTEST - 1e-6
    boxes = track.rows[:, BOX]
    moves = np.ptp(centres(boxes), axis=0).max() > np.median(boxes[:, 3]) / 2
    score = np.quantile(track.rows[:, SCORE], 0.75)
    return is_long and bool(score >= (SURE if moves else SURE_IF_STILL))


def _every_frame(rows: np.ndarray) -> np.ndarray:
    """Fill in the frames that were passed over or missed, and even out the boxes' jitter."""
    frames = np.arange(rows[0, FRAME], rows[-1, FRAME] + 1)
    rows = np.column_stack([np.interp(frames, rows[:, FRAME], column) for column in rows.T])
    sigma = SMOOTHING / np.median(np.diff(rows[:, TIME]))
    margin = min(round(4 * sigma) + 1, len(rows) - 1)
    # An odd reflection carries the walk on, so that the ends are not drawn in.
    padded = np.pad(rows[:, BOX], [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
    rows[:, BOX] = gaussian_filter1d(padded, sigma, axis=0)[margin:-margin]
    return rows


def _best(looks: list[Look]) -> list[Look]:
    least = GOOD * max(map(_worth, looks))
    return _spread([look for look in looks if _worth(look) >= least], CROPS)


def _worth(look: Look) -> float:
    return look.quality * look.row[BOX][3] ** 0.5


def _spread(looks: list[Look], count: int) -> list[Look]:
    """Return the best crop in each of some equal stretches of time."""
    if len(looks) <= count:
        return looks
    time = np.array([look.row[TIME] for look in looks])
    stretch = np.minimum((time - time[0]) / np.ptp(time) * count, count - 1).astype(int)
    rows = (np.flatnonzero(stretch == each) for each in np.unique(stretch))
    return [max((looks[row] for row in own), key=_worth) for own in rows]
