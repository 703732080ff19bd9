"""ResNets (He et al., arXiv:1512.03385). Modules carry torchvision's names, for weight import."""

from functools import partial

import flax.linen as nn
import numpy as np
from jax import Array

from reid_jax.models.convolution import Conv, max_pool
from reid_jax.models.norm import IBN, BatchNorm
from reid_jax.models.parts import drop_path
from reid_jax.models.poolings import global_average

# The Bag of Tricks leaves out the first ReLU. fast-reid pads its pooling at the far sides alone.
STEMS = ("standard", "no_relu", "ceil_pool")
NON_LOCAL_BLOCKS = (0, 2, 3, 0)  # They follow that many of each stage's last blocks.


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    ibn: bool
    drop_path: float

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, 1):
            y = Conv(features, size, stride, name=f"conv{number}")(y if number == 1 else nn.relu(y))
            norm = IBN if self.ibn and number == 1 else BatchNorm
            y = norm(name=f"bn{number}")(y, train=train)
        if self.stride != 1 or x.shape[-1] != y.shape[-1]:
            x = Conv(y.shape[-1], 1, self.stride, name="downsample.0")(x)
            x = BatchNorm(name="downsample.1")(x, train=train)
        return nn.relu(x + drop_path(self, y, self.drop_path, train))


class NonLocal(nn.Module):
    """fast-reid's non-local block (Wang et al., arXiv:1711.07971), which is one channel wide."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        theta, phi, g = (Conv(1, 1, use_bias=True, name=name)(x) for name in ("theta", "phi", "g"))
        # With no softmax, the products can be regrouped so that no pair of places is formed.
        y = Conv(x.shape[-1], 1, use_bias=True, name="W.0")(theta * global_average(phi * g))
        return x + BatchNorm(start=0.0, name="W.1")(y, train=train)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64
    last_stride: int = 2
    stem: str = "standard"
    ibn: bool = False
    non_local: bool = False
    drop_path: float = 0.0

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the last map, [batch, rows, columns, channels]."""
        x = BatchNorm(name="bn1")(Conv(self.width, 7, 2, name="conv1")(x), train=train)
        x = x if self.stem == "no_relu" else nn.relu(x)
        x = max_pool(x, 3, (0, 1) if self.stem == "ceil_pool" else (1, 1))
        strides = [1, *[2] * (len(self.depths) - 2), self.last_stride]
        drops = iter(np.linspace(0, self.drop_path, sum(self.depths)).tolist())
        for stage, (depth, stride) in enumerate(zip(self.depths, strides)):
            width, ibn = self.width << stage, self.ibn and stage < 3
            first_non_local = depth - NON_LOCAL_BLOCKS[stage] * self.non_local
            for index in range(depth):
                name = f"layer{stage + 1}.{index}"
                shape = width, 1 if index else stride, self.bottleneck
                x = Block(*shape, ibn, next(drops), name=name)(x, train=train)
                if index >= first_non_local:
                    x = NonLocal(name=f"NL_{stage + 1}.{index - first_non_local}")(x, train=train)
        return x


Tiny = partial(ResNet, depths=(1, 1, 1), width=24)
ResNet18 = partial(ResNet, depths=(2, 2, 2, 2))
ResNet34 = partial(ResNet, depths=(3, 4, 6, 3))
ResNet50 = partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)
ResNet101 = partial(ResNet, depths=(3, 4, 23, 3), bottleneck=True)
