"""The data set that a run's settings describe."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

from reid_jax import devices, files
from reid_jax.components import Component
from reid_jax.data import pedestrians
from reid_jax.data.dataset import Dataset
from reid_jax.data.feeds import FEEDS
from reid_jax.data.layouts import LAYOUTS, layout_named, load_dataset, table
from reid_jax.errors import UserError, check_choice, check_range, listed


@dataclasses.dataclass(frozen=True)
class DataSettings:
    root: str = ""  # A data set's folder, or a CSV.
    layout: Component = ""  # A function that lists the root's crops. Empty finds a known layout.
    features: str = ""  # A feature file, for the `features` recipe.
    normalize: bool = False  # Make that file's features unit length.
    feed: str = "auto"  # Or `resident` or `tf_data`. It changes no result.
    held_out: float = 0.0  # The share of training people kept back, for validation and "no match".
    test_people: int = 0  # Where the split is drawn at random. 0 is half of the people.
    split_seed: int = 0  # Of that draw.
    resplit: bool = False  # Draw a split even if the data has its own.
    validation: int = 0  # Score this many of the training people, and leave the test alone.
    validation_seed: int = 0  # Chooses those people.
    skip_bad_images: bool = False  # Drop and count them.
    generated_people: int = 300  # Without a root.
    similar_clothes: bool = False  # For generated people.

    def __post_init__(self) -> None:
        check_choice("data.feed", self.feed, FEEDS)
        if self.layout:
            layout_named(self.layout)
        counts = dict.fromkeys(
            ("test_people", "split_seed", "validation", "validation_seed"), (0, math.inf)
        )
        check_range("data", self, held_out=(0, 0.9), generated_people=(6, 100_000), **counts)


def open_dataset(data: DataSettings, workdir: files.Path, whole_tracks: bool = True) -> Dataset:
    root = data.root or _generate(data, workdir)
    dataset = load_dataset(
        root,
        seed=data.split_seed,
        test_people=data.test_people,
        layout=data.layout,
        whole_tracks=whole_tracks,
    )
    if not dataset.identified().any():
        raise UserError(f"{root} names no person, and a run needs labels. Add a `person` column.")
    if not data.root:
        dataset = dataset.noting("The data is generated pedestrians, not real people.")
    _refuse_copied_images(dataset)
    if data.resplit and not dataset.seeded_split:
        dataset = dataset.split_anew(data.split_seed, data.test_people, whole_tracks)
    if data.validation:
        test = dataset.records.split != "train"
        dataset = dataset.without(test, "test image(s)").split_anew(
            data.validation_seed, data.validation, whole_tracks
        )
        dataset = dataset.noting(f"Scoring {data.validation} of the training people, not the test.")
    if data.skip_bad_images:
        dataset = dataset.checked(skip_bad_images=True)
    for name in ("query", "gallery"):
        if not len(dataset.split(name)):
            raise UserError(f"{root} has no {name} images. Add some.")
    is_own_layout = bool(data.layout) and data.layout not in LAYOUTS  # Other verbs cannot read it.
    if (dataset.seeded_split or is_own_layout) and devices.is_leader():
        name = files.digest(dataset.records.rows())
        table.write(workdir / "splits" / f"{name}.csv", dataset.rooted())
    return dataset


def other_training_sets(
    dataset: Dataset, section: str, roots: Sequence[str], note: Callable[[str], None]
) -> list[Dataset]:
    """Return the training splits of the data sets that join `dataset` in training."""
    loaded = [load_dataset(root) for root in roots]
    others = [each.split("train") for each in loaded]
    seen = set(dataset.checksums()) if others else set()
    for root, whole, other in zip(roots, loaded, others):
        if not len(other):
            raise UserError(
                f"{root} has no training images. Take it out of {section}.also_train_on."
            )
        if not seen.isdisjoint(checksums := other.checksums()):
            raise UserError(
                f"{section}.also_train_on repeats images of data.root or of another of its data "
                f"sets, in {root}. List only other data."
            )
        seen.update(checksums)
        note(f"{whole.title}, of which the train split is used: {' '.join(whole.notes)}")
    return others


def _generate(data: DataSettings, workdir: files.Path) -> files.Path:
    folder = workdir / f"pedestrians-{data.generated_people}{'-similar' * data.similar_clothes}"
    if devices.is_leader() and not (folder / table.DEFAULT_NAME).exists():
        pedestrians.generate(folder, data.generated_people, similar_clothes=data.similar_clothes)
    devices.wait_for_hosts()
    return folder


def _refuse_copied_images(dataset: Dataset) -> None:
    """Folder layouts may number training and test people alike, but not share their files too."""
    rows, folder = dataset.records.rows(), dataset.folder
    train = {(r.person, os.path.basename(r.path)): r.path for r in rows if r.split == "train"}
    both = sorted(
        os.path.basename(row.path)
        for row in rows
        if row.split != "train"
        and (namesake := train.get((row.person, os.path.basename(row.path))))
        and folder.checksum(namesake) == folder.checksum(row.path)
    )
    if both:
        raise UserError(
            f"{dataset.folder.root} has {listed(both)} in both training and test, which would "
            "inflate the scores. Keep each person on one side."
        )
