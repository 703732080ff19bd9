"""Reads `--config.NAME=VALUE` flags. Nothing is guessed or ignored."""

import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reid_jax.errors import UserError
from reid_jax.settings import Values, described, is_list, unknown

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_flags(flags: Sequence[str], hints: Mapping[str, Any]) -> Values:
    """Return the values by dotted name, each in the type that `hints` gives it."""
    values = {}
    for name, text in _pairs(flags):
        if name not in hints:
            raise unknown(name, list(hints))
        try:
            values[name] = _parse(hints[name], text)
        except KeyError, ValueError:
            wanted = described(hints[name])
            raise UserError(f"--config.{name} is {text!r}; it must be {wanted}.") from None
    return values


def _pairs(flags: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    pending = list(flags)
    while pending:
        flag, equals, value = pending.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown argument {flag}. Settings look like --config.data.root=DIR.")
        if not equals and pending and not pending[0].startswith("--"):
            equals, value = " ", pending.pop(0)
        yield flag.removeprefix("--config."), value if equals else None


def _parse(kind: Any, text: str | None) -> Any:
    if kind is bool:
        return text is None or BOOLEANS[text.lower()]
    if text is None:
        raise ValueError("no value")
    if is_list(kind):
        return tuple(_parse(typing.get_args(kind)[0], item) for item in _items(text) if item)
    return kind(text) if kind in (int, float) else text


def _items(text: str) -> Iterator[str]:
    """Split at the commas that are not within a component's brackets."""
    text = re.sub(r"^\s*(?:\((.*)\)|\[(.*)\])\s*$", r"\1\2", text)
    depth = start = 0
    for at, character in enumerate(text + ","):
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            yield text[start:at].strip(" '\"")
            start = at + 1
    if depth:
        raise ValueError("unbalanced brackets")
