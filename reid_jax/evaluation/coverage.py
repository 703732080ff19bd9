"""Who is seen by which camera."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reid_jax.errors import UserError, listed
from reid_jax.features import Crops
from reid_jax.labels import codes, natural_order

MAX_CAMERA_SETS = 1_000_000  # That the search for a shared set may visit.


@dataclass(frozen=True)
class CameraCoverage:
    """Test labels as numbers. People are numbered by their first query, so names do not matter."""

    cameras: np.ndarray  # Names, in natural order.
    names: np.ndarray  # Of the people who have a query.
    query_person: np.ndarray
    query_camera: np.ndarray
    gallery_person: np.ndarray  # -1 for people who have no query.
    gallery_camera: np.ndarray
    gallery_identity: np.ndarray  # Names, which also tell those people apart.

    @classmethod
    def of(cls, query: Crops, gallery: Crops) -> Self:
        people = query.people[np.sort(np.unique(query.people, return_index=True)[1])]
        cameras = natural_order(query.camera, gallery.camera)
        return cls(
            cameras,
            people,
            codes(query.people, people),
            codes(query.camera, cameras),
            codes(gallery.people, people),
            codes(gallery.camera, cameras),
            gallery.people,
        )

    @property
    def people(self) -> int:
        return len(self.names)

    def gallery_counts(self) -> np.ndarray:
        """Return the number of gallery crops of each [person, camera]."""
        counts = np.zeros((self.people + 1, len(self.cameras)), np.int64)
        np.add.at(counts, (self.gallery_person, self.gallery_camera), 1)
        return counts[:-1]

    def views(self, seed: int) -> np.ndarray:
        """Return one query row for each [person, camera], chosen by the seed, or -1."""
        views = np.full((self.people, len(self.cameras)), -1)
        rows = np.random.default_rng(seed).permutation(len(self.query_person))
        views[self.query_person[rows], self.query_camera[rows]] = rows
        return views

    def among(self, names: tuple[str, ...]) -> np.ndarray:
        """Mark the named cameras, or all of them if none is named."""
        if unknown := set(names) - set(self.cameras.tolist()):
            known = listed(self.cameras, 30)
            raise UserError(f"There is no camera {listed(sorted(unknown))}. The data has: {known}.")
        return np.isin(self.cameras, names or self.cameras)

    def shared_cameras(self, people: int) -> tuple[str, ...]:
        """Return the largest set of cameras that all have a query image of `people` people."""
        seen = self.views(0).T >= 0
        crowds = [int.from_bytes(np.packbits(row).tobytes()) for row in seen]
        best: tuple[int, int, tuple[int, ...]] = (0, 0, ())
        pending: list[tuple[tuple[int, ...], int]] = [((), -1)]
        for _ in range(MAX_CAMERA_SETS):
            if not pending:
                break
            chosen, crowd = pending.pop()
            best = max(best, (len(chosen), crowd.bit_count(), chosen))
            later = range(chosen[-1] + 1 if chosen else 0, len(crowds))
            fitting = [c for c in later if (crowd & crowds[c]).bit_count() >= people]
            if len(chosen) + len(fitting) >= best[0]:
                pending += [((*chosen, camera), crowd & crowds[camera]) for camera in fitting[::-1]]
        else:
            raise UserError(
                "Too many camera sets share that many people. Name the cameras instead."
            )
        if best[0] < 2:
            raise UserError(f"No two cameras share {people} people. Lower shared_people.")
        return tuple(self.cameras[list(best[2])].tolist())


def cameras_per_person(crops: Crops) -> np.ndarray:
    """Return how many people are seen by 0, 1, 2, ... cameras."""
    pairs = np.unique(np.stack([codes(crops.people), codes(crops.camera)]), axis=1)
    return np.bincount(np.bincount(pairs[0]))
