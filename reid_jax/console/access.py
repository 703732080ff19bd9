"""Who may use the console. It shows pictures of people, so it trusts no other site."""

import ipaddress
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from reid_jax.errors import UserError

MIN_TOKEN_LENGTH = 16
MAX_UPLOAD_BYTES = 10 << 20
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str = ""
    other_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.token or not _is_loopback(self.host)) and len(self.token) < MIN_TOKEN_LENGTH:
            raise UserError(
                f"Serving on {self.host or 'every address'} this way needs a token of at least "
                f"{MIN_TOKEN_LENGTH} characters. Set REID_JAX_TOKEN, for example to the output of: "
                'python -c "import secrets; print(secrets.token_urlsafe())"'
            )

    def accepts(self, token: str) -> bool:
        return not self.token or secrets.compare_digest(token.encode(), self.token.encode())

    def refusal(
        self, method: str, headers: Mapping[str, str], token: str
    ) -> tuple[int, str] | None:
        """Return the status and reason for refusing a request, before its body is read."""
        host = headers.get("host", "")
        if not self._knows(host):  # Another site's name can be made to point at this machine.
            return 403, "Unknown Host. Start the console with --allow-host NAME to use that name."
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "Requests from other sites are refused."
        if not self.accepts(token):
            return 401, "Add the token to the address: /?token=..."
        if method == "POST" and "transfer-encoding" in headers:
            return 411, "State the length of the body."
        if int(headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            return (
                413,
                f"An upload may be up to {MAX_UPLOAD_BYTES >> 20} MB. Crop it to the person.",
            )
        return None

    def _knows(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if _is_loopback(name) or name in map(str.lower, (self.host, *self.other_names)):
            return True
        remote = not _is_loopback(self.host)
        return remote and (name == socket.gethostname().lower() or _address(name) is not None)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"
