"""Who may use the console. It shows pictures of people, so it trusts no other site or user."""

import contextlib
import hashlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from reid_jax.errors import UserError

MIN_TOKEN_LENGTH = 16


def new_token() -> str:
    return secrets.token_urlsafe(24)


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str = field(default_factory=new_token)
    other_names: tuple[str, ...] = ()
    _passes: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        if len(self.token) < MIN_TOKEN_LENGTH:
            raise UserError(
                f"A token needs at least {MIN_TOKEN_LENGTH} characters. Give a longer one, or "
                "leave out --token and REID_JAX_TOKEN, and one is made."
            )

    @property
    def cookie(self) -> str:
        """What a browser keeps in the token's place. A cookie cannot hold every character."""
        return hashlib.sha256(os.fsencode(self.token)).hexdigest()

    def is_token(self, offers: Iterable[bytes]) -> bool:
        return any(secrets.compare_digest(offer, os.fsencode(self.token)) for offer in offers)

    def is_cookie(self, offer: str) -> bool:
        return secrets.compare_digest(offer.encode(), self.cookie.encode())

    def new_pass(self) -> str:
        """Return a token that works once: other users can read a browser's command line."""
        self._passes.add((token := new_token()).encode())
        return token

    def spend_pass(self, offers: Iterable[bytes]) -> bool:
        spent = self._passes.intersection(offers)
        self._passes.difference_update(spent)
        return bool(spent)

    def knows(self, host: str) -> bool:
        """Say whether a `Host` is ours. Another site's name can be made to point here."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if _is_loopback(name) or name in map(str.lower, (self.host, *self.other_names)):
            return True
        remote = not _is_loopback(self.host)
        return remote and (name == socket.gethostname().lower() or _address(name) is not None)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"
