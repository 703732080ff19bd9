"""Rows of results, as tables with words for headers and as lines."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from reid_jax.evaluation.results import Row
from reid_jax.report.sections import Line, Plot, Table

HEADINGS = {
    "k": "views",
    "rank1": "rank-1",
    "rank5": "rank-5",
    "rank10": "rank-10",
    "mAP_trapezoid": "trapezoid mAP",
    "mAP_seed_range": "mAP's range over seeds",
    "first_page": "on the first page (%)",
    "false_matches": "false matches (%)",
    "misses": "misses (%)",
    "m_weight": "m-loss weight",
    "l2": "L2 penalty",
    "searched": "clusters searched",
    "share": "gallery searched (%)",
    "shortlist_recall": "shortlist's recall (%)",
    "ms_per_query": "ms a query",
}
BASELINES = {"default": "the default", "previous": "one view fewer"}
SETTINGS = ("learning_rate", "l2", "m_weight")  # Shown in full.
LAST_RANKS = (5, 10, 20, 50)
SHOWN_RISE = 0.9  # A CMC is drawn until it has made this share of its rise.


def heading(key: str) -> str:
    """Return the words for one of a row's keys."""
    measure, _, baseline = key.partition("_vs_")
    if baseline:
        return f"{heading(measure)} gain over {BASELINES.get(baseline, baseline)}"
    if key.endswith("_spread"):
        return f"{heading(key.removesuffix('_spread'))}'s standard deviation"
    return HEADINGS.get(key, key.replace("_", " "))


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def digits_for(values: Sequence[float]) -> int:
    """Return the decimals, from one to three, that give a typical value three figures."""
    typical = np.median(values)
    return 1 if typical >= 10 else 2 if typical >= 1 else 3


def with_interval(row: Row, name: str, digits: int = 1) -> str:
    if name not in row:
        return ""
    style = f"{'+' if '_vs_' in name else ''}z.{digits}f"
    low, high = row[f"{name}_ci"]
    return f"{row[name]:{style}} [{low:{style}}, {high:{style}}]"


def row_table(
    title: str,
    rows: Sequence[Row],
    columns: Sequence[str],
    note: str = "",
    detail: bool = False,
    *,
    headings: Mapping[str, str] = {},
    digits: Mapping[str, int] = {},
) -> Table:
    """Return some of the rows' keys as a table, each figure with its interval if it has one."""

    def cell(row: Row, name: str) -> object:
        value, decimals = row.get(name, ""), digits.get(name, 1)
        if f"{name}_ci" in row:
            return with_interval(row, name, decimals)
        if isinstance(value, float) and name not in SETTINGS:
            return f"{value:z.{decimals}f}"
        return f"{value:,}" if isinstance(value, int) else value

    header = [headings.get(name, heading(name)) for name in columns]
    return Table(title, header, [[cell(r, name) for name in columns] for r in rows], note, detail)


def grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return dict(groups)


def lines(rows: Sequence[Row], x: str, y: str, by: str = "method") -> dict[str, Line]:
    """Return a line for each group of the rows that have `y`."""
    return {
        str(name): Line(
            [row[x] for row in own],
            [row[y] for row in own],
            [row[f"{y}_ci"] for row in own if f"{y}_ci" in row],
        )
        for name, own in grouped([row for row in rows if y in row], by).items()
    }


def cmc_plot(title: str, rows: Sequence[Row], featured: Sequence[str] = ()) -> Plot:
    """Curves differ at the first ranks, so the axis is logarithmic and ends where they level."""
    curves = np.array([row["cmc"] for row in rows])
    rise = curves - curves[:, :1]
    last = next(n for n in LAST_RANKS if (rise[:, n - 1] >= SHOWN_RISE * rise[:, -1]).all())
    drawn = {row["method"]: Line(range(1, last + 1), row["cmc"][:last]) for row in rows}
    return Plot(title, "rank", "found (%)", drawn, log_x=True, featured=featured)
