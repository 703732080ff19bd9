"""What the videos, folders, CSV files and feature files that a user names bring to a gallery."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import numpy as np

from reid_jax import files, times
from reid_jax.data.dataset import Dataset
from reid_jax.data.layouts import read_dataset, table
from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.footage.clips import Clip, clips_in, settled
from reid_jax.footage.mot import is_box_file
from reid_jax.retrieval.pictures import PicturesInFolder, checksum_of, pictures_of
from reid_jax.retrieval.search import Time

FEATURE_FILES = (".npz", ".mat")
OTHER_FILES = (*FEATURE_FILES, *table.SUFFIXES)  # Than videos.


class Source:
    """Its `splits` are `gallery` and `train`. From images, their features are of width 0."""

    def __init__(self, path: files.PathLike, as_gallery: bool, skip_bad_images: bool) -> None:
        self.name, self.skip_bad_images = str(files.absolute(path)), skip_bad_images
        self.notes: list[str] = []
        self.features: FeatureSet | None = None
        self._dataset: Dataset | None = None
        self._pictures: PicturesInFolder | None = None
        is_file = self.name.lower().endswith(FEATURE_FILES)
        splits = self._read_features(path) if is_file else self._read_images(path)
        if as_gallery:
            splits = {"gallery": _joined(list(splits.values()))}
        if query := splits.pop("query", None):
            self.notes.append(f"Left out {len(query):,} queries. --as-gallery adds them too.")
        if train := splits.pop("train", None):
            labelled = (
                np.zeros(len(train), bool) if train.person is None else train.person != UNKNOWN
            )
            splits["train"] = self._keeping(train, labelled, "training crops with no person")
        self.splits = splits

    def without_bad(self, crops: Crops, good: np.ndarray) -> Crops:
        """Refuse the crops that could not be decoded, or on request leave them out."""
        if not (good.all() or self.skip_bad_images):
            assert self._dataset
            self._dataset.checked(skip_bad_images=False)  # It names every one, with its cause.
        return self._keeping(crops, good, "bad images")

    def sample(self) -> tuple[Callable[[int], bytes], int]:
        """Return a way to read its images by row, and their count."""
        assert self._dataset
        return self._dataset.file, len(self._dataset)

    def pictures(self, crops: Crops) -> list[bytes | None]:
        if self._pictures is None:
            return [None] * len(crops)
        found = list(self._pictures.read_all(crops))
        if None in found:
            raise UserError(f"{self.name} changed while it was being read. Add it again.")
        return found

    def _read_images(self, path: files.PathLike) -> dict[str, Crops]:
        dataset = read_dataset(path, allow_unlabelled=True)
        if (dataset.records.split == "").any():
            dataset = dataset.as_gallery()
        try:
            checksums = dataset.checksums()
        except UserError:
            dataset = dataset.checked(self.skip_bad_images)
            checksums = dataset.checksums()
        self._dataset, self._pictures = dataset, PicturesInFolder(dataset.folder)
        self.notes += dataset.notes
        return dataset.records.splits(checksums)

    def _read_features(self, path: files.PathLike) -> dict[str, Crops]:
        self.features = FeatureSet.load(path)
        if not self.features.model:
            self.notes.append("It names no model. Add only features of one extractor to a gallery.")
        self._pictures = pictures = pictures_of(self.features)
        if pictures is None:
            self.notes.append("Its pictures are not at hand, so only vectors are stored.")
            return dict(self.features.splits)
        splits = {}
        for name, crops in self.features.splits.items():
            checksums = np.array([checksum_of(d) if d else "" for d in pictures.read_all(crops)])
            crops = dataclasses.replace(crops, checksum=checksums)
            splits[name] = self._keeping(crops, checksums != "", "crops whose files have changed")
        return splits

    def _keeping(self, crops: Crops, kept: np.ndarray, others: str) -> Crops:
        if kept.all():
            return crops
        self.notes.append(f"Left out {(~kept).sum():,} {others}.")
        return crops[kept]


def read_sources(
    paths: Sequence[files.PathLike],
    as_gallery: bool,
    skip_bad_images: bool,
    camera: str | None,
    start: Time | None,
    detector: object,
) -> tuple[list[Source], list[Clip]]:
    """Return the sources of crops, and the videos. One that has videos brings only those."""
    sources, clips = [], []
    for path in paths:
        clips += (found := clips_in(path))
        if not found and os.path.isfile(path) and not str(path).lower().endswith(OTHER_FILES):
            raise UserError(
                f"{path} is not a CSV or a feature file, nor named as a video is. If it is one, "
                "convert it to MP4. Give crops as their folder."
            )
        sources += [] if found else [Source(path, as_gallery, skip_bad_images)]
    if detector is not None and not clips:
        raise UserError("--detector applies to videos, and none was given. Leave it out.")
    boxes = str(files.absolute(str(detector))) if is_box_file(detector) else ""
    return sources, settled(
        clips, camera, None if start is None else times.typed(start, "start"), boxes
    )


def _joined(parts: list[Crops]) -> Crops:
    """Join crops, leaving blank what only some of them know."""
    columns = {}
    for name in {name for part in parts for name in part.columns()} - {"held_out"}:
        blank = np.nan if name == "time" else UNKNOWN
        own = (part.columns().get(name, np.full(len(part), blank)) for part in parts)
        columns[name] = np.concatenate(list(own))
    return Crops(**columns)
