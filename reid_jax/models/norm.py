"""Batch normalisation with PyTorch's constants, so that imported statistics mean the same."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

MOMENTUM, EPSILON = 0.9, 1e-5


class BatchNorm(nn.Module):
    """Statistics span the global batch, in float32.

    Unlike Flax's, it applies one gain and one offset, so no centred copy is kept for the gradient.
    """

    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        shape, values = x.shape[-1:], x.astype(jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, var = running_mean.value, running_var.value
        if train:
            axes = tuple(range(x.ndim - 1))
            mean = values.mean(axes)
            var = jnp.maximum(jnp.square(values).mean(axes) - jnp.square(mean), 0)
            running_mean.value = MOMENTUM * running_mean.value + (1 - MOMENTUM) * mean
            running_var.value = MOMENTUM * running_var.value + (1 - MOMENTUM) * var
        gain = self.param("scale", nn.initializers.ones, shape) * lax.rsqrt(var + EPSILON)
        bias = self.param("bias", nn.initializers.zeros, shape) if self.use_bias else 0
        return (values * gain + (bias - mean * gain)).astype(x.dtype)
