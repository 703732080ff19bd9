"""Puts the console's parts together, and listens."""

import gc
import os
import socket
import threading
import webbrowser
from pathlib import Path
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from reid_jax import __version__
from reid_jax.console.access import Access
from reid_jax.console.api import api_routes
from reid_jax.console.guard import Guard, refusal
from reid_jax.console.page_routes import page_routes
from reid_jax.console.service import ConsoleService, Stale
from reid_jax.errors import NotFound, UserError, printable
from reid_jax.progress import note

STATUSES = {NotFound: 404, Stale: 409}


def create_app(service: ConsoleService, access: Access) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from the internet.
    app = FastAPI(title="reid-jax", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, access=access)
    for kind in (UserError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    app.include_router(page_routes(service))
    app.include_router(api_routes(service))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port} ({error}). Try --port 0.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
    return listener


def http_server(service: ConsoleService, access: Access) -> uvicorn.Server:
    app = create_app(service, access)
    gc.freeze()  # Or each full collection walks all of JAX's modules, while every click waits.
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))


def serve(service: ConsoleService, access: Access, port: int, open_browser: bool) -> None:
    listener = listen(access.host, port)
    service.snapshot.warm_up(service.method)
    host = f"[{access.host}]" if ":" in access.host else access.host
    root, token = (
        f"http://{host}:{listener.getsockname()[1]}/",
        quote(os.fsencode(access.token), ""),
    )
    note(f"Searches are kept in {service.log.path}")
    if service.study:
        note(f"The study's report, which participants must not see: {root}study?token={token}")
    print(f"The console is at {root}?token={token}", flush=True)
    if open_browser:  # Opening some browsers returns only when they are closed.
        address = f"{root}?token={access.new_pass()}"
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    http_server(service, access).run([listener])


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, reason = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):  # Its own reply repeats the input, even a NaN.
        faults = (
            f"{'.'.join(map(str, e['loc'][1:] or e['loc']))}: {e['msg']}." for e in error.errors()
        )
        status, reason = 422, " ".join(faults)
    elif isinstance(error, UserError):
        status, reason = STATUSES.get(type(error), 400), str(error)
    else:
        status, reason = 500, f"The server failed ({error!r}). Its terminal has the details."
    return refusal(request, status, printable(reason))
