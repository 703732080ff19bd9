"""Training the Siamese network. Each image is encoded once, and every pair in the batch scored."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array

from reid_jax import losses
from reid_jax.data import samplers
from reid_jax.data.augment import Augmentation, augment
from reid_jax.data.feeds import Source
from reid_jax.data.records import Records
from reid_jax.errors import check_choice, check_range
from reid_jax.labels import codes
from reid_jax.models.siamese import BOX_LAYERS, SIZE, SiameseNetwork
from reid_jax.training.optimiser import Optimisation
from reid_jax.training.trainer import Metrics, Variables, spread


@dataclass(frozen=True)
class SiameseSettings(Optimisation):
    people_per_batch: int = 32  # Two images of each. Every pair of a first and a second is scored.
    # `pairs` is the paper's two-class loss. `rows` picks the true match out of the whole batch.
    loss: str = "rows"
    muon: bool = False  # Orthogonalise the kernels' updates, in place of Adam.
    # Where probes and gallery have their own cameras, always subtract in that direction.
    directed: bool = False
    stop_below: float = 0.0  # Stop early under this loss.
    also_train_on: tuple[str, ...] = ()  # More roots, whose training people join in.
    augment: Augmentation = field(default_factory=Augmentation)  # Of each training image.
    # Multiplies the boxes' initial weights. Adam's steps have one size, so larger ones bear more.
    initial_scale: float = 1.0
    # Multiplies the standardised pixels. The last layer starts at the size that undoes both scales.
    input_scale: float = 1.0

    def __post_init__(self) -> None:
        self.check("siamese")
        check_choice("siamese.loss", self.loss, ("rows", "pairs"))
        check_range("siamese", self, people_per_batch=(3, math.inf))
        check_range("siamese", self, initial_scale=(0.1, 10), input_scale=(1e-4, 1e3))

    def direction(self) -> optax.GradientTransformation | None:
        if not self.muon:
            return super().direction()

        def axes(kernel: Array) -> Any:
            inputs = tuple(range(kernel.ndim - 1))
            return optax.contrib.MuonDimensionNumbers(inputs, -1) if kernel.ndim > 1 else None

        # A rate of -1 leaves the bare direction, scaled to the size of Adam's.
        return optax.contrib.muon(
            -1.0, consistent_rms=0.2, muon_weight_dimension_numbers=partial(jax.tree.map, axes)
        )


class SiameseTask:
    name = "siamese"

    def __init__(
        self,
        settings: SiameseSettings,
        source: Source,
        records: Records,
        is_probe: np.ndarray,
        seed: int,
    ) -> None:
        """`is_probe` marks the records that go first in a pair, where only one of the two does."""
        self.settings, self.source, self.seed = settings, source, seed
        self.model = SiameseNetwork(settings.input_scale)
        labels = codes(records.person), codes(records.camera)
        self._sampler = samplers.CrossCameraPairs(
            *labels, is_probe, settings.people_per_batch, seed
        )

    def initial_variables(self, key: Array) -> Variables:
        images = jnp.zeros((1, *SIZE, 3))
        params = jax.jit(self.model.init)(key, images, images)["params"]
        # With ReLUs and zero biases the scales multiply, so the first scores do not depend on them.
        scale = self.settings.initial_scale
        last = 1 / (scale**BOX_LAYERS * self.settings.input_scale)
        scaled = {
            name: optax.tree.scale(last if name == "joined" else scale, layers)
            for name, layers in params.items()
        }
        return {"params": scaled}

    def sample(self, step: int) -> samplers.Batch:
        return self._sampler(step)

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        images = augment(key, batch["items"], SIZE, self.settings.augment)
        maps: Any = self.model.apply(variables, images, method="encode")
        first, second = jnp.unstack(maps.reshape(-1, 2, *maps.shape[1:]), axis=1)
        similarity: Any = self.model.apply(variables, first, second, method="compare")
        loss = (
            losses.balanced_pair_loss if self.settings.loss == "pairs" else losses.row_softmax_loss
        )
        accuracy = (similarity.argmax(1) == jnp.arange(len(similarity))).mean()
        # Squared, as a dead network's last few units can leave a spread of 0.0003 for good.
        metrics = {"accuracy": accuracy, "spread": spread(similarity) ** 2}
        return loss(similarity).mean(), ({}, metrics)

    def trained(self, variables: Variables) -> Variables:
        """Fold the input's scale into the first kernels, so that every stored network is alike."""
        flat = traverse_util.flatten_dict(variables)
        for path in flat:
            if path[-2:] == ("conv1", "kernel"):
                flat[path] = flat[path] * self.settings.input_scale
        return traverse_util.unflatten_dict(flat)
