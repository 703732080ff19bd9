"""MSMT17, versions 1 and 2. The validation list joins training."""

import re

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError

LAYOUT = "MSMT17"
LISTS = {"train": "train", "val": "train", "query": "query", "gallery": "gallery"}
LINE = re.compile(r"(?P<path>(.*/)?\d+_\d+_(?P<camera>\d+)_\S+)\s+(?P<person>\d+)")


def read(root: files.Path) -> Dataset | None:
    if not (root / "list_gallery.txt").exists():
        return None
    blurred = (root / "mask_train_v2").is_dir()
    rows = []
    for name, split in LISTS.items():
        folder = "train" if split == "train" else "test"
        folder = f"mask_{folder}_v2" if blurred else folder
        listing = root / f"list_{name}.txt"
        if not listing.exists():
            raise UserError(f"{root} looks like MSMT17, but lacks {listing.name}. Restore it.")
        for number, line in enumerate(listing.read_bytes().decode("utf-8-sig").splitlines(), 1):
            if match := LINE.fullmatch(line.strip()):
                camera = str(int(match["camera"]))
                rows.append(Record(f"{folder}/{match['path']}", match["person"], camera, split))
            elif line.strip():
                raise UserError(f"{listing} line {number} is not `PATH PERSON`. Restore the list.")
    lists = tuple(str(root / f"list_{name}.txt") for name in LISTS)
    return Dataset(LAYOUT, Folder(str(root)), Records.of(rows), sources=lists)
