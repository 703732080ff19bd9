"""Centring by camera, and travel times that are learned with no label."""

import dataclasses

import numpy as np
import pytest
from conftest import feature_arrays

from reid_jax import Crops, FeatureSet, Gallery, Search, StoredGallery, score
from reid_jax.matching.centring import Centring
from reid_jax.matching.refinement import Refiner
from reid_jax.matching.travel import TravelTimes

SHIFTS = np.array([0, 977.3, -86_400, 12.5])


def site(people=120, train=False, **options):
    arrays = feature_arrays(people=people, **options)
    return {key: value for key, value in arrays.items() if train or "train" not in key}


def retimed(arrays, change):
    return arrays | {
        f"{split}_time": change(arrays[f"{split}_time"], arrays[f"{split}_camera"])
        for split in ("query", "gallery")
    }


def shifted(time, camera):
    return time + SHIFTS[camera]


def shuffled(time, camera):
    return np.random.default_rng(0).permutation(time)


def mean_ap(arrays, method="adaptive_time"):
    return score(arrays, ["cmc"], [method])["rows"][0]["mAP"]


def tinted(arrays, strength):
    """Give each camera a cast of its own."""
    casts = strength * np.random.default_rng(1).normal(size=(4, arrays["query_features"].shape[1]))
    return arrays | {
        f"{split}_features": arrays[f"{split}_features"] + casts[arrays[f"{split}_camera"]]
        for split in ("query", "gallery")
    }


@pytest.mark.parametrize("strength", [0.5, 3])
def test_a_cameras_cast_is_taken_off(strength):
    arrays = site(width=32, noise=0.7)
    cast = tinted(arrays, strength)
    assert mean_ap(cast, "mean") < mean_ap(arrays, "mean") - 3
    assert mean_ap(cast, "adaptive") > mean_ap(arrays, "adaptive") - 1.5


def test_a_query_of_an_unknown_camera_loses_the_cast_of_the_one_it_looks_like():
    features = FeatureSet.from_arrays(tinted(site(width=32, noise=0.7), 2))
    centring, query = Centring.of(features["gallery"]), features["query"]
    guessed = centring(Crops(query.features, np.full(len(query), "")))
    assert np.abs(centring(query) - query.features).mean() > 1
    assert np.abs(guessed - centring(query)).mean() < 0.02


@pytest.mark.parametrize(("people", "crops"), [(6, 200), (40, 20), (100, 2)])
def test_a_persons_folder_is_not_taken_for_a_camera(people, crops):
    gallery = FeatureSet.from_arrays(site(people, crops=crops, cameras=1, seen=1))["gallery"]
    assert not Centring.of(dataclasses.replace(gallery, camera=gallery.person)).offsets.any()


def test_a_camera_that_few_passed_keeps_their_looks():
    gallery = FeatureSet.from_arrays(tinted(site(crops=8, width=32, noise=0.3), 1))["gallery"]
    offsets = Centring.of(
        gallery[(gallery.camera != "3") | (gallery.person.astype(int) < 4)]
    ).offsets
    assert offsets[:3].any(1).all() and not offsets[3].any()


def test_times_help_with_no_training_people():
    assert mean_ap(site()) > mean_ap(site(), "adaptive") + 20


@pytest.mark.parametrize("train", [False, True])
def test_shifted_clocks_cost_nothing(train):
    assert mean_ap(retimed(site(train=train), shifted)) == pytest.approx(
        mean_ap(site()), abs=1 if train else 1e-6
    )


@pytest.mark.parametrize("train", [False, True])
def test_shuffled_times_are_found_out(train):
    arrays = retimed(site(train=train, noise=0.6), shuffled)
    results = score(arrays, ["cmc"], ["adaptive", "adaptive_time"])
    assert results["rows"][0]["mAP"] == results["rows"][1]["mAP"]
    assert results["meta"]["notes"][0].startswith("adaptive_time ran without travel times, as")
    features = FeatureSet.from_arrays(arrays)
    gallery = Gallery(features["gallery"], train=features.training(held_out=False))
    search = Search(gallery, features["query"][:1])
    assert search.method == "adaptive" and "not proved useful" in search.notes()[0]


def test_one_camera_with_shuffled_times_is_left_out():
    arrays = retimed(site(), lambda time, camera: np.where(camera == 2, shuffled(time, 0), time))
    (note,) = score(arrays, ["cmc"], ["adaptive_time"])["meta"]["notes"]
    assert note.startswith("adaptive_time ran without travel times for camera 2,")


def test_a_watch_list_takes_the_training_peoples_times_but_not_by_default():
    features = FeatureSet.from_arrays(site(train=True))
    watch_list = features["gallery"][np.unique(features["gallery"].person, return_index=True)[1]]
    gallery = Gallery(watch_list, train=features["train"])
    assert gallery.rankers.ranker("adaptive_time").travel.cameras == set("0123")
    assert Search(gallery, features["query"][:1]).method == "adaptive"


def test_the_default_takes_times_where_the_query_has_one():
    features = FeatureSet.from_arrays(site())
    gallery, query = Gallery(features["gallery"]), features["query"][:1]
    assert Search(gallery, query).method == "adaptive_time" and not Search(gallery, query).notes()
    assert Search(gallery, query.features, query_time=query.time[0]).method == "adaptive_time"
    assert Search(gallery, query.features, query_camera="1").method == "adaptive"


def test_a_tile_of_evidence_equals_looking_up_each_gap():
    train = FeatureSet.from_arrays(site(train=True))["train"]
    table = TravelTimes.of_people(train, train.person.astype(int)).tables["0", "1"]
    leaving, arriving = (np.r_[train.time[train.camera == c], np.nan] for c in "01")
    expected = table(np.sort(arriving) - leaving[:, None])
    assert (expected > 1).any() and (table.between(leaving, np.sort(arriving)) == expected).all()


def test_a_stored_gallery_keeps_what_it_learned_and_opens_an_earlier_index(tmp_path, monkeypatch):
    np.savez(tmp_path / "site.npz", **site())
    features, stored = FeatureSet.from_arrays(site()), StoredGallery(tmp_path / "site")
    stored.add(tmp_path / "site.npz")
    next(stored.folder.glob("index-*")).rename(stored.folder / "index-1-earlier")
    stored.open()
    assert not (stored.folder / "index-1-earlier").exists()
    expected = Search(Gallery(features["gallery"]), features["query"][:1]).rank()
    monkeypatch.setattr(Refiner, "refine", None)
    search = Search(stored.open(), features["query"][:1])
    assert search.method == "adaptive_time"
    assert [hit.id for hit in search.rank()] == [hit.id for hit in expected]
