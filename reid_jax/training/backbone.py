"""Training a backbone to tell the training people apart."""

import dataclasses
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from reid_jax.data import samplers
from reid_jax.data.augment import augment
from reid_jax.data.feeds import Source
from reid_jax.errors import UserError, listed
from reid_jax.labels import codes, natural_order
from reid_jax.matching.clips import Frames
from reid_jax.models.backbone import Architecture, Backbone, Outputs
from reid_jax.progress import note
from reid_jax.settings import part
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.objective import Objective
from reid_jax.training.starting_weights import StartingWeights
from reid_jax.training.trainer import Metrics, Validated, Variables, spread
from reid_jax.training.validation import Validation
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.model_files import StoredModel

LOSSES, BEST = "losses", "best"  # The losses' place in each collection, and a collection of ours.


class BackboneTask:
    name = "backbone"

    def __init__(
        self,
        settings: BackboneSettings,
        source: Source,
        people: np.ndarray,
        seed: int,
        dtype: Any,
        cameras: np.ndarray | None = None,
        validation: Validation | None = None,
        frames: Frames | None = None,
    ) -> None:
        """Without `frames`, each crop is a track of its own."""
        self.source, self.seed, self.validation = source, seed, validation
        cameras = np.full(len(people), "") if cameras is None else cameras
        if settings.sees_cameras and not settings.cameras:
            settings = dataclasses.replace(settings, cameras=tuple(natural_order(cameras).tolist()))
        self._person, self._camera = codes(people), codes(cameras)
        self._models_camera = codes(cameras, np.array(settings.cameras))
        if settings.cameras and (unknown := natural_order(cameras[self._models_camera < 0])).size:
            note(f"The model has no place for camera {listed(unknown)}, and trains it as unknown.")
        classes = int(self._person.max(initial=-1)) + 1
        if classes < 2:
            raise UserError(f"Training needs at least 2 people; the train split has {classes}.")
        self._frames = frames or Frames.of(np.arange(len(people)))
        self._sampler = samplers.Checked(
            settings.sampler_part(),
            person=self._person,
            camera=self._camera,
            track=self._frames.track,
            people_per_batch=settings.people_per_batch,
            images_per_person=settings.images_per_person,
            seed=seed,
        )
        self.settings = settings.sized(self._sampler.batches_per_epoch)
        self.model = Backbone(
            part(Architecture, settings), classes, settings.dropout, dtype, settings.drop_path
        )
        self._shapes = self.model.traced()
        self._embedding_paths = _embedding_paths(self.model.architecture, self._shapes[1])
        self._objective = Objective(settings.used_losses)
        times = settings.validations if validation else 0
        self.validate_every = math.ceil(self.settings.steps / times) if times else 0

    def initial_variables(self, key: Array) -> Variables:
        outputs, variables = self._shapes
        if self.settings.weights:
            weights = StartingWeights(self.settings.weights)
            variables = weights.applied(variables, self.model.architecture)
        variables = self.model.filled(variables, key)

        def of_losses(key: Array) -> Any:
            labels = jnp.arange(self._sampler.batch_size) % 2
            zeros = jax.tree.map(lambda x: jnp.zeros((len(labels), *x.shape[1:]), x.dtype), outputs)
            offered = self._offered(zeros, labels, labels, jnp.zeros((), int))
            return self._objective.init(jax.random.fold_in(key, 1), **offered)

        variables = _joined(variables, jax.jit(of_losses)(key))
        self.settings.check_patterns(variables["params"])
        if self.settings.keep_best:
            best = {"mAP": np.float32(-1), "step": np.int32(0), "model": self._needed(variables)}
            variables[BEST] = best
        return variables

    def sample(self, step: int) -> samplers.Batch:
        count = self.settings.replicas
        rows = np.concatenate([self._sampler(step * count + each) for each in range(count)])
        if (length := self.settings.clip_frames) > 1:
            rng = np.random.default_rng([self.seed, step, 1])  # Apart from the sampler's draws.
            clips = self._frames.clips(self._frames.track[rows], length, rng)
            rows = clips.ravel().astype(np.int32)
        columns = {"person": self._person, "camera": self._camera, "known": self._models_camera}
        return {"rows": rows} | {name: column[rows] for name, column in columns.items()}

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        count = self.settings.replicas
        if count == 1:
            return self._replica_loss(variables, batch, key, step)
        batches = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        each = jax.vmap(self._replica_loss, (None, 0, 0, None))
        results = each(variables, batches, jax.random.split(key, count), step)
        return jax.tree.map(lambda x: x.mean(0).astype(x.dtype), results)

    def validate(self, variables: Variables, step: int) -> Validated:
        assert self.validation
        model = self._needed(variables)
        scores = self.validation.scores(self.model.architecture, model)
        if BEST in variables and scores["mAP"] > variables[BEST]["mAP"]:
            best = {"mAP": np.float32(scores["mAP"]), "step": np.int32(step), "model": model}
            variables = {**variables, BEST: best}
        return Validated(variables, scores)

    def trained(self, variables: Variables) -> StoredModel:
        model = variables[BEST]["model"] if BEST in variables else self._needed(variables)
        return StoredModel("backbone", keyed(self.model.architecture), model)

    def _replica_loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        settings = self.settings
        person, camera = (batch[name][:: settings.clip_frames] for name in ("person", "camera"))
        augment_key, dropout_key = jax.random.split(key)
        images = augment(augment_key, batch["items"], settings.size, settings.augment)
        mutable = [name for name in variables if name not in ("params", BEST)]
        applied: Any = self.model.apply(
            variables,
            images,
            train=True,
            person=batch["person"],
            camera=batch["known"],
            frames=settings.clip_frames,
            mutable=mutable,
            rngs=dropout_key,
        )
        outputs, changed = applied
        applied = self._objective.apply(
            {name: each[LOSSES] for name, each in variables.items() if LOSSES in each},
            **self._offered(outputs, person, camera, step),
            mutable=mutable,
            rngs=jax.random.fold_in(dropout_key, 1),
        )
        (loss, metrics), own_changes = applied
        metrics["accuracy"] = (outputs.logits.argmax(-1) == person).mean()
        return loss, (_joined(changed, own_changes), {**metrics, "spread": spread(outputs.pooled)})

    def _offered(
        self, outputs: Outputs, person: Array, camera: Array, step: Array
    ) -> dict[str, Any]:
        run = {"settings": self.settings, "classes": self.model.classes, "step": step}
        return outputs._asdict() | {"person": person, "camera": camera} | run

    def _needed(self, variables: Variables) -> Variables:
        """Leave out what only training uses, such as the classifier of the training people."""
        flat = traverse_util.flatten_dict(variables)
        return traverse_util.unflatten_dict({path: flat[path] for path in self._embedding_paths})


def _embedding_paths(architecture: Architecture, in_training: Variables) -> list[tuple[str, ...]]:
    """Return the variables that a feature needs, and make sure that they are the same ones."""
    needed = traverse_util.flatten_dict(Backbone(architecture).shapes())
    if any(0 in variable.shape for variable in needed.values()):
        raise UserError(
            f"Outside training, {architecture.head} gets 0 `classes`. Make its classifier under "
            "`if classes:`."
        )

    def numbered(paths: Any) -> set[tuple[tuple[str, ...], str, str]]:
        return {
            (path[1:depth], found[1], found[2])
            for path in paths
            for depth, name in enumerate(path[:-1])
            if (found := re.fullmatch(r"([A-Z]\w*)_(\d+)", name))
        }

    kept, trained = numbered(needed), traverse_util.flatten_dict(in_training)
    shifted = {each[:2] for each in numbered(trained) ^ kept} & {each[:2] for each in kept}
    untrained = [".".join(path[1:]) for path in needed if path not in trained]
    if odd := [kind for _, kind in shifted] + untrained:
        raise UserError(
            f"The model makes other layers in training than after it ({listed(odd, 3)}), and Flax "
            "would mix up their weights. Make every layer of the feature in training too, and give "
            "a `name` to each that only training makes."
        )
    return list(needed)


def _joined(variables: Variables, of_losses: Variables) -> Variables:
    own = {name: {**variables.get(name, {}), LOSSES: v} for name, v in of_losses.items() if v}
    return {**variables, **own}
