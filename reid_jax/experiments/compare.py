"""Finds the finished runs that `compare` is given, and what decided each one's result."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.evaluation import comparison
from reid_jax.evaluation.comparison import FINGERPRINTS, USUAL_METHODS, Finished
from reid_jax.evaluation.results_file import FORMAT_VERSION
from reid_jax.experiments.config import SECTIONS, Config, settings_of
from reid_jax.report.comparison import Comparison
from reid_jax.settings import dotted
from reid_jax.workdir.manifests import Manifest

# They change no method's figures.
IGNORED = (
    "seed",
    "data.feed",
    "eval.methods",
    "train.log_every",
    "train.profile",
    "train.save_seconds",
)
PATHS = {  # With the fingerprint of what each leads to.
    "data.root": "data",
    "data.features": "data",
    "model": "weights",
    "backbone.weights": "weights",
    "backbone.also_train_on": "weights",
}


def compare(sources: Sequence[files.PathLike], against: str = "", method: str = "") -> Comparison:
    """`against` is one of the runs, or a row's number. By default it is the first row."""
    is_number = against.isdigit() and not os.path.exists(against)
    named = [] if is_number or not against else list(_runs(against, method))
    runs = [run for source in sources for run in _runs(source, method)]
    _spell_alike(runs + named)
    settings = comparison.by_setting(runs + named, method)
    chosen = [s for s in settings if any(run.settings == s.runs[0].settings for run in named)]
    if is_number or not against:
        chosen = settings[int(against or 1) - 1 :][:1] if against != "0" else []
    if len(chosen) != 1:
        raise UserError(
            f"--against {against} names {len(chosen)} of the {len(settings)} settings. Give one "
            "run, or a row's number."
        )
    rows = comparison.rows(settings, chosen[0])
    return Comparison(rows, settings.index(chosen[0]), sorted({each.method for each in settings}))


def _spell_alike(runs: Sequence[Finished]) -> None:
    """Give the same content the same path, wherever each run had it."""
    first: dict[tuple[str, str], Any] = {}
    for run in runs:
        for name, content in PATHS.items():
            if name in run.settings and (fingerprint := run.settings[content]):
                run.settings[name] = first.setdefault((name, fingerprint), run.settings[name])


def _runs(source: files.PathLike, method: str) -> Iterator[Finished]:
    """A workdir gives every run that finished in it, and another folder the results below it."""
    path = files.absolute(source)
    if path.is_dir():
        found = [each.results for each in Manifest.newest_first(path)][::-1]
        below = (file for depth in ("", "*/", "*/*/") for file in path.glob(f"{depth}results.json"))
        found = found or list(map(_read, sorted(below)))
    else:
        found = [_read(path)] if path.exists() else []
    if not found:
        raise UserError(f"{source} holds no finished run. Give a workdir, or a results.json.")
    for results in found:
        config = results["meta"].get("config")
        if not (config and config.get("experiment") in SECTIONS):
            raise UserError(f"{source} is not the result of `reid-jax run`. Leave it out.")
        yield Finished(os.fspath(source), _settings(results, method), config["seed"], results)


def _read(path: files.Path) -> dict[str, Any]:
    content = files.read_json(path, FORMAT_VERSION)
    results = content.get("results", content)  # A manifest holds them.
    if not {"rows", "meta"} <= set(results):
        raise UserError(f"{path} holds no results. Give a workdir, or a results.json.")
    return results


def _settings(results: dict[str, Any], method: str) -> dict[str, Any]:
    meta = results["meta"]
    # An earlier release lacks the later settings, whose defaults are what it did.
    values = dotted(Config()) | dotted(meta["config"]) | meta.get("fingerprints", {})
    values["eval.tracks"] = meta.get("by_tracks", False)  # Its default is not what was done before.
    names = [name for name in settings_of(values["experiment"]) if name not in IGNORED]
    idle = ("backbone.validations",) * (not values["backbone.keep_best"])
    idle += ("backbone.",) * bool(values["data.features"])
    idle += ("backbone.steps",) * bool(values["backbone.epochs"])
    if values["model"]:
        idle += ("backbone.", "fusion.", "siamese.", "data.held_out")
        values["weights"] = meta.get("models", {}).get("backbone", {}).get("fingerprint")
    elif values["train.precision"] == "auto" and "cpu" not in meta["devices"]:
        values["train.precision"] = "auto, on an accelerator"  # Where it is not float32.
    values["recipe"] = values["recipe"] or ("" if values["model"] else "demo")
    scored = [row.get("method") for row in results["rows"]]
    compared = method or next((name for name in (*USUAL_METHODS, *scored) if name in scored), "")
    values["code"] = values.get("code", "") + values.get("methods", {}).get(compared, "")
    return {n: values.get(n) for n in (*names, *FINGERPRINTS) if not n.startswith(idle)}
