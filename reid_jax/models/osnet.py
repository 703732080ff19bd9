"""OSNet and OSNet-AIN (Zhou et al., arXiv:1905.00953 and arXiv:1910.06827).

Modules carry the names of torchreid's `osnet.py`, for weight import.
"""

import flax.linen as nn
from jax import Array

from reid_jax.models.convolution import Conv, Depthwise, average_pool, max_pool
from reid_jax.models.norm import BatchNorm, InstanceNorm
from reid_jax.models.poolings import global_average

CHANNELS = (64, 256, 384, 512)  # Of the stem and the three stages, at a width of 1.
# Where each of the six blocks has instance normalisation: nowhere, inside its residual branch, or
# after the sum.
INSTANCE_NORMS = {
    "": ("",) * 6,
    "ibn": ("after", "after", "", "", "", ""),
    "ain": ("inside", "inside", "", "inside", "inside", ""),
}


def _pointwise(x: Array, features: int, name: str, train: bool) -> Array:
    return BatchNorm(name=f"{name}.bn")(Conv(features, 1, name=f"{name}.conv")(x), train=train)


class Block(nn.Module):
    """Four streams, each of which sees a wider window, summed through one gate."""

    features: int
    instance_norm: str

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        width = self.features // 4
        narrow = nn.relu(_pointwise(x, width, "conv1", train))
        squeeze = Conv(width // 16, 1, use_bias=True, name="gate.fc1")
        excite = Conv(width, 1, use_bias=True, name="gate.fc2")
        streams = []
        for depth, letter in enumerate("abcd", 1):
            y = narrow
            for index in range(depth):
                name = "conv2a" if depth == 1 else f"conv2{letter}.{index}"
                y = Depthwise(name=f"{name}.conv2")(Conv(width, 1, name=f"{name}.conv1")(y))
                y = nn.relu(BatchNorm(name=f"{name}.bn")(y, train=train))
            streams.append(y * nn.sigmoid(excite(nn.relu(squeeze(global_average(y))))))
        y = sum(streams[1:], streams[0])
        if self.instance_norm == "inside":
            y = InstanceNorm(name="IN")(Conv(self.features, 1, name="conv3.conv")(y))
        else:
            y = _pointwise(y, self.features, "conv3", train)
        y += x if x.shape == y.shape else _pointwise(x, self.features, "downsample", train)
        return nn.relu(InstanceNorm(name="IN")(y) if self.instance_norm == "after" else y)


class OSNet(nn.Module):
    width: float = 1.0
    variant: str = ""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the last map, [batch, height / 16, width / 16, channels]."""
        stem, *stages = (int(channels * self.width) for channels in CHANNELS)
        x = Conv(stem, 7, 2, name="conv1.conv")(x)
        if self.variant:
            x = InstanceNorm(name="conv1.bn")(x)
        else:
            x = BatchNorm(name="conv1.bn")(x, train=train)
        x = max_pool(nn.relu(x), 3, (1, 1))
        norms = iter(INSTANCE_NORMS[self.variant])
        for stage, features in enumerate(stages, 2):
            for index in range(2):
                x = Block(features, next(norms), name=f"conv{stage}.{index}")(x, train=train)
            if stage < 4:
                x = average_pool(nn.relu(_pointwise(x, features, f"conv{stage}.2.0", train)))
        return nn.relu(_pointwise(x, stages[-1], "conv5", train))
