"""Finds where a plot's lines would cover each other."""

import itertools
from collections.abc import Iterator

import numpy as np

from reid_jax.report.sections import Plot

NEAR = 0.018  # Of the plot's height.


class Overlaps:
    def __init__(self, plot: Plot, banded: bool) -> None:
        lines = {name: line for name, line in plot.lines.items() if len(line.x)}
        # Each line is read at every line's points, so that they need not share any.
        self.x = np.unique([x for line in lines.values() for x in line.x])
        scale = np.log if plot.log_x else np.asarray
        self.y = {}
        for name, line in lines.items():
            x, y = np.array(sorted(zip(line.x, line.y)), float).T
            self.y[name] = np.interp(scale(self.x), scale(x), y, np.nan, np.nan)
        drawn = [y for line in lines.values() for y in line.y if np.isfinite(y)]
        drawn += [end for line in lines.values() for end in np.ravel(line.band) if banded]
        self.near = NEAR * np.ptp(drawn or [0])

    def at(self, name: str, x: float) -> list[str]:
        """Return the lines that pass through one of this line's points, in their order."""
        point = int(np.searchsorted(self.x, x))
        return self._group(name, slice(point, point + 1))

    def stretches(self, name: str) -> Iterator[tuple[list[str], np.ndarray, np.ndarray]]:
        """Yield the lines that run with this one, and its points for as long as they do."""
        segments = (self._group(name, slice(i, i + 2)) for i in range(len(self.x) - 1))
        start = 0
        for group, run in itertools.groupby(segments):
            stop = start + len(list(run))
            if group:
                yield group, self.x[start : stop + 1], self.y[name][start : stop + 1]
            start = stop

    def _group(self, name: str, points: slice) -> list[str]:
        """A line joins the first group whose first line is near, so every member finds the same."""
        groups: list[list[str]] = []
        for other, y in self.y.items():
            if np.isfinite(y[points]).all():
                near = (g for g in groups if abs(self.y[g[0]] - y)[points].max() <= self.near)
                if group := next(near, None):
                    group.append(other)
                else:
                    groups.append([other])
        return next((group for group in groups if name in group), [])
