"""DINOv2's vision transformers (Oquab et al., arXiv:2304.07193), with timm's module names."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from reid_jax.errors import UserError
from reid_jax.models.convolution import Conv


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, tokens, width = x.shape
        dense = partial(nn.Dense, dtype=x.dtype)
        norm = partial(nn.LayerNorm, dtype=x.dtype)

        def scale(y: Array, name: str) -> Array:
            return y * self.param(f"{name}.gamma", nn.initializers.ones, (width,)).astype(y.dtype)

        qkv = dense(3 * width, name="attn.qkv")(norm(name="norm1")(x))
        query, key, value = jnp.unstack(qkv.reshape(batch, tokens, 3, self.heads, -1), axis=2)
        y = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x += scale(dense(width, name="attn.proj")(y), "ls1")
        y = nn.gelu(dense(4 * width, name="mlp.fc1")(norm(name="norm2")(x)), approximate=False)
        return x + scale(dense(width, name="mlp.fc2")(y), "ls2")


class VisionTransformer(nn.Module):
    width: int
    heads: int
    depth: int = 12
    patch: int = 14

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the class token, [batch, width]."""
        if x.shape[1] % self.patch or x.shape[2] % self.patch:
            raise UserError(f"backbone.size is {x.shape[1:3]}; use multiples of {self.patch}.")
        x = Conv(self.width, self.patch, self.patch, 0, use_bias=True, name="patch_embed.proj")(x)
        batch, rows, columns, _ = x.shape
        init = nn.initializers.normal(0.02)
        token = self.param("cls_token", init, (1, 1, self.width))
        position = self.param("pos_embed", init, (1, 1 + rows * columns, self.width))
        token = jnp.broadcast_to(token, (batch, 1, self.width))
        tokens = jnp.concatenate([token, x.reshape(batch, -1, self.width)], axis=1)
        x = (tokens + position).astype(x.dtype)
        for index in range(self.depth):
            x = Block(self.heads, name=f"blocks.{index}")(x)
        return nn.LayerNorm(dtype=jnp.float32, name="norm")(x[:, 0])


DinoSmall = partial(VisionTransformer, width=384, heads=6)
DinoBase = partial(VisionTransformer, width=768, heads=12)
