"""Losses, as pure functions. Each returns one value per item, and leaves averaging to its task."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def pairwise_distances(anchors: Array, others: Array) -> Array:
    """Return Euclidean distances [..., others] from anchors [..., width] to others [n, width]."""
    products = jnp.matmul(anchors, others.T, precision="highest")
    squared = jnp.sum(anchors**2, -1, keepdims=True) + jnp.sum(others**2, -1) - 2 * products
    # The square root's slope is infinite at 0, which identical embeddings would reach.
    return jnp.sqrt(jnp.maximum(squared, 1e-12))


def batch_hard_triplet(features: Array, person: Array, margin: float | None) -> Array:
    """Return each anchor's triplet loss with its farthest positive and nearest negative.

    Without a margin this is the soft margin of Hermans et al. (arXiv:1703.07737).
    """
    distances = pairwise_distances(features, features)
    same = person[:, None] == person
    gap = jnp.where(same, distances, 0).max(1) - jnp.where(same, jnp.inf, distances).min(1)
    return jax.nn.softplus(gap) if margin is None else jax.nn.relu(gap + margin)


def contrastive(logits: Array, positive: Array, compared: Array) -> Array:
    """Return each row's cross-entropy against an even target over its positives.

    All three are [batch, proxies]. The softmax spans those `compared`, which include the positives.
    With a proxy for each person and camera, it is the loss of Wang et al. (arXiv:2012.10674).
    """
    total = jax.nn.logsumexp(logits, axis=1, where=compared)
    return total - logits.mean(1, where=positive)


def hard_fusion_distances(fused: Array, positives: Array, person: Array) -> tuple[Array, Array]:
    """Return each step's distance to its own positive, and to the nearest of another person.

    `fused` is [batch, steps, width], `positives` [batch, width]; both results are [batch, steps].
    """
    distances = pairwise_distances(fused, positives)
    own = jnp.eye(len(person), dtype=bool)[:, None]
    same = (person[:, None] == person)[:, None]
    return jnp.where(own, distances, 0).sum(-1), jnp.where(same, jnp.inf, distances).min(-1)


def soft_margin_triplet(d_pos: Array, d_neg: Array, mask: Array) -> Array:
    """Return the fusion paper's equation 3 for each [batch, step], and 0 on padding."""
    # Masking only afterwards would let a NaN in the padding reach the gradient.
    gap = jnp.where(mask, d_pos - d_neg, 0)
    return jnp.where(mask, jax.nn.softplus(gap), 0)


def monotonicity(d_pos: Array, d_neg: Array, mask: Array) -> Array:
    """Return the m-loss (equation 4) for each [batch, step], and 0 on the padding at the end.

    It is how far a step falls behind the best step so far, on either side.
    """
    d_pos, d_neg = jnp.where(mask, d_pos, 0), jnp.where(mask, d_neg, 0)
    behind = (d_pos - lax.cummin(d_pos, axis=1)) + (lax.cummax(d_neg, axis=1) - d_neg)
    return jnp.where(mask, behind, 0)


def sequence_loss(d_pos: Array, d_neg: Array, mask: Array, m_weight: Array | float) -> Array:
    """Return equation 6 for each sequence, averaged over its own steps."""
    length = mask.sum(1, keepdims=True)
    ramp = jnp.arange(1, mask.shape[1] + 1) / length
    steps = soft_margin_triplet(d_pos, d_neg, mask)
    steps += m_weight * ramp * monotonicity(d_pos, d_neg, mask)
    return (steps / length).sum(1)


def balanced_pair_loss(similarity: Array) -> Array:
    """Return each row's two-class cross-entropy, with negatives weighing twice the positive.

    `similarity` [n, n] is the difference of the two logits, with the positives on its diagonal.
    """
    negatives = jnp.where(jnp.eye(len(similarity), dtype=bool), 0, jax.nn.softplus(similarity))
    negative = negatives.sum(1) / (len(similarity) - 1)
    return (jax.nn.softplus(-similarity.diagonal()) + 2 * negative) / 3


def row_softmax_loss(similarity: Array) -> Array:
    """Return the cross-entropy of picking each diagonal entry from its row, and from its column."""
    rows, columns = (jax.nn.logsumexp(similarity, axis) for axis in (1, 0))
    return (rows + columns) / 2 - similarity.diagonal()
