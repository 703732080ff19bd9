"""Settings are frozen dataclasses. This rebuilds them from the plain values that files hold."""

import dataclasses
import difflib
import functools
import numbers
import os
import re
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from reid_jax import components
from reid_jax.components import Component
from reid_jax.errors import UserError

Values = dict[str, Any]  # Settings by name, with a dictionary for each section.
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


hints: Callable[[Any], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)


def build[T](kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Make a dataclass, and those nested in it. Settings that are absent keep their defaults."""
    for name in set(values) - set(hints(kind)):
        raise unknown(prefix + name, [prefix + each for each in hints(kind)])
    return kind(**{k: converted(hints(kind)[k], value, prefix + k) for k, value in values.items()})


def converted(hint: Any, value: Any, name: str) -> Any:
    """Return a value in its setting's type."""
    if is_section(hint) and isinstance(value, Mapping):
        return build(hint, value, f"{name}.")
    if is_list(hint) and isinstance(value, list | tuple):
        return tuple(converted(typing.get_args(hint)[0], each, name) for each in value)
    if hint == Component and callable(value):
        return components.spelled(value)
    if hint in (str, Component) and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hint in (int, bool) and isinstance(value, numbers.Integral):
        return hint(value)
    if hint is float and isinstance(value, numbers.Real):
        return float(value)
    raise UserError(f"{name} is {value!r}; it must be {described(hint)}.")


def described(hint: Any) -> str:
    return (
        "a section" if is_section(hint) else "a list" if is_list(hint) else KINDS.get(hint, "text")
    )


def unknown(name: str, known: list[str]) -> UserError:
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]}?" if close else "--show_config lists the settings."
    return UserError(f"This config has no setting {name}. {hint}")


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def is_list(hint: Any) -> bool:
    return typing.get_origin(hint) is tuple


def dotted_hints(kind: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in hints(kind).items():
        if is_section(hint):
            yield from dotted_hints(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


def dotted(values: Any, prefix: str = "") -> Values:
    """Return settings, or their values, by dotted name. JSON's lists become tuples again."""
    flat: Values = {}
    for name, value in (values if isinstance(values, Mapping) else vars(values)).items():
        if isinstance(value, Mapping) or is_section(type(value)):
            flat |= dotted(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = tuple(value) if isinstance(value, list) else value
    return flat


def nested(flat: Mapping[str, Any]) -> Values:
    values: Values = {}
    for name, value in flat.items():
        *sections, last = name.split(".")
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), sections, values)[last] = (
            value
        )
    return values


def shown(value: Any) -> str:
    """Return a value as a flag would give it."""
    if isinstance(value, tuple):
        return ",".join(map(shown, value))
    return (
        str(value).lower()
        if isinstance(value, bool)
        else f"{value:g}"
        if isinstance(value, float)
        else str(value)
    )


def as_name(flat: Mapping[str, Any]) -> str:
    """Return some settings as a file's name. Where it is too long, its middle is left out."""
    text = ",".join(f"{name.removeprefix('backbone.')}={shown(v)}" for name, v in flat.items())
    text = re.sub(r"[^\w.,=()+-]+", "_", text.replace(" ", ""), flags=re.ASCII)
    return (
        text if len(text) <= 120 else f"{text[:90]}..{zlib.crc32(text.encode()):08x}..{text[-18:]}"
    )


def components_in(kind: type, flat: Mapping[str, Any]) -> Iterator[str]:
    """Yield the components that some settings name."""
    for name, hint in dotted_hints(kind):
        if name in flat and hint in (Component, tuple[Component, ...]):
            value = converted(hint, flat[name], name)
            yield from filter(None, value if is_list(hint) else [value])


def part[T](kind: type[T], settings: object) -> T:
    """Return the fields of a base class, out of settings that extend it."""
    return kind(**{name: getattr(settings, name) for name in hints(kind)})
