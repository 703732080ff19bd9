"""Which models made a run's results, and how those were trained, by this run or by another."""

import dataclasses
from typing import Any

from reid_jax import files
from reid_jax.experiments.config import Config, EvalSettings
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.onnx.model import OnnxModel
from reid_jax.retrieval.run import Run
from reid_jax.workdir.model_files import CARD, StoredModel
from reid_jax.workdir.source_code import source_fingerprint
from reid_jax.workdir.stages import inputs_of

# The config's sections that describe a model, with the stages that they train, the fullest first.
ROLES = {"backbone": ("backbone",), "fusion": ("gru_mloss", "gru"), "siamese": ("siamese",)}


def models(pipeline: Pipeline) -> dict[str, Any]:
    """Return each model's place and fingerprint, and what it was trained with if that is known."""
    stages = pipeline.record.stages
    return {
        role: {
            "path": str(stages[role]),
            "fingerprint": _stored(role, stages[role], pipeline.model).fingerprint(),
            "trained_with": inputs_of(stages[role]),
        }
        for roles in ROLES.values()
        for role in roles
        if role in stages and stages[role].exists()
    }


def fingerprints(pipeline: Pipeline) -> dict[str, Any]:
    """Return the content behind the config's paths and names, by which runs are told apart."""
    config, folder = pipeline.config, pipeline.record.stages.get("backbone")
    inputs = inputs_of(folder) if folder and not config.model else {}
    start = [inputs.get("settings", {}).get("weights"), inputs.get("other_data")]
    file = config.data.features
    methods = {
        name: source_fingerprint(EvalSettings(methods=(name,))) for name in config.eval.methods
    }
    without_methods = dataclasses.replace(config, eval=EvalSettings())
    return {
        "data": files.digest(files.absolute(file).read_bytes()) if file else pipeline.fingerprint,
        "weights": files.digest(start) if any(start) else "",
        "code": source_fingerprint(without_methods),
        "methods": {name: code for name, code in methods.items() if code},
    }


def borrowed_sections(config: Config) -> list[str]:
    """Return the sections that `config.model` stands in for. The studies train their own GRUs."""
    own = "fusion" if config.experiment == "studies" else ""
    return [section for section in ROLES if config.model and section != own]


def own_settings(model: Run, section: str) -> dict[str, Any]:
    """Return the settings of a section as the model had them, as far as it says."""
    role = next((role for role in ROLES[section] if role in model.stages), None)
    if role is None:
        return {}
    if known := inputs_of(model.stages[role]).get("settings"):
        return known
    stored = _stored(role, model.stages[role], model)
    if isinstance(stored, OnnxModel):
        return {"stored_size": stored.size, "resize": stored.card["resize"]}
    return stored.architecture


def effective_config(pipeline: Pipeline) -> dict[str, Any]:
    """Return the config, with a borrowed model's own settings in place of those it never had."""
    values = dataclasses.asdict(pipeline.config)
    if pipeline.config.data.features:
        values["backbone"] = {}
    if pipeline.model:
        for section in borrowed_sections(pipeline.config):
            values[section] = own_settings(pipeline.model, section)
        del values["data"]["held_out"]  # It too belongs to a training that did not happen.
    return values


def _stored(role: str, path: files.Path, model: Run | None) -> StoredModel | OnnxModel:
    if role != "backbone" or (path / CARD).exists():
        return StoredModel.load(path)
    return (model if model and model.stages.get(role) == path else Run({role: path})).model
