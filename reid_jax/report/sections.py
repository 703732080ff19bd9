"""What a report is made of. Tables also print as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    detail: bool = False  # Folded in the page, and left out of the terminal.

    def __str__(self) -> str:
        lines = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines))
        text = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in lines
        ]
        rule = "-" * len(text[0])
        return "\n".join(filter(None, [self.title, rule, text[0], rule, *text[1:], self.note]))


@dataclass(frozen=True)
class Line:
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    band: Sequence[Sequence[float]] = ()  # A low and a high for each point.


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    log_x: bool = False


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


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join(str(s) for s in sections if isinstance(s, Table) and not s.detail)
