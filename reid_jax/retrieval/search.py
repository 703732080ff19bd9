"""One operator's search for one person. The command line, console and simulation all use it."""

from typing import NamedTuple

import numpy as np

from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops
from reid_jax.retrieval.gallery import Gallery, Ranked

PAGE = 25
MAX_VIEWS = 64


class Hit(NamedTuple):
    rank: int
    row: int  # In the gallery; what `confirm` and `reject` take.
    person: str | None
    camera: str
    path: str | None
    distance: float
    match: bool | None  # Whether it is within the threshold; None if there is no threshold.


class Action(NamedTuple):
    kind: str  # confirm, reject or absent.
    camera: str
    row: int = -1


class Search:
    def __init__(self, gallery: Gallery, query: Crops | np.ndarray, method: str = "") -> None:
        """`query` is features [views, width], or crops whose cameras and times are known too."""
        if not isinstance(query, Crops):
            features = np.atleast_2d(query)
            query = Crops(features, np.full(len(features), UNKNOWN))
        width = gallery.crops.features.shape[1]
        if query.features.shape[1:] != (width,) or not np.isfinite(query.features).all():
            raise UserError(f"A query must be finite features of shape [views, {width}].")
        if not 0 < len(query) <= MAX_VIEWS:
            raise UserError(f"A query has {len(query)} views; give from 1 to {MAX_VIEWS}.")
        self.gallery, self.query = gallery, query
        self.method = method or gallery.default_method
        gallery.check_method(self.method)
        self.actions: list[Action] = []

    def confirm(self, row: int) -> None:
        """Say that a gallery crop shows the person. It joins the views."""
        if len(self.query) + len(self.confirmed) >= MAX_VIEWS:
            raise UserError(f"A search holds up to {MAX_VIEWS} views. Undo one, or start anew.")
        self._decide("confirm", row)

    def reject(self, row: int) -> None:
        """Say that a gallery crop shows someone else. It leaves the lists."""
        self._decide("reject", row)

    def mark_absent(self, camera: str) -> None:
        """Say that the person is not in a camera. Lists over all cameras then leave it out."""
        self.gallery.rows_in(camera)
        self.actions.append(Action("absent", camera))

    def undo(self) -> Action:
        if not self.actions:
            raise UserError("There is nothing to undo.")
        return self.actions.pop()

    @property
    def confirmed(self) -> list[int]:
        return [action.row for action in self.actions if action.kind == "confirm"]

    @property
    def absent(self) -> set[str]:
        last = {action.camera: action.kind for action in self.actions if action.kind != "reject"}
        return {camera for camera, kind in last.items() if kind == "absent"}

    @property
    def views(self) -> Crops:
        confirmed = self.gallery.crops[np.array(self.confirmed, int)]
        return _timed(self.query) + _timed(confirmed)

    def ranked(self, camera: str | None, count: int) -> Ranked:
        """Return the best rows of a camera or of all, without those already decided."""
        cameras = (
            [c for c in self.gallery.cameras if c not in self.absent]
            if camera is None
            else [camera]
        )
        decided = [action.row for action in self.actions]
        views = self.views
        lists = [self.gallery.rank(self.method, views, c, count + len(decided)) for c in cameras]
        rows, distances = map(np.concatenate, zip(Ranked(np.zeros(0, int), np.zeros(0)), *lists))
        order = np.lexsort((rows, distances)) if len(lists) > 1 else np.arange(len(rows))
        order = order[~np.isin(rows[order], decided)][:count]
        return Ranked(rows[order], distances[order])

    def threshold(self, camera: str | None = None) -> float | None:
        return self.gallery.threshold(self.method, len(self.query) + len(self.confirmed), camera)

    def rank(self, camera: str | None = None, top: int = PAGE) -> list[Hit]:
        """Return the best crops of one camera, or of every camera."""
        if top < 1:
            raise UserError(f"Asked for the top {top}; ask for 1 or more.")
        crops, ranked, threshold = (
            self.gallery.crops,
            self.ranked(camera, top),
            self.threshold(camera),
        )
        return [
            Hit(
                rank,
                row,
                None if crops.person is None else str(crops.person[row]),
                str(crops.camera[row]),
                None if crops.path is None else str(crops.path[row]),
                distance,
                None if threshold is None else distance <= threshold,
            )
            for rank, (row, distance) in enumerate(zip(*(each.tolist() for each in ranked)), 1)
        ]

    def _decide(self, kind: str, row: int) -> None:
        if not 0 <= row < len(self.gallery.crops):
            raise UserError(f"There is no crop {row}; the gallery has {len(self.gallery.crops):,}.")
        if any(action.row == row for action in self.actions):
            raise UserError(f"Crop {row} is already confirmed or rejected. Undo that first.")
        self.actions.append(Action(kind, str(self.gallery.crops.camera[row]), int(row)))


def _timed(crops: Crops) -> Crops:
    """Return anonymous crops with a time column, so that joining them drops no known time."""
    time = np.full(len(crops), np.nan) if crops.time is None else crops.time
    return Crops(crops.features, crops.camera, time=time)
