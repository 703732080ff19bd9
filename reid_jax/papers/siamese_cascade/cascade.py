"""The two-level cascade on a data set's subjects: a shortlist, and then the Siamese network."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from reid_jax.data.dataset import Dataset
from reid_jax.errors import UserError
from reid_jax.evaluation import intervals, results
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.evaluation.results import Row
from reid_jax.evaluation.scoring import MetricSums, by_distances, sum_metrics
from reid_jax.experiments.config import CascadeSettings
from reid_jax.features import FeatureSet, unit_length
from reid_jax.labels import codes
from reid_jax.models.siamese import SIZE
from reid_jax.papers.siamese_cascade.recall import Descriptors, recall_rows
from reid_jax.papers.siamese_cascade.scorer import Siamese
from reid_jax.papers.siamese_cascade.shortlist import Shortlist, elbow_curve, knee
from reid_jax.papers.siamese_cascade.subjects import Subjects, probe_rows

TIMED_PROBES = 20
NAMES_SHOWN = 5

FirstLevel = Callable[[np.ndarray], np.ndarray]  # From probes to bool [probes, gallery].


class Ranked(NamedTuple):
    rows: list[Row]  # One for each first level.
    answers: list[Row]  # Each probe's names, by the chosen colour shortlist.
    rank1: dict[str, np.ndarray]  # Of each method's first row: as measured, then resampled.


class Cascade:
    def __init__(self, dataset: Dataset, settings: CascadeSettings, seed: int) -> None:
        self.settings, self.seed, self.split = settings, seed, dataset.records.split
        person, is_test = dataset.records.person, self.split != "train"
        # As in the paper, a small data set's whole crowd is the gallery.
        present = (is_test | dataset.seeded_split) & dataset.identified()
        is_probe = probe_rows(dataset, settings.split, seed)
        if not np.isin(person[present & is_probe & is_test], person[present & ~is_probe]).any():
            raise UserError("No test person is on both sides of the cascade's split. Add one.")
        self.gallery = Subjects.of(dataset, present & ~is_probe, SIZE)
        self.probes = Subjects.of(dataset, present & is_probe, SIZE)
        self.truth = codes(self.probes.person, self.gallery.person)
        # Only people whom the network never trained on count toward its accuracy.
        self.unseen = np.flatnonzero([is_test[rows[0]] for rows in self.probes.rows])
        coverage = CameraCoverage.of(
            self.probes.seen_by("exit")[self.unseen], self.gallery.seen_by("entry")
        )
        self.trials = cmc(coverage, Rules())

        self.methods = {"colour_cascade": Descriptors(self.probes.colour, self.gallery.colour)}
        self.elbow = elbow_curve(self.gallery.colour, seed)
        subjects = len(self.gallery.person)
        chosen = min(settings.clusters or knee(*self.elbow), subjects)
        self.clusters = [chosen, *(k for k in settings.sweep if chosen != k <= subjects)]

    def add_features(self, features: FeatureSet) -> None:
        vectors = np.empty((len(self.split), features["gallery"].features.shape[1]), np.float32)
        for name, crops in features.splits.items():
            vectors[self.split == name] = unit_length(crops.features)

        def means(subjects: Subjects) -> np.ndarray:
            return unit_length(np.array([vectors[rows].mean(0) for rows in subjects.rows]))

        self.methods["feature_cascade"] = Descriptors(means(self.probes), means(self.gallery))

    def colour_recall_rows(self) -> list[Row]:
        """Colour needs no training, so every subject can probe, and from either side."""
        rows: list[Row] = []
        sides = {"as split": (self.probes, self.gallery), "swapped": (self.gallery, self.probes)}
        for name, (probes, gallery) in sides.items():
            label = {"protocol": "subject_shortlist", "method": "colour_cascade", "sides": name}
            colours = Descriptors(probes.colour, gallery.colour)
            matches = [row[row >= 0] for row in codes(probes.person, gallery.person)[:, None]]
            for clusters in self.clusters:
                own = recall_rows(colours, matches, clusters, [1, 2, 10, 50], self.seed)
                rows += [label | row for row in own]
        return rows

    def rank(self, siamese: Siamese) -> Ranked:
        maps = siamese.encode(self.gallery.silhouette)
        distances = -siamese.similarity(siamese.encode(self.probes.silhouette[self.unseen]), maps)
        levels = list(self._first_levels())
        rows, rank1 = [], dict[str, np.ndarray]()
        for label, level in levels:
            kept = level(self.unseen)
            # A true match outside the shortlist is a miss at every rank.
            compare = by_distances(np.where(kept, distances, np.inf).__getitem__)
            scores = sum_metrics(self.trials, compare)
            rows.append(label | self._accuracy(scores, kept) | self._time(siamese, maps, level))
            rank1.setdefault(label["method"], intervals.resampled(scores, "rank1", [1]))
        kept = levels[1][1](self.unseen)
        # The shortlist comes first. The rest follow, so that a miss can still be found by eye.
        names = self.gallery.person[np.lexsort((distances, ~kept))[:, :NAMES_SHOWN]]
        columns = self.probes.person[self.unseen].tolist(), kept.sum(1).tolist(), names.tolist()
        answers = [dict(zip(("probe", "shortlisted", "ranked"), each)) for each in zip(*columns)]
        return Ranked(rows, answers, rank1)

    def _first_levels(self) -> Iterator[tuple[Row, FirstLevel]]:
        """Yield no shortlist at all, and then each shortlist, the chosen colour one first."""
        subjects, protocol = len(self.gallery.person), {"protocol": self.settings.split}
        yield (
            protocol | {"method": "siamese"},
            lambda probes: np.ones((len(probes), subjects), bool),
        )
        for method, descriptors in self.methods.items():
            for clusters in self.clusters:
                shortlist = Shortlist(descriptors.gallery, clusters, self.seed)
                for searched in self.settings.searched:
                    label = {
                        **protocol,
                        "method": method,
                        "clusters": clusters,
                        "searched": searched,
                    }
                    yield label, _first_level(shortlist, descriptors.probes, searched)

    def _accuracy(self, scores: MetricSums, kept: np.ndarray) -> Row:
        truth = self.truth[self.unseen]
        return {
            **results.row(scores, 1),
            "shortlist_recall": round(100 * kept[truth >= 0, truth[truth >= 0]].mean(), 4),
            "shortlist_size": round(kept.sum(1).mean(), 2),
        }

    def _time(self, siamese: Siamese, maps: np.ndarray, level: FirstLevel) -> Row:
        """Time the way from a probe's silhouette and descriptor to its scores."""
        seconds = []
        for probe in self.unseen[:TIMED_PROBES, None]:
            start = time.perf_counter()
            siamese.similarity(siamese.encode(self.probes.silhouette[probe]), maps[level(probe)[0]])
            seconds.append(time.perf_counter() - start)
        return {"ms_per_query": round(1000 * np.median(seconds), 2)}


def _first_level(shortlist: Shortlist, descriptors: np.ndarray, searched: int) -> FirstLevel:
    return lambda probes: shortlist(descriptors[probes], searched)
