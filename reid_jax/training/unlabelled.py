"""A site's crops as adaptation sees them: pixels, cameras, times and tracks, and no person."""

import dataclasses
import functools
from typing import Self

import numpy as np

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.feeds import Source
from reid_jax.data.images import Size
from reid_jax.data.layouts import read_dataset
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops
from reid_jax.labels import codes
from reid_jax.matching.tracks import track_numbers
from reid_jax.retrieval.store import StoredGallery
from reid_jax.retrieval.store.catalogue import Catalogue, Entry

MAX_HELD_BYTES = 2**31  # More pixels than that are decoded again whenever they are needed.
NO_PAIRS = np.zeros((0, 2), int)


@dataclasses.dataclass(frozen=True)
class Unlabelled:
    """The rows are in the order of the files' content, so their names and labels change nothing."""

    dataset: Dataset
    checksums: np.ndarray
    same: np.ndarray  # Pairs of rows that an operator confirmed.
    different: np.ndarray  # And that one rejected.
    gallery: StoredGallery | None = None  # If they come from one.

    @classmethod
    def of(
        cls, dataset: Dataset, same: np.ndarray = NO_PAIRS, different: np.ndarray = NO_PAIRS
    ) -> Self:
        records, checksums = dataset.records, np.array(dataset.checksums())
        order = np.lexsort((records.track, records.time, records.camera, checksums))
        nobody = dataclasses.replace(records[order], person=np.full(len(order), UNKNOWN))
        row = np.argsort(order)
        return cls(
            dataclasses.replace(dataset, records=nobody),
            checksums[order],
            row[same],
            row[different],
        )

    @classmethod
    def read(cls, source: files.PathLike, skip_bad_images: bool = False) -> Self:
        """Read a gallery folder, or a folder or CSV of crops. Of a data set, it takes `train`."""
        if not files.is_remote(source) and (gallery := StoredGallery(source)).catalogue.exists():
            return cls._of_gallery(gallery)
        dataset = read_dataset(source, allow_unlabelled=True)
        if (train := dataset.records.split == "train").any():
            dataset = dataset.without(~train, "image(s) outside the `train` split")
        return cls.of(dataset.checked(skip_bad_images=True) if skip_bad_images else dataset)

    @classmethod
    def _of_gallery(cls, gallery: StoredGallery) -> Self:
        with_pictures = "split = 'gallery' AND checksum IN (SELECT checksum FROM pictures)"
        if not (entries := gallery.catalogue.entries(with_pictures)):
            raise UserError(f"{gallery.folder} holds no pictures to train on. Add its images.")
        records = Records.of(map(_record, entries))
        numbers = track_numbers(records.crops(), np.array([entry.source for entry in entries]))
        tracks = np.where(records.track == UNKNOWN, UNKNOWN, numbers.astype(str))
        records = dataclasses.replace(records, track=tracks)
        crops = dataclasses.replace(records.crops(), checksum=records.path)
        known = gallery.known_pairs(crops, np.array([entry.id for entry in entries]))
        dataset = Dataset(
            "a gallery", _StoredPictures(str(gallery.folder), gallery.catalogue), records
        )
        pairs = f"{len(known.same):,} confirmed and {len(known.different):,} rejected pairs"
        site = cls.of(dataset.noting(f"Took {len(entries):,} crops, and {pairs}."), *known)
        return dataclasses.replace(site, gallery=gallery)

    def __len__(self) -> int:
        return len(self.dataset)

    @functools.cached_property
    def crops(self) -> Crops:
        return dataclasses.replace(self.dataset.records.crops(), path=None)

    @functools.cached_property
    def camera(self) -> np.ndarray:
        return codes(self.crops.camera)

    def without_times(self) -> Self:
        records = dataclasses.replace(self.dataset.records, time=np.full(len(self), np.nan))
        return dataclasses.replace(self, dataset=dataclasses.replace(self.dataset, records=records))

    def fingerprint(self) -> str:
        records = self.dataset.records
        known = (
            self.checksums,
            records.camera,
            records.time,
            records.track,
            self.same,
            self.different,
        )
        return files.digest(*(each.tolist() for each in known))

    def source(self, size: Size, filter: str) -> Source:
        """Return the pixels, at the crops' own size if they share one below `size`."""
        size = self.dataset[:: len(self) // 63 + 1].stored_size(size)
        streamed = Source.of_images(self.dataset, size, filter)
        if np.prod(streamed.shape) > MAX_HELD_BYTES:
            return streamed
        return Source.of_array(streamed.read(np.arange(len(self))))


def _record(entry: Entry) -> Record:
    time = np.nan if entry.time is None or entry.own_clock else entry.time
    return Record(entry.checksum, UNKNOWN, entry.camera, "train", time, entry.track)


@dataclasses.dataclass(frozen=True)
class _StoredPictures(Folder):
    """A gallery's pictures, whose paths are their checksums."""

    catalogue: Catalogue

    def read(self, path: str) -> bytes:
        if (picture := self.catalogue.picture(path)) is None:
            raise UserError(f"A crop was erased from {self.root} meanwhile. Run the command again.")
        return picture
