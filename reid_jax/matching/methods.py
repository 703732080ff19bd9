"""A method is a fusion of views, with an optional refinement of the gallery and a prior."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from reid_jax import components
from reid_jax.errors import UserError, check_choice
from reid_jax.features import Crops
from reid_jax.matching import fusions
from reid_jax.matching.fusions import Fusion

# Linking compares every pair of crops, one camera at a time.
MAX_REFINED_CROPS, MAX_REFINED_CAMERAS = 250_000, 1_000


@dataclass(frozen=True)
class Refinement:
    local: bool = False  # Link within each camera alone, and whiten by the training people.
    centre: bool = True  # Take off what each camera adds.
    whiten: bool = True
    rounds: int = 4  # Of averaging along the links.


@dataclass(frozen=True)
class Method:
    fusion: Callable[[Crops], Fusion]  # Given the gallery, after any refinement.
    refinement: Refinement | None = None
    travel_times: bool = False  # A prior, in both the links and the distance.
    learned: bool = False  # A trained network, which is costly and knows only plain features.
    plain_with_one_view: bool = False  # One view gives its Euclidean distances, as `single` does.

    @property
    def links_cameras(self) -> bool:
        return self.refinement is not None and not self.refinement.local

    @property
    def reads_times(self) -> bool:
        return self.travel_times or isinstance(self.fusion, components.Part)  # A user's may.

    def why_unusable(self, gallery: Crops) -> str:
        """Return why it cannot run on this data, or nothing if it can."""
        if self.travel_times and gallery.time is None:
            return "it needs times for the gallery"
        if self.refinement and len(gallery) > MAX_REFINED_CROPS:
            return f"it takes galleries of up to {MAX_REFINED_CROPS:,} crops"
        if self.refinement and len(set(gallery.camera.tolist())) > MAX_REFINED_CAMERAS:
            return f"it takes up to {MAX_REFINED_CAMERAS:,} cameras"
        return ""

    def shortfall(self, train: Crops | None) -> str:
        """Return what it runs without on this data, if anything."""
        if self.refinement and self.refinement.local and not train:
            return "whitening, as there are no labelled training people"
        return ""


def _plain(fusion: Callable[[Crops], Fusion]) -> Method:
    return Method(fusion, plain_with_one_view=True)


METHODS = {
    "single": _plain(fusions.FirstView),
    "last_view": _plain(fusions.LastView),
    "mean": _plain(fusions.Mean),
    "max": _plain(fusions.Max),
    "score": _plain(fusions.Score),
    "max_prob": _plain(fusions.MaxProbability),
    "unit_mean": Method(fusions.UnitMean),
    "adaptive_local": Method(fusions.Cosine, Refinement(local=True, centre=False)),
    "adaptive": Method(fusions.Cosine, Refinement()),
    "adaptive_time": Method(fusions.Cosine, Refinement(), travel_times=True),
}
POOLING = ("single", "mean", "max", "score", "max_prob")
GRUS = ("gru", "gru_mloss")  # A run trains these.
COMPARED = (*POOLING, "unit_mean", *GRUS, "adaptive_local", "adaptive", "adaptive_time")


def method_named(name: str, methods: Mapping[str, Method] = METHODS) -> Method:
    """Return a preset, or for a name like `adaptive+max`, its refinement with another's fusion."""
    if name in methods:
        return methods[name]
    if "+" not in name.partition("(")[0]:
        return _own(name, "method", methods)
    first, _, second = name.partition("+")
    check_choice("refinement", first, [key for key, each in methods.items() if each.refinement])
    plain = {key: each for key, each in methods.items() if not (each.refinement or each.learned)}
    fusion = (plain.get(second) or _own(second, "fusion", plain)).fusion
    return dataclasses.replace(methods[first], fusion=fusion)


def _own(name: str, what: str, presets: Collection[str]) -> Method:
    """Return a user's method: a class that is made from the gallery, as any fusion is."""
    if not re.match(r"[\w.-]+[.:]", name):
        check_choice(what, name, presets)
    return Method(components.find(what, name, {}))


def check_names(names: Sequence[str]) -> None:
    for name in names:
        method_named(name, METHODS | dict.fromkeys(GRUS, Method(fusions.Mean, learned=True)))


def check_usable(methods: Mapping[str, Method], gallery: Crops) -> None:
    for name, method in methods.items():
        if reason := method.why_unusable(gallery):
            raise UserError(f"The method {name} cannot run: {reason}. Choose another.")


def shortfalls(methods: Mapping[str, Method], train: Crops | None) -> list[str]:
    """Return a note for each method that lacks one of its parts on this data."""
    missing = {name: method.shortfall(train) for name, method in methods.items()}
    return [ran_without(name, part) for name, part in missing.items() if part]


def ran_without(name: str, part: str) -> str:
    return f"{name} ran without {part}."
