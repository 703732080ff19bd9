"""A data set as TFDS shards: a few large files, which suit clusters and object stores.

TFDS reads them as any other data set. TFRecord has no random access, so `index.npz` also notes
where each image's bytes lie, and reid-jax reads those ranges without TensorFlow. Beside the
shards, each split's pixels lie decoded at one size, for training.
"""

import dataclasses
import io
import itertools
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from reid_jax import files, outputs
from reid_jax.data import images
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.pixel_files import PixelFile, PixelFiles
from reid_jax.data.records import Record, Records
from reid_jax.data.tensorflow import import_tensorflow, import_tfds
from reid_jax.errors import UserError, check_version
from reid_jax.features import SPLITS, read_npz
from reid_jax.labels import as_labels
from reid_jax.progress import note, progress_bar

FORMAT_VERSION = 1
INDEX = "index.npz"
SHARD_IMAGES = 4096
USUAL_SIZE = (256, 128)


@dataclasses.dataclass(frozen=True)
class Shards(Folder):
    index: dict[str, np.ndarray]  # Where each file lies, sorted by its `name`.
    copies: files.Path  # Of a bucket's files. Reading them whole spares a request for each image.
    vouched = True

    def read(self, path: str) -> bytes:
        at = self._find(path)
        shard = self._local(self.index["shards"][self.index["shard"][at]])
        return files.read(shard, int(self.index["offset"][at]), int(self.index["length"][at]))

    def decoded(self, paths: np.ndarray, size: images.Size, filter: str) -> PixelFiles | None:
        index = self.index
        stored = index.get("pixel_size", np.array([])).tolist()  # The first release stored none.
        if stored != list(size) or filter not in index["pixel_filters"]:
            note(
                f"{self.root} does not hold pixels at the size that this run needs, so they are "
                f"decoded. To spare that, prepare it with --size {size[0]} {size[1]} "
                f"--resize {filter}."
            )
            return None
        at = np.searchsorted(index["name"], paths)
        needed, file = np.unique(index["pixel_file"][at], return_inverse=True)
        names, counts = index["pixel_files"][needed], index["pixel_counts"][needed].tolist()
        own = (PixelFile(self._local(name), (n, *size, 3)) for name, n in zip(names, counts))
        return PixelFiles(tuple(own), file, index["pixel_place"][at]) if len(paths) else None

    def checksum(self, path: str) -> str:
        return self.index["checksum"][self._find(path)].decode()

    def _find(self, path: str) -> int:
        at = int(np.searchsorted(self.index["name"], path))
        if path not in self.index["name"][at : at + 1]:
            raise UserError(f"{self.root} does not hold {path}. Prepare the data set again.")
        return at

    def _local(self, name: str) -> str:
        return files.local_copy(f"{self.root}/{name}", self.copies)


def read(root: files.Path) -> Dataset | None:
    if not ((root / INDEX).exists() and (root / "dataset_info.json").exists()):
        return None
    content = files.read(root / INDEX)
    index = read_npz(io.BytesIO(content), root / INDEX)
    check_version(root / INDEX, index["format_version"], FORMAT_VERSION)
    index |= {name: as_labels(index[name]) for name in ("person", "camera", "track")}
    records = Records(*(index.pop(name) for name in Record._fields))
    distractors = tuple(index["distractors"].tolist())
    own = (*index["shards"], *index.get("pixel_files", ()), INDEX)
    sources = tuple(str(root / name) for name in (*own, "dataset_info.json", "features.json"))
    # The index holds every image's checksum, so other data in the same place gets other copies.
    shards = Shards(str(root), index, files.cache_folder("prepared") / files.digest(content))
    return Dataset(str(index["layout"]), shards, records, distractors, sources)


def write(
    dataset: Dataset, out: files.Path, size: images.Size = (), filter: str = "bilinear"
) -> None:
    """Without a `size`, pixels are stored as a backbone of the usual size would ask for them."""
    size = size or dataset.stored_size(USUAL_SIZE)
    with outputs.filling(out) as folder:
        tf = import_tensorflow()
        try:
            splits = _write_shards(dataset, folder)
        except tf.errors.OpError as error:  # TensorFlow's own kind, as for a full disk.
            raise UserError(f"Cannot write {out}: {error.message}.") from error
        pixels = _write_pixels(dataset, splits, folder, size, filter)
        _write_index(dataset, splits, folder, pixels)


def _write_shards(dataset: Dataset, out: files.Path) -> dict[str, np.ndarray]:
    """Return the rows of each split, in the order written."""
    tfds = import_tfds()
    columns = {name: tfds.features.Text() for name in ("path", "person", "camera", "track")}
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity("reid", tfds.core.Version("1.0.0"), str(out), __name__),
        description=f"{dataset.layout}, prepared by reid-jax.",
        features=tfds.features.FeaturesDict(
            {
                **columns,
                "index": np.int64,
                "time": np.float64,
                "image": tfds.features.Image(),
                "mask": tfds.features.Tensor(shape=(), dtype=np.str_),  # Encoded, or empty.
            }
        ),
    )
    splits = {s: rows for s in SPLITS if len(rows := np.flatnonzero(dataset.records.split == s))}
    writer, records = tfds.core.SequentialWriter(info, SHARD_IMAGES), dataset.records.rows()
    writer.initialize_splits(list(splits))
    with progress_bar("preparing", len(dataset), "image") as bar:
        for split, rows in splits.items():
            for row in rows.tolist():
                record = records[row]
                example = {name: getattr(record, name) for name in (*columns, "time")}
                image, mask = _portable(dataset.folder, record)
                writer.add_examples(
                    {split: [{**example, "index": row, "image": image, "mask": mask}]}
                )
                bar.update()
    writer.close_all()
    return splits


def _portable(folder: Folder, record: Record) -> tuple[bytes, bytes]:
    """Return the image and any mask: as is if TensorFlow would see the same, or else as PNG."""
    mask = images.encode(folder.open_mask(record.mask), "PNG") if record.mask else b""
    data = folder.read(record.path)
    image = Image.open(io.BytesIO(data))
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    plain = image.format in ("JPEG", "PNG") and image.mode == "RGB"
    if not (upright and plain) or image.has_transparency_data:
        data = images.encode(folder.open(record.path), "PNG")
    return data, mask


def _write_pixels(
    dataset: Dataset, splits: dict[str, np.ndarray], out: files.Path, size: images.Size, filter: str
) -> dict[str, Any]:
    """Write a file for each split, and return what the index must say of them."""
    names, resized = [f"pixels-{split}.uint8" for split in splits], False
    with progress_bar("decoding", len(dataset), "image") as bar:
        for name, rows in zip(names, splits.values()):
            with files.replacing(out / name) as file:
                for path in dataset.records.path[rows].tolist():
                    image = dataset.folder.open(path)
                    resized |= image.size[::-1] != size
                    file.write(images.pixels(image, size, filter).tobytes())
                    bar.update()
    return {
        "pixel_files": names,
        "pixel_counts": [len(rows) for rows in splits.values()],
        "pixel_size": size,
        "pixel_filters": [filter] if resized else list(images.FILTERS),  # Those that give these.
    }


def _write_index(
    dataset: Dataset, splits: dict[str, np.ndarray], out: files.Path, pixels: dict[str, Any]
) -> None:
    shards: list[str] = []
    entries = []
    for number, (split, rows) in enumerate(splits.items()):
        for shard, start in zip(
            sorted(out.glob(f"reid-{split}.*")), itertools.count(0, SHARD_IMAGES)
        ):
            content, record_start = shard.read_bytes(), 0
            records = dataset.records[rows[start : start + SHARD_IMAGES]].rows()
            for in_split, record in enumerate(records, start):
                stored = _portable(dataset.folder, record)
                for path, data in zip(filter(None, (record.path, record.mask)), stored):
                    encoded = len(shards), content.index(data, record_start), len(data)
                    checksum = dataset.folder.checksum(path).encode()
                    entries.append((path, *encoded, number, in_split, checksum))
                # A TFRecord is an 8-byte length, a checksum, the example, and a checksum.
                record_start += 16 + int.from_bytes(
                    content[record_start : record_start + 8], "little"
                )
            shards.append(shard.name)
    columns = ("name", "shard", "offset", "length", "pixel_file", "pixel_place", "checksum")
    arrays: dict[str, Any] = dict(zip(columns, zip(*sorted(entries)))) | pixels
    arrays |= {"shards": shards, "layout": dataset.layout, "format_version": FORMAT_VERSION}
    arrays |= vars(dataset.records)
    if dataset.seeded_split:  # So that a run's own settings draw it, as from the source.
        arrays["split"] = np.full(len(dataset), "")
    with files.replacing(out / INDEX) as file:
        np.savez(file, **arrays, distractors=np.array(dataset.distractors, str))
