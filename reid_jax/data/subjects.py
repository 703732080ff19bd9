"""The cascade's subjects: a person's frames, summed up as one picture and one histogram."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reid_jax.data import images
from reid_jax.data.dataset import Dataset
from reid_jax.data.records import Records
from reid_jax.errors import UserError
from reid_jax.labels import codes, groups, natural_order

STRIPS, BINS = 3, 16
FRAMES_AT_ONCE = 1024


def colour_histograms(pixels: np.ndarray, foreground: np.ndarray | None = None) -> np.ndarray:
    """Return [images, strips * 3 * bins]. Each histogram sums to 1, or to 0 with no foreground."""
    strips = pixels.reshape(len(pixels) * STRIPS, -1, 3) // (256 // BINS) + np.arange(
        0, 3 * BINS, BINS, np.uint8
    )
    kept = (
        [slice(None)] * len(strips) if foreground is None else foreground.reshape(len(strips), -1)
    )
    counts = [
        np.bincount(strip[mask].ravel(), minlength=3 * BINS) for strip, mask in zip(strips, kept)
    ]
    histograms = np.reshape(counts, (-1, BINS))
    shares = histograms / np.maximum(histograms.sum(1, keepdims=True), 1)
    return shares.reshape(len(pixels), -1).astype(np.float32)


def frames(dataset: Dataset, rows: np.ndarray, size: images.Size) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows' pixels, and their colour histograms under their masks."""
    pixels = dataset.pixels(rows, size)
    foreground = (
        np.ones(pixels.shape[:3], bool) if (dataset.records.mask[rows] != "").any() else None
    )
    for index, mask in enumerate(dataset.records.mask[rows].tolist()):
        if mask and foreground is not None:
            foreground[index] = images.pixels(dataset.folder.open(mask), size)[..., 0] > 127
    return pixels, colour_histograms(pixels, foreground)


def crop_colours(dataset: Dataset, size: images.Size) -> np.ndarray:
    parts = np.array_split(np.arange(len(dataset)), len(dataset) // FRAMES_AT_ONCE + 1)
    return np.concatenate([frames(dataset, rows, size)[1] for rows in parts])


@dataclass(frozen=True)
class Subjects:
    person: np.ndarray
    rows: list[np.ndarray]  # Each subject's frames in the data set.
    silhouette: np.ndarray  # The mean of the frames, from 0 to 255.
    colour: np.ndarray  # The mean of their histograms.

    @classmethod
    def of(cls, dataset: Dataset, chosen: np.ndarray, size: images.Size) -> Self:
        """Make one subject of each person among the chosen rows."""
        rows = np.flatnonzero(chosen)
        people = dataset.records.person[rows]
        members = [rows[own] for own in groups(codes(people))]
        means = [
            [each.mean(0, dtype="f4") for each in frames(dataset, own, size)] for own in members
        ]
        return cls(natural_order(people), members, *map(np.array, zip(*means)))


def asking_cameras(records: Records) -> list[str]:
    """Return the cameras that give the queries, if none of them also gives the gallery."""
    asking, searched = (
        set(records.camera[records.split == s].tolist()) for s in ("query", "gallery")
    )
    return sorted(asking) if asking.isdisjoint(searched) else []


def probe_rows(dataset: Dataset, split: str, seed: int) -> np.ndarray:
    """Mark the rows that make probes. The others make the gallery."""
    records = dataset.records
    if split == "frames":
        rng, probe = np.random.default_rng(seed), np.zeros(len(records), bool)
        for rows in groups(codes(records.person)):
            probe[rng.permutation(rows)[: len(rows) // 2]] = True
        return probe
    if asking := asking_cameras(records):
        return np.isin(records.camera, asking)
    cameras = natural_order(records.camera)
    if len(cameras) < 2:
        raise UserError(
            "The data has one camera. Add another, or use --config.cascade.split=frames."
        )
    return np.isin(records.camera, cameras[len(cameras) // 2 :])
