"""A finished run, loaded for use."""

import dataclasses
import functools
import io
from collections.abc import Sequence
from typing import Self

import numpy as np

from reid_jax import files
from reid_jax.data.dataset import Folder
from reid_jax.data.layouts import open_folder
from reid_jax.errors import UserError
from reid_jax.features import Crops, FeatureSet
from reid_jax.matching.calibration import not_in
from reid_jax.matching.methods import GRUS
from reid_jax.models.pretrained import import_torchreid, is_weight_file
from reid_jax.retrieval.embedder import Embedder, Picture
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.gru import Gru
from reid_jax.retrieval.search import Search
from reid_jax.retrieval.signatures import among, signatures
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
            return cls({"backbone": path}, str(source))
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
                f"{self.name} has no gallery of its own. Make one with `reid-jax embed`."
            )
        features = FeatureSet.load(path or self.stages["features"])
        self.check_made(features)
        return features

    def gallery(
        self,
        features: FeatureSet | files.PathLike | None = None,
        false_match_rate: float = FALSE_MATCH_RATE,
    ) -> Gallery:
        """Make a feature file's gallery split ready to search, with this run's GRUs."""
        features = features if isinstance(features, FeatureSet) else self.features(features)
        self.check_made(features)
        gallery, train = features["gallery"], features.training(held_out=False)
        held_out, borrowed = features.training(held_out=True), False
        if held_out is None and (home := self._home_features()):
            seen = home.training(held_out=False)
            # The file's own training people are strangers too, unless the backbone trained on them.
            held_out = not_in(seen, train) if seen else None
            if held_out is None:
                held_out, borrowed = not_in(gallery, home.training(held_out=True)), True
            if train is None and seen:
                # Another site's cameras may share names with these, but not their travel times.
                train = dataclasses.replace(seen, time=None)
        learned = {name: self.gru(name).method() for name in GRUS if name in self.stages}
        return Gallery(
            gallery,
            train=train,
            held_out=held_out,
            borrowed=borrowed,
            learned=learned,
            false_match_rate=false_match_rate,
        )

    def search(self, pictures: Sequence[Picture], gallery: Gallery, method: str = "") -> Search:
        return Search(gallery, self.embed(pictures), method)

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
        home = self._home_features()
        seen = home and home.training(held_out=False)
        return signatures(seen.features) if seen else None

    def trained_on(self, crops: Crops) -> np.ndarray:
        """Mark the crops that the backbone is known to have trained on."""
        known = self.training_signatures
        return np.zeros(len(crops), bool) if known is None else among(known, crops.features)

    def _home_features(self) -> FeatureSet | None:
        """Return the features of the data that the backbone trained on, if they are at hand."""
        path = self.stages.get("home_features") or self.stages.get("features")
        return self.features(path) if path and path.exists() else None


def image_folder(features: FeatureSet, root: str | None = None) -> Folder:
    """Return the reader of a feature file's images, which may have moved to `root`."""
    if features["gallery"].path is None:
        raise UserError(f"{features.name} has no `gallery_path` array, so it has no pictures.")
    folder = files.absolute(root or features.root)
    if not folder.exists():
        raise UserError(f"The gallery's images are not in {folder}. Give their folder as --root.")
    return open_folder(str(folder))
