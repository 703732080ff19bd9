"""Ranking and re-ranking beside torchreid, in one run. Needs torchreid with its Cython evaluator.

python benchmarks/ranking.py FEATURES.npz
"""

import sys

import numpy as np
from timing import best_of, print_header, print_row
from torchreid.metrics.rank_cylib.rank_cy import evaluate_cy
from torchreid.utils import re_ranking

from reid_jax import FeatureSet
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.evaluation.scoring import by_distances, sum_metrics
from reid_jax.matching.distances import Euclidean
from reid_jax.matching.rerank import Reranker

features = FeatureSet.load(sys.argv[1])
query, gallery = features["query"], features["gallery"]
coverage = CameraCoverage.of(query, gallery)
labels = (
    coverage.query_person,
    coverage.gallery_person,
    coverage.query_camera,
    coverage.gallery_camera,
)


def ours(distances):
    means = sum_metrics(
        cmc(CameraCoverage.of(query, gallery), Rules()), by_distances(distances.__getitem__)
    ).means(1)
    return f"{means['rank1']:.2f} / {means['mAP']:.2f}"


def theirs(distances):
    curve, mean_ap = evaluate_cy(distances, *labels, 50)
    return f"{100 * curve[0]:.2f} / {100 * mean_ap:.2f}"


def their_reranking():
    pairs = (query, gallery), (query, query), (gallery, gallery)
    return re_ranking(*(Euclidean(b.features)(a.features) for a, b in pairs))


def report(job, our_time, our_figures, their_time, their_figures):
    print_row(
        job, our_time, their_time, f"{their_time / our_time:.1f}×", our_figures, their_figures
    )


print_header("job", "reid-jax, s", "torchreid, s", "speed-up", "our rank-1 / mAP", "theirs")
real = Euclidean(gallery.features)(query.features)
random = np.random.default_rng(0).random(real.shape, np.float32)
for job, distances in (("rank real distances", real), ("rank random distances", random)):
    report(
        job, *best_of(5, lambda d=distances: ours(d)), *best_of(2, lambda d=distances: theirs(d))
    )

our_time, sparse = best_of(
    2, lambda: Reranker(query.features, gallery.features)(np.arange(len(query)))
)
their_time, dense = best_of(1, their_reranking)
report("re-rank", our_time, ours(sparse), their_time, theirs(dense))
print(f"\nRe-ranked distances within 1e-4 of each other: {np.mean(abs(sparse - dense) < 1e-4):.5%}")
