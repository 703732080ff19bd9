"""Where a method fails: by query, and by pair of cameras."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from reid_jax.evaluation.metrics import list_metrics, match_ranks
from reid_jax.evaluation.protocols import Probes, Trials
from reid_jax.evaluation.scoring import Compare, MetricSums, ranked_lists, sum_metrics
from reid_jax.features import Crops
from reid_jax.matching.rank import rank


class Failure(NamedTuple):
    query: int
    average_precision: float
    first_rank: float
    top: np.ndarray  # Gallery rows.


def query_rows(query: Crops, sums: Mapping[str, MetricSums]) -> Iterator[dict[str, Any]]:
    """Yield a row for each query and number of views, with each method's AP and first rank.

    A query that is in several trials gets their mean.
    """
    by_method = {name: each.query_means() for name, each in sums.items()}
    scored = np.isfinite(next(iter(by_method.values()))[..., 0])
    names = np.arange(len(query)) if query.path is None else query.path
    labels = {"query": names, "person": query.people, "camera": query.camera}
    labels |= {} if query.track is None else {"track": query.track}
    columns = {name: column.tolist() for name, column in labels.items()}
    figures = {name: means.round(4).tolist() for name, means in by_method.items()}
    for row, k in np.argwhere(scored).tolist():
        cells = {name: column[row] for name, column in columns.items()} | {"k": k + 1}
        for name, each in figures.items():
            cells[f"{name}_AP"], cells[f"{name}_first_rank"] = each[row][k]
        yield cells


def worst_queries(
    trials: Trials, sums: MetricSums, compare: Compare, count: int, top: int
) -> Iterator[Failure]:
    """Yield the queries with the lowest AP on their own, each with the worst list that it got."""
    precision = sums.query_means()[:, 0, 0]
    for query in np.argsort(precision, kind="stable")[: min(count, np.isfinite(precision).sum())]:
        lists = _lists_of(int(query), trials, compare, top)
        # Draws are alike, and a refinement would be made anew for each.
        yield next(lists) if trials.drawn else min(lists, key=lambda each: each.average_precision)


def _lists_of(query: int, trials: Trials, compare: Compare, top: int) -> Iterator[Failure]:
    for probes in trials.probes:
        for at in np.flatnonzero((probes.views[:, 0] == query) & (probes.k == 1)):
            ((_, block),) = ranked_lists(trials, probes[at : at + 1], compare)
            first_rank, precision, *_ = list_metrics(match_ranks(block))[0]
            listed = None if block.listed is None else block.listed[0]
            rows = np.arange(len(trials.coverage.gallery_person))[probes.rows]
            yield Failure(
                query, 100 * precision, first_rank, rows[rank(block.distances[0], top, listed).rows]
            )


def between_cameras(trials: Trials, compare: Compare) -> np.ndarray:
    """Return [query camera, gallery camera, 2]: rank-1 and mAP, where one camera is searched."""
    coverage = trials.coverage
    count, present = len(coverage.cameras), coverage.gallery_counts()[coverage.query_person] > 0
    table = np.full((count, count, 2), np.nan)
    for camera in range(count):
        views = np.flatnonzero(present[:, camera] & (coverage.query_camera != camera))
        if len(views):
            rows = np.flatnonzero(coverage.gallery_camera == camera)
            probes = Probes("", rows, views[:, None], np.ones(len(views)))
            alone = dataclasses.replace(trials, probes=[probes], exclude_same_camera=False)
            precision, first_rank = sum_metrics(alone, compare).query_means()[views, 0].T
            figures = np.column_stack([100 * (first_rank == 1), precision])
            for source in np.unique(coverage.query_camera[views]):
                table[source, camera] = figures[coverage.query_camera[views] == source].mean(0)
    return table
