"""The fusion paper's GRU over the running mean of a person's views, and a residual form of it."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax, random
from jax.typing import DTypeLike

# Adam moves every weight at about one rate. These let the correction grow from zero within a few
# hundred steps at the paper's rate, and the whitening, which is one number, grow first.
CORRECTION_GAIN, WHITENING_GAIN = 3.0, 100.0


class OnlineState(NamedTuple):
    hidden: Array  # The fused feature so far.
    total: Array  # The sum of the embedded views.
    views: Array


class ResidualState(NamedTuple):
    gru: OnlineState
    total: Array  # The sum of the views.


def _orthogonal_gates(key: Array, shape: tuple[int, int], dtype: DTypeLike = jnp.float32) -> Array:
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

    @nn.nowrap
    def start(self, batch: int, features: int) -> OnlineState:
        zeros = jnp.zeros((batch, self.width))
        return OnlineState(zeros, zeros, jnp.zeros(()))

    def update(self, state: OnlineState, view: Array) -> tuple[OnlineState, Array]:
        """Fuse in one more view, at a cost that does not depend on how many came before."""
        total, views = state.total + self.embedding(view), state.views + 1
        hidden = self._cell(state.hidden, self.from_input(total / views))
        return OnlineState(hidden, total, views), hidden

    def _cell(self, hidden: Array, projected: Array) -> Array:
        """Equation 7. Flax's own cell resets after the product with the state, not before."""
        gates, candidate = jnp.split(projected, [2 * self.width], axis=-1)
        reset, update = jnp.split(nn.sigmoid(gates + hidden @ self.to_gates), 2, axis=-1)
        candidate = jnp.tanh(candidate + (hidden * reset) @ self.to_candidate)
        return (1 - update) * hidden + update * candidate


class ResidualGruFusion(nn.Module):
    """The mean of unit-length views, plus a correction that starts at zero, at unit length.

    The correction is a linear map of the mean and of a GRU's state, plus a share of the whitened
    mean. It works on standardised coordinates. The collection `input` gives those, and is not
    learned: `centre` [features], `scale`, `axes` [features, axes] and `whiten` [axes, axes].
    """

    width: int = 512
    axes: int = 512

    def setup(self) -> None:
        self.gru = GruFusion(self.width)
        self.readout = nn.Dense(self.axes, kernel_init=nn.initializers.zeros)
        self.whitening = self.param("whitening", nn.initializers.zeros, ())

    def __call__(self, views: Array) -> Array:
        """Fuse [batch, steps, features] into the feature after each step, of the same shape."""
        means = jnp.cumsum(views, axis=1) / jnp.arange(1, views.shape[1] + 1)[:, None]
        return self._corrected(means, self.gru(self._coordinates(views)))

    @nn.nowrap
    def start(self, batch: int, features: int) -> ResidualState:
        gru = GruFusion(self.width, parent=None).start(batch, self.axes)
        return ResidualState(gru, jnp.zeros((batch, features)))

    def update(self, state: ResidualState, view: Array) -> tuple[ResidualState, Array]:
        gru, hidden = self.gru.update(state.gru, self._coordinates(view))
        total = state.total + view
        return ResidualState(gru, total), self._corrected(total / gru.views, hidden)

    def _coordinates(self, features: Array) -> Array:
        fitted = self.variables["input"]
        return (features - fitted["centre"]) / fitted["scale"] @ fitted["axes"]

    def _corrected(self, mean: Array, hidden: Array) -> Array:
        fitted, coordinates = self.variables["input"], self._coordinates(mean)
        correction = self.readout(jnp.concatenate([coordinates, hidden], axis=-1))
        correction += WHITENING_GAIN * self.whitening * (coordinates @ fitted["whiten"])
        fused = mean + CORRECTION_GAIN * fitted["scale"] * correction @ fitted["axes"].T
        return fused * lax.rsqrt(jnp.square(fused).sum(-1, keepdims=True) + 1e-12)
