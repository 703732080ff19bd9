"""The fusion paper's deployment loop, with a simulated operator."""

import functools

import numpy as np

from reid_jax.errors import UserError
from reid_jax.evaluation import intervals
from reid_jax.evaluation.results import Row
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.matching.methods import COMPARED
from reid_jax.progress import progress_bar
from reid_jax.report.findings import Contest
from reid_jax.report.protocol_sections import caveats
from reid_jax.report.rows import digits_for, lines, row_table
from reid_jax.report.sections import Plot, Section
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.operator import Scan
from reid_jax.retrieval.search import PAGE, Search

Scans = dict[str, np.ndarray]  # A column for each field of Scan, and `person`.

HEADINGS = {"k": "step", "queries": "scans", "wrong_crops_vs_mean": "difference from mean"}
SCANS = (
    "A scan is one look through one camera's list, and a step is its place in the search. "
    "Wrong crops are those passed over before the first true match."
)


def measure(pipeline: Pipeline) -> Outcome:
    config, trials = pipeline.config, pipeline.trials("cmc")
    if not trials.exclude_same_camera:
        raise UserError("The operator searches only other cameras. Leave exclude_same_camera on.")
    methods = Fusions(pipeline).methods(("single", "last_view", *COMPARED[1:]))
    features, coverage, queries = pipeline.features, trials.coverage, trials.probes[0].views[:, 0]
    if config.operator.queries:
        queries = np.random.default_rng(config.seed).permutation(queries)[: config.operator.queries]
    scans: dict[str, Scans] = {}
    with progress_bar("operator", len(methods) * len(queries), "search") as bar:
        for name, method in methods.items():
            gallery = Gallery(
                features["gallery"].anonymous(),
                train=features.training(held_out=False),
                held_out=features.training(held_out=True),
                learned={name: method},
                false_match_rate=config.operator.false_match_rate,
                exact=True,
            )
            made: list[tuple] = []
            for row in queries:
                person, rng = coverage.query_person[row], np.random.default_rng([config.seed, row])
                search = Search(gallery, features["query"].anonymous()[row : row + 1], name)
                own = config.operator.follow(search, coverage.gallery_person == person, rng)
                made += [(person, *scan) for scan in own]
                bar.update()
            scans[name] = dict(zip(("person", *Scan._fields), np.array(made, float).T))

    overall = [_row(name, own, slice(None), scans.get("mean")) for name, own in scans.items()]
    by_step = [
        {**_row(name, own, own["step"] == step, scans.get("mean")), "k": step}
        for name, own in scans.items()
        for step in range(1, int(own["step"].max()) + 1)
    ]
    no_match = [row for name, own in scans.items() for row in _no_match_rows(name, own)]
    pipeline.record.note("The operator is simulated.")
    wrong = {name: _resampled(own["person"], own["wrong_crops"]) for name, own in scans.items()}
    digits = digits_for([row["wrong_crops"] for row in overall])
    contest = Contest("count of wrong crops", wrong, lower_wins=True, digits=digits)
    sections = _sections(overall, by_step, contest)
    if no_match:
        title = f'"No match", calibrated for {config.operator.false_match_rate:.0%} false matches'
        note = "" if config.operator.visit_empty else "False matches need operator.visit_empty."
        errors = [key for key in ("false_matches", "misses") if any(key in r for r in no_match)]
        sections.append(row_table(title, no_match, ["method", "k", *errors], note))
    finding = contest.finding("For each camera that a simulated operator scans")
    return Outcome(finding, by_step + no_match, sections, trials.skipped, {"summary": overall})


def _sections(overall: list[Row], by_step: list[Row], contest: Contest) -> list[Section]:
    gains = ["wrong_crops_vs_mean"] * ("mean" in contest.scores)
    columns = ["queries", "wrong_crops", *gains, "rank1", "first_page"]
    digits = dict.fromkeys(("wrong_crops", *gains), contest.digits)
    table = functools.partial(row_table, headings=HEADINGS, digits=digits)
    plot = functools.partial(Plot, x_label="step", featured=contest.featured)
    note = f"{SCANS}\n{caveats(contest.scores)}".strip()
    return [
        table("Per camera scanned", overall, ["method", *columns], note),
        plot("Wrong crops per camera", y_label="crops", lines=lines(by_step, "k", "wrong_crops")),
        plot("Rank-1", y_label="rank-1 (%)", lines=lines(by_step, "k", "rank1")),
        table("By step", by_step, ["method", "k", *columns], detail=True),
    ]


def _row(name: str, scans: Scans, chosen: np.ndarray | slice, mean: Scans | None) -> Row:
    """Hits count only the cameras that saw the person; wrong crops count every scan."""
    rank, person = scans["rank"][chosen], scans["person"][chosen]
    seen = np.where(np.isnan(rank), np.nan, 100)
    figures = {
        "wrong_crops": scans["wrong_crops"][chosen],
        "rank1": seen * (rank == 1),
        "first_page": seen * (rank <= PAGE),
    }
    if mean and name != "mean":  # Every method scans the same cameras, so the scans pair up.
        figures["wrong_crops_vs_mean"] = figures["wrong_crops"] - mean["wrong_crops"][chosen]
    return {
        "protocol": "operator",
        "method": name,
        "queries": len(rank),
        **_estimates(person, figures),
    }


def _no_match_rows(name: str, scans: Scans) -> list[Row]:
    absent, errors, rows = np.isnan(scans["rank"]), 100 * scans["error"], []
    for views in np.unique(scans["views"][~np.isnan(errors)]):
        own = scans["views"] == views
        figures = {
            "false_matches": np.where(own & absent, errors, np.nan),
            "misses": np.where(own & ~absent, errors, np.nan),
        }
        row = {"protocol": "no_match", "method": name, "k": int(views), "queries": int(own.sum())}
        rows.append(row | _estimates(scans["person"], figures))
    return rows


def _estimates(person: np.ndarray, figures: dict[str, np.ndarray]) -> Row:
    row: Row = {}
    for name, values in figures.items():
        if (known := ~np.isnan(values)).any():
            row |= intervals.estimate(name, _resampled(person[known], values[known]))
    return row


def _resampled(person: np.ndarray, values: np.ndarray) -> np.ndarray:
    people = person.astype(int)
    sums, counts = np.bincount(people, values), np.bincount(people)
    return intervals.resampled_means(sums[:, None], counts[:, None])
