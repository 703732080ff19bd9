"""Training the GRU on stored features, with the per-step triplet loss and the m-loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reid_jax import losses
from reid_jax.data import samplers
from reid_jax.data.feeds import Source
from reid_jax.errors import UserError, check_range, listed
from reid_jax.features import Crops
from reid_jax.labels import codes, natural_order
from reid_jax.models.fusion import GruFusion
from reid_jax.training.optimiser import Optimisation
from reid_jax.training.trainer import Metrics, Variables


@dataclass(frozen=True)
class FusionSettings(Optimisation):
    width: int = 512
    batch_size: int = 64  # Sequences, each of another person while there are people left.
    m_weight: float = 0.01  # The paper's lambda. The `gru` method trains with 0.
    camera_order: tuple[str, ...] = ()  # In training. Empty is the cameras' natural order.
    standardise: bool = True  # Centre and scale the input, so that any extractor's range suits.

    def __post_init__(self) -> None:
        self.check("fusion")
        check_range(
            "fusion", self, width=(1, 8192), batch_size=(2, math.inf), m_weight=(0, math.inf)
        )


class GruVariant(NamedTuple):
    """One GRU of a sweep. Variants differ only in seed, `m_weight` and `camera_order`."""

    settings: FusionSettings
    seed: int


def sequences(crops: Crops, variant: GruVariant) -> samplers.CameraSequences:
    order = np.array(variant.settings.camera_order or natural_order(crops.camera))
    if absent := set(crops.camera.tolist()) - set(order.tolist()):
        raise UserError(f"fusion.camera_order leaves out camera {listed(sorted(absent))}. Add it.")
    person, camera = codes(crops.people), codes(crops.camera, order)
    return samplers.CameraSequences(person, camera, variant.settings.batch_size, variant.seed)


class FusionTask:
    """Trains variants side by side. Adam is element-wise, so each ends as it would alone."""

    name = "fusion"

    def __init__(self, variants: Sequence[GruVariant], crops: Crops) -> None:
        self.variants = variants
        self.settings, self.seed = variants[0]
        self.model = GruFusion(self.settings.width)
        self._samplers = [sequences(crops, variant) for variant in variants]
        self.centre, self.scale = np.zeros(crops.features.shape[1]), 1.0
        if self.settings.standardise:
            self.centre = crops.features.mean(0, dtype=np.float64)
            self.scale = float(np.std(crops.features - self.centre)) or 1.0
        self.source = Source.of_array(((crops.features - self.centre) / self.scale).astype("f4"))

    def initial_variables(self, key: Array) -> Variables:
        views = jnp.zeros((1, 2, self.source.shape[1]))
        each = [jax.jit(self.model.init)(jax.random.key(m.seed), views) for m in self.variants]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def sample(self, step: int) -> samplers.Batch:
        batches = [sampler(step) for sampler in self._samplers]
        batch = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *batches)
        # As data rather than a constant, so that a sweep reuses one compiled program.
        weights = np.array([variant.settings.m_weight for variant in self.variants], np.float32)
        return {**batch, "m_weight": np.tile(weights, (self.settings.batch_size, 1))}

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        def one(variables: Variables, batch: dict[str, Array]) -> Array:
            positives: Any = self.model.apply(variables, batch["items"][:, :1])
            fused: Any = self.model.apply(variables, batch["items"][:, 1:])
            d_pos, d_neg = losses.hard_fusion_distances(fused, positives[:, 0], batch["person"])
            m_weight = batch["m_weight"][:, None] * self.settings.decay(step)
            return losses.sequence_loss(d_pos, d_neg, batch["mask"], m_weight).mean()

        return jax.vmap(one, (0, 1))(variables, batch).sum(), ({}, {})

    def trained(self, variables: Variables) -> list[Variables]:
        """Split the variants, each with the standardisation that its input needs."""
        scaling = {"centre": self.centre, "scale": np.array(self.scale)}
        return [
            {**jax.tree.map(lambda leaf, index=index: leaf[index], variables), "input": scaling}
            for index in range(len(self.variants))
        ]
