import jax
import numpy as np
import pytest

from reid_jax import losses

rng = np.random.default_rng(0)


def softplus(x):
    return np.log1p(np.exp(x))


def test_the_sequence_loss_equals_equations_3_to_6():
    d_pos, d_neg = rng.uniform(0, 4, (2, 4, 5)).astype(np.float32)
    lengths = [5, 3, 2, 1]
    mask = np.arange(5) < np.array(lengths)[:, None]
    d_pos[~mask] = d_neg[~mask] = np.nan  # Padding that leaks must fail loudly.
    expected = np.zeros(4)
    for row, length in enumerate(lengths):
        for t in range(length):
            p, n = d_pos[row], d_neg[row]
            m_loss = max(0, p[t] - p[:t].min()) + max(0, n[:t].max() - n[t]) if t else 0
            expected[row] += (softplus(p[t] - n[t]) + 0.7 * (t + 1) / length * m_loss) / length
    np.testing.assert_allclose(losses.sequence_loss(d_pos, d_neg, mask, 0.7), expected, rtol=1e-5)
    gradients = jax.grad(lambda *d: losses.sequence_loss(*d, mask, 0.7).sum(), (0, 1))(d_pos, d_neg)
    assert np.isfinite(gradients).all() and not np.array(gradients)[:, ~mask].any()


def test_the_negative_is_the_nearest_other_person_at_each_step():
    fused, positives = rng.normal(size=(4, 3, 6)), rng.normal(size=(4, 6))
    person = np.array([0, 1, 0, 2])
    positives[2] = fused[0, 0] + 0.1  # The nearest of all, but of the same person.
    d_pos, d_neg = losses.hard_fusion_distances(fused, positives, person)
    for row, step in np.ndindex(4, 3):
        each = np.linalg.norm(fused[row, step] - positives, axis=1)
        assert d_pos[row, step] == pytest.approx(each[row], rel=1e-5)
        assert d_neg[row, step] == pytest.approx(each[person != person[row]].min(), rel=1e-5)


@pytest.mark.parametrize("margin", [None, 0.3])
def test_batch_hard_triplet_equals_a_plain_loop(margin):
    features, person = rng.normal(size=(9, 4)), np.repeat(np.arange(3), 3)
    for anchor, actual in enumerate(losses.batch_hard_triplet(features, person, margin)):
        each = np.linalg.norm(features[anchor] - features, axis=1)
        gap = each[person == person[anchor]].max() - each[person != person[anchor]].min()
        expected = softplus(gap) if margin is None else max(0, gap + margin)
        assert actual == pytest.approx(expected, abs=1e-5)


def test_identical_embeddings_give_a_finite_loss_and_gradient():
    loss = jax.value_and_grad(
        lambda f: losses.batch_hard_triplet(f, np.arange(4) // 2, None).mean()
    )
    value, gradient = loss(np.ones((4, 3), np.float32))
    assert value == pytest.approx(np.log(2)) and np.isfinite(gradient).all()


def test_the_pair_losses_equal_their_cross_entropies():
    similarity = rng.normal(size=(4, 4))
    same, odds = 1 / (1 + np.exp(-similarity)), np.exp(similarity)
    for i in range(4):
        pairs = (-np.log(same[i, i]) - 2 * np.log(1 - np.delete(same[i], i)).mean()) / 3
        rows = -(np.log(odds[i, i] / odds[i].sum()) + np.log(odds[i, i] / odds[:, i].sum())) / 2
        assert losses.balanced_pair_loss(similarity)[i] == pytest.approx(pairs, rel=1e-5)
        assert losses.row_softmax_loss(similarity)[i] == pytest.approx(rows, rel=1e-5)


def test_near_features_keep_their_small_distances():
    points = rng.normal(0, 0.01, (5, 4)).astype(np.float32)
    expected = np.linalg.norm(points[:2, None] - points[2:], axis=-1)
    np.testing.assert_allclose(losses.pairwise_distances(points[:2], points[2:]), expected, 1e-4)
