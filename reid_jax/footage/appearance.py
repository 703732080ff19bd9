"""How much a likeness says, measured on the video itself, so that it holds for any model.

Crops of one tracklet show how near a person is to themselves, and tracklets that are in view
together show how far apart two people are.
"""

from typing import NamedTuple

import numpy as np

from reid_jax.features import unit_length
from reid_jax.footage.tracklets import TIME, Look, Tracklet

STRANGER = 2.5  # How much farther strangers are assumed to be, until some are seen side by side.
SPREAD = 0.25  # Likewise the deviation of a distance, as a share of the way from own to stranger.
WEIGHTS = (2.0, 20.0)  # The range of the evidence between looking like oneself and a stranger.
DOUBT = 0.5  # The summed quality of a track's crops at which they count half.
MOST_LOOKS = 1500


class Distances(NamedTuple):
    """Sums of the weights, distances and squared distances of pairs of crops."""

    own: tuple[float, ...] = (0.0, 0.0, 0.0)
    apart: tuple[float, ...] = (0.0, 0.0, 0.0)

    def after(self, tracklets: list[Tracklet]) -> Distances:
        """Take in some tracklets. Earlier ones count for less, as the light changes."""
        looks = [(each, look) for each in tracklets for look in each.looks]
        if not (looks := looks[:: len(looks) // MOST_LOOKS + 1]):
            return self
        owner = np.array([id(each) for each, _ in looks])
        facts = [(each.first, each.last, look.quality, look.row[TIME]) for each, look in looks]
        first, last, quality, time = np.array(facts).T
        vectors = unit_length(np.array([look.vector for _, look in looks]))
        distance, same = 1 - vectors @ vectors.T, owner[:, None] == owner

        def added(sums: tuple[float, ...], pairs: np.ndarray) -> tuple[float, ...]:
            weight = np.outer(quality, quality)[pairs]
            new = (weight @ distance[pairs] ** power for power in range(3))
            return (
                tuple(old / 2 + float(each) for old, each in zip(sums, new))
                if pairs.any()
                else sums
            )

        together = ~same & (first[:, None] <= last) & (last[:, None] >= first)
        return Distances(
            added(self.own, same & (time[:, None] < time)), added(self.apart, together)
        )

    def evidence(self, sets: list[list[Look]], ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the log-likelihood ratio that each pair of some sets of crops is one person."""
        (own, own_variance), (apart, variance) = _moments(self.own), _moments(self.apart)
        own = own or apart / STRANGER
        trust = self.apart[0] / (self.apart[0] + 1)
        apart = trust * apart + (1 - trust) * STRANGER * own
        between = max(apart - own, apart / 10, 1e-3)
        variance = trust * (own_variance + variance) / 2 + (1 - trust) * (SPREAD * between) ** 2
        weight = np.clip(between**2 / variance, *WEIGHTS)
        quality = [np.array([look.quality for look in looks]) for looks in sets]
        vectors = (unit_length(np.array([look.vector for look in looks])) for looks in sets)
        means = np.array([q @ v / q.sum() for q, v in zip(quality, vectors)], np.float32)
        share = np.maximum(1 - (means @ means.T)[ones, others] - own, 0) / between
        doubt = DOUBT / np.array([each.sum() for each in quality])
        return weight * (0.5 - share) / (1 + doubt[ones] + doubt[others])


def _moments(sums: tuple[float, ...]) -> tuple[float, float]:
    mean, square = (each / (sums[0] or 1) for each in sums[1:])
    return mean, max(square - mean**2, 0)
