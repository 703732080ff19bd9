"""Heads, which turn a trunk's pooled output into the feature that is searched.

One that returns the feature alone is trained through a linear classifier. One that returns logits
too is its own classifier, and sees each image's class in training.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from reid_jax.models.norm import BatchNorm

Margin = Callable[[Array], tuple[Array, Array]]  # Cosines to logits: if right, and if wrong.


def dense(pooled: Array, width: int) -> Array:
    """The fusion paper's linear layer."""
    return nn.Dense(width, name="embedding")(pooled)


def neck(pooled: Array, train: bool) -> Array:
    """The batch-normalisation neck of Luo et al. (arXiv:1903.07071)."""
    return BatchNorm(use_bias=False, name="neck")(pooled, train=train)


def bn(pooled: Array, train: bool) -> Array:
    """The neck with a bias, which other tools' checkpoints hold."""
    return BatchNorm(name="neck")(pooled, train=train)


def plain(pooled: Array) -> Array:
    """As in torchreid's `resnet50`."""
    return pooled


def fc_bn(pooled: Array, width: int, train: bool) -> Array:
    """As in layumi's baseline."""
    return BatchNorm(name="fc.1")(nn.Dense(width, name="fc.0")(pooled), train=train)


def fc512(pooled: Array, width: int, train: bool) -> Array:
    """As in torchreid's OSNet and `resnet50_fc512`."""
    return nn.relu(fc_bn(pooled, width, train))


def cosface(
    pooled: Array, train: bool, person: Any, classes: int, scale: float = 30, margin: float = 0.25
) -> Any:
    """The neck, with the margin off the right class's cosine (Wang et al., arXiv:1801.09414)."""
    return _classified(neck(pooled, train), person, classes, scale, lambda cos: (cos - margin, cos))


def arcface(
    pooled: Array, train: bool, person: Any, classes: int, scale: float = 30, margin: float = 0.25
) -> Any:
    """The neck, with the margin on the right class's angle (Deng et al., arXiv:1801.07698)."""

    def logits(cos: Array) -> tuple[Array, Array]:
        # The arc cosine's slope is infinite at both ends.
        return jnp.cos(jnp.arccos(jnp.clip(cos, -1 + 1e-6, 1 - 1e-6)) + margin), cos

    return _classified(neck(pooled, train), person, classes, scale, logits)


def circle(
    pooled: Array, train: bool, person: Any, classes: int, scale: float = 64, margin: float = 0.35
) -> Any:
    """The neck, with each cosine weighed by how far it has to go (Sun et al., arXiv:2002.10857)."""

    def logits(cos: Array) -> tuple[Array, Array]:
        fixed = jax.lax.stop_gradient(cos)
        return (
            nn.relu(1 + margin - fixed) * (cos - 1 + margin),
            nn.relu(fixed + margin) * (cos - margin),
        )

    return _classified(neck(pooled, train), person, classes, scale, logits)


class Cosines(nn.Module):
    """The cosine between each feature and each class's weights, [batch, classes]."""

    classes: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        shape = features.shape[-1], self.classes
        kernel = self.param("kernel", nn.initializers.normal(0.01), shape)
        return unit_length(features) @ unit_length(kernel.T).T


def unit_length(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-12)


def _classified(feature: Array, person: Any, classes: int, scale: float, margin: Margin) -> Any:
    if not classes:
        return feature
    right, wrong = margin(Cosines(classes, name="classifier")(feature))
    return feature, scale * jnp.where(person[:, None] == jnp.arange(classes), right, wrong)


HEADS: dict[str, Callable[..., Any]] = {
    head.__name__: head for head in (neck, bn, dense, plain, fc_bn, fc512, cosface, arcface, circle)
}
