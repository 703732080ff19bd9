"""Groups crops into people, with no label and no count. docs/people.md describes it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes
from reid_jax.matching import frames, links
from reid_jax.matching.linkage import contracted, membership
from reid_jax.matching.merging import Graph, merge
from reid_jax.matching.methods import METHODS
from reid_jax.matching.overlap import SHARED
from reid_jax.matching.rank import refiner
from reid_jax.matching.refinement import Refined, by_content
from reid_jax.matching.space import leading_coordinates
from reid_jax.matching.travel import WEIGHT, Bonus, TravelTimes, with_times

WIDTH = 128  # The principal coordinates that are kept.
PARTS = 3  # A track is averaged into this many vectors, so that a long one crowds out no other.


class People(NamedTuple):
    person: np.ndarray  # Of each crop, from 0.
    # For each crop, the share of its person's other tracks that is expected to be truly theirs. For
    # a person of one track, it is the chance that they are nobody else.
    confidence: np.ndarray
    travel: TravelTimes | None  # None where there are no times, or they say nothing.
    overlap: float  # See `matching/overlap.py`.

    @property
    def shared(self) -> bool:
        """Whether the cameras are shown to share people, by appearance or by travel times."""
        return self.overlap > SHARED or bool(self.travel and self.travel.proven)


class Site(NamedTuple):
    """Crops made ready for merging. A node is a crop, or a part of a track."""

    node: np.ndarray  # Of each crop.
    start: np.ndarray  # Each node's group, by its track and the known pairs.
    graph: Graph
    refined: Refined


def find_people(
    crops: Crops, *, same: np.ndarray | None = None, different: np.ndarray | None = None
) -> People:
    """Group crops into people. `same` and `different` are known pairs of rows, as [pairs, 2].

    A track stays whole. Known pairs overrule all else, and `same` overrules `different`.
    """
    site = prepare(crops, same, different)
    person, confidence = merge(site.graph, site.start)
    refined = site.refined
    return People(person[site.node], confidence[site.node], refined.travel, refined.overlap)


def prepare(
    crops: Crops, same: np.ndarray | None = None, different: np.ndarray | None = None
) -> Site:
    crops = Crops(crops.features, crops.camera, time=crops.time, track=crops.track).checked()
    same, different = _rows(same, "same", crops), _rows(different, "different", crops)
    order = by_content(crops)
    crops, back = crops[order], np.argsort(order)
    track = tracks(crops)
    crops = with_times(crops.with_features(leading_coordinates(crops.features, WIDTH)))
    node, nodes = _parts(crops, track)
    track_of = np.empty(len(nodes), int)
    track_of[node] = track

    refining = dataclasses.replace(refiner(METHODS["adaptive_time"], None), eager=True)
    refined, camera = refining.refine(nodes), codes(nodes.camera)
    weights = links.link(refined.neighbours, camera, refined.chance, refined.evidence)
    crop, place = np.nonzero(np.isfinite(refined.neighbours.similarity[:, : links.LINKS]))
    pairs = np.array([crop, refined.neighbours.rows[crop, place]])
    travel = Bonus(refined.travel, nodes).of_pairs(*pairs) if refined.travel else 0 * crop

    at_once = node[_at_once(crops, track, contracted(weights, track_of))]
    apart = _edges(np.hstack([at_once, node[back[different.T]]]), len(nodes))
    together = _edges(track[back[same.T]], track.max() + 1)
    proven = bool(refined.travel and refined.travel.proven)
    graph = Graph(
        vectors=refined.placed(nodes),
        averaged=refined.vectors,
        camera=camera,
        pairs=pairs,
        link=weights[*pairs] / 2 if len(crop) else np.zeros(0),
        travel=travel / WEIGHT,
        apart=apart,
        chance=refined.chance,
        across=1.0 if proven else float(np.interp(refined.overlap, (0.8, 1.2), (0, 1))),
        within=float(np.interp(refined.evidence[2], (0.15, 0.45), (0, 1))),
    )
    start = connected_components(together, directed=False)[1][track_of]
    return Site(node[back], start, graph, refined)


def tracks(crops: Crops) -> np.ndarray:
    """Number the tracks by their first rows. A crop with none is a track of its own."""
    rows = np.arange(len(crops))
    if crops.track is None:
        return rows
    key = codes(crops.camera).astype(np.int64) * len(crops) + codes(crops.track)
    key = np.where(crops.track == UNKNOWN, -1 - rows, key)
    _, first, which = np.unique(key, return_index=True, return_inverse=True)
    return np.unique(first[which], return_inverse=True)[1]


def _parts(crops: Crops, track: np.ndarray) -> tuple[np.ndarray, Crops]:
    """Return each crop's part of its track, and the parts' means."""
    assert crops.time is not None
    order, size = np.lexsort((crops.time, track)), np.bincount(track)
    place = np.argsort(order) - (size.cumsum() - size)[track]
    part = track * PARTS + place * PARTS // size[track]
    _, first, part, count = np.unique(
        part, return_index=True, return_inverse=True, return_counts=True
    )
    features = membership(part) @ crops.features / count[:, None].astype(np.float32)
    return part, Crops(features, crops.camera[first], time=np.bincount(part, crops.time) / count)


def _at_once(crops: Crops, track: np.ndarray, weights: sparse.coo_array) -> np.ndarray:
    """Return [2, pairs]: a row of each of two tracks that one camera saw at once."""
    assert crops.time is not None
    _, row, size = np.unique(track, return_index=True, return_counts=True)
    start, end = np.full((2, len(row)), np.nan)
    time = np.where(crops.camera == UNKNOWN, np.nan, crops.time)
    np.fmin.at(start, track, time)
    np.fmax.at(end, track, time)
    pairs = frames.simultaneous(codes(crops.camera)[row], start, end)
    lone = (size[pairs] == 1).all(0)
    if frames.doubled(pairs[:, lone], weights):
        pairs = pairs[:, ~lone]
    return row[pairs]


def _edges(pairs: np.ndarray, nodes: int) -> sparse.coo_array:
    return sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (nodes, nodes))


def _rows(pairs: np.ndarray | None, name: str, crops: Crops) -> np.ndarray:
    if pairs is None or not np.size(pairs):
        return np.zeros((0, 2), int)
    pairs = np.asarray(pairs)
    rows = pairs.dtype.kind in "iu" and pairs.min() >= 0 and pairs.max() < len(crops)
    if pairs.shape[1:] != (2,) or not rows:
        raise UserError(f"`{name}` must be [pairs, 2] of row numbers from 0 to {len(crops) - 1}.")
    return pairs
