"""A data set: its records, and the way to their images."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from reid_jax import files
from reid_jax.data import images
from reid_jax.data.pixel_files import PixelFiles
from reid_jax.data.records import Records, split_by_person
from reid_jax.errors import UserError, left_out_note
from reid_jax.features import UNKNOWN, Rows

THREADS = min(os.process_cpu_count() or 1, 8)


@dataclass(frozen=True)
class Folder:
    """Reads images by their path below a root."""

    root: str
    vouched: ClassVar[bool] = False  # Every image is known to decode.

    def read(self, path: str) -> bytes:
        return files.read(os.path.join(self.root, path))

    def checksum(self, path: str) -> str:
        return hashlib.sha256(self.read(path)).hexdigest()

    def open(self, path: str) -> Image.Image:
        return images.decode(self.read(path), os.path.join(self.root, path))

    def open_mask(self, path: str) -> Image.Image:
        return images.decode_mask(self.read(path), os.path.join(self.root, path))

    def fault(self, path: str) -> str:
        """Return what is wrong with an image, if anything."""
        try:
            self.open(path)
        except UserError as error:
            return str(error)
        return ""

    def decoded(self, paths: np.ndarray, size: images.Size, filter: str) -> PixelFiles | None:
        """Return these images' pixels, if they are stored ready at this size."""
        return None


@dataclass(frozen=True)
class Dataset:
    layout: str
    folder: Folder
    records: Records
    distractors: tuple[str, ...] = ()  # Names for many strangers, unless someone seeks them.
    sources: tuple[str, ...] = ()  # The files that the records were read from, such as a CSV.
    benchmark: str = ""  # The published data set that this is the whole of, if any.
    left_out: tuple[tuple[str, Sequence[str]], ...] = ()  # Each reason, and its paths.
    notes: tuple[str, ...] = ()  # For the user: what was taken and left out, and any caveats.
    seeded_split: bool = False  # The split was drawn, and did not come with the data.

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Rows) -> Self:
        return dataclasses.replace(self, records=self.records[rows])

    @property
    def title(self) -> str:
        # One folder may hold several tables, each a data set of its own.
        place = self.sources[0] if len(self.sources) == 1 else self.folder.root
        return f"{self.benchmark or self.layout} at {place}"

    def split(self, name: str) -> Self:
        return self[self.records.split == name]

    def identified(self) -> np.ndarray:
        """Mark the crops of a known person. The others are ranked, but never sought."""
        return (self.records.person != UNKNOWN) & ~self._is_distractor()

    def as_gallery(self) -> Self:
        return dataclasses.replace(self, records=self._each_once().records.as_split("gallery"))

    def noting(self, message: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, message))

    def leaving_out(self, reason: str, paths: Sequence[str]) -> Self:
        """Account for files that are not among the records, and bring the totals up to date."""
        left_out, notes = self.left_out, [n for n in self.notes if not n.startswith("Took ")]
        if paths:
            left_out += ((reason, paths),)
            notes.append(left_out_note(reason, paths))
        masks, rest = np.count_nonzero(self.records.mask), sum(len(each) for _, each in left_out)
        taken = f"{len(self):,} image(s)" + f" and {masks:,} mask(s)" * bool(masks)
        totals = f"Took {taken}, and left out {f'{rest:,}' if rest else 'nothing'}."
        return dataclasses.replace(self, left_out=left_out, notes=(totals, *notes))

    def without(self, rows: np.ndarray, reason: str) -> Self:
        """Drop the marked rows, and account for their files."""
        dropped = self.records[rows]
        masks = [mask for mask in dropped.mask.tolist() if mask]
        rest = self[~rows].leaving_out(reason, dropped.path.tolist())
        return rest.leaving_out("mask(s) of those", masks)

    def split_anew(self, seed: int, test_people: int = 0, whole_tracks: bool = True) -> Self:
        """Return the data with a random split by person, in place of any that it had."""
        once = self._each_once()
        kept = once.without(once._is_distractor(), "distractor(s), who are no one person")
        records = kept.records
        if records.people_on_both_sides():  # As MSMT17 numbers them.
            person = np.where(records.split == "train", "train_", "test_") + records.person
            person[records.person == UNKNOWN] = UNKNOWN
            records = dataclasses.replace(records, person=person)
        records = split_by_person(records, seed, test_people, whole_tracks)
        split = dataclasses.replace(kept, records=records, distractors=(), seeded_split=True)
        return split.noting(f"Split by person with seed {seed}.")

    def rooted(self) -> Records:
        """Return the records with whole paths, for a CSV that lies elsewhere."""
        paths = [os.path.join(self.folder.root, path) for path in self.records.path.tolist()]
        masks = [
            mask and os.path.join(self.folder.root, mask) for mask in self.records.mask.tolist()
        ]
        return dataclasses.replace(self.records, path=np.array(paths), mask=np.array(masks))

    def stored_size(self, size: images.Size) -> images.Size:
        """Return the crops' own size, if they share one below `size`; otherwise `size`."""
        sample = np.sort(self.records.path)[:: len(self) // 64 + 1].tolist()
        sizes = {
            self.folder.open(path).size[::-1] for path in sample if not self.folder.fault(path)
        }
        own = sizes.pop() if len(sizes) == 1 else size
        return own if own[0] <= size[0] and own[1] <= size[1] else size

    def file(self, row: int) -> bytes:
        return self.folder.read(str(self.records.path[row]))

    def pixels(self, rows: np.ndarray, size: images.Size, filter: str = "bilinear") -> np.ndarray:
        """Decode rows of any shape to uint8 [..., height, width, 3]."""
        paths = self.records.path[rows.ravel()].tolist()
        decoded = np.empty((len(paths), *size, 3), np.uint8)

        def fill(index: int) -> None:
            decoded[index] = images.pixels(self.folder.open(paths[index]), size, filter)

        _in_threads(fill, range(len(paths)))
        return decoded.reshape(*rows.shape, *size, 3)

    def faults(self) -> list[str]:
        """Decode every image, and return what is wrong with each: mostly nothing."""
        return _in_threads(self.folder.fault, self.records.path.tolist())

    def checksums(self) -> list[str]:
        return _in_threads(self.folder.checksum, self.records.path.tolist())

    def fingerprint(self) -> str:
        """Hash the records and the bytes of their images. Moving the folder changes nothing."""
        try:
            checksums = self.checksums()
        except UserError:
            self.checked(skip_bad_images=False)  # It names every bad image, not only the first.
            raise
        return files.digest(self.records.rows(), checksums)

    def checked(self, skip_bad_images: bool) -> Self:
        """Refuse missing and damaged images, or on request drop and count them."""
        faults = self.faults()
        bad = [fault for fault in faults if fault]
        if bad and (not skip_bad_images or len(bad) == len(self)):
            raise UserError(
                f"{len(bad):,} of {len(self):,} images cannot be used:\n  "
                + "\n  ".join(bad[:10])
                + "\nTo go on without them, pass --config.data.skip_bad_images=true to a run, "
                "or --skip-bad-images to a command."
            )
        if not bad:
            return self
        return self.without(np.array(list(map(bool, faults))), "bad image(s)")

    def decodable(self) -> Self:
        """Refuse bad images before long work, unless `prepare` has already."""
        return self if self.folder.vouched else self.checked(skip_bad_images=False)

    def _each_once(self) -> Self:
        """Drop the queries whose files are listed in the gallery too, as those of MARS are."""
        path, split = self.records.path, self.records.split
        gallery, twice = set(path[split == "gallery"].tolist()), split == "query"
        twice[twice] = [each in gallery for each in path[twice].tolist()]
        return self[~twice]

    def _is_distractor(self) -> np.ndarray:
        records = self.records
        sought = records.person[records.split == "query"]
        names = [name for name in self.distractors if name not in sought]
        return np.isin(records.person, names) & (records.split == "gallery")


def _in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map in order. Items go in runs, as one small image is less work than a future."""

    def run(part: Iterable[Any]) -> list[Any]:
        return [function(item) for item in part]

    if len(items) <= 32:
        return run(items)
    with ThreadPoolExecutor(THREADS) as pool:
        parts = pool.map(run, (items[start : start + 32] for start in range(0, len(items), 32)))
        return [result for part in parts for result in part]
