"""Batch normalisation with PyTorch's constants, so that imported statistics mean the same."""

import flax.linen as nn
from jax import Array


def batch_norm(x: Array, name: str, *, train: bool, use_bias: bool = True) -> Array:
    """Normalise within a compact module. Statistics span the global batch, in float32."""
    norm = nn.BatchNorm(
        not train, momentum=0.9, epsilon=1e-5, use_bias=use_bias, dtype=x.dtype, name=name
    )
    return norm(x)
