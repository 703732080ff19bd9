"""One operator's search for one person. The command line, console and simulation all use it."""

import dataclasses
import datetime
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from reid_jax import times
from reid_jax.errors import UserError, listed
from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import label
from reid_jax.matching.rank import Ranked
from reid_jax.matching.tracks import pooled
from reid_jax.matching.travel import has_times, with_times
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.rankers import Scope

Time = str | float | datetime.datetime

PAGE = 25
MAX_VIEWS = 64


class Hit(NamedTuple):
    """A sighting: a track, shown by its most typical crop, or a crop that is in no track."""

    rank: int
    row: int  # In the gallery; what `confirm` and `reject` take.
    person: str | None
    camera: str
    path: str | None
    distance: float
    match: bool | None  # Whether it is within the threshold; None if there is no threshold.
    time: float | None
    id: str  # Unlike the row, it stays the same as the gallery changes.
    track: str | None
    first: float | None  # The times at which it begins and ends.
    last: float | None
    source: str | None  # Known in a gallery folder.
    frame: int | None  # The crop's in its video, from 1.
    box: tuple[int, ...] | None  # And its left, top, width and height there.


class Action(NamedTuple):
    kind: str  # confirm, reject or absent.
    camera: str
    row: int = -1


class Search:
    def __init__(
        self,
        gallery: Gallery,
        query: Crops | np.ndarray,
        method: str = "",
        *,
        query_camera: str | None = None,
        query_time: Time | None = None,
        after: Time | None = None,
        before: Time | None = None,
        exclude_cameras: Collection[str] = (),
    ) -> None:
        """`query` is features [views, width], or crops whose cameras and times are known too.

        The crops of one track are one view. Lists keep to the times from `after` up to `before`,
        and leave out `exclude_cameras`.
        """
        self.gallery, self.query = gallery, _query(gallery, query, query_camera, query_time)
        self._chosen = bool(method)
        self.method = method or gallery.default_for(self.query)
        gallery.rankers.method(self.method)
        excluded = [exclude_cameras] if isinstance(exclude_cameras, str) else exclude_cameras
        excluded = [label(str(camera)) for camera in excluded]
        for camera in excluded:
            gallery.rows_in(camera)
        self.scope = Scope(
            tuple(camera for camera in gallery.cameras if camera not in excluded),
            -math.inf if after is None else times.typed(after, "after"),
            math.inf if before is None else times.typed(before, "before"),
        )
        check_window(self.scope, gallery.crops.time)
        self.actions: list[Action] = []

    def confirm(self, row: int) -> None:
        """Say that a gallery crop shows the person. Its whole track joins the views."""
        if len(self.query) + len(self.confirmed) >= MAX_VIEWS:
            raise UserError(f"A search holds up to {MAX_VIEWS} views. Undo one, or start anew.")
        self._decide("confirm", row)

    def reject(self, row: int) -> None:
        """Say that a gallery crop shows someone else. Its track leaves the lists."""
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
        return with_times(self.query) + with_times(self.gallery.views(self.confirmed))

    def has_decided(self, row: int) -> bool:
        """Say whether a crop, or another of its track, is confirmed or rejected."""
        track = self.gallery.tracks.of_crop
        return any(action.row >= 0 and track[action.row] == track[row] for action in self.actions)

    def count(self, camera: str | None = None) -> int:
        """Return how many sightings the list of a camera, or of all, still holds."""
        rows = self.gallery.rankers.rows(self._scope(camera))
        return len(rows) - int(np.isin(rows, self._hidden()).sum())

    def ranked(self, camera: str | None, count: int) -> Ranked:
        """Return the best rows of a camera or of all, without those already decided."""
        gallery, views, scope = self.gallery, self.views, self._scope(camera)
        checked = count
        while True:
            best = gallery.rankers.rank(self.method, views, scope, checked, self._hidden())
            rows = gallery.tracks.shown[best.rows]
            if not gallery.find_gone(rows.tolist()):
                return Ranked(rows[:count], best.distances[:count])
            checked *= 2

    def threshold(self, camera: str | None = None) -> float | None:
        scope = self._scope(camera)
        return self.gallery.threshold(self.method, self.views, scope, bool(self.confirmed))

    def rank(self, camera: str | None = None, top: int = PAGE) -> list[Hit]:
        """Return the best sightings of one camera, or of every camera."""
        if top < 1:
            raise UserError(f"Asked for the top {top}; ask for 1 or more.")
        ranked, threshold = self.ranked(camera, top), self.threshold(camera)
        return [
            hit_at(self.gallery, row, rank, distance, threshold)
            for rank, (row, distance) in enumerate(zip(*(each.tolist() for each in ranked)), 1)
        ]

    def notes(self) -> list[str]:
        """Say what of the method, the query or the gallery has gone unused."""
        gallery, scope = self.gallery, self.scope
        notes = gallery.shortfalls(self.method)
        if gallery.gone:
            notes.append(
                f"Left out {len(gallery.gone):,} crops that have been removed or replaced."
            )
        if scope.has_window and (time := gallery.crops.time) is not None:
            bound = scope.after if math.isfinite(scope.after) else scope.before
            if untimed := (~times.comparable(time, bound)).sum():
                notes.append(f"Left out {untimed:,} crops with no time like {times.shown(bound)}.")
        if self.query.time is None and (self.query.camera == UNKNOWN).all():
            return notes
        method = gallery.rankers.method(self.method)
        if method.travel_times:
            travel = gallery.rankers.ranker(self.method).travel
            if travel and not travel.knows(self.query):
                cameras = listed(sorted(travel.cameras))
                notes.append(
                    f"Travel times need the query's time, and its camera among: {cameras}."
                )
        elif not self._chosen and self.method == "adaptive" and has_times(self.query):
            notes.append("The query's time is not used, as the gallery's have not proved useful.")
        elif has_times(self.query) or not (method.refinement and method.refinement.centre):
            unused = "time" if has_times(self.query) else "camera"
            notes.append(
                f"{self.method} has no use for the query's {unused}, unlike adaptive_time."
            )
        return notes

    def _hidden(self) -> list[int]:
        """Return the tracks that are decided, or gone."""
        decided = [action.row for action in self.actions if action.row >= 0]
        return self.gallery.tracks.of_crop[[*decided, *self.gallery.gone]].tolist()

    def _scope(self, camera: str | None) -> Scope:
        if camera is None:
            absent = self.absent
            return self.scope._replace(
                cameras=tuple(c for c in self.scope.cameras if c not in absent)
            )
        self.gallery.rows_in(camera := label(str(camera)))
        if camera not in self.scope.cameras:
            raise UserError(f"The camera {camera} is both asked for and left out. Choose one.")
        return self.scope.within(camera)

    def _decide(self, kind: str, row: int) -> None:
        if not 0 <= row < len(self.gallery.crops):
            raise UserError(f"There is no crop {row}; the gallery has {len(self.gallery.crops):,}.")
        if self.has_decided(row):
            raise UserError(f"Crop {row} is already confirmed or rejected. Undo that first.")
        self.actions.append(Action(kind, str(self.gallery.crops.camera[row]), int(row)))


def cell(column: np.ndarray | None, row: int) -> Any:
    """Return a column's entry as JSON and SQLite take it: None where it is unknown."""
    value = None if column is None else column.item(row)
    return None if value == "" or (isinstance(value, float) and math.isnan(value)) else value


def hit_at(
    gallery: Gallery, row: int, rank: int = 1, distance: float = 0, threshold: float | None = None
) -> Hit:
    crops, tracks, origins = gallery.crops, gallery.tracks, gallery.origins
    frame, box = origins.place(row) if origins else (None, None)
    return Hit(
        rank=rank,
        row=row,
        person=cell(crops.person, row),
        camera=cell(crops.camera, row),
        path=cell(crops.path, row),
        distance=distance,
        match=None if threshold is None else distance <= threshold,
        time=cell(crops.time, row),
        id=cell(gallery.ids, row),
        track=cell(crops.track, row),
        first=cell(tracks.first, tracks.of_crop[row]),
        last=cell(tracks.last, tracks.of_crop[row]),
        source=cell(origins.source, row) if origins else None,
        frame=frame,
        box=box,
    )


def check_window(scope: Scope, known: np.ndarray | None) -> None:
    """Refuse a time window that none of some crops' times can be compared with."""
    for bound in filter(math.isfinite, (scope.after, scope.before)):
        if known is None or not len(known := known[np.isfinite(known)]):
            raise UserError("The gallery's crops have no times. Leave out the time window.")
        if not times.comparable(known, bound).any():
            raise UserError(
                f"{times.shown(bound)} cannot be compared with the gallery's times. "
                f"Write it like {times.shown(known[0])}."
            )


def _query(
    gallery: Gallery, query: Crops | np.ndarray, camera: str | None, time: Time | None
) -> Crops:
    if not isinstance(query, Crops):
        query = Crops(np.atleast_2d(query), np.full(len(np.atleast_2d(query)), UNKNOWN))
    query, width = pooled(query.checked("The query's `")), gallery.crops.features.shape[1]
    if query.features.shape[1] != width:
        raise UserError(f"A query must be features of shape [views, {width}].")
    if len(query) > MAX_VIEWS:
        raise UserError(f"A query has {len(query)} views; give from 1 to {MAX_VIEWS}.")
    if camera is not None:
        query = dataclasses.replace(query, camera=np.full(len(query), label(str(camera))))
    if time is not None:
        query = dataclasses.replace(
            query, time=np.full(len(query), times.typed(time, "query_time"))
        )
    return query
