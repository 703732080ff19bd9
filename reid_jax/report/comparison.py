"""A comparison of runs, as a table, CSV or LaTeX."""

from dataclasses import dataclass
from typing import Any

from reid_jax import files
from reid_jax.evaluation.comparison import MEASURES
from reid_jax.report.rows import heading
from reid_jax.report.sections import Table
from reid_jax.settings import shown

LATEX = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\\": r"\textbackslash{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}"}  # After a line's end, a bracket would start an argument.
)


@dataclass(frozen=True)
class Comparison:
    rows: list[dict[str, Any]]
    baseline: int  # The row that gains are measured from.
    methods: list[str]

    def csv(self) -> str:
        cells = [[_cell(value) for value in row.values()] for row in self.rows]
        return files.csv_text([list(self.rows[0]), *cells])

    def table(self) -> str:
        header, *body = self._lines()
        note = (
            "± is the standard deviation over seeds. A gain is over row "
            f"{self.baseline + 1}, with a paired 95% interval\nover the scored people. "
            "It is blank where two rows did not record the same people."
        )
        numbered = [[number, *line] for number, line in enumerate(body, 1)]
        return str(Table("By " + ", ".join(self.methods), ["", *header], numbered, note)) + "\n"

    def latex(self) -> str:
        lines = self._lines()
        header, *body = (" & ".join(c.translate(LATEX) for c in line) + r" \\" for line in lines)
        figures = 1 + 2 * len(MEASURES)
        begin = rf"\begin{{tabular}}{{{'l' * (len(lines[0]) - figures)}{'r' * figures}}}"
        rows = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(rows) + "\n"

    def _lines(self) -> list[list[str]]:
        names = list(self.rows[0])
        settings = names[: names.index("seeds") + 1]
        header = [
            *settings,
            *map(heading, MEASURES),
            *(f"{heading(each)} gain" for each in MEASURES),
        ]
        return [header] + [
            [
                *("" if row[name] is None else shown(row[name]) for name in settings),
                *(_with_spread(row, measure) for measure in MEASURES),
                *(_gain(row, measure) for measure in MEASURES),
            ]
            for row in self.rows
        ]


def _cell(value: Any) -> Any:
    return shown(value) if isinstance(value, tuple | bool) else value


def _with_spread(row: dict[str, Any], measure: str) -> str:
    figures = (row[measure], row[f"{measure}_sd"])
    return " ± ".join(f"{figure:.1f}" for figure in figures if figure is not None)


def _gain(row: dict[str, Any], measure: str) -> str:
    gain, low, high = (row[f"{measure}_gain{end}"] for end in ("", "_low", "_high"))
    return "" if gain is None else f"{gain:+z.1f} [{low:+z.1f}, {high:+z.1f}]"
