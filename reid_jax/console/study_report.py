"""A user study's figures: each method beside the unfused searches that it took turns with."""

import collections
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import NamedTuple

from reid_jax.console.record import Record
from reid_jax.console.study import IDLE_SECONDS, NO_FUSION, Step, is_worked, steps
from reid_jax.report.sections import Line, Plot, Section, Table
from reid_jax.retrieval.log import Log

NOTES = (
    "A step is one confirmation. Its time runs from the start, or from the camera that was settled "
    f"before it, and leaves out pauses and silences of {IDLE_SECONDS} seconds or more.",
    "List length is the confirmed crop's rank, counting the crops above it that were rejected.",
    "A wrong confirmation counts against accuracy, and is left out of time and list length. "
    "Accuracy needs labelled people.",
)
MEASURES = ("confirmations", "right (%)", "seconds", "list length")


class Figures(NamedTuple):
    confirmations: int
    accuracy: float | None
    seconds: float | None
    list_length: float | None


class Arm(NamedTuple):
    method: str
    searches: int
    abandoned: int
    steps: Sequence[Step]

    @property
    def name(self) -> str:
        return "no fusion" if self.method == NO_FUSION else self.method

    def figures(self, step: int | None = None) -> Figures:
        own = [each for each in self.steps if step in (None, each.number)]
        counted = [each for each in own if each.correct is not False]
        return Figures(
            len(own),
            _mean(None if each.correct is None else 100 * each.correct for each in own),
            _mean(each.seconds for each in counted),
            _mean(each.list_length for each in counted),
        )

    def by_step(self) -> dict[int, Figures]:
        return {step: self.figures(step) for step in sorted({each.number for each in self.steps})}


def comparisons(log: Log) -> list[tuple[Arm, Arm]]:
    """Return each method that was studied, and its arm without fusion."""
    records = collections.defaultdict(list)
    for search in log.studied():
        records[search["compares"] or NO_FUSION, search["method"]].append(Record(log, search["id"]))

    def arm(compares: str, method: str) -> Arm:
        worked = [record for record in records[compares, method] if is_worked(record.in_force)]
        abandoned = len(records[compares, method]) - len(worked)
        return Arm(method, len(worked), abandoned, [s for record in worked for s in steps(record)])

    methods = dict.fromkeys(compares for compares, _ in records)
    return [(arm(method, method), arm(method, NO_FUSION)) for method in methods]


def finding(pairs: Sequence[tuple[Arm, Arm]]) -> str:
    parts = []
    for fused, plain in pairs:
        ours, theirs = fused.figures(), plain.figures()
        if ours.seconds is not None and theirs.seconds is not None:
            facts = f"{fused.searches} and {plain.searches} searches"
            if ours.accuracy is not None and theirs.accuracy is not None:
                facts += f", {ours.accuracy:.0f}% and {theirs.accuracy:.0f}% right"
            parts.append(
                f"with {fused.name} a confirmation took {ours.seconds:.1f} seconds, against "
                f"{theirs.seconds:.1f} with no fusion ({facts})"
            )
    if not parts:
        return "Each arm first needs a confirmation that is not wrong."
    return f"On average, {'; '.join(parts)}."


def sections(pairs: Sequence[tuple[Arm, Arm]]) -> list[Section]:
    found: list[Section] = []
    for pair in pairs:
        title, by_step = f"{pair[0].name} against no fusion", [arm.by_step() for arm in pair]
        overall = [[a.name, a.searches, a.abandoned, *_cells(a.figures())] for a in pair]
        rows = [
            [arm.name, step, *_cells(figures)]
            for arm, own in zip(pair, by_step)
            for step, figures in own.items()
        ]
        fused, plain = (
            {step: f.seconds for step, f in own.items() if f.seconds} for own in by_step
        )
        ratios = {step: fused[step] / plain[step] for step in fused if step in plain}
        lengths = {
            arm.name: _line({step: f.list_length for step, f in own.items() if f.list_length})
            for arm, own in zip(pair, by_step)
        }
        found += [
            Table(title, ["arm", "searches", "abandoned", *MEASURES], overall),
            Table(f"{title}, by step", ["arm", "step", *MEASURES], rows),
        ]
        if ratios:
            line = {pair[0].name: _line(ratios)}
            found += [
                Plot("Time with fusion over time without", "step", "ratio", line),
                Plot("List length", "step", "crops", lengths),
            ]
    return found


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return mean(known) if known else None


def _cells(figures: Figures) -> list[object]:
    return [figures.confirmations, *("" if each is None else f"{each:.1f}" for each in figures[1:])]


def _line(points: dict[int, float]) -> Line:
    return Line(list(points), list(points.values()))
