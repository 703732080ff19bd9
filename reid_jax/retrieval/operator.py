"""A simulated operator, who scans a camera's list, confirms the first true match, and moves on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reid_jax.errors import check_range
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE
from reid_jax.retrieval.search import PAGE, Search


class Scan(NamedTuple):
    """One look through one camera's list."""

    step: int  # From 1.
    views: int
    wrong_crops: int
    rank: float  # Of the first true match: infinite past the page limit, NaN if there is none.
    # Where "no match" is calibrated: whether a true match is within the threshold (NaN if there
    # is none), and whether someone else is, which is a false match were the person not there.
    accepted: float
    false_match: float


@dataclass(frozen=True)
class Operator:
    wrong_clicks: float = 0.0  # The chance of confirming the best wrong crop instead.
    pages: int = 0  # Give up on a camera after this many pages of 25. 0 is never.
    visit_empty: bool = False  # Also scan the cameras that never saw the person.
    queries: int = 0  # Follow only this many, chosen by the seed. 0 is all.
    false_match_rate: float = FALSE_MATCH_RATE

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("pages", "queries"), (0, math.inf))
        check_range("operator", self, wrong_clicks=(0, 1), false_match_rate=(1e-6, 0.99), **counts)

    def follow(
        self, search: Search, is_person: np.ndarray, rng: np.random.Generator
    ) -> Iterator[Scan]:
        """Go through the other cameras in order. `is_person` marks the gallery's true matches."""
        gallery, step = search.gallery, 0
        # Drawn in advance, so that every method meets the same slips.
        slips = rng.random(len(gallery.cameras)) < self.wrong_clicks
        for camera, slip in zip(gallery.cameras, slips):
            there = is_person[gallery.rows_in(camera)]
            if camera in search.query.camera or not (self.visit_empty or there.any()):
                continue
            step += 1
            rows, distances = _scan(search, camera, is_person, self.pages * PAGE or len(there))
            right = is_person[rows]
            wrong_crops = int(right.argmax()) if right.any() else len(rows)
            rank = wrong_crops + 1 if right.any() else math.inf if there.any() else math.nan
            accepted = false_match = math.nan
            if (threshold := search.threshold(camera)) is not None:
                false_match = (distances[~right] <= threshold).any()
                accepted = (distances[right] <= threshold).any() if there.any() else math.nan
            yield Scan(step, len(search.confirmed) + 1, wrong_crops, rank, accepted, false_match)
            if slip and not right.all():
                search.confirm(rows[right.argmin()])
            elif right.any():
                search.confirm(rows[wrong_crops])
            else:
                search.mark_absent(camera)


def _scan(search: Search, camera: str, is_person: np.ndarray, limit: int) -> tuple[np.ndarray, ...]:
    """Return the first page if it holds both a right and a wrong crop, and else the whole list."""
    first = search.ranked(camera, min(PAGE, limit))
    mixed = is_person[first.rows].any() and not is_person[first.rows].all()
    return first if mixed else search.ranked(camera, limit)
