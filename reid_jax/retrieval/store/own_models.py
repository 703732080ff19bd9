"""A stored gallery's own copies of its model and its detector, so that it outlasts their files."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from reid_jax import files
from reid_jax.errors import UserError, check_choice
from reid_jax.features import FeatureSet
from reid_jax.onnx.model import INT8, int8_beside
from reid_jax.retrieval.store.catalogue import Catalogue
from reid_jax.retrieval.store.sources import Source

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Detector, Named
    from reid_jax.retrieval.run import Run

PRECISIONS = ("float32", "int8")
DETECTOR = "detector.onnx"


class OwnModels:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self.gallery = catalogue, catalogue.path.parent

    @property
    def folder(self) -> Path:
        return self.gallery / f"model-{self.catalogue.fact('model')}"

    @property
    def precision(self) -> str:
        return "int8" if (self.folder / INT8).exists() else "float32"

    def model(self) -> Run:
        if not self.folder.exists():
            raise UserError(
                f"{self.gallery} was made from feature files, and holds no model. Give the one "
                "that made them as --model. Another extractor's features are searched from Python."
            )
        return loaded(self.folder)

    def in_its_precision(self, model: Run) -> Run:
        """Return the model in int8 if that is how it made this gallery's vectors."""
        return model.with_int8_at(files.absolute(self.folder / INT8))

    def model_to_add(
        self,
        sources: Sequence[Source],
        has_videos: bool,
        model: Run | files.PathLike | None,
        precision: str | None,
    ) -> Run | None:
        """Return what embeds the pictures. Feature files alone may have no model."""
        check_choice("precision", precision or "float32", PRECISIONS)
        images = [source for source in sources if not source.features]
        exists, embeds = self.catalogue.exists(), bool(images) or has_videos
        is_begun = exists and not self.catalogue.is_empty()
        run = None
        if model is None and exists and self.folder.exists():
            # Feature files need it only to tell which training people it saw.
            if embeds or precision or any("train" in source.splits for source in sources):
                run = self.model()
        elif is_begun and (model is not None or embeds):
            run = self.model() if model is None else self.in_its_precision(loaded(model))
        elif model is not None or embeds:
            run = loaded(model)
            for source in sources:
                run = run.as_used_for(source.name) if source.features else run
        elif in_int8 := [source.name for source in sources if int8_beside(source.name).exists()]:
            raise UserError(
                f"{in_int8[0]} was made in int8, which the gallery must keep for its queries. Give "
                "the model that made it as --model."
            )
        if run and images and precision == "int8" and not (is_begun or run.int8):
            run = run.calibrated(*images[0].sample())
        if precision and precision != ("int8" if run and run.int8 else "float32"):
            raise UserError(
                f"The vectors for {self.gallery} are not in {precision}. Leave --precision out, "
                f"and then run: reid-jax gallery embed {self.gallery} --precision {precision}"
            )
        return run

    def keep(self, run: Run) -> None:
        folder = self.gallery / f"model-{run.embedder.fingerprint}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            run.save(files.absolute(partial))
            partial.rename(folder)

    def drop_the_rest(self) -> None:
        for other in set(self.gallery.glob("model-*")) - {self.folder}:
            shutil.rmtree(other)

    def check_made(self, fingerprint: str, what: str, width: int = 0) -> None:
        model, own_width = map(self.catalogue.fact, ("model", "width"))
        if not (model == fingerprint and width in (0, own_width)) and not self.catalogue.is_empty():
            raise self.another_model(what)

    def check_features(self, features: FeatureSet | None, run: Run | None) -> None:
        if features:
            self.check_made(features.model, features.name, features["gallery"].features.shape[1])
            if run:
                run.check_made(features)

    def another_model(self, what: str) -> UserError:
        return UserError(
            f"{what} does not go with the vectors in {self.gallery}, which another model made. "
            f"To change its model: reid-jax gallery embed {self.gallery} --model MODEL"
        )

    def detector(self, named: Named | None = None, size: int | None = None) -> Detector:
        """Return the one that is named, or else the gallery's own, or else the default."""
        from reid_jax.footage import detectors

        if named is None and (self.gallery / DETECTOR).exists() and self.catalogue.fact("detector"):
            named = self.gallery / DETECTOR
            size = self.catalogue.fact("detector")["size"] if size is None else size
        return detectors.load(named, size)

    def keep_detector(self, detector: Detector) -> None:
        known = {"identity": detector.identity, "size": detector.size}
        if detector.graph and known != self.catalogue.fact("detector"):
            files.write(self.gallery / DETECTOR, detector.graph)
            self.catalogue.set_facts(detector=known)


def loaded(model: Run | files.PathLike | None) -> Run:
    from reid_jax.retrieval.run import Run  # Listing and removing need no JAX.

    return model if isinstance(model, Run) else Run.load(model)
