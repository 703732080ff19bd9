"""Runs one config: the experiment, then its table, results, report and manifest."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from reid_jax import devices, files
from reid_jax.errors import check_choice
from reid_jax.evaluation.results_file import results_content
from reid_jax.experiments import hierarchical, operator_loop, protocols, studies
from reid_jax.experiments.config import Config
from reid_jax.experiments.findings import Findings
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.progress import note
from reid_jax.report import page
from reid_jax.report.protocol_sections import run_notes
from reid_jax.report.sections import as_text
from reid_jax.workdir.manifests import Manifest
from reid_jax.workdir.stages import claimed

EXPERIMENTS: dict[str, Callable[[Pipeline], Findings]] = {
    "cmc": protocols.measure,
    "fsp": protocols.measure,
    "vsp": protocols.measure,
    "studies": studies.measure,
    "operator_loop": operator_loop.measure,
    "hierarchical": hierarchical.measure,
}


def run(config: Config, name: str, workdir: str = "", eval_only: bool = False) -> None:
    check_choice("experiment", config.experiment, EXPERIMENTS)
    config.check_data()
    devices.join_hosts()
    devices.cache_compiled_code()
    folder = files.absolute(
        workdir or f"runs/{config.recipe or ('model' if config.model else 'demo')}"
    )
    with claimed(folder):
        pipeline = Pipeline(config, folder, eval_only)
        findings = EXPERIMENTS[config.experiment](pipeline)
        if devices.is_leader():
            _publish(findings, pipeline, name)


def _publish(findings: Findings, pipeline: Pipeline, name: str) -> None:
    config, ledger = pipeline.config, pipeline.ledger
    data = config.data.features or f"{pipeline.dataset.layout} at {pipeline.dataset.folder.root}"
    if not (config.data.features or config.data.root):
        data = "generated pedestrians"
    meta: dict[str, Any] = {
        "config": dataclasses.asdict(config),
        "data": data,
        "notes": ledger.notes,
        "skipped_queries": findings.skipped_queries,
        "steps_trained": ledger.steps_trained,
        "devices": devices.describe(),
    }
    notes = run_notes(meta)
    print(as_text(findings.sections), "\n".join(notes), sep="\n\n")
    results = results_content(findings.rows, meta, **findings.extra)
    out = pipeline.workdir / name
    Manifest(ledger.stages, results).save(pipeline.workdir, name)
    files.write_json(out / "results.json", results)
    title = f"{name}: {config.recipe or config.model or 'demo'}"
    settings = json.dumps(results["meta"], indent=2, ensure_ascii=False)
    files.write(out / "report.html", page.render(title, notes, findings.sections, settings))
    note(f"Wrote {out / 'results.json'} and {out / 'report.html'}")
