"""The routes that only the console's own page uses. They change with it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse

from reid_jax.console import sightings, study_report, uploads
from reid_jax.console.api import CACHED, Number, not_for_participants
from reid_jax.console.messages import Action, Count, Place, Signed, Start, Text
from reid_jax.console.service import ConsoleService
from reid_jax.data import images
from reid_jax.errors import NotFound, UserError
from reid_jax.footage.scenes import Scene

# Clicks take turns, since one ranking fills the cores. A slow one, such as a method's first use,
# holds up the next for this long at most.
TURN_SECONDS = 0.25

# Frames are decoded one at a time, and apart from uploads, as a video may be slow to seek in.
_frames = ThreadPoolExecutor(1, "frames")

InAddress = Annotated[Place, Query()]


class Crop(Signed):
    image: UploadFile
    camera: Text = ""
    time: Text = ""


def page_routes(service: ConsoleService) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    turn = asyncio.Lock()

    async def click(work: Callable[[], dict[str, Any]]) -> Response:
        async with turn:
            answer = asyncio.create_task(run_in_threadpool(work))
            await asyncio.wait([answer], timeout=TURN_SECONDS)
        return JSONResponse(await answer)

    @routes.get("/api/status")
    def status(search: Count | None = None) -> Response:
        return JSONResponse(service.status(search))

    @routes.get("/api/queries")
    def picker(place: InAddress) -> Response:
        return JSONResponse(service.snapshot.picker(place))

    @routes.get("/api/queries/{id}/picture")
    def query_picture(id: str) -> Response:
        return Response(service.snapshot.picture(id, "query"), 200, CACHED, "image/jpeg")

    @routes.get("/api/crops/{id}")
    def sighting(id: str, blind: bool = False) -> Response:
        return JSONResponse(sightings.sighting(service.snapshot, id, blind or service.study))

    @routes.get("/api/crops/{id}/frame")
    async def frame(id: str) -> Response:
        job = _frames.submit(sightings.frame_around, service.snapshot, id)
        return Response(await asyncio.wrap_future(job), media_type="image/jpeg")

    @routes.post("/api/scenes/people")
    async def people(image: UploadFile) -> Response:
        return JSONResponse(await uploads.in_turn(lambda: _people(service, image)))

    @routes.post("/api/scenes/picture")
    async def readable(image: UploadFile) -> Response:
        """For a format that browsers cannot show."""
        data = await uploads.in_turn(lambda: images.encode(Scene(uploads.read(image)).image))
        return Response(data, media_type="image/jpeg")

    @routes.get("/api/searches")
    def searches(text: Text = "", page: Count = 1, operator: Text = "") -> Response:
        return JSONResponse(service.searches(text, Place(page=page), operator))

    @routes.post("/api/searches")
    async def start(request: Start) -> Response:
        return await click(lambda: service.describe(service.start(request)))

    @routes.post("/api/uploads")
    async def upload(crop: Annotated[Crop, Form()]) -> Response:
        def begin() -> dict[str, Any]:
            file = uploads.read(crop.image)
            return service.describe(service.upload(crop, file, crop.camera, crop.time.strip()))

        return JSONResponse(await uploads.in_turn(begin))

    @routes.get("/api/searches/{number}")
    def describe(number: Number, place: InAddress) -> Response:
        return JSONResponse(service.describe(number, place))

    @routes.post("/api/searches/{number}/events")
    async def act(number: Number, action: Action) -> Response:
        return await click(lambda: service.act(number, action))

    @routes.delete("/api/searches/{number}")
    def erase(number: Number, at: float) -> Response:
        service.erase(number, at)
        return JSONResponse({})

    @routes.get("/api/searches/{number}/picture")
    def search_picture(number: Number) -> Response:
        if not (picture := service.log.search(number)["picture"]):
            raise NotFound("That query's picture has been erased.")
        return Response(picture, media_type="image/jpeg")

    @routes.get("/study", dependencies=[not_for_participants(service)])
    def study() -> Response:
        from reid_jax.report.page import render  # Matplotlib is slow to import.

        pairs = study_report.comparisons(service.log)
        finding, sections = study_report.finding(pairs), study_report.sections(pairs)
        return HTMLResponse(render("Study report", finding, study_report.NOTES, sections))

    return routes


def _people(service: ConsoleService, image: UploadFile) -> dict[str, Any]:
    """Say whether a picture is a crop already, and otherwise who is in it."""
    scene = Scene(uploads.read(image))
    try:
        people, problem = [] if scene.may_be_a_crop else scene.people(service.detector()), None
    except UserError as error:  # A box can still be drawn.
        people, problem = [], str(error)
    is_crop = scene.may_be_a_crop or any(map(scene.is_filled_by, people))
    return {"is_crop": is_crop, "people": [] if is_crop else people, "problem": problem}
