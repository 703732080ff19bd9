"""Normalisation with PyTorch's constants, so that imported statistics mean the same."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

MOMENTUM, EPSILON = 0.9, 1e-5


class BatchNorm(nn.Module):
    """Statistics span the global batch, in float32.

    Unlike Flax's, it applies one gain and one offset, so no centred copy is kept for the gradient.
    """

    use_bias: bool = True
    start: float = 1.0  # The scale before training.

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        shape, values = x.shape[-1:], x.astype(jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            axes = tuple(range(x.ndim - 1))
            mean = values.mean(axes)
            var = jnp.maximum(jnp.square(values).mean(axes) - jnp.square(mean), 0)
            running_mean.value = MOMENTUM * running_mean.value + (1 - MOMENTUM) * mean
            running_var.value = MOMENTUM * running_var.value + (1 - MOMENTUM) * var
        scale = self.param("scale", nn.initializers.constant(self.start), shape)
        gain = scale * lax.rsqrt(var + EPSILON)
        bias = self.param("bias", nn.initializers.zeros, shape) if self.use_bias else 0
        return (values * gain + (bias - mean * gain)).astype(x.dtype)


class InstanceNorm(nn.Module):
    """Each channel of each image, by its own statistics."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return instance_norm(x, scale, self.param("bias", nn.initializers.zeros, x.shape[-1:]))


class IBN(nn.Module):
    """Instance normalisation of the first half of the channels (Pan et al., arXiv:1807.09441)."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        first, second = jnp.split(x, [x.shape[-1] // 2], axis=-1)
        halves = [InstanceNorm(name="IN")(first), BatchNorm(name="BN")(second, train=train)]
        return jnp.concatenate(halves, axis=-1)


@jax.jit  # The ONNX export knows it by this name.
def instance_norm(x: Array, scale: Array, bias: Array) -> Array:
    values = x.astype(jnp.float32)
    centred = values - values.mean((1, 2), keepdims=True)
    gain = scale * lax.rsqrt(jnp.square(centred).mean((1, 2), keepdims=True) + EPSILON)
    return (centred * gain + bias).astype(x.dtype)
