"""Vision transformers, with timm's module names.

They are DINOv2's (Oquab et al., arXiv:2304.07193) and TransReID's (He et al., arXiv:2102.04378).
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from reid_jax.errors import UserError
from reid_jax.models.convolution import Conv
from reid_jax.models.norm import IBN, BatchNorm
from reid_jax.models.parts import drop_path

# `convolutional` is the ICS stem of TransReID-SSL (Luo et al., arXiv:2111.12084).
STEMS = ("standard", "convolutional")
JIGSAW_SHIFT, JIGSAW_PARTS = 5, 4


class Block(nn.Module):
    heads: int
    layer_scale: bool
    train: bool
    drop_path: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, tokens, width = x.shape
        dense = partial(nn.Dense, dtype=x.dtype)
        norm = partial(nn.LayerNorm, dtype=x.dtype)

        def scale(y: Array, name: str) -> Array:
            y = drop_path(self, y, self.drop_path, self.train)
            if not self.layer_scale:
                return y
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
    patch: int = 16
    layer_scale: bool = False
    stride: int = 0  # Under `patch`, patches overlap. 0 is `patch`.
    stem: str = "standard"
    jigsaw: bool = False
    drop_path: float = 0.0

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the class token, [batch, width]; with `jigsaw`, followed by those of the parts."""
        x = self._patches(x, train)
        batch, rows, columns, _ = x.shape
        init = nn.initializers.normal(0.02)
        token = self.param("cls_token", init, (1, 1, self.width))
        position = self.param("pos_embed", init, (1, 1 + rows * columns, self.width))
        token = jnp.broadcast_to(token, (batch, 1, self.width))
        tokens = jnp.concatenate([token, x.reshape(batch, -1, self.width)], axis=1)
        x = (tokens + position).astype(x.dtype)
        block = partial(Block, self.heads, self.layer_scale, train, drop_path=self.drop_path)
        norm = partial(nn.LayerNorm, dtype=jnp.float32)
        for index in range(self.depth - 1):
            x = block(drop_path=self.drop_path * index / (self.depth - 1), name=f"blocks.{index}")(
                x
            )
        if self.is_mutable_collection("activations") and not self.is_initializing():
            self.sow("activations", "maps", x[:, 1:].reshape(batch, rows, columns, -1))
        whole = norm(name="norm")(block(name=f"blocks.{self.depth - 1}")(x)[:, 0])
        if not self.jigsaw:
            return whole
        last, last_norm = block(name="jigsaw.0"), norm(name="jigsaw.1")
        parts = [last_norm(last(part)[:, 0]) / JIGSAW_PARTS for part in _jigsaw_parts(x)]
        return jnp.concatenate([whole, *parts], axis=-1)

    def _patches(self, x: Array, train: bool) -> Array:
        patch, stride = self.patch, self.stride or self.patch
        if stride == patch and (x.shape[1] % patch or x.shape[2] % patch):
            raise UserError(f"backbone.size is {x.shape[1:3]}; use multiples of {patch}.")
        if self.stem == "convolutional":
            for index, size, step, norm in ((0, 7, 2, IBN), (3, 3, 1, IBN), (6, 3, 1, BatchNorm)):
                x = Conv(64, size, step, name=f"patch_embed.conv.{index}")(x)
                x = nn.relu(norm(name=f"patch_embed.conv.{index + 1}")(x, train=train))
            patch = stride = patch // 2
        return Conv(self.width, patch, stride, 0, use_bias=True, name="patch_embed.proj")(x)


def _jigsaw_parts(tokens: Array) -> list[Array]:
    """Shift the patches, interleave their halves, and give each part the class token."""
    batch, count, width = tokens[:, 1:].shape
    patches = jnp.concatenate([tokens[:, JIGSAW_SHIFT:], tokens[:, 1:JIGSAW_SHIFT]], axis=1)
    if count % 2:
        patches = jnp.concatenate([patches, patches[:, -2:-1]], axis=1)
    patches = patches.reshape(batch, 2, -1, width).swapaxes(1, 2).reshape(batch, -1, width)
    length = count // JIGSAW_PARTS
    parts = (patches[:, part * length : (part + 1) * length] for part in range(JIGSAW_PARTS))
    return [jnp.concatenate([tokens[:, :1], part], axis=1) for part in parts]


DinoSmall = partial(VisionTransformer, width=384, heads=6, patch=14, layer_scale=True)
DinoBase = partial(VisionTransformer, width=768, heads=12, patch=14, layer_scale=True)
Tiny = partial(VisionTransformer, width=192, heads=3)
Small = partial(VisionTransformer, width=384, heads=6)
Base = partial(VisionTransformer, width=768, heads=12)
