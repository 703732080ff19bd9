"""What each part of the adaptive methods gives: FSP rank-1 / mAP, averaged over k > 1.

python benchmarks/adaptive_ablation.py FEATURES.npz ...
"""

import sys
from functools import partial

from timing import print_row

from reid_jax import FeatureSet
from reid_jax.evaluation import results
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, fsp
from reid_jax.matching.adaptive import Adaptive
from reid_jax.matching.methods import METHODS
from reid_jax.report.protocol_sections import with_interval

VARIANTS = {"unit_mean": METHODS["unit_mean"]} | {
    f"{name}{part}": partial(Adaptive, **options, **without)
    for name, options in (
        ("adaptive_local", {"local": True}),
        ("adaptive", {}),
        ("adaptive_time", {"timed": True}),
    )
    for part, without in (
        (", whitening alone", {"rounds": 0}),
        (", averaging alone", {"whiten": False}),
        ("", {}),
    )
}

columns = []
for path in sys.argv[1:]:
    features = FeatureSet.load(path)
    trials = fsp(CameraCoverage.of(features["query"], features["gallery"]), Rules())
    rows = results.summary(results.evaluate(features, [trials], VARIANTS))
    columns += [
        [f"{row['rank1']:.2f} / {row['mAP']:.1f}" for row in rows],
        [with_interval(row, "mAP_vs_unit_mean") for row in rows],
    ]
for row in zip(VARIANTS, *columns):
    print_row(*row)
