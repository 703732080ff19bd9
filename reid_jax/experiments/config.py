"""Every setting of a run, and the base that the files in `configs/` start from."""

import dataclasses
import math
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.evaluation.protocols import Rules
from reid_jax.experiments.datasets import DataSettings
from reid_jax.experiments.recipes import RECIPES, SIAMESE_RECIPES
from reid_jax.matching.methods import check_names
from reid_jax.retrieval.operator import Operator
from reid_jax.settings import build
from reid_jax.training.adaptation import AdaptSettings
from reid_jax.training.backbone import BackboneSettings
from reid_jax.training.fit import Loop
from reid_jax.training.fusion import FusionSettings
from reid_jax.training.siamese import SiameseSettings

ALWAYS = ("experiment", "recipe", "seed", "model", "data", "train", "backbone", "fusion", "eval")


@dataclass(frozen=True)
class EvalSettings(Rules):
    methods: tuple[str, ...] = ()  # Empty is every method that applies.
    rerank: bool = False
    single_shot: bool = False  # In place of CMC's whole gallery.
    splits: int = 1  # Repeat on this many random splits by person.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names(self.methods)
        check_range("eval", self, splits=(1, 100))


@dataclass(frozen=True)
class StudySettings:
    names: tuple[str, ...] = ()  # Empty is every study.
    seeds: int = 3
    m_weights: tuple[float, ...] = (0.001, 0.01, 0.1, 1.0, 10.0)
    test_orders: int = 50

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
    experiment: str = "fsp"
    recipe: str = ""
    seed: int = 0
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

    def check_data(self) -> None:
        """Refuse data and a recipe that do not go together."""
        data, recipe = self.data, self.recipe
        if self.experiment == "adapt" and (data.features or recipe or not self.model):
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
        if recipe not in ("", "demo", "features") and not (data.root or data.similar_clothes):
            raise UserError(f"The `{recipe}` recipe needs --config.data.root=FOLDER or a CSV.")


def recipe_config(experiment: str, recipe: str) -> Config:
    recipes = SIAMESE_RECIPES if experiment == "hierarchical" else RECIPES
    check_choice("recipe", recipe or "demo", recipes)
    return build(Config, {"experiment": experiment, "recipe": recipe, **recipes[recipe or "demo"]})


def base_config(experiment: str, recipe: str, *sections: str) -> ConfigDict:
    """Return a locked config with the usual sections and those named."""
    values = dataclasses.asdict(recipe_config(experiment, recipe))
    return ConfigDict({name: values[name] for name in (*ALWAYS, *sections)}).lock()
