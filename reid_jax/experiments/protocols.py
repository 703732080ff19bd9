"""The experiments `cmc`, `fsp` and `vsp`: one protocol, with every method."""

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.evaluation import results
from reid_jax.evaluation.diagnosis import query_rows
from reid_jax.evaluation.scoring import MetricSums
from reid_jax.experiments import diagnosis
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.matching.methods import COMPARED
from reid_jax.report.protocol_sections import protocol_finding, protocol_sections


def measure(pipeline: Pipeline) -> Outcome:
    config, settings = pipeline.config, pipeline.config.eval
    if config.experiment != "cmc" and (settings.rerank or settings.single_shot):
        raise UserError("eval.rerank and eval.single_shot apply to configs/cmc.py alone.")
    protocol = "single_shot" if settings.single_shot else config.experiment
    default = ["single"] if config.experiment == "cmc" else COMPARED
    splits = pipeline.splits()
    all_trials = [split.trials(protocol) for split in splits]
    each = []
    for split, trials in zip(splits, all_trials):
        methods = Fusions(split).methods(default)
        own = results.evaluate(
            split.features, [trials], methods, settings.rerank, split.record.note
        )
        each.append(own[protocol])
    sums = {protocol: {name: MetricSums.of_splits([own[name] for own in each]) for name in each[0]}}

    rows, summary = results.rows(sums, settings.rerank), results.summary(sums)
    sections = protocol_sections(sums, rows, summary)
    if len(splits) > 1:
        for row in rows:
            row["rank1_by_split"] = [own[row["method"]].means(row["k"])["rank1"] for own in each]
    sections += diagnosis.sections(split, trials, methods, each[-1])
    extra = {"summary": summary, "by_person": results.by_person(sums[protocol])}
    queries = [
        ({"split": number} if len(splits) > 1 else {}) | row
        for number, (split, own) in enumerate(zip(splits, each), 1)
        for row in query_rows(split.features["query"], own)
    ]
    tables = {
        "queries.csv": files.csv_text([list(queries[0]), *(list(q.values()) for q in queries)])
    }
    skipped = sum(trials.skipped for trials in all_trials)
    return Outcome(protocol_finding(sums, rows), rows, sections, skipped, extra, tables)
