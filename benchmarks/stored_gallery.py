"""Building, extending and searching a gallery on disk, as whole processes.

    python benchmarks/stored_gallery.py RUN IMAGE [--crops 1000 100000]

The crops are RUN's own gallery, repeated as other people: each copy is turned by its own rotation.
They come from a feature file, so that no time goes to embedding. The last columns compare the mAP
of the extended gallery with that of one built at once.
"""

import argparse
import dataclasses
import tempfile

import numpy as np
from timing import REID_JAX, print_header, print_row, whole_process

from reid_jax import Crops, FeatureSet, Run, StoredGallery
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import Rules, cmc
from reid_jax.evaluation.scoring import by_ranker, sum_metrics

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("run")
parser.add_argument("image")
parser.add_argument("--crops", type=int, nargs="+", default=[1_000, 100_000])
args = parser.parse_args()
features, rng = Run.load(args.run).features(), np.random.default_rng(0)


def grown(real, count):
    real = real[::-1]  # A data set may start with its distractors.
    copies = [Crops(real.features, real.camera, real.person, real.time)]
    while len(real) * len(copies) < count:
        turn = np.linalg.qr(rng.standard_normal((real.features.shape[1],) * 2, np.float32))[0]
        copies.append(Crops(real.features @ turn, real.camera, "other " + real.person, real.time))
    return sum(copies[1:], copies[0])[:count]


def saved(path, **splits):
    FeatureSet(splits, model=features.model).save(path)
    return path


def mean_ap(folder):
    gallery, query = StoredGallery(folder).open(), features["query"]
    trials = cmc(CameraCoverage.of(query, gallery.crops), Rules())
    compare = by_ranker(gallery.rankers.ranker(gallery.default_method), query)
    return f"{sum_metrics(trials, compare).means(1)['mAP']:.2f}"


print_header("crops", "build, s", "add 1%, s", "search, s", "search, MB", "mAP", "built at once")
for count in args.crops:
    crops = grown(features["gallery"], count + count // 100)
    new = np.isin(np.arange(len(crops)), rng.choice(len(crops), count // 100, replace=False))
    train = dataclasses.replace(features["train"], path=None)
    with tempfile.TemporaryDirectory() as folder:
        old = saved(f"{folder}/old.npz", gallery=crops[~new], train=train)
        more = saved(f"{folder}/more.npz", gallery=crops[new])
        add = [*REID_JAX, "gallery", "add"]
        build, _ = whole_process(*add, f"{folder}/grown", old, "--model", args.run)
        extend, _ = whole_process(*add, f"{folder}/grown", more)
        search = [*REID_JAX, "search", args.image, "--gallery", f"{folder}/grown"]
        seconds, megabytes = min(whole_process(*search) for _ in range(4))
        whole_process(*add, f"{folder}/whole", old, more)
        scores = mean_ap(f"{folder}/grown"), mean_ap(f"{folder}/whole")
    print_row(f"{count:,}", build, extend, seconds, megabytes, *scores)
