"""What the console does apart from HTTP: start searches, apply actions, describe the result."""

import contextlib
import math
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from reid_jax import times
from reid_jax.console import sightings, study
from reid_jax.console.messages import Action, Place, Signed, Start
from reid_jax.console.record import PRESENCE, Record
from reid_jax.console.snapshot import PICTURE, Snapshot
from reid_jax.data import images
from reid_jax.errors import UserError, check_choice
from reid_jax.features import UNKNOWN, Crops
from reid_jax.footage.scenes import Upload
from reid_jax.matching.travel import has_times
from reid_jax.report.strips import thumbnail
from reid_jax.retrieval.log import is_correct, naming
from reid_jax.retrieval.pictures import checksum_of
from reid_jax.retrieval.rankers import Scope
from reid_jax.retrieval.search import PAGE, cell, check_window
from reid_jax.retrieval.site import Site

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Detector

RECENT_SEARCHES, SEARCHES_PAGE = 12, 24
RETRY_SECONDS = 600


class Stale(UserError):
    """The operator acted on a search as it no longer is."""


class ConsoleService:
    """Keeps no search in memory, so searches survive a restart and cannot disturb each other."""

    def __init__(
        self,
        site: Site,
        log: str | None = None,
        method: str = "",
        study: bool = False,
        detector: tuple[str | None, int | None] = (None, None),
    ) -> None:
        """With no `method`, a search takes its query's default. `detector` is a name and size."""
        site.gallery.rankers.method(method or site.gallery.default_method)
        self.method, self.study, self.log = method, study, site.log(log)
        self._detector: Detector | None = None
        self._detector_named, self._detector_fault, self._retry_at = detector, "", 0.0
        self.problem: str | None = None  # Why the gallery's latest change could not be loaded.
        self.loaded: Snapshot | None  # None while the gallery is empty.
        self.switch_to(Snapshot(site))

    @property
    def snapshot(self) -> Snapshot:
        if (snapshot := self.loaded) is None:
            raise UserError(self.problem)
        return snapshot

    def detector(self) -> Detector:
        """Where the network is shut, each try to download it would hold up every upload."""
        site = self.snapshot.site
        if self._detector is None and monotonic() >= self._retry_at:
            try:
                self._detector = site.detector(*self._detector_named)
            except UserError as error:
                self._detector_fault, self._retry_at = str(error), monotonic() + RETRY_SECONDS
        if self._detector is None:
            minutes = math.ceil((self._retry_at - monotonic()) / 60)
            raise UserError(f"{self._detector_fault} The next try is in {minutes} minute(s).")
        return self._detector

    def switch_to(self, snapshot: Snapshot) -> None:
        self.log.follow(snapshot.gallery)
        self.loaded, self.problem = snapshot, None

    def methods(self, snapshot: Snapshot) -> list[str]:
        return list(dict.fromkeys(filter(None, [*snapshot.gallery.methods, self.method])))

    def overview(self) -> dict[str, Any]:
        snapshot = self.snapshot
        recent = [] if self.study else self.log.find("", RECENT_SEARCHES)[0]
        own = {"methods": self.methods(snapshot), "recent": list(map(dict, recent))}
        return snapshot.overview | own | {"study": self.study, "version": snapshot.version}

    def status(self, number: int | None) -> dict[str, Any]:
        """Return what tells a page that its search, or its list of searches, is stale."""
        revision = Record(self.log, number).revision if number else self.log.revision()
        return {"version": self.snapshot.version, "revision": revision, "problem": self.problem}

    def searches(self, text: str, place: Place, operator: str = "") -> dict[str, Any]:
        """In a study the operator gets only their own, as the others' hold the answers."""
        text, owner, revision = text.strip(), operator if self.study else None, self.log.revision()
        place, pages = place.paged(self.log.find(text, 0, 0, owner)[1], SEARCHES_PAGE)
        found, _ = self.log.find(text, SEARCHES_PAGE, (place.page - 1) * SEARCHES_PAGE, owner)
        return {
            "place": {"text": text, "page": place.page},
            "pages": pages,
            "revision": revision,
            "searches": list(map(dict, found)),
        }

    def start(self, request: Start) -> int:
        snapshot = self.snapshot
        query, columns = snapshot.picked(request.id)
        return self._start(snapshot, request, query, **columns)

    def upload(self, request: Signed, crop: Upload, camera: str = "", time: str = "") -> int:
        """`camera` and `time` say where and when it was taken."""
        snapshot, image = self.snapshot, images.decode(crop.data, crop.name)
        seconds = times.elapsed(time, "The time") if time else None
        # "14:05" reads as 845 seconds, which no dated sighting can be compared with.
        if seconds is not None and has_times(snapshot.gallery.crops):
            check_window(Scope((), after=seconds), snapshot.gallery.crops.time)
        query = Crops(
            snapshot.run.embed([image], [camera] if camera else None),
            np.array([camera or UNKNOWN]),
            time=None if seconds is None else np.array([seconds]),
        )
        picture, checksum = thumbnail(image, PICTURE), checksum_of(crop.data)
        return self._start(snapshot, request, query, picture=picture, checksum=checksum)

    def erase(self, number: int, at: float) -> None:
        """`at` is when it began, which tells it from that number in a log that has been deleted."""
        self._check_no_study("erase a search")
        if self.log.began(number) not in (at, 0):
            raise Stale(f"Search {number} is now another search, so nothing was erased.")
        self.log.erase_search(number)

    def act(self, number: int, action: Action) -> dict[str, Any]:
        """Apply an action once, if the search is as the operator saw it. Describe the result."""
        if action.kind in PRESENCE:
            return self._note_presence(number, action)
        snapshot = self.snapshot
        if action.kind == "method":  # Slow at first use, so not while the log is held.
            self._try_method(snapshot, Record(self.log, number), action)
        with self.log.writing():
            record = Record(self.log, number)
            event = next((e for e in record.events if action.key and e["key"] == action.key), None)
            if not event:
                self._check_current(record, action)
                columns = _columns(action) | self._apply(snapshot, record, action)
                self.log.add_event(number, **columns)
        place = action.place
        if action.kind in ("confirm", "absent", "undo", "method"):
            camera = None if action.kind in ("confirm", "absent") else (event or columns)["camera"]
            place = place.model_copy(update={"camera": camera, "page": 1})
        return self.describe(number, place)

    def describe(self, number: int, place: Place | None = None) -> dict[str, Any]:
        """Return a search with one page of one list."""
        snapshot, record, place = self.snapshot, Record(self.log, number), place or Place()
        start, cameras = record.start, snapshot.gallery.cameras
        if blind := self._is_blind(record):  # A study's lists must be alike for every participant.
            place = Place(camera=place.camera, page=place.page)
        if place.everywhere or place.camera not in cameras:
            camera = None if place.everywhere else record.next_camera(cameras)
            place = place.model_copy(update={"camera": camera})
        search = snapshot.replay(record, self._method(snapshot, record), place)
        can_rank = len(search.query) + len(search.confirmed) > 0
        place, pages = place.paged(search.count(place.camera) * can_rank, PAGE)
        hits = search.rank(place.camera, place.page * PAGE) if can_rank else []
        return {
            "id": number,
            "at": start["at"],
            "name": start["name"],
            "owner": start["owner"],
            "revision": record.revision,
            "version": snapshot.version,
            "method": None if blind else search.method,
            "study": bool(start["study"]),
            "paused": record.is_paused,
            "erased": not start["features"],
            "route": sightings.route(snapshot, record, search.confirmed),
            "status": record.status,
            "can_undo": bool(record.in_force),
            "place": place.model_dump(),
            "pages": pages,
            "missing": snapshot.missing(place.camera),
            "no_match": bool(hits) and hits[0].match is False and not blind,
            "hits": [snapshot.card(hit, blind) for hit in hits[(place.page - 1) * PAGE :]],
        }

    def _start(self, snapshot: Snapshot, request: Signed, query: Crops, **columns: Any) -> int:
        method = self.method or snapshot.gallery.default_for(query)
        with self.log.writing():
            return self.log.started_by(request.key) or self.log.add_search(
                method=study.next_arm(self.log, method, request.operator) if self.study else method,
                study=self.study,
                compares=method if self.study else None,
                owner=request.operator or None,
                key=request.key,
                features=query.features.astype("<f4").tobytes(),
                model=snapshot.model,
                camera=str(query.camera[0]),
                **{name: cell(getattr(query, name), 0) for name in ("time", "path", "person")},
                **columns,
            )

    def _method(self, snapshot: Snapshot, record: Record) -> str:
        """The console may have been restarted with a run that lacks this search's GRU."""
        if record.method in self.methods(snapshot):
            return record.method
        if record.start["study"]:
            raise UserError("This study's method is not at hand. Serve it with its own --model.")
        return self.method

    def _try_method(self, snapshot: Snapshot, record: Record, action: Action) -> None:
        self._check_no_study("choose the method", record)
        check_choice("method", action.method, self.methods(snapshot))
        if len((search := snapshot.replay(record, action.method, action.place)).views):
            search.rank(snapshot.gallery.cameras[0])

    def _is_blind(self, record: Record | None) -> bool:
        return self.study or bool(record and record.start["study"])

    def _check_no_study(self, what: str, record: Record | None = None) -> None:
        if self._is_blind(record):
            raise UserError(f"Nobody can {what} in a study.")

    def _check_current(self, record: Record, action: Action) -> None:
        owner = record.start["owner"]
        if action.kind != "take" and owner not in (None, action.operator):
            raise Stale(f"This search belongs to {owner}. Take it over to change it.")
        if action.revision not in (None, record.revision):
            raise Stale("The search had changed, so nothing was done. This is how it stands now.")

    def _apply(self, snapshot: Snapshot, record: Record, action: Action) -> dict[str, Any]:
        """Check an action against the search, and return the event's own columns."""
        if action.operator and action.operator != record.start["owner"]:
            self.log.change_search(record.number, owner=action.operator)
        match action.kind:
            case "confirm" | "reject":
                return self._decide(snapshot, record, action)
            case "absent":
                check_choice("camera", camera := action.place.camera, snapshot.gallery.cameras)
                if (status := record.status.get(camera or "")) == "seen":
                    raise UserError("The person was seen in this camera. Go on to the next.")
                if status:
                    raise UserError("This camera is marked so already.")
            case "undo":
                if not record.in_force:
                    raise UserError("There is nothing to undo.")
                return {"camera": record.in_force[-1]["camera"]}
            case "method":
                return {"method": action.method}
            case "name":
                self.log.change_search(record.number, name=action.name.strip() or None)
        return {}

    def _decide(self, snapshot: Snapshot, record: Record, action: Action) -> dict[str, Any]:
        crops, row = snapshot.gallery.crops, snapshot.row(action.id)
        search = snapshot.replay(record, self._method(snapshot, record), action.place)
        if search.has_decided(row):
            raise UserError("That sighting is decided already. Undo that first.")
        (search.confirm if action.kind == "confirm" else search.reject)(row)
        correct = is_correct(action.kind, record.start["person"], crops, row)
        known = {"camera": cell(crops.camera, row), "rank": action.rank, "correct": correct}
        return known | naming(crops, row, action.id or "")

    def _note_presence(self, number: int, action: Action) -> dict[str, Any]:
        """Log where the owner is looking. A log that cannot grow must not keep them from it."""
        state = self.describe(number, action.place)
        if state["owner"] in (None, action.operator):
            with contextlib.suppress(UserError), self.log.writing():
                self.log.search(number)  # It may just have been erased.
                self.log.add_event(
                    number, **_columns(action) | {"camera": state["place"]["camera"]}
                )
                if action.kind != "active":
                    state["paused"] = action.kind == "pause"
        elif self.study:
            raise UserError("In a study, each participant sees only their own searches.")
        return state


def _columns(action: Action) -> dict[str, Any]:
    signed = {"kind": action.kind, "operator": action.operator or None, "key": action.key}
    return signed | {"camera": action.place.camera, "page": action.place.page}
