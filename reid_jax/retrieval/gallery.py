"""A gallery that is ready to be searched, by any number of searches at once."""

from __future__ import annotations  # So that `inspect.signature` works on a public class.

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from reid_jax.errors import UserError, check_choice
from reid_jax.features import Crops
from reid_jax.matching.calibration import strangers
from reid_jax.matching.methods import METHODS, Method, ran_without, shortfalls
from reid_jax.matching.tracks import Tracks, pooled
from reid_jax.matching.travel import has_times
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.once import Keep, Once
from reid_jax.retrieval.origins import Origins
from reid_jax.retrieval.rankers import Rankers, Scope
from reid_jax.retrieval.thresholds import Thresholds

if TYPE_CHECKING:
    from reid_jax.retrieval.pictures import Pictures

FALSE_MATCH_RATE = 0.05
# The most work, as crops² × (width + what a pair costs besides), that the default method spends on
# a refinement which is not kept.
PASSING_WORK, PAIR_COST = 10**12, 250


class Gallery:
    def __init__(
        self,
        crops: Crops,
        *,
        train: Crops | None = None,
        held_out: Crops | None = None,
        learned: Mapping[str, Method] | None = None,
        false_match_rate: float = FALSE_MATCH_RATE,
        exact: bool | None = None,
        pictures: Pictures | None = None,
        ids: np.ndarray | None = None,
        origins: Origins | None = None,
        keep: Keep | None = None,
    ) -> None:
        """`train` serves the adaptive methods. `held_out`, of this site, calibrates "no match"."""
        if not 0 < false_match_rate < 1:
            raise UserError(f"The false-match rate is {false_match_rate}; give a share like 0.05.")
        self.crops = crops = crops.checked()
        self.train = (train := _labelled(train, "train", crops)) and pooled(train)
        self.held_out = _labelled(held_out, "held_out", crops)
        self.false_match_rate, self.pictures, self._ids = false_match_rate, pictures, ids
        self.gone: frozenset[int] = frozenset()  # Rows found to have lost their pictures.

        methods, self._once = {**METHODS, **(learned or {})}, Once(keep)
        self._thresholds = Once()  # They hold `_once`, and a cycle would keep erased vectors.
        self.origins, self.tracks = origins, self._tracks(origins)
        # What is ranked: a row for each track, and for each crop that is in none.
        self.pooled = crops = crops if crops.track is None else self.tracks.pooled(crops)
        self.rankers = Rankers(crops, self.tracks, self.train, methods, exact, self._once)
        self.cameras = self.rankers.cameras
        self.methods = [name for name, m in methods.items() if not m.why_unusable(crops)]
        work = len(crops) ** 2 * (crops.features.shape[1] + PAIR_COST)
        refines = "adaptive" in self.methods and (keep or work <= PASSING_WORK)
        self.default_method = "adaptive" if refines else "unit_mean"  # If no time is given.

    def default_for(self, query: Crops) -> str:
        """Return `adaptive_time` if the query has a time and the gallery's have proved useful."""
        if self.default_method == "adaptive" and has_times(query) and has_times(self.pooled):
            travel = self.rankers.ranker("adaptive_time").travel
            if travel and travel.proven:
                return "adaptive_time"
        return self.default_method

    @property
    def default_methods(self) -> list[str]:
        """Those that any query may get."""
        return list(dict.fromkeys([self.default_method, self.default_for(self.pooled)]))

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return crop_ids(self.crops) if self._ids is None else self._ids

    def row_of(self, id: str | None) -> int | None:
        return self._once("rows", lambda: dict(zip(self.ids.tolist(), itertools.count()))).get(id)

    def rows_in(self, camera: str) -> np.ndarray:
        """Return the crops that a camera's list can show: one of each track."""
        check_choice("camera", camera, self.cameras)
        return self.tracks.shown[self.rankers.rows(Scope((camera,)))]

    def views(self, rows: Sequence[int]) -> Crops:
        """Return some crops as a search fuses them: each as its whole track."""
        return self.pooled[self.tracks.of_crop[np.array(rows, int)]]

    def picture(self, row: int) -> bytes | None:
        """Return the file that a crop's vector was made from, if it is still at hand."""
        return self.pictures.read(self.crops[row : row + 1]) if self.pictures else None

    def find_gone(self, rows: Sequence[int]) -> bool:
        """Add to `gone` the rows whose pictures have been removed or replaced. Say if any have."""
        if not self.pictures:
            return False
        asked = np.array(rows, int)
        marks = self.pictures.gone(self.crops[asked], self.ids[asked].tolist())
        if gone := list(itertools.compress(rows, marks)):
            self.gone = self.gone.union(gone)
        return bool(gone)

    def shortfalls(self, method: str) -> list[str]:
        """Return a note if the method lacks one of its parts on this gallery."""
        own = self.rankers.method(method)
        if own.travel_times and (part := self.rankers.ranker(method).untimed()):
            return [ran_without(method, part)]
        return shortfalls({method: own}, self.train)

    def threshold(
        self, method: str, views: Crops, scope: Scope, found: bool = False
    ) -> float | None:
        """Return the distance past which nothing is a match, where it can be calibrated."""
        thresholds = self.thresholds()
        rate = self.false_match_rate
        return thresholds.threshold(method, views, scope, rate, found) if thresholds else None

    def prepare(self, method: str) -> None:
        """Do now what a method's first searches would wait for."""
        if self.rankers.is_exact(method):
            self.rankers.ranker(method)
            if thresholds := self.thresholds():
                thresholds.prepare(method)

    def thresholds(self) -> Thresholds | None:
        """Return what calibrates "no match", if there are held-out people."""
        if not (people := self.held_out):
            return None

        def make() -> Thresholds:
            kept = self._once.kept("strangers", lambda: {"rows": strangers(people, self.crops)})
            return Thresholds(self.rankers, pooled(people[kept["rows"]]))

        return self._thresholds("thresholds", make)

    def _tracks(self, origins: Origins | None) -> Tracks:
        if self.crops.track is None or origins is None:
            return Tracks.of(self.crops)
        return Tracks(**self._once.kept("tracks", lambda: origins.tracks(self.crops)._asdict()))


def _labelled(crops: Crops | None, name: str, gallery: Crops) -> Crops | None:
    if not crops:
        return None
    crops = crops.checked(f"`{name}.")
    if crops.person is None or crops.features.shape[1] != gallery.features.shape[1]:
        raise UserError(f"`{name}` needs a person for each crop, and the gallery's width.")
    return crops
