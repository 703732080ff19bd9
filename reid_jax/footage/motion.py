"""How well one run of boxes carries on another, for people who walk at a steady pace.

Lengths are in a person's own height and times in seconds, so nothing depends on a video's size or
rate. The state is a position and a velocity for each of a box's centre x, centre y and height.
"""

from typing import NamedTuple

import numpy as np

from reid_jax.footage.boxes import centres

JITTER = np.array([0.035, 0.035, 0.07])  # Of a detector's box.
PACE = np.array([0.7, 0.4, 0.15])  # A walker's usual speed.
TURNING = 0.5  # How much the velocity drifts in a second, as a share of the pace.
ROOM = np.array([6.0, 4.0, 1.0])  # Where a stranger might be instead.
FITTED_SECONDS, FITTED_BOXES = 0.8, 3  # An end's velocity comes from whichever is more.
TAILS = 6.0  # Degrees of freedom. People do turn sharply, and boxes do jump.


class Ends(NamedTuple):
    """The first or last moments of some runs of boxes."""

    time: np.ndarray
    state: np.ndarray  # [ends, 3, 2]
    covariance: np.ndarray  # [ends, 3, 2, 2], in heights.

    @classmethod
    def of(cls, runs: list[tuple[np.ndarray, np.ndarray]]) -> Ends:
        """Each run is times and boxes, starting from the end that is meant."""
        sums, moments = np.zeros((len(runs), 2, 2)), np.zeros((len(runs), 3, 2))
        for index, (time, boxes) in enumerate(runs):
            since = time - time[0]
            count = max(np.count_nonzero(np.abs(since) <= FITTED_SECONDS), FITTED_BOXES)
            line = np.vander(since[:count], 2, increasing=True)
            places = np.column_stack([centres(boxes[:count]), boxes[:count, 3]])
            sums[index], moments[index] = line.T @ line, places.T @ line
        precision = sums[:, None] / JITTER[:, None, None] ** 2
        precision[..., 1, 1] += PACE**-2
        covariance = np.linalg.inv(precision)
        state = (covariance @ (moments / JITTER[:, None] ** 2)[..., None])[..., 0]
        return cls(np.array([time[0] for time, _ in runs]), state, covariance)

    def rows(self, rows: np.ndarray) -> Ends:
        return Ends(*(each[rows] for each in self))


def evidence(tails: Ends, heads: Ends) -> np.ndarray:
    """Return, row for row, the log-likelihood ratio that a head is the tail's person again."""
    gap = (heads.time - tails.time)[:, None]
    height = np.maximum((tails.state[:, 2, :1] + heads.state[:, 2, :1]) / 2, 1)
    change = heads.state - tails.state
    place, speed = (change[..., 0] - gap * tails.state[..., 1]) / height, change[..., 1] / height
    tail, both = tails.covariance, tails.covariance + heads.covariance
    drift = (TURNING * PACE) ** 2
    of_place = both[..., 0, 0] + gap * (2 * tail[..., 0, 1] + gap * tail[..., 1, 1])
    of_place += drift * gap**3 / 3
    shared = both[..., 0, 1] + gap * tail[..., 1, 1] + drift * gap**2 / 2
    of_speed = both[..., 1, 1] + drift * gap
    volume = of_place * of_speed - shared**2
    squared = (of_speed * place**2 - 2 * shared * place * speed + of_place * speed**2) / volume
    sharpness = np.log(ROOM**2 * 2 * PACE**2 / (2 * np.pi * volume)).sum(1) / 2
    return sharpness - (TAILS + 6) / 2 * np.log1p(squared.sum(1) / TAILS)
