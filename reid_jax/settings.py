"""Settings are frozen dataclasses. This rebuilds them from the plain values that files hold."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from reid_jax.errors import UserError, listed

T = TypeVar("T")


def build(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass, and those nested in it. Settings that are absent keep their defaults."""
    hints = typing.get_type_hints(kind)
    if unknown := set(values) - set(hints):
        raise UserError(f"Unknown settings: {listed(unknown)}. Known here: {', '.join(hints)}.")

    def convert(hint: Any, value: Any) -> Any:
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            return build(hint, value)
        return tuple(value) if isinstance(value, list) else value

    return kind(**{name: convert(hints[name], value) for name, value in values.items()})


def part(kind: type[T], settings: object) -> T:
    """Return the fields of a base class, out of settings that extend it."""
    return kind(**{name: getattr(settings, name) for name in typing.get_type_hints(kind)})
