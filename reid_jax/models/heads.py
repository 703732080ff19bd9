"""Heads, which turn a trunk's pooled output into the feature that is searched.

Each takes the pooled output, the width of its linear layer if it has one, and the `train` flag.
"""

from collections.abc import Callable

import flax.linen as nn
from jax import Array

from reid_jax.models.norm import BatchNorm


def dense(pooled: Array, width: int, train: bool) -> Array:
    """The fusion paper's linear layer."""
    return nn.Dense(width, name="embedding")(pooled)


def neck(pooled: Array, width: int, train: bool) -> Array:
    """The batch-normalisation neck of Luo et al. (arXiv:1903.07071)."""
    return BatchNorm(use_bias=False, name="neck")(pooled, train=train)


def bn(pooled: Array, width: int, train: bool) -> Array:
    """The neck with a bias, which other tools' checkpoints hold."""
    return BatchNorm(name="neck")(pooled, train=train)


def plain(pooled: Array, width: int, train: bool) -> Array:
    """As in torchreid's `resnet50`."""
    return pooled


def fc_bn(pooled: Array, width: int, train: bool) -> Array:
    """As in layumi's baseline."""
    return BatchNorm(name="fc.1")(nn.Dense(width, name="fc.0")(pooled), train=train)


def fc512(pooled: Array, width: int, train: bool) -> Array:
    """As in torchreid's OSNet and `resnet50_fc512`."""
    return nn.relu(fc_bn(pooled, width, train))


HEADS: dict[str, Callable[[Array, int, bool], Array]] = {
    "dense": dense,
    "neck": neck,
    "bn": bn,
    "plain": plain,
    "fc_bn": fc_bn,
    "fc512": fc512,
}
