"""The gallery as it was at one moment. A request keeps to one, however the gallery changes."""

import dataclasses
import functools
import itertools
import random
import secrets
import sqlite3
from typing import Any, Literal

import numpy as np

from reid_jax.console.messages import Place
from reid_jax.console.record import Record
from reid_jax.data import images
from reid_jax.errors import NotFound
from reid_jax.features import Crops
from reid_jax.labels import codes, natural_order
from reid_jax.matching.tracks import Tracks, pooled
from reid_jax.report.strips import thumbnail
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.pictures import SAMPLE, checksum_of
from reid_jax.retrieval.rankers import Scope
from reid_jax.retrieval.run import Run
from reid_jax.retrieval.search import Hit, Search, cell, check_window, hit_at
from reid_jax.retrieval.site import Site

PICTURE = (128, 256)  # Width, height.
PICKER_PAGE = 48
GONE = "That crop has been removed or replaced, or its picture is missing. Choose another."
TELLING = ("person", "path", "track", "source", "distance", "match")  # A study hides these.

Split = Literal["gallery", "query"]


def model_of(site: Site) -> str:
    return site.run.embedder.fingerprint if "backbone" in site.run.stages else ""


class Snapshot:
    def __init__(self, site: Site) -> None:
        self.site, self.gallery, self.run = site, site.gallery, site.run
        self.model = model_of(site)
        self.version = secrets.token_hex(8)
        gallery = self.gallery
        # What the picker offers: a feature file's queries, or else the gallery's own sightings.
        self.queries = site.queries or gallery.crops
        self.query_ids = crop_ids(site.queries) if site.queries else gallery.ids
        self._query_tracks = Tracks.of(site.queries) if site.queries else gallery.tracks
        self._pooled_queries = pooled(site.queries) if site.queries else gallery.pooled
        self._by_time = np.argsort(self._query_tracks.first, kind="stable")
        self._track_sizes = np.bincount(gallery.tracks.of_crop)
        # With no reference to `self`, so that erased crops' vectors go as soon as it is replaced.
        self._embedded = functools.lru_cache(64)(functools.partial(_embed, site.run))

    def warm_up(self, method: str) -> None:
        """Do now what would make the first click slow."""
        gallery = self.gallery
        for name in [method] if method else gallery.default_methods:
            gallery.prepare(name)
        gallery.row_of(None)
        Search(gallery, gallery.crops[:1], method).rank(gallery.cameras[0])

    @functools.cached_property
    def overview(self) -> dict[str, Any]:
        gallery, counts = self.gallery, np.bincount(codes(self.gallery.pooled.camera)).tolist()
        crops = np.bincount(codes(gallery.crops.camera)).tolist()
        first, last = np.fmin.reduce(gallery.tracks.first), np.fmax.reduce(gallery.tracks.last)
        return {
            "cameras": [
                {"name": name, "crops": crops, "sightings": sightings}
                for name, crops, sightings in zip(gallery.cameras, crops, counts)
            ],
            "query_cameras": natural_order(self.queries.camera).tolist(),
            "queries": len(self._query_tracks.shown),
            "times": [first, last] if np.isfinite(first) else None,
        }

    def picker(self, place: Place) -> dict[str, Any]:
        """Return a page of what a search can start from, in one camera or all."""
        tracks, queries, scope = self._query_tracks, self.queries, Scope((), *place.window())
        check_window(scope, queries.time)
        inside = np.ones(len(tracks.shown), bool)
        if place.camera is not None:
            inside &= queries.camera[tracks.shown] == place.camera
        if scope.has_window:
            inside &= scope.overlaps(tracks.first, tracks.last)
        place, pages = place.paged(int(inside.sum()), PICKER_PAGE)
        in_order = self._by_time[inside[self._by_time]]
        rows = tracks.shown[in_order[(place.page - 1) * PICKER_PAGE :][:PICKER_PAGE]]
        cards = [self._query_card(row) for row in self._present(rows).tolist()]
        return {"place": place.model_dump(), "pages": pages, "cards": cards}

    def card(self, hit: Hit, blind: bool) -> dict[str, Any]:
        crops = int(self._track_sizes[self.gallery.tracks.of_crop[hit.row]])
        card = hit._asdict() | {"crops": crops} | dict.fromkeys(TELLING * blind)
        del card["row"]  # It changes with the gallery, and one person's are often neighbours.
        return card

    def row(self, id: str | None, split: Split = "gallery") -> int:
        """Return where a crop is, unless it has gone."""
        if split == "query" and self.site.queries:
            row = self._query_rows.get(id)
            present = row is not None and len(self._present(np.array([row])))
        else:
            row = self.gallery.row_of(id)
            present = row is not None and not self.gallery.find_gone([row])
        if row is None or not present:
            raise NotFound(GONE)
        return row

    def missing(self, camera: str | None) -> int:
        """Count the sightings of a camera, or of all, whose pictures were found missing."""
        cameras = self.gallery.crops.camera[list(self.gallery.gone)]
        return len(cameras) if camera is None else int((cameras == camera).sum())

    def look_for_missing(self) -> None:
        """Pictures may come back, as when a disk is mounted again."""
        gallery = self.gallery
        rows = random.sample(gone := list(gallery.gone), min(len(gone), SAMPLE))
        if rows and gallery.pictures:
            marks = gallery.pictures.gone(gallery.crops[np.array(rows)], gallery.ids[rows].tolist())
            if not all(marks):
                gallery.gone, self.version = frozenset(), secrets.token_hex(8)

    def picture(self, id: str, split: Split = "gallery") -> bytes:
        if not (data := self._file(self.row(id, split), split)):
            raise NotFound(GONE)
        return thumbnail(images.decode(data, "That crop's picture"), PICTURE)

    def picked(self, id: str) -> tuple[Crops, dict[str, Any]]:
        """Return one of the picker's sightings as a query, and what the log keeps of it."""
        row = self.row(id, "query")
        data, tracks = self._file(row, "query"), self._query_tracks
        query = self._pooled_queries[tracks.of_crop[[row]]]
        columns = {
            "picture": self.picture(id, "query") if data else b"",
            "crop": None if self.site.queries else id,
            "checksum": checksum_of(data) if data and self.site.queries else None,
        }
        return dataclasses.replace(query, path=self.queries[row : row + 1].path), columns

    def replay(self, record: Record, method: str, place: Place) -> Search:
        """Decisions on crops and cameras that the gallery no longer has are passed over."""
        gallery, (after, before) = self.gallery, place.window()
        search = Search(
            gallery,
            self._query(record.start),
            method,
            after=after if place.after else None,
            before=before if place.before else None,
        )
        if not record.start["features"]:  # The query is erased. Its confirmed crops carry on.
            search.query = search.query[:0]
        for event in record.decisions:
            row = gallery.row_of(event["crop"])
            if event["kind"] == "absent" and event["camera"] in gallery.cameras:
                search.mark_absent(event["camera"])
            elif row is not None and not search.has_decided(row):
                (search.confirm if event["kind"] == "confirm" else search.reject)(row)
        own = gallery.row_of(record.start["crop"])
        if own is not None and not search.has_decided(own):
            search.reject(own)  # Or the query would lead its own list.
        return search

    @functools.cached_property
    def _query_rows(self) -> dict[str | None, int]:
        return dict(zip(self.query_ids.tolist(), itertools.count()))

    def _present(self, rows: np.ndarray) -> np.ndarray:
        """Return those of the picker's rows that have not gone."""
        if not (pictures := self.gallery.pictures):
            return rows
        gone = pictures.gone(self.queries[rows], self.query_ids[rows].tolist())
        return rows[~np.array(gone, bool)]

    def _query_card(self, row: int) -> dict[str, Any]:
        if not self.site.queries:
            return self.card(hit_at(self.gallery, row), blind=True)
        tracks = self._query_tracks
        known = {"id": cell(self.query_ids, row), "camera": cell(self.queries.camera, row)}
        return known | {"first": cell(tracks.first, tracks.of_crop[row])}

    def _file(self, row: int, split: Split) -> bytes | None:
        crops, pictures = (
            self.queries if split == "query" else self.gallery.crops,
            self.gallery.pictures,
        )
        return pictures.read(crops[row : row + 1]) if pictures else None

    def _query(self, start: sqlite3.Row) -> Crops:
        if not start["features"]:
            return self.gallery.crops[:1]
        if start["model"] == self.model:
            features = np.frombuffer(start["features"], "<f4")[None]
        elif (row := self.gallery.row_of(start["crop"])) is not None:
            features = self.gallery.views([row]).features
        else:
            features = self._embedded(start["picture"])
        return Crops(features, np.array([start["camera"]]), time=np.array([start["time"]], float))


def _embed(run: Run, picture: bytes) -> np.ndarray:
    return run.embed([images.decode(picture, "The query's picture")])
