"""The people of a gallery, each as their sightings in time order."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reid_jax import files
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.labels import codes, groups
from reid_jax.progress import note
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
    source: str
    row: int  # In the feature file's gallery, or in `gallery list`, from 0.


def sightings(
    crops: Crops, ids: np.ndarray, sources: np.ndarray, logs: Iterable[str]
) -> list[list[Sighting]]:
    """Group crops into people, keeping to the decisions in the console's logs."""
    from reid_jax.matching.people import find_people  # SciPy is slow to import.

    tracks = None if crops.track is None else tracks_by_source(crops.track, sources)
    known = known_pairs(logs, crops, ids)._asdict()
    people = find_people(dataclasses.replace(crops, track=tracks), **known)
    if people.too_few:
        note("So few crops or people cannot show how strangers differ. Check the groups by eye.")
    time = np.zeros(len(crops)) if crops.time is None else crops.time
    order = np.lexsort((codes(crops.camera), time))  # Unknown times come last.
    by_person = sorted(groups(people.person[order]), key=lambda places: places[0])
    columns = ids, crops.camera, crops.time, crops.track, crops.path, sources

    def sighting(person: int, row: int) -> Sighting:
        id, camera, time, track, path, source = (cell(column, row) for column in columns)
        confidence = round(float(people.confidence[row]), 3)
        return Sighting(person, confidence, id, camera, time, track, path, source, row)

    return [
        [sighting(person, row) for row in order[places].tolist()]
        for person, places in enumerate(by_person, 1)
    ]


def sightings_in_file(features: FeatureSet) -> list[list[Sighting]]:
    """Group a feature file's gallery, with the log that `serve` keeps beside it."""
    crops = features["gallery"]
    sources = np.broadcast_to(str(files.absolute(features.name)), len(crops))
    return sightings(crops, crop_ids(crops), sources, [log_beside(features)])


def tracks_by_source(track: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Tell apart tracks of one name, as a tracker counts from the start in every recording."""
    number = codes(source).astype(np.int64) * len(track) + codes(track)
    return np.where(track == UNKNOWN, UNKNOWN, number.astype(str))
