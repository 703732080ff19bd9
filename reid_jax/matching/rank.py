"""The one way from views to a ranked list. Scoring, strips, search and the console all take it."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reid_jax import errors
from reid_jax.features import Crops, Rows
from reid_jax.labels import natural_order
from reid_jax.matching.distances import nearest
from reid_jax.matching.fusions import Fuse, average_rows
from reid_jax.matching.methods import Method

if TYPE_CHECKING:
    from reid_jax.matching.refinement import Refined, Refiner


class Ranked(NamedTuple):
    rows: np.ndarray  # Best first.
    distances: np.ndarray


def rank(distances: np.ndarray, count: int, listed: np.ndarray | None = None) -> Ranked:
    """Return the `count` nearest of one list's listed columns. Ties go to the earlier column."""
    shown = distances if listed is None else np.where(listed, distances, np.inf)
    columns = nearest(shown[None], count)[0]
    columns = columns[np.isfinite(shown[columns])]
    return Ranked(columns, distances[columns])


def refiner(method: Method, train: Crops | None) -> Refiner:
    from reid_jax.matching.refinement import Refiner  # SciPy is slow to import.

    assert method.refinement
    return Refiner(train, method.travel_times, **dataclasses.asdict(method.refinement))


class Ranker:
    """A method made ready for one gallery. It drops every label and path that it is given."""

    def __init__(
        self,
        method: Method,
        gallery: Crops,
        train: Crops | None = None,
        refined: Refined | None = None,
    ) -> None:
        """`refined` is the gallery's refinement, where it is already made."""
        self.gallery = gallery.anonymous()
        if method.refinement and refined is None:
            refined = refiner(method, train).refine(self.gallery)
        self.refined, self.travel = refined, refined.travel if refined else None
        self._fusion = method.fusion(
            self.gallery.with_features(refined.vectors) if refined else self.gallery
        )

    def compare(self, views: Crops, rows: Rows = slice(None)) -> Fuse:
        """Return the function from sets of these views to their distances to those rows."""
        views = views.anonymous()
        if self.refined:
            views = views.with_features(self.refined.placed(views))
        fuse, bonus = self._fusion.compare(views, rows), self.prior(views, rows)
        if bonus is None:
            return fuse
        return lambda sets, searched: fuse(sets, searched) - average_rows(bonus, sets)

    def prior(self, views: Crops, rows: Rows) -> np.ndarray | None:
        """Return [views, rows]: what travel times take off each distance, if they say anything."""
        gallery = self.gallery
        if self.travel and gallery.time is not None and self.travel.knows(views):
            return self.travel.bonus(views, gallery.camera[rows], gallery.time[rows])
        return None

    def untimed(self) -> str:
        """Say which travel times it runs without, if any."""
        known = self.travel.cameras if self.travel else set()
        unknown = [c for c in natural_order(self.gallery.camera).tolist() if c not in known]
        cameras = f" for camera {errors.listed(unknown)}" if known else ""
        return f"travel times{cameras}, as the gallery's links bear none out" if unknown else ""

    def distances(self, views: Crops, rows: Rows = slice(None)) -> np.ndarray:
        """Return those rows' distances from one person's views."""
        return self.compare(views, rows)(np.arange(len(views))[None], None)[0]
