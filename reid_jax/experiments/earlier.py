"""The settings that a workdir's earlier runs trained with, for when a recipe has since changed."""

from collections.abc import Collection, Iterator
from typing import Any

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.experiments.config import Config, recipe_config
from reid_jax.settings import build, dotted, nested
from reid_jax.workdir.manifests import Manifest

# What a recipe sets, and a stage's key depends on.
TRAINING = ("backbone.", "fusion.", "siamese.", "data.held_out", "data.test_people")


def earlier_configs(
    config: Config, workdir: files.Path, flagged: Collection[str]
) -> Iterator[tuple[Config, dict[str, Any]]]:
    """Yield the config as each run of its recipe had it, newest first, and what that changes.

    What the user chose, by a flag or in their own config file, stays as it is.
    """
    now, defaults = dotted(config), dotted(Config())
    own = {*flagged, *departures(config)}
    inherited = [name for name in now if name.startswith(TRAINING) and name not in own]
    tried: list[dict[str, Any]] = [{}]
    for manifest in Manifest.newest_first(workdir):
        then = defaults | dotted(manifest.results["meta"]["config"])
        changes = {name: then[name] for name in inherited if then[name] != now[name]}
        if (then["recipe"] or "demo") == (config.recipe or "demo") and changes not in tried:
            tried.append(changes)
            try:
                earlier = build(Config, nested(now | changes))
            except UserError:  # It had a component of its user's, or does not go with the flags.
                continue
            yield earlier, changes


def departures(config: Config) -> dict[str, Any]:
    """Return the settings that are not the recipe's."""
    recipe = dotted(recipe_config(config.experiment, config.recipe).on_these_devices())
    return {name: value for name, value in dotted(config).items() if value != recipe[name]}
