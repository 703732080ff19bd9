"""Where a stored gallery's crops come from: each one's source, and its place in a video."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from reid_jax.features import Crops
from reid_jax.labels import codes
from reid_jax.matching.frames import overlapping
from reid_jax.matching.tracks import Tracks, track_numbers


class Origins(NamedTuple):
    """An array for each of these fields of the catalogue's `Entry`."""

    source: np.ndarray
    frame: np.ndarray  # 0 where it is not from a video.
    box: np.ndarray
    first: np.ndarray
    last: np.ndarray
    own_clock: np.ndarray

    @classmethod
    def of(cls, columns: Mapping[str, np.ndarray]) -> Self:
        return cls._make(columns[name] for name in cls._fields)

    @classmethod
    def in_file(cls, name: str, crops: int) -> Self:
        return cls._make(np.broadcast_to(x, crops) for x in (name, 0, "", np.nan, np.nan, False))

    def tracks(self, crops: Crops) -> Tracks:
        """A video's track spans all its boxes, and has a time only on a clock that others share."""
        tracks = Tracks.of(crops, track_numbers(crops, self.source))
        rows = tracks.shown
        first, last = np.fmin(tracks.first, self.first[rows]), np.fmax(tracks.last, self.last[rows])
        time = np.where(self.own_clock[rows], np.nan, (first + last) / 2)
        return tracks._replace(first=first, last=last, time=time)

    def shared_times(self, time: np.ndarray | None) -> np.ndarray:
        """Return the crops' times, with NaN for those that no other source's can be set beside."""
        return np.where(self.own_clock, np.nan, np.nan if time is None else time)

    def at_once(self, track: np.ndarray) -> np.ndarray:
        """Return [pairs, 2]: a crop of each two of some numbered tracks that share a frame."""
        rows = np.unique(track, return_index=True)[1]
        return rows[overlapping(codes(self.source[rows]), self.first[rows], self.last[rows])].T

    def place(self, row: int) -> tuple[int | None, tuple[int, ...] | None]:
        """Return one crop's frame and box."""
        if not self.frame[row]:
            return None, None
        return int(self.frame[row]), tuple(map(int, self.box[row].split(",")))
