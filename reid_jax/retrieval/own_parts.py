"""A model with a user's components is its weights and their code, which may be edited later.

Such a model keeps the feature of one fixed picture. Once the code has changed, it must still give
that feature, or its new vectors would not compare with those in galleries.
"""

import dataclasses

import numpy as np

from reid_jax.errors import UserError
from reid_jax.models.backbone import Architecture
from reid_jax.retrieval.embedder import Embedder
from reid_jax.settings import build
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.source_code import source_fingerprint

TOLERANCE = 1e-3  # Devices round differently.


def with_witness(model: StoredModel) -> StoredModel:
    code = source_fingerprint(build(Architecture, model.architecture))
    witness = {"code": code, "feature": _feature(model).tolist()} if code else None
    return dataclasses.replace(model, witness=witness)


def check_unchanged(model: StoredModel, name: str) -> None:
    code = source_fingerprint(build(Architecture, model.architecture))
    if not model.witness or model.witness["code"] == code:
        return
    message = (
        f"The code of the trunk, pooling or head of {name} has changed since it trained, and now "
        "gives other features. Restore the code, or train again."
    )
    try:
        error = np.linalg.norm(_feature(model) - model.witness["feature"])
    except Exception as cause:  # Edited code may fail in any way on the old weights.
        raise UserError(message) from cause
    if not error <= TOLERANCE * np.linalg.norm(model.witness["feature"]):
        raise UserError(message)


def _feature(model: StoredModel) -> np.ndarray:
    picture = np.arange(16 * 8 * 3).reshape(16, 8, 3) ** 2 % 251
    embedder = Embedder(model)
    return embedder.embed([picture.astype(np.uint8)], embedder.architecture.cameras[:1] or None)[0]
