"""The way from a crop to the picture that its vector was made from, and to no other."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from reid_jax import files
from reid_jax.data.dataset import Folder
from reid_jax.data.layouts import open_folder
from reid_jax.errors import UserError
from reid_jax.features import CHECKSUM_DIGITS, Crops, FeatureSet

SAMPLE = 32  # If none of this many crops has its picture, the folder is not theirs.


class Pictures(Protocol):
    def read(self, crop: Crops) -> bytes | None:
        """Return one crop's file, or None if it has none, or has lost it."""

    def gone(self, crops: Crops, ids: Sequence[str]) -> Sequence[bool]:
        """Mark the crops that have been removed, or replaced, since they were embedded."""


@dataclass(frozen=True)
class PicturesInFolder:
    folder: Folder

    def read_all(self, crops: Crops) -> Iterator[bytes | None]:
        return (self.read(crops[row : row + 1]) for row in range(len(crops)))

    def read(self, crop: Crops) -> bytes | None:
        if crop.path is None:
            return None
        try:
            data = self.folder.read(str(crop.path[0]))
        except UserError:
            return None
        return data if crop.checksum is None or crop.checksum[0] == checksum_of(data) else None

    def gone(self, crops: Crops, ids: Sequence[str]) -> Sequence[bool]:
        return [data is None for data in self.read_all(crops)]


def checksum_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:CHECKSUM_DIGITS]


def pictures_of(features: FeatureSet, root: str | None = None) -> PicturesInFolder | None:
    """Return a feature file's pictures, if they are at hand. They may have moved to `root`."""
    crops, folder = features["gallery"], root or features.root
    if crops.path is not None and folder:
        pictures = PicturesInFolder(open_folder(str(files.absolute(folder))))
        if any(pictures.read_all(crops[:: len(crops) // SAMPLE + 1])):
            return pictures
    if root:
        raise UserError(f"The images of {features.name} are not in {root}. Give their folder.")
    return None
