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
from reid_jax.matching.centring import Centring
from reid_jax.matching.distances import CACHED, blocks
from reid_jax.matching.linkage import average_linkage
from reid_jax.matching.links import Neighbours
from reid_jax.matching.overlap import SHARED, Overlap, overlap, stays
from reid_jax.matching.space import Space, chance_similarity, principal_axes
from reid_jax.matching.travel import Bonus, TravelTimes, has_times
from reid_jax.matching.travel_check import judge

# What holds whitening back, in mean eigenvalues: always; for each column per linked crop; and for
# each crop without a partner per crop with one.
RIDGE, RIDGE_FOR_FEW, RIDGE_FOR_UNLINKED = 0.01, 1.0, 3.0
GROUPED = 0.03  # The mean link within a group that teaches travel times.
# Over this range, the cameras' overlap comes to stand for full evidence of partners across them. A
# weak model leaves partners little nearer than chance, but still ahead of the next person.
OVERLAPPING = (SHARED, 0.95)
TRAVEL_ROUNDS = 2  # Of linking with the times so far, and learning them again.

Whitening = tuple[np.ndarray, ...]


class Refined(NamedTuple):
    """A refined gallery, with what it takes to add crops to it."""

    centring: Centring
    space: Space
    travel: TravelTimes | None
    vectors: np.ndarray
    neighbours: Neighbours
    chance: float
    evidence: np.ndarray
    overlap: Overlap

    def placed(self, crops: Crops) -> np.ndarray:
        """Return any crops' vectors in the gallery's space, with no averaging."""
        return self.space(self.centring(crops))

    def arrays(self) -> dict[str, np.ndarray]:
        fields = self._asdict()
        travel = fields.pop("travel")
        for name in ("centring", "space", "neighbours", "overlap"):
            fields |= fields.pop(name)._asdict()
        return fields | {f"travel_{k}": v for k, v in (travel.arrays() if travel else {}).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        travel = {k.removeprefix("travel_"): v for k, v in arrays.items() if "travel_" in k}
        return cls(
            Centring._make(arrays[name] for name in Centring._fields),
            Space._make(arrays[name] for name in Space._fields),
            TravelTimes.from_arrays(travel) if travel else None,
            arrays["vectors"],
            Neighbours._make(arrays[name] for name in Neighbours._fields),
            float(arrays["chance"]),
            arrays["evidence"],
            Overlap(float(arrays["lead"]), float(arrays["error"])),
        )


@dataclass(frozen=True)
class Refiner:
    """With `local`, a crop links within its own camera, and `train` gives the whitening."""

    train: Crops | None
    timed: bool
    local: bool
    centre: bool
    whiten: bool
    rounds: int
    eager: bool = False  # Link in full, whatever the evidence of partners.

    def refine(self, gallery: Crops) -> Refined:
        order = by_content(gallery)
        gallery = gallery[order]
        camera, rows = codes(gallery.camera), np.arange(len(gallery))
        centring = Centring.of(gallery) if self.centre else Centring.none(gallery.features.shape[1])
        gallery, travel = gallery.with_features(centring(gallery)), None

        def searched(whitening: Whitening) -> tuple[Space, np.ndarray, Neighbours, float]:
            space = Space.of(gallery.features, whitening)
            vectors = space(gallery.features)
            neighbours = self._neighbours(gallery, vectors, travel, rows, rows)
            return space, vectors, neighbours, chance_similarity(vectors)

        from_people = self.whiten and self.local and self.train
        whitening = _whitening_by_people(from_people) if from_people else ()
        space, vectors, neighbours, chance = searched(whitening)
        novel = links.novelty(vectors, neighbours, chance)
        # Taken before whitening by the links, which would draw even wrong ones together.
        evidence = links.partner_evidence(neighbours, novel, camera, chance)
        stay = stays(camera, links.link(neighbours, camera, chance, evidence))
        shared = overlap(vectors, camera, stay)
        if self.timed and has_times(gallery):
            travel, neighbours = self._timed(gallery, neighbours, chance, evidence)
            if travel:
                novel = links.novelty(vectors, neighbours, chance)
                evidence[:2] = links.partner_evidence(neighbours, novel, camera, chance)[:2]
        if shared.at_least > SHARED:
            evidence[0] = max(evidence[0], np.interp(shared.at_least, OVERLAPPING, links.EVIDENCE))
        found, evidence = evidence, links.CERTAIN if self.eager else evidence
        if self.whiten and not self.local:
            weights = links.link(neighbours, camera, chance, evidence, novel)
            whitening = _whitening_by_links(vectors, weights) if weights.sum() > 1 else ()
        if travel or (whitening and not self.local):
            space, vectors, neighbours, chance = searched(whitening)
        vectors = self.averaged(vectors, links.link(neighbours, camera, chance, evidence))
        back = np.argsort(order)
        neighbours = Neighbours(order[neighbours.rows[back]], neighbours.similarity[back])
        return Refined(centring, space, travel, vectors[back], neighbours, chance, found, shared)

    def extend(
        self, refined: Refined, gallery: Crops, old: np.ndarray, *, one_way: bool = False
    ) -> Refined:
        """Refine a gallery whose rows `old` are those of `refined`, in the same space.

        With `one_way`, the other rows take from those and give nothing to anyone.
        """
        camera, rows = codes(gallery.camera), np.arange(len(gallery))
        vectors, new = refined.placed(gallery), np.delete(rows, old)
        of_old = Neighbours(old[refined.neighbours.rows], refined.neighbours.similarity)
        neighbours_of = functools.partial(self._neighbours, gallery, vectors, refined.travel)
        if not one_way:
            of_old = links.merged(of_old, neighbours_of(old, new), camera)
        of_new = neighbours_of(new, np.sort(old) if one_way else rows)
        back = np.argsort(np.concatenate([old, new]))
        neighbours = Neighbours(*(np.concatenate(both)[back] for both in zip(of_old, of_new)))
        weights = links.link(neighbours, camera, refined.chance, refined.evidence)
        return refined._replace(vectors=self.averaged(vectors, weights), neighbours=neighbours)

    def _neighbours(
        self,
        gallery: Crops,
        vectors: np.ndarray,
        travel: TravelTimes | None,
        of: np.ndarray,
        among: np.ndarray,
    ) -> Neighbours:
        bonus = Bonus(travel, gallery) if travel else None
        return links.find_neighbours(vectors, codes(gallery.camera), of, among, bonus, self.local)

    def _timed(
        self, gallery: Crops, by_looks: Neighbours, chance: float, evidence: np.ndarray
    ) -> tuple[TravelTimes | None, Neighbours]:
        """Return the travel times that the links bear out, and the neighbours with their bonus."""
        camera, train, labelled = codes(gallery.camera), self.train, None
        if train and has_times(train):
            labelled = TravelTimes.of_people(train, codes(train.people))

        def grouped(neighbours: Neighbours) -> np.ndarray:
            # With no doubt about partners: where there are none, the times will prove nothing.
            weights = links.link(neighbours, camera, chance, links.CERTAIN)
            return average_linkage(weights / 2, GROUPED)

        group = grouped(by_looks)
        verdict = judge(gallery, group, labelled, evidence > links.EVIDENCE[0])
        travel = verdict.travel_times(gallery, group)
        for _ in range(TRAVEL_ROUNDS):
            if travel and verdict.own:
                group = grouped(links.rescored(by_looks, Bonus(travel, gallery)))
                travel = verdict.travel_times(gallery, group)
        return travel, links.rescored(by_looks, Bonus(travel, gallery)) if travel else by_looks

    def averaged(self, vectors: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
        def mix(source: np.ndarray, into: np.ndarray, block: slice) -> None:
            into[block] = unit_length(vectors[block] + weights[block] @ source)

        # Between two arrays, as fresh memory would cost more than the sums.
        mixed, spare = vectors, [np.empty_like(vectors), np.empty_like(vectors)]
        parts = list(blocks(len(vectors), vectors.shape[1], CACHED))
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            for into in itertools.islice(itertools.cycle(spare), self.rounds):
                list(pool.map(functools.partial(mix, mixed, into), parts))
                mixed = into
        return mixed


def by_content(gallery: Crops) -> np.ndarray:
    """Return an order in which the rows' own order breaks no tie and moves no rounding."""
    features = np.ascontiguousarray(gallery.features)
    by_time = np.arange(len(gallery)) if gallery.time is None else np.argsort(gallery.time)
    by_time = by_time[np.argsort(codes(gallery.camera)[by_time], kind="stable")]
    content = features.view(f"V{features[0].nbytes}").ravel()
    order = by_time[np.argsort(content[by_time], kind="stable")]
    # Sums come first, as two embeddings of one picture differ in their last digits.
    return order[np.argsort(features.sum(1, dtype=float)[order], kind="stable")].astype(np.int32)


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
