"""The fusion paper's GRU over the running mean of a person's views."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax, random


class OnlineState(NamedTuple):
    hidden: Array  # The fused feature so far.
    total: Array  # The sum of the embedded views.
    views: Array

    @classmethod
    def start(cls, batch: int, width: int) -> "OnlineState":
        zeros = jnp.zeros((batch, width))
        return cls(zeros, zeros, jnp.zeros(()))


def _orthogonal_gates(key: Array, shape: tuple[int, int], dtype: jnp.dtype = jnp.float32) -> Array:
    width = shape[0]
    keys = random.split(key, shape[1] // width)
    return jnp.hstack([nn.initializers.orthogonal()(key, (width, width), dtype) for key in keys])


class GruFusion(nn.Module):
    width: int = 512

    def setup(self) -> None:
        self.embedding = nn.Dense(self.width, kernel_init=nn.initializers.orthogonal())
        self.from_input = nn.Dense(3 * self.width, kernel_init=_orthogonal_gates)
        self.to_gates = self.param("to_gates", _orthogonal_gates, (self.width, 2 * self.width))
        self.to_candidate = self.param("to_candidate", _orthogonal_gates, (self.width, self.width))

    def __call__(self, views: Array) -> Array:
        """Fuse [batch, steps, features] into the feature after each step, [batch, steps, width]."""
        # The running means are known in advance, so one product projects them all.
        counts = jnp.arange(1, views.shape[1] + 1)[:, None, None]
        means = jnp.cumsum(views.swapaxes(0, 1), axis=0) / counts
        projected = self.from_input(self.embedding(means))
        # From a zero state, the first step needs no recurrent products.
        _, update, candidate = jnp.split(projected[0], 3, axis=-1)
        first = nn.sigmoid(update) * jnp.tanh(candidate)
        _, rest = lax.scan(lambda hidden, x: (self._cell(hidden, x),) * 2, first, projected[1:])
        return jnp.concatenate([first[None], rest]).swapaxes(0, 1)

    def update(self, state: OnlineState, view: Array) -> OnlineState:
        """Take in one more view, at a cost that does not depend on how many came before."""
        total, views = state.total + self.embedding(view), state.views + 1
        return OnlineState(self._cell(state.hidden, self.from_input(total / views)), total, views)

    def _cell(self, hidden: Array, projected: Array) -> Array:
        """Equation 7. Flax's own cell resets after the product with the state, not before."""
        gates, candidate = jnp.split(projected, [2 * self.width], axis=-1)
        reset, update = jnp.split(nn.sigmoid(gates + hidden @ self.to_gates), 2, axis=-1)
        candidate = jnp.tanh(candidate + (hidden * reset) @ self.to_candidate)
        return (1 - update) * hidden + update * candidate
