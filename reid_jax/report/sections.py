"""What a report is made of. Tables also print as text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

WITH_INTERVAL = re.compile(r"(\S*\d) (\[[-+\d.]+, [-+\d.]+\])")
BRACKETS = "Brackets hold 95% intervals. A difference whose interval includes zero may be chance."


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    detail: bool = False  # Folded in the page, and left out of the terminal.

    def __str__(self) -> str:
        lines = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(text_width, column)) for column in zip(*lines)]
        text = []
        for name, *rest in lines:
            after, *before = (" " * (w - text_width(c)) for c, w in zip([name, *rest], widths))
            text.append("  ".join([name + after, *map(str.__add__, before, rest)]))
        rule = "-" * text_width(text[0])
        return "\n".join(filter(None, [self.title, rule, text[0], rule, *text[1:], self.note]))


@dataclass(frozen=True)
class Line:
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    band: Sequence[Sequence[float]] = ()  # The ends of each point's 95% interval.


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    log_x: bool = False
    featured: Sequence[str] = ()  # The lines that matter, if not all. The rest are a click away.


@dataclass(frozen=True)
class Strip:
    """A row of crops. A ranked list also has the views that asked, and which crops are right."""

    label: str
    views: Sequence[bytes]
    crops: Sequence[bytes]
    right: Sequence[bool]


@dataclass(frozen=True)
class Strips:
    title: str
    strips: Sequence[Strip] = field(default_factory=list)


Section = Table | Plot | Strips


def text_width(text: str) -> int:
    """Return the columns that text takes: two for a Japanese character, none for an accent."""
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in spacing)


def explained(notes: Sequence[str], finding: str, sections: Sequence[Section]) -> list[str]:
    """Return the notes that add to the finding, and what brackets mean if there are any."""
    cells = (c for each in sections if isinstance(each, Table) for row in each.rows for c in row)
    bracketed = any(WITH_INTERVAL.search(str(text)) for text in (finding, *cells))
    return [*[BRACKETS] * bracketed, *(note for note in notes if note != finding)]


def as_text(finding: str, notes: Sequence[str], sections: Sequence[Section]) -> str:
    tables = [each for each in sections if isinstance(each, Table) and not each.detail]
    parts = [finding, *map(str, tables), "\n".join(explained(notes, finding, tables))]
    return "\n\n".join(filter(None, parts))
