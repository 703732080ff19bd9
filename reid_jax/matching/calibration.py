"""The distance past which a search answers "no match".

Held-out training people are strangers to the gallery. How near their searches come to it shows,
without any gallery label, how near a stranger gets to a gallery of this size by this method.
"""

from collections.abc import Mapping

import numpy as np

from reid_jax.features import Crops, unit_length
from reid_jax.labels import codes, groups
from reid_jax.matching.distances import blocks
from reid_jax.matching.fusions import Matcher

MIN_PEOPLE = 10  # With a given number of views; fewer cannot place a quantile.
MAX_PEOPLE = 200
MAX_VIEWS = 8
DRAWS = 4  # Sets of views for each person and each number of views.


class Impostors:
    """The nearest distance of each stranger's search in each camera, by number of views."""

    def __init__(self, matcher: Matcher, held_out: Crops, cameras: Mapping[str, slice]) -> None:
        self._cameras = list(cameras)
        walks = _walks(held_out, np.random.default_rng(0))
        lengths = np.array([len(walk) for walk in walks])
        self._seen_by = [set(held_out.camera[walk].tolist()) for walk in walks]
        ks = [k for k in range(1, MAX_VIEWS + 1) if (lengths >= k).sum() >= MIN_PEOPLE * DRAWS]
        self._nearest = [np.full((len(walks), len(cameras)), np.nan) for _ in ks]
        for camera, rows in enumerate(cameras.values()):
            for block in blocks(len(walks), MAX_VIEWS * (rows.stop - rows.start), 1 << 26):
                views = held_out.anonymous()[np.concatenate(walks[block])]
                fuse, firsts = matcher.compare(views, rows), np.cumsum([0, *lengths[block]])
                for k, nearest in zip(ks, self._nearest):
                    if len(able := np.flatnonzero(lengths[block] >= k)):
                        distances = fuse(firsts[able, None] + np.arange(k), None)
                        nearest[block.start + able, camera] = distances.min(1)

    def threshold(self, views: int, false_match_rate: float, camera: str | None) -> float | None:
        """Return the distance that this share of strangers come within, in a camera or in any."""
        if not self._nearest:
            return None
        nearest = self._nearest[min(views, len(self._nearest)) - 1]
        usable = ~np.isnan(nearest[:, 0])
        if camera is None:
            return float(np.quantile(nearest[usable].min(1), false_match_rate))
        # People whom this camera never saw are the true case, where there are enough of them.
        unseen = usable & [camera not in cameras for cameras in self._seen_by]
        usable = unseen if unseen.sum() >= MIN_PEOPLE * DRAWS else usable
        return float(np.quantile(nearest[usable, self._cameras.index(camera)], false_match_rate))


def not_in(known: Crops, people: Crops | None) -> Crops | None:
    """Drop the people who are no strangers, because one of their crops is among the known."""
    if people is None:
        return None
    # Rounded, as two embeddings of one crop may differ in their last digits.
    own, theirs = (
        np.rint(1000 * unit_length(crops.features[:, :8])).astype(np.int16, order="C")
        for crops in (people, known)
    )
    own, theirs = (keys.view(f"V{keys[0].nbytes}").ravel() for keys in (own, theirs))
    strangers = ~np.isin(people.people, people.people[np.isin(own, theirs)])
    return people[strangers] if strangers.any() else None


def _walks(crops: Crops, rng: np.random.Generator) -> list[np.ndarray]:
    """Return sets of one person's rows, each from another camera, in random order."""
    walks = []
    for rows in groups(codes(crops.people))[:MAX_PEOPLE]:
        for _ in range(DRAWS):
            shuffled = rng.permutation(rows)
            firsts = np.unique(crops.camera[shuffled], return_index=True)[1]
            walks.append(rng.permutation(shuffled[firsts])[:MAX_VIEWS])
    return walks
