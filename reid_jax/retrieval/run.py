"""A finished run, loaded for use."""

import dataclasses
import functools
import io
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.matching.methods import GRUS, Method
from reid_jax.matching.signatures import among, other_people, signatures
from reid_jax.models.pretrained import import_torchreid, is_weight_file
from reid_jax.retrieval.embedder import Embedder, Picture
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.gru import Gru
from reid_jax.retrieval.pictures import pictures_of
from reid_jax.retrieval.search import Search
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.manifests import Manifest
from reid_jax.workdir.model_files import CARD, StoredModel

FEATURE_FILE = "features.npz"
SIGNATURES = "trained_on.npy"  # In an export.


class Run:
    def __init__(self, stages: dict[str, files.Path], name: str = "The run") -> None:
        self.stages, self.name = stages, name

    @classmethod
    def load(cls, source: files.PathLike) -> Self:
        """Load a workdir, a manifest, an exported model, or a torchreid checkpoint."""
        path = files.absolute(source)
        if is_weight_file(path.name) or (path / CARD).exists():
            grus = {name: path / name for name in GRUS if (path / name / CARD).exists()}
            return cls({"backbone": path, **grus}, str(source))
        return cls(Manifest.load(source).stages, str(source))

    def stage(self, role: str) -> files.Path:
        if role not in self.stages:
            raise UserError(f"{self.name} has no trained {role}. Name a manifest that has one.")
        return self.stages[role]

    @functools.cached_property
    def backbone(self) -> StoredModel:
        path = self.stage("backbone")
        if is_weight_file(path.name):
            architecture, variables = import_torchreid(str(path))
            return StoredModel("backbone", keyed(architecture), variables)
        return StoredModel.load(path)

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.backbone)

    def gru(self, name: str) -> Gru:
        return Gru(StoredModel.load(self.stage(name)))

    def embed(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        return self.embedder.embed(pictures)

    def features(self, path: files.PathLike | None = None) -> FeatureSet:
        """Load a feature file that this model made; by default, the run's own."""
        if path is None and "features" not in self.stages:
            raise UserError(
                f"{self.name} has no gallery of its own. Make one with `reid-jax gallery add`."
            )
        features = FeatureSet.load(path or self.stages["features"])
        self.check_made(features)
        if path is None and "images" in self.stages:  # The data may have moved since.
            return dataclasses.replace(features, root=str(self.stages["images"]))
        return features

    def gallery(
        self,
        features: FeatureSet | files.PathLike | None = None,
        false_match_rate: float = FALSE_MATCH_RATE,
        root: str | None = None,
    ) -> Gallery:
        """Make a gallery folder, or a feature file's gallery split, ready to search."""
        if isinstance(features, str | os.PathLike) and files.absolute(features).is_dir():
            from reid_jax.retrieval.store import StoredGallery  # It imports this module.

            return StoredGallery(features).open(self, false_match_rate)
        features = features if isinstance(features, FeatureSet) else self.features(features)
        self.check_made(features)
        train, unseen = features.training(held_out=False), self.unseen(features)
        if train is None and (home := self._home_features()):
            # Another site's cameras may share names with these, but not their travel times.
            seen = home.training(held_out=False)
            train = seen and dataclasses.replace(seen, time=None)
        return Gallery(
            features["gallery"],
            train=train,
            held_out=features["train"][unseen] if unseen.any() else None,
            learned=self.learned(),
            false_match_rate=false_match_rate,
            pictures=pictures_of(features, root),
        )

    def learned(self) -> dict[str, Method]:
        return {name: self.gru(name).method() for name in GRUS if name in self.stages}

    def unseen(self, features: FeatureSet) -> np.ndarray:
        """Mark the labelled training crops of the people whom the backbone never saw."""
        train = features.splits.get("train")
        if train is None or train.person is None:
            return np.zeros(0, bool)
        if train.held_out is not None and train.held_out.any():
            return train.held_out & (train.person != UNKNOWN)
        return other_people(train, self.trained_on(train)) & (train.person != UNKNOWN)

    def search(
        self, pictures: Sequence[Picture], gallery: Gallery, method: str = "", **options: Any
    ) -> Search:
        """Start a search from pictures. The options are those of `Search`."""
        return Search(gallery, self.embed(pictures), method, **options)

    def save(self, folder: files.Path) -> None:
        """Write all that searching needs of this run, where `load` reads it."""
        for name in set(GRUS) & set(self.stages):
            StoredModel.load(self.stages[name]).save(folder / name)
        if self.training_signatures is not None:
            with files.replacing(folder / SIGNATURES) as file:
                np.save(file, self.training_signatures)
        self.backbone.save(folder)

    def check_made(self, features: FeatureSet) -> None:
        """Refuse another model's features, since distances between models mean nothing."""
        if "backbone" in self.stages and features.model != self.embedder.fingerprint:
            raise UserError(
                f"{features.name} was not made by the model of {self.name}. "
                f"Make it again: reid-jax embed ROOT --model {self.name} --out FEATURES"
            )

    @functools.cached_property
    def training_signatures(self) -> np.ndarray | None:
        """Those of the pictures that the backbone trained on, where the run or export has them."""
        if "backbone" in self.stages and (path := self.stages["backbone"] / SIGNATURES).exists():
            return np.load(io.BytesIO(files.read(path)))
        if "backbone" in self.stages and is_weight_file(self.stages["backbone"].name):
            return None  # A run that only scored a checkpoint has features, but trained on none.
        home = self._home_features()
        seen = home and home.training(held_out=False)
        return signatures(seen.features) if seen else None

    def trained_on(self, crops: Crops) -> np.ndarray:
        """Mark the crops that the backbone is known to have trained on."""
        known = self.training_signatures
        return (
            np.zeros(len(crops), bool)
            if known is None
            else among(known, signatures(crops.features))
        )

    def _home_features(self) -> FeatureSet | None:
        """Return the features of the data that the backbone trained on, if they are at hand."""
        path = self.stages.get("home_features") or self.stages.get("features")
        return self.features(path) if path and path.exists() else None
