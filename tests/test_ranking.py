import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_jax.evaluation.metrics import DistanceBlock, list_metrics, match_ranks
from reid_jax.matching.distances import Euclidean, nearest
from reid_jax.matching.rerank import Reranker

seeds = st.integers(0, 2**32 - 1)


def metrics(distances, matches):
    return list_metrics(
        match_ranks(DistanceBlock(np.array([distances], float), np.array([matches])))
    )[0]


def test_worked_examples_of_both_average_precisions():
    assert metrics([1, 2, 3], [1]) == pytest.approx([2, 0.5, 0.25, 0.5])
    assert metrics([1, 2, 3], [0, 2]) == pytest.approx([1, 0.8333, 0.7917, 0.6667], abs=1e-4)


def test_a_match_that_is_never_shown_is_a_miss():
    assert metrics([1, np.inf, np.inf], [1]).tolist() == [np.inf, 0, 0, 0]


@given(seeds, st.integers(1, 60), st.sampled_from([1, 3, 1000]))
def test_counting_equals_a_stable_sort_even_with_ties(seed, size, levels):
    rng = np.random.default_rng(seed)
    distances = rng.integers(levels, size=(5, size)).astype(np.float32)
    right, listed = rng.random((5, size)) < 0.2, rng.random((5, size)) < 0.8
    right[np.arange(5), rng.integers(size, size=5)] = True
    listed |= right
    matches = np.where(right, np.arange(size), -1)
    actual = list_metrics(match_ranks(DistanceBlock(distances, matches, listed)))
    for row, kept in enumerate(listed):
        expected = oracles.list_metrics(distances[row, kept], right[row, kept])
        np.testing.assert_allclose(100 * actual[row, 1:], expected[3:])
        assert 100 * (actual[row, 0] == 1) == expected[0]


@given(seeds, st.integers(1, 900), st.integers(1, 30), st.sampled_from([2, 10**6]))
def test_nearest_equals_a_stable_sort(seed, size, count, levels):
    distances = np.random.default_rng(seed).integers(levels, size=(4, size)).astype(np.float32)
    expected = np.argsort(distances, axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(nearest(distances, count), expected)


@pytest.mark.parametrize(("offset", "dtype"), [(0, "f4"), (1e4, "f4"), (1e9, "f8")])
def test_distances_keep_their_digits_far_from_the_origin(offset, dtype):
    query, gallery = (np.random.default_rng(0).normal(size=(2, 50, 8)) + offset).astype(dtype)
    expected = oracles.distances(query.astype(float), gallery.astype(float))
    np.testing.assert_allclose(Euclidean(gallery)(query), expected, atol=1e-4)


def test_exact_ties_stay_exact():
    gallery = np.array([[1001.0], [999.0], [1004.0], [1007.0], [1007.0], [1013.0], [1013.0]], "f4")
    assert Euclidean(gallery)(np.array([[1000.0]], "f4")).tolist() == [[1, 1, 4, 7, 7, 13, 13]]


@pytest.mark.parametrize("size", [4, 150])
def test_sparse_reranking_equals_the_dense_method(size):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(12, 8))[rng.integers(12, size=size + 10)]
    points = (points + 0.6 * rng.normal(size=points.shape)).astype(np.float32)
    actual = Reranker(points[:10], points[10:])(np.arange(10))
    np.testing.assert_allclose(actual, oracles.rerank(points[:10], points[10:]), atol=1e-5)
