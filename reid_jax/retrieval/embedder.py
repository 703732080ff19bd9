"""A trained backbone, turning crops into features."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from reid_jax.features import FeatureSet
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.convolution import PREPARED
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

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.stored.fingerprint()

    def embed(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        if isinstance(pictures, str | os.PathLike | Image.Image):
            raise UserError("Give a list of pictures, even for one: embed([picture]).")
        size = self.architecture.stored_size

        def read(rows: np.ndarray) -> np.ndarray:
            seen = (_as_image(pictures[row], f"pictures[{row}]") for row in rows)
            return np.stack([images.pixels(image, size) for image in seen])

        return self.embed_rows(read, len(pictures))

    def embed_dataset(self, dataset: Dataset) -> FeatureSet:
        """Embed every split, holding only a few batches of pixels at a time."""
        size = self.architecture.stored_size
        features = self.embed_rows(lambda rows: dataset.pixels(rows, size), len(dataset))
        splits = dataset.records.splits(dataset.checksums(), features)
        return FeatureSet(splits, dataset.folder.root, self.fingerprint, dataset.folder.root)

    def embed_rows(self, read: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
        """Embed rows 0 to `count`, which `read` turns into uint8 pixels at the stored size."""
        if not count:
            raise UserError("There is nothing to embed. Give at least one image.")
        batch = self._batch_per_device(count) * jax.device_count()
        grid = np.arange(BATCHES_PER_CALL * batch).reshape(BATCHES_PER_CALL, batch)
        variables = self._variables

        def decoded(start: int) -> Array:
            rows = devices.host_share(start + grid)
            pixels = np.zeros((*rows.shape, *self.architecture.stored_size, 3), np.uint8)
            if (real := rows < count).any():
                pixels[real] = read(rows[real])
            return devices.shard(pixels)

        def embedded(start: int) -> np.ndarray:
            size = min(grid.size, count - start)
            features = self._compiled(variables, decoded(start), np.int32(-(-size // batch)))
            return np.asarray(features).reshape(grid.size, -1)[:size]

        starts = range(0, count, grid.size)
        # With two calls in flight, one decodes or fills idle cores while the other computes.
        # Several devices must all meet the calls in one order, so they get one at a time.
        pool = ThreadPoolExecutor(2 if jax.device_count() == 1 else 1)
        try:
            with progress_bar("embedding", count, "image") as bar:
                parts = []
                for part in pool.map(embedded, starts):
                    parts.append(part)
                    bar.update(len(part))
        finally:
            pool.shutdown(cancel_futures=True)
        return np.concatenate(parts)

    def _batch_per_device(self, count: int) -> int:
        if count <= BATCHES_PER_CALL:  # A query should not pay for a full batch.
            return 1
        cached = int(np.clip(2**18 // np.prod(self.architecture.size), 4, 32))
        return cached if devices.on_cpu() else 256  # On a CPU, a layer's maps should fit the cache.

    def apply(self, variables: Any, pixels: Array) -> Array:
        # By default, accelerators round float32 products to fewer bits.
        precision = "highest" if self.model.dtype == np.float32 else "default"
        with jax.default_matmul_precision(precision):
            return jnp.asarray(self.model.apply(variables, pixels, method="embed"))

    @functools.cached_property
    def _variables(self) -> Any:
        return devices.replicate(self.stored.variables)

    def _embed_batches(self, variables: Any, pixels: Array, batches: Array) -> Array:
        # Only the kernels' transforms survive from this call, and so they stay out of the loop.
        _, prepared = self.model.apply(variables, pixels[0], method="embed", mutable=PREPARED)
        variables, embed = {**variables, **prepared}, jax.jit(self.apply)
        features = jnp.zeros((len(pixels), *embed.eval_shape(variables, pixels[0]).shape))
        return lax.fori_loop(
            0, batches, lambda i, done: done.at[i].set(embed(variables, pixels[i])), features
        )


def _as_image(picture: Picture, name: str) -> Image.Image:
    """Return what a viewer sees. `name` is for messages about a picture that has no path."""
    if isinstance(picture, Image.Image):
        return images.as_seen(picture, name)
    if isinstance(picture, np.ndarray):
        return images.from_array(picture, name)
    if not isinstance(picture, str | os.PathLike):
        kind = type(picture).__name__
        raise UserError(f"{name} is a {kind}. Give a path, a PIL image or a uint8 RGB array.")
    return Folder("").open(os.fspath(picture))
