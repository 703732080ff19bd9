"""The cascade's subjects: a person's frames, summed up as one picture and one histogram."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reid_jax.data import images
from reid_jax.data.dataset import Dataset
from reid_jax.data.records import Records
from reid_jax.errors import UserError
from reid_jax.features import Crops
from reid_jax.labels import codes, groups, natural_order

STRIPS, BINS = 3, 16
FRAMES_AT_ONCE = 1024


def colour_histograms(pixels: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return [images, strips * 3 * bins]. Each histogram sums to 1, or to 0 with no foreground."""
    bins = pixels // (256 // BINS) + BINS * np.arange(3, dtype=np.uint8)  # Apart by channel.
    bins[~foreground] = 3 * BINS
    strips = bins.reshape(len(pixels) * STRIPS, -1)
    counts = np.array([np.bincount(strip, minlength=3 * BINS + 1)[:-1] for strip in strips])
    counts = counts.reshape(-1, BINS)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return shares.reshape(len(pixels), -1).astype(np.float32)


def frames(dataset: Dataset, rows: np.ndarray, size: images.Size) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows' pixels, and their colour histograms under any masks."""
    pixels = dataset.pixels(rows, size)
    foreground = np.ones(pixels.shape[:3], bool)
    for index, mask in enumerate(dataset.records.mask[rows].tolist()):
        if mask:
            foreground[index] = images.pixels(dataset.folder.open_mask(mask), size) > 127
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
        silhouettes, colours = [], []
        for own in members:
            pixels, histograms = frames(dataset, own, size)
            silhouettes.append(pixels.mean(0, dtype=np.float32))
            colours.append(histograms.mean(0))
        return cls(natural_order(people), members, np.array(silhouettes), np.array(colours))

    def seen_by(self, camera: str) -> Crops:
        return Crops(self.colour, np.full(len(self.person), camera), self.person)


def probe_cameras(records: Records) -> list[str]:
    """Return the cameras that give the queries, if none of them also gives the gallery."""
    asking = set(records.camera[records.split == "query"].tolist())
    return sorted(asking) if asking.isdisjoint(records.camera[records.split == "gallery"]) else []


def probe_rows(dataset: Dataset, split: str, seed: int) -> np.ndarray:
    """Mark the rows that make probes. The others make the gallery."""
    records = dataset.records
    if split == "frames":
        rng, probe = np.random.default_rng(seed), np.zeros(len(records), bool)
        for rows in groups(codes(records.person)):
            probe[rng.permutation(rows)[: len(rows) // 2]] = True
        return probe
    if asking := probe_cameras(records):
        return np.isin(records.camera, asking)
    cameras = natural_order(records.camera)
    if len(cameras) < 2:
        raise UserError(
            "The data has one camera. Add another, or use --config.cascade.split=frames."
        )
    return np.isin(records.camera, cameras[len(cameras) // 2 :])
