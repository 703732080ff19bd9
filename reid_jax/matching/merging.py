"""Merges groups of crops while they are likely to be one person.

No one level of similarity can end the merging, as it depends on the model and on how many crops a
person has. So a small network weighs several signs, none of which has a unit.
`benchmarks/fit_merging.py` fits it.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from reid_jax.matching.distances import CACHED, blocks, squared_lengths
from reid_jax.matching.linkage import contracted, membership, mutual_best
from reid_jax.matching.travel import WEIGHT

LIKELY = 0.45  # The share of two groups' pairs that must be expected to be right.

WEIGHTS = Path(__file__).with_name("merging.json")


class Scorer(NamedTuple):
    """A network with one hidden layer, from the signs to a logit."""

    signs: list[str]
    least: np.ndarray  # Each sign is held to the range that it was fitted on.
    most: np.ndarray
    hidden: np.ndarray  # [signs + 1, units], with the biases last.
    output: np.ndarray  # [units + 1]

    @staticmethod
    @functools.cache
    def fitted() -> Scorer:
        fields = json.loads(WEIGHTS.read_text())
        signs = fields.pop("signs")
        return Scorer(signs, **{name: np.array(each, "f4") for name, each in fields.items()})

    def scaled(self, signs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return [pairs, signs], from -1 to 1."""
        values = np.array([signs[name] for name in self.signs], np.float32).T
        return np.clip(2 * (values - self.least) / (self.most - self.least) - 1, -1, 1)

    def logits(self, signs: Mapping[str, np.ndarray]) -> np.ndarray:
        units = np.maximum(self.scaled(signs) @ self.hidden[:-1] + self.hidden[-1], 0)
        return units @ self.output[:-1] + self.output[-1]


class Graph(NamedTuple):
    """What is known of some crops. The sparse arrays are [crops, crops]."""

    vectors: np.ndarray  # Of unit length.
    averaged: np.ndarray  # The same, averaged along the links.
    camera: np.ndarray
    pairs: np.ndarray  # [2, pairs]: the neighbours.
    link: np.ndarray  # For each pair.
    travel: np.ndarray  # For each pair, in nats.
    apart: sparse.coo_array  # Those who cannot be one person.
    site: dict[str, float]  # The signs that all pairs share.


class Round(NamedTuple):
    """The groups at one time, and the pairs of them that might merge."""

    group: np.ndarray  # Of each crop.
    first: np.ndarray
    second: np.ndarray
    signs: dict[str, np.ndarray]
    probability: np.ndarray
    merged: np.ndarray  # Marks the pairs that do.


def merge(graph: Graph, start: np.ndarray, likely: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's group, and the share of the rest of it that is expected to be right.

    A group that is left as it started has instead the chance that it belongs with no other.
    """
    right, joined = np.zeros(len(start)), np.zeros(len(start))
    for step in rounds(graph, start, Scorer.fitted().logits, likely):
        size, (gained, expected) = np.bincount(step.group), np.zeros((2, step.group.max() + 1))
        for one, other in ((step.first, step.second), (step.second, step.first)):
            gained[one[step.merged]] = size[other[step.merged]]
            expected[one[step.merged]] = step.probability[step.merged]
        joined += gained[step.group]
        right += (gained * expected)[step.group]
    rival = np.zeros(len(size))
    np.maximum.at(rival, np.r_[step.first, step.second], np.tile(step.probability, 2))
    return step.group, np.where(joined > 0, right / np.maximum(joined, 1), 1 - rival[step.group])


def rounds(
    graph: Graph,
    start: np.ndarray,
    scorer: Callable[[dict[str, np.ndarray]], np.ndarray],
    likely: float = LIKELY,
) -> Iterator[Round]:
    """Merge all groups that are each other's likeliest, again and again. The last merges none."""
    group, groups = start, _Groups.of(graph).joined(start)
    while True:
        signs = groups.signs(graph)
        logit = scorer(signs)
        probability = special.expit(logit) * ~groups.apart
        first, second = groups.pairs
        merged = (probability > likely) & mutual_best(
            first, second, np.where(groups.apart, -np.inf, logit)
        )
        yield Round(group, first, second, signs, probability, merged)
        if not merged.any():
            return
        into = np.arange(len(groups.size))
        into[second[merged]] = first[merged]
        into = np.unique(into, return_inverse=True)[1]
        group, groups = into[group], groups.joined(into)


class _Groups(NamedTuple):
    """Sums over each group, and over each pair of groups that holds neighbours."""

    size: np.ndarray
    vectors: np.ndarray
    averaged: np.ndarray
    cameras: sparse.csr_array
    pairs: np.ndarray
    sums: np.ndarray  # [3, pairs]: the number of neighbours, their links and their travel times.
    products: np.ndarray  # [2, pairs]: of the summed vectors, and of the averaged ones.
    forbidden: sparse.coo_array

    @classmethod
    def of(cls, graph: Graph) -> _Groups:
        crops, pairs = len(graph.camera), graph.pairs.shape[1]
        sums = np.array([np.ones(pairs), graph.link, graph.travel])
        cameras, unknown = membership(graph.camera).T.tocsr(), np.full((2, pairs), np.nan)
        parts = graph.vectors, graph.averaged, cameras, graph.pairs, sums, unknown, graph.apart
        return cls(np.ones(crops), *parts)

    @property
    def apart(self) -> np.ndarray:
        count, (one, other) = np.int64(len(self.size)), self.forbidden.coords
        return np.isin(self.pairs[0] * count + self.pairs[1], one * count + other)

    def joined(self, into: np.ndarray) -> _Groups:
        members, count = membership(into), np.int64(into.max() + 1)
        one, other = into[self.pairs]
        kept = np.flatnonzero(one != other)
        keys = np.minimum(one, other)[kept] * count + np.maximum(one, other)[kept]
        keys, which = np.unique(keys, return_inverse=True)
        pairs, products = np.array(np.divmod(keys, count)), np.empty((2, len(keys)))
        sums = np.array([np.bincount(which, each[kept], len(keys)) for each in self.sums])
        vectors = members @ self.vectors, members @ self.averaged
        products[:, which] = self.products[:, kept]
        stale = np.flatnonzero((np.bincount(into)[pairs] > 1).any(0) | np.isnan(products[0]))
        for product, summed in zip(products, vectors):
            for block in blocks(len(stale), summed.shape[1], CACHED // 8):
                product[stale[block]] = np.einsum("nd,nd->n", *summed[pairs[:, stale[block]]])
        size, cameras = members @ self.size, members @ self.cameras
        return _Groups(
            size, *vectors, cameras, pairs, sums, products, contracted(self.forbidden, into)
        )

    def signs(self, graph: Graph) -> dict[str, np.ndarray]:
        (first, second), (neighbours, link, travel) = self.pairs, self.sums
        sizes, travel = self.size[self.pairs], travel / neighbours
        plain, averaged = (
            product / np.maximum(np.sqrt(squared_lengths(summed))[self.pairs].prod(0), 1e-9)
            for product, summed in zip(self.products, (self.vectors, self.averaged))
        )
        same_camera = (self.cameras[first] * self.cameras[second]).sum(axis=1) / sizes.prod(0)
        lead, averaged_lead = (_lead(self.pairs, s) for s in (plain + WEIGHT * travel, averaged))
        all_links = np.bincount(self.pairs.ravel(), np.tile(link, 2))[self.pairs]
        return {
            "cosine": plain,
            "averaged cosine": averaged,
            "mean similarity": self.products[0] / sizes.prod(0),
            "mean averaged similarity": self.products[1] / sizes.prod(0),
            "lesser lead": lead.min(0),
            "greater lead": lead.max(0),
            "lesser averaged lead": averaged_lead.min(0),
            "greater averaged lead": averaged_lead.max(0),
            "mean link": np.sqrt(link / sizes.prod(0)),
            "share of links": (link / (all_links + 0.1)).max(0),
            "fewer links": np.log(all_links.min(0) + 0.1),
            "neighbours": np.log(neighbours / sizes.min(0)),
            "travel": travel,
            "fewer crops": np.log(sizes.min(0)),
            "more crops": np.log(sizes.max(0)),
            "same camera": same_camera,
            "any same camera": same_camera > 0,
        } | {name: np.full(len(first), value) for name, value in graph.site.items()}


def _lead(pairs: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: how far each pair's score is over the best other of each of its ends."""
    ends, scores = pairs.ravel(), np.tile(score, 2)
    best, next_best = np.zeros((2, ends.max(initial=0) + 1))
    np.maximum.at(best, ends, scores)
    leading = scores == best[ends]
    np.maximum.at(next_best, ends[~leading], scores[~leading])
    return np.clip(scores - np.where(leading, next_best[ends], best[ends]), -0.5, 0.5).reshape(
        2, -1
    )
