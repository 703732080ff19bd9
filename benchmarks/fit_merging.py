"""Fits the network that decides which groups `find_people` merges, and rewrites its weights.

    python benchmarks/fit_merging.py WEAK.npz STRONG.npz [HELD_OUT.npz ...]

It reads only the training people. The first two files hold the same crops, by a model that never
saw the site and one that did, and blends of them stand for models in between. Of any others it
takes the held-out people. Generated galleries add clean people and long stays.
"""

import argparse
import dataclasses
import json

import numpy as np
from scipy.special import expit
from shapes import Shape, draw, with_tracks

from reid_jax import Crops, FeatureSet
from reid_jax.evaluation.clusters import bcubed
from reid_jax.features import unit_length
from reid_jax.labels import codes
from reid_jax.matching import merging, people
from reid_jax.matching.linkage import membership, mutual_best
from reid_jax.matching.space import leading_coordinates

BLENDS = (0, 0.3, 0.5, 0.8)  # The strong model's weight.
SIZES = (3, 5, 8, 12, 16, 24, 40, 70, 120, 300)
KINDS = [(0, "all"), (0, "all"), (0, "one"), (0, "two"), (0, "once"), (0, "lone"), (1, "all")]
KINDS += [(2, "two"), (4, "two"), (5, "all"), (4, "pairs"), (2, "pairs"), (0, "apart")]
LARGE = [Shape(people, *kind) for people in (450, 600, 750) for kind in ((0, "all"), (4, "pairs"))]
NETWORKS, UNITS, PASSES, STEPS, BATCH, DECAY = 4, 16, 3, 10_000, 512, 1e-4


def real_galleries(pools, rng):
    for pool in pools:
        shapes = [Shape(size, *kind) for size in SIZES for kind in KINDS]
        for shape in [*shapes, *LARGE]:
            gallery = draw(shape, pool, rng)[0]
            # Models differ in how many directions they use.
            tilt = pool.features.std(0) ** max(0, rng.uniform(-1, 1.2))
            gallery = gallery.with_features(gallery.features * tilt)
            gallery = with_tracks(gallery, rng) if rng.random() < 0.35 else gallery
            yield gallery if rng.random() < 0.5 else dataclasses.replace(gallery, time=None)


def generated_galleries(rng, count=330):
    for _ in range(count):
        size, cameras = rng.choice([2, 3, 4, 6, 10, 20, 30, 60]), rng.choice([1, 2, 3, 6])
        width, crops = rng.choice([16, 32, 128]), rng.choice([1, 2, 4, 8, 30, 100])
        crops = min(crops, 3_000 // (size * cameras))
        seen = rng.random((size, cameras)) < rng.choice([0, 0.7, 1])
        seen[np.arange(size), rng.integers(cameras, size=size)] = True
        stays = np.argwhere(seen)
        stay = np.repeat(np.arange(len(stays)), rng.integers(-(-crops // 2), crops + 1, len(stays)))
        person, camera = stays[stay].T
        parts = zip(
            (1, *rng.uniform(0.02, (0.5, 0.4, 0.7))), (person, camera, stay, range(len(stay)))
        )
        features = sum(s * rng.normal(size=(max(of) + 1, width))[of] for s, of in parts)
        time = rng.uniform(0, 5000, size)[person] + 60 * camera + rng.normal(0, 5, len(stay))
        time, track = (
            each if rng.random() < p else None for each, p in ((time, 0.5), (stay, 0.35))
        )
        yield Crops(features, camera, person, time, track=track).checked()


def examples(site, person, logits, rng):
    """Yield the signs of the merges that were weighed, their right pairs' share, and a weight."""
    for step in merging.rounds(site.graph, site.start, logits):
        if len(step.first):
            best = mutual_best(step.first, step.second, step.probability) & (step.probability > 0)
            own = np.flatnonzero(step.merged if step.merged.any() else best)
            own = np.r_[own, rng.integers(len(step.first), size=len(own) // 4 + 1)]
            first, second, size = step.first[own], step.second[own], np.bincount(step.group)
            held = membership(step.group) @ membership(person).T
            right = (held[first] * held[second]).sum(axis=1) / size[first] / size[second]
            weight = np.sqrt(np.minimum(size[first], size[second])) / len(person) ** 0.6
            yield {name: each[own] for name, each in step.signs.items()}, right, weight


def fit(found, rng):
    """Minimise the cross-entropy by Adam."""
    signs, right, weight = zip(*found)
    signs = {name: np.concatenate([each[name] for each in signs], dtype="f4") for name in signs[0]}
    right, weight = np.concatenate(right), np.concatenate(weight)
    least, most = np.quantile(list(signs.values()), (0.0005, 0.9995), axis=1)
    hidden, output = rng.normal(0, 0.3, (len(signs) + 1, UNITS)), rng.normal(0, 0.1, UNITS + 1)
    scorer = merging.Scorer(list(signs), least, most, hidden, output)
    inputs = np.column_stack([scorer.scaled(signs), np.ones(len(right))])
    moments = [np.zeros((2, *each.shape)) for each in (hidden, output)]
    for step, rows in enumerate(rng.choice(len(right), (STEPS, BATCH), p=weight / weight.sum())):
        units = np.column_stack([np.maximum(inputs[rows] @ hidden, 0), np.ones(BATCH)])
        error = (expit(units @ output) - right[rows]) / BATCH
        slopes = inputs[rows].T @ (error[:, None] * output * (units > 0))[:, :-1], error @ units
        for values, slope, moment in zip((hidden, output), slopes, moments):
            slope = slope + DECAY * values
            moment[0] += 0.1 * (slope - moment[0])
            moment[1] += max(0.001, 1 / (step + 1)) * (slope**2 - moment[1])
            values -= 0.02 * (1 - step / STEPS) * moment[0] / (np.sqrt(moment[1]) + 1e-8)
    return scorer


def mean_of(scorers):
    """Return one wider network whose logit is the mean of theirs, and so varies less by chance."""
    outputs = np.array([each.output for each in scorers]) / len(scorers)
    hidden = np.hstack([each.hidden for each in scorers])
    return scorers[0]._replace(
        hidden=hidden, output=np.append(outputs[:, :-1], outputs[:, -1].sum())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    weak, strong, *others = map(FeatureSet.load, parser.parse_args().files)
    ends = [unit_length(leading_coordinates(f["train"].features, 128)) for f in (weak, strong)]
    blends = (leading_coordinates(np.hstack([ends[0], b * ends[1]]), 128) for b in BLENDS)
    pools = [*map(weak["train"].with_features, blends)]
    for crops in (features.training(held_out=True) for features in others):
        pools.append(crops.with_features(leading_coordinates(crops.features, 128)))
    rng, sites, found = np.random.default_rng(0), [], []
    for gallery in (*real_galleries(pools, rng), *generated_galleries(rng)):
        site = people.prepare(gallery)
        person = np.empty(len(site.start), int)
        person[site.node] = codes(gallery.person)
        sites.append((site, person))

    def logits(signs):  # A rough start. Each pass then learns from the last one's own merges.
        return 10 * signs["mean averaged similarity"] - 8

    for _ in range(PASSES):
        found += [each for site in sites for each in examples(*site, logits, rng)]
        logits = (scorer := fit(found, rng)).logits
    scorer = mean_of([scorer, *(fit(found, rng) for _ in range(NETWORKS - 1))])
    ends = ([*merging.rounds(site.graph, site.start, scorer.logits)][-1].group for site, _ in sites)
    scores = [bcubed(group, person).f for group, (_, person) in zip(ends, sites)]
    print(f"BCubed F is {np.mean(scores):.3f} on average over the {len(sites)} galleries.")
    fields = {k: v if k == "signs" else v.round(4).tolist() for k, v in scorer._asdict().items()}
    merging.WEIGHTS.write_text(json.dumps(fields) + "\n")


main()
