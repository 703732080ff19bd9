"""The people of a gallery, each as their sightings in time order."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reid_jax.features import Crops, FeatureSet
from reid_jax.labels import codes, groups
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.known_pairs import known_pairs
from reid_jax.retrieval.log import log_beside
from reid_jax.retrieval.search import cell


class Sighting(NamedTuple):
    """One crop. What is not known is None."""

    person: int  # From 1, in the order in which people are first seen.
    confidence: float  # As `People.confidence`.
    id: str
    camera: str
    time: float | None
    track: str | None
    path: str | None
    row: int  # In the feature file's gallery, or in `gallery list`, from 0.


def sightings(
    crops: Crops, ids: np.ndarray, logs: Iterable[str], sources: np.ndarray | None = None
) -> list[list[Sighting]]:
    """Group crops into people, keeping to the decisions in the console's logs."""
    from reid_jax.matching.people import find_people  # SciPy is slow to import.

    told = crops
    if crops.track is not None and sources is not None:  # Each source names its own tracks.
        track = codes(sources).astype(np.int64) * len(crops) + codes(crops.track)
        told = dataclasses.replace(crops, track=np.where(crops.track == "", "", track.astype(str)))
    people = find_people(told, **known_pairs(logs, crops, ids)._asdict())
    time = np.zeros(len(crops)) if crops.time is None else crops.time
    order = np.lexsort((codes(crops.camera), time))  # Unknown times come last.
    by_person = sorted(groups(people.person[order]), key=lambda places: places[0])
    columns = ids, crops.camera, crops.time, crops.track, crops.path

    def sighting(person: int, row: int) -> Sighting:
        id, camera, time, track, path = (cell(column, row) for column in columns)
        confidence = round(float(people.confidence[row]), 3)
        return Sighting(person, confidence, id, camera, time, track, path, row)

    return [
        [sighting(person, row) for row in order[places].tolist()]
        for person, places in enumerate(by_person, 1)
    ]


def sightings_in_file(features: FeatureSet) -> list[list[Sighting]]:
    """Group a feature file's gallery, with the log that `serve` keeps beside it."""
    crops = features["gallery"]
    return sightings(crops, crop_ids(crops), [log_beside(features)])
