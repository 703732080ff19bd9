"""The paper's figures, to show beside ours."""

from reid_jax.evaluation.protocols import Rules
from reid_jax.evaluation.results import Row
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.report.rows import heading
from reid_jax.report.sections import Section, Table
from reid_jax.settings import part

# Table I: rank-1 and mAP, by data set and recipe.
SINGLE_QUERY = {
    ("Market-1501", "paper"): (73.63, 48.74),
    ("Market-1501", "alexnet"): (67.1, 44.34),
    ("DukeMTMC-reID", "paper"): (60.86, 39.79),
    ("DukeMTMC-reID", "alexnet"): (56.87, 34.21),
}
# Tables III and IV: rank-1 with 2 to 5 views, by protocol and method.
FUSED = {
    ("Market-1501", "paper"): {
        ("fsp", "gru_mloss"): (79.37, 83.58, 84.29, 85.01),
        ("fsp", "score"): (73.60, 77.30, 79.11, 80.44),
        ("fsp", "max_prob"): (69.92, 73.25, 75.75, 78.06),
        ("vsp", "gru"): (86.03, 87.54, 85.31, 85.01),
        ("vsp", "score"): (84.80, 83.78, 81.17, 80.58),
        ("vsp", "max_prob"): (80.96, 79.50, 77.24, 78.19),
    },
    ("Market-1501", "alexnet"): {("fsp", "gru_mloss"): (71.21, 76.88, 80.14, 81.77)},
}


def beside_published(pipeline: Pipeline, rows: list[Row]) -> list[Section]:
    """Return a table of both, if the run has the paper's data, recipe and rules."""
    config = pipeline.config
    same_rules = part(Rules, config.eval) == Rules() and not config.eval.rerank
    if config.model or not (config.data.root and same_rules) or pipeline.dataset.seeded_split:
        return []
    setting = pipeline.dataset.benchmark, config.recipe
    figures = {
        (protocol, method, k, "rank1"): value
        for (protocol, method), values in FUSED.get(setting, {}).items()
        for k, value in enumerate(values, 2)
    }
    for metric, value in zip(("rank1", "mAP"), SINGLE_QUERY.get(setting, ())):
        figures["cmc", "single", 1, metric] = value
    body = [
        [*key[1:3], heading(metric), f"{row[metric]:.2f}", f"{figures[key]:.2f}"]
        for row in rows
        for metric in ("rank1", "mAP")
        if (key := (row["protocol"], row["method"], row["k"], metric)) in figures
    ]
    header = ["method", "views", "measure", "this run", "published"]
    return [Table("Beside the paper's full training run", header, body)] if body else []
