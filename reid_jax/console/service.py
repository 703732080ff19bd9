"""What the console does apart from HTTP: start searches, apply actions, describe the result."""

import datetime
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from reid_jax import files
from reid_jax.console.log import Log, decisions_in_force
from reid_jax.data import images
from reid_jax.data.dataset import Folder
from reid_jax.errors import UserError, check_choice
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.report.strips import thumbnail
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.search import PAGE, Action, Search

NO_FUSION = "single"
RECENT_SEARCHES = 12
PICTURE = (128, 256)  # Width, height.
CSV_COLUMNS = ("decision", "camera", "time", "path", "person", "rank", "decided_at")


class ConsoleService:
    """Keeps no search in memory, so searches survive a restart and cannot disturb each other."""

    def __init__(
        self,
        features: FeatureSet,
        gallery: Gallery,
        folder: Folder,
        embed: Callable[[Sequence[Image.Image]], np.ndarray],
        log: str | None = None,
        method: str = "",
        study: bool = False,
    ) -> None:
        self.gallery, self.folder, self.embed, self.study = gallery, folder, embed, study
        self.crops = {
            "gallery": gallery.crops,
            "query": features.splits.get("query", gallery.crops),
        }
        self.method = method or gallery.default_method
        gallery.check_method(self.method)
        self.version = gallery.crops.fingerprint()
        beside = "" if files.is_remote(features.name) else os.path.dirname(features.name)
        self.log = Log(
            log or os.path.join(beside, f"console-{self.version[:8]}.sqlite"), self.version
        )

    def warm_up(self) -> None:
        """Do now what would make the first click slow."""
        self.picture("gallery", 0)
        Search(self.gallery, self.gallery.crops[:1], self.method).rank(self.gallery.cameras[0])

    def overview(self) -> dict[str, Any]:
        return {
            "cameras": [
                {"name": c, "crops": len(self.gallery.rows_in(c))} for c in self.gallery.cameras
            ],
            "methods": self.gallery.methods,
            "queries": len(self.crops["query"]),
            "recent": [dict(row) for row in self.log.latest(RECENT_SEARCHES)],
            "borrowed_threshold": self.gallery.borrowed,
            "study": self.study,
            "version": self.version,
        }

    def picture(self, split: str, row: int) -> bytes:
        crop = self._crop(split, row)
        return thumbnail(self.folder.open(str(_first(crop.path))), PICTURE)

    def start(self, row: int) -> int:
        return self._start(self._crop("query", row), self.picture("query", row))

    def upload(self, data: bytes) -> int:
        image = images.decode(data, "The upload")
        return self._start(
            Crops(self.embed([image]), np.array([UNKNOWN])), thumbnail(image, PICTURE)
        )

    def act(self, search_id: int, event: dict[str, Any]) -> dict[str, Any]:
        """Check an action against the search as it stands, and return it as it was logged."""
        with self.log.lock:
            search, kind = self._replay(search_id), event["kind"]
            if event["camera"] is not None:
                self.gallery.rows_in(event["camera"])
            if kind == "method":
                if self.log.search(search_id)["study"]:
                    raise UserError("A study chooses the method itself.")
                self.gallery.check_method(event["method"])
            elif kind == "undo":
                event |= search.undo()._asdict() | {"kind": kind}
            elif kind != "look":
                _apply(search, Action(kind, event["camera"], event["row"]))
                event |= search.actions[-1]._asdict()
            self.log.add_event(search_id, **event)
        return event

    def describe(self, search_id: int, camera: str | None, page: int) -> dict[str, Any]:
        """Return a search with one page of one camera: by default, the next that is still open."""
        search, blind = self._replay(search_id), self.log.search(search_id)["study"]
        views = search.views
        status = dict.fromkeys(views.camera.tolist(), "seen") | dict.fromkeys(
            search.absent, "absent"
        )
        cameras = self.gallery.cameras
        if camera is None:
            decided = [action.camera for action in search.actions if action.kind != "reject"]
            after = cameras.index(decided[-1]) + 1 if decided else 0
            in_turn = cameras[after:] + cameras[:after]
            camera = next((name for name in in_turn if name not in status), in_turn[-1])
        gone = sum(action.camera == camera and action.row >= 0 for action in search.actions)
        pages = max(1, -(-(len(self.gallery.rows_in(camera)) - gone) // PAGE))
        page = min(page, pages)
        hits = search.rank(camera, page * PAGE)
        shown = [
            hit._asdict() | {"time": _first(self._crop("gallery", hit.row).time)}
            for hit in hits[(page - 1) * PAGE :]
        ]
        hidden = {"person": None, "path": None, "distance": None} if blind else {}
        return {
            "id": search_id,
            "method": None if blind else search.method,
            "views": [
                {"row": row, "camera": str(views.camera[index]), "time": _first(views[index:].time)}
                for index, row in enumerate([None, *search.confirmed])
            ],
            "status": status,
            "can_undo": bool(search.actions),
            "camera": camera,
            "page": page,
            "pages": pages,
            "no_match": bool(hits) and hits[0].match is False,
            "hits": [hit | hidden for hit in shown],
        }

    def export(self, search_id: int) -> str:
        start = self.log.search(search_id)
        rows: list[tuple] = [
            (
                "query",
                start["camera"],
                start["time"],
                start["path"],
                None,
                None,
                _stamp(start["at"]),
            )
        ]
        for event in decisions_in_force(self.log.events(search_id)):
            known: Sequence[Any] = [None] * 3
            if event["kind"] != "absent":
                crop = self._crop("gallery", event["row"])
                known = [_first(column) for column in (crop.time, crop.path, crop.person)]
            rows.append(
                (event["kind"], event["camera"], *known, event["rank"], _stamp(event["at"]))
            )
        return files.csv_text([CSV_COLUMNS, *rows])

    def _crop(self, split: str, row: int) -> Crops:
        check_choice("split", split, self.crops)
        if not 0 <= row < len(self.crops[split]):
            raise UserError(f"There is no {split} crop {row}.")
        return self.crops[split][row : row + 1]

    def _start(self, query: Crops, picture: bytes) -> int:
        with self.log.lock:
            unfused = self.study and len(self.log.studied()) % 2
            return self.log.add_search(
                method=NO_FUSION if unfused else self.method,
                study=self.study,
                features=query.features.astype("<f4").tobytes(),
                picture=picture,
                camera=_first(query.camera),
                time=_first(query.time),
                path=_first(query.path),
            )

    def _replay(self, search_id: int) -> Search:
        start, events = self.log.search(search_id), self.log.events(search_id)
        features = np.frombuffer(start["features"], "<f4")[None]
        query = Crops(features, np.array([start["camera"]]), time=np.array([start["time"]], float))
        *_, method = start["method"], *(e["method"] for e in events if e["kind"] == "method")
        # The console may have been restarted with a run that lacks this search's GRU.
        search = Search(
            self.gallery, query, method if method in self.gallery.methods else self.method
        )
        for event in decisions_in_force(events):
            _apply(search, Action(event["kind"], event["camera"], event["row"]))
        return search


def _apply(search: Search, action: Action) -> None:
    if action.kind == "absent":
        search.mark_absent(action.camera)
    else:
        (search.confirm if action.kind == "confirm" else search.reject)(action.row)


def _first(column: np.ndarray | None) -> Any:
    """Return a column's first entry as JSON and SQLite take it: None where it is unknown."""
    value = None if column is None else column[0].item()
    return None if isinstance(value, float) and math.isnan(value) else value


def _stamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")
