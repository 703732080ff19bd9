"""Training the GRU on stored features, with the per-step triplet loss and the m-loss."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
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
from reid_jax.training.trainer import Metrics, Variables, spread


@dataclass(frozen=True)
class FusionSettings(Optimisation):
    # Start as `unit_mean`, learn a correction, and stop on held-out people. False is the paper's.
    residual: bool = False
    width: int = 512  # Of the GRU's state.
    batch_size: int = 64  # Sequences, each of another person while there are people left.
    m_weight: float = 0.01  # The paper's lambda. The `gru` method trains with 0.
    camera_order: tuple[str, ...] = ()  # In training. Empty is the cameras' natural order.
    standardise: bool = True  # Centre and scale the paper's GRU's input, so that any range suits.
    patience: int = 5  # The residual GRU stops after this many validations without a gain.

    def __post_init__(self) -> None:
        self.check("fusion")
        check_range("fusion", self, width=(1, 8192), batch_size=(2, math.inf))
        check_range("fusion", self, m_weight=(0, math.inf), patience=(1, math.inf))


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


class SequenceTask:
    """Trains variants side by side. Adam is element-wise, so each ends as it would alone."""

    name = "fusion"
    distance_scale = 1.0  # What distances are multiplied by in the loss.

    def __init__(self, variants: Sequence[GruVariant], crops: Crops, model: nn.Module) -> None:
        self.variants, self.model = variants, model
        self.settings, self.seed = variants[0]
        self._samplers = [sequences(crops, variant) for variant in variants]
        self.source = Source.of_array(crops.features.astype("f4"))

    def initial_params(self, **fixed: Any) -> Any:
        """Return each variant's parameters, stacked. `fixed` is the model's other collections."""
        views = jnp.zeros((1, 2, self.source.shape[1]))
        init = jax.jit(functools.partial(self.model.apply, mutable="params"))
        each = [init(fixed, views, rngs=jax.random.key(m.seed))[1]["params"] for m in self.variants]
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
        def one(params: Any, batch: dict[str, Array]) -> tuple[Array, Array]:
            own = {"params": params, "input": variables.get("input", {})}
            positives: Any = self.model.apply(own, batch["items"][:, :1])
            fused: Any = self.model.apply(own, batch["items"][:, 1:])
            distances = losses.hard_fusion_distances(fused, positives[:, 0], batch["person"])
            d_pos, d_neg = (self.distance_scale * each for each in distances)
            m_weight = batch["m_weight"][:, None] * self.settings.decay(step)
            loss = losses.sequence_loss(d_pos, d_neg, batch["mask"], m_weight)
            return loss.mean(), spread(positives)

        loss, spreads = jax.vmap(one, (0, 1))(variables["params"], batch)
        return loss.sum(), ({}, {"spread": spreads.min()})


class FusionTask(SequenceTask):
    """The paper's GRU, from random weights and for a fixed number of steps."""

    def __init__(self, variants: Sequence[GruVariant], crops: Crops) -> None:
        settings = variants[0].settings
        self.centre, self.scale = np.zeros(crops.features.shape[1]), 1.0
        if settings.standardise:
            self.centre = crops.features.mean(0, dtype=np.float64)
            self.scale = float(np.std(crops.features - self.centre)) or 1.0
        standardised = crops.with_features((crops.features - self.centre) / self.scale)
        super().__init__(variants, standardised, GruFusion(settings.width))

    def initial_variables(self, key: Array) -> Variables:
        return {"params": self.initial_params()}

    def trained(self, variables: Variables) -> list[Variables]:
        """Split the variants, each with the standardisation that its input needs."""
        scaling = {"centre": self.centre, "scale": np.array(self.scale)}
        return [
            {**jax.tree.map(lambda leaf, index=index: leaf[index], variables), "input": scaling}
            for index in range(len(self.variants))
        ]
