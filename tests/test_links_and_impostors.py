import numpy as np
import pytest
from conftest import feature_arrays

from reid_jax import Crops, FeatureSet, Gallery, Search
from reid_jax.matching import links
from reid_jax.matching.calibration import Impostors
from reid_jax.matching.methods import METHODS
from reid_jax.matching.rank import refiner


def test_merged_neighbours_are_those_of_one_search_with_six_at_most_from_a_camera():
    rng = np.random.default_rng(0)
    vectors, camera = rng.normal(size=(90, 8)).astype(np.float32), rng.integers(3, size=90)
    rows = np.arange(90)
    halves = (
        links.find_neighbours(vectors, camera, rows, half, None) for half in np.split(rows, 2)
    )
    for row, (found, similarity) in enumerate(zip(*links.merged(*halves, camera))):
        nearest = [other for other in np.argsort(-vectors @ vectors[row]) if other != row]
        expected = {r for c in range(3) for r in [n for n in nearest if camera[n] == c][:6]}
        assert set(found[np.isfinite(similarity)]) == expected


def test_training_people_whiten_what_varies_within_a_person_and_not_between_people():
    rng, person = np.random.default_rng(0), np.repeat(np.arange(100), 4)
    looks, poses = rng.normal(size=(100, 4))[person], rng.normal(size=(400, 4))
    crops = Crops(np.hstack([looks, poses]), np.full(400, "door"), person.astype(str)).checked()
    space = refiner(METHODS["adaptive_local"], crops).refine(crops).space
    vectors = space(crops.features).reshape(100, 4, -1)
    within, between = vectors.var(1, ddof=1).sum(-1).mean(), vectors.mean(1).var(0).sum()
    assert within < 0.15 * between  # As stored, it is 0.8 times as much.


def test_an_impostor_is_seen_by_every_camera_before_any_repeats():
    train = FeatureSet.from_arrays(feature_arrays(cameras=4, seen=1, crops=3))["train"]
    cameras = Impostors(train).searches(4).camera.reshape(-1, 4)
    assert (np.sort(cameras) == list("0123")).all() and len(np.unique(cameras, axis=0)) > 12


def test_strangers_match_at_the_chosen_rate_through_the_index_too():
    site = FeatureSet.from_arrays(feature_arrays(people=300, seen=1, noise=0.6))
    present, query = site["gallery"].person.astype(int) < 60, site["query"]
    gallery = Gallery(
        site["gallery"][present], held_out=site["train"], false_match_rate=0.2, exact=False
    )
    strangers = query.features[query.person.astype(int) >= 60][:300]
    matched = [Search(gallery, each, "unit_mean").rank(top=1)[0].match for each in strangers]
    assert np.mean(matched) == pytest.approx(0.2, abs=0.08)
