"""The experiments `cmc`, `fsp` and `vsp`: one protocol, with every method."""

from reid_jax.data.layouts import open_folder
from reid_jax.errors import UserError
from reid_jax.evaluation import results
from reid_jax.evaluation.matchers import Method
from reid_jax.evaluation.methods import COMPARED
from reid_jax.evaluation.protocols import Plan, Rules
from reid_jax.evaluation.scoring import Tally
from reid_jax.experiments.findings import Findings
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.experiments.published import beside_fusion
from reid_jax.features import FeatureSet
from reid_jax.report.protocol_sections import protocol_sections
from reid_jax.report.sections import Section, Strips
from reid_jax.report.strips import strips_as_views_are_added
from reid_jax.settings import part


def measure(pipeline: Pipeline) -> Findings:
    config, settings = pipeline.config, pipeline.config.eval
    if config.experiment != "cmc" and (settings.rerank or settings.single_shot):
        raise UserError("eval.rerank and eval.single_shot apply to configs/cmc.py alone.")
    protocol = "single_shot" if settings.single_shot else config.experiment
    default = ["single"] if config.experiment == "cmc" else COMPARED
    splits = pipeline.splits()
    plans = [split.plan(protocol) for split in splits]
    each = []
    for split, plan in zip(splits, plans):
        methods = Fusions(split).methods(default)
        each.append(results.evaluate(split.features, [plan], methods, settings.rerank)[protocol])
    tallies = {protocol: {name: Tally.of_splits([own[name] for own in each]) for name in each[0]}}

    rows, summary = results.rows(tallies, settings.rerank), results.summary(tallies)
    sections = protocol_sections(rows, summary)
    if len(splits) > 1:
        for row in rows:
            row["rank1_by_split"] = [own[row["method"]].means(row["k"])["rank1"] for own in each]
    as_published = part(Rules, settings) == Rules() and not settings.rerank
    if config.data.root and as_published and not pipeline.dataset.seeded_split:
        sections += beside_fusion(rows, pipeline.dataset.layout, config.recipe)
    if not (config.data.features or settings.rerank):
        sections += _strips(split.features, plan, methods)
    return Findings(rows, sections, sum(plan.skipped for plan in plans), {"summary": summary})


def _strips(features: FeatureSet, plan: Plan, methods: dict[str, Method]) -> list[Section]:
    name = "gru_mloss" if "gru_mloss" in methods else list(methods)[-1]
    query, gallery = features["query"], features["gallery"]
    matcher = methods[name](gallery.anonymous(), features.training(held_out=False))
    strips = strips_as_views_are_added(plan, matcher, query, gallery, open_folder(features.root))
    return [Strips(f"The top ten as views are added, by {name}", strips)]
