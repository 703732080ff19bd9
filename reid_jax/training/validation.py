"""Scores a backbone, while it trains, on training people who are held out."""

from typing import Any

import numpy as np

from reid_jax.data.dataset import Dataset
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.evaluation.scoring import by_distances, sum_metrics
from reid_jax.features import Crops
from reid_jax.matching.distances import Euclidean
from reid_jax.matching.tracks import pooled
from reid_jax.models.backbone import Architecture
from reid_jax.retrieval.embedder import Embedder
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.model_files import StoredModel


class Validation:
    """Single query, as `cmc` scores it. The two sets of rows may be the same."""

    def __init__(
        self, dataset: Dataset, query: np.ndarray, gallery: np.ndarray, precision: str, tracks: bool
    ) -> None:
        self.dataset, self.query, self.gallery, self.precision = dataset, query, gallery, precision
        self.tracks = tracks
        self._trials = cmc(CameraCoverage.of(*self._sides()), Rules())
        self._embedder: Embedder | None = None

    def scores(self, architecture: Architecture, variables: dict[str, Any]) -> dict[str, float]:
        model = StoredModel("backbone", keyed(architecture), variables)
        self._embedder = embedder = Embedder(model, self.precision).in_jax(like=self._embedder)
        features = embedder.embed_rows(
            lambda rows: self.dataset.pixels(rows, embedder.size, embedder.resize),
            len(self.dataset),
            self.dataset.records.camera,
        )
        query, gallery = self._sides(features)
        distances = Euclidean(gallery.features)
        compare = by_distances(lambda views: distances(query.features[views], slice(None)))
        means = sum_metrics(self._trials, compare).means(1)
        return {name: means[name] for name in ("mAP", "rank1")}

    def _sides(self, features: np.ndarray | None = None) -> tuple[Crops, Crops]:
        crops = self.dataset.records.crops(features)
        query, gallery = crops[self.query], crops[self.gallery]
        return (pooled(query), pooled(gallery)) if self.tracks else (query, gallery)
