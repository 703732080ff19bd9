"""The second paper's experiments: the box alone, the colour cascade, and a learned shortlist."""

from reid_jax.errors import UserError
from reid_jax.evaluation import results
from reid_jax.evaluation.results import Row
from reid_jax.evaluation.scoring import Tally
from reid_jax.experiments import published, siamese
from reid_jax.experiments.cascade import Cascade, crop_recall_rows
from reid_jax.experiments.findings import Findings
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import FeatureSet
from reid_jax.report.protocol_sections import lines, row_table
from reid_jax.report.sections import Line, Plot, Section, Table

MAX_PRINTED_ANSWERS = 50


def measure(pipeline: Pipeline) -> Findings:
    config = pipeline.config
    if config.data.features:
        raise UserError("The Siamese network needs images. Give data.root, not data.features.")
    pipeline.plan("cmc")
    cascade = Cascade(pipeline)
    if features := _features(pipeline):
        cascade.add_features(features)

    by_split = [siamese.box_alone(split) for split in pipeline.splits()]
    alone = {
        "protocol": "single_shot",
        "method": "siamese",
        **results.row(Tally.of_splits(by_split), 1),
    }
    alone["rank1_by_split"] = [round(each.means(1)["rank1"], 4) for each in by_split]
    pipeline.ledger.stages["siamese"] = siamese.siamese_stage(pipeline)
    accuracy, answers = cascade.accuracy_rows(siamese.trained_siamese(pipeline))
    recall, by_crop = cascade.recall_rows(), crop_recall_rows(pipeline, features)
    grid = siamese.grid(pipeline) if config.cascade.grid else []

    shortlist = ["clusters", "searched", "shortlist_recall"]
    counts, errors = (values.tolist() for values in cascade.elbow)
    title = f"{len(answers)} probes against {len(cascade.gallery.person)} subjects"
    sections: list[Section] = [
        row_table("The box alone, single shot", [alone], ["method", "rank1", "rank5", "rank10"]),
        row_table(
            f"The cascade, split by {config.cascade.split}: {title}",
            accuracy,
            ["method", *shortlist, "shortlist_size", "rank1", "rank5", "ms_per_query"],
        ),
        row_table("The colour shortlist, over every probe", recall, [*shortlist, "share"]),
        *published.beside_hierarchical(pipeline.dataset.layout, alone, accuracy),
        Table(
            "Ranked names",
            ["probe", "shortlisted", "best first"],
            [[a["probe"], a["shortlisted"], ", ".join(a["ranked"])] for a in answers],
            detail=len(answers) > MAX_PRINTED_ANSWERS,
        ),
        Plot(
            f"The elbow curve; K = {cascade.clusters}",
            "clusters",
            "error",
            {"": Line(counts, errors)},
        ),
        Plot("CMC with and without clustering", "rank", "found (%)", _curves(accuracy)),
    ]
    if by_crop:
        title, curves = "Shortlists of single crops", lines(by_crop, "share", "shortlist_recall")
        sections += [
            Plot(title, "share of the gallery searched (%)", "recall (%)", curves, log_x=True),
            row_table(title, by_crop, ["method", *shortlist, "share"], detail=True),
        ]
    if grid:
        sections.append(row_table("Five validation splits", grid, ["learning_rate", "l2", "rank1"]))
    extra = {"answers": answers, "elbow": {"clusters": counts, "error": errors}}
    return Findings(
        [alone, *accuracy, *recall, *by_crop, *grid], sections, cascade.plan.skipped, extra
    )


def _features(pipeline: Pipeline) -> FeatureSet | None:
    """Return the features of `cascade.backbone`: a finished run, or `train` for this config's."""
    run = pipeline.config.cascade.backbone
    if run != "train":
        return pipeline.changed(model=run).embedded if run else None
    lacking = pipeline.model and "backbone" not in pipeline.model.stages
    return None if lacking else pipeline.embedded


def _curves(rows: list[Row]) -> dict[str, Line]:
    """Return the CMC of each method's first row, which has the chosen number of clusters."""
    first = {row["method"]: row for row in reversed(rows)}
    return {name: Line(range(1, 21), first[name]["cmc"][:20]) for name in reversed(first)}
