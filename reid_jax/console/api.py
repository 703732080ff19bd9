"""The HTTP API for other programs. Its descriptions are those of `/openapi.json`."""

from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, Form, HTTPException, Path, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from reid_jax import __version__
from reid_jax.console import exports, uploads
from reid_jax.console.messages import LARGEST
from reid_jax.console.record import Record
from reid_jax.console.service import ConsoleService
from reid_jax.data import images as decoding
from reid_jax.errors import UserError, check_choice
from reid_jax.footage import boxes
from reid_jax.retrieval.answers import answer
from reid_jax.retrieval.queries import Choice, query_of
from reid_jax.retrieval.search import MAX_VIEWS, Search

MAX_IMAGES, MAX_TOP = 256, 1000
TIME = "Seconds, or a date like 2024-01-31T14:05+01:00, which is UTC if it has no zone."
CACHED = {"Cache-Control": "private, max-age=3600"}  # An id names one picture for good.

Number = Annotated[int, Path(ge=1, lt=LARGEST)]


class Refusal(BaseModel):
    detail: str = Field(description="The cause, and the mend.")


class Health(BaseModel):
    status: Literal["ok", "stale"]
    problem: str | None = Field(description="Why the gallery's latest change is not served.")
    version: str = Field(description="Of reid-jax.")
    model: str = Field(description="The model's fingerprint.")
    crops: int
    cameras: int


class Embeddings(BaseModel):
    model: str = Field(description="Compare only features with the same fingerprint.")
    features: list[list[float]] = Field(description="A row for each image, in order.")


class Hit(BaseModel):
    """A sighting. The fields from `track` on are there if the gallery has tracks."""

    rank: int
    person: str | None
    camera: str | None
    path: str | None
    distance: float
    match: bool | None
    time: float | None
    id: str
    track: str | None = None
    first: float | None = None
    last: float | None = None
    source: str | None = None
    frame: int | None = None
    box: list[int] | None = None


class Answer(BaseModel):
    method: str
    match: bool | None = Field(description="Null if the gallery has no people to calibrate on.")
    threshold: float | None
    notes: list[str]
    hits: list[Hit]


class Query(BaseModel, extra="forbid"):
    """The options of `reid-jax search`."""

    images: list[UploadFile] = Field(description="Of one person. Several are fused.")
    box: str = Field("", description="The person in one whole photo: left,top,width,height.")
    method: str = Field("", description="One of those in /api/overview.")
    camera: str = Field("", description="Search only this one.")
    exclude_camera: list[str] = Field([], description="Leave these out.")
    after: str = Field("", description=TIME)
    before: str = Field("", description=TIME)
    query_camera: str = Field("", description="Where the images were taken.")
    query_time: str = Field("", description=TIME)
    top: int = Field(10, ge=1, le=MAX_TOP)


class Images(BaseModel, extra="forbid"):
    images: list[UploadFile] = Field(description="Each a crop of one person.")
    camera: str = Field("", description="For a model that sees cameras.")


def not_for_participants(service: ConsoleService) -> Any:
    """Guard a route that would unblind a study. A participant's browser has only the cookie."""

    def check(request: Request) -> None:
        if service.study and not request.state.has_token:
            mend = "Send the token, or open the address that `serve` printed for the report."
            raise HTTPException(403, f"In a study, this is for the experimenter. {mend}")

    return Depends(check)


def api_routes(service: ConsoleService) -> APIRouter:
    routes = APIRouter(
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # To describe it. The guard checks.
        responses={"4XX": {"model": Refusal, "description": "Refused"}},
    )

    @routes.get("/api/health")
    def health() -> Health:
        """Say whether the gallery is served as it now is."""
        snapshot, problem = service.loaded, service.problem
        return Health(
            status="stale" if problem else "ok",
            problem=problem,
            version=__version__,
            model=snapshot.model if snapshot else "",
            crops=len(snapshot.gallery.crops) if snapshot else 0,
            cameras=len(snapshot.gallery.cameras) if snapshot else 0,
        )

    @routes.get("/api/overview")
    def overview() -> dict[str, Any]:
        """List the cameras, the methods and the recent searches."""
        return service.overview()

    @routes.post("/api/embed", response_model=Embeddings)
    async def embed(crops: Annotated[Images, Form(media_type="multipart/form-data")]) -> Response:
        """Turn crops into features, with the gallery's model. Nothing is stored."""
        _check_count(crops.images, MAX_IMAGES)
        return JSONResponse(await uploads.in_turn(lambda: _embed(service, crops)))

    @routes.post("/api/search", response_model=Answer, dependencies=[not_for_participants(service)])
    async def search(query: Annotated[Query, Form(media_type="multipart/form-data")]) -> Response:
        """Rank the gallery for one person. Nothing is stored."""
        _check_count(query.images, MAX_VIEWS)
        return JSONResponse(await uploads.in_turn(lambda: _search(service, query)))

    @routes.get("/api/crops/{id}/picture", response_class=Response)
    def picture(id: str) -> Response:
        """Return a hit's crop, as a JPEG of 128×256."""
        return Response(service.snapshot.picture(id), 200, CACHED, "image/jpeg")

    @routes.get("/api/searches/{number}/export", response_class=Response)
    def export(number: Number, format: Literal["csv", "json"] = "csv") -> Response:
        """Return an operator's decisions. CSV guards against formulas, and JSON is exact."""
        search = Record(service.log, number), service.snapshot.gallery, service.study
        download = {"Content-Disposition": f'attachment; filename="search-{number}.{format}"'}
        if format == "json":
            return JSONResponse(exports.as_json(*search), 200, download)
        # The byte-order mark makes spreadsheets read it as UTF-8.
        return Response(exports.as_csv(*search).encode("utf-8-sig"), 200, download, "text/csv")

    return routes


def _check_count(images: list[UploadFile], most: int) -> None:
    if len(images) > most:
        raise UserError(f"There are {len(images)} images. Send up to {most} at a time.")


def _embed(service: ConsoleService, crops: Images) -> dict[str, Any]:
    snapshot, images, camera = service.snapshot, crops.images, crops.camera
    embedder = snapshot.run.embedder
    # Shrunk here, since the embedder's threads would decode several large pictures at once.
    pixels = np.stack(
        [embedder.pixels(decoding.decode(data, name)) for name, data in map(uploads.read, images)]
    )
    cameras = [camera] * len(images) if camera else None
    features = embedder.embed_rows(pixels.__getitem__, len(pixels), cameras)
    return {"model": snapshot.model, "features": features.tolist()}


def _search(service: ConsoleService, query: Query) -> dict[str, Any]:
    snapshot, camera, taken_by = service.snapshot, query.camera or None, query.query_camera or None
    if query.method:
        check_choice("method", query.method, service.methods(snapshot))
    box = boxes.typed(query.box) if query.box else None
    if box and len(query.images) > 1:
        raise UserError("A box applies to one photo. Send only that one.")
    notes: list[str] = []
    choice = Choice(service.detector, box=box, say=notes.append)
    views, _ = query_of(snapshot.site, list(map(uploads.read, query.images)), choice, taken_by)
    search = Search(
        snapshot.gallery,
        views,
        query.method or service.method,
        query_camera=taken_by,
        query_time=query.query_time or None,
        after=query.after or None,
        before=query.before or None,
        exclude_cameras=query.exclude_camera,
    )
    found = answer(search, camera, search.rank(camera, query.top))
    return found | {"notes": notes + found["notes"]}
