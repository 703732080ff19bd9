"""Ranks and metrics of true matches, by counting the crops ahead of them."""

from typing import NamedTuple

import numpy as np


class DistanceBlock(NamedTuple):
    """A block of ranked lists, as distances."""

    distances: np.ndarray  # [lists, gallery]. Infinity marks a crop that is never shown.
    matches: np.ndarray  # [lists, most matches]: the columns of true matches, padded with -1.
    listed: np.ndarray | None = None  # [lists, gallery]: False for crops that the protocol drops.

    def match_distances(self) -> np.ndarray:
        """Return [lists, most matches], with NaN on the padding."""
        found = np.take_along_axis(self.distances, self.matches, 1)
        return np.where(self.matches >= 0, found, np.nan)


def match_ranks(lists: DistanceBlock) -> np.ndarray:
    """Return the ranks of the true matches, from 1, ascending and padded with NaN.

    Ties go to the earlier column. A match that is never shown has an infinite rank.
    """
    distances, hits = lists.distances, lists.match_distances()
    # Only crops no farther than the last match can be ahead of one, and they are usually few.
    rivals = distances <= np.where(np.isfinite(hits), hits, -np.inf).max(1, keepdims=True)
    if lists.listed is not None:
        rivals &= lists.listed
    # Searching for each hit and for the next float above it also counts its ties.
    bounds = np.stack([hits, np.nextafter(hits, np.inf)], axis=1)
    counts = np.empty(bounds.shape)
    for row, (values, mask, bound) in enumerate(zip(distances, rivals, bounds)):
        values = values.compress(mask)
        values.sort()
        counts[row] = values.searchsorted(bound)
    ahead = counts[:, 0]
    for row, hit in np.argwhere(counts[:, 1] - ahead > 1):
        earlier = row, slice(lists.matches[row, hit])
        ahead[row, hit] += np.count_nonzero(
            (distances[earlier] == hits[row, hit]) & rivals[earlier]
        )
    return np.sort(np.where(np.isfinite(hits), ahead + 1, hits), axis=1)


def list_metrics(ranks: np.ndarray) -> np.ndarray:
    """Return [lists, 4]: the first match's rank, AP, trapezoid AP, and INP."""
    found = np.arange(1, ranks.shape[1] + 1)
    matches = (~np.isnan(ranks)).sum(1)
    precision = found / ranks
    # Market-1501's original AP averages the precision at each hit with that just before it.
    before = np.where(ranks == 1, 1, (found - 1) / np.maximum(ranks - 1, 1))
    average = np.nansum(precision, axis=1) / matches
    trapezoid = (average + np.nansum(before, axis=1) / matches) / 2
    return np.column_stack([ranks[:, 0], average, trapezoid, matches / np.nanmax(ranks, axis=1)])
