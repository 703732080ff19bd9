"""Compares runs: those that differ only in their seed are one setting."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reid_jax.errors import UserError, listed
from reid_jax.evaluation import intervals

MEASURES = ("rank1", "mAP")
FINGERPRINTS = ("code", "data", "weights")  # Shown only where no setting tells two rows apart.
USUAL_METHODS = ("gru_mloss", "mean", "single")  # The first that every run has is compared.


@dataclass(frozen=True)
class Finished:
    """One run's results, with the settings that decide them."""

    source: str
    settings: dict[str, Any]  # By dotted name, without the seed.
    seed: int
    results: dict[str, Any]

    def figures(self) -> dict[str, dict[str, Any]]:
        """Return each method's headline row: over two views and more, where there are any."""
        rows = self.results.get("summary") or self.results["rows"]
        return {row["method"]: row for row in rows if "rank1" in row and "method" in row}


@dataclass(frozen=True)
class Setting:
    runs: Sequence[Finished]  # One for each seed.
    method: str

    def values(self, measure: str) -> np.ndarray:
        return np.array([run.figures()[self.method].get(measure, np.nan) for run in self.runs])

    def resampled(self, measure: str) -> tuple[Any, np.ndarray] | None:
        """Return who was scored, and the mean over the seeds in each resample of those people."""
        each = [run.results.get("by_person", {}) for run in self.runs]
        scored = [(people.get("names"), people.get("weight")) for people in each]
        if any(self.method not in people.get("methods", {}) for people in each):
            return None
        if any(names != scored[0][0] for names, _ in scored):
            return None
        sums = np.mean([people["methods"][self.method][measure] for people in each], axis=0)
        weight = np.mean([weight for _, weight in scored], axis=0)
        who = self.runs[0].figures()[self.method]["protocol"], scored[0][0]
        return who, intervals.resampled_means(sums[:, None], weight[:, None])


def by_setting(runs: Iterable[Finished], method: str = "") -> list[Setting]:
    """Group runs in order of appearance. Of those with one setting and seed, the last counts."""
    groups: dict[str, dict[int, Finished]] = collections.defaultdict(dict)
    for run in runs:
        if method in run.figures() or (not method and run.figures()):
            groups[repr(sorted(run.settings.items()))][run.seed] = run
    if not groups:
        raise UserError(f"None of these runs has figures for {method or 'any method'}.")
    kept = [list(seeds.values()) for seeds in groups.values()]
    shared = method or _shared_method([run for group in kept for run in group])
    return [Setting(group, shared or _own_method(group)) for group in kept]


def _shared_method(runs: Sequence[Finished]) -> str:
    if len({run.settings["experiment"] for run in runs}) > 1:
        return ""
    names = (*USUAL_METHODS, *runs[0].figures())
    return next((name for name in names if all(name in run.figures() for run in runs)), "")


def _own_method(runs: Sequence[Finished]) -> str:
    if not (method := _shared_method(runs)):
        sources = listed(run.source for run in runs)
        raise UserError(f"{sources} share no method. Choose one with --method.")
    return method


def rows(settings: Sequence[Setting], baseline: Setting) -> list[dict[str, Any]]:
    """Return a row for each setting, which starts with what tells it from the others."""
    described = [{**each.runs[0].settings, "method": each.method} for each in settings]
    names = dict.fromkeys(name for each in described for name in each)
    differing = [name for name in names if len({each.get(name) for each in described}) > 1]
    readable = [name for name in differing if name not in FINGERPRINTS]
    if len({tuple(map(each.get, readable)) for each in described}) == len(described):
        differing = readable
    return [
        {name: own.get(name) for name in differing}
        | {"seeds": len(setting.runs)}
        | {name: value for m in MEASURES for name, value in _figures(setting, baseline, m).items()}
        for own, setting in zip(described, settings)
    ]


def _figures(setting: Setting, baseline: Setting, measure: str) -> dict[str, float | None]:
    values, gain = setting.values(measure), [np.nan] * 3
    own, base = setting.resampled(measure), baseline.resampled(measure)
    if setting is not baseline and own and base and own[0] == base[0]:
        gains = own[1] - base[1]
        gain = [gains[0], *np.nanpercentile(gains[1:], [2.5, 97.5])]
    figures = values.mean(), values.std(ddof=1) if len(values) > 1 else np.nan, *gain
    names = (measure + end for end in ("", "_sd", "_gain", "_gain_low", "_gain_high"))
    return {name: None if np.isnan(x) else round(float(x), 4) for name, x in zip(names, figures)}
