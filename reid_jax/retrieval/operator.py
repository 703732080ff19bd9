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
    # Whether the "no match" threshold, if there is one, errs: by passing someone in a camera that
    # never saw the person, or by passing none of the person's crops. NaN where it does not apply.
    error: float


@dataclass(frozen=True)
class Operator:
    wrong_clicks: float = 0.0  # The chance of confirming the best wrong crop instead.
    pages: int = 0  # Give up on a camera after this many pages of 25. 0 is never.
    visit_empty: bool = False  # Also scan the cameras that never saw the person.
    queries: int = 0  # Follow only this many, chosen by the seed. 0 is all.
    false_match_rate: float = FALSE_MATCH_RATE  # That "no match" is calibrated to.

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
            limit = self.pages * PAGE or len(there)
            rows, distances = _scan(search, camera, is_person, limit)
            right = is_person[rows]
            wrong_crops = int(right.argmax()) if right.any() else len(rows)
            rank = wrong_crops + 1 if right.any() else math.inf if there.any() else math.nan
            error = math.nan
            if (threshold := search.threshold(camera)) is not None:
                passed = distances <= threshold
                error = float(not passed[right].any() if there.any() else passed.any())
            yield Scan(step, len(search.confirmed) + 1, wrong_crops, rank, error)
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
