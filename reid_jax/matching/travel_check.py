"""Decides, with no label, on which routes a gallery's times say anything.

It is given groups that were found by appearance alone. Their gaps then owe nothing to the times
that are on trial, so gaps that a table foretells for groups which it never saw are evidence.
"""

from typing import NamedTuple

import numpy as np

from reid_jax.features import Crops
from reid_jax.matching.travel import (
    Gaps,
    Route,
    Table,
    TravelTimes,
    gaps_by_route,
    times_by_camera,
)

FOLDS = 4
# In nats, summed over groups. By Markov, random times gain x less than e⁻ˣ of the time.
PROOF, ROUTE_PROOF = 7.0, 2.0  # Of all the routes, and then of each.
REFUTAL = 3.0  # The loss at which labelled people's times count as stale.


class Verdict(NamedTuple):
    own: frozenset[Route]  # Those whose times are learned from the gallery's groups.
    given: dict[Route, Table]  # The labelled people's, where the gallery has none better.
    proven: bool  # Whether times between cameras have shown their use.

    def travel_times(self, crops: Crops, group: np.ndarray) -> TravelTimes | None:
        learned = TravelTimes.of_people(crops, group).tables if self.own else {}
        tables = self.given | {route: learned[route] for route in learned if route in self.own}
        return TravelTimes(tables, self.proven) if tables else None


def judge(
    crops: Crops, group: np.ndarray, labelled: TravelTimes | None, partnered: np.ndarray
) -> Verdict:
    """Choose for each route between the groups' own times, the labelled people's, and none.

    `partnered` says whether crops seem to have partners in other cameras, and in their own.
    Without them the groups are look-alikes, who cannot refute the labelled people's times.
    """
    times, given = times_by_camera(crops), labelled.tables if labelled else {}
    ours: dict[Route, float] = {}
    theirs: dict[Route, float] = {}
    for (start, end), gaps in gaps_by_route(crops, group):
        if start <= end:  # The way back has the same gaps, negated.
            ours[start, end] = _held_out_gain(gaps, times[start], times[end])
            if table := given.get((start, end)):
                theirs[start, end] = _gain(table, gaps)

    own, kept, proven, stale = set(), set(), False, False
    for within in (False, True):
        ours_here, theirs_here = (
            {route: gain for route, gain in gains.items() if (route[0] == route[1]) == within}
            for gains in (ours, theirs)
        )
        learnable, borne_out = _proves(ours_here), _proves(theirs_here)
        refutable = learnable or stale or partnered[int(within)]
        stale |= refutable and sum(theirs_here.values()) < -REFUTAL
        for route in (r for r in given if r[0] <= r[1] and (r[0] == r[1]) == within):
            if not refutable or theirs.get(route, 0) > (REFUTAL if stale else -REFUTAL):
                kept.add(route)
        if learnable:
            rivals = {} if stale else theirs
            own |= {r for r, gain in ours_here.items() if gain > max(rivals.get(r, 0), ROUTE_PROOF)}
        proven |= not within and (learnable or borne_out)
    given = {route: table for route, table in given.items() if (min(route), max(route)) in kept}
    return Verdict(frozenset(own | {(end, start) for start, end in own}), given, proven)


def _proves(gains: dict[Route, float]) -> bool:
    """Say whether the routes gain together, or some do by more than trying them all explains."""
    each = np.array(list(gains.values()))
    return max(each.sum(), np.maximum(each - np.log(len(each) + 1), 0).sum()) > PROOF


def _gain(table: Table, gaps: Gaps) -> float:
    """Return the log-likelihood ratio of the groups' gaps, if half of the groups are wrong."""
    return float(np.log((1 + gaps.average(np.exp(table(gaps.seconds)))) / 2).sum())


def _held_out_gain(gaps: Gaps, leaving: np.ndarray, arriving: np.ndarray) -> float:
    if gaps.person.max() + 1 < FOLDS:
        return 0
    folds = (gaps.person % FOLDS == fold for fold in range(FOLDS))
    return sum(_gain(Table.fit(gaps.of(~f), leaving, arriving), gaps.of(f)) for f in folds)
