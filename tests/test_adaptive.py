import itertools

import numpy as np
import pytest
from conftest import feature_arrays

from reid_jax import Crops, FeatureSet, UserError, score
from reid_jax.matching.methods import METHODS
from reid_jax.matching.travel import TravelTimes

ADAPTIVE = ("adaptive_local", "adaptive", "adaptive_time")


def distances(name, features, views, gallery=None, rows=slice(None)):
    gallery = features["gallery"] if gallery is None else gallery
    matcher = METHODS[name](gallery.anonymous(), features["train"])
    return matcher.compare(features["query"].anonymous(), rows)(np.array(views), None)


def test_each_kind_of_evidence_helps():
    arrays = feature_arrays(people=120, crops=4, noise=0.8)
    summary = score(arrays, ["fsp"], ["unit_mean", *ADAPTIVE])["summary"]
    gains = {row["method"]: row["mAP_vs_unit_mean_ci"] for row in summary[1:]}
    assert gains["adaptive"][0] > 0
    assert gains["adaptive_time"][0] > gains["adaptive"][1]


def test_renaming_people_and_shuffling_the_gallery_change_no_figure():
    arrays = feature_arrays()
    rng = np.random.default_rng(1)
    order, names = rng.permutation(len(arrays["gallery_person"])), rng.permutation(1000)
    changed = {key: value[order] if "gallery" in key else value for key, value in arrays.items()}
    changed |= {key: names[changed[key]] for key in ("query_person", "gallery_person")}
    assert score(changed, methods=ADAPTIVE)["rows"] == score(arrays, methods=ADAPTIVE)["rows"]


@pytest.mark.parametrize("name", ADAPTIVE)
def test_neither_view_order_nor_other_queries_move_a_ranking(name):
    features = FeatureSet.from_arrays(feature_arrays())
    orders = np.argsort(distances(name, features, list(itertools.permutations(range(4)))))
    alone = FeatureSet({**features.splits, "query": features["query"][:4]})
    assert (orders == np.argsort(distances(name, alone, [[0, 1, 2, 3]]))).all()


def test_the_local_method_uses_no_other_camera():
    features = FeatureSet.from_arrays(feature_arrays())
    rows = np.flatnonzero(features["gallery"].camera == "1")
    for name, same in (("adaptive_local", True), ("adaptive", False)):
        among_all = distances(name, features, [[0, 1]], rows=rows)
        alone = distances(name, features, [[0, 1]], features["gallery"][rows])
        assert np.allclose(among_all, alone, atol=1e-5) == same


def test_no_label_or_path_reaches_a_method(monkeypatch):
    seen = []

    class Spy(METHODS["mean"]):
        def __init__(self, gallery, train):
            super().__init__(gallery)
            seen.append(gallery)

        def compare(self, views, rows):
            seen.append(views)
            return super().compare(views, rows)

    monkeypatch.setitem(METHODS, "mean", Spy)
    arrays = feature_arrays()
    score(arrays | {"gallery_path": arrays["gallery_person"]}, methods=["mean"])
    assert len(seen) > 3 and all(crops.person is None and crops.path is None for crops in seen)


def test_an_unusual_time_costs_a_bounded_amount_and_an_unknown_one_nothing():
    travel = TravelTimes(FeatureSet.from_arrays(feature_arrays(people=80))["train"])
    usual, unusual, unknown = travel.evidence("0", "1", np.array([60, 1e6, np.nan]))
    assert usual > 2 and np.log(0.1) <= unusual < 0 and unknown == 0
    assert travel.evidence("1", "0", np.array([-60.0])) > 2
    assert travel.evidence("0", "elsewhere", np.array([60.0])) == 0


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("vectors", [np.ones((1, 16)), np.zeros((4, 16)), np.ones((30, 16))])
def test_degenerate_galleries_give_finite_distances(name, vectors):
    cameras = (np.arange(len(vectors)) % 2).astype(str)
    gallery = Crops(vectors, cameras, time=np.full(len(vectors), np.nan))
    assert np.isfinite(
        distances(name, FeatureSet.from_arrays(feature_arrays()), [[0]], gallery)
    ).all()


def test_travel_times_need_times():
    arrays = {key: value for key, value in feature_arrays().items() if "time" not in key}
    with pytest.raises(UserError, match="times"):
        score(arrays, methods=["adaptive_time"])
