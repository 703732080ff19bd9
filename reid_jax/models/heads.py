"""Heads, which turn a trunk's pooled output into the feature that is searched."""

from collections.abc import Callable

import flax.linen as nn
from jax import Array

from reid_jax.models.norm import BatchNorm


def dense(pooled: Array, train: bool) -> Array:
    """The fusion paper's 512 units."""
    return nn.Dense(512, name="embedding")(pooled)


def neck(pooled: Array, train: bool) -> Array:
    """The batch-normalisation neck of Luo et al. (arXiv:1903.07071)."""
    return BatchNorm(use_bias=False, name="neck")(pooled, train=train)


def plain(pooled: Array, train: bool) -> Array:
    """As in torchreid's `resnet50`."""
    return pooled


def fc512(pooled: Array, train: bool) -> Array:
    """As in torchreid's `resnet50_fc512`."""
    return nn.relu(BatchNorm(name="fc.1")(nn.Dense(512, name="fc.0")(pooled), train=train))


HEADS: dict[str, Callable[[Array, bool], Array]] = {
    "dense": dense,
    "neck": neck,
    "plain": plain,
    "fc512": fc512,
}
