"""Draws a plot as SVG. Text stays text, for the browser to draw in whatever font has it."""

import io
import math
import textwrap
import threading
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reid_jax.report.colours import colour
from reid_jax.report.overlaps import Overlaps
from reid_jax.report.sections import Plot, text_width

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A camera may be called "$5".
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
}
WIDTH, HEIGHT, TEXT_LINE = 5.4, 3.1, 0.15  # Inches.
MAX_BANDS = 3  # More would hide each other.
MAX_MARKED_POINTS = 9
NAME_COLUMNS = 32  # Longer names of categories are wrapped.
DASH = 5  # In line widths.

_drawing = threading.Lock()  # The style and the warning filters belong to the whole process.


def svg(plot: Plot) -> bytes:
    with _drawing, rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        buffer = io.BytesIO()
        figure(plot).savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return buffer.getvalue()


def figure(plot: Plot) -> Figure:
    return _dots(plot) if _by_category(plot) else _curves(plot)


def caption(plot: Plot) -> str:
    """Say what the marks mean."""
    if _by_category(plot):
        return "Bars are 95% intervals." * _shows_intervals(plot)
    together = Overlaps(plot, _shows_intervals(plot))
    shared = any(len(group) > 1 for name in plot.lines for group, *_ in together.stretches(name))
    bands = "Bands are 95% intervals. " * _shows_intervals(plot)
    return (bands + "Lines that run together take turns as dashes." * shared).strip()


def _shows_intervals(plot: Plot) -> bool:
    return len(plot.lines) <= MAX_BANDS and any(len(line.band) for line in plot.lines.values())


def _by_category(plot: Plot) -> bool:
    return any(isinstance(x, str) for line in plot.lines.values() for x in line.x)


def _curves(plot: Plot) -> Figure:
    drawn = Figure((WIDTH, HEIGHT), layout="constrained")
    axes = drawn.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label)
    for name, line in plot.lines.items():
        if len(line.band) and _shows_intervals(plot):
            low, high = zip(*line.band)
            axes.fill_between(np.array(line.x), low, high, color=colour(name), alpha=0.12, lw=0)
    _draw(axes, plot)
    xs = [x for line in plot.lines.values() for x in line.x]
    whole = all(isinstance(x, int) for x in xs)
    if plot.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if whole else (1,)))
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    elif whole:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(ticker.ScalarFormatter(useOffset=False))
    axes.grid(alpha=0.25)
    return drawn


def _draw(axes: Axes, plot: Plot) -> None:
    """Where lines run together they take turns as dashes, and their points nest as rings."""
    together = Overlaps(plot, _shows_intervals(plot))
    for name, line in plot.lines.items():
        style: dict[str, Any] = {"color": colour(name), "lw": 1.8}
        axes.plot(np.array(line.x), line.y, color=colour(name), lw=0.6, zorder=1.9)  # Joins dashes.
        for group, x, y in together.stretches(name):
            turn, others = group.index(name), len(group) - 1
            dashes = (DASH * (len(group) - turn), (DASH, DASH * others)) if others else "-"
            axes.plot(x, y, linestyle=dashes, **style)
        for at, height in zip(np.array(line.x), line.y) if len(line.x) <= MAX_MARKED_POINTS else ():
            group = together.at(name, at) or [name]
            size = 4.5 * math.sqrt(len(group) - group.index(name))
            axes.plot(at, height, "o", ms=size, mew=0, zorder=3, **style)


def _dots(plot: Plot) -> Figure:
    """Give each category a row of its own, so that no names collide."""
    names = list(dict.fromkeys(str(x) for line in plot.lines.values() for x in line.x))
    labels = [_wrapped(name) for name in names]
    row = TEXT_LINE * max(0.6 * len(plot.lines), *(len(label) + 0.6 for label in labels))
    height = row * len(names) + 0.75
    margin = 0.15 + 0.075 * max(text_width(text) for label in labels for text in label)
    # Margins are fixed, since only the browser knows how wide a name is.
    drawn = Figure((WIDTH, height))
    axes = drawn.add_axes((margin / WIDTH, 0.5 / height, 0.97 - margin / WIDTH, 1 - 0.75 / height))
    drawn.text(0.01, 1 - 0.17 / height, plot.x_label, fontweight="bold")
    for index, (name, line) in enumerate(plot.lines.items()):
        shift = 0.7 * ((index + 0.5) / len(plot.lines) - 0.5)
        rows = [names.index(str(x)) + shift for x in line.x]
        axes.plot(line.y, rows, "o", color=colour(name), ms=4)
        if len(line.band) and _shows_intervals(plot):
            low, high = zip(*line.band)
            axes.hlines(rows, low, high, color=colour(name), lw=1, alpha=0.6)
    for index, label in enumerate(labels):
        middle = (0.5 + row * (len(names) - index - 0.5)) / height
        drawn.text(0.01, middle, "\n".join(label), va="center")
        axes.axhline(index + 0.5, color="black", lw=0.5, alpha=0.15)
    axes.set(xlabel=plot.y_label, yticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    return drawn


def _wrapped(name: str) -> list[str]:
    has_wide = text_width(name) > len(name)
    return textwrap.wrap(name, NAME_COLUMNS // (1 + has_wide)) or [""]
