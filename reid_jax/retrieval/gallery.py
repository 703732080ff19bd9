"""A gallery that is ready to be searched, by any number of searches at once."""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reid_jax.errors import UserError, check_choice
from reid_jax.features import Crops
from reid_jax.labels import codes, natural_order
from reid_jax.matching.calibration import Impostors
from reid_jax.matching.distances import nearest
from reid_jax.matching.fusions import Matcher, Method
from reid_jax.matching.inverted_file import InvertedFile
from reid_jax.matching.methods import GRUS, LINKS_CAMERAS, METHODS, check_usable, why_unusable

FALSE_MATCH_RATE = 0.05
DEFAULT_ADAPTIVE_WORK = 10**12  # Crops squared times width. More takes too long for a default.
# Sizes past which a search goes through the index; docs/performance.md has the measurements.
# A GRU needs it sooner, as it transforms and stores the gallery again for each number of views.
EXACT_GRU_CROPS = 100_000
EXACT_NUMBERS = 500_000_000  # Crops times width.
CANDIDATES, GRU_CANDIDATES = 8_000, 800  # From each camera's nearest cells.


class Ranked(NamedTuple):
    rows: np.ndarray  # Of the gallery, best first.
    distances: np.ndarray


class Gallery:
    def __init__(
        self,
        crops: Crops,
        *,
        train: Crops | None = None,
        held_out: Crops | None = None,
        borrowed: bool = False,
        learned: Mapping[str, Method] | None = None,
        false_match_rate: float = FALSE_MATCH_RATE,
        exact: bool | None = None,
    ) -> None:
        """`train` serves the adaptive methods, and `held_out` calibrates "no match".

        `borrowed` says that those people come from other data, so the rate may not hold here.
        """
        if not 0 < false_match_rate < 1:
            raise UserError(f"The false-match rate is {false_match_rate}; give a share like 0.05.")
        self.crops, self.train, self.held_out, self.borrowed = crops, train, held_out, borrowed
        self.false_match_rate, self._exact = false_match_rate, exact
        self._methods = {**METHODS, **(learned or {})}
        self.cameras: list[str] = natural_order(crops.camera).tolist()
        # Methods see the crops camera by camera, so that one camera is a slice and not a copy.
        camera = codes(crops.camera)
        self._rows = np.argsort(camera, kind="stable")
        edges = [0, *np.bincount(camera).cumsum().tolist()]
        self._slices = dict(zip(self.cameras, itertools.starmap(slice, itertools.pairwise(edges))))
        self.methods = [name for name in self._methods if not why_unusable(name, crops, train)]
        small = (
            len(crops) * crops.features.size <= DEFAULT_ADAPTIVE_WORK and "adaptive" in self.methods
        )
        self.default_method = "adaptive" if small else "unit_mean"
        self._made: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def rows_in(self, camera: str) -> np.ndarray:
        check_choice("camera", camera, self._slices)
        return self._rows[self._slices[camera]]

    def check_method(self, method: str) -> None:
        if method not in self.methods:
            check_choice("method", method, self._methods)
            check_usable([method], self.crops, self.train)

    def is_exact(self, method: str) -> bool:
        if self._exact is not None:
            return self._exact
        if method in GRUS:
            return len(self.crops) <= EXACT_GRU_CROPS
        return method.startswith("adaptive") or self.crops.features.size <= EXACT_NUMBERS

    def rank(self, method: str, views: Crops, camera: str, count: int) -> Ranked:
        """Return a camera's `count` nearest crops to the fused views."""
        rows = self.rows_in(camera)
        if self.is_exact(method):
            distances = _distances(self._matcher(method), views, self._slices[camera])
        else:
            cells = self._once(("cells", camera), lambda: InvertedFile(self.crops.features[rows]))
            centres = Crops(cells.centres, np.full(len(cells.centres), camera))
            coarse = self._once(
                (method, camera), lambda: self._methods[method](centres, self.train)
            )
            least = GRU_CANDIDATES if method in GRUS else CANDIDATES
            rows = rows[cells.candidates(_distances(coarse, views), max(least, 4 * count))]
            distances = _distances(
                self._methods[method](self.crops.anonymous()[rows], self.train), views
            )
        order = nearest(distances[None], count)[0]
        return Ranked(rows[order], distances[order])

    def threshold(self, method: str, views: int, camera: str | None = None) -> float | None:
        """Return the distance past which nothing is a match, where it can be calibrated."""
        held_out = self.held_out
        if held_out is None or not self.is_exact(method):
            return None
        # Someone who is absent from one camera is still in the others, and links to their crops
        # there draw look-alikes nearer. So for one camera, the strangers must be linked in too.
        linked = camera is not None and method in LINKS_CAMERAS

        def calibrate() -> Impostors:
            if not linked:
                return Impostors(self._matcher(method), held_out, self._slices)
            everyone = self.crops.anonymous()[self._rows] + held_out.anonymous()
            return Impostors(self._methods[method](everyone, self.train), held_out, self._slices)

        strangers = self._once(("strangers", method, linked), calibrate)
        return strangers.threshold(views, self.false_match_rate, camera)

    def _matcher(self, method: str) -> Matcher:
        crops = self.crops.anonymous()
        return self._once(method, lambda: self._methods[method](crops[self._rows], self.train))

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Make each thing once. A search waits only for what it needs itself."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]


def _distances(matcher: Matcher, views: Crops, rows: slice = slice(None)) -> np.ndarray:
    return matcher.compare(views, rows)(np.arange(len(views))[None], None)[0]
