"""The fusion paper's AlexNet: batch normalisation before every ReLU, and no local response norm."""

import flax.linen as nn
from jax import Array

from reid_jax.models.convolution import Conv, max_pool
from reid_jax.models.norm import BatchNorm

# torchvision's index, filters, size, stride, and whether pooling follows.
LAYERS = (
    (0, 64, 11, 4, True),
    (3, 192, 5, 1, True),
    (6, 384, 3, 1, False),
    (8, 256, 3, 1, False),
    (10, 256, 3, 1, True),
)


class AlexNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Return the first dense layer's output. The head's 512 units are the second."""
        for index, filters, size, stride, pool in LAYERS:
            x = Conv(filters, size, stride, min(size // 2, 2), name=f"features.{index}")(x)
            x = nn.relu(BatchNorm(name=f"norm{index}")(x, train=train))
            x = max_pool(x, 3) if pool else x
        x = nn.Dense(4096, use_bias=False, dtype=x.dtype, name="dense")(x.reshape(x.shape[0], -1))
        x = nn.relu(BatchNorm(name="norm_dense")(x, train=train))
        return nn.Dropout(0.5, deterministic=not train)(x).astype("float32")
