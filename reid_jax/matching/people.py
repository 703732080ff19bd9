"""Groups crops into people, with no label and no count. docs/people.md describes it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from reid_jax.errors import UserError
from reid_jax.features import Crops
from reid_jax.labels import codes, in_order_of_appearance
from reid_jax.matching import frames, links
from reid_jax.matching.linkage import average_linkage, contracted, membership
from reid_jax.matching.merging import LIKELY, Graph, merge
from reid_jax.matching.methods import METHODS
from reid_jax.matching.overlap import SHARED, overlap
from reid_jax.matching.rank import refiner
from reid_jax.matching.refinement import Refined, by_content
from reid_jax.matching.space import Space, leading_coordinates
from reid_jax.matching.tracks import track_numbers
from reid_jax.matching.travel import WEIGHT, Bonus, TravelTimes, with_times

WIDTH = 128  # The principal coordinates that are kept.
# Frames that have no tracks leave a crop with no neighbour but of its own stay in a camera. It
# shows in the margin of the last of them. The stays are then averaged, and merged again.
CROWDED, MOST_PASSES = 0.3, 6
ALIKE = 0.05  # The mean link among crops that seem to show one person.
# Likeness is judged against strangers. With fewer crops or people than these, the strangers may
# all be looks of one person, so nothing is more than half sure.
FEW_CROPS, FEW_PEOPLE = 30, 10


class People(NamedTuple):
    person: np.ndarray  # Of each crop, from 0.
    # For each crop, the share of its person's other tracks that is expected to be truly theirs. For
    # a person of one track, it is the chance that they are nobody else.
    confidence: np.ndarray
    travel: TravelTimes | None  # None where there are no times, or they say nothing.
    overlap: float  # About 0.7 or less if the cameras share nobody. See `Overlap`.

    @property
    def shared(self) -> bool:
        """Whether the cameras are shown to share people, by appearance or by travel times."""
        return self.overlap > SHARED or bool(self.travel and self.travel.proven)

    @property
    def too_few(self) -> bool:
        return len(self.person) < FEW_CROPS or self.person.max() + 1 < FEW_PEOPLE


class Site(NamedTuple):
    """Crops made ready for merging. A node is the mean of a track, or a crop that is in none."""

    node: np.ndarray  # Of each crop.
    nodes: Crops
    start: np.ndarray  # Each node's group, by what is known.
    graph: Graph
    refined: Refined


def find_people(
    crops: Crops,
    *,
    same: np.ndarray | None = None,
    different: np.ndarray | None = None,
    likely: float = LIKELY,
) -> People:
    """Group crops into people. `same` and `different` are known pairs of rows, as [pairs, 2].

    A track stays whole. Known pairs overrule all else, and `same` overrules `different`. Two groups
    merge while the chance that they are one person is over `likely`.
    """
    if not 0 <= likely <= 1:
        raise UserError(f"`likely` is a chance, and cannot be {likely}. Give one from 0 to 1.")
    site, confidence = prepare(crops, same, different), np.ones(len(crops))
    for passes_left in reversed(range(MOST_PASSES)):
        person, sure = merge(site.graph, site.start, likely)
        confidence = np.minimum(confidence, sure[site.node])
        stay = in_order_of_appearance(person * len(person) + site.graph.camera)
        if not (passes_left and stay.max() < 0.8 * len(stay) and _crowded(site)):
            break
        start = np.empty(stay.max() + 1, int)
        start[stay] = person
        nodes, apart = _means(site.nodes, stay), contracted(site.graph.apart, stay)
        graph, refined, _ = _graph(nodes)
        site = Site(stay[site.node], nodes, start, graph._replace(apart=apart), refined)
    plain = site.refined.centring(site.nodes)  # Whitening would draw even wrong links together.
    shared = overlap(Space.of(plain)(plain), site.graph.camera, stay).at_least
    people = People(person[site.node], confidence, site.refined.travel, shared)
    return people._replace(confidence=np.minimum(confidence, 0.5)) if people.too_few else people


def prepare(
    crops: Crops, same: np.ndarray | None = None, different: np.ndarray | None = None
) -> Site:
    crops = Crops(crops.features, crops.camera, time=crops.time, track=crops.track).checked()
    same, different = _rows(same, "same", crops), _rows(different, "different", crops)
    order = by_content(crops)
    crops, back = crops[order], np.argsort(order)
    track = track_numbers(crops)
    crops = with_times(crops.with_features(leading_coordinates(crops.features, WIDTH)))
    nodes, node = _means(crops, track), track[back]
    graph, refined, alike = _graph(nodes)
    apart = _edges(np.hstack([frames.at_once(crops, track, alike), node[different.T]]), len(nodes))
    start = connected_components(_edges(node[same.T], len(nodes)), directed=False)[1]
    return Site(node, nodes, start, graph._replace(apart=apart), refined)


def _graph(nodes: Crops) -> tuple[Graph, Refined, np.ndarray]:
    """Link the nodes. Also return a rough grouping of them, which keeps nobody apart."""
    method, camera = METHODS["adaptive_time"], codes(nodes.camera)
    if reason := method.why_unusable(nodes):
        raise UserError(f"These crops cannot be grouped into people: {reason}. Give fewer.")
    refined = dataclasses.replace(refiner(method, None), eager=True).refine(nodes)
    weights = links.link(refined.neighbours, camera, refined.chance, links.CERTAIN) / 2
    node, place = np.nonzero(np.isfinite(refined.neighbours.similarity[:, : links.LINKS]))
    pairs = np.array([node, refined.neighbours.rows[node, place]])
    bonus = Bonus(refined.travel, nodes).of_pairs(*pairs) if refined.travel else 0 * node
    alike = average_linkage(weights, ALIKE)
    graph = Graph(
        vectors=refined.placed(nodes),
        averaged=refined.vectors,
        camera=camera,
        pairs=pairs,
        link=weights[*pairs] if len(node) else np.zeros(0),
        travel=bonus / WEIGHT,
        apart=sparse.coo_array(weights.shape),
        site=_site_signs(refined, alike),
    )
    return graph, refined, alike


def _crowded(site: Site) -> bool:
    (rows, similarity), camera = site.refined.neighbours, site.graph.camera
    near = (camera[rows] == camera[:, None]) & (
        links.margins(similarity, site.refined.chance) > CROWDED
    )
    copies = site.refined.evidence[2] > links.COPY[0]
    return bool(copies or np.median(near.sum(1)) >= links.PER_CAMERA)


def _site_signs(refined: Refined, alike: np.ndarray) -> dict[str, float]:
    """Return what the whole gallery says of whether, and how often, people come back."""
    lead, error = refined.overlap
    weight = 1 / (1 + (error / 0.15) ** 2)  # With little to go on, cameras may well share people.
    return {
        "chance": refined.chance,
        "overlap": np.log(np.clip(weight * lead + 1 - weight, 0.6, 2)),
        "sure of overlap": weight,
        "partners across": np.clip(refined.evidence[0], 0, 1),
        "partners within": np.clip(refined.evidence[2], 0, 1),
        "crops a person": np.log(np.bincount(alike)[alike].mean()),
        "smallness": len(alike) ** -0.5,
        "timed": float(refined.travel is not None),
        "proven": float(bool(refined.travel and refined.travel.proven)),
    }


def _means(crops: Crops, group: np.ndarray) -> Crops:
    """Return the mean feature and known time of each group, which is within one camera."""
    assert crops.time is not None
    _, first, count = np.unique(group, return_index=True, return_counts=True)
    features = membership(group) @ crops.features / count[:, None].astype(np.float32)
    timed = np.bincount(group, np.isfinite(crops.time))
    time = np.bincount(group, np.nan_to_num(crops.time)) / np.where(timed, timed, np.nan)
    return Crops(features, crops.camera[first], time=time)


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
