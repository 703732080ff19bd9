"""Convolution and pooling over [batch, height, width, channels], with a fast path for CPUs.

Accelerators get XLA's own operations. On a CPU those are slow to differentiate, and a hundred
times slower on narrow maps or inside loops, so there the same sums become matrix products.
"""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reid_jax import devices

_STANDARD = contextvars.ContextVar("standard operations", default=False)

# Winograd's F(4, 3) and F(2, 3), from Lavin and Gray (arXiv:1509.09308), by outputs per tile:
# the transforms of the input, of the kernel and of their product.
WINOGRAD: dict[int, Any] = {
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
}


@contextlib.contextmanager
def standard_operations() -> Iterator[None]:
    """Trace with XLA's own operations on a CPU too, as a model that runs elsewhere needs."""
    token = _STANDARD.set(True)
    try:
        yield
    finally:
        _STANDARD.reset(token)


def _by_hand() -> bool:
    return devices.on_cpu() and not _STANDARD.get()


class Conv(nn.Module):
    """A square convolution with PyTorch's symmetric padding: half the kernel unless given."""

    features: int
    size: int
    stride: int = 1
    padding: int | None = None
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape).astype(x.dtype)
        padding = self.size // 2 if self.padding is None else self.padding
        if _suits_winograd(x, kernel, self.stride, padding):
            y = _winograd(x, _winograd_kernel(kernel, _tiles(x)))
        else:
            y = _direct(x, kernel, self.stride, padding)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class Depthwise(nn.Module):
    """A 3x3 convolution of each channel on its own."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.he_normal(), (3, 3, 1, x.shape[-1]))
        kernel = kernel.astype(x.dtype)
        return _by_shifts(x, kernel) if _by_hand() else _standard(x, kernel, 1, 1)


def max_pool(x: Array, size: int, padding: tuple[int, int] = (0, 0)) -> Array:
    """Pool with a stride of 2, after padding that much before and after each side."""
    if not _by_hand():
        return nn.max_pool(x, (size, size), (2, 2), [padding] * 2)
    x = jnp.pad(x, [(0, 0), padding, padding, (0, 0)], constant_values=-jnp.inf)
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, _taps(x, axis, size, 2, 0))
    return x


@jax.jit  # The ONNX export knows it by this name.
def average_pool(x: Array) -> Array:
    """Halve each side."""
    for axis in (1, 2):
        x = operator.add(*_taps(x, axis, 2, 2, 0))
    return x / 4


def _direct(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    if not _by_hand():
        return _standard(x, kernel, stride, padding)
    return (_stem if kernel.shape[:3] == (7, 7, 3) else _by_patches)(x, kernel, stride, padding)


def _standard(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    strides, pads, layout = (stride, stride), [(padding, padding)] * 2, ("NHWC", "HWIO", "NHWC")
    groups = x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, strides, pads, dimension_numbers=layout, feature_group_count=groups
    )


@jax.custom_vjp
@jax.jit
def _by_shifts(x: Array, kernel: Array) -> Array:
    """Convolve each channel on its own, as a sum of nine shifted products."""
    padded, (_, height, width, _) = _with_border(x), x.shape
    products = (
        padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in np.ndindex(3, 3)
    )
    return functools.reduce(operator.add, products)


@jax.jit
def _by_shifts_backward(inputs: Any, gradient: Array) -> tuple[Array, Array]:
    # JAX's own rule stores all nine shifted copies. This adds up row by row, within the cache.
    x, kernel = inputs
    padded, row_shape = _with_border(x), x[:, :1].shape

    def add_row(row: Array, sums: list[Array]) -> list[Array]:
        own = lax.dynamic_slice(gradient, (0, row, 0, 0), row_shape).astype(jnp.float32)
        seen = (
            lax.dynamic_slice(padded, (0, row + i, j, 0), row_shape) for i, j in np.ndindex(3, 3)
        )
        return [total + own * each for total, each in zip(sums, seen)]

    sums = lax.fori_loop(0, x.shape[1], add_row, [jnp.zeros(row_shape)] * 9, unroll=4)
    of_kernel = jnp.stack(sums).sum((1, 2, 3)).reshape(kernel.shape).astype(kernel.dtype)
    return _by_shifts(gradient, kernel[::-1, ::-1]), of_kernel


_by_shifts.defvjp(lambda x, kernel: (_by_shifts(x, kernel), (x, kernel)), _by_shifts_backward)


def _with_border(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])


@functools.partial(jax.jit, static_argnums=(2, 3))  # Layers of one shape are traced once.
def _by_patches(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Lay each window out as a row, and multiply by the kernel."""
    size, _, channels, features = kernel.shape
    # Few channels make short copies and thin products. One wider window then serves several
    # neighbouring outputs, with the kernel repeated at each one's offset.
    columns = (x.shape[2] + 2 * padding - size) // stride + 1
    runs = (4, 3, 1) if channels < 32 and size > stride else (1,)
    run = next(run for run in runs if columns % run == 0)
    wide = size + (run - 1) * stride
    kernel = jnp.concatenate([_shift(kernel, 1, i * stride, wide) for i in range(run)], axis=-1)
    x = jnp.concatenate(_taps(x, 2, wide, run * stride, padding), axis=-1)
    x = jnp.concatenate(_taps(x, 1, size, stride, padding), axis=-1)
    product = _matmul(x.reshape(-1, x.shape[-1]), kernel.reshape(-1, run * features))
    return product.reshape(*x.shape[:2], columns, features)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _stem(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Where no gradient needs the patches, as in a frozen stem, XLA's own is twice as fast."""
    return _standard(x, kernel, stride, padding)


_stem.defvjp(
    lambda x, kernel, *how: jax.vjp(lambda *inputs: _by_patches(*inputs, *how), x, kernel),
    lambda stride, padding, backward, gradient: backward(gradient),
)


def _suits_winograd(x: Array, kernel: Array, stride: int, padding: int) -> bool:
    fits = (len(kernel), stride, padding) == (3, 1, 1) and x.shape[1] % 2 == x.shape[2] % 2 == 0
    # Its transforms amplify rounding, which only float32 can bear.
    return _by_hand() and fits and x.dtype == jnp.float32


def _tiles(x: Array) -> tuple[int, ...]:
    return tuple(2 if side % 4 else 4 for side in x.shape[1:3])


def _winograd_kernel(kernel: Array, tiles: tuple[int, ...]) -> Array:
    transform = np.kron(*(np.array(WINOGRAD[tile][1]) for tile in tiles))
    return jnp.matmul(transform, kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@jax.jit
def _winograd(x: Array, kernel: Array) -> Array:
    """Convolve by 3x3 in tiles, with a quarter of the multiplications for tiles of 4x4."""
    tall, wide = _tiles(x)
    tiles = _to_tiles(_to_tiles(x, -2, wide), -3, tall)  # [tall + 2, wide + 2, batch, ...]
    product = _matmul(tiles.reshape(len(kernel), -1, x.shape[-1]), kernel)
    return _from_tiles(_from_tiles(product.reshape(*tiles.shape[:-1], -1), -3, tall), -2, wide)


def _to_tiles(x: Array, axis: int, tile: int) -> Array:
    axis %= x.ndim
    inner = _phases(x, axis, tile)
    with_border = [_shift(inner[-1], axis, 1), *inner, _shift(inner[0], axis, -1)]
    return jnp.stack(_combine(WINOGRAD[tile][0], with_border))


def _from_tiles(product: Array, axis: int, tile: int) -> Array:
    y = jnp.stack(_combine(WINOGRAD[tile][2], jnp.unstack(product)), axis)
    return y.reshape(*y.shape[: axis - 1], -1, *y.shape[axis + 1 :])


def _combine(matrix: Sequence[Sequence[float]], parts: Sequence[Array]) -> list[Array]:
    """Multiply by a small sparse matrix as plain sums, which XLA fuses into one pass."""
    return [
        functools.reduce(operator.add, (w * part for w, part in zip(row, parts) if w))
        for row in matrix
    ]


def _taps(x: Array, axis: int, size: int, stride: int, padding: int) -> list[Array]:
    """Return what each position of a sliding window sees along one axis."""
    length = x.shape[axis]
    windows = (length + 2 * padding - size) // stride + 1
    phases = _phases(_shift(x, axis, 0, length + -length % stride), axis, stride)
    offsets = range(-padding, size - padding)
    return [_shift(phases[at % stride], axis, -(at // stride), windows) for at in offsets]


def _phases(x: Array, axis: int, period: int) -> Sequence[Array]:
    # Unlike strided slices, unstacking has a cheap gradient: stacking.
    folded = x.reshape(*x.shape[:axis], -1, period, *x.shape[axis + 1 :])
    return jnp.unstack(folded, axis=axis + 1)


def _shift(x: Array, axis: int, by: int, length: int | None = None) -> Array:
    """Move along an axis, filling with zeros, and cut or pad to a length."""
    edge = (by, (length or x.shape[axis]) - x.shape[axis] - by, 0)
    edges = [edge if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), edges) if any(edge) else x


@jax.custom_vjp
def _matmul(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _matmul_backward(inputs: Any, gradient: Array) -> tuple[Array, Array]:
    # JAX's own rule makes XLA copy the whole gradient transposed, a third of ResNet-50's step.
    x, kernel = inputs
    return (
        jnp.einsum("...mn,...kn->...mk", gradient, kernel),
        jnp.einsum("...mk,...mn->...kn", x, gradient),
    )


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)
