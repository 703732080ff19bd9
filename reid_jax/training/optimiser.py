"""Adam, and its schedules."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from reid_jax.errors import check_choice, check_range


@dataclass(frozen=True)
class Optimisation:
    steps: int = 25_000
    learning_rate: float = 1e-4
    schedule: str = "paper"  # Or cosine, or constant.
    warmup: float = 0.0  # The share of the steps that the cosine schedule rises for.
    weight_decay: float = 0.0  # Decoupled, as in AdamW, on kernels alone.
    l2: float = 0.0  # Decay as a term of the loss.

    def check(self, section: str) -> None:
        check_choice(f"{section}.schedule", self.schedule, ("paper", "cosine", "constant"))
        rates = dict.fromkeys(("learning_rate", "weight_decay", "l2"), (0, math.inf))
        check_range(section, self, steps=(1, math.inf), warmup=(0, 0.9), **rates)

    def decay(self, step: Any) -> Any:
        """Return the share of the learning rate that applies at a step."""
        if self.schedule == "paper":  # The fusion paper's equation 8.
            return 0.001 ** jnp.clip((step - 15_000) / 10_000, 0, 1)
        if self.schedule == "cosine":
            rising = int(self.warmup * self.steps)
            return optax.warmup_cosine_decay_schedule(0.01, 1, rising, self.steps, 0.001)(step)
        return 1.0

    def direction(self) -> optax.GradientTransformation:
        return optax.scale_by_adam()

    def optimiser(self) -> optax.GradientTransformation:
        def kernels(params: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

        def decayed(rate: float) -> optax.GradientTransformation:
            return optax.add_decayed_weights(rate, kernels) if rate else optax.identity()

        return optax.chain(
            decayed(self.l2),
            self.direction(),
            decayed(self.weight_decay),
            optax.scale_by_learning_rate(lambda step: self.learning_rate * self.decay(step)),
        )
