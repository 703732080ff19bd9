"""A gallery's "no match" thresholds: one for each method, query and scope."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes, groups
from reid_jax.matching.calibration import (
    DRAWS,
    PASSING_TOGETHER,
    Impostors,
    nearest_crops,
    threshold,
)
from reid_jax.matching.rank import Ranked, Ranker, refiner
from reid_jax.matching.travel import with_times
from reid_jax.retrieval.once import Arrays, Once
from reid_jax.retrieval.rankers import Rankers, Scope

TIMED_CANDIDATES = 128  # In each camera. Travel times seldom lift a crop to the top from farther.
WINDOWS = 16
KEPT = ("unit_mean", "adaptive", "adaptive_time")  # The defaults. A user's method may be edited.


class Thresholds:
    def __init__(self, rankers: Rankers, impostors: Crops) -> None:
        self.rankers, self.once = rankers, rankers.once
        self.impostors = Impostors(impostors)
        # A server is asked for ever new time windows, so only the latest keep their tables.
        self._of_window = functools.lru_cache(WINDOWS)(lambda after, before: Once())

    def threshold(
        self, name: str, views: Crops, scope: Scope, rate: float, found: bool
    ) -> float | None:
        """`found` says that the person is known to have crops in the gallery."""
        rankers, count = self.rankers, min(len(views), self.impostors.most_views)
        cameras = [camera for camera in scope.cameras if len(rankers.rows(scope.within(camera)))]
        if not count or not cameras:
            return None
        # A view whose camera is unknown may be from any.
        seen_by = len(set(views.camera.tolist()) - {UNKNOWN}) + int((views.camera == UNKNOWN).sum())
        if (seen_by := min(seen_by, len(rankers.cameras))) > 1:
            rate *= self.once(
                ("shortfall", count, seen_by), lambda: self.impostors.shortfall(count, seen_by)
            )
        if not rankers.is_exact(name):
            jobs = [(name, count, scope.within(camera)) for camera in cameras]
            nearest = [self.once(job, functools.partial(self._by_index, *job)) for job in jobs]
            return threshold(np.min(nearest, axis=0)[None], rate)
        kinds = self._kinds(name, scope)
        tables = [
            self._table(name, count, scope, each) for each in (kinds[-1:] if found else kinds)
        ]
        nearest, timed = [], False
        for camera in cameras:
            index, rows = rankers.cameras.index(camera), rankers.slices[camera]
            distances = np.array([table[f"distances-{index}"] for table in tables])
            if (prior := rankers.ranker(name).prior(views, rows)) is not None:
                near = np.array([table[f"rows-{index}"] for table in tables])
                distances, timed = distances - prior.mean(0)[near - rows.start], True
            nearest.append(distances.min(-1))
        return threshold(np.min(nearest, axis=0), rate * PASSING_TOGETHER if timed else rate)

    def prepare(self, name: str) -> None:
        for views, linked in self._usual_tables(name):
            self._table(name, views, Scope(()), linked)

    def carry_over(self, name: str, earlier: Thresholds, old: np.ndarray) -> None:
        """Make a method's tables from those of this gallery when it had only the places `old`."""
        rankers, count = self.rankers, self._candidates(name)
        same_people = np.array_equal(
            earlier.impostors.crops.features, self.impostors.crops.features
        )
        if not (same_people and earlier.rankers.cameras == rankers.cameras):
            return
        new = np.delete(np.arange(len(rankers.crops)), old)
        by_camera = groups(codes(rankers.by_camera.camera[new], np.array(rankers.cameras)))

        @functools.cache
        def nearest_new(views: int, index: int) -> Ranked:
            searches = self.impostors.searches(views)
            return nearest_crops(
                rankers.ranker(name), searches, views, new[by_camera[index]], count
            )

        for views, linked in self._usual_tables(name) if rankers.is_exact(name) else ():
            before, table = earlier._table(name, views, Scope(()), linked), {}
            for index in range(len(rankers.cameras)):
                found = [Ranked(old[before[f"rows-{index}"]], before[f"distances-{index}"])]
                if index < len(by_camera) and len(by_camera[index]):
                    found.append(nearest_new(views, index))
                rows, distances = map(np.hstack, zip(*found))
                best = np.argsort(distances, axis=1, kind="stable")[:, :count]
                table[f"rows-{index}"] = np.take_along_axis(rows, best, 1).astype(np.int32)
                table[f"distances-{index}"] = np.take_along_axis(distances, best, 1)
            self.once.kept(_key(name, views, linked), table.copy)

    def _candidates(self, name: str) -> int:
        return TIMED_CANDIDATES if self.rankers.method(name).travel_times else 1

    def _usual_tables(self, name: str) -> Iterator[tuple[int, bool]]:
        kinds = self._kinds(name, Scope(tuple(self.rankers.cameras[:1])))
        return itertools.product(range(1, self.impostors.most_views + 1), kinds)

    def _kinds(self, name: str, scope: Scope) -> tuple[bool, ...]:
        """Return whether the impostors are linked into the gallery, for each kind of stranger.

        One whom a camera never saw may still be in the others, and links to their crops there draw
        look-alikes nearer. So for one camera both kinds count, until a crop is confirmed.
        """
        one_of_several = len(scope.cameras) == 1 < len(self.rankers.cameras)
        links = self.rankers.method(name).links_cameras
        return (False, True) if one_of_several and links else (False,)

    def _table(self, name: str, views: int, scope: Scope, linked: bool) -> Arrays:
        """Return, by camera, the crops that are nearest to each impostor's search."""
        rankers, count = self.rankers, self._candidates(name)

        def measure() -> Arrays:
            ranker = self._with_impostors(name) if linked else rankers.ranker(name)
            searches = self.impostors.searches(views)
            table = {}
            for index, camera in enumerate(rankers.cameras):
                if len(rankers.rows(own := scope.within(camera))):
                    found = nearest_crops(ranker, searches, views, rankers.places(own), count)
                    table[f"distances-{index}"], table[f"rows-{index}"] = (
                        found.distances,
                        found.rows,
                    )
            return table

        key = _key(name, views, linked)
        if scope.has_window:
            return self._of_window(scope.after, scope.before)(key, measure)
        return self.once.kept(key, measure) if name in KEPT else self.once(key, measure)

    def _with_impostors(self, name: str) -> Ranker:
        rankers, method = self.rankers, self.rankers.method(name)

        def link_in() -> Ranker:
            theirs = self.impostors.crops
            theirs = theirs[np.isin(theirs.camera, rankers.cameras)]
            everyone = rankers.by_camera + with_times(theirs)
            refined, old = rankers.ranker(name).refined, np.arange(len(rankers.crops))
            assert refined
            refined = refiner(method, rankers.train).extend(refined, everyone, old)
            return Ranker(method, everyone, rankers.train, refined)

        return self.once(("with impostors", name), link_in)

    def _by_index(self, name: str, views: int, scope: Scope) -> np.ndarray:
        """Each search costs a pass through the index, so each person makes only one."""
        searches = self.impostors.searches(views)
        nearest = np.full(len(searches) // views, np.nan)
        for index in range(0, len(nearest), DRAWS):
            best = self.rankers.rank(name, searches[index * views : (index + 1) * views], scope, 1)
            nearest[index] = best.distances.min(initial=math.inf)
        return nearest


def _key(name: str, views: int, linked: bool) -> str:
    return f"impostors-{name}-{views}{'-linked' * linked}"
