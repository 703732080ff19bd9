"""Galleries of many shapes, drawn from a feature file's people."""

import dataclasses
from typing import NamedTuple

import numpy as np

from reid_jax import FeatureSet
from reid_jax.data.records import Record, Records, split_by_person
from reid_jax.labels import codes

DISTRACTORS = ("0", "0000")
LAYOUTS = ("one", "two", "all", "person", "lone", "once", "copies")


class Shape(NamedTuple):
    people: int
    crops: int  # Of each person. 0 is all of them.
    # `one`, `two` or `all` cameras; a camera for each `person`; four people in five in one camera
    # only (`lone`); each person `once` in each camera that saw them; or near `copies` of one crop.
    # `pairs` is two cameras that each have half of every person's crops, as in CUHK01 and VIPeR.
    # `apart` keeps everyone in one camera only.
    cameras: str

    def __str__(self):
        return f"{self.people} × {self.crops or 'all'}, {self.cameras}"


def shapes(sizes):
    return [
        Shape(people, crops, cameras)
        for people in sizes
        for crops in (1, 2, 5, 0)
        for cameras in LAYOUTS
        if cameras != "once" or not crops
        if cameras != "lone" or crops != 1
        if cameras != "copies" or crops > 1
    ]


def pools(path, training=False):
    """Return the queries, the gallery, and labelled people who are in neither.

    With `training` all are made of training people, and the test is left alone. The first two are
    then the held-out ones, or every other one if the file holds none out.
    """
    features = FeatureSet.load(path)
    crops, train = features.training(held_out=True), features.training(held_out=False)
    if not training:
        gallery = features["gallery"]
        return features["query"], gallery[~np.isin(gallery.person, DISTRACTORS)], train
    if crops is None:
        odd = codes(train.person) % 2 == 1
        crops, train = train[odd], train[~odd]
    rows = map(Record, np.arange(len(crops)).astype(str), crops.person, crops.camera)
    split = split_by_person(Records.of(rows), 0, len(set(crops.person))).split
    return crops[split == "query"], crops[split == "gallery"], train


def draw(shape, pool, rng):
    """Return a gallery of the shape, as it was filmed and as a method is told of it."""
    count = {"one": 1, "two": 2, "pairs": 2}.get(shape.cameras)
    pool = pool[np.isin(pool.camera, rng.permutation(np.unique(pool.camera))[:count])]
    if shape.cameras == "pairs":
        both = np.intersect1d(*(pool.person[pool.camera == c] for c in np.unique(pool.camera)))
        pool = pool[np.isin(pool.person, both)]
    kept = []
    for person in rng.permutation(np.unique(pool.person))[: shape.people]:
        rows = rng.permutation(np.flatnonzero(pool.person == person))
        if shape.cameras == "apart" or (shape.cameras == "lone" and rng.random() < 0.8):
            rows = rows[pool.camera[rows] == pool.camera[rows[0]]]
        if shape.cameras == "once":
            rows = rows[np.unique(pool.camera[rows], return_index=True)[1]]
        if shape.cameras == "pairs":
            halves = (rows[pool.camera[rows] == camera] for camera in np.unique(pool.camera[rows]))
            rows = np.concatenate([half[: shape.crops // 2] for half in halves])
        if shape.cameras == "copies":
            rows = rows[:1].repeat(shape.crops)
        kept.append(rows[: shape.crops or None])
    filmed = pool[np.concatenate(kept)]
    if shape.cameras == "copies":
        noise = 0.1 * pool.features.std(0) * rng.standard_normal(filmed.features.shape, "f4")
        filmed = filmed.with_features(filmed.features + noise)
    by_person = shape.cameras == "person"
    return filmed, dataclasses.replace(filmed, camera=filmed.person) if by_person else filmed


def with_tracks(crops, rng):
    """Cut a person's crops in each camera into tracks: at any pause, and now and then besides."""
    order = np.lexsort((crops.time, crops.camera, crops.person))
    crops, pause = crops[order], np.abs(np.diff(crops.time[order]))
    other = (crops.person[1:] != crops.person[:-1]) | (crops.camera[1:] != crops.camera[:-1])
    cut = other | (pause > 20) | ((pause > 0) & (rng.random(len(pause)) < 0.25))
    return dataclasses.replace(crops, track=np.r_[0, cut.cumsum()].astype(str))
