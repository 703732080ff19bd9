"""Runs one config: the experiment, then its table, results, report and manifest."""

import contextlib
import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from reid_jax import devices, files, hosts
from reid_jax.errors import UserError
from reid_jax.evaluation.results_file import results_content
from reid_jax.experiments import adaptation, operator_loop, protocols, provenance
from reid_jax.experiments.compare import compare
from reid_jax.experiments.config import Config
from reid_jax.experiments.earlier import earlier_configs
from reid_jax.experiments.idle_flags import refuse_idle_flags
from reid_jax.experiments.loading import Planned
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import NotTrained, Pipeline
from reid_jax.papers.sequential_fusion import published, studies
from reid_jax.papers.siamese_cascade import experiment as hierarchical
from reid_jax.progress import note
from reid_jax.report import page
from reid_jax.report.protocol_sections import run_notes
from reid_jax.report.sections import as_text
from reid_jax.retrieval.run import Run
from reid_jax.retrieval.store.catalogue import Catalogue
from reid_jax.settings import as_name
from reid_jax.training.adaptation import AdaptSettings
from reid_jax.training.unlabelled import Unlabelled
from reid_jax.workdir.manifests import Manifest
from reid_jax.workdir.stages import claimed, inputs_of


def _protocol(pipeline: Pipeline) -> Outcome:
    outcome = protocols.measure(pipeline)
    outcome.sections.extend(published.beside_published(pipeline, outcome.rows))
    return outcome


EXPERIMENTS: dict[str, Callable[[Pipeline], Outcome]] = {
    "cmc": _protocol,
    "fsp": _protocol,
    "vsp": _protocol,
    "adapt": adaptation.measure,
    "studies": studies.measure,
    "operator_loop": operator_loop.measure,
    "hierarchical": hierarchical.measure,
}


def run(runs: Sequence[Planned], name: str, workdir: str = "", eval_only: bool = False) -> None:
    """Run one config, or those of a sweep in turn. They share a workdir, and so their stages."""
    for each in runs:
        each.config.check_data()
    devices.join_hosts()
    devices.cache_compiled_code()
    first = runs[0].config
    usual = name if first.recipe == "base" else first.recipe or ("model" if first.model else "demo")
    folder = files.absolute(workdir or f"runs/{usual}")
    starts = filter(None, (each.config.backbone.weights for each in runs))
    if folder in map(files.absolute, starts):
        raise UserError(
            f"backbone.weights is this run's own workdir, {folder}, so each run would start from "
            "the last one's result. Choose another --workdir, or name one file in its manifests/."
        )
    written = []
    with claimed(folder):
        for number, (config, flagged, swept) in enumerate(runs, 1):
            own = name if swept is None else f"{name}/{as_name(swept) or 'unchanged'}"
            if len(runs) > 1:
                note(f"\nRun {number} of {len(runs)}: {own}")
            pipeline, outcome = _measure(config.on_these_devices(), folder, eval_only, flagged)
            if devices.is_leader():
                _publish(outcome, pipeline, own)
                written.append(folder / own / "results.json")
    if len(written) > 1 and any("rank1" in row for row in outcome.rows):
        print(f"\n{compare(written).table()}", end="")


@hosts.failing_together()
def adapt(
    source: str,
    out: str,
    model: str | None = None,
    steps: int = 0,
    seed: int = 0,
    skip_bad_images: bool = False,
) -> None:
    """Adapt a model to unlabelled crops, and write the result as a run."""
    config = Config("adapt", seed=seed, adapt=AdaptSettings(steps=steps))
    devices.join_hosts()
    devices.cache_compiled_code()
    site, workdir = Unlabelled.read(source, skip_bad_images), files.absolute(out)
    if not files.is_remote(out):
        _make_private(Path(workdir))
    start = site.gallery.model if site.gallery and model is None else Run.load(model)
    with claimed(workdir):
        adapted = adaptation.adapt(site, start, config, workdir)
        settings = {"model": start.name, "seed": seed, "adapt": inputs_of(adapted.folder)["adapt"]}
        meta = {
            "config": {"experiment": "adapt", "recipe": "adapt", **settings},
            "data": site.dataset.title,
            "notes": [*site.dataset.notes, adapted.verdict, *adapted.notes],
            "steps_trained": adapted.steps_trained,
        }
        outcome = Outcome(
            adapted.verdict, [], adapted.sections, extra={"adaptation": adapted.findings}
        )
        if devices.is_leader():
            _write(outcome, meta, {"backbone": adapted.folder}, workdir, "adapt", start.name)


def _make_private(workdir: Path) -> None:
    """An adaptation's report shows the site's people, so only its owner may read it."""
    if workdir.is_file() or Catalogue(workdir).exists():
        raise UserError(f"{workdir} is a file or a gallery. Give a folder of its own as --out.")
    for folder in (workdir, workdir / "adapt"):
        folder.mkdir(0o700, parents=True, exist_ok=True)


def _measure(
    config: Config, workdir: files.Path, eval_only: bool, flagged: Collection[str]
) -> tuple[Pipeline, Outcome]:
    measure = EXPERIMENTS[config.experiment]
    try:
        pipeline = Pipeline(config, workdir, eval_only)
        refuse_idle_flags(pipeline, flagged)
        return pipeline, measure(pipeline)
    except NotTrained:
        for earlier, changes in earlier_configs(config, workdir, flagged):
            with contextlib.suppress(NotTrained):
                pipeline = Pipeline(earlier, workdir, eval_only)
                outcome = measure(pipeline)
                settings = ", ".join(f"{name}={value}" for name, value in changes.items())
                pipeline.record.note(f"This is the workdir's run, which trained with {settings}.")
                return pipeline, outcome
        raise


def _publish(outcome: Outcome, pipeline: Pipeline, name: str) -> None:
    config, record = pipeline.config, pipeline.record
    data = config.data.features or pipeline.dataset.title
    if not (config.data.features or config.data.root):
        data = "generated pedestrians"
    meta: dict[str, Any] = {
        "config": provenance.effective_config(pipeline),
        "models": provenance.models(pipeline),
        "fingerprints": provenance.fingerprints(pipeline),
        "data": data,
        "by_tracks": config.rules.tracks and pipeline.labels["gallery"].track is not None,
        "notes": [*pipeline.unused_column_notes(), *record.notes],
        "steps_trained": record.steps_trained,
    }
    subject = config.model or config.recipe or "demo"
    _write(outcome, meta, record.stages, pipeline.workdir, name, subject)


def _write(
    outcome: Outcome,
    meta: dict[str, Any],
    stages: dict[str, files.Path],
    workdir: files.Path,
    name: str,
    subject: str,
) -> None:
    meta = meta | {"skipped_queries": outcome.skipped_queries, "devices": devices.describe()}
    notes = run_notes(meta)
    print(as_text(outcome.finding, notes, outcome.sections))
    results = results_content(outcome.rows, meta, **outcome.extra)
    out = workdir / name
    Manifest(stages, results).save(workdir, name.replace("/", "-"))
    for file, content in outcome.files.items():
        files.write(out / file, content)
    files.write_json(out / "results.json", results)
    title = f"{name}: {subject}"
    settings = json.dumps(results["meta"], indent=2, ensure_ascii=False)
    report = page.render(title, outcome.finding, notes, outcome.sections, settings)
    files.write(out / "report.html", report)
    note(f"Wrote {out / 'results.json'} and {out / 'report.html'}")
