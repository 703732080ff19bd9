"""Gives a method what a protocol lets it see, and nothing more."""

import functools
from collections.abc import Callable

import numpy as np

from reid_jax.evaluation.scoring import Compare, by_distances, by_ranker
from reid_jax.features import Crops, FeatureSet, Rows
from reid_jax.matching.fusions import Fuse
from reid_jax.matching.methods import Method
from reid_jax.matching.rank import Ranker, refiner
from reid_jax.matching.signatures import copies


class Contender:
    """One method on one set of features. With `rerank`, k-reciprocal re-ranking in its place."""

    def __init__(self, features: FeatureSet, method: Method, rerank: bool = False) -> None:
        self.query, self.gallery = features["query"].anonymous(), features["gallery"].anonymous()
        self.train, self.method, self.rerank = features.training(held_out=False), method, rerank
        self.untimed = ""  # The travel times that it last ran without.

    def compare(self, drawn: bool = False) -> Compare:
        """With `drawn`, the rows that it is asked about are all the gallery that there is."""
        if drawn and (self.rerank or self.method.refinement):
            return _on_own_rows(lambda rows: self._among(self.gallery[rows]))
        return self._among_all

    @functools.cached_property
    def _among_all(self) -> Compare:
        return self._among(self.gallery)

    def _among(self, gallery: Crops) -> Compare:
        if self.rerank:
            from reid_jax.matching.rerank import Reranker  # SciPy is slow to import.

            return by_distances(Reranker(self.query.features, gallery.features))
        ranker = blind_ranker(self.method, gallery, self.train, self.query)
        self.untimed = ranker.untimed() if self.method.travel_times else ""
        return by_ranker(ranker, self.query)


def blind_ranker(method: Method, gallery: Crops, train: Crops | None, query: Crops) -> Ranker:
    """Return a ranker whose refinement takes nothing from a gallery crop that is also a query.

    Some data sets draw their queries from the gallery. Linked in, such a crop would pull its
    person's others towards the very vector that then looks for them.
    """
    if method.refinement and 0 < (hidden := copies(gallery, query)).sum() < len(gallery):
        refining, seen = refiner(method, train), np.flatnonzero(~hidden)
        refined = refining.extend(refining.refine(gallery[seen]), gallery, seen, one_way=True)
        return Ranker(method, gallery, train, refined)
    return Ranker(method, gallery, train)


def _on_own_rows(make: Callable[[Rows], Compare]) -> Compare:
    made: list = [None, None]  # A draw's blocks of probes come one after another.

    def compare(views: np.ndarray, rows: Rows) -> Fuse:
        if made[0] is not rows:
            made[:] = rows, make(rows)
        return made[1](views, slice(None))

    return compare
