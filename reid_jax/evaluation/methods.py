"""The fusion methods that need no training run. To add one, add a line to METHODS."""

from collections.abc import Sequence

from reid_jax.errors import check_choice
from reid_jax.evaluation import matchers
from reid_jax.evaluation.matchers import Method
from reid_jax.features import FeatureSet

METHODS: dict[str, Method] = {
    "single": matchers.Score,  # Scoring gives it one view at a time.
    "mean": matchers.Mean,
    "max": matchers.Max,
    "score": matchers.Score,
    "max_prob": matchers.MaxProbability,
    "unit_mean": matchers.UnitMean,
}
POOLING = ("single", "mean", "max", "score", "max_prob")
GRUS = ("gru", "gru_mloss")
EVERY_METHOD = (*POOLING, "unit_mean", *GRUS)


def check_methods(names: Sequence[str]) -> None:
    for name in names:
        check_choice("method", name, (*METHODS, *GRUS))


def applicable(names: Sequence[str], features: FeatureSet) -> list[str]:
    return list(names)


def check_needs(names: Sequence[str], features: FeatureSet) -> None:
    pass
