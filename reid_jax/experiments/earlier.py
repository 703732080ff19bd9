"""The settings that a workdir's earlier runs trained with, for when a recipe has since changed."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from flax import traverse_util

from reid_jax import files
from reid_jax.experiments.config import Config, recipe_config
from reid_jax.settings import build
from reid_jax.workdir.manifests import Manifest

# What a recipe sets, and a stage's key depends on.
TRAINING = ("backbone.", "fusion.", "siamese.", "data.held_out", "data.test_people")


def earlier_configs(
    config: Config, workdir: files.Path, flagged: Collection[str]
) -> Iterator[tuple[Config, dict[str, Any]]]:
    """Yield the config as each run of its recipe had it, newest first, and what that changes.

    What the user chose, by a flag or in their own config file, stays as it is.
    """
    now, defaults = dotted(dataclasses.asdict(config)), dotted(dataclasses.asdict(Config()))
    recipe = dotted(dataclasses.asdict(recipe_config(config.experiment, config.recipe)))
    inherited = [
        name
        for name in now
        if name.startswith(TRAINING) and name not in flagged and now[name] == recipe[name]
    ]
    tried: list[dict[str, Any]] = [{}]
    for manifest in Manifest.newest_first(workdir):
        then = defaults | dotted(manifest.results["meta"]["config"])
        changes = {name: then[name] for name in inherited if then[name] != now[name]}
        if (then["recipe"] or "demo") == (config.recipe or "demo") and changes not in tried:
            tried.append(changes)
            yield build(Config, traverse_util.unflatten_dict(now | changes, sep=".")), changes


def dotted(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values by dotted name, with JSON's lists as the tuples that they were."""
    flat = traverse_util.flatten_dict(values, sep=".")
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in flat.items()
    }
