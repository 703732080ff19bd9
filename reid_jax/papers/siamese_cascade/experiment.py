"""The second paper's experiments: the box alone, the colour cascade, and a learned shortlist."""

from reid_jax.errors import UserError
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import FeatureSet
from reid_jax.papers.siamese_cascade import box, published
from reid_jax.papers.siamese_cascade.cascade import Cascade
from reid_jax.papers.siamese_cascade.recall import crop_recall_rows
from reid_jax.report.findings import Contest
from reid_jax.report.rows import cmc_plot, grouped, lines, row_table
from reid_jax.report.sections import Line, Plot, Section, Table

MAX_PRINTED_ANSWERS = 50
SHORTLIST = ("clusters", "searched", "shortlist_recall")
ACCURACY = ("method", *SHORTLIST, "shortlist_size", "rank1", "rank5", "ms_per_query")
ANSWERS = ("probe", "shortlisted", "best first")
EXTRA = {"feature_cascade": "a backbone's features"}


def measure(pipeline: Pipeline) -> Outcome:
    config = pipeline.config
    if config.data.features:
        raise UserError("The Siamese network needs images. Give data.root, not data.features.")
    pipeline.trials("cmc")  # Refuse unusable data before anything trains.
    cascade = Cascade(pipeline.dataset, config.cascade, config.seed)
    pipeline.record.columns_read.add("mask")
    if features := _features(pipeline):
        cascade.add_features(features)

    alone = box.single_shot_row(pipeline)
    pipeline.record.stages["siamese"] = box.siamese_stage(pipeline)
    accuracy, answers, rank1 = cascade.rank(box.trained_siamese(pipeline))
    by_subject = cascade.colour_recall_rows()
    by_crop = crop_recall_rows(pipeline.dataset, features, config.seed)
    grid = box.grid(pipeline) if config.cascade.grid else []

    counts, errors = (values.tolist() for values in cascade.elbow)
    elbow = f"The elbow curve; K = {cascade.clusters[0]}"
    sizes = f"{len(answers)} probes against {len(cascade.gallery.person)} subjects"
    names = [[each["probe"], each["shortlisted"], ", ".join(each["ranked"])] for each in answers]
    chosen = [own[0] for own in grouped(accuracy, "method").values()]
    sections: list[Section] = [
        row_table("The box alone, single shot", [alone], ["method", "rank1", "rank5", "rank10"]),
        row_table(f"The cascade, split by {config.cascade.split}: {sizes}", accuracy, ACCURACY),
        row_table(
            "The colour shortlist, over every probe", by_subject, ["sides", *SHORTLIST, "share"]
        ),
        *published.beside_published(pipeline.dataset.benchmark, alone, accuracy),
        Table("Ranked names", ANSWERS, names, detail=len(names) > MAX_PRINTED_ANSWERS),
        Plot(elbow, "clusters", "error", {"": Line(counts, errors)}),
        cmc_plot("CMC with and without clustering", chosen),
    ]
    if by_crop:
        title, curves = "Shortlists of single crops", lines(by_crop, "share", "shortlist_recall")
        sections += [
            Plot(title, "share of the gallery searched (%)", "recall (%)", curves, log_x=True),
            row_table(title, by_crop, ["method", *SHORTLIST, "share"], detail=True),
        ]
    if grid:
        sections.append(row_table("Five validation splits", grid, ["learning_rate", "l2", "rank1"]))
    rows = [alone, *accuracy, *by_subject, *by_crop, *grid]
    extra = {"answers": answers, "elbow": {"clusters": counts, "error": errors}}
    contest = Contest("rank-1", rank1, "siamese", extra=lambda name: EXTRA.get(name, ""))
    searched = f"{chosen[1]['searched']} of {chosen[1]['clusters']} clusters"
    finding = contest.finding(f"On {sizes}, where a cascade searches {searched}")
    return Outcome(finding, rows, sections, cascade.trials.skipped, extra)


def _features(pipeline: Pipeline) -> FeatureSet | None:
    """Return the features of `cascade.backbone`: a finished run, or `train` for this config's."""
    run = pipeline.config.cascade.backbone
    if run != "train":
        return pipeline.changed(model=run).embedded if run else None
    lacking = pipeline.model and "backbone" not in pipeline.model.stages
    return None if lacking else pipeline.embedded
