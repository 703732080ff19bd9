"""Adapting a model to a site as a stored stage, and the experiment `adapt`, which measures it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from reid_jax import devices, files
from reid_jax.evaluation import intervals, results
from reid_jax.evaluation.unused_columns import read_by
from reid_jax.experiments.config import Config
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import NotTrained, Pipeline
from reid_jax.features import FeatureSet
from reid_jax.matching.methods import GRUS, method_named
from reid_jax.matching.signatures import signatures
from reid_jax.report import adaptation as report
from reid_jax.report.findings import difference, extra_information
from reid_jax.report.protocol_sections import caveats
from reid_jax.report.rows import row_table
from reid_jax.report.sections import Section
from reid_jax.retrieval.own_parts import with_witness
from reid_jax.retrieval.run import Run, save_signatures
from reid_jax.training.adaptation import AdaptTask
from reid_jax.training.clustering import NOBODY, NothingToLearn, check_site, cluster
from reid_jax.training.fit import fit
from reid_jax.training.unlabelled import Unlabelled
from reid_jax.workdir.keys import stage_inputs
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage

FINDINGS, FORMAT_VERSION = "adaptation.json", 1
METHODS = ("single", "adaptive", "adaptive_time")
UNTIMED = "It used no travel times, as there are none or they tell nothing."


class Adapted(NamedTuple):
    folder: files.Path  # The model's.
    steps_trained: int
    findings: dict[str, Any]
    verdict: str  # One sentence.
    notes: list[str]
    sections: list[Section]


def adapt(
    site: Unlabelled, start: Run, config: Config, workdir: files.Path, eval_only: bool = False
) -> Adapted:
    site = site if config.adapt.times else site.without_times()
    settings = config.adapt.sized_for(len(site), start.backbone.architecture["trunk"])
    inputs = {
        **stage_inputs(settings, "adapt"),
        "start": start.backbone.fingerprint(),
        "seed": config.seed,
        "precision": config.train.precision,
        "data": site.fingerprint(),
    }
    stage, steps = Stage(workdir, "adapted", inputs), 0
    if not stage.is_done():
        if eval_only:
            raise NotTrained(f"--eval_only needs {stage.folder}. Run without it, to adapt first.")
        try:
            steps = _train(site, start, dataclasses.replace(config, adapt=settings), stage)
        except NothingToLearn as reason:
            _finish(stage, start.backbone, start.training_signatures, {"kept_because": str(reason)})
    found = files.read_json(stage.folder / FINDINGS, FORMAT_VERSION)
    if "kept_because" in found:
        verdict = f"Kept {start.name} as it was, since these crops give it nothing to learn from."
        return Adapted(stage.folder, steps, found, verdict, [found["kept_because"]], [])
    verdict = (
        f"Adapted {start.name}, which now finds {found['people']:,} people whom two cameras or "
        f"more saw, in {found['crops']:,} of the {len(site):,} crops."
    )
    notes = [] if found["journeys"] else [UNTIMED]
    return Adapted(stage.folder, steps, found, verdict, notes, report.sections(found, site.dataset))


def _train(site: Unlabelled, start: Run, config: Config, stage: Stage) -> int:
    check_site(site)
    architecture = start.exact.architecture
    source = site.source(architecture.size, architecture.resize)
    dtype = devices.compute_dtype(config.train.precision)
    task = AdaptTask(config.adapt, start.backbone, site, source, config.seed, dtype)
    variables, steps = fit(task, stage, config.train, config.data.feed)
    model = with_witness(task.trained(variables))
    features, people, person = cluster(site, source, model, config.adapt.likely)
    _finish(
        stage, model, signatures(features), report.findings(people, person != NOBODY, site.crops)
    )
    return steps


def _finish(
    stage: Stage, model: StoredModel, trained_on: np.ndarray | None, found: dict[str, Any]
) -> None:
    def save(folder: files.Path) -> None:
        model.save(folder)
        save_signatures(folder, trained_on)
        files.write_json(folder / FINDINGS, {"format_version": FORMAT_VERSION, **found})

    stage.finish(save)


def measure(pipeline: Pipeline) -> Outcome:
    """Adapt on the training split with its labels hidden, and score the test before and after."""
    config, record, trials = pipeline.config, pipeline.record, pipeline.trials("cmc")
    assert pipeline.model
    resampled: dict[str, dict[str, np.ndarray]] = {}  # mAP, by model and method.

    def scored(features: FeatureSet, model: str) -> list[results.Row]:
        gallery = features["gallery"]
        test = dataclasses.replace(
            features, splits={"query": features["query"], "gallery": gallery}
        )
        methods = {name: method_named(name) for name in config.eval.methods or METHODS}
        usable = {name: m for name, m in methods.items() if not m.why_unusable(gallery)}
        record.columns_read |= read_by(usable.values())
        sums = results.evaluate(test, [trials], usable, config.eval.rerank, record.note)
        resampled[model] = {n: intervals.resampled(s, "mAP", [1]) for n, s in sums["cmc"].items()}
        return [{"model": model, **row} for row in results.rows(sums, config.eval.rerank)]

    rows = scored(pipeline.features, "before")
    site = Unlabelled.of(pipeline.dataset.split("train"))
    adapted = adapt(site, pipeline.model, config, pipeline.workdir, pipeline.eval_only)
    if config.adapt.times:
        record.columns_read.add("time")
    record.steps_trained += adapted.steps_trained
    for message in (adapted.verdict, *adapted.notes):
        record.note(message)
    for role in (*GRUS, "home_features"):  # They belong to the starting model.
        record.stages.pop(role, None)
    rows += scored(pipeline.with_trained(adapted.folder).features, "after")
    columns = ("model", "method", "rank1", "rank5", "mAP")
    note = caveats({row["method"]: None for row in rows})
    table = row_table("Single query, with no label of the site", rows, columns, note)
    extra = {"adaptation": adapted.findings}
    return Outcome(_finding(**resampled), rows, [table, *adapted.sections], trials.skipped, extra)


def _finding(before: dict[str, np.ndarray], after: dict[str, np.ndarray]) -> str:
    """The method that is given the least shows what the model itself gained."""
    name = min(after, key=lambda name: len(extra_information(name)))
    change = difference(after[name] - before[name], f"the starting model's {before[name][0]:.1f}")
    return f"After adapting with no labels, mAP by `{name}` is {after[name][0]:.1f}, {change}."
