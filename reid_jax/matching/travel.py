"""Travel times between cameras, learned from labelled people or from a gallery's own groups."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes, groups, natural_order, pairs_within

# Similarity for each nat of evidence: in a link, and in a search, where the averaged vectors have
# already taken some of it in.
WEIGHT, SEARCH_WEIGHT = 0.05, 0.025
UNUSUAL = 0.1  # The share of people assumed to take any time at all. It bounds the penalty.
MAX_SIGHTINGS = 8  # Of one person in one camera; more would add only pairs that look alike.
MAX_LEAVING = 1_000  # Crops of a camera that show what gaps two people have.
MAX_PEOPLE = 900  # More on one route make its bins no finer.
TICK = 1e-3  # Gaps are rounded to it, so that a clock's offset moves none across a bin's edge.

Route = tuple[str, str]  # From one camera to another, or to itself.


class Gaps(NamedTuple):
    """The times from a person's crops in one camera to their crops in another."""

    seconds: np.ndarray
    person: np.ndarray  # From 0.

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return each person's mean of a value for each gap."""
        return np.bincount(self.person, values) / np.bincount(self.person)

    def of(self, chosen: np.ndarray) -> Gaps:
        return Gaps(self.seconds[chosen], np.unique(self.person[chosen], return_inverse=True)[1])


class Table(NamedTuple):
    """For one route, how much likelier each bin of the gap is for one person than for two."""

    edges: np.ndarray
    evidence: np.ndarray  # In nats. There is one more than there are edges.
    summary: np.ndarray  # The number of people, and the quartiles of their gaps.

    @classmethod
    def fit(cls, gaps: Gaps, leaving: np.ndarray, arriving: np.ndarray) -> Self:
        """`leaving` and `arriving` are the sorted times of all crops in the two cameras."""
        counts = np.bincount(gaps.person)
        people, order = len(counts), np.argsort(gaps.seconds, kind="stable")
        # Each person counts once, however many crops they have.
        seconds, weights = gaps.seconds[order], 1 / counts[gaps.person[order]] / people

        def quantiles(shares: np.ndarray) -> np.ndarray:
            return seconds[np.searchsorted(weights.cumsum(), shares - 1e-9)]

        inner = quantiles(np.linspace(0, 1, int(4 * min(people, MAX_PEOPLE) ** 0.5))[1:])
        edges = np.unique(np.r_[seconds[0] - TICK, inner]) + TICK / 2
        same = np.bincount(np.searchsorted(edges, seconds), weights, len(edges) + 1)
        leaving = leaving[:: -(-len(leaving) // MAX_LEAVING)]
        below = np.searchsorted(arriving, leaving + edges[:, None]).mean(1) / len(arriving)
        anyone = np.maximum(np.diff(below, prepend=0, append=1), 1 / (len(leaving) * len(arriving)))
        trust = (1 - UNUSUAL) * people / (people + 5)
        evidence = np.log(1 - trust + trust * same / anyone).astype(np.float32)
        return cls(edges, evidence, np.r_[people, quantiles(np.array([0.25, 0.5, 0.75]))])

    def __call__(self, gaps: np.ndarray) -> np.ndarray:
        return self.evidence[np.searchsorted(self.edges, gaps)] * np.isfinite(gaps)

    def between(self, leaving: np.ndarray, arriving: np.ndarray) -> np.ndarray:
        """Return [leaving, arriving], where `arriving` is sorted, with its unknown times last."""
        timed = int(np.searchsorted(arriving, np.inf))
        # Along sorted times each bin is one run, and writing runs beats looking up every gap.
        ends = np.searchsorted(arriving[:timed], leaving[:, None] + self.edges)
        ends = np.column_stack([ends, np.tile([timed, len(arriving)], (len(leaving), 1))])
        values = np.append(self.evidence, np.float32(0)) * np.isfinite(leaving)[:, None]
        runs = np.repeat(values.ravel(), np.diff(ends, prepend=0).ravel())
        return runs.reshape(len(leaving), len(arriving))


class Journey(NamedTuple):
    """What is known of one route. A negative time means that `end` saw them first."""

    start: str
    end: str
    people: int
    lower_quartile: float  # In seconds.
    median: float
    upper_quartile: float


class TravelTimes:
    """For each ordered pair of cameras, how much likelier a gap is for one person than for two."""

    def __init__(self, tables: Mapping[Route, Table], proven: bool = False) -> None:
        """`proven` says that a gallery's own links bear the times out."""
        self.tables, self.proven = dict(tables), proven

    @classmethod
    def of_people(cls, crops: Crops, person: np.ndarray) -> Self:
        """Learn from crops whose people are numbered from 0."""
        times = times_by_camera(crops)
        found = gaps_by_route(crops, person)
        return cls({(a, b): Table.fit(gaps, times[a], times[b]) for (a, b), gaps in found})

    @property
    def cameras(self) -> set[str]:
        """Those for which any travel time is known."""
        return {start for start, _ in self.tables}

    def journeys(self) -> list[Journey]:
        """Summarise each route, in the cameras' natural order."""
        place = natural_order(np.array(list(self.cameras))).tolist().index
        routes = sorted(self.tables, key=lambda route: tuple(map(place, route)))
        summaries = (self.tables[route].summary.tolist() for route in routes)
        return [Journey(a, b, int(n), *gaps) for (a, b), (n, *gaps) in zip(routes, summaries)]

    def knows(self, views: Crops) -> bool:
        """Say whether any view's time and camera give evidence."""
        return views.time is not None and not self.cameras.isdisjoint(
            views.camera[np.isfinite(views.time)].tolist()
        )

    def evidence(self, start: str, end: str, gaps: np.ndarray) -> np.ndarray:
        """Return log-likelihood ratios: 0 for an unknown time, or a pair that nobody walked."""
        table = self.tables.get((start, end))
        return table(gaps) if table else np.zeros(gaps.shape, np.float32)

    def bonus(self, views: Crops, camera: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the extra similarity of timed views to crops with those cameras and times."""
        assert views.time is not None
        evidence = np.zeros((len(views), len(time)), np.float32)
        for end in self.cameras:
            columns = np.flatnonzero(camera == end)
            for start in set(views.camera.tolist()):
                own = np.flatnonzero(views.camera == start)[:, None]
                evidence[own, columns] = self.evidence(start, end, time[columns] - views.time[own])
        # On a binary grid, sums of bonuses are exact in any order.
        return np.round(evidence * (SEARCH_WEIGHT * 2**18)) / 2**18

    def arrays(self) -> dict[str, np.ndarray]:
        tables = self.tables.values()
        joined = {name: np.concatenate(parts) for name, parts in zip(Table._fields, zip(*tables))}
        sizes = np.array([len(table.edges) for table in tables])
        routes, proven = np.array(list(self.tables)), np.array(self.proven)
        return joined | {"routes": routes, "sizes": sizes, "proven": proven}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        sizes = arrays["sizes"]
        edges = np.split(arrays["edges"], sizes.cumsum()[:-1])
        evidence = np.split(arrays["evidence"], (sizes + 1).cumsum()[:-1])
        tables = map(Table, edges, evidence, arrays["summary"].reshape(len(sizes), -1))
        return cls(dict(zip(map(tuple, arrays["routes"].tolist()), tables)), bool(arrays["proven"]))


class Bonus:
    """What travel times add to the similarity of one set of crops among themselves."""

    def __init__(self, travel: TravelTimes, crops: Crops) -> None:
        assert crops.time is not None
        self.tables, self.time = travel.tables, crops.time
        self.names, self.camera = natural_order(crops.camera).tolist(), codes(crops.camera)

    def of_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        evidence = np.zeros(len(first), np.float32)
        for table, own in self._routes(self.camera[first], self.camera[second]):
            evidence[own] = table(self.time[second[own]] - self.time[first[own]])
        return WEIGHT * evidence

    def add_to(self, tile: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        """Add to [rows, columns], whose columns are one camera's, in order of time."""
        for table, own in self._routes(self.camera[rows], self.camera[columns[0]]):
            weighted = table._replace(evidence=WEIGHT * table.evidence)
            run = slice(own[0], own[-1] + 1) if own[-1] - own[0] < len(own) else own
            tile[run] += weighted.between(self.time[rows[own]], self.time[columns])

    def _routes(self, start: np.ndarray, end: np.ndarray) -> Iterator[tuple[Table, np.ndarray]]:
        for route, own in _by_route(self.names, start, end):
            if table := self.tables.get(route):
                yield table, own


def has_times(crops: Crops | None) -> bool:
    return crops is not None and crops.time is not None and bool(np.isfinite(crops.time).any())


def with_times(crops: Crops) -> Crops:
    """Return anonymous crops with a time column, so that joining them drops no known time."""
    time = np.full(len(crops), np.nan) if crops.time is None else crops.time
    return Crops(crops.features, crops.camera, time=time)


def times_by_camera(crops: Crops) -> dict[str, np.ndarray]:
    assert crops.time is not None
    camera = np.where(np.isfinite(crops.time), codes(crops.camera), -1)
    names = natural_order(crops.camera).tolist()
    return {name: np.sort(crops.time[own]) for name, own in zip(names, groups(camera))}


def gaps_by_route(crops: Crops, person: np.ndarray) -> Iterator[tuple[Route, Gaps]]:
    assert crops.time is not None
    time, camera = crops.time, codes(crops.camera)
    rows = np.flatnonzero(np.isfinite(time) & (crops.camera != UNKNOWN))
    rows = rows[np.lexsort((time[rows], camera[rows], person[rows]))]
    stay = person[rows].astype(np.int64) * (camera.max() + 1) + camera[rows]
    start, end = np.searchsorted(stay, stay), np.searchsorted(stay, stay, "right")
    rows = rows[(np.arange(len(rows)) - start) % -((start - end) // MAX_SIGHTINGS) == 0]
    one, other = rows[pairs_within(person[rows])]
    first, second = np.r_[one, other], np.r_[other, one]
    gaps = Gaps(np.round((time[second] - time[first]) / TICK) * TICK, person[first])
    for route, own in _by_route(
        natural_order(crops.camera).tolist(), camera[first], camera[second]
    ):
        yield route, gaps.of(own)


def _by_route(
    names: list[str], start: np.ndarray, end: np.ndarray
) -> Iterator[tuple[Route, np.ndarray]]:
    routes, which = np.unique(start * len(names) + end, return_inverse=True)
    for route, own in zip(routes.tolist(), groups(which)):
        yield (names[route // len(names)], names[route % len(names)]), own
