"""A finished run, loaded for use."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.features import FeatureSet
from reid_jax.models.pretrained import import_torchreid, is_weight_file
from reid_jax.retrieval.embedder import Embedder, Picture
from reid_jax.retrieval.gru import Gru
from reid_jax.workdir.manifests import Manifest
from reid_jax.workdir.model_files import CARD, StoredModel

FEATURE_FILE = "features.npz"


class Run:
    def __init__(self, stages: dict[str, files.Path], name: str = "The run") -> None:
        self.stages, self.name = stages, name

    @classmethod
    def load(cls, source: files.PathLike) -> Self:
        """Load a workdir, a manifest, an exported model, or a torchreid checkpoint."""
        path = files.absolute(source)
        if is_weight_file(path.name) or (path / CARD).exists():
            return cls({"backbone": path}, str(source))
        return cls(Manifest.load(source).stages, str(source))

    def stage(self, role: str) -> files.Path:
        if role not in self.stages:
            raise UserError(f"{self.name} has no trained {role}. Name a run that trained one.")
        return self.stages[role]

    @functools.cached_property
    def backbone(self) -> StoredModel:
        path = self.stage("backbone")
        if is_weight_file(path.name):
            architecture, variables = import_torchreid(str(path))
            return StoredModel("backbone", dataclasses.asdict(architecture), variables)
        return StoredModel.load(path)

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.backbone)

    def gru(self, name: str) -> Gru:
        return Gru(StoredModel.load(self.stage(name)))

    def embed(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        return self.embedder.embed(pictures)

    def check_made(self, features: FeatureSet) -> None:
        """Refuse another model's features, since distances between models mean nothing."""
        if "backbone" in self.stages and features.model != self.embedder.fingerprint:
            raise UserError(
                f"{features.name} was not made by the model of {self.name}. "
                f"Make it again: reid-jax embed ROOT --model {self.name} --out FEATURES"
            )
