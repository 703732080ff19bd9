"""From features and trials to the rows of a results file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reid_jax.errors import UserError
from reid_jax.evaluation import intervals
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.scoring import CURVE, MEASURES, MetricSums, sum_metrics
from reid_jax.features import FeatureSet
from reid_jax.matching.methods import Method, ran_without
from reid_jax.progress import progress_bar

Row = dict[str, Any]
SumsByMethod = dict[str, dict[str, MetricSums]]  # By protocol, then by method.

HEADLINE = ("rank1", "rank5", "rank10", "mAP", "mAP_trapezoid", "mINP")
BASELINES = ("mean", "unit_mean")
ONE_VIEW_PROTOCOLS = ("cmc", "single_shot")


def evaluate(
    features: FeatureSet,
    protocols: Sequence[Trials],
    methods: Mapping[str, Method],
    rerank: bool = False,
    note: Callable[[str], None] = lambda message: None,
) -> SumsByMethod:
    """Run each protocol with each method. `rerank` applies to `single` under one-view protocols."""
    if rerank and not any(method.plain_with_one_view for method in methods.values()):
        raise UserError(
            "Re-ranking applies to the method `single`. Add it, or leave re-ranking out."
        )
    sums: SumsByMethod = {trials.protocol: {} for trials in protocols}
    with progress_bar("scoring", len(methods), "method") as bar:
        for name, method in methods.items():  # One method's gallery in memory at a time.
            contender = Contender(features, method)
            for trials in protocols:
                plain = trials.protocol in ONE_VIEW_PROTOCOLS and method.plain_with_one_view
                label = "single" if plain else name
                if label not in sums[trials.protocol]:
                    own = Contender(features, method, rerank) if rerank and plain else contender
                    compare, fused = own.compare(trials.drawn), label != "single"
                    sums[trials.protocol][label] = sum_metrics(trials, compare, fused=fused)
            if contender.untimed:
                note(ran_without(name, contender.untimed))
            bar.update()
    return sums


def rows(sums: SumsByMethod, rerank: bool = False) -> list[Row]:
    """Return one row for each protocol, method and number of views."""
    return [
        {"protocol": protocol, "method": name, **row(each, k, _baselines(methods, name))}
        | (
            {"reranked": True}
            if rerank and name == "single" and protocol in ONE_VIEW_PROTOCOLS
            else {}
        )
        for protocol, methods in sums.items()
        for name, each in methods.items()
        for k in each.ks
    ]


def row(totals: MetricSums, k: int, baselines: dict[str, MetricSums] | None = None) -> Row:
    means = {name: round(value, 4) for name, value in totals.means(k).items()}
    return {
        "k": k,
        "queries": round(totals.queries[:, k - 1].sum()),
        **{name: means[name] for name in HEADLINE},
        **intervals.estimates(totals, [k], baselines or {}),
        "cmc": [means[rank] for rank in CURVE],
    }


def summary(sums: SumsByMethod) -> list[Row]:
    """Return each method's average over two views and more, which is what fusion is judged by."""
    return [
        {"protocol": protocol, "method": name, "ks": fused_ks(each)}
        | intervals.estimates(each, fused_ks(each), _baselines(methods, name))
        for protocol, methods in sums.items()
        for name, each in methods.items()
        if max(each.ks) > 1
    ]


def by_person(sums: Mapping[str, MetricSums]) -> dict[str, Any]:
    """Return each person's share of the headline figures, for paired intervals between runs."""
    first = next(iter(sums.values()))
    columns = np.array(fused_ks(first)) - 1
    share = len(first.names) / first.queries[:, columns].sum(0) / len(columns)
    order = np.argsort(first.names)

    def pooled(by_k: np.ndarray, digits: int) -> list[float]:
        return (by_k[order][:, columns] @ share).round(digits).tolist()

    methods = {
        name: {m: pooled(each.sums[..., MEASURES.index(m)], 3) for m in ("rank1", "mAP")}
        for name, each in sums.items()
    }
    return {
        "names": first.names[order].tolist(),
        "weight": pooled(first.queries, 6),
        "methods": methods,
    }


def fused_ks(totals: MetricSums) -> list[int]:
    return [k for k in totals.ks if k > 1] or totals.ks


def _baselines(methods: dict[str, MetricSums], name: str) -> dict[str, MetricSums]:
    return {base: methods[base] for base in BASELINES if base in methods and base != name}
