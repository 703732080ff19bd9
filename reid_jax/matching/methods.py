"""The fusion methods that need no training run. To add one, add a line to METHODS."""

import functools
from collections.abc import Sequence

from reid_jax.errors import UserError, check_choice
from reid_jax.features import Crops
from reid_jax.labels import natural_order
from reid_jax.matching import fusions
from reid_jax.matching.fusions import Matcher, Method

# Linking compares every pair of crops, and keeps candidates for every camera.
MAX_ADAPTIVE_CROPS, MAX_ADAPTIVE_CAMERAS = 250_000, 100


def _adaptive(gallery: Crops, train: Crops | None, **options: bool) -> Matcher:
    from reid_jax.matching.adaptive import Adaptive  # SciPy is slow to import.

    return Adaptive(gallery, train, **options)


METHODS: dict[str, Method] = {
    "single": fusions.FirstView,
    "last_view": fusions.LastView,
    "mean": fusions.Mean,
    "max": fusions.Max,
    "score": fusions.Score,
    "max_prob": fusions.MaxProbability,
    "unit_mean": fusions.UnitMean,
    "adaptive_local": functools.partial(_adaptive, local=True),
    "adaptive": _adaptive,
    "adaptive_time": functools.partial(_adaptive, timed=True),
}
POOLING = ("single", "mean", "max", "score", "max_prob")
LINKS_CAMERAS = ("adaptive", "adaptive_time")
GRUS = ("gru", "gru_mloss")
COMPARED = (*POOLING, "unit_mean", *GRUS, "adaptive_local", "adaptive", "adaptive_time")


def check_names(names: Sequence[str]) -> None:
    for name in names:
        check_choice("method", name, (*METHODS, *GRUS))


def why_unusable(name: str, gallery: Crops, train: Crops | None) -> str:
    """Return why a method cannot run on this data, or nothing if it can."""
    if name == "adaptive_time" and (not train or train.time is None or gallery.time is None):
        return "it needs labelled training people, and times for them and for the gallery"
    if name.startswith("adaptive") and len(gallery) > MAX_ADAPTIVE_CROPS:
        return f"it takes galleries of up to {MAX_ADAPTIVE_CROPS:,} crops"
    if name.startswith("adaptive") and len(natural_order(gallery.camera)) > MAX_ADAPTIVE_CAMERAS:
        return f"it takes up to {MAX_ADAPTIVE_CAMERAS} cameras"
    return ""


def check_usable(names: Sequence[str], gallery: Crops, train: Crops | None) -> None:
    for name in names:
        if reason := why_unusable(name, gallery, train):
            raise UserError(f"The method {name} cannot run: {reason}. Choose another.")
