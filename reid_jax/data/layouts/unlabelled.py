"""A folder of crops with no labels. Each subfolder is a camera, and everything is gallery."""

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.layouts.listing import images_below
from reid_jax.data.records import Record, Records
from reid_jax.features import UNKNOWN
from reid_jax.labels import label


def read(root: files.Path) -> Dataset:
    records = Records.of(
        Record(path, UNKNOWN, label(path.split("/")[0] if "/" in path else root.name), "gallery")
        for path in images_below(root)
    )
    return Dataset("a folder of unlabelled crops", Folder(str(root)), records)
