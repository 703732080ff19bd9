"""Embeds a data set into a feature file, and keeps beside it what its searches will need."""

import contextlib
import dataclasses

from reid_jax import files
from reid_jax.data.dataset import Dataset
from reid_jax.errors import UserError
from reid_jax.features import FeatureSet
from reid_jax.onnx.model import int8_beside
from reid_jax.retrieval.embedder import Embedder
from reid_jax.retrieval.log import log_beside
from reid_jax.retrieval.run import Run


def write_features(
    run: Run, dataset: Dataset, out: str, precision: str, skip_bad_images: bool
) -> tuple[FeatureSet, Dataset]:
    """Return the features, and the data set less any images that were skipped."""
    if precision == "int8":
        run = run.calibrated(dataset.file, len(dataset))
    embedder = Embedder(run.model, precision) if precision == "bfloat16" else run.embedder
    features, dataset = embedder.embed_dataset(dataset, skip_bad_images)
    if "train" in features.splits and run.embedder_for("train") is not run.embedder:
        exact, _ = run.exact.embed_dataset(dataset.split("train"))
        features = dataclasses.replace(features, splits={**features.splits, **exact.splits})
    with contextlib.suppress(UserError):  # A log of version 1 can be read only with its own file.
        log_beside(FeatureSet.load(out))
    features.save(out)
    if run.int8:
        files.write(int8_beside(out), run.int8.graph)
    else:
        int8_beside(out).unlink(missing_ok=True)
    return features, dataset
