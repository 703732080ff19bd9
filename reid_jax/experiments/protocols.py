"""The experiments `cmc`, `fsp` and `vsp`: one protocol, with every method."""

from reid_jax.data.layouts import open_folder
from reid_jax.errors import UserError
from reid_jax.evaluation import results
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.scoring import MetricSums
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import FeatureSet
from reid_jax.matching.methods import COMPARED, Method
from reid_jax.report.protocol_sections import protocol_sections
from reid_jax.report.sections import Strips
from reid_jax.report.strips import strips_as_views_are_added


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
    sections = protocol_sections(rows, summary)
    if len(splits) > 1:
        for row in rows:
            row["rank1_by_split"] = [own[row["method"]].means(row["k"])["rank1"] for own in each]
    if not config.data.features:
        sections.append(_strips(split.features, trials, methods, settings.rerank))
    return Outcome(
        rows, sections, sum(trials.skipped for trials in all_trials), {"summary": summary}
    )


def _strips(
    features: FeatureSet, trials: Trials, methods: dict[str, Method], rerank: bool
) -> Strips:
    name = "gru_mloss" if "gru_mloss" in methods else list(methods)[-1]
    rerank = rerank and methods[name].plain_with_one_view
    compare = Contender(features, methods[name], rerank).compare(trials.drawn)
    strips = strips_as_views_are_added(trials, compare, features, open_folder(features.root))
    return Strips(f"The top ten as views are added, by {name}{', re-ranked' * rerank}", strips)
