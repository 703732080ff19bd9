import dataclasses
import itertools
import tracemalloc

import numpy as np
import oracles
import pytest
from conftest import feature_arrays

from reid_jax import Crops, FeatureSet, Gallery, Search, UserError, score
from reid_jax.evaluation.contenders import Contender
from reid_jax.matching import links
from reid_jax.matching.fusions import Mean
from reid_jax.matching.methods import METHODS, Method
from reid_jax.matching.rank import Ranker, refiner
from reid_jax.matching.space import Space
from reid_jax.matching.travel import Bonus, TravelTimes

ADAPTIVE = ("adaptive_local", "adaptive", "adaptive_time")


def distances(name, features, views, gallery=None, rows=slice(None)):
    gallery = features["gallery"] if gallery is None else gallery
    ranker = Ranker(METHODS[name], gallery, features["train"])
    return ranker.compare(features["query"], rows)(np.array(views), None)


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


def test_the_local_method_links_no_other_camera():
    features = FeatureSet.from_arrays(feature_arrays(noise=0.4))
    camera = features["gallery"].camera
    for name, crosses in (("adaptive_local", False), ("adaptive", True)):
        near = Ranker(METHODS[name], features["gallery"], features["train"]).refined.neighbours
        assert (
            np.isfinite(near.similarity) & (camera[near.rows] != camera[:, None])
        ).any() == crosses


def test_no_label_or_path_reaches_a_method(monkeypatch):
    seen = []

    class Spy(Mean):
        def __init__(self, gallery):
            super().__init__(gallery)
            seen.append(gallery)

        def compare(self, views, rows):
            seen.append(views)
            return super().compare(views, rows)

    monkeypatch.setitem(METHODS, "mean", Method(Spy))
    arrays = feature_arrays()
    score(arrays | {"gallery_path": arrays["gallery_person"]}, methods=["mean"])
    assert len(seen) > 3 and all(crops.person is None and crops.path is None for crops in seen)


def test_an_unusual_time_costs_a_bounded_amount_and_an_unknown_one_nothing():
    train = FeatureSet.from_arrays(feature_arrays(people=80))["train"]
    travel = TravelTimes.of_people(train, train.person.astype(int))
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


def cmc_of(arrays, *methods, **options):
    rows = score(arrays, ["cmc"], methods, **options)["rows"]
    return np.array([[row["rank1"], row["mAP"]] for row in rows])


def crowd(people, crops, seed=0, width=48):
    """People in look-alike groups, seen with a nuisance of pose in a few directions."""
    rng = np.random.default_rng(seed)
    looks = rng.normal(size=(8, width))[rng.integers(8, size=people)] * 0.6
    looks += rng.normal(size=(people, width))
    poses, arrays = rng.normal(size=(4, width)), {}
    for split, count in (("query", 1500 // people), ("gallery", crops)):
        person = np.repeat(np.arange(people), count)
        noise = (
            rng.normal(size=(len(person), width)) + 0.4 * rng.normal(size=(len(person), 4)) @ poses
        )
        camera = (
            rng.integers(4, size=len(person)) if split == "gallery" else np.full(len(person), 9)
        )
        columns = {"features": looks[person] + 0.8 * noise, "person": person, "camera": camera}
        arrays |= {f"{split}_{name}": column for name, column in columns.items()}
    return arrays


@pytest.mark.parametrize("camera_each", [False, True])
@pytest.mark.parametrize(("people", "crops"), [(10, 1), (50, 1), (250, 1), (50, 2), (20, 8)])
def test_the_default_does_no_harm_on_any_shape_of_gallery(people, crops, camera_each):
    arrays = crowd(people, crops)
    if camera_each:
        arrays["gallery_camera"] = arrays["gallery_person"] + 10
    mean, adaptive = cmc_of(arrays, "mean", "adaptive")
    assert (adaptive > mean - 1).all()


@pytest.mark.parametrize("noise", [0, 0.1])
def test_copies_are_no_evidence_of_partners(noise):
    gallery = FeatureSet.from_arrays(crowd(250, 1))["gallery"][np.repeat(np.arange(250), 3)]
    jitter = noise * np.random.default_rng(0).normal(size=gallery.features.shape)
    refined = Ranker(METHODS["adaptive"], gallery.with_features(gallery.features + jitter)).refined
    assert (refined.evidence[:2] < 0.3).all() and (refined.space.gains > 0.9).all()


def test_crops_without_partners_are_left_nearly_as_they_are():
    gallery = FeatureSet.from_arrays(crowd(50, 1))["gallery"]
    refined = Ranker(METHODS["adaptive"], gallery).refined
    plain = Space.of(gallery.features)(gallery.features)
    assert (refined.vectors * plain).sum(1).min() > 0.99


def test_whitening_and_averaging_each_gain_where_there_are_partners(monkeypatch):
    adaptive = METHODS["adaptive"]
    for name, without in (("whitened", {"rounds": 0}), ("averaged", {"whiten": False})):
        refinement = dataclasses.replace(adaptive.refinement, **without)
        monkeypatch.setitem(METHODS, name, dataclasses.replace(adaptive, refinement=refinement))
    plain, *parts = cmc_of(crowd(100, 12), "unit_mean", "whitened", "averaged")[:, 1]
    assert min(parts) > plain + 3


def test_a_gallery_that_one_person_fills_still_finds_them():
    arrays = crowd(10, 200)
    kept = (arrays["gallery_person"] == 0) | (np.arange(2000) % 200 < 2)
    arrays = {key: value[kept] if "gallery" in key else value for key, value in arrays.items()}
    mean, adaptive = cmc_of(arrays, "mean", "adaptive")
    assert (adaptive > mean - 1).all()


def test_an_offset_or_a_scale_changes_no_figure():
    arrays = feature_arrays()
    expected = cmc_of(arrays, *ADAPTIVE)
    for change in (lambda x: x + np.float32(10_000), lambda x: x * np.float32(1e-4)):
        changed = {k: change(v) if "features" in k else v for k, v in arrays.items()}
        np.testing.assert_allclose(cmc_of(changed, *ADAPTIVE), expected, atol=0.5)


def test_links_equal_a_plain_loop():
    gallery = FeatureSet.from_arrays(feature_arrays(people=12, crops=4, noise=0.6))["gallery"]
    vectors, camera = Space.of(gallery.features)(gallery.features), gallery.camera.astype(int)
    rows = np.arange(len(vectors))
    neighbours = links.find_neighbours(vectors, camera, rows, rows, None)
    novel = links.novelty(vectors, neighbours, 0.7)
    evidence = links.partner_evidence(neighbours, novel, camera, 0.7)
    weights = links.link(neighbours, camera, 0.7, evidence)
    expected = oracles.links(vectors.astype(float), camera, 0.7)
    assert 0.02 < (expected > 0.1).mean() < 0.2
    np.testing.assert_allclose(weights.toarray(), expected, atol=1e-4)


@pytest.mark.parametrize("name", ADAPTIVE)
def test_added_crops_get_the_neighbours_that_a_whole_search_finds(name):
    features = FeatureSet.from_arrays(feature_arrays(people=40, cameras=7, crops=3))
    gallery, refining = features["gallery"], refiner(METHODS[name], features["train"])
    old, rows = np.random.default_rng(0).permutation(len(gallery))[50:], np.arange(len(gallery))
    refined = refining.extend(refining.refine(gallery[old]), gallery, old)
    vectors, bonus = refined.placed(gallery), refined.travel and Bonus(refined.travel, gallery)
    whole = links.find_neighbours(
        vectors, gallery.camera.astype(int), rows, rows, bonus, refining.local
    )
    assert (
        np.isclose(refined.neighbours.similarity[:, :6], whole.similarity[:, :6], atol=1e-5).mean()
        > 0.9999
    )


def test_a_refinement_sees_only_the_drawn_crops_under_single_shot(monkeypatch):
    sizes, refine = [], type(refiner(METHODS["adaptive"], None)).refine
    monkeypatch.setattr(
        "reid_jax.matching.refinement.Refiner.refine",
        lambda self, gallery: sizes.append(len(gallery)) or refine(self, gallery),
    )
    single, adaptive = score(crowd(40, 10), ["single_shot"], ["mean", "adaptive"])["rows"]
    assert sizes == [40] * 20 and adaptive["rank1"] < single["rank1"] + 3


def test_a_query_that_is_also_in_the_gallery_moves_no_other_crop():
    arrays = feature_arrays(people=40, noise=0.6)
    with_copies = arrays | {
        key: np.concatenate([value, arrays[key.replace("gallery", "query")]])
        for key, value in arrays.items()
        if "gallery" in key
    }
    plain, copied = (FeatureSet.from_arrays(each) for each in (arrays, with_copies))
    views, rows = np.arange(20), np.arange(len(plain["gallery"]))
    expected, found = (
        Contender(each, METHODS["adaptive"]).compare()(views, rows)(views[:, None], None)
        for each in (plain, copied)
    )
    np.testing.assert_allclose(found, expected, atol=0.01)
    linked = distances("adaptive", copied, views[:, None], rows=rows)
    assert np.abs(linked - expected).max() > 0.1


def test_a_refinement_pairs_with_another_fusion():
    rows = score(feature_arrays(people=60), ["vsp"], ["score", "adaptive+score", "adaptive"])[
        "summary"
    ]
    plain, paired, adaptive = (row["mAP"] for row in rows)
    assert plain + 1 < paired != adaptive
    with pytest.raises(UserError, match="Unknown refinement"):
        score(feature_arrays(), methods=["mean+max"])


def test_the_results_say_what_a_method_ran_without():
    arrays = feature_arrays()
    assert not score(arrays, ["cmc"], ADAPTIVE)["meta"]["notes"]
    untrained = {key: value for key, value in arrays.items() if "train" not in key}
    note, _ = score(untrained, ["cmc"], ADAPTIVE[:2])["meta"]["notes"]
    assert note.startswith("adaptive_local ran without whitening")


def test_few_wide_crops_take_no_square_of_their_width():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(12, 1, 4096)) + 0.5 * rng.normal(size=(12, 6, 4096))).reshape(
        72, -1
    )
    gallery = Gallery(Crops(vectors.astype("f4"), np.arange(72) % 3))
    Search(gallery, vectors[0]).rank()  # For the imports.
    tracemalloc.start()
    hits = Search(Gallery(gallery.crops), vectors[7]).rank(top=6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {hit.row for hit in hits} == set(range(6, 12)) and peak < 4096**2 * 2
