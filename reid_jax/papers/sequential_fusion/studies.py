"""The fusion paper's studies, each under FSP and over several training seeds."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from reid_jax.errors import UserError, check_choice
from reid_jax.evaluation import intervals
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.results import Row, fused_ks
from reid_jax.evaluation.scoring import Compare, MetricSums, ranked_lists, sum_metrics
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.outcome import Outcome
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.labels import natural_order
from reid_jax.matching.methods import METHODS, Method
from reid_jax.progress import note
from reid_jax.report.findings import Contest, difference, is_clear
from reid_jax.report.rows import heading, lines, row_table, with_interval
from reid_jax.report.sections import Plot, Section, Table
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import FusionSettings, GruVariant

Seeds = list[MetricSums]  # One for each training seed.
FUSED = "With two or more views"


class Result(NamedTuple):
    finding: str
    rows: list[Row]
    sections: list[Section]  # The first is a table.


class Sweep:
    """Trains and scores the variants that the studies share, each once."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.settings = pipeline, pipeline.config.studies
        self.trials = pipeline.trials("fsp")
        self.fusion, self.fusions = pipeline.config.fusion, Fusions(pipeline)
        self.sums = functools.cache(self._sums)

    def grus(self, *variants: FusionSettings) -> list[Gru]:
        seeds = range(self.pipeline.config.seed, self.pipeline.config.seed + self.settings.seeds)
        return self.fusions.grus([GruVariant(each, seed) for each in variants for seed in seeds])

    def compare(self, method: Method) -> Compare:
        return Contender(self.pipeline.features, method).compare()

    def methods(self, variant: FusionSettings | str, repeat: bool = True) -> list[Method]:
        if isinstance(variant, str):
            return [METHODS[variant]]
        return [gru.method(repeat) for gru in self.grus(variant)]

    def _sums(self, variant: FusionSettings | str, repeat: bool = True) -> Seeds:
        return [
            sum_metrics(self.trials, self.compare(method))
            for method in self.methods(variant, repeat)
        ]

    @property
    def contenders(self) -> dict[str, FusionSettings | str]:
        return {
            "mean": "mean",
            "gru": self.fusions.variant("gru").settings,
            "gru_mloss": self.fusion,
        }

    def row(self, seeds: Seeds, ks: Sequence[int] = (), **baselines: Seeds) -> Row:
        """Return the mean over seeds, with intervals over people and the spread between seeds."""
        ks = ks or fused_ks(seeds[0])
        against = {"mean": self.sums("mean"), **baselines}
        row = intervals.estimates(_pooled(seeds), ks, {n: _pooled(s) for n, s in against.items()})
        for metric in ("rank1", "mAP"):
            row[f"{metric}_by_seed"] = [round(_average(each, metric, ks), 4) for each in seeds]
        return row


def m_loss(sweep: Sweep) -> Result:
    rows, averages, steps = [], [], []
    for name, variant in sweep.contenders.items():
        seeds = sweep.sums(variant)
        others = {"unit_mean": "unit_mean", "gru": sweep.contenders["gru"]}
        baselines = {other: sweep.sums(each) for other, each in others.items()}
        averages.append({"method": name, **sweep.row(seeds, (), **baselines)})
        for k in seeds[0].ks:
            rows.append({"method": name, "k": k, **sweep.row(seeds, [k])})
            for metric in ("rank1", "mAP") if k > 1 else ():
                now, before = (intervals.resampled(_pooled(seeds), metric, [j]) for j in (k, k - 1))
                rows[-1] |= intervals.estimate(f"{metric}_vs_previous", now - before)
        steps += [row for row in rows if row["method"] == name and row["k"] > 1]
    gains = ("mAP_vs_mean", "mAP_vs_unit_mean", "mAP_vs_gru")
    title = "The GRU with and without m-loss"
    sections: list[Section] = [
        _table(f"{title}, with two or more views", averages, ["method"], *gains),
        _table(
            "What each view adds", steps, ["method", "k"], "rank1_vs_previous", "mAP_vs_previous"
        ),
        Plot(title, "views", "mAP (%)", lines(rows, "k", "mAP")),
    ]
    scores = {name: _fused(sweep.sums(variant)) for name, variant in sweep.contenders.items()}
    return Result(Contest("mAP", scores).finding(FUSED), rows + averages, sections)


def m_weight(sweep: Sweep) -> Result:
    weights = sweep.settings.m_weights
    variants = [dataclasses.replace(sweep.fusion, m_weight=weight) for weight in weights]
    rows = [
        {"method": "gru_mloss", "m_weight": variant.m_weight, **row}
        for variant, row in zip(variants, _against_default(sweep, variants))
    ]
    title = "The weight of the m-loss"
    table = _table(title, rows, ["m_weight"], "rank1_vs_default", "mAP_vs_default")
    plot = Plot(title, "m-loss weight", "rank-1 (%)", lines(rows, "m_weight", "rank1"), log_x=True)
    named = {f"an m-loss weight of {variant.m_weight:g}": variant for variant in variants}
    return Result(_best_variant(sweep, named), rows, [table, plot])


def training_order(sweep: Sweep) -> Result:
    cameras = natural_order(sweep.pipeline.labels["train"].camera)
    shuffled = np.random.default_rng(sweep.pipeline.config.seed).permutation(cameras)
    orders = [sweep.fusion.camera_order, tuple(cameras[::-1].tolist()), tuple(shuffled.tolist())]
    variants = [dataclasses.replace(sweep.fusion, camera_order=order) for order in orders]
    rows = [
        {"method": "gru_mloss", "order": " ".join(order or cameras), **row}
        for order, row in zip(orders, _against_default(sweep, variants))
    ]
    title = "Camera order in training"
    shown = [row | {"order": name} for name, row in zip(("default", "reversed", "shuffled"), rows)]
    table = _table(title, shown, ["order"], "rank1_vs_default", "mAP_vs_default")
    plot = Plot(title, "order", "mAP (%)", lines(shown, "order", "mAP"))
    spelt = [[row["order"], ", ".join(order or cameras)] for row, order in zip(shown, orders)]
    key = Table("The cameras in each order", ["order", "cameras"], spelt, detail=True)
    named = {"training in reverse order": variants[1], "training in a shuffled order": variants[2]}
    return Result(_best_variant(sweep, named), rows, [table, plot, key])


def order_at_test(sweep: Sweep) -> Result:
    """Each seed takes its share of the random orders; a spread is about that seed's own mean."""
    rng = np.random.default_rng(sweep.pipeline.config.seed)
    shares = np.array_split(np.arange(sweep.settings.test_orders), sweep.settings.seeds)
    by_seed = []
    for method, share in zip(sweep.methods(sweep.fusion), filter(len, shares)):
        compare = sweep.compare(method)
        by_seed.append([sum_metrics(_shuffled(sweep.trials, rng), compare) for _ in share])
    # One set of sums for each seed, weighted alike however many orders it took.
    seeds = [_pooled(own) / len(own) for own in by_seed]
    rows = []
    for k in fused_ks(seeds[0]):
        row = {
            "method": "gru_mloss",
            "k": k,
            **sweep.row(seeds, [k], default=sweep.sums(sweep.fusion)),
        }
        for metric in ("rank1", "mAP"):
            variances = [np.var([each.means(k)[metric] for each in own]) for own in by_seed]
            row[f"{metric}_spread"] = round(float(np.sqrt(np.mean(variances))), 2)
        rows.append(row)
    title = f"{sweep.settings.test_orders} random camera orders at test"
    table = _table(title, rows, ["k"], "rank1_spread", "mAP_spread", "mAP_vs_default")
    plot = Plot(title, "views", "rank-1 (%)", lines(rows, "k", "rank1"))
    return Result(_change(sweep, "random camera orders at test", seeds), rows, [table, plot])


def gallery_repeats(sweep: Sweep) -> Result:
    repeated, once = sweep.sums(sweep.fusion), sweep.sums(sweep.fusion, False)
    rows = [
        {"method": "gru_mloss", "gallery": name, "k": k, **sweep.row(seeds, [k], default=repeated)}
        for name, seeds in (("repeated k times", repeated), ("once", once))
        for k in fused_ks(once[0])
    ]
    title = "The gallery repeated k times, against once"
    table = _table(title, rows, ["gallery", "k"], "mAP_vs_default")
    plot = Plot(title, "views", "mAP (%)", lines(rows, "k", "mAP", by="gallery"))
    return Result(_change(sweep, "the gallery fed once", once), rows, [table, plot])


def distance_ratio(sweep: Sweep) -> Result:
    rows, scores = [], {}
    for name, variant in sweep.contenders.items():
        sums = sum(
            _ratio_sums(sweep.trials, sweep.compare(each)) for each in sweep.methods(variant)
        )
        counted = _pooled(sweep.sums(variant))
        ratios = {
            k: intervals.resampled_means(np.asarray(sums)[:, [k - 1]], counted.queries[:, [k - 1]])
            for k in counted.ks
        }
        rows += [{"method": name, "k": k, **intervals.estimate("ratio", ratios[k])} for k in ratios]
        scores[name] = np.mean([ratios[k] for k in fused_ks(counted)], 0)
    finding = Contest("ratio of negative to positive distance", scores, digits=2).finding(FUSED)
    sections = _by_views("Mean negative over mean positive distance", rows, "ratio")
    return Result(finding, rows, sections)


def first_rank(sweep: Sweep) -> Result:
    rows = [
        {"method": name, "k": k}
        | intervals.estimate("first_rank", intervals.resampled(pooled, "first_rank", [k]))
        for name, variant in sweep.contenders.items()
        for pooled in [_pooled(sweep.sums(variant))]
        for k in pooled.ks
    ]
    scores = {n: _fused(sweep.sums(each), "first_rank") for n, each in sweep.contenders.items()}
    finding = Contest("rank of the first match", scores, lower_wins=True, digits=2).finding(FUSED)
    return Result(finding, rows, _by_views("The mean rank of the first match", rows, "first_rank"))


def gallery_camera(sweep: Sweep) -> Result:
    rows = []
    all_trials = {
        p.name: dataclasses.replace(sweep.trials, probes=[p]) for p in sweep.trials.probes
    }
    means: dict[str, Seeds] = {}
    gains = []
    for name, variant in sweep.contenders.items():
        compares = [sweep.compare(method) for method in sweep.methods(variant)]
        for gallery, trials in all_trials.items():
            seeds = [sum_metrics(trials, compare) for compare in compares]
            row = sweep.row(seeds, mean=means.setdefault(gallery, seeds))  # `mean` comes first.
            rows.append({"method": name, "gallery": gallery, **row})
            if name == "gru_mloss":
                gains.append(_fused(seeds) - _fused(means[gallery]))
    title = "By gallery camera, with two or more views"
    table = _table(title, rows, ["method", "gallery"], "mAP_vs_mean")
    plot = Plot(title, "gallery camera", "mAP (%)", lines(rows, "gallery", "mAP"))
    clear = [gain[0] > 0 for gain in gains if is_clear(gain)]
    finding = (
        f"{FUSED}, `gru_mloss` has a clearly better mAP than `mean` in {sum(clear)} of "
        f"{len(gains)} gallery cameras, and a clearly worse one in {len(clear) - sum(clear)}."
    )
    return Result(finding, rows, [table, plot])


STUDIES: dict[str, Callable[[Sweep], Result]] = {
    "m_loss": m_loss,
    "m_weight": m_weight,
    "training_order": training_order,
    "test_order": order_at_test,
    "gallery_repeats": gallery_repeats,
    "distance_ratio": distance_ratio,
    "first_rank": first_rank,
    "gallery_camera": gallery_camera,
}


def measure(pipeline: Pipeline) -> Outcome:
    names = pipeline.config.studies.names or tuple(STUDIES)
    for name in names:
        check_choice("study", name, STUDIES)
    if pipeline.model and pipeline.config.data.features:
        raise UserError("The studies train their own GRUs. Leave --config.model out.")
    sweep, results = Sweep(pipeline), {}
    sweep.grus(sweep.fusion)  # So that data which cannot train a GRU is refused first.
    for name in names:
        note(f"Study: {name}")
        results[name] = STUDIES[name](sweep)
    sweep.fusions.add_to_manifest()
    # The first study's finding is the report's. Each of the others stands under its table.
    outcome = Outcome(results[names[0]].finding, [], [])
    for name, (finding, rows, (table, *rest)) in results.items():
        assert isinstance(table, Table)
        outcome.rows.extend({"study": name, "protocol": "fsp", **row} for row in rows)
        remark = "" if name == names[0] else finding
        outcome.sections.extend([dataclasses.replace(table, note=remark), *rest])
    return outcome


def _best_variant(sweep: Sweep, variants: dict[str, FusionSettings]) -> str:
    others = {name: variant for name, variant in variants.items() if variant != sweep.fusion}
    scores = {n: _fused(sweep.sums(v)) for n, v in {"the default": sweep.fusion, **others}.items()}
    return Contest("mAP", scores, "the default").finding(FUSED)


def _change(sweep: Sweep, what: str, seeds: Seeds) -> str:
    now, default = _fused(seeds), _fused(sweep.sums(sweep.fusion))
    return f"With {what}, mAP is {now[0]:.1f}, {difference(now - default, 'the default')}."


def _fused(seeds: Seeds, measure: str = "mAP") -> np.ndarray:
    return intervals.resampled(_pooled(seeds), measure, fused_ks(seeds[0]))


def _against_default(sweep: Sweep, variants: Sequence[FusionSettings]) -> list[Row]:
    sweep.grus(*variants)  # Asked for together, they can train together.
    default = sweep.sums(sweep.fusion)
    return [sweep.row(sweep.sums(variant), default=default) for variant in variants]


def _pooled(seeds: Seeds) -> MetricSums:
    return functools.reduce(operator.add, seeds)


def _average(each: MetricSums, metric: str, ks: Sequence[int]) -> float:
    return float(np.mean([each.means(k)[metric] for k in ks]))


def _shuffled(trials: Trials, rng: np.random.Generator) -> Trials:
    """Put every probe's views in one random order of the cameras."""
    place = rng.permutation(len(trials.coverage.cameras))[trials.coverage.query_camera]
    place = np.append(place, len(trials.coverage.cameras))  # The padding stays last.
    probes = [
        dataclasses.replace(p, views=np.take_along_axis(p.views, place[p.views].argsort(1), 1))
        for p in trials.probes
    ]
    return dataclasses.replace(trials, probes=probes)


def _ratio_sums(trials: Trials, compare: Compare) -> np.ndarray:
    """Sum each probe's mean negative over its mean positive distance, by [person, k]."""
    sums = np.zeros((trials.coverage.people, trials.most_views))
    for probes in trials.probes:
        for index, lists in ranked_lists(trials, probes, compare):
            positives, matches = np.nansum(lists.match_distances(), 1), (lists.matches >= 0).sum(1)
            others = np.maximum(lists.distances.shape[1] - matches, 1)
            negative = (lists.distances.sum(1) - positives) / others
            ratio = negative / np.maximum(positives / matches, 1e-12)
            cell = trials.coverage.query_person[probes.views[index, 0]], probes.k[index] - 1
            np.add.at(sums, cell, probes.weight[index] * ratio)
    return sums


def _table(title: str, rows: list[Row], keys: list[str], *extra: str) -> Table:
    ranged = [{**row, "mAP_seed_range": float(np.ptp(row["mAP_by_seed"]))} for row in rows]
    return row_table(title, ranged, [*keys, "rank1", "mAP", *extra, "mAP_seed_range"])


def _by_views(title: str, rows: list[Row], name: str) -> list[Section]:
    methods = list(dict.fromkeys(row["method"] for row in rows))
    body = [
        [k, *(with_interval(row, name, 2) for row in rows if row["k"] == k)]
        for k in sorted({row["k"] for row in rows})
    ]
    plot = Plot(title, "views", heading(name), lines(rows, "k", name))
    return [Table(title, ["views", *methods], body), plot]
