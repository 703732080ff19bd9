"""The finding, tables and plots of a protocol's rows."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from reid_jax.evaluation import intervals
from reid_jax.evaluation.results import Row, SumsByMethod, fused_ks
from reid_jax.evaluation.scoring import MetricSums
from reid_jax.report.findings import GALLERY, Contest, extra_information
from reid_jax.report.rows import cmc_plot, counted, grouped, lines, row_table, with_interval
from reid_jax.report.sections import Plot, Section, Table

# A report of several protocols takes its finding from the first of these that it has.
TITLES = {
    "fsp": "Fixed Set Protocol",
    "vsp": "Variable Set Protocol",
    "cmc": "Single query",
    "single_shot": "Single shot",
}
RERANKED = "single is re-ranked by k-reciprocal neighbours."


def run_notes(meta: Row) -> list[str]:
    notes = [f"Data: {meta['data']}", *meta["notes"]]
    if meta["skipped_queries"]:
        notes.append(f"Skipped {meta['skipped_queries']:,} queries that have no match to find.")
    return notes


def caveats(methods: Iterable[str]) -> str:
    given = collections.defaultdict(list)
    for name in methods:
        given[extra_information(name)].append(name)
    return "\n".join(f"Also uses {what}: {', '.join(own)}." for what, own in given.items() if what)


def protocol_finding(sums: SumsByMethod, rows: Sequence[Row]) -> str:
    protocol, own = _by_interest(rows)[0]
    if protocol in ("fsp", "vsp"):
        views = "two or more views" if any(row["k"] > 1 for row in own) else "one view"
        setting = f"With {views} under the {TITLES[protocol]}"
    else:
        setting = f"With a {TITLES[protocol].lower()}"
    return _contest(sums[protocol], own).finding(setting)


def protocol_sections(
    sums: SumsByMethod, rows: Sequence[Row], summary: Sequence[Row]
) -> list[Section]:
    sections: list[Section] = []
    for protocol, own in _by_interest(rows):
        title, most = TITLES[protocol], max(row["k"] for row in own)
        methods, featured = grouped(own, "method"), _contest(sums[protocol], own).featured
        note = f"{RERANKED * _is_reranked(own)}\n{caveats(methods)}".strip()
        last = [row for row in own if row["k"] == most]
        cmc = cmc_plot(f"{title}: CMC with {counted(most, 'view')}", last, featured)
        if most == 1:
            sections += [*_every_row(title, own, note, detail=False), cmc]
            continue
        averages = {row["method"]: row for row in summary if row["protocol"] == protocol}
        sections.append(_by_views(title, methods, averages, note))
        sections += [
            Plot(f"{title}: {name}", "views", f"{name} (%)", lines(own, "k", key), False, featured)
            for key, name in (("mAP", "mAP"), ("rank1", "rank-1"))
        ]
        sections += [cmc, *_every_row(title, own, note, detail=True)]
    return sections


def _by_interest(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    """Return each protocol's rows, the finding's first. With one view, there is nothing to fuse."""

    def place(item: tuple[str, list[Row]]) -> tuple[bool, int]:
        protocol, own = item
        is_idle = protocol in ("fsp", "vsp") and all(row["k"] == 1 for row in own)
        return is_idle, list(TITLES).index(protocol)

    return sorted(grouped(rows, "protocol").items(), key=place)


def _is_reranked(rows: Sequence[Row]) -> bool:
    return any(row.get("reranked") for row in rows)


def _contest(methods: Mapping[str, MetricSums], rows: Sequence[Row]) -> Contest:
    def extra(name: str) -> str:
        return GALLERY if name == "single" and _is_reranked(rows) else extra_information(name)

    scores = {name: intervals.resampled(s, "mAP", fused_ks(s)) for name, s in methods.items()}
    return Contest("mAP", scores, extra=extra)


def _by_views(
    title: str, methods: dict[str, list[Row]], averages: dict[str, Row], note: str
) -> Table:
    """The average and its gain come first, so that many views cannot push them out of sight."""
    first = next(iter(methods.values()))
    gains = ["mAP gain over mean"] if "mean" in methods else []
    body = []
    for name, own in methods.items():
        average, *each = (f"{r['rank1']:.1f} / {r['mAP']:.1f}" for r in [averages[name], *own])
        gain = (with_interval(averages[name], "mAP_vs_mean") for _ in gains)
        body.append([name, average, *gain, *each])
    counts = ["queries", "", *("" for _ in gains), *(f"{row['queries']:,}" for row in first)]
    header = ["method", "2 or more views", *gains, *(counted(row["k"], "view") for row in first)]
    return Table(f"{title}: rank-1 / mAP", header, [*body, counts], note)


def _every_row(title: str, rows: Sequence[Row], note: str, detail: bool) -> list[Table]:
    """Return two tables, since one would be wider than a page."""
    gains = [name for name in ("rank1_vs_mean", "mAP_vs_mean") if any(name in row for row in rows)]
    keys = ["method", *["k"] * detail]
    headline = [*keys, "queries", "rank1", "mAP", *gains]
    others = [*keys, "rank5", "rank10", "mAP_trapezoid", "mINP"]
    return [
        row_table(f"{title}, with 95% intervals", rows, headline, note, detail),
        row_table(f"{title}: other measures", rows, others, detail=detail),
    ]
