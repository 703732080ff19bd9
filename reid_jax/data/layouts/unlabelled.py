"""A folder of crops with no labels. Each subfolder is a camera, and everything is gallery."""

from collections.abc import Iterator

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.images import is_image
from reid_jax.data.layouts.listing import names, subfolders
from reid_jax.data.records import Record, Records


def read(root: files.Path) -> Dataset:
    records = Records.of(
        Record(path, "", path.split("/")[0] if "/" in path else root.name, "gallery")
        for path in _images(root, "")
    )
    return Dataset("a folder of unlabelled crops", Folder(str(root)), records)


def _images(folder: files.Path, prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in names(folder) if is_image(name))
    for child in subfolders(folder):
        yield from _images(child, f"{prefix}{child.name}/")
