"""Refines a gallery by its own links: whitens it, and averages each crop with its partners."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from reid_jax.features import Crops, unit_length
from reid_jax.labels import codes, groups
from reid_jax.matching import links
from reid_jax.matching.distances import CACHED, blocks
from reid_jax.matching.links import Neighbours
from reid_jax.matching.space import Space, chance_similarity, principal_axes
from reid_jax.matching.travel import TravelTimes

# What holds whitening back, in mean eigenvalues: always; for each column per linked crop; and for
# each crop without a partner per crop with one.
RIDGE, RIDGE_FOR_FEW, RIDGE_FOR_UNLINKED = 0.01, 1.0, 3.0

Whitening = tuple[np.ndarray, ...]


class Refined(NamedTuple):
    """A refined gallery, with what it takes to add crops to it."""

    space: Space
    vectors: np.ndarray
    neighbours: Neighbours
    chance: float
    evidence: np.ndarray

    def arrays(self) -> dict[str, np.ndarray]:
        fields = self._asdict()
        return fields.pop("space")._asdict() | fields.pop("neighbours")._asdict() | fields

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        space = Space(*(arrays[name] for name in Space._fields))
        neighbours = Neighbours(arrays["rows"], arrays["similarity"])
        return cls(
            space, arrays["vectors"], neighbours, float(arrays["chance"]), arrays["evidence"]
        )


@dataclass(frozen=True)
class Refiner:
    """With `local`, a crop links within its own camera, and `train` gives the whitening."""

    train: Crops | None
    travel: TravelTimes | None
    local: bool
    whiten: bool
    rounds: int

    def refine(self, gallery: Crops) -> Refined:
        order = _by_content(gallery)
        gallery = gallery[order]
        camera, rows = codes(gallery.camera), np.arange(len(gallery))

        def searched(whitening: Whitening) -> tuple[Space, np.ndarray, Neighbours, float]:
            space = Space.of(gallery.features, whitening)
            vectors = space(gallery.features)
            neighbours = self._neighbours(gallery, vectors, rows, rows)
            return space, vectors, neighbours, chance_similarity(vectors)

        from_people = self.whiten and self.local and self.train
        space, vectors, neighbours, chance = searched(
            _whitening_by_people(from_people) if from_people else ()
        )
        novel = links.novelty(vectors, neighbours, chance)
        # Taken before whitening by the links, which would draw even wrong ones together.
        evidence = links.partner_evidence(neighbours, novel, camera, chance)
        if self.whiten and not self.local:
            weights = links.link(neighbours, camera, chance, evidence, novel)
            if weights.sum() > 1:
                space, vectors, neighbours, chance = searched(_whitening_by_links(vectors, weights))
        vectors = self.averaged(vectors, links.link(neighbours, camera, chance, evidence))
        back = np.argsort(order)
        neighbours = Neighbours(order[neighbours.rows[back]], neighbours.similarity[back])
        return Refined(space, vectors[back], neighbours, chance, evidence)

    def extend(
        self, refined: Refined, gallery: Crops, old: np.ndarray, *, one_way: bool = False
    ) -> Refined:
        """Refine a gallery whose rows `old` are those of `refined`, in the same space.

        With `one_way`, the other rows take from those and give nothing to anyone.
        """
        camera, rows = codes(gallery.camera), np.arange(len(gallery))
        vectors, new = refined.space(gallery.features), np.delete(rows, old)
        of_old = Neighbours(old[refined.neighbours.rows], refined.neighbours.similarity)
        if not one_way:
            of_old = links.merged(of_old, self._neighbours(gallery, vectors, old, new), camera)
        of_new = self._neighbours(gallery, vectors, new, np.sort(old) if one_way else rows)
        back = np.argsort(np.concatenate([old, new]))
        neighbours = Neighbours(*(np.concatenate(both)[back] for both in zip(of_old, of_new)))
        weights = links.link(neighbours, camera, refined.chance, refined.evidence)
        return refined._replace(vectors=self.averaged(vectors, weights), neighbours=neighbours)

    def _neighbours(
        self, gallery: Crops, vectors: np.ndarray, of: np.ndarray, among: np.ndarray
    ) -> Neighbours:
        bonus = self.travel.between(gallery) if self.travel else None
        return links.find_neighbours(vectors, codes(gallery.camera), of, among, bonus, self.local)

    def averaged(self, vectors: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
        def mix(source: np.ndarray, into: np.ndarray, block: slice) -> None:
            into[block] = unit_length(vectors[block] + weights[block] @ source)

        # Between two arrays, as fresh memory would cost more than the sums.
        mixed, spare = vectors, [np.empty_like(vectors), np.empty_like(vectors)]
        parts = list(blocks(len(vectors), vectors.shape[1], CACHED))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for into in itertools.islice(itertools.cycle(spare), self.rounds):
                list(pool.map(functools.partial(mix, mixed, into), parts))
                mixed = into
        return mixed


def _by_content(gallery: Crops) -> np.ndarray:
    """Return an order in which the rows' own order breaks no tie and moves no rounding."""
    features = np.ascontiguousarray(gallery.features)
    by_time = np.arange(len(gallery)) if gallery.time is None else np.argsort(gallery.time)
    by_time = by_time[np.argsort(codes(gallery.camera)[by_time], kind="stable")]
    content = features.view(f"V{features[0].nbytes}").ravel()
    return by_time[np.argsort(content[by_time], kind="stable")].astype(np.int32)


def _whitening_by_links(vectors: np.ndarray, weights: sparse.csr_array) -> Whitening:
    """Shrink the directions in which linked crops differ."""
    vectors, linked = vectors[:, :-1], np.minimum(weights.sum(axis=1), 1).sum()
    weights = weights + weights.T
    differences = weights.sum(axis=1)[:, None] * vectors - weights @ vectors
    return _whitening(vectors, differences, linked)


def _whitening_by_people(train: Crops) -> Whitening:
    """Shrink the directions in which one training person varies."""
    residuals, people = (
        Space.of(train.features)(train.features)[:, :-1],
        groups(codes(train.people)),
    )
    for rows in people:
        residuals[rows] -= residuals[rows].mean(0)
    return _whitening(residuals, residuals, sum(len(rows) for rows in people if len(rows) > 1))


def _whitening(left: np.ndarray, right: np.ndarray, partnered: float) -> Whitening:
    """Whiten the scatter left.T @ right, as far as that many crops with partners can show it."""
    (crops, width), (values, axes) = left.shape, principal_axes(left, right)
    doubt = RIDGE_FOR_FEW * width + RIDGE_FOR_UNLINKED * (crops - partnered)
    ridge = RIDGE + doubt / max(partnered, 1)
    relative = values * width / max(values.sum(), 1e-6)
    return axes, np.sqrt(ridge / (relative + ridge)).astype(np.float32)
