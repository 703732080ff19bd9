"""Heads, which turn a trunk's pooled output into the feature that is searched."""

from collections.abc import Callable

import flax.linen as nn
from jax import Array

from reid_jax.models.norm import batch_norm


def dense(pooled: Array, train: bool) -> Array:
    """The fusion paper's 512 units."""
    return nn.Dense(512, name="embedding")(pooled)


def neck(pooled: Array, train: bool) -> Array:
    """The batch-normalisation neck of Luo et al. (arXiv:1903.07071)."""
    return batch_norm(pooled, "neck", train=train, use_bias=False)


def plain(pooled: Array, train: bool) -> Array:
    """As in torchreid's `resnet50`."""
    return pooled


def fc512(pooled: Array, train: bool) -> Array:
    """As in torchreid's `resnet50_fc512`."""
    return nn.relu(batch_norm(nn.Dense(512, name="fc.0")(pooled), "fc.1", train=train))


HEADS: dict[str, Callable[[Array, bool], Array]] = {
    "dense": dense,
    "neck": neck,
    "plain": plain,
    "fc512": fc512,
}
