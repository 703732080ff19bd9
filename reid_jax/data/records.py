"""The table of records that every data set becomes."""

import dataclasses
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from reid_jax.errors import UserError
from reid_jax.features import CHECKSUM_DIGITS, SPLITS, UNKNOWN, Crops, Rows
from reid_jax.labels import codes, groups, natural_order
from reid_jax.matching.tracks import track_numbers

MIN_HELD_OUT_PEOPLE = 10


class Record(NamedTuple):
    path: str  # Relative to the data set's root.
    person: str  # Empty where unlabelled.
    camera: str
    split: str = ""  # Empty until `split_by_person` chooses.
    time: float = float("nan")
    track: str = ""
    mask: str = ""  # The path of a foreground mask.


@dataclass(frozen=True)
class Records:
    """One array for each field of `Record`."""

    path: np.ndarray
    person: np.ndarray
    camera: np.ndarray
    split: np.ndarray
    time: np.ndarray
    track: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[Record]) -> Self:
        columns = list(zip(*rows)) or [()] * len(Record._fields)
        return cls(*map(np.array, columns, typing.get_type_hints(Record).values()))

    @classmethod
    def joined(cls, parts: Iterable[Records]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(each).values() for each in parts))))

    def __len__(self) -> int:
        return len(self.path)

    def __getitem__(self, rows: Rows) -> Records:
        return Records(*(column[rows] for column in vars(self).values()))

    def rows(self) -> list[Record]:
        return list(map(Record, *(column.tolist() for column in vars(self).values())))

    def as_split(self, name: str) -> Self:
        return dataclasses.replace(self, split=np.full(len(self), name))

    def people_on_both_sides(self) -> list[str]:
        """Return the names that occur both in training and in the test."""
        train = self.split == "train"
        return sorted(set(self.person[train].tolist()) & set(self.person[~train].tolist()))

    def crops(self, features: np.ndarray | None = None) -> Crops:
        """Attach features. Without them, the labels still show which protocols apply."""
        return Crops(
            np.empty((len(self), 0), np.float32) if features is None else features,
            self.camera,
            person=self.person if (self.person != "").any() else None,
            time=self.time if np.isfinite(self.time).any() else None,
            path=self.path,
            track=self.track if (self.track != "").any() else None,
        )

    def splits(
        self, checksums: Sequence[str], features: np.ndarray | None = None
    ) -> dict[str, Crops]:
        """Return the crops of each split that has any, with their images' checksums."""
        checksum = np.array(checksums, f"U{CHECKSUM_DIGITS}")
        crops = dataclasses.replace(self.crops(features), checksum=checksum)
        return {name: crops[rows] for name in SPLITS if (rows := self.split == name).any()}


def split_by_person(
    records: Records, seed: int, test_people: int = 0, whole_tracks: bool = True
) -> Records:
    """Give `test_people` random people (by default half) to the test, and the rest to training.

    With two cameras, the first gives the queries and the second the gallery. Otherwise each test
    person gives one query from each camera that has another image of them left for the gallery.
    Crops with no person are gallery, and take no part in the draw. With `whole_tracks`, a track
    counts as one image, and so stays on one side.
    """
    rng = np.random.default_rng(seed)
    by_path = np.argsort(records.path)  # So that the order of the rows changes nothing.
    track = track_numbers(records.crops()) if whole_tracks else np.arange(len(records))
    first = by_path[np.unique(track[by_path], return_index=True)[1]]  # It stands for its track.
    by_path = by_path[first[track[by_path]] == by_path]
    by_path = by_path[records.person[by_path] != UNKNOWN]
    people = [by_path[rows] for rows in groups(codes(records.person[by_path]))]
    if test_people > len(people):
        raise UserError(f"data.test_people is {test_people}, but the data has {len(people)}.")
    camera = codes(records.camera, natural_order(records.camera[by_path]))
    two_cameras = camera.max() == 1
    split = np.where(records.person == UNKNOWN, "gallery", "train")
    for person in rng.permutation(len(people))[: test_people or (len(people) + 1) // 2]:
        rows = people[person]
        split[rows] = "gallery"
        views = [rows[camera[rows] == seen] for seen in np.unique(camera[rows])]
        if two_cameras:
            split[rows[camera[rows] == 0]] = "query"
        elif spare := [rng.choice(view) for view in views if len(view) > 1]:
            split[spare] = "query"
        elif len(rows) > 1:  # One image a camera: all but one can be queries.
            split[rng.permutation(rows)[1:]] = "query"
    return dataclasses.replace(records, split=split[first[track]])


def held_out_rows(person: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark the rows of a random share of people, or none if they would be too few to learn from."""
    people = natural_order(person)
    count = int(share * len(people))
    chosen = np.random.default_rng(seed).permutation(people)[:count]
    return np.isin(person, chosen) & (count >= MIN_HELD_OUT_PEOPLE)
