"""The console's routes."""

import socket
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import fastapi
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from reid_jax.console.access import HEADERS, Access
from reid_jax.console.service import ConsoleService
from reid_jax.console.study import study_sections
from reid_jax.errors import UserError
from reid_jax.progress import note

COOKIE = "reid_jax_token"
LARGEST = 2**31
Id = Annotated[int, fastapi.Path(ge=0, lt=LARGEST)]


class Start(BaseModel):
    row: int
    version: str | None = Field(None, max_length=100)  # Of the gallery that the row is in.


class Event(BaseModel):
    kind: Literal["confirm", "reject", "absent", "undo", "method", "look"]
    camera: str | None = Field(None, max_length=1000)
    row: int = Field(-1, ge=-1, lt=LARGEST)
    id: str | None = Field(None, max_length=100)  # Of the crop, in place of its row.
    rank: int | None = Field(None, ge=1, lt=LARGEST)
    page: int = Field(1, ge=1, lt=LARGEST)
    method: str | None = Field(None, max_length=100)


def create_app(service: ConsoleService, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation pages would load scripts from the internet.

    @app.middleware("http")
    async def guard(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        in_address = request.query_params.get("token")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        token = in_address or bearer or request.cookies.get(COOKIE, "")
        response: Response
        if refusal := access.refusal(request.method, request.headers, token):
            response = JSONResponse({"detail": refusal[1]}, refusal[0])
        elif in_address and request.url.path == "/":  # Keep it out of the address bar.
            response = RedirectResponse("/", 303)
            response.set_cookie(COOKIE, in_address, httponly=True, samesite="strict")
        else:
            response = await handle(request)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.exception_handler(UserError)
    def explain(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.get("/api/overview")
    def overview() -> dict[str, Any]:
        return service.overview()

    @app.post("/api/searches")
    def start(query: Start) -> dict[str, Any]:
        return service.describe(service.start(query.row, query.version), None, 1)

    @app.post("/api/uploads")
    async def upload(request: Request) -> dict[str, Any]:
        data = await request.body()
        return await run_in_threadpool(lambda: service.describe(service.upload(data), None, 1))

    @app.get("/api/searches/{search}")
    def resume(search: Id) -> dict[str, Any]:
        return service.describe(search, None, 1)

    @app.post("/api/searches/{search}/events")
    def act(search: Id, event: Event) -> dict[str, Any]:
        logged = service.act(search, event.model_dump())
        if event.kind in ("confirm", "absent"):
            return service.describe(search, None, 1)
        return service.describe(search, logged["camera"], event.page)

    @app.get("/api/searches/{search}/export")
    def export(search: Id) -> Response:
        download = {"Content-Disposition": f'attachment; filename="search-{search}.csv"'}
        # The byte-order mark makes spreadsheets read it as UTF-8.
        return Response(service.export(search).encode("utf-8-sig"), 200, download, "text/csv")

    @app.get("/pictures/search/{search}")
    def query_picture(search: Id) -> Response:
        return Response(service.query_picture(search), media_type="image/jpeg")

    @app.get("/pictures/{split}/{row}")
    def picture(split: str, row: Id) -> Response:
        cache = {"Cache-Control": "private, max-age=3600"}
        return Response(service.picture(split, row), 200, cache, "image/jpeg")

    @app.get("/study")
    def study() -> Response:
        from reid_jax.report.page import render  # Matplotlib is slow to import.

        notes = [f"{len(service.log.studied())} searches were made in study mode."]
        return HTMLResponse(render("Study report", notes, study_sections(service.log)))

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def serve(service: ConsoleService, access: Access, port: int, open_browser: bool) -> None:
    is_ipv6 = ":" in access.host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((access.host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {access.host}:{port} ({error}). Try --port 0."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
    service.warm_up()
    host = f"[{access.host}]" if is_ipv6 else access.host
    address = f"http://{host}:{listener.getsockname()[1]}/"
    note(f"Searches are kept in {service.log.path}")
    print(f"The console is at {address}{'?token=...' * bool(access.token)}", flush=True)
    if open_browser:
        webbrowser.open(address + f"?token={quote(access.token)}" * bool(access.token))
    uvicorn.Server(uvicorn.Config(create_app(service, access), log_level="warning")).run([listener])
