"""The settings of a backbone's training."""

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from reid_jax import components
from reid_jax.components import Component, Part
from reid_jax.data.augment import Augmentation
from reid_jax.data.samplers import SAMPLERS
from reid_jax.errors import UserError, check_choice, check_range, listed
from reid_jax.models.backbone import Architecture
from reid_jax.models.trunks import TRUNKS
from reid_jax.training.objective import terms
from reid_jax.training.optimiser import Optimisation


@dataclass(frozen=True)
class BackboneSettings(Optimisation, Architecture):
    weights: str = ""  # A re-ID model, or ImageNet weights. Empty trains from scratch.
    also_train_on: tuple[str, ...] = ()  # More roots, whose training people join in.
    epochs: float = 0.0  # The length in passes over the data, in place of `steps`.
    people_per_batch: int = 16  # Someone with too few images fills their share by repeating them.
    images_per_person: int = 4  # Of each of those.
    # Empty is `tracks` where the data has them, and otherwise `people`, or `images` with no triplet
    # loss. Or `identity_epochs`, `across_cameras`.
    sampler: Component = ""
    # Above 1, each image that is drawn becomes a clip: this many frames of its track, averaged
    # before the head.
    clip_frames: int = 1
    # Batches that train side by side, each with its own batch statistics and hard mining. 0 is one
    # for each device. With 1, the devices share one batch.
    replicas: int = 1
    losses: tuple[Component, ...] = ("identity", "triplet")  # They add up, each times its `weight`.
    triplet: str = "soft"  # Or `hinge`, or `none`.
    margin: float = 0.3  # Of the hinge.
    label_smoothing: float = 0.1  # Of the identity loss.
    dropout: float = 0.0  # Before the linear classifier.
    drop_path: float = 0.0  # The chance that an image skips the last block. It rises from 0.
    part_rates: tuple[str, ...] = ()  # Multiples of the learning rate, such as `trunk=0.1,bias=2`.
    frozen: str = ""  # A pattern of the parts that do not train, such as `trunk.layer[12]`.
    frozen_until: float = 1.0  # The share of the steps that they stay so for.
    validations: int = 0  # How often to score the held-out people while training.
    keep_best: bool = False  # Keep the weights with the best of those scores, and not the last.
    augment: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("backbone")
        check_choice("backbone.triplet", self.triplet, ("soft", "hinge", "none"))
        shares = dict.fromkeys(("label_smoothing", "frozen_until"), (0, 1.0))
        shares |= dict.fromkeys(("dropout", "drop_path"), (0, 0.99))
        counts = dict.fromkeys(("epochs", "margin", "replicas", "validations"), (0, math.inf))
        counts |= {"people_per_batch": (2, math.inf), "images_per_person": (1, math.inf)}
        counts["clip_frames"] = (1, math.inf)
        check_range("backbone", self, **shares, **counts)
        if not list(terms(self.used_losses)):
            raise UserError("backbone.losses is empty. Name at least one.")
        self.sampler_part()
        self._patterns()
        if self.keep_best and not self.validations:
            raise UserError("backbone.keep_best has no effect while validations is 0. Set both.")

    @property
    def used_losses(self) -> tuple[str, ...]:
        dropped = "triplet" if self.triplet == "none" else ""
        return tuple(each for each in self.losses if each.partition("(")[0] != dropped)

    def sampler_part(self) -> Part:
        return components.find("backbone.sampler", self.sampler or self._crop_sampler, SAMPLERS)

    def on_tracks(self) -> Self:
        """Return the settings for data with tracks. An empty sampler is left to mean that of crops.

        So a stage's key tells the two apart, and naming that one finds the stages that it trained.
        """
        named = "" if self.sampler == self._crop_sampler else self.sampler or "tracks"
        return dataclasses.replace(self, sampler=named)

    @property
    def _crop_sampler(self) -> str:
        return "images" if self.triplet == "none" else "people"

    def sized(self, batches_per_epoch: float) -> Self:
        """Return the settings as they are trained: in steps, and scaled to the replicas.

        They see as many images in fewer steps. The rate grows in proportion under SGD (Goyal et
        al., arXiv:1706.02677), and otherwise with the root (Malladi et al., arXiv:2205.10287).
        """
        steps_per_epoch = max(round(batches_per_epoch / self.replicas), 1)
        steps = math.ceil(self.epochs * steps_per_epoch or self.steps / self.replicas)
        power = 1 if components.parse(self.optimiser).attribute == "sgd" else 0.5
        rate = self.learning_rate * self.replicas**power
        epochs = steps / steps_per_epoch
        return dataclasses.replace(self, steps=steps, epochs=epochs, learning_rate=rate)

    def for_schedule(self) -> dict[str, Any]:
        epoch = {"steps_per_epoch": round(self.steps / self.epochs)} if self.epochs else {}
        return super().for_schedule() | epoch | {"replicas": self.replicas}

    def check_patterns(self, params: Any) -> None:
        """Refuse a pattern that names no parameter, as it must be a slip."""
        names = jax.tree.leaves(_by_name(lambda name, _: name, params))
        for text, pattern, _ in self._patterns():
            if not any(map(pattern.search, names)):
                parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
                raise UserError(f"{text} names no part of this model. It has {listed(parts, 20)}.")

    def trainable(self, params: Any) -> Any:
        """Where parts stay frozen throughout, this spares the work of their gradients."""

        def seen(name: str, leaf: Any) -> Any:
            is_fixed = self.frozen_until == 1 and self._is_frozen(name)
            return jax.lax.stop_gradient(leaf) if is_fixed else leaf

        return _by_name(seen, params)

    def transformation(self) -> optax.GradientTransformation:
        if not self._patterns():
            return super().transformation()

        # An optimiser's moments follow the gradient meanwhile, so a thawed part starts gently.
        def by_part(updates: Any, step: Any, params: Any = None) -> tuple[Any, Any]:
            thawed = step >= math.ceil(self.frozen_until * self.steps)

            def scaled(name: str, update: Any) -> Any:
                rates = [rate for _, pattern, rate in self._patterns() if pattern.search(name)]
                factor = math.prod(rate for rate in rates if rate is not None)
                return update * factor * (thawed if self._is_frozen(name) else 1)

            return _by_name(scaled, updates), step + 1

        counting = optax.GradientTransformation(lambda _: jnp.zeros((), int), by_part)
        return optax.chain(super().transformation(), counting)

    def _is_frozen(self, name: str) -> bool:
        return any(rate is None and pattern.search(name) for _, pattern, rate in self._patterns())

    def _patterns(self) -> list[tuple[str, re.Pattern[str], float | None]]:
        """Return each pattern with its multiple of the rate, which the frozen one has none of."""
        try:
            rated = [each.rpartition("=") for each in self.part_rates]
            given: list[tuple[str, float | None]] = [(text, float(rate)) for text, _, rate in rated]
            given += [(self.frozen, None)] * bool(self.frozen)
            return [(text, re.compile(rf"(^|\.)({text})($|\.)"), rate) for text, rate in given]
        except (ValueError, re.error) as error:
            raise UserError(
                f"backbone.frozen or backbone.part_rates cannot be read ({error}). Give a regular "
                "expression such as trunk.layer[12], and for a rate add its multiple: trunk=0.1."
            ) from None

    def idle(self) -> Iterator[tuple[tuple[str, ...], str]]:
        """Yield the settings that have no effect beside the others, with the cause."""
        trunk, _, head = self.parts()
        readers = {
            term.part.name for term in terms(self.used_losses) if term.part.takes("settings")
        }
        if not trunk.takes("drop_path"):
            yield ("drop_path",), f"{self.trunk} does not take it"
        if self.trunk not in TRUNKS and not any(
            each.takes("architecture") for each in self.parts()
        ):
            options = ("last_stride", "stem", "ibn", "non_local", "patch_stride", "jigsaw")
            yield options, f"{self.trunk} does not take `architecture`"
        if not head.takes("width"):
            yield ("head_width",), f"{self.head} has no layer of that width"
        if head.takes("classes"):
            yield ("dropout",), f"{self.head} is its own classifier"
        if readers <= {"triplet"}:
            yield ("label_smoothing",), "there is no identity loss"
        if readers <= {"identity"} and self.triplet != "none":
            yield ("triplet", "margin"), "backbone.losses has no triplet loss"
        if readers <= {"identity", "triplet"} and self.triplet != "hinge":
            yield ("margin",), "backbone.triplet is not hinge"
        if not self.frozen:
            yield ("frozen_until",), "nothing is frozen"
        if not self._parts()[1].takes("warmup") or "warmup_epochs" in self.schedule:
            yield ("warmup",), f"the schedule is {self.schedule}"
        if self.epochs:
            yield ("steps",), "backbone.epochs takes its place"


def _by_name(function: Any, params: Any) -> Any:
    """Map over parameters with their names, such as `trunk.layer1.0.conv1.kernel`."""
    return jax.tree.map_with_path(
        lambda path, leaf: function(".".join(each.key for each in path), leaf), params
    )
