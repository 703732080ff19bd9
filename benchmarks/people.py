"""How well `find_people` groups a feature file's gallery. Distractors are left in, and not scored.

    python benchmarks/people.py FEATURES.npz ... [--training] [--parts] [--sharing] [--times 10]

--training takes the training people, held-out ones if there are any. --parts leaves out each part
in turn. --sharing gives the overlap of galleries whose cameras share people, and of others.
--times gives the time and memory with that many times the crops, in place of all else.
--queries adds the queries, for a data set whose gallery is one camera.
"""

import argparse
import dataclasses
import functools
import itertools
import operator
import resource
import time
from unittest import mock

import numpy as np
from scipy import sparse
from shapes import DISTRACTORS, Shape, draw
from timing import print_row

from reid_jax import Crops, FeatureSet, find_people
from reid_jax.evaluation.clusters import bcubed
from reid_jax.labels import codes
from reid_jax.matching.linkage import average_linkage, contracted
from reid_jax.matching.methods import METHODS, Refinement
from reid_jax.matching.people import prepare
from reid_jax.matching.space import principal_axes

BANDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 1.001)
WITHOUT = {
    "centring": {"centre": False},
    "whitening": {"whiten": False},
    "averaging": {"rounds": 0},
}
SHARING = [(0, "all"), (4, "pairs"), (2, "pairs"), (0, "apart"), (1, "all")]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
for flag in ("--training", "--queries", "--parts", "--sharing"):
    parser.add_argument(flag, action="store_true")
parser.add_argument("--times", type=int)
args = parser.parse_args()


def scored(group, crops):
    people = ~np.isin(crops.person, DISTRACTORS)
    return bcubed(group[people], crops.person[people])


def show(name, score, *more):
    shares = (f"{share:.3f}" for share in score[:3])
    print_row(name, *shares, f"{score.found:,} of {score.people:,}", *more)


def measure(name, crops):
    started = time.process_time()
    people = find_people(crops)
    seconds = time.process_time() - started
    show(name, scored(people.person, crops), f"{people.overlap:.2f}", f"{seconds:.1f}")
    return people


def bands(people, crops):
    """By confidence: the share of the other crops of a crop's person that are truly theirs."""
    rows = np.flatnonzero(~np.isin(crops.person, DISTRACTORS))
    group, person = people.person[rows], codes(crops.person[rows])
    cell = np.unique(group * len(rows) + person, return_inverse=True)[1]
    right, others = (np.bincount(each)[each] - 1 for each in (cell, group))
    for low, high in itertools.pairwise(BANDS):
        sure = people.confidence[rows]
        if (own := (others > 0) & (low <= sure) & (sure < high)).any():
            shares = own.mean(), sure[own].mean(), (right[own] / others[own]).mean()
            print_row(f"{low} to {high:.2g}", *(f"{share:.2f}" for share in shares))


def parts(crops):
    for part, change in WITHOUT.items():
        method = dataclasses.replace(METHODS["adaptive_time"], refinement=Refinement(**change))
        with mock.patch.dict(METHODS, adaptive_time=method):
            measure(f"without {part}", crops)
    site = prepare(crops)
    first, second = site.graph.pairs
    alike = np.einsum("nd,nd->n", *site.graph.averaged[site.graph.pairs])
    graph = sparse.csr_array((alike, (first, second)), site.graph.apart.shape)
    graph = contracted(graph.maximum(graph.T) / 2, np.arange(len(site.start)))
    levels = (average_linkage(graph, level)[site.node] for level in np.geomspace(0.01, 0.8, 12))
    best = max((scored(group, crops) for group in levels), key=lambda score: score.f)
    show("average linkage, at the level that the labels like best", best, "", "")


def sharing(crops):
    crops, rng = crops[~np.isin(crops.person, DISTRACTORS)], np.random.default_rng(0)
    print_row("people × crops, cameras", "overlap", "shared, of 3", "and with times")
    for people, kind in itertools.product((20, 100, 750), SHARING):
        drawn = [draw(Shape(people, *kind), crops, rng)[0] for _ in range(3)]
        plain = [find_people(dataclasses.replace(each, time=None)) for each in drawn]
        low, *_, high = sorted(each.overlap for each in plain)
        counts = (sum(each.shared for each in found) for found in (plain, map(find_people, drawn)))
        print_row(Shape(people, *kind), f"{low:.2f} to {high:.2f}", *counts)


def multiplied(crops, count):
    """Repeat the crops on later days, as other people: mirrored along random principal axes."""
    rng, centred = np.random.default_rng(0), crops.features - crops.features.mean(0)
    coordinates = centred @ principal_axes(centred, centred)[1]

    def other_day(day):
        mirrored = coordinates * rng.choice(np.float32([-1, 1]), coordinates.shape[1])
        person = np.where(np.isin(crops.person, DISTRACTORS), "0", f"{day}-" + crops.person)
        return Crops(mirrored, crops.camera, person, crops.time + 86_400 * day)

    return functools.reduce(operator.add, map(other_day, range(count)))


for path in args.files:
    features = FeatureSet.load(path)
    crops = (
        features.training(held_out=True) or features["train"]
        if args.training
        else features["gallery"]
    )
    crops = crops + features["query"] if args.queries else crops
    print(f"\n{path}\n")
    print_row("", "precision", "recall", "F", "people", "overlap", "core-seconds")
    if args.times:
        measure(f"{args.times * len(crops):,} crops", multiplied(crops, args.times))
        print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
        continue
    people = measure(f"{len(crops):,} crops", crops)
    if crops.time is not None:
        measure("without times", dataclasses.replace(crops, time=None))
    if args.parts:
        parts(crops)
    print_row("confidence", "share of crops", "mean confidence", "share right")
    bands(people, crops)
    if args.sharing:
        sharing(crops)
