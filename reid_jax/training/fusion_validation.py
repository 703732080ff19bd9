"""Holds training people out from a GRU, and scores it on them while it trains."""

import numpy as np

from reid_jax.data.records import MIN_HELD_OUT_PEOPLE
from reid_jax.data.samplers import CameraSequences
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Probes, Trials
from reid_jax.evaluation.scoring import MEASURES, by_ranker, sum_metrics
from reid_jax.features import Crops
from reid_jax.labels import codes
from reid_jax.matching.methods import Method
from reid_jax.matching.rank import Ranker

HELD_OUT_SHARE, MAX_HELD_OUT_PEOPLE = 0.15, 200
SEARCHES_PER_PERSON = 12
TOO_FEW = (
    f"The GRUs are untrained, and rank as unit_mean does: fewer than {2 * MIN_HELD_OUT_PEOPLE} "
    "training people are seen by two cameras, which is too few to hold some out. Add people, or "
    "train the paper's GRU with --config.fusion.residual=false."
)


def split_people(train: Crops, unseen: Crops | None) -> tuple[Crops, Crops | None]:
    """Return the crops to train on, and those to validate on if there are people enough.

    People whom the backbone never saw are the better judges. They also calibrate "no match", so
    they are never trained on.
    """
    if unseen and len(people := _across_cameras(unseen)) >= MIN_HELD_OUT_PEOPLE:
        return train, unseen[np.isin(unseen.people, people[:MAX_HELD_OUT_PEOPLE])]
    people = _across_cameras(train)
    if len(people) < 2 * MIN_HELD_OUT_PEOPLE:
        return train, None
    count = np.clip(int(HELD_OUT_SHARE * len(people)), MIN_HELD_OUT_PEOPLE, MAX_HELD_OUT_PEOPLE)
    held_out = np.isin(train.people, people[:count])
    return train[~held_out], train[held_out]


def _across_cameras(crops: Crops) -> np.ndarray:
    """Return the people whom several cameras saw, shuffled alike for every GRU of a sweep."""
    sightings = np.unique(np.stack([crops.people, crops.camera]), axis=1)
    people, cameras = np.unique(sightings[0], return_counts=True)
    return np.random.default_rng(0).permutation(people[cameras > 1])


class FusionValidation:
    """As under FSP, views from some of a person's cameras search the crops of one other camera."""

    def __init__(self, crops: Crops) -> None:
        self.crops, coverage = crops, CameraCoverage.of(crops, crops)
        camera, searches = codes(crops.camera), SEARCHES_PER_PERSON * coverage.people
        drawn = CameraSequences(codes(crops.people), camera, searches, seed=0)(0)
        searched, views = camera[drawn["rows"][:, 0]], drawn["rows"][:, 1:]
        lengths = np.random.default_rng(0).integers(drawn["mask"].sum(1, keepdims=True)) + 1
        views = np.where(np.arange(views.shape[1]) < lengths, views, -1)
        probes = []
        for each in np.unique(searched):
            own, rows = views[searched == each], np.flatnonzero(camera == each)
            probes.append(Probes(coverage.cameras[each], rows, own, np.ones(len(own))))
        self._trials = Trials("fsp", coverage, probes)

    def mean_ap(self, method: Method) -> float:
        totals = sum_metrics(self._trials, by_ranker(Ranker(method, self.crops), self.crops))
        return float(totals.sums[..., MEASURES.index("mAP")].sum() / totals.queries.sum())
