"""Runs a protocol's trials with one method, in blocks, and sums the metrics by person and by k."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reid_jax.evaluation.metrics import DistanceBlock, list_metrics, match_ranks
from reid_jax.evaluation.protocols import Probes, Trials
from reid_jax.features import Crops, Rows
from reid_jax.labels import codes, groups
from reid_jax.matching.distances import BLOCK, blocks
from reid_jax.matching.fusions import Fuse
from reid_jax.matching.rank import Ranker

CURVE_RANKS = 50
CURVE = tuple(f"rank{rank}" for rank in range(1, CURVE_RANKS + 1))
MEASURES = (*CURVE, "mAP", "mAP_trapezoid", "mINP", "first_rank")
FUSED_BLOCK = 1 << 20  # Entries fused and ranked at once: few enough to stay in cache.

# From query rows and gallery rows to the function that fuses those views.
Compare = Callable[[np.ndarray, Rows], Fuse]


@dataclass(frozen=True)
class MetricSums:
    """Sums by person, so that a bootstrap can resample people. Metrics are percentages."""

    names: np.ndarray
    queries: np.ndarray  # [people, most views]
    sums: np.ndarray  # [people, most views, MEASURES]
    by_query: np.ndarray | None = None  # [query rows, most views, 3]: trials, AP and first rank.

    @property
    def ks(self) -> list[int]:
        return (np.flatnonzero(self.queries.any(0)) + 1).tolist()

    def __add__(self, other: MetricSums) -> MetricSums:
        return MetricSums(self.names, self.queries + other.queries, self.sums + other.sums)

    def __truediv__(self, count: int) -> MetricSums:
        return MetricSums(self.names, self.queries / count, self.sums / count)

    @classmethod
    def of_splits(cls, splits: Sequence[MetricSums]) -> MetricSums:
        """Pool the test people of several splits. One who is in several is still one person."""
        names = np.array(list(dict.fromkeys(np.concatenate([each.names for each in splits]))))
        shape = len(names), min(each.queries.shape[1] for each in splits)
        pooled = cls(names, np.zeros(shape), np.zeros((*shape, len(MEASURES))))
        for each in splits:
            pooled.queries[codes(each.names, names)] += each.queries[:, : shape[1]]
            pooled.sums[codes(each.names, names)] += each.sums[:, : shape[1]]
        return pooled

    def means(self, k: int) -> dict[str, float]:
        means = self.sums[:, k - 1].sum(0) / self.queries[:, k - 1].sum()
        return dict(zip(MEASURES, means.tolist()))

    def query_means(self) -> np.ndarray:
        """Return [query rows, most views, 2]: AP and first rank over a query's trials, or NaN."""
        assert self.by_query is not None
        with np.errstate(invalid="ignore"):
            return self.by_query[..., 1:] / self.by_query[..., :1]


def by_ranker(ranker: Ranker, query: Crops) -> Compare:
    anonymous = query.anonymous()
    return lambda views, rows: ranker.compare(anonymous[views], rows)


def by_distances(distances: Callable[[np.ndarray], np.ndarray]) -> Compare:
    """For single views, from a function of query rows to their distances to the whole gallery."""

    def compare(views: np.ndarray, rows: Rows) -> Fuse:
        block = distances(views)[:, rows]
        return lambda sets, searched: block[sets[:, 0]]

    return compare


def sum_metrics(trials: Trials, compare: Compare, *, fused: bool = True) -> MetricSums:
    """Score every probe. With `fused=False` each view searches alone, and metrics are averaged."""
    shape = (trials.coverage.people, trials.most_views)
    queries, firsts = np.zeros(shape), np.zeros((*shape, CURVE_RANKS + 1))
    others = np.zeros((*shape, 4))
    by_query = np.zeros((len(trials.coverage.query_person), trials.most_views, 3))
    for probes in trials.probes:
        ranked, owner, source = (probes, slice(None), slice(None)) if fused else _alone(probes)
        metrics = np.empty((len(ranked.views), 4))
        for index, lists in ranked_lists(trials, ranked, compare):
            metrics[index] = list_metrics(match_ranks(lists))
        first, precisions = metrics[source, 0], 100 * metrics[source, 1:]
        k = probes.k[owner]
        weight = probes.weight[owner] / (1 if fused else k)
        cell = trials.coverage.query_person[probes.views[owner, 0]], k - 1
        np.add.at(queries, cell, weight)
        np.add.at(firsts, (*cell, np.minimum(first - 1, CURVE_RANKS).astype(int)), 100 * weight)
        np.add.at(others, cell, weight[:, None] * np.column_stack([precisions, first]))
        figures = weight[:, None] * np.column_stack([np.ones(len(k)), precisions[:, 0], first])
        for view in ranked.views[source].T:
            np.add.at(by_query, (view[view >= 0], k[view >= 0] - 1), figures[view >= 0])
    return MetricSums(
        trials.coverage.names,
        queries,
        np.concatenate([firsts.cumsum(-1)[..., :-1], others], axis=-1),
        by_query,
    )


def ranked_lists(
    trials: Trials, probes: Probes, compare: Compare
) -> Iterator[tuple[np.ndarray, DistanceBlock]]:
    """Yield blocks of probes, by index, with their lists."""
    coverage, k = trials.coverage, probes.k
    camera = coverage.gallery_camera[probes.rows]
    find_matches = _match_finder(coverage.gallery_person[probes.rows], coverage.people)
    in_gallery = np.unique(coverage.gallery_camera)

    def lists(index: np.ndarray, views: np.ndarray, fuse: Fuse) -> DistanceBlock:
        sets = probes.views[index, : k[index[0]]]
        matches = find_matches(coverage.query_person[sets[:, 0]])
        searched = listed = None
        if probes.trial_cameras:
            cameras = probes.trial_cameras.searched(index)
            searched, listed = cameras[:, in_gallery], cameras.take(camera, axis=1)
        elif trials.exclude_same_camera:
            listed = np.ones((len(index), len(camera)), bool)
            own = (matches >= 0) & (camera[matches] == coverage.query_camera[sets])
            listed[own.nonzero()[0], matches[own]] = False
        if listed is not None:
            matches[~np.take_along_axis(listed, matches, 1)] = -1
        return DistanceBlock(fuse(np.searchsorted(views, sets), searched), matches, listed)

    for block in _person_blocks(coverage.query_person, probes.views, max(64, BLOCK // len(camera))):
        views = np.setdiff1d(probes.views[block], -1)
        fuse = compare(views, probes.rows)
        for size in np.unique(k[block]):
            alike = block[k[block] == size]
            for part in blocks(len(alike), len(camera), FUSED_BLOCK, at_least=32):
                yield alike[part], lists(alike[part], views, fuse)


def _person_blocks(person: np.ndarray, views: np.ndarray, size: int) -> list[np.ndarray]:
    """Group probes so that each group has about `size` views, whose distances it shares."""
    used = np.setdiff1d(views, -1)
    place = np.zeros(len(person) + 1, int)  # The last entry serves the padding.
    place[used[np.argsort(person[used], kind="stable")]] = np.arange(len(used))
    return [block for block in groups(place[views].max(1) // size) if len(block)]


def _match_finder(gallery_person: np.ndarray, people: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from people to their gallery columns, padded with -1."""
    order = np.argsort(gallery_person, kind="stable")
    starts = np.searchsorted(gallery_person[order], np.arange(people + 1))

    def find(person: np.ndarray) -> np.ndarray:
        first, end = starts[person, None], starts[person + 1, None]
        places = first + np.arange((end - first).max())
        return np.where(places < end, order.take(places, mode="clip"), -1)

    return find


def _alone(probes: Probes) -> tuple[Probes, Rows, Rows]:
    """Return the distinct one-view probes, and for each view its old probe and its new one."""
    owner, step = np.nonzero(probes.views >= 0)
    view = probes.views[owner, step]
    if probes.trial_cameras:  # No two of a trial's probes share a view.
        trials = probes.trial_cameras._replace(of_probe=probes.trial_cameras.of_probe[owner])
        return (
            dataclasses.replace(probes, views=view[:, None], trial_cameras=trials),
            owner,
            slice(None),
        )
    distinct, source = np.unique(view, return_inverse=True)
    return dataclasses.replace(probes, views=distinct[:, None]), owner, source
