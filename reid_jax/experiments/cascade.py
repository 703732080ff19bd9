"""The two-level cascade: a shortlist by clusters, and then the Siamese network."""

import time
from dataclasses import dataclass

import numpy as np

from reid_jax.data.subjects import Subjects, crop_colours, probe_rows
from reid_jax.errors import UserError
from reid_jax.evaluation import results
from reid_jax.evaluation.network import Network
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.evaluation.results import Row
from reid_jax.evaluation.scoring import by_distances, tally
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import SPLITS, Crops, FeatureSet, unit_length
from reid_jax.labels import codes, groups, natural_order
from reid_jax.models.siamese import SIZE
from reid_jax.retrieval.shortlist import Shortlist, elbow_curve, knee
from reid_jax.retrieval.siamese import Siamese

TIMED_PROBES = 20
CROPS_PER_CLUSTER = 16
MAX_CROP_CLUSTERS = 2_000
NAMES_SHOWN = 5


@dataclass(frozen=True)
class Descriptors:
    probes: np.ndarray
    gallery: np.ndarray


class Cascade:
    """One data set's subjects, ready to be shortlisted and ranked."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.settings, self.seed = pipeline.config.cascade, pipeline.config.seed
        dataset = pipeline.dataset
        self.split, person = dataset.records.split, dataset.records.person
        # As in the paper, a small data set's whole crowd is the gallery. Probes are unseen people.
        present = (self.split != "train") | dataset.seeded_split
        present &= ~np.isin(person, dataset.distractors)
        asks = probe_rows(dataset, self.settings.split, self.seed)
        findable = np.isin(person, person[present & ~asks])
        if not (asks & findable & (self.split != "train")).any():
            raise UserError("No test person is on both sides of the cascade's split. Add one.")
        self.gallery = Subjects.of(dataset, present & ~asks, SIZE)
        self.probes = Subjects.of(dataset, present & asks, SIZE)
        self.unseen = np.flatnonzero([self.split[rows[0]] != "train" for rows in self.probes.rows])
        self.truth = codes(self.probes.person, self.gallery.person)
        sides = self.probes.person[self.unseen], self.gallery.person
        crops = (
            Crops(np.empty((len(p), 0)), np.full(len(p), str(i)), p) for i, p in enumerate(sides)
        )
        self.plan = cmc(Network.of(*crops), Rules())
        self.descriptors = {"colour": Descriptors(self.probes.colour, self.gallery.colour)}
        self.elbow = elbow_curve(self.gallery.colour, self.seed)
        self.clusters = min(self.settings.clusters or knee(*self.elbow), len(self.gallery.person))

    def add_features(self, features: FeatureSet) -> None:
        vectors = np.empty((len(self.split), features["gallery"].features.shape[1]), np.float32)
        for name in set(SPLITS) & set(features.splits):
            vectors[self.split == name] = unit_length(features[name].features)
        means = (
            [vectors[rows].mean(0) for rows in side.rows] for side in (self.probes, self.gallery)
        )
        self.descriptors["feature"] = Descriptors(*(unit_length(np.array(side)) for side in means))

    def recall_rows(self) -> list[Row]:
        """Recall over every probe. Colour needs no training, so training people count too."""
        rows, colour, known = [], self.descriptors["colour"], self.truth >= 0
        for clusters in self._cluster_counts():
            shortlist = Shortlist(colour.gallery, clusters, self.seed)
            curve = shortlist.recall_curve(colour.probes[known], list(self.truth[known, None]))
            rows += [
                _recall_row("subject_shortlist", "colour", clusters, searched, curve, known.sum())
                for searched in (1, 2, 10, 50)
                if searched <= shortlist.clusters
            ]
        return rows

    def accuracy_rows(self, siamese: Siamese) -> tuple[list[Row], list[Row]]:
        """Return a row without clustering and for each shortlist, and each probe's ranked names."""
        maps = siamese.encode(self.gallery.silhouette)
        distances = -siamese.similarity(siamese.encode(self.probes.silhouette[self.unseen]), maps)
        everything = np.ones(distances.shape, bool)
        rows = [self._row("siamese", distances, everything, self._time(siamese, maps))]
        shown = everything
        for name, descriptors in self.descriptors.items():
            for clusters in self._cluster_counts():
                shortlist = Shortlist(descriptors.gallery, clusters, self.seed)
                for searched in self.settings.searched:
                    kept = shortlist(descriptors.probes[self.unseen], searched)
                    took = self._time(siamese, maps, (shortlist, descriptors.probes, searched))
                    row = self._row(f"{name}_cascade", distances, kept, took)
                    rows.append({**row, "clusters": clusters, "searched": searched})
                    shown = kept if shown is everything else shown
        # The shortlist comes first; the rest follow, so that a miss can still be found by eye.
        ranked = np.lexsort((distances, ~shown))[:, :NAMES_SHOWN]
        answers = [
            {"probe": probe, "ranked": self.gallery.person[top].tolist(), "shortlisted": int(size)}
            for probe, top, size in zip(
                self.probes.person[self.unseen].tolist(), ranked, shown.sum(1)
            )
        ]
        return rows, answers

    def _cluster_counts(self) -> list[int]:
        swept = [count for count in self.settings.sweep if count <= len(self.gallery.person)]
        return list(dict.fromkeys([self.clusters, *swept]))

    def _row(self, method: str, distances: np.ndarray, kept: np.ndarray, took: float) -> Row:
        """A true match outside the shortlist is a miss at every rank."""
        scores = tally(self.plan, by_distances(np.where(kept, distances, np.inf).__getitem__))
        truth = self.truth[self.unseen]
        return {
            "protocol": self.settings.split,
            "method": method,
            **results.row(scores, 1),
            "shortlist_recall": round(100 * float(kept[truth >= 0, truth[truth >= 0]].mean()), 4),
            "shortlist_size": round(float(kept.sum(1).mean()), 2),
            "ms_per_query": round(took, 2),
        }

    def _time(
        self,
        siamese: Siamese,
        maps: np.ndarray,
        first: tuple[Shortlist, np.ndarray, int] | None = None,
    ) -> float:
        """Return the median milliseconds from a probe's silhouette and descriptor to its scores."""
        times = []
        for probe in self.unseen[:TIMED_PROBES, None]:
            start = time.perf_counter()
            kept = first[0](first[1][probe], first[2])[0] if first else slice(None)
            siamese.similarity(siamese.encode(self.probes.silhouette[probe]), maps[kept])
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))


def crop_recall_rows(pipeline: Pipeline, features: FeatureSet | None) -> list[Row]:
    """Shortlist single crops: how often is a true match from another camera kept?"""
    query, gallery = (pipeline.dataset.split(name) for name in ("query", "gallery"))
    people = natural_order(query.records.person)
    rows_of = groups(codes(gallery.records.person, people), len(people))
    matches = [
        rows_of[person][gallery.records.camera[rows_of[person]] != camera]
        for person, camera in zip(codes(query.records.person, people), query.records.camera)
    ]
    findable = np.flatnonzero([len(rows) for rows in matches])
    if not len(findable):
        return []
    descriptors = {"colour": Descriptors(crop_colours(query, SIZE), crop_colours(gallery, SIZE))}
    if features:
        sides = (unit_length(features[name].features) for name in ("query", "gallery"))
        descriptors["feature"] = Descriptors(*sides)
    clusters = min(-(-len(gallery) // CROPS_PER_CLUSTER), MAX_CROP_CLUSTERS)
    rows = []
    for name, each in descriptors.items():
        shortlist = Shortlist(each.gallery, clusters, pipeline.config.seed)
        curve = shortlist.recall_curve(each.probes[findable], [matches[row] for row in findable])
        counts = np.unique(np.geomspace(1, shortlist.clusters, 24).round().astype(int)).tolist()
        rows += [
            _recall_row("crop_shortlist", name, clusters, n, curve, len(findable)) for n in counts
        ]
    return rows


def _recall_row(
    protocol: str,
    name: str,
    clusters: int,
    searched: int,
    curve: tuple[np.ndarray, ...],
    probes: int,
) -> Row:
    share, recall = (round(float(values[searched - 1]), 4) for values in curve)
    row = {"protocol": protocol, "method": f"{name}_cascade", "k": 1, "queries": int(probes)}
    return row | {
        "clusters": clusters,
        "searched": searched,
        "share": share,
        "shortlist_recall": recall,
    }
