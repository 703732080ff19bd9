"""Finds which layout a root has, and reads it."""

import dataclasses
import os
from collections.abc import Callable

from reid_jax import components, files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.layouts import (
    cuhk03,
    listed_crops,
    mars,
    msmt17,
    prepared,
    split_folders,
    table,
    two_cameras,
    unlabelled,
)
from reid_jax.data.layouts.benchmarks import recognised
from reid_jax.data.layouts.listing import by_reason, paths_below, subfolders
from reid_jax.errors import UserError, check_utf8, listed
from reid_jax.features import JUNK

# A reader returns None where the path is not in its layout.
LAYOUTS: dict[str, Callable[[files.Path], Dataset | None]] = {
    "csv": table.read,
    "prepared": prepared.read,
    "msmt17": msmt17.read,
    "mars": mars.read,
    "split_folders": split_folders.read,
    "viper": two_cameras.read_viper,
    "cuhk01": two_cameras.read_cuhk01,
    "cuhk03": cuhk03.read,
}
KNOWN = (
    "a CSV with the columns path, person and camera; the output of `reid-jax prepare`; MSMT17; "
    "MARS; a folder for each split, as in Market-1501; VIPeR; CUHK01; CUHK03"
)
MAX_SUBFOLDERS = 32  # A folder with more is not the parent of a data set.


def load_dataset(
    root: files.PathLike,
    *,
    seed: int = 0,
    test_people: int = 0,
    allow_unlabelled: bool = False,
    layout: str = "",
    whole_tracks: bool = True,
) -> Dataset:
    """Read a data set, and give a seeded split to one that has none."""
    dataset = read_dataset(root, allow_unlabelled=allow_unlabelled, layout=layout)
    if (dataset.records.split == "").any():
        return dataset.split_anew(seed, test_people, whole_tracks)
    return dataset


def read_dataset(
    root: files.PathLike, *, allow_unlabelled: bool = False, layout: str = ""
) -> Dataset:
    """Read a data set as it is, from its root or the root's parent."""
    path = files.absolute(root)
    if not path.exists():
        raise UserError(f"{root} does not exist. Give a data set's folder, or a CSV.")
    dataset = listed_crops.read(layout_named(layout), path) if layout else _read(path)
    if dataset is None and not layout:
        dataset = _read_child(path)
    if dataset is None and allow_unlabelled and path.is_dir():
        dataset = unlabelled.read(path)
    if dataset is None:
        raise UserError(f"{root} holds no data set in a known layout: {layout or KNOWN}.")
    for name in dataset.records.path.tolist():
        check_utf8(f"{dataset.folder.root}/{name}")
    dataset = _accounting_for(path, dataset)
    dataset = dataset.without(dataset.records.person == JUNK, "junk image(s), of person -1")
    if not len(dataset):
        raise UserError(" ".join([f"{root} has no usable images.", *dataset.notes[1:]]))
    dataset = dataclasses.replace(dataset, benchmark=recognised(dataset.records))
    if dataset.layout != msmt17.LAYOUT and (both := dataset.records.people_on_both_sides()):
        dataset = dataset.noting(
            f"{len(both):,} people are in both training and test: {listed(both, 3)}. That inflates "
            "the scores, unless the two sides use the same numbers for different people."
        )
    return dataset


def layout_named(name: str) -> components.Part:
    return components.find("data.layout", name, LAYOUTS)


def open_folder(root: str) -> Folder:
    """Return the reader for paths that a feature file holds."""
    dataset = prepared.read(files.absolute(root))
    return Folder(root) if dataset is None else dataset.folder


def _read(path: files.Path) -> Dataset | None:
    return next((found for read in LAYOUTS.values() if (found := read(path)) is not None), None)


def _read_child(parent: files.Path) -> Dataset | None:
    children = subfolders(parent) if parent.is_dir() else []
    if len(children) > MAX_SUBFOLDERS:
        return None
    found = {child.name: data for child in children if (data := _read(child)) is not None}
    if len(found) > 1:
        raise UserError(f"{parent} holds several data sets ({listed(found)}). Name one of them.")
    return next(iter(found.values()), None)


def _accounting_for(given: files.Path, dataset: Dataset) -> Dataset:
    """Count each file in the given folder that the reader did not take, whichever reader it was."""
    root, records = dataset.folder.root, dataset.records
    if not given.is_dir():
        return dataset
    used = (*records.path.tolist(), *filter(None, records.mask.tolist()), *dataset.sources)
    taken = {os.path.normpath(os.path.join(root, path)) for path in used}
    base = os.path.normpath(given)
    rest = (path for path in paths_below(given) if os.path.join(base, path) not in taken)
    for reason, paths in by_reason(rest).items():
        dataset = dataset.leaving_out(reason, paths)
    return dataset
