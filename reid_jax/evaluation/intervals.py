"""95% intervals, by a bootstrap over people: a person's queries are far from independent."""

import functools
from collections.abc import Sequence

import numpy as np

from reid_jax.evaluation.scoring import MEASURES, MetricSums

RESAMPLES = 2_000


@functools.lru_cache(16)
def _draws(people: int) -> np.ndarray:
    """Return each person's count in the sample itself, then in each resample.

    Methods that score the same people get the same draws, which pairs their differences.
    """
    picks = np.random.default_rng(0).integers(people, size=(RESAMPLES, people), dtype=np.int32)
    return np.array([np.ones(people), *(np.bincount(row, minlength=people) for row in picks)])


def resampled_means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From [people, groups], return the mean of the groups' means: as measured, then resampled."""
    present = counts.any(1)
    draws = _draws(int(present.sum()))
    with np.errstate(invalid="ignore"):  # A resample can miss all of a small group.
        return (draws @ sums[present] / (draws @ counts[present])).mean(1)


def resampled(totals: MetricSums, measure: str, ks: Sequence[int]) -> np.ndarray:
    columns = np.array(ks) - 1
    return resampled_means(
        totals.sums[:, columns, MEASURES.index(measure)], totals.queries[:, columns]
    )


def ends(values: np.ndarray) -> np.ndarray:
    return np.nanpercentile(values[1:], [2.5, 97.5])


def estimate(name: str, values: np.ndarray) -> dict[str, object]:
    """Return a figure and its interval, as a row holds them."""
    return {name: round(float(values[0]), 4), f"{name}_ci": ends(values).round(4).tolist()}


def estimates(
    totals: MetricSums, ks: Sequence[int], baselines: dict[str, MetricSums]
) -> dict[str, object]:
    """Return rank-1 and mAP averaged over `ks`, and their paired gains over each baseline."""
    row: dict[str, object] = {}
    for measure in ("rank1", "mAP"):
        values = resampled(totals, measure, ks)
        row |= estimate(measure, values)
        for name, baseline in baselines.items():
            row |= estimate(f"{measure}_vs_{name}", values - resampled(baseline, measure, ks))
    return row
