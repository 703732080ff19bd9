"""The people of a gallery, each as their sightings in time order."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reid_jax import files
from reid_jax.features import Crops, FeatureSet
from reid_jax.labels import codes, groups
from reid_jax.progress import note
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.known_pairs import known_pairs
from reid_jax.retrieval.log import log_beside
from reid_jax.retrieval.origins import Origins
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
    frame: int | None  # The rest is as a search's hit has it.
    box: tuple[int, ...] | None
    first: float | None
    last: float | None


def sightings(
    crops: Crops, ids: np.ndarray, origins: Origins, logs: Iterable[str]
) -> list[list[Sighting]]:
    """Group crops into people, keeping to the decisions in the console's logs."""
    from reid_jax.matching.people import find_people  # SciPy is slow to import.

    crops = dataclasses.replace(crops, person=None)
    tracks, known = origins.tracks(crops), known_pairs(logs, crops, ids)
    people = find_people(
        Crops(
            crops.features,
            crops.camera,
            time=origins.shared_times(crops.time),
            track=tracks.of_crop,
        ),
        same=known.same,
        different=np.vstack([known.different, origins.at_once(tracks.of_crop)]),
    )
    if people.too_few:
        note("So few crops or people cannot show how strangers differ. Check the groups by eye.")
    time = np.zeros(len(crops)) if crops.time is None else crops.time
    order = np.lexsort((codes(crops.camera), time))  # Unknown times come last.
    by_person = sorted(groups(people.person[order]), key=lambda places: places[0])
    columns = ids, crops.camera, crops.time, crops.track, crops.path, origins.source

    def sighting(person: int, row: int) -> Sighting:
        confidence = round(float(people.confidence[row]), 3)
        span = (cell(ends, tracks.of_crop[row]) for ends in (tracks.first, tracks.last))
        cells = *(cell(column, row) for column in columns), row, *origins.place(row), *span
        return Sighting._make((person, confidence, *cells))

    return [
        [sighting(person, row) for row in order[places].tolist()]
        for person, places in enumerate(by_person, 1)
    ]


def sightings_in_file(features: FeatureSet) -> list[list[Sighting]]:
    """Group a feature file's gallery, with the log that `serve` keeps beside it."""
    crops = features["gallery"]
    origins = Origins.in_file(str(files.absolute(features.name)), len(crops))
    return sightings(crops, crop_ids(crops), origins, [log_beside(features)])
