"""ResNets (He et al., arXiv:1512.03385). Modules carry torchvision's names, for weight import."""

from functools import partial

import flax.linen as nn
from jax import Array

from reid_jax.models.convolution import Conv, max_pool
from reid_jax.models.norm import BatchNorm


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, 1):
            y = Conv(features, size, stride, name=f"conv{number}")(y if number == 1 else nn.relu(y))
            y = BatchNorm(name=f"bn{number}")(y, train=train)
        if self.stride != 1 or x.shape[-1] != y.shape[-1]:
            x = Conv(y.shape[-1], 1, self.stride, name="downsample.0")(x)
            x = BatchNorm(name="downsample.1")(x, train=train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64
    last_stride: int = 2

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the last map's mean, [batch, channels]."""
        x = BatchNorm(name="bn1")(Conv(self.width, 7, 2, name="conv1")(x), train=train)
        x = max_pool(nn.relu(x), 3, padding=1)
        strides = [1, *[2] * (len(self.depths) - 2), self.last_stride]
        for stage, (depth, stride) in enumerate(zip(self.depths, strides)):
            for index in range(depth):
                name = f"layer{stage + 1}.{index}"
                block = Block(
                    self.width << stage, 1 if index else stride, self.bottleneck, name=name
                )
                x = block(x, train=train)
        return x.mean((1, 2), dtype="float32")


Tiny = partial(ResNet, depths=(1, 1, 1), width=24)
ResNet18 = partial(ResNet, depths=(2, 2, 2, 2))
ResNet50 = partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)
