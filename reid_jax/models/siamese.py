"""Three Siamese Convolution Boxes, one for each strip of the body, joined into one softmax.

The tied layers see one image, and the third convolution is linear before its ReLU. So an image is
encoded through that convolution once, and a pair costs only a subtraction and the last layers.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from reid_jax.models.convolution import Conv, max_pool

SIZE = (156, 60)
STRIPS = 3
BOX_LAYERS = 5


class Box(nn.Module):
    def setup(self) -> None:
        self.conv1 = Conv(20, 5, padding=0, use_bias=True)
        self.conv2 = Conv(25, 5, padding=0, use_bias=True)
        self.conv3 = Conv(25, 5, padding=0)
        self.bias3 = self.param("bias3", nn.initializers.zeros, (25,))
        self.conv4 = Conv(25, 3, padding=0, use_bias=True)
        self.dense = nn.Dense(500)

    def tied(self, strip: Array) -> Array:
        return max_pool(nn.relu(self.conv2(max_pool(nn.relu(self.conv1(strip)), 2))), 2)

    def distil(self, difference: Array) -> Array:
        """Take the third convolution of a difference, without its bias, to 500 units."""
        maps = nn.relu(self.conv4(nn.relu(difference + self.bias3)))
        return nn.relu(self.dense(maps.reshape(len(maps), -1)))


class SiameseNetwork(nn.Module):
    """Images are floats from 0 to 1. A similarity is the logit of "same" less that of "other"."""

    input_scale: float = 1.0

    def setup(self) -> None:
        self.boxes = [Box() for _ in range(STRIPS)]
        self.joined = nn.Dense(2)

    def __call__(self, first: Array, second: Array) -> Array:
        """Score [pairs] as the paper draws it, with both images through the whole network."""
        pairs = zip(self.boxes, self._strips(first), self._strips(second))
        return self._similarity([box.conv3(box.tied(a) - box.tied(b)) for box, a, b in pairs])

    def encode(self, images: Array) -> Array:
        """Return the half of the work that depends on one image: [images, strips, 6, 8, 25]."""
        return jnp.stack(
            [b.conv3(b.tied(strip)) for b, strip in zip(self.boxes, self._strips(images))], 1
        )

    def compare(self, first: Array, second: Array) -> Array:
        """Score every pair of two sets of encoded images, [first, second]."""
        pairs = zip(jnp.unstack(first, axis=1), jnp.unstack(second, axis=1))
        differences = [(a[:, None] - b).reshape(-1, *b.shape[1:]) for a, b in pairs]
        return self._similarity(differences).reshape(len(first), len(second))

    def _similarity(self, differences: list[Array]) -> Array:
        units = [box.distil(difference) for box, difference in zip(self.boxes, differences)]
        logits = self.joined(jnp.concatenate(units, axis=-1))
        return logits[:, 1] - logits[:, 0]  # The softmax would saturate, and make ties.

    def _strips(self, images: Array) -> list[Array]:
        return jnp.split((images - 0.45) / 0.25 * self.input_scale, STRIPS, axis=1)
