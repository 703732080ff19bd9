"""The wrong crops that the simulated operator passes over, with no label given to any method.

python benchmarks/simulated_operator.py FEATURES.npz ... [--queries N] [--wrong-clicks 0.1]
"""

import argparse

import numpy as np
from timing import print_row

from reid_jax import FeatureSet, Gallery, Search
from reid_jax.evaluation import intervals
from reid_jax.labels import codes
from reid_jax.report.rows import with_interval
from reid_jax.retrieval.operator import Operator

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
parser.add_argument("--queries", type=int)
parser.add_argument("--wrong-clicks", type=float, default=0)
args = parser.parse_args()

for path in args.files:
    features, operator = FeatureSet.load(path), Operator(args.wrong_clicks)
    queries, crops = features["query"], features["gallery"]
    gallery, person = Gallery(crops.anonymous()), codes(queries.person)
    print(f"\n{path}\n")
    print_row("method", "scans", "wrong crops per camera", "rank-1")
    for method in ("mean", gallery.default_method, ""):
        scans = []
        for row in np.random.default_rng(0).permutation(len(queries))[: args.queries]:
            search = Search(gallery, queries[row : row + 1].anonymous(), method)
            own = operator.follow(
                search, crops.person == queries.person[row], np.random.default_rng(row)
            )
            scans += [(person[row], scan.wrong_crops) for scan in own]
        who, wrong = np.transpose(scans)
        means = intervals.resampled_means(
            np.bincount(who, wrong)[:, None], np.bincount(who)[:, None]
        )
        print_row(
            method or f"the default with a time: {search.method}",
            len(scans),
            with_interval(intervals.estimate("wrong", means), "wrong"),
            100 * (wrong == 0).mean(),
        )
