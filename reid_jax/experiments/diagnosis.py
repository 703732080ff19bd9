"""What a protocol's report adds to its figures: lists, the worst queries, cameras and maps."""

import numpy as np

from reid_jax.data.layouts import open_folder
from reid_jax.evaluation import diagnosis
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.scoring import MetricSums
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.matching.methods import Method
from reid_jax.report import diagnosis as report
from reid_jax.report.sections import Section, Strips
from reid_jax.report.strips import TOP, strips_as_views_are_added
from reid_jax.retrieval.activations import activation_maps
from reid_jax.workdir.model_files import StoredModel

SHOWN_QUERIES = 6
MAX_CAMERAS = 32  # With more, a table of their pairs could not be read.


def sections(
    pipeline: Pipeline, trials: Trials, methods: dict[str, Method], sums: dict[str, MetricSums]
) -> list[Section]:
    features, name = pipeline.features, "gru_mloss" if "gru_mloss" in methods else list(methods)[-1]
    own_sums = sums.get(name) or sums["single"]  # With one view, several methods are that one.
    rerank = pipeline.config.eval.rerank and methods[name].plain_with_one_view
    contender, label = Contender(features, methods[name], rerank), name + ", re-ranked" * rerank
    found: list[Section] = []
    if 1 < len(cameras := trials.coverage.cameras.tolist()) <= MAX_CAMERAS:
        table = diagnosis.between_cameras(trials, contender.compare())
        found.append(report.camera_table(cameras, table, label))
    if pipeline.config.data.features:
        return found
    compare, folder = contender.compare(trials.drawn), open_folder(features.root)
    strips = strips_as_views_are_added(trials, compare, features, folder)
    failures = list(diagnosis.worst_queries(trials, own_sums, compare, SHOWN_QUERIES, TOP))
    return [
        *found,
        Strips(f"The top ten as views are added, by {label}", strips),
        report.worst_strips(failures, features, folder, label),
        *_activations(pipeline, np.array([each.query for each in failures])),
    ]


def _activations(pipeline: Pipeline, worst: np.ndarray) -> list[Section]:
    run, query = pipeline.backbone, pipeline.features["query"]
    if not isinstance(run.model, StoredModel):  # Another tool's graph shows only its output.
        return []
    assert query.path is not None
    spread = np.linspace(0, len(query) - 1, SHOWN_QUERIES).astype(int)
    rows = {"The worst queries": worst, "Others": spread}
    folder = open_folder(pipeline.features.root)
    groups = {label: list(map(folder.open, query.path[each])) for label, each in rows.items()}
    pixels = np.stack([run.exact.pixels(crop) for crops in groups.values() for crop in crops])
    maps = activation_maps(run, pixels, query.camera[np.concatenate([worst, spread])])
    return [] if maps is None else [report.activation_strips(groups, maps)]
