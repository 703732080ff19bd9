"""From features and trials to the rows of a results file."""

from collections.abc import Mapping, Sequence
from typing import Any

from reid_jax.errors import UserError
from reid_jax.evaluation import intervals
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.scoring import (
    CURVE,
    Compare,
    MetricSums,
    by_distances,
    by_matcher,
    sum_metrics,
)
from reid_jax.features import Crops, FeatureSet
from reid_jax.matching.fusions import Method
from reid_jax.progress import progress_bar

Row = dict[str, Any]
SumsByMethod = dict[str, dict[str, MetricSums]]  # By protocol, then by method.

HEADLINE = ("rank1", "rank5", "rank10", "mAP", "mAP_trapezoid", "mINP")
BASELINES = ("mean", "unit_mean")
SAME_AS_SINGLE = ("last_view", "mean", "max", "score", "max_prob")  # Given one view.
ONE_VIEW_PROTOCOLS = ("cmc", "single_shot")


def evaluate(
    features: FeatureSet,
    all_trials: Sequence[Trials],
    methods: Mapping[str, Method],
    rerank: bool = False,
) -> SumsByMethod:
    """Run each protocol with each method. `rerank` applies to `single` under one-view protocols."""
    query, gallery = features["query"], features["gallery"].anonymous()
    train = features.training(held_out=False)
    if rerank and not {"single", *SAME_AS_SINGLE} & set(methods):
        raise UserError(
            "Re-ranking applies to the method `single`. Add it, or leave re-ranking out."
        )
    sums: SumsByMethod = {trials.protocol: {} for trials in all_trials}
    with progress_bar("scoring", len(methods), "method") as bar:
        for name, method in methods.items():  # One method's gallery in memory at a time.
            matched = by_matcher(method(gallery, train), query)
            for trials in all_trials:
                one_view = trials.protocol in ONE_VIEW_PROTOCOLS
                label = "single" if one_view and name in SAME_AS_SINGLE else name
                if label in sums[trials.protocol]:
                    continue
                reranked = rerank and one_view and label == "single"
                compare = _reranked(query, gallery) if reranked else matched
                sums[trials.protocol][label] = sum_metrics(trials, compare, fused=label != "single")
            bar.update()
    return sums


def _reranked(query: Crops, gallery: Crops) -> Compare:
    from reid_jax.matching.rerank import Reranker  # SciPy is slow to import.

    return by_distances(Reranker(query.features, gallery.features))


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


def fused_ks(totals: MetricSums) -> list[int]:
    return [k for k in totals.ks if k > 1] or totals.ks


def _baselines(methods: dict[str, MetricSums], name: str) -> dict[str, MetricSums]:
    return {base: methods[base] for base in BASELINES if base in methods and base != name}
