"""The tables and plots of a protocol's rows."""

import collections
from collections.abc import Iterable, Sequence

from reid_jax.evaluation.results import HEADLINE, Row
from reid_jax.report.sections import Line, Plot, Section, Table

TITLES = {
    "cmc": "Single query",
    "single_shot": "Single shot",
    "fsp": "Fixed Set Protocol",
    "vsp": "Variable Set Protocol",
}
SETTINGS = ("learning_rate", "l2", "m_weight")  # Shown in full.
NOTES = {
    "adaptive": "adaptive also uses the unlabelled gallery crops of every camera.",
    "adaptive_time": "adaptive_time also uses travel times, so it stands apart from the others.",
}


def run_notes(meta: Row) -> list[str]:
    notes = [f"Data: {meta['data']}", *meta["notes"]]
    if meta["skipped_queries"]:
        notes.append(f"Skipped {meta['skipped_queries']:,} queries that have no match to find.")
    return notes


def caveats(methods: Iterable[str]) -> str:
    return "\n".join(NOTES[name] for name in methods if name in NOTES)


def with_interval(row: Row, name: str, digits: int = 1) -> str:
    if name not in row:
        return ""
    style = f"{'+' if '_vs_' in name else ''}.{digits}f"
    low, high = row[f"{name}_ci"]
    return f"{row[name]:{style}} [{low:{style}}, {high:{style}}]"


def row_table(
    title: str, rows: Sequence[Row], columns: Sequence[str], note: str = "", detail: bool = False
) -> Table:
    """Return some of the rows' keys as a table, each figure with its interval if it has one."""

    def cell(row: Row, name: str) -> object:
        if f"{name}_ci" in row:
            return with_interval(row, name)
        value = row.get(name, "")
        return f"{value:.1f}" if isinstance(value, float) and name not in SETTINGS else value

    return Table(
        title, columns, [[cell(row, name) for name in columns] for row in rows], note, detail
    )


def grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return dict(groups)


def lines(rows: Sequence[Row], x: str, y: str, by: str = "method") -> dict[str, Line]:
    """Return a line for each group. Intervals are drawn while they would not hide each other."""
    groups = grouped(rows, by)
    banded = len(groups) <= 3 and all(f"{y}_ci" in row for row in rows)
    return {
        str(name): Line(
            [row[x] for row in own],
            [row[y] for row in own],
            [row[f"{y}_ci"] for row in own] if banded else (),
        )
        for name, own in groups.items()
    }


def protocol_sections(rows: Sequence[Row], summary: Sequence[Row] = ()) -> list[Section]:
    sections: list[Section] = []
    for protocol, own in grouped(rows, "protocol").items():
        title, most = TITLES[protocol], max(row["k"] for row in own)
        methods = grouped(own, "method")
        note = caveats(methods)
        if most > 1:
            averages = {row["method"]: row for row in summary if row["protocol"] == protocol}
            sections += [
                _by_views(title, methods, averages, note),
                Plot(f"{title}: rank-1", "views", "rank-1 (%)", lines(own, "k", "rank1")),
                Plot(f"{title}: mAP", "views", "mAP (%)", lines(own, "k", "mAP")),
            ]
        curves = {
            row["method"]: Line(range(1, len(row["cmc"]) + 1), row["cmc"])
            for row in own
            if row["k"] == most
        }
        sections += [
            Plot(f"{title}: CMC with {most} view(s)", "rank", "found (%)", curves),
            _every_row(title, own, note, detail=most > 1),
        ]
    return sections


def _by_views(
    title: str, methods: dict[str, list[Row]], averages: dict[str, Row], note: str
) -> Table:
    first = next(iter(methods.values()))
    gains = ["mAP gain over mean"] if "mean" in methods else []
    body = [
        [
            name,
            *(f"{row['rank1']:.1f} / {row['mAP']:.1f}" for row in [*own, averages[name]]),
            *(with_interval(averages[name], "mAP_vs_mean") for _ in gains),
        ]
        for name, own in methods.items()
    ]
    counts = ["queries", *(f"{row['queries']:,}" for row in first), "", *("" for _ in gains)]
    header = ["method", *(f"k = {row['k']}" for row in first), "k > 1", *gains]
    return Table(f"{title}: rank-1 / mAP with k views", header, [*body, counts], note)


def _every_row(title: str, rows: Sequence[Row], note: str, detail: bool) -> Table:
    gains = [name for name in ("rank1_vs_mean", "mAP_vs_mean") if any(name in row for row in rows)]
    if any(row.get("reranked") for row in rows):
        note = f"single is re-ranked by k-reciprocal neighbours.\n{note}".strip()
    columns = ["method", "k", "queries", *HEADLINE, *gains]
    return row_table(f"{title}, with 95% intervals", rows, columns, note, detail)
