"""The default method against `mean` on galleries of many shapes: single query, across cameras.

    python benchmarks/gallery_shapes.py FEATURES.npz ... [--clocks] [--training] [--method NAME]

Each cell draws galleries until it has 2,000 queries. It ends with an error if any cell's rank-1 or
mAP is more than a point under `mean`'s. Choose constants with --training, which uses the file's
training people and leaves its test alone.

The queries have no times, but with --clocks. That takes fewer shapes, each with its true times,
with every camera's clock shifted by up to an hour, and with its times shuffled. `stale` adds
labelled people who were timed before the clocks went wrong.
"""

import argparse
import dataclasses
import sys

import numpy as np
from shapes import Shape, draw, pools, shapes
from timing import print_row

from reid_jax import Gallery
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, Unsupported, cmc
from reid_jax.evaluation.scoring import by_ranker, sum_metrics
from reid_jax.labels import codes, natural_order
from reid_jax.matching.methods import method_named
from reid_jax.matching.rank import Ranker

QUERIES, TIMED_PEOPLE = 2_000, 150
CLOCKS = ("true", "shifted", "shuffled", "shifted, stale", "shuffled, stale")
TIMED_KINDS = [(1, "all"), (2, "two"), (5, "lone"), (0, "once"), (0, "all")]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
parser.add_argument("--clocks", action="store_true")
parser.add_argument("--training", action="store_true")
parser.add_argument("--method", help="in place of the default")
parser.add_argument("--sizes", type=int, nargs="+", default=[10, 50, 200, 750])
args = parser.parse_args()


def clocked(clock, query, gallery):
    """Return the queries and the gallery as that clock times them."""
    rng, names = np.random.default_rng(1), natural_order(query.camera, gallery.camera)
    shifts = rng.uniform(-3600, 3600, len(names))
    change = {
        "none": lambda crops: None,
        "true": lambda crops: crops.time,
        "shifted": lambda crops: crops.time + shifts[codes(crops.camera, names)],
        "shuffled": lambda crops: rng.permutation(crops.time),
    }[clock.removesuffix(", stale")]
    return (dataclasses.replace(crops, time=change(crops)) for crops in (query, gallery))


def measure(shape, clocks, queries, pool, train):
    """Return [`mean` and then the method under each clock, rank-1 and mAP]."""
    rng, totals, count = np.random.default_rng(0), np.zeros((1 + len(clocks), 2)), 0
    timed = train[codes(train.person) < TIMED_PEOPLE]
    while count < QUERIES:
        filmed, told = draw(shape, pool, rng)
        by_camera = np.argsort(codes(told.camera), kind="stable")  # As a gallery's rankers have it.
        filmed, told = filmed[by_camera], told[by_camera]
        query = queries[rng.permutation(np.flatnonzero(np.isin(queries.person, filmed.person)))]
        query = query[:QUERIES]
        try:
            trials = cmc(CameraCoverage.of(query, filmed), Rules())
        except Unsupported:
            continue
        compares = [by_ranker(Ranker(method_named("mean"), told), query)]
        for clock in clocks:
            asking, crops = clocked(clock, query, told)
            labelled = train if clock == "none" else timed if "stale" in clock else None
            gallery = Gallery(crops, train=labelled if args.method or args.clocks else None)
            method = args.method or gallery.default_for(asking)
            compares.append(by_ranker(gallery.rankers.ranker(method), asking))
        found = len(query) - trials.skipped
        for total, compare in zip(totals, compares):
            means = sum_metrics(trials, compare).means(1)
            total += [found * means["rank1"], found * means["mAP"]]
        count += found
    return totals / count


def cells(gains):
    return ("{:+.1f} / {:+.1f}".format(*gain) for gain in gains)


worst, clocks = 0, CLOCKS if args.clocks else ("none",)
timed_shapes = [Shape(people, *kind) for people in args.sizes for kind in TIMED_KINDS]
for path in args.files:
    print(f"\n{path}\n")
    print_row("people × crops, cameras", "`mean`", *(CLOCKS if args.clocks else ["gain"]))
    gains, data = [], pools(path, args.training)
    for shape in timed_shapes if args.clocks else shapes(args.sizes):
        mean, *own = measure(shape, clocks, *data)
        gains.append(own - mean)
        print_row(shape, "{:.1f} / {:.1f}".format(*mean), *cells(gains[-1]))
    for name, figure in (("least", np.min), ("mean", np.mean), ("most", np.max)):
        print_row(f"the {name} of {len(gains)}", "", *cells(figure(gains, 0)))
    worst = min(worst, np.min(gains))
sys.exit(f"A cell is {-worst:.1f} under `mean`." if worst < -1 else 0)
