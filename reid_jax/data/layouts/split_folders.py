"""A folder for each split. Labels come from Market-style names, or a subfolder for each person."""

import os
import re

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.layouts import market
from reid_jax.data.layouts.listing import images_below
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError, listed
from reid_jax.labels import label, numbered

# Each split's folder is the first of these that exists. Training may be absent.
FOLDERS = {
    "train": ("bounding_box_train", "image_train", "train_all", "train"),
    "query": ("query", "image_query", "probe"),
    "gallery": ("bounding_box_test", "image_test", "gallery", "test"),
}
UNMISTAKABLE = {"bounding_box_train", "bounding_box_test", "image_query", "train_all"}

Splits = dict[str, str]  # Each image's split, by its path.


def read(root: files.Path) -> Dataset | None:
    folders = {
        split: name
        for split, names in FOLDERS.items()
        if (name := next((name for name in names if (root / name).is_dir()), None))
    }
    certain = bool(UNMISTAKABLE & set(folders.values()))  # A camera may be called `gallery`.
    if missing := [split for split in ("query", "gallery") if split not in folders]:
        if not certain:
            return None
        wanted = " and ".join(FOLDERS[split][0] for split in missing)
        raise UserError(f"{root} has {listed(folders.values())}, but lacks {wanted}. Restore it.")
    splits = {
        f"{folder}/{path}": split
        for split, folder in folders.items()
        for path in images_below(root / folder)
    }
    names = {path: match for path in splits if (match := market.NAME.match(os.path.basename(path)))}
    nested = [path for path in splits if path.count("/") > 1]
    if len(names) == len(splits):
        return _by_name(root, splits, names)
    if len(nested) > len(splits) / 2 > len(names):
        return _by_subfolder(root, {path: splits[path] for path in nested})
    if not (names or certain):
        return None
    stray = next(path for path in splits if path not in names)
    raise UserError(f"{root / stray} is not named like {market.EXAMPLE}. Rename or move it.")


def _by_name(root: files.Path, splits: Splits, names: dict[str, re.Match]) -> Dataset:
    _refuse_misfiled(root, names)
    matches = list(names.values())
    people = numbered([name["person"] for name in matches])
    cameras = [str(int(name["camera"])) for name in matches]
    records = Records.of(
        map(Record, splits, people, cameras, splits.values(), market.times(matches))
    )
    zero = tuple(person for person in set(people) if not int(person))
    dataset = Dataset("Market-style folders", Folder(str(root)), records, distractors=zero)
    if market.is_duke(matches):
        return dataset.noting("The names are DukeMTMC's, so times allow for its cameras' starts.")
    return dataset


def _refuse_misfiled(root: files.Path, names: dict[str, re.Match]) -> None:
    """Where subfolders are people too, an image that was moved to another has two labels."""
    agrees = {
        path: int(folder) == int(name["person"])
        for path, name in names.items()
        if (folder := path.split("/")[1]).isdecimal()
    }
    if len(agrees) / 2 < sum(agrees.values()) < len(agrees):
        misfiled = listed(path for path in agrees if not agrees[path])
        raise UserError(
            f"In {root}, the name and the folder give two people for {misfiled}. Rename or move it."
        )


def _by_subfolder(root: files.Path, splits: Splits) -> Dataset:
    # In one camera, the protocols would exclude every true match.
    records = Records.of(
        Record(path, label(path.split("/")[1]), f"unknown_{1 if split == 'query' else 2}", split)
        for path, split in splits.items()
    )
    return Dataset("a folder for each split and person", Folder(str(root)), records).noting(
        "The names give no camera, so the queries count as one and the rest as another. "
        "Matches within a real camera then raise the scores; a CSV can give the cameras."
    )
