"""Renders sections as one HTML file that needs nothing beside it, and runs no script."""

import base64
import dataclasses
from collections.abc import Sequence

import jinja2

from reid_jax.report import plots
from reid_jax.report.colours import colour
from reid_jax.report.sections import WITH_INTERVAL, Plot, Section, explained


def render(
    title: str, finding: str, notes: Sequence[str], sections: Sequence[Section], settings: str = ""
) -> str:
    """`finding` is one sentence, which opens the page."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("reid_jax", "report"), autoescape=True
    )
    templates.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "colour": colour,
        "featured": _featured,
        "caption": plots.caption,
        "svg": plots.svg,
        "with_interval": lambda cell: WITH_INTERVAL.fullmatch(str(cell)),
    }
    return templates.get_template("report.html").render(
        title=title,
        finding=finding,
        notes=explained(notes, finding, sections),
        sections=sections,
        settings=settings,
    )


def _featured(plot: Plot) -> Plot:
    lines = {name: line for name, line in plot.lines.items() if name in plot.featured}
    return dataclasses.replace(plot, lines=lines or plot.lines)
