"""From a config file and flags to the runs that they describe.

A setting comes from the last of these that has it: its default, the recipe, the file, the run's
entry in the file's `sweep`, and a flag.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reid_jax import components
from reid_jax.errors import UserError, check_choice
from reid_jax.experiments.config import SECTIONS, Config, recipe_config, settings_of
from reid_jax.experiments.flags import parse_flags
from reid_jax.experiments.recipes import read_toml
from reid_jax.settings import Values, build, components_in, converted, dotted, nested, unknown
from reid_jax.training.starting_weights import StartingWeights
from reid_jax.workdir.source_code import source_fingerprint

SEEDS = tuple[int, ...]


class Planned(NamedTuple):
    config: Config
    flagged: frozenset[str] = frozenset()  # The settings from a flag or the sweep.
    swept: Values | None = None  # What tells it from the other runs of its sweep.


def plan(source: str, recipe: str = "", flags: Sequence[str] = ()) -> list[Planned]:
    """`source` is a built-in experiment's name, or a Python or TOML file."""
    stated, is_whole = _read(source, recipe)
    sweep, seeds = _sweep(stated.pop("sweep", ()), source), stated.pop("seeds", ())
    experiment = stated.get("experiment", "cmc")
    check_choice("experiment", experiment, SECTIONS)
    usual = dotted(recipe_config(experiment, stated.get("recipe", "base")))
    chosen = {k: v for k, v in dotted(stated).items() if not (is_whole and v == usual.get(k))}
    flagged = parse_flags(flags, {**settings_of(experiment), "seeds": SEEDS})
    seeds = converted(SEEDS, flagged.pop("seeds", () if "seed" in flagged else seeds), "seeds")

    runs: dict[Config, Planned] = {}
    for entry in sweep or [{}]:
        for seed in [{"seed": seed} for seed in seeds] or [{}]:
            swept = {name: flagged.get(name, value) for name, value in (entry | seed).items()}
            config = _built(usual, [chosen, swept, flagged])
            own = {name: dotted(config)[name] for name in swept} if sweep or seeds else None
            runs.setdefault(config, Planned(config, frozenset({*flagged, *swept}), own))
    for config, _, own in runs.values():
        if not config.model:
            _refuse_idle(config, usual, chosen | (own or {}) | flagged, list(runs))
    return list(runs.values())


def _read(source: str, recipe: str) -> tuple[Values, bool]:
    """Return what the source says, and whether that is every setting or only its changes."""
    if source in SECTIONS:
        return {"experiment": source, "recipe": recipe}, False
    if not (os.path.isfile(source) and source.endswith((".py", ".toml"))):
        raise UserError(
            f"There is no config file {source}, in .py or .toml. `reid-jax run --help` lists the "
            "built-in ones."
        )
    if source.endswith(".toml"):
        components.search_beside(source)
        return read_toml(source) | ({"recipe": recipe} if recipe else {}), False
    get_config = getattr(components.allow_import(source), "get_config", None)
    if get_config is None:
        raise UserError(f"{source} has no get_config function. Start from a file in configs/.")
    takes_recipe = bool(recipe and components.signature_of(get_config).parameters)
    config = get_config(recipe) if takes_recipe else get_config()
    if hasattr(config, "to_dict"):
        if recipe and not takes_recipe:
            raise UserError(f"get_config of {source} takes no recipe. Leave out :{recipe}.")
        return config.to_dict(), True
    if not isinstance(config, Mapping):
        raise UserError(f"get_config of {source} must return a dictionary or a ConfigDict.")
    return dict(config) | ({"recipe": recipe} if recipe and not takes_recipe else {}), False


def _sweep(entries: Any, source: str) -> list[Values]:
    if not (isinstance(entries, list | tuple) and all(isinstance(e, Mapping) for e in entries)):
        raise UserError(
            f"The sweep of {source} must be a list, with a dictionary of settings for each run."
        )
    return [dotted(entry) for entry in entries]


def _built(usual: Values, layers: list[Values]) -> Config:
    known, chosen = settings_of(usual["experiment"]), Values()
    for layer in layers:
        for name in layer:
            if name in ("experiment", "recipe") and layer[name] != usual[name]:
                raise UserError(f"A flag or a sweep cannot change the {name}. Name another config.")
            if name not in known:
                raise unknown(name, list(known))
        chosen |= {"backbone.epochs": 0.0} if "backbone.steps" in layer else {}
        chosen |= layer
    for text in components_in(Config, chosen):
        components.allow_named(text)
    values = usual | chosen
    if values["backbone.weights"] and not values["model"]:
        # The weights' own architecture, wherever the user has not chosen another. It comes after
        # the imports are allowed, since the user did not name it.
        weights = converted(str, values["backbone.weights"], "backbone.weights")
        values |= dotted({"backbone": StartingWeights(weights).architecture()}) | chosen
    config = build(Config, nested(values))
    source_fingerprint(config)  # Now, while the files are still as they were imported.
    return config


def _refuse_idle(config: Config, usual: Values, chosen: Values, others: list[Config]) -> None:
    """Refuse a setting of the user's that has no effect in this run, nor in the sweep's others."""
    backbone = config.backbone
    causes = [
        {n: cause for names, cause in c.backbone.idle() for n in names} for c in (config, *others)
    ]
    for name, cause in causes[0].items():
        key = f"backbone.{name}"
        if chosen.get(key, usual[key]) != usual[key] and all(name in each for each in causes):
            raise UserError(f"{key} would have no effect, as {cause}. Leave it out.")
    is_dropped = backbone.used_losses != backbone.losses
    if is_dropped and "backbone.losses" in chosen and "backbone.triplet" not in chosen:
        raise UserError(
            "The recipe turns the triplet loss off. Set backbone.triplet to soft or hinge."
        )
