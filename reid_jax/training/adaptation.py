"""Training with no labels: group the crops into people, learn to tell those apart, and repeat."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
from flax import traverse_util
from jax import Array

from reid_jax import losses
from reid_jax.components import Component
from reid_jax.data import samplers
from reid_jax.data.augment import Augmentation, augment
from reid_jax.data.feeds import Source
from reid_jax.errors import UserError, check_range
from reid_jax.features import unit_length
from reid_jax.labels import codes
from reid_jax.matching.linkage import membership
from reid_jax.models import heads
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.settings import build, part
from reid_jax.training.clustering import NOBODY, check_clusters, cluster
from reid_jax.training.optimiser import Optimisation
from reid_jax.training.trainer import Metrics, Variables, spread
from reid_jax.training.unlabelled import Unlabelled
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.model_files import StoredModel

MAX_PROXIES = 8192  # With more, each round trains on a random share of the people.
# The first layers of an OSNet, a ResNet and a transformer. They cost much, and need least change.
EARLY_LAYERS = r"(conv1|bn1|layer1|patch_embed|cls_token|pos_embed|blocks\.[0-3])(\..*)?"
# A feature that is compared by cosine needs batch normalisation last, and no ReLU after it.
HEADS = {"fc512": "fc_bn", "plain": "neck"}

LEARNING_RATES = {"osnet": 1.5e-3, "vit": 2e-5, "dinov2": 2e-5}  # By the start of a trunk's name.
RESNET_LEARNING_RATE = 3.5e-4
EPOCHS, MAX_STEPS = 25, 5_000


@dataclass(frozen=True)
class AdaptSettings(Optimisation):
    steps: int = 0  # 0 is 25 passes over the crops, up to 5,000 steps.
    learning_rate: float = 0.0  # 0 goes by the trunk.
    schedule: Component = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.05
    rounds: int = 8  # Each begins by grouping the crops anew.
    times: bool = True  # Use the crops' times, where they have any.
    # Groups merge over this chance of being one person. It is high, as training makes a wrong merge
    # look right in every later round.
    likely: float = 0.8
    people_per_batch: int = 8  # Of the people that grouping found.
    images_per_person: int = 4  # From as many cameras as can be.
    temperature: float = 0.06  # Of the softmax over the proxies.
    momentum: float = 0.4  # The share of a proxy that stays when it is updated.
    flip_average: bool = True  # The adapted model averages a crop's feature with its mirror's.
    camera_proxies: bool = True  # Or one proxy for each person.
    frozen: str = EARLY_LAYERS  # A pattern of the trunk's modules that do not train.
    augment: Augmentation = field(default_factory=lambda: Augmentation(shift=0.04, erase=0.5))

    def __post_init__(self) -> None:
        dataclasses.replace(part(Optimisation, self), steps=self.steps or 1).check("adapt")
        counts = {"people_per_batch": (2, 1024), "images_per_person": (1, 1024), "rounds": (1, 100)}
        check_range("adapt", self, temperature=(0.01, 1), momentum=(0, 1), likely=(0, 1), **counts)
        try:
            re.compile(self.frozen)
        except re.error as error:
            raise UserError(
                f"adapt.frozen is no regular expression ({error}). Correct it."
            ) from error

    def sized_for(self, crops: int, trunk: str) -> Self:
        """Return the settings with the steps and the learning rate filled in."""
        batch = self.people_per_batch * self.images_per_person
        steps = self.steps or min(math.ceil(EPOCHS * crops / batch), MAX_STEPS)
        rate = self.learning_rate or LEARNING_RATES.get(trunk.split("_")[0], RESNET_LEARNING_RATE)
        return dataclasses.replace(self, steps=steps, learning_rate=rate)


class AdaptTask:
    """It keeps a proxy, a running mean of features, for each person in each camera."""

    name = "adaptation"

    def __init__(
        self,
        settings: AdaptSettings,
        start: StoredModel,
        site: Unlabelled,
        source: Source,
        seed: int,
        dtype: Any,
    ) -> None:
        self.settings, self.site, self.source, self.seed = settings, site, source, seed
        self.round_length = math.ceil(settings.steps / settings.rounds)
        own = dataclasses.replace(
            build(Architecture, start.architecture), stored_size=source.shape[1:3]
        )
        self.start = dataclasses.replace(start, architecture=keyed(own))
        adapted = dataclasses.replace(
            own, head=HEADS.get(own.head, own.head), unit_length=True, flip_average=False
        )
        self.model = Backbone(adapted, dtype=dtype)
        self._known_camera = codes(site.crops.camera, np.array(own.cameras))

    def initial_variables(self, key: Array) -> Variables:
        flat = traverse_util.flatten_dict
        known = traverse_util.unflatten_dict(flat(self.model.shapes()) | flat(self.start.variables))
        variables = self.model.filled(known, key)
        trunk = dict(variables["params"]["trunk"])
        frozen = {
            name: trunk.pop(name)
            for name in list(trunk)
            if re.fullmatch(self.settings.frozen, name)
        }
        images = jax.ShapeDtypeStruct((1, *self.source.shape[1:]), np.uint8)
        width = jax.eval_shape(
            lambda v, x: self.model.apply(v, x, method="embed"), variables, images
        ).shape[1]
        capacity = min(len(self.site), MAX_PROXIES)
        proxies = {
            "features": np.zeros((capacity, width), np.float32),
            "person": np.full(capacity, NOBODY, np.int32),
            "of_crop": np.full(len(self.site), NOBODY, np.int32),
        }
        params = {**variables["params"], "trunk": trunk}
        return {**variables, "params": params, "frozen": frozen, "proxies": proxies}

    def begin_round(self, variables: Variables, step: int) -> Variables:
        model = self._in_training(variables) if step else self.start
        found = cluster(self.site, self.source, model, self.settings.likely)
        if not step:
            check_clusters(found, self.settings.people_per_batch)
        elif found.travellers < self.settings.people_per_batch:
            return variables  # Too few to fill a batch, so the last round's people serve again.
        features, _, person = found
        rows = np.flatnonzero(person != NOBODY)
        # In a random order of people, so that any who do not fit are others in each round.
        shuffled = np.random.default_rng([self.seed, step, 1]).permutation(found.travellers)
        pairs = np.stack(
            [shuffled[person[rows]], self.site.camera[rows] * self.settings.camera_proxies], axis=1
        )
        pairs, proxy = np.unique(pairs, axis=0, return_inverse=True)
        means = unit_length(membership(proxy) @ features[rows])
        proxies = {name: np.full_like(each, NOBODY) for name, each in variables["proxies"].items()}
        count = min(len(pairs), len(proxies["person"]))
        proxies["features"][:count] = means[:count]
        proxies["person"][:count] = pairs[:count, 0]
        proxies["of_crop"][rows] = np.where(proxy < count, proxy, NOBODY)
        return {**variables, "proxies": proxies}

    def follow(self, variables: Variables) -> None:
        proxies, settings = variables["proxies"], self.settings
        self._rows = np.flatnonzero(proxies["of_crop"] != NOBODY).astype(np.int32)
        _, person = np.unique(
            proxies["person"][proxies["of_crop"][self._rows]], return_inverse=True
        )
        shape = settings.people_per_batch, settings.images_per_person
        self._sampler = samplers.AcrossCameras(
            person, self.site.camera[self._rows], *shape, self.seed
        )

    def sample(self, step: int) -> samplers.Batch:
        rows = self._rows[self._sampler(step)["rows"]]
        return {"rows": rows, "camera": self._known_camera[rows]}

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        settings, proxies = self.settings, variables["proxies"]
        augment_key, dropout_key = jax.random.split(key)
        images = augment(
            augment_key, batch["items"], self.model.architecture.size, settings.augment
        )
        applied: Any = self.model.apply(
            _whole(variables),
            images,
            train=True,
            camera=batch["camera"],
            mutable=["batch_stats"],
            rngs=dropout_key,
        )
        outputs, changed = applied
        features, own = heads.unit_length(outputs.feature), proxies["of_crop"][batch["rows"]]
        logits = features @ proxies["features"].T / settings.temperature
        person = proxies["person"]
        loss = losses.contrastive(logits, person[own, None] == person, person != NOBODY)

        seen = heads.unit_length((own[:, None] == own) @ jax.lax.stop_gradient(features))
        moved = settings.momentum * proxies["features"][own] + (1 - settings.momentum) * seen
        proxies = {**proxies, "features": proxies["features"].at[own].set(heads.unit_length(moved))}
        metrics = {"people": person.max() + 1, "spread": spread(outputs.pooled)}
        return loss.mean(), ({**changed, "proxies": proxies}, metrics)

    def trained(self, variables: Variables) -> StoredModel:
        mirrored = dataclasses.replace(
            self.model.architecture, flip_average=self.settings.flip_average
        )
        return StoredModel("backbone", keyed(mirrored), _whole(variables))

    def _in_training(self, variables: Variables) -> StoredModel:
        return StoredModel("backbone", keyed(self.model.architecture), _whole(variables))


def _whole(variables: Variables) -> Variables:
    """Return the backbone's own variables, with its frozen layers back in place."""
    trunk = {**variables["params"]["trunk"], **variables["frozen"]}
    own = {name: each for name, each in variables.items() if name not in ("frozen", "proxies")}
    return {**own, "params": {**variables["params"], "trunk": trunk}}
