from itertools import combinations

import numpy as np
import oracles
import pytest
from conftest import feature_arrays, rows_by_key
from hypothesis import given, settings
from hypothesis import strategies as st

from reid_jax import FeatureSet, UserError, score
from reid_jax.evaluation import intervals, scoring
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.matching.methods import METHODS, POOLING


def assert_equals_oracle(arrays, protocol, method, **rules):
    rows = score(arrays, [protocol], [method], **rules)["rows"]
    expected = oracles.rows(arrays, protocol, method, **rules)
    assert {row["k"]: row["queries"] for row in rows} == {k: n for k, (n, _) in expected.items()}
    for row in rows:
        actual = [row[name] for name in oracles.METRICS]
        np.testing.assert_allclose(actual, expected[row["k"]][1], atol=1e-3)


@pytest.mark.parametrize("method", POOLING)
@pytest.mark.parametrize("protocol", ["cmc", "fsp", "vsp"])
def test_each_protocol_and_method_equals_plain_loops(protocol, method):
    assert_equals_oracle(feature_arrays(), protocol, method)


@pytest.mark.parametrize("method", ["single", "max_prob"])
@pytest.mark.parametrize(
    ("protocol", "rules"),
    [
        ("fsp", {"gallery_cameras": 2}),
        ("fsp", {"gallery_cameras": 2, "max_query_cameras": 2, "min_people": 5}),
        ("fsp", {"max_query_cameras": 3}),
        ("fsp", {"gallery_cameras": 2, "any_gallery_camera": True}),
        ("vsp", {"max_query_cameras": 3, "min_people": 8}),
    ],
)
def test_sparse_network_rules_equal_plain_loops(protocol, rules, method):
    assert_equals_oracle(feature_arrays(cameras=5, seen=0.7), protocol, method, **rules)


@settings(max_examples=15)
@given(
    st.integers(0, 10**6),
    st.integers(2, 5),
    st.sampled_from(["cmc", "vsp"]),
    st.sampled_from(POOLING),
)
def test_ragged_galleries_equal_plain_loops(seed, cameras, protocol, method):
    arrays = feature_arrays(seed, people=10, cameras=cameras)
    kept = np.random.default_rng(seed).random(len(arrays["gallery_person"])) < 0.5
    ragged = {key: value[kept] if "gallery" in key else value for key, value in arrays.items()}
    assert_equals_oracle(ragged, protocol, method)


def test_many_small_blocks_give_the_same_rows(monkeypatch):
    monkeypatch.setattr(scoring, "BLOCK", 1)
    monkeypatch.setattr(scoring, "FUSED_BLOCK", 1)
    assert_equals_oracle(feature_arrays(people=50), "vsp", "mean")


def test_a_collapsed_model_is_ranked_by_gallery_row():
    arrays = feature_arrays()
    for split in ("query", "gallery"):
        arrays[f"{split}_features"][:] = 0.3
    assert_equals_oracle(arrays, "cmc", "single")
    assert score(arrays, ["cmc"])["rows"][0]["rank1"] < 10


def tiny(query_people, gallery_people, gallery_camera=2):
    return {
        "query_features": np.zeros((len(query_people), 1)),
        "query_person": query_people,
        "query_camera": [1] * len(query_people),
        "gallery_features": np.arange(len(gallery_people))[:, None],
        "gallery_person": gallery_people,
        "gallery_camera": [gallery_camera] * len(gallery_people),
    }


def test_junk_is_dropped_unmatched_queries_are_counted_and_the_curve_goes_flat():
    results = score(tiny([5, 6], [-1, 0, 5, 7, 8]), ["cmc"])
    assert results["meta"]["skipped_queries"] == 1
    assert results["rows"][0]["queries"] == 1
    assert results["rows"][0]["cmc"] == [0] + [100] * 49


def test_data_with_nothing_to_find_is_refused():
    with pytest.raises(UserError, match="No query's person is in the gallery"):
        score(tiny([1], [2]))
    with pytest.raises(UserError, match="exclude_same_camera"):
        score(tiny([1], [1], gallery_camera=1))
    kept = score(tiny([1], [1], gallery_camera=1), exclude_same_camera=False)
    assert [(row["protocol"], row["rank1"]) for row in kept["rows"]] == [("cmc", 100)]


def test_fsp_on_a_sparse_network_says_what_would_work():
    arrays = feature_arrays(people=30, cameras=15, seen=0.2)
    with pytest.raises(UserError, match=r"max_query_cameras=(\d+)") as refusal:
        score(arrays, ["fsp"])
    cap = int(str(refusal.value).split("max_query_cameras=")[1].split()[0])
    assert max(row["k"] for row in score(arrays, ["fsp"], max_query_cameras=cap)["rows"]) == cap
    assert "FSP was left out" in score(arrays, methods=["mean"])["meta"]["notes"][0]


@pytest.mark.parametrize("protocol", ["fsp", "vsp"])
def test_thirty_dense_cameras_are_refused_until_capped(protocol):
    arrays = feature_arrays(people=3, cameras=30, seen=1, crops=1)
    with pytest.raises(UserError, match="limit"):
        score(arrays, [protocol])
    assert len(score(arrays, [protocol], ["mean"], max_query_cameras=2)["rows"]) == 2


@pytest.mark.parametrize("people", [3, 8, 15])
def test_the_shared_camera_set_is_the_largest(people):
    arrays = feature_arrays(people=40, cameras=7, seen=0.6)
    features = FeatureSet.from_arrays(arrays)

    def crowd(cameras):
        seen = [set(arrays["query_person"][arrays["query_camera"] == int(c)]) for c in cameras]
        return len(set.intersection(*seen))

    found = CameraCoverage.of(features["query"], features["gallery"]).shared_cameras(people)
    assert crowd(found) >= people
    assert all(crowd(more) < people for more in combinations(range(7), len(found) + 1))
    rows = score(arrays, ["fsp"], ["mean"], shared_people=people)["rows"]
    assert rows[-1]["queries"] == crowd(found) * len(found)


def test_gallery_crops_move_to_the_gaps_in_the_queries():
    arrays = feature_arrays()
    kept = np.unique(arrays["query_person"], return_index=True)[1]
    sparse = {key: value[kept] if "query" in key else value for key, value in arrays.items()}
    full, filled = (score(a, ["fsp"], ["mean"], more_views=True)["rows"] for a in (arrays, sparse))
    assert full == score(arrays, ["fsp"], ["mean"])["rows"]
    assert [row["queries"] for row in filled] == [row["queries"] for row in full]
    moved = FeatureSet.from_arrays(sparse).with_more_views(0)
    assert len(moved["query"]) == len(arrays["query_person"])
    assert not np.isin(moved["query"].features[:, 0], moved["gallery"].features[:, 0]).any()


def test_single_shot_matches_its_exact_expectation():
    # The match is second among three people. The first has one crop in two ahead of it.
    arrays = tiny([1], [2, 1, 2, 3, 3])
    row = score(arrays, ["single_shot"])["rows"][0]
    assert row["queries"] == 1 and row["cmc"][1] == 100
    draws = [score(arrays, ["single_shot"], seed=seed)["rows"][0]["rank1"] for seed in range(20)]
    assert np.mean(draws) == pytest.approx(50, abs=7)


def test_the_seed_picks_one_of_several_queries_in_a_camera():
    arrays = tiny([1, 1], [1, 2]) | {"query_features": np.array([[0], [1]])}
    rows = [score(arrays, ["vsp"], ["mean"], seed=seed)["rows"][0] for seed in range(8)]
    assert {(row["queries"], row["rank1"]) for row in rows} == {(1, 0), (1, 100)}


def test_the_interval_matches_the_standard_error_over_people_not_queries():
    means = np.random.default_rng(0).normal(50, 10, (400, 1))
    values = intervals.resampled_means(30 * means, np.full((400, 1), 30))
    low, high = intervals.estimate("x", values)["x_ci"]
    assert high - low == pytest.approx(2 * 1.96 * means.std() / 20, rel=0.08)


def test_gains_are_paired():
    rows = rows_by_key(score(feature_arrays(people=60), ["vsp"], ["mean", "score"])["rows"])
    mean, other = rows["vsp", "mean", 2], rows["vsp", "score", 2]
    assert other["mAP_vs_mean"] == pytest.approx(other["mAP"] - mean["mAP"], abs=1e-3)
    assert 0 < np.ptp(other["mAP_vs_mean_ci"]) < np.ptp(other["mAP_ci"]) / 3


def test_a_person_in_several_splits_is_resampled_once():
    features = FeatureSet.from_arrays(feature_arrays(people=40))
    trials = cmc(CameraCoverage.of(features["query"], features["gallery"]), Rules())
    once = scoring.sum_metrics(trials, Contender(features, METHODS["mean"]).compare())
    turned = scoring.MetricSums(once.names[::-1], once.queries[::-1], once.sums[::-1])
    pooled = scoring.MetricSums.of_splits([once, turned, turned])
    assert pooled.queries.sum() == 3 * once.queries.sum()
    assert intervals.estimates(pooled, [1], {}) == intervals.estimates(once, [1], {})
