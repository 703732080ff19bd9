"""Renders sections as one HTML file that needs nothing beside it."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib import rc_context, rcParams, ticker
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from reid_jax.report.sections import Plot, Section

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A camera may be called "$5".
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--"]) * rcParams["axes.prop_cycle"],
    "font.size": 9,
}


def render(
    title: str, notes: Sequence[str], sections: Sequence[Section], settings: str = ""
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("reid_jax", "report"), autoescape=True
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.filters["svg"] = svg
    page = templates.get_template("report.html")
    return page.render(title=title, notes=notes, sections=sections, settings=settings)


def svg(plot: Plot) -> bytes:
    with rc_context(STYLE):
        figure = Figure((5.4, 3.3), layout="constrained")
        axes = figure.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label)
        for name, line in plot.lines.items():
            x: Any = line.x
            (drawn,) = axes.plot(x, line.y, marker="o" if len(x) < 20 else "", ms=3.5, label=name)
            if line.band:
                low, high = zip(*line.band)
                axes.fill_between(x, low, high, color=drawn.get_color(), alpha=0.12, lw=0)
        if plot.log_x:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        elif all(isinstance(x, int) for line in plot.lines.values() for x in line.x):
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        if len(plot.lines) > 1:
            figure.legend(loc="outside right upper", frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return buffer.getvalue()
