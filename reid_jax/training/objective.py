"""The losses that a backbone's training adds up. Each returns one value for each image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from reid_jax import components, losses
from reid_jax.components import Part
from reid_jax.errors import UserError
from reid_jax.models.parts import apply_part


def identity(logits: Array, person: Array, settings: Any) -> Array:
    """Cross-entropy over the training people, with smoothed labels."""
    targets = optax.smooth_labels(jax.nn.one_hot(person, logits.shape[1]), settings.label_smoothing)
    return optax.softmax_cross_entropy(logits, targets)


def triplet(
    pooled: Array, feature: Array, person: Array, settings: Any, after_head: bool = False
) -> Array:
    margin = settings.margin if settings.triplet == "hinge" else None
    return losses.batch_hard_triplet(feature if after_head else pooled, person, margin)


class Centre(nn.Module):
    """Each image's squared distance from its person's centre (Wen et al., ECCV 2016).

    As in the Bag of Tricks, the centres take their own steps down this loss, whatever its weight.
    """

    classes: int
    rate: float = 0.5

    @nn.compact
    def __call__(self, pooled: Array, person: Array) -> Array:
        shape = self.classes, pooled.shape[1]
        centres = self.variable(
            "memory", "centres", lambda: jax.random.normal(self.make_rng("params"), shape)
        )
        offsets = pooled - centres.value[person]
        if not self.is_initializing():
            pull = 2 * self.rate / len(pooled) * jax.lax.stop_gradient(offsets)
            centres.value += jnp.matmul(
                jax.nn.one_hot(person, self.classes).T, pull, precision="highest"
            )
        return jnp.square(offsets).sum(1)


LOSSES: dict[str, Callable[..., Any]] = {"identity": identity, "triplet": triplet, "centre": Centre}


class Term(NamedTuple):
    name: str
    weight: float
    part: Part


def terms(names: Sequence[str]) -> Iterator[Term]:
    seen: list[str] = []
    for text in names:
        part = components.find("backbone.losses", text, LOSSES, reserved=("weight",))
        weight = components.parse(text).arguments.get("weight", 1.0)
        if not isinstance(weight, int | float):
            raise UserError(f"The weight of the loss {text} must be a number.")
        seen.append(part.name)
        repeats = seen.count(part.name)
        yield Term(part.name + f"_{repeats}" * (repeats > 1), weight, part)


class Objective(nn.Module):
    """It holds the variables of the losses that have any."""

    names: tuple[str, ...]

    @nn.compact
    def __call__(self, **offered: Any) -> tuple[Array, dict[str, Array]]:
        """Return the weighted sum, and each loss's own mean."""
        total, means = jnp.zeros(()), {}
        for name, weight, part in terms(self.names):
            means[f"loss/{name}"] = mean = jnp.mean(apply_part(part, name, **offered))
            total += weight * mean
        return total, means
