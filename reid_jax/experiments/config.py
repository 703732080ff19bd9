"""Every setting of a run, and the base that the files in `configs/` start from."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax

from reid_jax.components import Component
from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.evaluation.protocols import Rules
from reid_jax.experiments.datasets import DataSettings
from reid_jax.experiments.recipes import RECIPES, recipe_values
from reid_jax.matching.methods import check_names
from reid_jax.models.published import DEFAULT
from reid_jax.retrieval.operator import Operator
from reid_jax.settings import build, dotted_hints, nested
from reid_jax.training.adaptation import AdaptSettings
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.fit import Loop
from reid_jax.training.fusion import FusionSettings
from reid_jax.training.siamese import SiameseSettings

if TYPE_CHECKING:
    from ml_collections import ConfigDict

ALWAYS = ("experiment", "recipe", "seed", "model", "data", "train", "backbone", "fusion", "eval")
SECTIONS = {  # That each experiment has besides.
    "cmc": (),
    "fsp": (),
    "vsp": (),
    "adapt": ("adapt",),
    "studies": ("studies",),
    "operator_loop": ("operator",),
    "hierarchical": ("siamese", "cascade"),
}


@dataclass(frozen=True)
class EvalSettings(Rules):
    methods: tuple[Component, ...] = ()  # Empty is every method that applies.
    rerank: bool = False  # k-reciprocal re-ranking, under CMC.
    single_shot: bool = False  # In place of CMC's whole gallery.
    splits: int = 1  # Repeat on this many random splits by person.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names(self.methods)
        check_range("eval", self, splits=(1, 100))


@dataclass(frozen=True)
class StudySettings:
    names: tuple[str, ...] = ()  # Empty is every study.
    seeds: int = 3  # GRUs trained for each setting.
    m_weights: tuple[float, ...] = (0.001, 0.01, 0.1, 1.0, 10.0)  # The values of lambda to try.
    test_orders: int = 50  # Random orders of the cameras.

    def __post_init__(self) -> None:
        check_range("studies", self, seeds=(1, 100), test_orders=(1, 10_000))


@dataclass(frozen=True)
class CascadeSettings:
    split: str = "cameras"  # Or `frames`: each person's frames are divided at random.
    clusters: int = 0  # 0 is the knee of the elbow curve.
    sweep: tuple[int, ...] = (100, 200, 300, 500)  # More numbers of clusters to try.
    searched: tuple[int, ...] = (1, 2, 10)  # Nearest clusters. The first gives the ranked names.
    backbone: str = ""  # A run whose features also make a shortlist, or `train` for this config's.
    grid: bool = False  # Also run the paper's grid of learning rate and decay: 25 trainings.

    def __post_init__(self) -> None:
        check_choice("cascade.split", self.split, ("cameras", "frames"))
        check_range("cascade", self, clusters=(0, math.inf))
        if not self.searched or min(self.searched + self.sweep) < 1:
            raise UserError(
                "cascade.searched and cascade.sweep take numbers from 1 up, like 1,2,10."
            )


@dataclass(frozen=True)
class Config:
    experiment: str = "fsp"  # What is measured. A file of your own that names none gets `cmc`.
    recipe: str = ""  # The one that the other settings start from.
    seed: int = 0  # Of the weights, batches, augmentation, held-out people and a protocol's draws.
    model: str = ""  # Anything that --model takes. Its stages are used in place of training.
    data: DataSettings = field(default_factory=DataSettings)
    train: Loop = field(default_factory=Loop)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    fusion: FusionSettings = field(default_factory=FusionSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    studies: StudySettings = field(default_factory=StudySettings)
    operator: Operator = field(default_factory=Operator)
    siamese: SiameseSettings = field(default_factory=SiameseSettings)
    cascade: CascadeSettings = field(default_factory=CascadeSettings)

    def __post_init__(self) -> None:
        check_range("config", self, seed=(0, 2**31 - 1))
        if not self.knows_tracks and (self.eval.frames_per_track or self.backbone.clip_frames > 1):
            raise UserError(
                f"The {self.experiment} experiment does not use tracks. Leave out "
                "eval.frames_per_track and backbone.clip_frames."
            )

    @property
    def knows_tracks(self) -> bool:
        """The Siamese paper makes its own subjects out of frames, whatever their tracks."""
        return self.experiment != "hierarchical"

    @property
    def rules(self) -> Rules:
        return self.eval if self.knows_tracks else dataclasses.replace(self.eval, tracks=False)

    def on_these_devices(self) -> Self:
        """Return the config with its number of replicas filled in."""
        replicas = self.backbone.replicas or jax.device_count()
        return dataclasses.replace(
            self, backbone=dataclasses.replace(self.backbone, replicas=replicas)
        )

    def check_data(self) -> None:
        """Refuse data and a recipe that do not go together."""
        data, recipe = self.data, self.recipe
        if self.experiment == "adapt" and (
            data.features or recipe not in ("", "base") or not self.model
        ):
            raise UserError("`adapt` takes a model and images, and no recipe or feature file.")
        if data.root and data.features:
            raise UserError("Give data.root or data.features, not both.")
        for_images = ("test_people", "resplit", "validation", "skip_bad_images")
        if data.features and (ignored := [name for name in for_images if getattr(data, name)]):
            raise UserError(
                f"data.{ignored[0]} applies to images, not a feature file. Leave it out."
            )
        if recipe == "features" and data.held_out:
            raise UserError("A feature file marks its own held-out people, in `train_held_out`.")
        if data.normalize and not data.features:
            raise UserError("data.normalize applies to a feature file. Set backbone.unit_length.")
        if (data.root or data.features) and not (recipe or self.model):
            raise UserError(
                "Your own data needs a recipe after the colon, as in "
                f"configs/{self.experiment}.py:small. The recipes: {', '.join(RECIPES)}. To train "
                "nothing, give --config.model=NAME, from `reid-jax models`."
            )
        if recipe and bool(data.features) != (recipe == "features"):
            raise UserError("The `features` recipe and --config.data.features=FILE go together.")
        if recipe not in ("", "base", "demo", "features") and not (
            data.root or data.similar_clothes
        ):
            raise UserError(f"The `{recipe}` recipe needs --config.data.root=FOLDER or a CSV.")


def recipe_config(experiment: str, recipe: str) -> Config:
    start = {"model": DEFAULT} if experiment == "adapt" else {}
    return build(Config, nested(recipe_values(experiment, recipe) | start))


def settings_of(experiment: str) -> dict[str, Any]:
    """Return the type of each setting that an experiment has, by dotted name."""
    sections = (*ALWAYS, *SECTIONS[experiment])
    return {name: hint for name, hint in dotted_hints(Config) if name.split(".")[0] in sections}


def base_config(experiment: str, recipe: str = "", *sections: str) -> ConfigDict:
    """Return an experiment's settings, locked, for a config file to change."""
    from ml_collections import ConfigDict

    values = dataclasses.asdict(recipe_config(experiment, recipe))
    own = {name: values[name] for name in (*ALWAYS, *SECTIONS[experiment], *sections)}
    # A component may be given as a function. The types are checked when the run starts.
    return ConfigDict(own | {"seeds": (), "sweep": ()}, type_safe=False).lock()
