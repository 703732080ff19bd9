"""Soft links between gallery crops that are likely to show one person, found without labels."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from reid_jax.matching.distances import blocks

PER_CAMERA = 6  # Candidates in each camera.
KEPT = 16  # The most links from one crop. The middle one sets the level of "nobody".
TEMPERATURE = 0.4  # In standard deviations of the kept similarities.

# From a camera's index and each crop's candidates in it, [crops, PER_CAMERA], to extra similarity.
Bonus = Callable[[int, np.ndarray], np.ndarray]


def link(vectors: np.ndarray, cameras: list[slice], bonus: Bonus | None = None) -> sparse.csr_array:
    """Return weights [crops, crops] for unit vectors that lie camera by camera.

    Each crop spreads one unit of belief, in each camera, over its candidates there and "nobody".
    A link is the geometric mean of its two directions, so it is strong only if it is mutual.
    """
    crops = len(vectors)
    near, similarity = (
        np.stack(each, 1) for each in zip(*(_candidates(vectors, c) for c in cameras))
    )
    if bonus:
        similarity += np.stack([bonus(c, near[:, c]) for c in range(len(cameras))], axis=1)
    best = -np.sort(-similarity.reshape(crops, -1))[:, :KEPT]
    best = best[:, np.isfinite(best).all(0)]
    if not best.size:
        return sparse.csr_array((crops, crops), dtype=np.float32)
    temperature = max(TEMPERATURE * best.std(), 1e-4)
    nobody = best[:, : KEPT // 2].min(1, keepdims=True)
    total = np.logaddexp(np.logaddexp.reduce(similarity / temperature, 2), nobody / temperature)

    source, camera_of_target, rank = np.nonzero(similarity >= best[:, -1, None, None])
    target = near[source, camera_of_target, rank]
    camera_of_source = np.searchsorted([rows.stop for rows in cameras], source, "right")
    totals = total[source, camera_of_target] + total[target, camera_of_source]
    log_weight = similarity[source, camera_of_target, rank] / temperature - totals / 2
    return sparse.csr_array((np.exp(np.minimum(log_weight, 0)), (source, target)), (crops, crops))


def _candidates(vectors: np.ndarray, camera: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's most similar others in a camera, padded with similarities of -inf."""
    near = np.empty((len(vectors), PER_CAMERA), np.int32)
    similarity = np.empty(near.shape, np.float32)
    size = camera.stop - camera.start
    for block in blocks(len(vectors), size, 1 << 19, at_least=128):
        tile, rows = vectors[block] @ vectors[camera].T, np.arange(block.stop - block.start)
        itself = rows + block.start - camera.start
        inside = (itself >= 0) & (itself < size)
        tile[rows[inside], itself[inside]] = -np.inf
        for rank in range(PER_CAMERA):  # For so few, this beats a partition.
            best = tile.argmax(1)
            near[block, rank], similarity[block, rank] = best + camera.start, tile[rows, best]
            tile[rows, best] = -np.inf
    return near, similarity
