"""Training a backbone: classify the training people, with or without a triplet loss."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from reid_jax import losses
from reid_jax.data import samplers
from reid_jax.data.augment import Augmentation, augment
from reid_jax.data.feeds import Source
from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.labels import codes
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.settings import part
from reid_jax.training.optimiser import Optimisation
from reid_jax.training.starting_weights import StartingWeights
from reid_jax.training.trainer import Metrics, Variables
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.model_files import StoredModel

TRIPLET_MARGINS = {"soft": None, "hinge": 0.3}


@dataclass(frozen=True)
class BackboneSettings(Optimisation, Architecture):
    weights: str = ""  # A re-ID model, or ImageNet weights. Empty trains from scratch.
    # Without a triplet loss, a batch is as many images drawn at random.
    people_per_batch: int = 16
    images_per_person: int = 4
    triplet: str = "soft"  # Or hinge, at a margin of 0.3, or none.
    label_smoothing: float = 0.1
    dropout: float = 0.0
    augment: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("backbone")
        check_choice("backbone.triplet", self.triplet, (*TRIPLET_MARGINS, "none"))
        counts = {"people_per_batch": (2, math.inf), "images_per_person": (1, math.inf)}
        check_range("backbone", self, label_smoothing=(0, 1), dropout=(0, 0.99), **counts)


class BackboneTask:
    name = "backbone"

    def __init__(
        self, settings: BackboneSettings, source: Source, people: np.ndarray, seed: int, dtype: Any
    ) -> None:
        self.settings, self.source, self.seed = settings, source, seed
        person = codes(people)
        classes = int(person.max(initial=-1)) + 1
        if classes < 2:
            raise UserError(f"Training needs at least 2 people; the train split has {classes}.")
        self.model = Backbone(part(Architecture, settings), classes, settings.dropout, dtype)
        shape = settings.people_per_batch, settings.images_per_person
        self._sampler = (
            samplers.RandomImages(person, math.prod(shape), seed)
            if settings.triplet == "none"
            else samplers.PKSampler(person, *shape, seed)
        )

    def initial_variables(self, key: Array) -> Variables:
        shapes = self.model.shapes()
        if self.settings.weights:
            shapes = StartingWeights(self.settings.weights).applied(shapes, self.model.architecture)
        return self.model.filled(shapes, key)

    def sample(self, step: int) -> samplers.Batch:
        return self._sampler(step)

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        settings, person = self.settings, batch["person"]
        augment_key, dropout_key = jax.random.split(key)
        images = augment(augment_key, batch["items"], settings.size, settings.augment)
        applied: Any = self.model.apply(
            variables, images, train=True, mutable=["batch_stats"], rngs=dropout_key
        )
        outputs, changed = applied
        targets = jax.nn.one_hot(person, self.model.classes)
        targets = optax.smooth_labels(targets, settings.label_smoothing)
        loss = optax.softmax_cross_entropy(outputs.logits, targets).mean()
        if settings.triplet != "none":
            margin = TRIPLET_MARGINS[settings.triplet]
            loss += losses.batch_hard_triplet(outputs.pooled, person, margin).mean()
        return loss, (changed, {"accuracy": (outputs.logits.argmax(-1) == person).mean()})

    def trained(self, variables: Variables) -> StoredModel:
        """Return the model without its classifier, which knows only the training people."""
        params = {
            name: value for name, value in variables["params"].items() if name != "classifier"
        }
        architecture = keyed(self.model.architecture)
        return StoredModel("backbone", architecture, {**variables, "params": params})
