"""A trained backbone, turning crops into features."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from PIL import Image

from reid_jax import devices, files
from reid_jax.data import images
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.errors import UserError
from reid_jax.features import SPLITS, FeatureSet
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.progress import progress_bar
from reid_jax.settings import build
from reid_jax.workdir.model_files import StoredModel

Picture = files.PathLike | Image.Image | np.ndarray

BATCHES_PER_CALL = 16


class Embedder:
    def __init__(self, stored: StoredModel, precision: str = "float32") -> None:
        self.stored = stored
        self.architecture = build(Architecture, stored.architecture)
        self.model = Backbone(self.architecture, dtype=devices.compute_dtype(precision))
        self._compiled = jax.jit(self._embed_batches, out_shardings=devices.replicated())

    @classmethod
    def of(
        cls, architecture: Architecture, variables: dict[str, Any], **options: str
    ) -> "Embedder":
        return cls(StoredModel("backbone", dataclasses.asdict(architecture), variables), **options)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.stored.fingerprint()

    def embed(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        if isinstance(pictures, str | os.PathLike | Image.Image):
            raise UserError("Give a list of pictures, even for one: embed([picture]).")
        size = self.architecture.stored_size

        def read(rows: np.ndarray) -> np.ndarray:
            return np.stack([images.pixels(_as_image(pictures[row]), size) for row in rows])

        return self.embed_rows(read, len(pictures))

    def embed_dataset(self, dataset: Dataset) -> FeatureSet:
        """Embed every split, holding only a few batches of pixels at a time."""
        size = self.architecture.stored_size
        features = self.embed_rows(lambda rows: dataset.pixels(rows, size), len(dataset))
        splits = {
            name: dataset.records[rows].crops(features[rows])
            for name in SPLITS
            if (rows := dataset.records.split == name).any()
        }
        return FeatureSet(splits, dataset.folder.root, self.fingerprint, dataset.folder.root)

    def embed_rows(self, read: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
        """Embed rows 0 to `count`, which `read` turns into uint8 pixels at the stored size."""
        if not count:
            raise UserError("There is nothing to embed. Give at least one image.")
        # A query should not pay for a full batch, so there are two shapes to compile and no more.
        per_device = 1 if count <= BATCHES_PER_CALL else 16 if devices.on_cpu() else 256
        batch = per_device * jax.device_count()
        grid = np.arange(BATCHES_PER_CALL * batch).reshape(BATCHES_PER_CALL, batch)
        features: list[Any] = []
        with progress_bar("embedding", count, "image") as bar:
            for start in range(0, count, grid.size):
                rows = devices.host_share(start + grid)
                real = rows < count
                pixels = np.zeros((*rows.shape, *self.architecture.stored_size, 3), np.uint8)
                if real.any():
                    pixels[real] = read(rows[real])
                size = min(grid.size, count - start)
                batches = np.int32(-(-size // batch))
                running = self._compiled(self._variables, devices.shard(pixels), batches)
                # Wait only for the call before, so that decoding overlaps with this one.
                features[-1:] = [*map(np.asarray, features[-1:]), running]
                bar.update(size)
            return np.concatenate(features).reshape(-1, running.shape[-1])[:count]

    def apply(self, variables: Any, pixels: Array) -> Array:
        # By default, accelerators round float32 products to fewer bits.
        with jax.default_matmul_precision(
            "highest" if self.model.dtype == np.float32 else "default"
        ):
            return jnp.asarray(self.model.apply(variables, pixels, method="embed"))

    @functools.cached_property
    def _variables(self) -> Any:
        return devices.replicate(self.stored.variables)

    def _embed_batches(self, variables: Any, pixels: Array, batches: Array) -> Array:
        embed = jax.jit(self.apply)
        features = jnp.zeros((len(pixels), *embed.eval_shape(variables, pixels[0]).shape))
        return lax.fori_loop(
            0, batches, lambda i, done: done.at[i].set(embed(variables, pixels[i])), features
        )


def _as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return images.upright_rgb(picture)
    if not isinstance(picture, np.ndarray):
        return Folder("").open(os.fspath(picture))
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3 or not picture.size:
        raise UserError(
            f"An image array is {picture.dtype} of shape {picture.shape}; "
            "it must be uint8 RGB of shape [height, width, 3]."
        )
    return Image.fromarray(picture)
