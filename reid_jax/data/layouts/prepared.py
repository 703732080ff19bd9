"""A data set as TFDS shards: a few large files, which suit clusters and object stores.

TFDS reads them as any other data set. TFRecord has no random access, so `index.npz` also notes
where each image's bytes lie, and reid-jax reads those ranges without TensorFlow.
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
from reid_jax.data.records import Record, Records
from reid_jax.data.tensorflow import import_tensorflow, import_tfds
from reid_jax.errors import UserError, check_version
from reid_jax.features import SPLITS, read_npz
from reid_jax.labels import as_labels
from reid_jax.progress import progress_bar

FORMAT_VERSION = 1
INDEX = "index.npz"
SHARD_IMAGES = 4096


@dataclasses.dataclass(frozen=True)
class Shards(Folder):
    index: dict[str, np.ndarray]  # Where each file lies, sorted by its `name`.

    def read(self, path: str) -> bytes:
        at = self._find(path)
        shard = f"{self.root}/{self.index['shards'][self.index['shard'][at]]}"
        return files.read(shard, int(self.index["offset"][at]), int(self.index["length"][at]))

    def checksum(self, path: str) -> str:
        return self.index["checksum"][self._find(path)].decode()

    def _find(self, path: str) -> int:
        at = int(np.searchsorted(self.index["name"], path))
        if path not in self.index["name"][at : at + 1]:
            raise UserError(f"{self.root} does not hold {path}. Prepare the data set again.")
        return at


def read(root: files.Path) -> Dataset | None:
    if not ((root / INDEX).exists() and (root / "dataset_info.json").exists()):
        return None
    index = read_npz(io.BytesIO(files.read(root / INDEX)), root / INDEX)
    check_version(root / INDEX, index["format_version"], FORMAT_VERSION)
    index |= {name: as_labels(index[name]) for name in ("person", "camera", "track")}
    records = Records(*(index.pop(name) for name in Record._fields))
    distractors = tuple(index["distractors"].tolist())
    own = (*index["shards"].tolist(), INDEX, "dataset_info.json", "features.json")
    sources = tuple(str(root / name) for name in own)
    return Dataset(str(index["layout"]), Shards(str(root), index), records, distractors, sources)


def write(dataset: Dataset, out: files.Path) -> None:
    with outputs.filling(out) as folder:
        tf = import_tensorflow()
        try:
            splits = _write_shards(dataset, folder)
        except tf.errors.OpError as error:  # TensorFlow's own kind, as for a full disk.
            raise UserError(f"Cannot write {out}: {error.message}.") from error
        _write_index(dataset, splits, folder)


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


def _write_index(dataset: Dataset, splits: dict[str, np.ndarray], out: files.Path) -> None:
    shards: list[str] = []
    entries = []
    for split, rows in splits.items():
        for shard, start in zip(
            sorted(out.glob(f"reid-{split}.*")), itertools.count(0, SHARD_IMAGES)
        ):
            content, record_start = shard.read_bytes(), 0
            for record in dataset.records[rows[start : start + SHARD_IMAGES]].rows():
                stored = _portable(dataset.folder, record)
                for path, data in zip(filter(None, (record.path, record.mask)), stored):
                    place = len(shards), content.index(data, record_start), len(data)
                    entries.append((path, *place, dataset.folder.checksum(path).encode()))
                # A TFRecord is an 8-byte length, a checksum, the example, and a checksum.
                record_start += 16 + int.from_bytes(
                    content[record_start : record_start + 8], "little"
                )
            shards.append(shard.name)
    arrays: dict[str, Any] = dict(
        zip(("name", "shard", "offset", "length", "checksum"), zip(*sorted(entries)))
    )
    arrays |= {"shards": shards, "layout": dataset.layout, "format_version": FORMAT_VERSION}
    arrays |= vars(dataset.records)
    if dataset.seeded_split:  # So that a run's own settings draw it, as from the source.
        arrays["split"] = np.full(len(dataset), "")
    with files.replacing(out / INDEX) as file:
        np.savez(file, **arrays, distractors=np.array(dataset.distractors, str))
