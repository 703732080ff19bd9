"""What each part of the adaptive methods gives, and how they stand beside re-ranking.

    python benchmarks/adaptive_ablation.py FEATURES.npz ...

No method is given the training people, but in the rows that say so.
"""

import argparse
import dataclasses
import functools
import operator

import numpy as np
from timing import print_row

from reid_jax import Crops, FeatureSet
from reid_jax.evaluation import intervals, results
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc, fsp
from reid_jax.evaluation.scoring import by_ranker, sum_metrics
from reid_jax.features import UNKNOWN
from reid_jax.labels import codes
from reid_jax.matching.links import link
from reid_jax.matching.methods import METHODS
from reid_jax.matching.rank import Ranker, refiner
from reid_jax.report.rows import with_interval

NEAR_SECONDS = 5
PARTS = {
    "": {},
    ", without centring": {"centre": False},
    ", without whitening": {"whiten": False},
    ", without averaging": {"rounds": 0},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
args = parser.parse_args()


def variant(name, **changes):
    method = METHODS[name]
    return dataclasses.replace(method, refinement=dataclasses.replace(method.refinement, **changes))


def trials_of(features, protocol):
    return protocol(CameraCoverage.of(features["query"], features["gallery"]), Rules())


def cell(sums, baseline=None):
    row = intervals.estimates(sums, results.fused_ks(sums), {"base": baseline} if baseline else {})
    return f"{row['rank1']:.1f} / {row['mAP']:.1f}", with_interval(row, "mAP_vs_base")


def near_duplicates(query, gallery):
    """Mark the crops of a query's own person and camera, filmed within a few seconds of it."""
    near = np.zeros(len(gallery), bool)
    for person, camera, time in zip(query.person, query.camera, query.time):
        own = np.flatnonzero(gallery.person == person)
        near[own] |= (gallery.camera[own] == camera) & (
            abs(gallery.time[own] - time) <= NEAR_SECONDS
        )
    return near


def fsp_without(features, left_out):
    """Score `adaptive` with some crops gone from the cameras that are linked but not searched."""
    sums = []
    for probes in trials_of(features, fsp).probes:
        gallery = features["gallery"]
        fewer = FeatureSet(
            {**features.splits, "gallery": gallery[~left_out | (gallery.camera == probes.name)]}
        )
        coverage = CameraCoverage.of(fewer["query"], fewer["gallery"])
        own = dataclasses.replace(
            probes, rows=np.flatnonzero(fewer["gallery"].camera == probes.name)
        )
        trials = dataclasses.replace(trials_of(features, fsp), coverage=coverage, probes=[own])
        sums.append(sum_metrics(trials, Contender(fewer, METHODS["adaptive"]).compare()))
    return functools.reduce(operator.add, sums)


def fsp_with_true_links(features, trials):
    """Score `adaptive` with every link between two people cut, by their labels."""
    method, gallery = METHODS["adaptive"], features["gallery"]
    refining = refiner(method, None)
    refined = refining.refine(gallery)
    camera, person = codes(gallery.camera), codes(gallery.person)
    weights = link(refined.neighbours, camera, refined.chance, refined.evidence).tocoo()
    weights.data *= person[weights.row] == person[weights.col]
    vectors = refining.averaged(refined.placed(gallery), weights.tocsr())
    ranker = Ranker(method, gallery, refined=refined._replace(vectors=vectors))
    return sum_metrics(trials, by_ranker(ranker, features["query"]))


for path in args.files:
    labelled = FeatureSet.load(path)
    features = FeatureSet({split: labelled[split] for split in ("query", "gallery")})
    both = [trials_of(features, protocol) for protocol in (cmc, fsp)]
    methods = {name: METHODS[name] for name in ("mean", "unit_mean")} | {
        name + part: variant(name, **without)
        for name in ("adaptive", "adaptive_time")
        for part, without in PARTS.items()
    }
    sums = results.evaluate(features, both, methods)
    baseline = sums["fsp"]["unit_mean"]
    print(f"\n{path}\n")
    print_row("", "single query", "FSP, k > 1", "FSP mAP gain over `unit_mean`")
    for name in methods:
        alone = sums["cmc"].get(name) or sums["cmc"]["single"]
        print_row(name, cell(alone)[0], *cell(sums["fsp"][name], baseline))
    for name in ("adaptive_local", "adaptive_time"):
        own = results.evaluate(labelled, both, {name: METHODS[name]})
        figures = cell(own["cmc"][name])[0], *cell(own["fsp"][name], baseline)
        print_row(f"{name}, with the training people", *figures)
    query = features["query"]
    unknown = Crops(query.features, np.full(len(query), UNKNOWN))
    for name in ("adaptive", "adaptive_time"):
        compare = by_ranker(Ranker(METHODS[name], features["gallery"]), unknown)
        alone, fused = (sum_metrics(trials, compare) for trials in both)
        print_row(f"{name}, a query of no camera or time", cell(alone)[0], *cell(fused, baseline))
    reranked = Contender(features.normalized(), METHODS["single"], rerank=True).compare()
    print_row(
        "k-reciprocal re-ranking, at unit length", cell(sum_metrics(both[0], reranked))[0], "", ""
    )

    print_row(
        "adaptive, with true links alone",
        "",
        *cell(fsp_with_true_links(features, both[1]), baseline),
    )
    near = near_duplicates(features["query"], features["gallery"])
    sought = np.flatnonzero(np.isin(features["gallery"].person, features["query"].person))
    others = np.isin(
        np.arange(len(near)), np.random.default_rng(0).choice(sought, near.sum(), False)
    )
    for name, rows in (
        (f"the {near.sum():,} near-duplicates", near),
        ("as many at random", others),
    ):
        print_row(f"adaptive, without {name}", "", *cell(fsp_without(features, rows), baseline))
