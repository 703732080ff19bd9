"""A report's finding: which method won, by how much, and whether that could be chance."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reid_jax.evaluation import intervals
from reid_jax.matching.methods import METHODS

MAX_NAMED = 3  # More methods than that are counted.
MAX_DIGITS = 4
EQUAL = 1e-9
GALLERY, TIMES = "the unlabelled gallery", "the unlabelled gallery and travel times"


def extra_information(name: str) -> str:
    """Return what a method is given beyond the features that every method has."""
    method = METHODS.get(name.partition("+")[0])
    if method is None or method.refinement is None:
        return ""
    return TIMES if method.travel_times else GALLERY


@dataclass(frozen=True)
class Contest:
    """Methods scored on the same people. One that is given more competes only with its like."""

    measure: str
    scores: Mapping[str, np.ndarray]  # As measured, and then in each resample of the people.
    baseline: str = "mean"  # Failing that, `single` or the first.
    lower_wins: bool = False
    digits: int = 1
    extra: Callable[[str], str] = extra_information

    def finding(self, setting: str) -> str:
        """Return one sentence, which opens with `setting`."""
        fair, *informed = self._groups.values()
        if len(self.scores) == 1:
            (name,), (values,) = self.scores, self.scores.values()
            low, high = intervals.ends(values)
            interval = f"[{low:.{self.digits}f}, {high:.{self.digits}f}]"
            clauses = [f"{self._introduced(name)} has {self._figure(name)} {interval}"]
        else:
            clauses = [self._winner(fair), *(self._informed(group[0]) for group in informed)]
        return f"{setting}, {'; '.join(clauses)}."

    @property
    def featured(self) -> list[str]:
        """The methods worth drawing: those that the finding is about, and no fusion at all."""
        matter = {"single", self._baseline, *(group[0] for group in self._groups.values())}
        few = len(self.scores) <= MAX_NAMED + 1
        return [name for name in self.scores if few or name in matter]

    @functools.cached_property
    def _groups(self) -> dict[str, list[str]]:
        """The methods by what they are given, the least first. Within a group the best is first."""
        sign = 1 if self.lower_wins else -1
        ranked = sorted(self.scores, key=lambda name: sign * round(self.scores[name][0], 9))
        # The words for more information are longer.
        given = sorted(dict.fromkeys(map(self.extra, self.scores)), key=len)
        return {each: [name for name in ranked if self.extra(name) == each] for each in given}

    @property
    def _baseline(self) -> str:
        fair = next(iter(self._groups.values()))
        return next(name for name in (self.baseline, "single", *self.scores) if name in fair)

    def _winner(self, ranked: Sequence[str]) -> str:
        best, *rest = ranked
        if not rest:
            return f"{self._introduced(best)} has {self._figure(best)}"
        tied = [name for name in rest if abs(self._gain(best, name)[0]) < EQUAL]
        rest = [name for name in rest if name not in tied]
        title = f"{'lowest' if self.lower_wins else 'best'} {self.measure}"
        verb = f"{named([best, *tied])} tie for" if tied else f"{quoted(best)} has"
        lead = f"{verb} the {title} ({self.scores[best][0]:.{self.digits}f})"
        if given := self.extra(best):
            lead += f" among those that use {given}"
        elif len(self._groups) > 1:
            lead += " on equal terms"
        if not rest:
            return lead
        rival = self._baseline if self._baseline in rest else rest[0]
        gain = self._gain(best, rival)
        # Methods that tie may differ from person to person, and so in their intervals.
        alike = all(abs(self._gain(best, name)).max() < EQUAL for name in tied)
        lead += f"{',' if alike else f', and {quoted(best)} is'} {self._against(best, rival)}"
        close = [name for name in rest if not is_clear(self._gain(best, name))]
        if close and is_clear(gain):
            lead += f", but not clearly better than {named(close, 'others', 'or')}"
        return lead

    def _informed(self, name: str) -> str:
        return f"{self._introduced(name)} is {self._against(name, self._baseline)}"

    def _introduced(self, name: str) -> str:
        return quoted(name) + f", which also uses {self.extra(name)}," * bool(self.extra(name))

    def _figure(self, name: str) -> str:
        return f"{self.measure} {self.scores[name][0]:.{self.digits}f}"

    def _gain(self, name: str, rival: str) -> np.ndarray:
        return self.scores[name] - self.scores[rival]

    def _against(self, name: str, rival: str) -> str:
        return difference(self._gain(name, rival), quoted(rival), self.digits)


def is_clear(gain: np.ndarray) -> bool:
    """Return whether a paired difference's interval leaves out zero."""
    low, high = intervals.ends(gain)
    return low > EQUAL or high < -EQUAL


def difference(gain: np.ndarray, rival: str, digits: int = 1) -> str:
    """Word a paired difference, with enough digits that what is not zero does not read as zero."""
    if abs(gain[0]) < EQUAL:
        return f"the same as {rival}"
    low, high = intervals.ends(gain * np.sign(gain[0]))
    size, clear = abs(gain[0]), is_clear(gain)
    while digits < MAX_DIGITS and not round(low if clear else size, digits):
        digits += 1
    figure = f"{size:.{digits}f} [{low:z.{digits}f}, {high:z.{digits}f}]"
    doubt = "" if clear else " (the interval includes zero)"
    return f"{figure} {'above' if gain[0] > 0 else 'below'} {rival}{doubt}"


def quoted(name: str) -> str:
    """Mark a method's name, since `score` and `mean` would read as words. A phrase needs none."""
    return name if " " in name.partition("(")[0] else f"`{name}`"


def named(names: Sequence[str], plural: str = "methods", conjunction: str = "and") -> str:
    if len(names) > MAX_NAMED:
        return f"{len(names)} {plural}"
    *first, last = map(quoted, names)
    return f" {conjunction} ".join(filter(None, [", ".join(first), last]))
