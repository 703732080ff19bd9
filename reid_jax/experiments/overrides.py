"""Reads a config file and its `--config.NAME=VALUE` flags. Nothing is guessed or ignored."""

import difflib
import os
import runpy
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from reid_jax.errors import UserError
from reid_jax.experiments.config import Config, recipe_config
from reid_jax.settings import build
from reid_jax.training.starting_weights import StartingWeights

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def load_config(path: str, recipe: str, flags: Sequence[str]) -> Config:
    if not os.path.isfile(path):
        raise UserError(
            f"There is no config file {path}. `reid-jax run --help` lists the built-in ones."
        )
    get_config = runpy.run_path(path).get("get_config")
    if get_config is None:
        raise UserError(f"{path} has no get_config function. Start from a file in configs/.")
    values = (get_config(recipe) if recipe else get_config()).to_dict()
    settings = dict(_settings(Config, values, ""))
    for name, text in _pairs(flags):
        if name not in settings:
            close = difflib.get_close_matches(name, settings, 1)
            hint = f"Did you mean {close[0]}?" if close else "--show_config lists the settings."
            raise UserError(f"This config has no setting {name}. {hint}")
        section, key, kind = settings[name]
        try:
            section[key] = _parse(kind, text)
        except (KeyError, ValueError):
            wanted = "true or false" if kind is bool else f"of type {kind.__name__}"
            raise UserError(f"--config.{name} is {text!r}; it must be {wanted}.") from None
    _follow_weights(values, flagged(flags))
    return build(Config, values)


def _follow_weights(values: dict[str, Any], flagged: set[str]) -> None:
    """Take the architecture from `backbone.weights`, wherever the user has kept the recipe's."""
    backbone = values.get("backbone", {})
    if not backbone.get("weights") or values.get("model"):
        return
    recipe = recipe_config(values.get("experiment", ""), values.get("recipe", "")).backbone
    for name, value in StartingWeights(backbone["weights"]).architecture().items():
        usual = getattr(recipe, name)
        if f"backbone.{name}" not in flagged and backbone.get(name, usual) == usual:
            backbone[name] = value


def flagged(flags: Sequence[str]) -> set[str]:
    """Return the dotted names of the settings that flags set."""
    return {name for name, _ in _pairs(flags)}


def _settings(kind: type, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each dotted name with the dictionary that holds it, its key and its type."""
    for key, hint in typing.get_type_hints(kind).items():
        if isinstance(values.get(key), dict):
            yield from _settings(hint, values[key], f"{prefix}{key}.")
        elif key in values:
            yield prefix + key, (values, key, hint)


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
    if typing.get_origin(kind) is tuple:
        items = [item.strip(" '\"") for item in text.strip("()[] ").split(",")]
        return tuple(_parse(typing.get_args(kind)[0], item) for item in items if item)
    return kind(text)
