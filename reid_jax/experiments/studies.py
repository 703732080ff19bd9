"""The fusion paper's studies, each under FSP and over several training seeds."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from reid_jax.errors import UserError, check_choice
from reid_jax.evaluation import intervals
from reid_jax.evaluation.matchers import Method
from reid_jax.evaluation.methods import METHODS
from reid_jax.evaluation.protocols import Plan
from reid_jax.evaluation.results import Row, fused_ks
from reid_jax.evaluation.scoring import Compare, Tally, by_matcher, ranked_lists, tally
from reid_jax.experiments.findings import Findings
from reid_jax.experiments.fusions import Fusions
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.labels import natural_order
from reid_jax.progress import note
from reid_jax.report.protocol_sections import lines, row_table, with_interval
from reid_jax.report.sections import Plot, Section, Table
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import FusionSettings, Member

Result = tuple[list[Row], list[Section]]
Seeds = list[Tally]  # One for each training seed.


class Bench:
    """Trains and scores the variants that the studies share, each once."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.settings = pipeline, pipeline.config.studies
        self.plan = pipeline.plan("fsp")
        self.fusion, self.fusions = pipeline.config.fusion, Fusions(pipeline)
        self.tallies = functools.cache(self._tallies)

    def grus(self, *variants: FusionSettings) -> list[Gru]:
        seeds = range(self.pipeline.config.seed, self.pipeline.config.seed + self.settings.seeds)
        return self.fusions.grus([Member(each, seed) for each in variants for seed in seeds])

    def compare(self, method: Method) -> Compare:
        features = self.pipeline.features
        return by_matcher(method(features["gallery"].anonymous(), None), features["query"])

    def methods(self, variant: FusionSettings | str, repeat: bool = True) -> list[Method]:
        if isinstance(variant, str):
            return [METHODS[variant]]
        return [gru.method(repeat) for gru in self.grus(variant)]

    def _tallies(self, variant: FusionSettings | str, repeat: bool = True) -> Seeds:
        return [tally(self.plan, self.compare(method)) for method in self.methods(variant, repeat)]

    @property
    def contenders(self) -> dict[str, FusionSettings | str]:
        return {
            "mean": "mean",
            "gru": self.fusions.member("gru").settings,
            "gru_mloss": self.fusion,
        }

    def row(self, seeds: Seeds, ks: Sequence[int] = (), **baselines: Seeds) -> Row:
        """Return the mean over seeds, with intervals over people and the spread between seeds."""
        ks = ks or fused_ks(seeds[0])
        against = {"mean": self.tallies("mean"), **baselines}
        row = intervals.estimates(_pooled(seeds), ks, {n: _pooled(s) for n, s in against.items()})
        for metric in ("rank1", "mAP"):
            row[f"{metric}_by_seed"] = [round(_average(each, metric, ks), 4) for each in seeds]
        return row


def m_loss(bench: Bench) -> Result:
    rows, averages, steps = [], [], []
    for name, variant in bench.contenders.items():
        seeds = bench.tallies(variant)
        others = {"unit_mean": "unit_mean", "gru": bench.contenders["gru"]}
        baselines = {other: bench.tallies(each) for other, each in others.items()}
        averages.append({"method": name, **bench.row(seeds, (), **baselines)})
        for k in seeds[0].ks:
            rows.append({"method": name, "k": k, **bench.row(seeds, [k])})
            for metric in ("rank1", "mAP") if k > 1 else ():
                now, before = (intervals.resampled(_pooled(seeds), metric, [j]) for j in (k, k - 1))
                rows[-1] |= intervals.estimate(f"{metric}_vs_previous", now - before)
        steps += [row for row in rows if row["method"] == name and row["k"] > 1]
    gains = ("mAP_vs_mean", "mAP_vs_unit_mean", "mAP_vs_gru")
    return rows + averages, [
        _table("The GRU with and without m-loss, over k > 1", averages, ["method"], *gains),
        _table(
            "What each view adds", steps, ["method", "k"], "rank1_vs_previous", "mAP_vs_previous"
        ),
        Plot("The GRU with and without m-loss", "views", "mAP (%)", lines(rows, "k", "mAP")),
    ]


def m_weight(bench: Bench) -> Result:
    weights = bench.settings.m_weights
    variants = [dataclasses.replace(bench.fusion, m_weight=weight) for weight in weights]
    rows = [
        {"method": "gru_mloss", "m_weight": variant.m_weight, **row}
        for variant, row in zip(variants, _against_default(bench, variants))
    ]
    title = "The weight of the m-loss"
    return rows, [
        _table(title, rows, ["m_weight"], "rank1_vs_default", "mAP_vs_default"),
        Plot(title, "m_weight", "rank-1 (%)", lines(rows, "m_weight", "rank1"), log_x=True),
    ]


def training_order(bench: Bench) -> Result:
    cameras = natural_order(bench.pipeline.labels["train"].camera)
    shuffled = np.random.default_rng(bench.pipeline.config.seed).permutation(cameras)
    orders = [bench.fusion.camera_order, tuple(cameras[::-1].tolist()), tuple(shuffled.tolist())]
    variants = [dataclasses.replace(bench.fusion, camera_order=order) for order in orders]
    rows = [
        {"method": "gru_mloss", "order": " ".join(order or cameras), **row}
        for order, row in zip(orders, _against_default(bench, variants))
    ]
    title = "Camera order in training"
    return rows, [
        _table(title, rows, ["order"], "rank1_vs_default", "mAP_vs_default"),
        Plot(title, "order", "mAP (%)", lines(rows, "order", "mAP")),
    ]


def order_at_test(bench: Bench) -> Result:
    """Each seed takes its share of the random orders; a spread is about that seed's own mean."""
    rng = np.random.default_rng(bench.pipeline.config.seed)
    shares = np.array_split(np.arange(bench.settings.test_orders), bench.settings.seeds)
    by_seed = []
    for method, share in zip(bench.methods(bench.fusion), filter(len, shares)):
        compare = bench.compare(method)
        by_seed.append([tally(_shuffled(bench.plan, rng), compare) for _ in share])
    # One tally for each seed, weighted alike however many orders it took.
    seeds = [Tally(*(total / len(own) for total in vars(_pooled(own)).values())) for own in by_seed]
    rows = []
    for k in fused_ks(seeds[0]):
        row = {
            "method": "gru_mloss",
            "k": k,
            **bench.row(seeds, [k], default=bench.tallies(bench.fusion)),
        }
        for metric in ("rank1", "mAP"):
            variances = [np.var([each.means(k)[metric] for each in own]) for own in by_seed]
            row[f"{metric}_spread"] = round(float(np.sqrt(np.mean(variances))), 2)
        rows.append(row)
    title = f"{bench.settings.test_orders} random camera orders at test"
    return rows, [
        _table(title, rows, ["k"], "rank1_spread", "mAP_spread", "mAP_vs_default"),
        Plot(title, "views", "rank-1 (%)", lines(rows, "k", "rank1")),
    ]


def gallery_repeats(bench: Bench) -> Result:
    repeated, once = bench.tallies(bench.fusion), bench.tallies(bench.fusion, False)
    rows = [
        {"method": "gru_mloss", "gallery": name, "k": k, **bench.row(seeds, [k], default=repeated)}
        for name, seeds in (("repeated k times", repeated), ("once", once))
        for k in fused_ks(once[0])
    ]
    title = "The gallery repeated k times, against once"
    return rows, [
        _table(title, rows, ["gallery", "k"], "mAP_vs_default"),
        Plot(title, "views", "mAP (%)", lines(rows, "k", "mAP", by="gallery")),
    ]


def distance_ratio(bench: Bench) -> Result:
    rows = []
    for name, variant in bench.contenders.items():
        sums = sum(_ratio_sums(bench.plan, bench.compare(each)) for each in bench.methods(variant))
        counted = _pooled(bench.tallies(variant))
        for k in counted.ks:
            ratios = intervals.resampled_means(
                np.asarray(sums)[:, [k - 1]], counted.queries[:, [k - 1]]
            )
            rows.append({"method": name, "k": k, **intervals.estimate("ratio", ratios)})
    return rows, _by_views("Mean negative over mean positive distance", rows, "ratio")


def first_rank(bench: Bench) -> Result:
    rows = [
        {"method": name, "k": k}
        | intervals.estimate("first_rank", intervals.resampled(pooled, "first_rank", [k]))
        for name, variant in bench.contenders.items()
        for pooled in [_pooled(bench.tallies(variant))]
        for k in pooled.ks
    ]
    return rows, _by_views("The mean rank of the first match", rows, "first_rank")


def gallery_camera(bench: Bench) -> Result:
    rows = []
    plans = {p.name: dataclasses.replace(bench.plan, probes=[p]) for p in bench.plan.probes}
    means: dict[str, Seeds] = {}
    for name, variant in bench.contenders.items():
        compares = [bench.compare(method) for method in bench.methods(variant)]
        for gallery, plan in plans.items():
            seeds = [tally(plan, compare) for compare in compares]
            row = bench.row(seeds, mean=means.setdefault(gallery, seeds))  # `mean` comes first.
            rows.append({"method": name, "gallery": gallery, **row})
    title = "By gallery camera, over k > 1"
    return rows, [
        _table(title, rows, ["method", "gallery"], "mAP_vs_mean"),
        Plot(title, "gallery camera", "mAP (%)", lines(rows, "gallery", "mAP")),
    ]


STUDIES: dict[str, Callable[[Bench], Result]] = {
    "m_loss": m_loss,
    "m_weight": m_weight,
    "training_order": training_order,
    "test_order": order_at_test,
    "gallery_repeats": gallery_repeats,
    "distance_ratio": distance_ratio,
    "first_rank": first_rank,
    "gallery_camera": gallery_camera,
}


def measure(pipeline: Pipeline) -> Findings:
    names = pipeline.config.studies.names or tuple(STUDIES)
    for name in names:
        check_choice("study", name, STUDIES)
    if pipeline.model and pipeline.config.data.features:
        raise UserError("The studies train their own GRUs. Leave --config.model out.")
    bench, findings = Bench(pipeline), Findings([], [])
    bench.grus(bench.fusion)  # So that data which cannot train a GRU is refused first.
    for name in names:
        note(f"Study: {name}")
        rows, sections = STUDIES[name](bench)
        findings.rows.extend({"study": name, "protocol": "fsp", **row} for row in rows)
        findings.sections.extend(sections)
    bench.fusions.add_to_manifest()
    return findings


def _against_default(bench: Bench, variants: Sequence[FusionSettings]) -> list[Row]:
    bench.grus(*variants)  # Asked for together, they can train together.
    default = bench.tallies(bench.fusion)
    return [bench.row(bench.tallies(variant), default=default) for variant in variants]


def _pooled(seeds: Seeds) -> Tally:
    return functools.reduce(operator.add, seeds)


def _average(each: Tally, metric: str, ks: Sequence[int]) -> float:
    return float(np.mean([each.means(k)[metric] for k in ks]))


def _shuffled(plan: Plan, rng: np.random.Generator) -> Plan:
    """Put every probe's views in one random order of the cameras."""
    place = rng.permutation(len(plan.network.cameras))[plan.network.query_camera]
    place = np.append(place, len(plan.network.cameras))  # The padding stays last.
    probes = [
        dataclasses.replace(p, views=np.take_along_axis(p.views, place[p.views].argsort(1), 1))
        for p in plan.probes
    ]
    return dataclasses.replace(plan, probes=probes)


def _ratio_sums(plan: Plan, compare: Compare) -> np.ndarray:
    """Sum each probe's mean negative over its mean positive distance, by [person, k]."""
    sums = np.zeros((plan.network.people, plan.most_views))
    for probes in plan.probes:
        for index, lists in ranked_lists(plan, probes, compare):
            positives, matches = np.nansum(lists.match_distances(), 1), (lists.matches >= 0).sum(1)
            others = np.maximum(lists.distances.shape[1] - matches, 1)
            negative = (lists.distances.sum(1) - positives) / others
            ratio = negative / np.maximum(positives / matches, 1e-12)
            cell = plan.network.query_person[probes.views[index, 0]], probes.k[index] - 1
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
    return [Table(title, ["k", *methods], body), Plot(title, "views", name, lines(rows, "k", name))]
