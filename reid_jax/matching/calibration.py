"""The distance past which a search answers "no match".

Impostors are people from the gallery's own site who are not in it. How near their searches come
shows, without any gallery label, how near a stranger gets to these crops by this method.
"""

import numpy as np

from reid_jax.features import Crops, Rows
from reid_jax.labels import codes, groups
from reid_jax.matching.distances import Euclidean, blocks, nearest
from reid_jax.matching.rank import Ranked, Ranker
from reid_jax.matching.signatures import copies, other_people

MIN_PEOPLE = 10  # Fewer cannot place a quantile.
MAX_PEOPLE = 200
MAX_VIEWS = 8  # A search with more is judged as one with this many.
USEFUL_CAMERAS = 4
DRAWS = 8  # Searches by each person.
# Those who pass together share the light, and parts of each other's boxes. Impostors who are only
# lent a query's time do not, so with travel times the rate asked of them is lower by this factor.
PASSING_TOGETHER = 0.6


class Impostors:
    def __init__(self, crops: Crops) -> None:
        rng = np.random.default_rng(0)
        self.crops = crops[
            np.isin(crops.people, rng.permutation(np.unique(crops.people))[:MAX_PEOPLE])
        ]
        people = groups(codes(self.crops.people))
        self._routes = [_route(self.crops, rows, rng) for rows in people for _ in range(DRAWS)]
        lengths = sorted(map(len, self._routes[::DRAWS]))
        self.most_views = lengths[-MIN_PEOPLE] if len(lengths) >= MIN_PEOPLE else 0

    def shortfall(self, views: int, cameras: int) -> float:
        """Return the factor on the rate where a query has more cameras than impostors do.

        More cameras give a truer picture of a stranger, and bring look-alikes nearer. Past
        USEFUL_CAMERAS that has all but stopped.
        """
        seen = self.searches(views).camera.reshape(-1, views)
        theirs = 1 + (np.sort(seen)[:, 1:] != np.sort(seen)[:, :-1]).sum(1).mean()
        return min(1, theirs / min(cameras, USEFUL_CAMERAS)) ** (2 / 3)

    def searches(self, views: int) -> Crops:
        """Return the views of each search in turn. They have no times: a query lends its own."""
        crops = self.crops[np.concatenate([r[:views] for r in self._routes if len(r) >= views])]
        return Crops(crops.features, crops.camera)


def strangers(held_out: Crops, gallery: Crops) -> np.ndarray:
    """Mark the crops of the held-out people who are not known to be in the gallery."""
    present = copies(held_out, gallery)
    names = () if gallery.person is None else np.intersect1d(held_out.people, gallery.person)
    # Many data sets number training and test people alike, so shared names must prove themselves.
    if len(names):
        looks = np.array([held_out.features[held_out.people == name].mean(0) for name in names])
        euclidean = Euclidean(gallery.features)
        found = [euclidean.squared(looks[b]).argmin(1) for b in blocks(len(looks), len(gallery))]
        if (gallery.people[np.concatenate(found)] == names).mean() >= 0.5:
            present |= np.isin(held_out.people, names)
    return other_people(held_out, present)


def threshold(distances: np.ndarray, rate: float) -> float:
    """From how near [kinds, searches] of impostors come, return what this share come within."""
    from scipy import special  # SciPy is slow to import.

    # A few people show less than the whole spread. Student's prediction bound says by how much.
    people = distances.shape[1] // DRAWS
    bound = special.stdtrit(people - 1, rate) * np.sqrt(1 + 1 / people) - special.ndtri(rate)
    return float(np.nanquantile(distances, rate) + bound * np.nanstd(distances))


def nearest_crops(ranker: Ranker, searches: Crops, views: int, rows: Rows, count: int) -> Ranked:
    """Return [searches, count]: the nearest of some rows to each search, by appearance alone."""
    rows_of, found = np.arange(len(ranker.gallery))[rows], []
    for block in blocks(len(searches) // views, views * len(rows_of), 1 << 24):
        own = searches[block.start * views : block.stop * views]
        distances = ranker.compare(own, rows)(np.arange(len(own)).reshape(-1, views), None)
        near = distances.argmin(1)[:, None] if count == 1 else nearest(distances, count)
        found.append((rows_of[near].astype(np.int32), np.take_along_axis(distances, near, 1)))
    return Ranked(*map(np.concatenate, zip(*found)))


def _route(crops: Crops, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one person's rows in random order, but with every camera once before any repeats."""
    rows = rng.permutation(rows)
    firsts = np.unique(crops.camera[rows], return_index=True)[1]
    return np.concatenate([rng.permutation(rows[firsts]), np.delete(rows, firsts)])[:MAX_VIEWS]
