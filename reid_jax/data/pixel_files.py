"""Pixels that Pillow has already decoded, in plain files that NumPy and TensorFlow both map."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from reid_jax.errors import UserError


@dataclass(frozen=True)
class PixelFile:
    path: str  # Local, and holding nothing but the array's bytes.
    shape: tuple[int, ...]  # Images, height, width, 3.

    def __post_init__(self) -> None:
        if not os.path.isfile(self.path) or os.path.getsize(self.path) != math.prod(self.shape):
            raise UserError(
                f"{self.path} is missing or cut off. Copy it again, or prepare the data set again."
            )


@dataclass(frozen=True)
class PixelFiles:
    """Row `r` is image `place[r]` of `files[file[r]]`."""

    files: tuple[PixelFile, ...]
    file: np.ndarray
    place: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[PixelFiles]) -> Self:
        firsts = np.cumsum([0, *(len(part.files) for part in parts)])
        return cls(
            tuple(file for part in parts for file in part.files),
            np.concatenate([part.file + first for part, first in zip(parts, firsts)]),
            np.concatenate([part.place for part in parts]),
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return uint8 [..., height, width, 3] for rows of any shape."""
        pixels = np.empty((*rows.shape, *self.files[0].shape[1:]), np.uint8)
        for number, file in enumerate(self.files):
            own = self.file[rows] == number
            pixels[own] = np.memmap(file.path, np.uint8, "r", shape=file.shape)[
                self.place[rows[own]]
            ]
        return pixels
