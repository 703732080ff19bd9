"""How any task is optimised: the optimiser, its schedule, decay and clipping."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import jax
import optax

from reid_jax import components
from reid_jax.components import Component, Part
from reid_jax.errors import check_range
from reid_jax.training.schedules import SCHEDULES

OPTIMISERS = {
    name: function
    for module in (optax.contrib, optax)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if "learning_rate" in inspect.signature(function).parameters and "scale_by" not in name
}


@dataclass(frozen=True)
class Optimisation:
    steps: int = 25_000  # The length of training.
    learning_rate: float = 1e-4  # At the schedule's peak.
    optimiser: Component = "adam"  # Any of optax's, such as `sgd(momentum=0.9)`.
    schedule: Component = "paper"  # `paper`, `cosine`, `step(after=(40, 70))` or `constant`.
    warmup: float = 0.0  # The share of the steps that the `cosine` and `step` schedules rise for.
    weight_decay: float = 0.0  # Decoupled, as in AdamW.
    l2: float = 0.0  # Decay as a term of the loss, which PyTorch's Adam and SGD call weight_decay.
    decay_all: bool = False  # Decay biases and normalisation too, and not kernels alone.
    clip_norm: float = 0.0  # The gradient's largest length. 0 is no limit.

    def check(self, section: str) -> None:
        self._parts(section)
        rates = dict.fromkeys(("learning_rate", "weight_decay", "l2", "clip_norm"), (0, math.inf))
        check_range(section, self, steps=(1, math.inf), warmup=(0, 0.9), **rates)

    def decay(self, step: Any) -> Any:
        """Return the share of the learning rate that applies at a step."""
        return self._parts()[1](step, **self.for_schedule())

    def rate(self, step: Any) -> Any:
        return self.learning_rate * self.decay(step)

    def for_schedule(self) -> dict[str, Any]:
        return {"steps": self.steps, "warmup": self.warmup}

    def direction(self) -> optax.GradientTransformation | None:
        """Return the optimiser without its learning rate, where the two come apart."""
        return optax.scale_by_adam() if self.optimiser == "adam" else None

    def transformation(self) -> optax.GradientTransformation:
        def decayed(rate: Any) -> optax.GradientTransformation:
            return optax.add_decayed_weights(rate, self._decays) if rate else optax.identity()

        clip = [optax.clip_by_global_norm(self.clip_norm)] if self.clip_norm else []
        if direction := self.direction():  # Checkpoints hold the state of these four, in order.
            rest = [direction, decayed(self.weight_decay), optax.scale_by_learning_rate(self.rate)]
        else:
            # Some of optax's decay by default, on top of ours.
            off = {} if components.imports_in(self.optimiser) else {"weight_decay": 0.0}
            whole = self._parts()[0](learning_rate=self.rate, **off)
            rest = [
                whole,
                decayed(self.weight_decay and (lambda i: -self.weight_decay * self.rate(i))),
            ]
        return optax.chain(*clip, decayed(self.l2), *rest)

    def trainable(self, params: Any) -> Any:
        """Return the parameters as the loss should see them, with any frozen ones held constant."""
        return params

    def _decays(self, params: Any) -> Any:
        return jax.tree.map(lambda leaf: self.decay_all or leaf.ndim > 1, params)

    def _parts(self, section: str = "the") -> tuple[Part, Part]:
        return (
            components.find(f"{section}.optimiser", self.optimiser, OPTIMISERS),
            components.find(f"{section}.schedule", self.schedule, SCHEDULES),
        )
