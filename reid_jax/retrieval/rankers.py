"""A gallery's rankers, each made on first use: exact, or through an index where it is large."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reid_jax import times
from reid_jax.features import Crops, Rows
from reid_jax.labels import codes, natural_order
from reid_jax.matching.inverted_file import InvertedFile
from reid_jax.matching.methods import Method, check_usable, method_named
from reid_jax.matching.rank import Ranked, Ranker, rank, refiner
from reid_jax.matching.tracks import Tracks
from reid_jax.retrieval.once import Arrays, Once

if TYPE_CHECKING:
    from reid_jax.matching.refinement import Refined

# Sizes past which a search goes through the index; docs/performance.md has the measurements.
# A GRU needs it sooner, as it stores a transformed gallery: the paper's, for each number of views.
EXACT_LEARNED_CROPS = 100_000
EXACT_NUMBERS = 500_000_000  # Crops times width.
CANDIDATES, LEARNED_CANDIDATES = 8_000, 800  # From each camera's nearest cells.


class Scope(NamedTuple):
    """What one list ranks. A time window takes what overlaps it, and nothing with no time."""

    cameras: tuple[str, ...]
    after: float = -math.inf
    before: float = math.inf

    @property
    def has_window(self) -> bool:
        return math.isfinite(self.after) or math.isfinite(self.before)

    def overlaps(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Mark the spans of time that reach into the window."""
        return times.within(last, after=self.after) & times.within(first, before=self.before)

    def within(self, camera: str) -> Scope:
        return self._replace(cameras=(camera,))


class Rankers:
    def __init__(
        self,
        crops: Crops,
        tracks: Tracks,
        train: Crops | None,
        methods: Mapping[str, Method],
        exact: bool | None,
        once: Once,
    ) -> None:
        """`crops` has a row for each of the tracks. Every row here is one of those."""
        self.crops, self.tracks, self.train, self.once = crops.anonymous(), tracks, train, once
        self._methods, self._exact = methods, exact
        names = natural_order(crops.camera)
        self.cameras: list[str] = names.tolist()
        self._camera = codes(crops.camera, names)
        self._rows = np.argsort(self._camera, kind="stable")
        self._place = np.argsort(self._rows, kind="stable")
        edges = [0, *np.bincount(self._camera).cumsum().tolist()]
        self.slices = dict(zip(self.cameras, itertools.starmap(slice, itertools.pairwise(edges))))

    @functools.cached_property
    def by_camera(self) -> Crops:
        """The crops as rankers see them, so that one camera is a slice and not a copy."""
        return self.crops if (np.diff(self._camera) >= 0).all() else self.crops[self._rows]

    def places(self, scope: Scope) -> Rows:
        """Return where a scope's crops are in `by_camera`, in the order of the gallery's rows."""
        if len(scope.cameras) == 1 and not scope.has_window:
            return self.slices[scope.cameras[0]]
        inside = np.isin(self.cameras, scope.cameras)[self._camera]
        if scope.has_window:
            inside &= scope.overlaps(self.tracks.first, self.tracks.last)
        return self._place[inside]

    def rows(self, scope: Scope) -> np.ndarray:
        return self._rows[self.places(scope)]

    def method(self, name: str) -> Method:
        method = method_named(name, self._methods)
        self.once(("usable", name), lambda: check_usable({name: method}, self.crops))
        return method

    def is_exact(self, name: str) -> bool:
        method = self.method(name)
        if method.refinement or self._exact is not None:
            return bool(method.refinement or self._exact)
        if method.learned:
            return len(self.crops) <= EXACT_LEARNED_CROPS
        return self.crops.features.size <= EXACT_NUMBERS

    def ranker(self, name: str) -> Ranker:
        method = self.method(name)
        return self.once(
            ("ranker", name),
            lambda: Ranker(method, self.by_camera, self.train, self._refined(method)),
        )

    def rank(
        self, name: str, views: Crops, scope: Scope, count: int, hidden: Sequence[int] = ()
    ) -> Ranked:
        """Return the `count` crops nearest to the fused views, but for the `hidden` rows."""
        exact, places, wanted = self.is_exact(name), self.places(scope), count + len(hidden)
        rows = self._rows[places] if exact else self._candidates(name, views, scope, wanted)
        if not len(rows):
            return Ranked(rows, np.zeros(0))
        if exact:
            best = rank(self.ranker(name).distances(views, places), wanted)
        else:
            best = rank(Ranker(self.method(name), self.crops[rows]).distances(views), wanted)
        shown = np.flatnonzero(~np.isin(rows[best.rows], hidden))[:count]
        return Ranked(rows[best.rows[shown]], best.distances[shown])

    def _refined(self, method: Method) -> Refined | None:
        if not method.refinement:
            return None
        from reid_jax.matching.refinement import Refined  # SciPy is slow to import.

        def refine() -> Arrays:
            return refiner(method, self.train).refine(self.by_camera).arrays()

        return Refined.from_arrays(self.once.kept(refinement_name(method), refine))

    def _candidates(self, name: str, views: Crops, scope: Scope, count: int) -> np.ndarray:
        """Return the rows of each camera's nearest cells."""
        method = self.method(name)
        least = max(LEARNED_CANDIDATES if method.learned else CANDIDATES, 4 * count)

        def in_camera(camera: str) -> np.ndarray:
            rows, inside = self.rows(Scope((camera,))), self.rows(scope.within(camera))
            if len(inside) <= least:
                return inside
            index = self.once(("cells", camera), lambda: InvertedFile(self.crops.features[rows]))
            centres = Crops(index.centres, np.full(len(index.centres), camera))
            coarse = self.once(("centres", name, camera), lambda: Ranker(method, centres))
            near = rows[index.candidates(coarse.distances(views), least * len(rows) // len(inside))]
            return np.intersect1d(near, inside) if scope.has_window else near

        return np.sort(np.concatenate([np.zeros(0, int), *map(in_camera, scope.cameras)]))


def refinement_name(method: Method) -> str:
    """Return the name that a refinement is kept under, whichever fusion it serves."""
    assert method.refinement
    settings = "-".join(str(int(value)) for value in dataclasses.astuple(method.refinement))
    return f"{'timed' if method.travel_times else 'refined'}-{settings}"
