"""Refuses a flag that would have no effect, since its user would believe that it had."""

from collections.abc import Collection, Iterator
from typing import Any

from reid_jax.data.layouts import load_dataset
from reid_jax.errors import UserError
from reid_jax.experiments.config import Config
from reid_jax.experiments.datasets import DataSettings
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.experiments.provenance import borrowed_sections, own_settings
from reid_jax.retrieval.run import Run
from reid_jax.settings import dotted
from reid_jax.workdir.keys import keyed

DRAWN_SPLIT = ("data.test_people", "data.split_seed")


def refuse_idle_flags(pipeline: Pipeline, flagged: Collection[str]) -> None:
    config, model = pipeline.config, pipeline.model
    values = dotted(config)
    own = dotted({s: _own(model, s) for s in borrowed_sections(config)}) if model else {}
    # Repeating what the model has misleads nobody, nor does the precision, which embedding follows.
    names = sorted(name for name in flagged if name not in own or own[name] != values[name])
    for starts, cause in _idle(pipeline, names):
        for name in names:
            if name.startswith(starts) and name != "train.precision":
                raise UserError(f"--config.{name} would have no effect, as {cause}. Leave it out.")
    # Only noted, as the root may be where a run's own generated people have moved to.
    if "data.generated_people" in names and (config.data.root or config.data.features):
        pipeline.record.note("data.generated_people has no effect, as the data is given.")


def _own(model: Run, section: str) -> dict[str, Any]:
    """Return a model's settings, with the later ones that its key leaves out at their defaults."""
    known, defaults = own_settings(model, section), getattr(Config(), section)
    later = {name: value for name, value in vars(defaults).items() if name not in keyed(defaults)}
    return known and later | known


def _idle(pipeline: Pipeline, names: list[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield how the names of idle settings start, with the cause."""
    config, data = pipeline.config, pipeline.config.data
    if config.model:
        sections = borrowed_sections(config)
        loop = (
            ("train.", "data.feed") if "fusion" in sections and config.experiment != "adapt" else ()
        )
        starts = (*(f"{section}." for section in sections), *loop, "data.held_out", "cascade.grid")
        yield starts, f"{config.model} is already trained"
    if data.features:
        yield ("backbone.",), "a feature file is already embedded"
    if data.root or data.features:
        yield ("data.similar_clothes",), "the data is not generated"
    if not data.validation:
        yield ("data.validation_seed",), "data.validation is 0"
    if set(names) & set(DRAWN_SPLIT) and not data.resplit and _has_own_split(data):
        yield DRAWN_SPLIT, "the data has its own split, and data.resplit is not set"


def _has_own_split(data: DataSettings) -> bool:
    return not data.root or not load_dataset(data.root, layout=data.layout).seeded_split
