"""Poolings, which turn a trunk's last map into one vector for each image."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


@jax.jit  # The ONNX export knows it by this name.
def global_average(maps: Array) -> Array:
    """Return the mean over each map, [batch, 1, 1, channels]."""
    return maps.mean((1, 2), keepdims=True)


class Average(nn.Module):
    def __call__(self, maps: Array) -> Array:
        return global_average(maps.astype(jnp.float32))[:, 0, 0]


class GeM(nn.Module):
    """The generalised mean of Radenović et al. (arXiv:1711.02512), with a learned power."""

    power: float = 3.0  # Before training.

    @nn.compact
    def __call__(self, maps: Array) -> Array:
        power = self.param("p", nn.initializers.constant(self.power), (1,))
        return Average()(jnp.maximum(maps.astype(jnp.float32), 1e-6) ** power) ** (1 / power)


def maximum(maps: Array) -> Array:
    return maps.max((1, 2))


POOLINGS: dict[str, Callable[..., Any]] = {"average": Average, "gem": GeM, "max": maximum}
