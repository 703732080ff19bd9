"""What the console does apart from HTTP: start searches, apply actions, describe the result."""

import dataclasses
import datetime
import functools
import sqlite3
from typing import Any

import numpy as np
from PIL import Image

from reid_jax import files
from reid_jax.data import images
from reid_jax.errors import UserError, check_choice
from reid_jax.features import UNKNOWN, Crops
from reid_jax.footage import boxes
from reid_jax.labels import codes
from reid_jax.report.strips import thumbnail
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.log import decisions_in_force, naming
from reid_jax.retrieval.pictures import checksum_of
from reid_jax.retrieval.search import PAGE, Search, cell, hit_at
from reid_jax.retrieval.site import Site

NO_FUSION = "single"
RECENT_SEARCHES = 12
PICTURE = (128, 256)  # Width, height.
CSV_COLUMNS = ("decision", "camera", "time", "path", "person", "rank", "decided_at")
OF_TRACKS = ("track", "first", "last", "frame", "box")


class ConsoleService:
    """Keeps no search in memory, so searches survive a restart and cannot disturb each other."""

    def __init__(
        self, site: Site, log: str | None = None, method: str = "", study: bool = False
    ) -> None:
        self.gallery, self.run, self.study = site.gallery, site.run, study
        self.crops = {"gallery": self.gallery.crops, "query": site.queries or self.gallery.crops}
        self.method = method  # With none, each search takes its query's default.
        self.gallery.rankers.method(method or self.gallery.default_method)
        self.model = self.run.embedder.fingerprint if "backbone" in self.run.stages else ""
        # Rows mean other crops under another version, so pictures and picks are tied to it.
        ids = [self.gallery.ids, *([crop_ids(site.queries)] if site.queries else [])]
        self.version = files.digest(*(np.ascontiguousarray(each).data for each in ids))
        self.log = site.log(log)
        self.log.follow(self.gallery)
        counts = np.bincount(codes(self.gallery.crops.camera)).tolist()
        self._crops_by_camera = dict(zip(self.gallery.cameras, counts))
        self._embedded = functools.lru_cache(64)(self._embed)

    def warm_up(self) -> None:
        """Do now what would make the first click slow."""
        for method in [self.method] if self.method else self.gallery.default_methods:
            self.gallery.prepare(method)
        self.gallery.row_of(None)
        Search(self.gallery, self.gallery.crops[:1], self.method).rank(self.gallery.cameras[0])

    def overview(self) -> dict[str, Any]:
        return {
            "cameras": [{"name": c, "crops": count} for c, count in self._crops_by_camera.items()],
            "methods": self.gallery.methods,
            "queries": len(self.crops["query"]),
            "recent": [dict(row) for row in self.log.latest(RECENT_SEARCHES)],
            "study": self.study,
            "version": self.version,
        }

    def picture(self, split: str, row: int) -> bytes:
        """Return a crop's picture, or a blank one if it has lost its own."""
        crop, pictures = self._crop(split, row), self.gallery.pictures
        data = pictures and pictures.read(crop)
        return thumbnail(images.decode(data, cell(crop.path, 0)), PICTURE) if data else _blank()

    def query_picture(self, search_id: int) -> bytes:
        return self.log.search(search_id)["picture"] or _blank()

    def start(self, row: int, version: str | None = None) -> int:
        if version not in (None, self.version):
            raise UserError("The gallery has changed. Reload the page.")
        crop, pictures = self._crop("query", row), self.gallery.pictures
        id = cell(self.gallery.ids, row) if self.crops["query"] is self.gallery.crops else None
        if pictures and pictures.is_gone(crop, id):
            raise UserError("That crop has been removed or replaced. Choose another.")
        data = pictures.read(crop) if pictures and not id else None
        named = {"crop": id, "checksum": data and checksum_of(data)}
        query = dataclasses.replace(self.gallery.views([row]), path=crop.path) if id else crop
        return self._start(query, picture=self.picture("query", row), **named)

    def upload(self, data: bytes) -> int:
        image = images.decode(data, "The upload")
        query = Crops(self.run.embed([image]), np.array([UNKNOWN]))
        return self._start(query, picture=thumbnail(image, PICTURE), checksum=checksum_of(data))

    def act(self, search_id: int, event: dict[str, Any]) -> dict[str, Any]:
        """Check an action against the search as it stands, and return it as it was logged."""
        kind, row, id = event["kind"], event.pop("row"), event.pop("id")
        with self.log.lock:
            search = self._replay(search_id)
            if event["camera"] is not None:
                self.gallery.rows_in(event["camera"])
            if kind == "method":
                if self.log.search(search_id)["study"]:
                    raise UserError("A study chooses the method itself.")
                self.gallery.rankers.method(event["method"] or "")
            elif kind == "undo":
                if not (decisions := decisions_in_force(self.log.events(search_id))):
                    raise UserError("There is nothing to undo.")
                if decisions[-1]["camera"] in self.gallery.cameras:
                    event["camera"] = decisions[-1]["camera"]
            elif kind == "absent":
                search.mark_absent(event["camera"])
            elif kind != "look":
                event |= self._decide(search, kind, row if id is None else self.gallery.row_of(id))
            self.log.add_event(search_id, **event)
        return event

    def describe(self, search_id: int, camera: str | None, page: int) -> dict[str, Any]:
        """Return a search with one page of one camera: by default, the next that is still open."""
        search, start = self._replay(search_id), self.log.search(search_id)
        views, cameras = search.views, self.gallery.cameras
        status = dict.fromkeys(views.camera.tolist(), "seen")
        status |= dict.fromkeys(search.absent, "absent")
        if camera is None:
            decided = [action.camera for action in search.actions if action.kind != "reject"]
            after = cameras.index(decided[-1]) + 1 if decided else 0
            in_turn = cameras[after:] + cameras[:after]
            camera = next((name for name in in_turn if name not in status), in_turn[-1])
        gone = sum(action.camera == camera and action.row >= 0 for action in search.actions)
        pages = max(1, -(-(len(self.gallery.rows_in(camera)) - gone) // PAGE))
        page = min(page, pages)
        hits = search.rank(camera, page * PAGE) if len(views) else []
        hidden = {"person": None, "path": None, "distance": None} if start["study"] else {}
        crops = self.gallery.crops
        confirmed = [
            {"row": row, "camera": cell(crops.camera, row), "time": cell(crops.time, row)}
            for row in search.confirmed
        ]
        return {
            "id": search_id,
            "version": self.version,
            "method": None if start["study"] else search.method,
            "views": [{"row": None, "camera": start["camera"], "time": start["time"]}, *confirmed],
            "erased": not start["features"],
            "status": status,
            "can_undo": bool(decisions_in_force(self.log.events(search_id))),
            "camera": camera,
            "page": page,
            "pages": pages,
            "no_match": bool(hits) and hits[0].match is False,
            "hits": [hit._asdict() | hidden for hit in hits[(page - 1) * PAGE :]],
        }

    def export(self, search_id: int) -> str:
        start, crops = self.log.search(search_id), self.gallery.crops
        query = ["query", start["camera"], start["time"], start["path"], None, None]
        rows = [[*query, _stamp(start["at"]), *self._sighting(start["crop"])]]
        for event in decisions_in_force(self.log.events(search_id)):
            known = [None, event["path"], None]
            if (row := self.gallery.row_of(event["crop"])) is not None:
                known = [cell(column, row) for column in (crops.time, crops.path, crops.person)]
            if event["crop"] or event["kind"] == "absent":
                rest = event["rank"], _stamp(event["at"]), *self._sighting(event["crop"])
                rows.append([event["kind"], event["camera"], *known, *rest])
        return files.csv_text([CSV_COLUMNS + OF_TRACKS * (crops.track is not None), *rows])

    def _sighting(self, id: str | None) -> list[Any]:
        """Return a crop's cells under `OF_TRACKS`, where the gallery has tracks."""
        if self.gallery.crops.track is None or (row := self.gallery.row_of(id)) is None:
            return [None] * len(OF_TRACKS) * (self.gallery.crops.track is not None)
        hit = hit_at(self.gallery, row)
        return [hit.track, hit.first, hit.last, hit.frame, hit.box and boxes.text(hit.box)]

    def _crop(self, split: str, row: int) -> Crops:
        check_choice("split", split, self.crops)
        if not 0 <= row < len(self.crops[split]):
            raise UserError(f"There is no {split} crop {row}.")
        return self.crops[split][row : row + 1]

    def _decide(self, search: Search, kind: str, row: int | None) -> dict[str, Any]:
        """Confirm or reject a crop, and return the columns that name it."""
        if row is not None:
            (search.confirm if kind == "confirm" else search.reject)(row)
        if row is None or self.gallery.find_gone([row]):
            raise UserError("That crop is no longer in the gallery.")
        crops = self.gallery.crops
        return {"camera": cell(crops.camera, row), **naming(crops, row, str(self.gallery.ids[row]))}

    def _start(self, query: Crops, **columns: Any) -> int:
        with self.log.lock:
            unfused = self.study and len(self.log.studied()) % 2
            return self.log.add_search(
                method=NO_FUSION if unfused else self.method or self.gallery.default_for(query),
                study=self.study,
                features=query.features.astype("<f4").tobytes(),
                model=self.model,
                camera=str(query.camera[0]),
                time=cell(query.time, 0),
                path=cell(query.path, 0),
                **columns,
            )

    def _replay(self, search_id: int) -> Search:
        """Decisions on crops and cameras that the gallery no longer has are passed over."""
        start, events = self.log.search(search_id), self.log.events(search_id)
        *_, method = start["method"], *(e["method"] for e in events if e["kind"] == "method")
        # The console may have been restarted with a run that lacks this search's GRU.
        usable = method in (*self.gallery.methods, self.method)
        search = Search(self.gallery, self._query(start), method if usable else self.method)
        if not start["features"]:  # The query is erased. Its confirmed crops carry on.
            search.query = search.query[:0]
        for event in decisions_in_force(events):
            row = self.gallery.row_of(event["crop"])
            if event["kind"] == "absent" and event["camera"] in self.gallery.cameras:
                search.mark_absent(event["camera"])
            elif row is not None and not search.has_decided(row):
                (search.confirm if event["kind"] == "confirm" else search.reject)(row)
        return search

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

    def _embed(self, picture: bytes) -> np.ndarray:
        return self.run.embed([images.decode(picture, "The query's picture")])


def _blank() -> bytes:
    return thumbnail(Image.new("RGB", PICTURE, "grey"), PICTURE)


def _stamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")
