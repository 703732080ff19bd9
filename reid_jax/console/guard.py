"""What every request passes before its body is read: access, and the limits of size and rate."""

import html
import re
from pathlib import Path
from string import Template
from urllib.parse import unquote_to_bytes

from fastapi import HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reid_jax import files
from reid_jax.console.access import Access

MAX_UPLOAD_BYTES, MAX_OTHER_BYTES = 64 << 20, 64 << 10
MAX_UPLOADS = 32  # At once. They wait on disk, and are decoded one at a time.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
NO_TOKEN = (
    "This console needs its token, which may change when it is restarted. Open the address that "
    "`reid-jax serve` printed. A program sends the header `Authorization: Bearer TOKEN`."
)
TOO_LARGE = (
    f"A request may hold {MAX_UPLOAD_BYTES >> 20} MB of multipart uploads, or "
    f"{MAX_OTHER_BYTES >> 10} kB of anything else. Send fewer or smaller pictures, as multipart."
)


def refusal(request: Request, status: int, reason: str) -> Response:
    """Return a page for a person, and JSON for a program."""
    if "text/html" in request.headers.get("accept", "") or request.scope["path"] == "/":
        page = Template(Path(__file__).with_name("refusal.html").read_text("utf-8"))
        hidden = "" if status == 401 else "hidden"
        text = re.sub("`(.+?)`", r"<code>\1</code>", html.escape(reason))
        return HTMLResponse(page.substitute(reason=text, hidden=hidden), status)
    return JSONResponse({"detail": reason}, status)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access, self._uploads = app, access, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        request = Request(scope)
        is_upload = request.headers.get("content-type", "").lower().startswith("multipart/")
        most = MAX_UPLOAD_BYTES if is_upload else MAX_OTHER_BYTES
        app = self._at_the_door(request) or self._past_limits(request, is_upload, most) or self.app
        self._uploads += is_upload
        try:
            await app(scope, _up_to(most, receive), send_with_headers)
        finally:
            self._uploads -= is_upload

    def _at_the_door(self, request: Request) -> Response | None:
        access, host = self.access, request.headers.get("host", "")
        if not access.knows(host):
            mend = "Start the console with --allow-host NAME to use that name."
            return refusal(request, 403, f"Unknown Host. {mend}")
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return refusal(request, 403, "Requests from other sites are refused.")
        # Browsers share cookies between a host's ports, so each console names its own.
        cookie = f"reid_jax_{files.digest(host, request.scope.get('server'))}"
        in_address = _tokens_in(request.scope["query_string"])
        bearer = re.sub("(?i)^bearer +", "", request.headers.get("authorization", ""))
        offers = *in_address, bearer.encode("latin-1"), bearer.encode()  # Clients differ.
        request.state.has_token = access.is_token(offers)
        is_signed_in = request.state.has_token or access.is_cookie(request.cookies.get(cookie, ""))
        if not (is_signed_in or access.spend_pass(in_address)):
            return refusal(request, 401, NO_TOKEN)
        if in_address and request.scope["path"] == "/":  # Keep it out of the address bar.
            response, secure = RedirectResponse("./", 303), request.scope["scheme"] == "https"
            # A strict cookie would not follow a link from another site. No GET changes anything.
            response.set_cookie(cookie, access.cookie, secure=secure, httponly=True, samesite="lax")
            return response
        return None

    def _past_limits(self, request: Request, is_upload: bool, most: int) -> Response | None:
        if int(request.headers.get("content-length", 0)) > most:
            return refusal(request, 413, TOO_LARGE)
        if is_upload and self._uploads >= MAX_UPLOADS:
            return refusal(request, 429, f"{MAX_UPLOADS} uploads are waiting. Try again shortly.")
        return None


def _tokens_in(query: bytes) -> list[bytes]:
    """A plus sign is itself in an address that was typed, and a space in one from a form."""
    found = re.findall(rb"(?:^|&)token=([^&]*)", query)
    return [unquote_to_bytes(each.replace(b"+", plus)) for each in found for plus in (b"+", b" ")]


def _up_to(most: int, receive: Receive) -> Receive:
    """Limit a body that is sent in chunks, and so states no length."""

    async def counted() -> Message:
        nonlocal most
        message = await receive()
        most -= len(message.get("body", b""))
        if most < 0:
            raise HTTPException(413, TOO_LARGE)
        return message

    return counted
