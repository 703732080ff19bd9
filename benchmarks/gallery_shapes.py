"""The default method against `mean` on galleries of many shapes: single query, across cameras.

    python benchmarks/gallery_shapes.py FEATURES.npz ... [--held-out] [--method NAME]

Each cell draws galleries until it has 2,000 queries. It ends with an error if any cell's rank-1 or
mAP is more than a point under `mean`'s. Choose constants with --held-out, which uses the file's
held-out training people and leaves its test alone.
"""

import argparse
import sys

import numpy as np
from shapes import draw, pools, shapes
from timing import print_row

from reid_jax import FeatureSet, Gallery
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, Unsupported, cmc
from reid_jax.evaluation.scoring import by_ranker, sum_metrics
from reid_jax.matching.methods import method_named
from reid_jax.matching.rank import Ranker

QUERIES = 2_000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
parser.add_argument("--held-out", action="store_true")
parser.add_argument("--method", help="in place of the default")
parser.add_argument("--sizes", type=int, nargs="+", default=[10, 50, 200, 750])
args = parser.parse_args()


def measure(shape, queries, pool, train):
    """Return [mean and the method, rank-1 and mAP]."""
    rng, totals, count = np.random.default_rng(0), np.zeros((2, 2)), 0
    while count < QUERIES:
        filmed, told = draw(shape, pool, rng)
        query = queries[rng.permutation(np.flatnonzero(np.isin(queries.person, filmed.person)))]
        query = query[:QUERIES]
        try:
            trials = cmc(CameraCoverage.of(query, filmed), Rules())
        except Unsupported:
            continue
        found = len(query) - trials.skipped
        for total, name in zip(totals, ("mean", args.method or Gallery(told).default_method)):
            ranker = Ranker(method_named(name), told, train)
            means = sum_metrics(trials, by_ranker(ranker, query)).means(1)
            total += [found * means["rank1"], found * means["mAP"]]
        count += found
    return totals / count


worst = 0
for path in args.files:
    print(f"\n{path}\n")
    print_row("people × crops, cameras", "`mean`", "gain")
    gains, data = [], pools(path, args.held_out)
    train = FeatureSet.load(path).training(held_out=False)
    for shape in shapes(args.sizes):
        mean, own = measure(shape, *data, train)
        gains.append(own - mean)
        print_row(shape, "{:.1f} / {:.1f}".format(*mean), "{:+.1f} / {:+.1f}".format(*gains[-1]))
    for name, figure in (("least", np.min), ("mean", np.mean), ("most", np.max)):
        print_row(f"the {name} of {len(gains)}", "", "{:+.1f} / {:+.1f}".format(*figure(gains, 0)))
    worst = min(worst, np.min(gains))
sys.exit(f"A cell is {-worst:.1f} under `mean`." if worst < -1 else 0)
