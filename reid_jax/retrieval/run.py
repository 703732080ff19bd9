"""A finished run, loaded for use."""

import base64
import dataclasses
import functools
import io
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.matching.methods import GRUS, Method
from reid_jax.matching.signatures import among, other_people, signatures
from reid_jax.models import published
from reid_jax.models.backbone import Backbone
from reid_jax.models.pretrained import import_checkpoint, is_weight_file
from reid_jax.onnx.model import INT8, OnnxModel, int8_beside
from reid_jax.retrieval.embedder import Cameras, Embedder, Picture
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.gru import Gru
from reid_jax.retrieval.own_parts import check_unchanged
from reid_jax.retrieval.pictures import pictures_of
from reid_jax.retrieval.search import Search
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.manifests import Manifest
from reid_jax.workdir.model_files import CARD, StoredModel

FEATURE_FILE = "features.npz"
SIGNATURES, ONNX = "trained_on.npy", "model.onnx"  # In a model's folder.


class Run:
    def __init__(
        self, stages: dict[str, files.Path], name: str = "The run", int8: OnnxModel | None = None
    ) -> None:
        """With `int8`, that embeds in the backbone's place."""
        self.stages, self.name, self.int8 = stages, name, int8

    @classmethod
    def load(cls, source: files.PathLike | None = None) -> Self:
        """Load a run, an export, a checkpoint, an ONNX file, or a published model by its name."""
        name = published.DEFAULT if source is None else os.fspath(source)
        path = files.absolute(name)
        if name in published.PUBLISHED and not (source and path.exists()):
            return cls({"backbone": files.absolute(published.fetch(name))}, name)
        if not path.exists():
            raise UserError(
                f"{name} does not exist, and holds no finished run. Give a run, a model's file, "
                f"or the name of a published model: {', '.join(published.PUBLISHED)}."
            )
        if is_weight_file(path.name) or path.suffix == ".onnx":
            return cls({"backbone": path}, name)
        if (path / CARD).exists() or (path / ONNX).exists():
            grus = {role: path / role for role in GRUS if (path / role / CARD).exists()}
            int8 = OnnxModel.load(path / INT8) if (path / INT8).exists() else None
            backbone = path if (path / CARD).exists() else path / ONNX
            return cls({"backbone": backbone, **grus}, name, int8)
        return cls(Manifest.load(name).stages, name)

    def stage(self, role: str) -> files.Path:
        if role not in self.stages:
            raise UserError(f"{self.name} has no trained {role}. Name a manifest that has one.")
        return self.stages[role]

    @functools.cached_property
    def model(self) -> StoredModel | OnnxModel:
        """The backbone, as it was saved."""
        path = self.stage("backbone")
        if path.suffix == ".onnx":
            return OnnxModel.load(path)
        if is_weight_file(path.name):
            architecture, variables = import_checkpoint(str(path))
            return StoredModel("backbone", keyed(architecture), variables)
        check_unchanged(stored := StoredModel.load(path), self.name)
        return stored

    @property
    def backbone(self) -> StoredModel:
        """The backbone as Flax variables, which training needs."""
        if isinstance(self.model, OnnxModel):
            raise UserError(
                f"{self.name} is an ONNX graph, which can only embed. Give the run or the "
                "checkpoint that it was made from."
            )
        return self.model

    def flax(self) -> tuple[Backbone, dict[str, Any]]:
        """Return the backbone's module and its variables, which suit every JAX transformation."""
        variables = jax.tree.map(jnp.asarray, self.backbone.variables)
        return Backbone(self.exact.architecture, standard_operations=True), variables

    @functools.cached_property
    def exact(self) -> Embedder:
        """Embeds in float32, whatever `embedder` does."""
        return Embedder(self.model)

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.int8) if self.int8 else self.exact

    def embedder_for(self, split: str) -> Embedder:
        """Only in float32 can the crops that the backbone trained on be recognised."""
        knows_its_crops = split == "train" and self.training_signatures is not None
        return self.exact if knows_its_crops else self.embedder

    def with_int8(self, int8: OnnxModel | None) -> Run:
        """Return the same model, embedding with an int8 copy of itself, or with none."""
        if int8 is self.int8:
            return self
        run = Run(self.stages, self.name, int8)
        run.model, run.exact = self.model, self.exact
        return run

    def calibrated(self, read: Callable[[int], bytes], count: int) -> Run:
        """Return the model in int8, for crops like the `count` files that `read` gives."""
        return self.with_int8(self.exact.in_int8(read, count))

    def as_used_for(self, features: files.PathLike) -> Run:
        """Return the model in int8 if `embed` made that feature file so, and otherwise as it is."""
        return self.with_int8_at(int8_beside(features))

    def with_int8_at(self, path: files.Path) -> Run:
        """Return the model with that file as its int8 copy, if it is there and is one."""
        if "backbone" in self.stages and path.exists():
            int8 = OnnxModel.load(path)
            if int8.card.get("made_from") == self.exact.fingerprint:
                return self.with_int8(int8)
        return self

    def gru(self, name: str) -> Gru:
        return Gru(StoredModel.load(self.stage(name)))

    def embed(self, pictures: Sequence[Picture], cameras: Cameras = None) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        return self.embedder.embed(pictures, cameras)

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
        camera = options.get("query_camera")
        features = self.embed(pictures, None if camera is None else [camera] * len(pictures))
        return Search(gallery, features, method, **options)

    def save(self, folder: files.Path) -> None:
        """Write all that searching needs of this run, where `load` reads it."""
        for name in set(GRUS) & set(self.stages):
            StoredModel.load(self.stages[name]).save(folder / name)
        save_signatures(folder, self.training_signatures)
        if self.int8:
            files.write(folder / INT8, self.int8.graph)
        if isinstance(self.model, OnnxModel):
            files.write(folder / ONNX, self.model.graph)
        else:
            self.model.save(folder)

    def check_made(self, features: FeatureSet) -> None:
        """Refuse another model's features, since distances between models mean nothing."""
        if "backbone" in self.stages and features.model != self.embedder.fingerprint:
            if int8_beside(features.name).exists() and not self.int8:
                raise UserError(
                    f"{features.name} was made in int8, and queries must be too. From Python, "
                    "search with `run.as_used_for(FEATURES)`, of the model that made it."
                )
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
        if "backbone" in self.stages and isinstance(self.model, OnnxModel):
            known = self.model.card.get("trained_on")
            return known and np.load(io.BytesIO(base64.b64decode(known)))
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
        return self.with_int8(None).features(path) if path and path.exists() else None


def save_signatures(folder: files.Path, trained_on: np.ndarray | None) -> None:
    if trained_on is not None:
        with files.replacing(folder / SIGNATURES) as file:
            np.save(file, trained_on)
