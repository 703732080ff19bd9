"""A track is one person's run of crops in one camera. It is ranked and fused as their mean."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from reid_jax.features import UNKNOWN, Crops, unit_length
from reid_jax.labels import codes, in_order_of_appearance
from reid_jax.matching.distances import CACHED, blocks, squared_lengths


def track_numbers(crops: Crops, *scopes: np.ndarray) -> np.ndarray:
    """Number each crop's track from 0, as they first appear. A crop in none is its own.

    Trackers count from the start in every recording, so a name holds within one camera, one
    person if that is known, and one value of each of `scopes`.
    """
    rows = np.arange(len(crops))
    if crops.track is None:
        return rows
    number = codes(crops.track).astype(np.int64)
    for labels in (crops.camera, crops.person, *scopes):
        if labels is not None:
            number = in_order_of_appearance(number * len(crops) + codes(labels))
    return in_order_of_appearance(np.where(crops.track == UNKNOWN, -1 - rows, number))


class Tracks(NamedTuple):
    """Some crops, gathered into tracks. All but `of_crop` have a row for each track."""

    of_crop: np.ndarray
    features: np.ndarray  # The mean of its crops'. If theirs all have unit length, so has it.
    shown: np.ndarray  # The row of the crop that is nearest to that mean.
    first: np.ndarray  # Times, or NaN.
    last: np.ndarray
    time: np.ndarray  # The one that travel times go by: midway.

    @classmethod
    def of(cls, crops: Crops, number: np.ndarray | None = None) -> Self:
        """`number` is as `track_numbers` gives it."""
        number = track_numbers(crops) if number is None else number
        time = np.full(len(crops), np.nan) if crops.time is None else crops.time
        sizes = np.bincount(number)
        if len(sizes) == len(crops):
            return cls(number, crops.features, number, time, time, time)
        from scipy import sparse  # It is slow to import.

        shares = (1 / sizes[number]).astype(crops.features.dtype)
        means = sparse.csr_array((shares, (number, np.arange(len(crops))))) @ crops.features
        offset = np.empty(len(crops))
        for block in blocks(len(crops), means.shape[1], CACHED):
            offset[block] = np.square(crops.features[block] - means[number[block]]).sum(1)
        if np.allclose(
            squared_lengths(crops.features), 1, atol=1e-2
        ):  # They are meant for cosines.
            means = unit_length(means)
        order, starts = np.lexsort((offset, number)), sizes.cumsum() - sizes
        first, last = (end.reduceat(time[order], starts) for end in (np.fmin, np.fmax))
        return cls(number, means, order[starts], first, last, (first + last) / 2)

    def pooled(self, crops: Crops) -> Crops:
        """Return a row for each track: its mean, its time, and its shown crop's labels."""
        time = self.time if np.isfinite(self.time).any() else None
        if len(self.shown) == len(crops):
            return dataclasses.replace(crops, time=time)
        labels = crops.with_features(crops.features[:, :0])[self.shown]
        return dataclasses.replace(labels, features=self.features, time=time)


def pooled(crops: Crops) -> Crops:
    """Return one row for each track. Crops that have no tracks come back as they are."""
    return crops if crops.track is None else Tracks.of(crops).pooled(crops)
