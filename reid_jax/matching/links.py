"""Soft links between gallery crops that are likely to show one person, found without labels.

docs/adaptive.md has the equations, and says how the constants were chosen.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from reid_jax.labels import groups
from reid_jax.matching.distances import CACHED, blocks
from reid_jax.matching.travel import Bonus

PER_CAMERA = 6  # The most neighbours that a crop has in one camera.
NEIGHBOURS = 32  # And in all of them.
LINKS = 16  # The nearest of those can be linked. The middle one sets the level of "nobody".
TEMPERATURE = 0.4  # In standard deviations of their similarities.
# As the evidence of partners rises over the first range, the margin that a link needs falls over
# the second. It then takes a further RAMP for the link to count in full.
EVIDENCE, NEEDED_MARGIN, RAMP = (0.3, 0.55), (0.35, -0.3), 0.4
CERTAIN = np.ones(3)  # Evidence that leaves no doubt.
# Partners in other cameras come nearly as near as those in a crop's own. Look-alikes do not.
ACROSS_OVER_WITHIN = 0.85
# Between these margins a partner turns into a mere copy, such as the next frame of a video. A copy
# shows neither that people come back nor how they vary.
COPY = (0.8, 0.95)


class Neighbours(NamedTuple):
    rows: np.ndarray  # [crops, NEIGHBOURS], nearest first.
    similarity: np.ndarray  # Padded with -inf.


def find_neighbours(
    vectors: np.ndarray,
    camera: np.ndarray,
    of: np.ndarray,
    among: np.ndarray,
    bonus: Bonus | None,
    local: bool = False,
) -> Neighbours:
    """Return some rows' neighbours among others. `local` keeps to one camera."""
    columns = [among[own] for own in groups(camera[among]) if len(own)]
    if bonus:
        columns = [own[np.argsort(bonus.time[own], kind="stable")] for own in columns]
    found, in_order = _none(len(of)), np.argsort(camera[of], kind="stable")
    if local:
        for own in columns:
            asking = np.flatnonzero(camera[of] == camera[own[0]])
            near = find_neighbours(vectors, camera, of[asking], own, bonus)
            found.rows[asking], found.similarity[asking] = near
        return found
    targets = [vectors[own] for own in columns]
    for block in blocks(len(of), PER_CAMERA * len(columns) + vectors.shape[1]):
        asking = in_order[block]  # By camera, so that a tile has few routes.
        rows, sources = of[asking], vectors[of[asking]]
        parts = [_nearest(rows, sources, *each, bonus) for each in zip(columns, targets)]
        found.rows[asking], found.similarity[asking] = _best(_joined(*parts, _none(len(rows))))
    return found


def merged(old: Neighbours, new: Neighbours, camera: np.ndarray) -> Neighbours:
    """Return the best of two sets of the same crops' neighbours."""
    changed = np.flatnonzero(new.similarity[:, 0] > old.similarity[:, -1])
    both = (Neighbours(*(each[changed] for each in part)) for part in (old, new))
    rows, similarity = _best(_joined(*both), 2 * NEIGHBOURS)
    cameras = np.where(np.isfinite(similarity), camera[rows], -1)
    by_camera = np.argsort(cameras, axis=1, kind="stable")
    cameras = np.take_along_axis(cameras, by_camera, 1)
    crop, place = np.nonzero(cameras[:, PER_CAMERA:] == cameras[:, :-PER_CAMERA])
    similarity[crop, by_camera[crop, place + PER_CAMERA]] = -np.inf
    best = Neighbours(old.rows.copy(), old.similarity.copy())
    best.rows[changed], best.similarity[changed] = _best(Neighbours(rows, similarity))
    return best


def rescored(neighbours: Neighbours, bonus: Bonus) -> Neighbours:
    """Return the same neighbours, with a bonus that they were found without."""
    crop = np.arange(len(neighbours.rows)).repeat(NEIGHBOURS)
    extra = bonus.of_pairs(crop, neighbours.rows.ravel()).reshape(-1, NEIGHBOURS)
    return _best(Neighbours(neighbours.rows, neighbours.similarity + extra))


def margins(similarity: np.ndarray, chance: float) -> np.ndarray:
    """Return how far each similarity is along the way from chance to 1."""
    return (similarity - chance) / max(1 - chance, 1e-6)


def novelty(vectors: np.ndarray, neighbours: Neighbours, chance: float) -> np.ndarray:
    """Return 0 for each neighbour that is a copy of its crop, and 1 for another view."""
    alike = np.empty(neighbours.rows.shape, np.float32)  # By appearance, whatever their times.
    for block in blocks(len(vectors), NEIGHBOURS * vectors.shape[1]):
        alike[block] = np.einsum("nkd,nd->nk", vectors[neighbours.rows[block]], vectors[block])
    return np.interp(margins(alike, chance), COPY, (1, 0))


def partner_evidence(
    neighbours: Neighbours, novel: np.ndarray, camera: np.ndarray, chance: float
) -> np.ndarray:
    """Return how far the nearest crops stand out.

    That is in other cameras and in a crop's own, copies aside; and then in its own, with copies.
    """
    own = camera[neighbours.rows] == camera[:, None]
    margin = np.maximum(margins(neighbours.similarity, chance), 0)
    novel = margin * novel
    across, within, nearest = (x.max(1).mean() for x in (novel * ~own, novel * own, margin * own))
    across *= min(1, across / max(ACROSS_OVER_WITHIN * nearest, 1e-6))
    return np.array([across, within, nearest])


def link(
    neighbours: Neighbours,
    camera: np.ndarray,
    chance: float,
    evidence: np.ndarray,
    novel: np.ndarray | None = None,
) -> sparse.csr_array:
    """Return weights [crops, crops]. Given the neighbours' novelty, it leaves copies out.

    Each crop spreads one unit of belief, in each camera, over its neighbours there and "nobody".
    A link is the geometric mean of its two directions, so it is strong only if it is mutual.
    """
    crops, known = len(camera), np.isfinite(neighbours.similarity)
    if not known.any():
        return sparse.csr_array((crops, crops), dtype=np.float32)
    temperature = max(
        TEMPERATURE * neighbours.similarity[:, :LINKS].std(where=known[:, :LINKS]), 1e-4
    )
    nobody = neighbours.similarity[:, : LINKS // 2].min(1, where=known[:, : LINKS // 2], initial=1)

    def odds(crop: np.ndarray, similarity: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum((similarity - nobody[crop]) / temperature, 300, dtype=float))

    source, place = np.nonzero(known)
    target, similarity = neighbours.rows[known], neighbours.similarity[known]
    totals = sparse.csr_array(
        (odds(source, similarity), (source, camera[target])), (crops, camera.max() + 1)
    )
    source, target, similarity = (each[place < LINKS] for each in (source, target, similarity))
    there, back = (
        odds(a, similarity) / (1 + totals[a, camera[b]])
        for a, b in ((source, target), (target, source))
    )
    # With no evidence, a link counts half if it is as near as partners in one camera are.
    strictest = max(NEEDED_MARGIN[0], evidence[2] - RAMP / 2)
    needed = np.interp(evidence, EVIDENCE, (strictest, NEEDED_MARGIN[1]))
    needed = needed[1 * (camera[source] == camera[target])]
    trust = np.clip((margins(similarity, chance) - needed) / RAMP, 0, 1)
    trust *= 1 if novel is None else novel[:, :LINKS][known[:, :LINKS]]
    weights = (trust * np.minimum(np.sqrt(there * back), 1)).astype(np.float32)
    links = sparse.csr_array((weights, (source, target)), (crops, crops))
    links.eliminate_zeros()
    return links


def _nearest(
    rows: np.ndarray,
    sources: np.ndarray,
    columns: np.ndarray,
    targets: np.ndarray,
    bonus: Bonus | None,
) -> Neighbours:
    """Return each source's most similar targets, which are one camera's, apart from itself."""
    near = np.empty((len(rows), min(PER_CAMERA, len(columns))), np.int32)
    similarity = np.empty(near.shape, np.float32)
    by_row = np.argsort(columns)
    itself = by_row[np.minimum(np.searchsorted(columns, rows, sorter=by_row), len(columns) - 1)]
    for block in blocks(len(rows), len(columns), CACHED, at_least=128):
        tile, each = sources[block] @ targets.T, np.arange(block.stop - block.start)
        if bonus:
            bonus.add_to(tile, rows[block], columns)
        inside = columns[itself[block]] == rows[block]
        tile[inside, itself[block][inside]] = -np.inf
        for rank in range(near.shape[1]):  # For so few, this beats a partition.
            best = tile.argmax(1)
            near[block, rank], similarity[block, rank] = columns[best], tile[each, best]
            tile[each, best] = -np.inf
    return Neighbours(near, similarity)


def _none(crops: int) -> Neighbours:
    shape = crops, NEIGHBOURS
    return Neighbours(np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32))


def _joined(*parts: Neighbours) -> Neighbours:
    return Neighbours(*map(np.hstack, zip(*parts)))


def _best(neighbours: Neighbours, count: int = NEIGHBOURS) -> Neighbours:
    order = np.argsort(-neighbours.similarity, axis=1)[:, :count]
    return Neighbours(*(np.take_along_axis(each, order, 1) for each in neighbours))
