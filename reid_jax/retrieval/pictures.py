"""The way from a crop to the picture that its vector was made from, and to no other."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from reid_jax import files
from reid_jax.data.dataset import Folder
from reid_jax.data.layouts import open_folder
from reid_jax.errors import UserError
from reid_jax.features import CHECKSUM_DIGITS, Crops, FeatureSet


class Pictures(Protocol):
    def read(self, crop: Crops) -> bytes | None:
        """Return one crop's file, or None if it has none, or has lost it."""

    def is_gone(self, crop: Crops) -> bool:
        """Say whether one crop's file has been removed or replaced since it was embedded."""


@dataclass(frozen=True)
class PicturesInFolder:
    folder: Folder

    def read(self, crop: Crops) -> bytes | None:
        if crop.path is None:
            return None
        try:
            data = self.folder.read(str(crop.path[0]))
        except UserError:
            return None
        return data if crop.checksum is None or crop.checksum[0] == checksum_of(data) else None

    def is_gone(self, crop: Crops) -> bool:
        return self.read(crop) is None


def checksum_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:CHECKSUM_DIGITS]


def pictures_of(features: FeatureSet, root: str | None = None) -> PicturesInFolder | None:
    """Return a feature file's pictures, if their folder is at hand. It may have moved to `root`."""
    if root and not files.absolute(root).exists():
        raise UserError(f"{root} does not exist. Give the folder of the gallery's images.")
    root = root or features.root
    if features["gallery"].path is None or not (root and files.absolute(root).exists()):
        return None
    return PicturesInFolder(open_folder(str(files.absolute(root))))
