"""Chooses some of a track's frames: evenly spaced ones to test with, and random clips to train."""

from typing import NamedTuple, Self

import numpy as np


class Frames(NamedTuple):
    """Each track's crops, in order of time, or of their rows where they have none."""

    track: np.ndarray  # Of each crop, as `track_numbers` gives it.
    rows: np.ndarray  # One track's after another's.
    starts: np.ndarray  # Of each track, in `rows`.
    sizes: np.ndarray

    @classmethod
    def of(cls, track: np.ndarray, time: np.ndarray | None = None) -> Self:
        sizes = np.bincount(track)
        rows = np.lexsort((track,) if time is None else (time, track))
        return cls(track, rows, sizes.cumsum() - sizes, sizes)

    def evenly_spaced(self, most: int) -> np.ndarray:
        """Mark the middle frame of each of `most` equal parts of every track. 0 marks all."""
        if not 0 < most < self.sizes.max(initial=0):
            return np.ones(len(self.rows), bool)
        counts = np.minimum(self.sizes, most)
        track = np.repeat(np.arange(len(counts)), counts)
        part = np.arange(len(track)) - (counts.cumsum() - counts)[track]
        place = (2 * part + 1) * self.sizes[track] // (2 * counts[track])
        marked = np.zeros(len(self.rows), bool)
        marked[self.rows[self.starts[track] + place]] = True
        return marked

    def clips(self, tracks: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return rows [tracks, length]: a random frame from each of `length` equal parts.

        A track that is shorter than that repeats its frames.
        """
        edges = np.arange(length + 1) * self.sizes[tracks, None] // length
        places = rng.integers(edges[:, :-1], np.maximum(edges[:, 1:], edges[:, :-1] + 1))
        return self.rows[self.starts[tracks, None] + places]
