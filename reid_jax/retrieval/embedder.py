"""A trained backbone, turning crops into features."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from reid_jax import devices, files
from reid_jax.data import images
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.errors import UserError
from reid_jax.features import FeatureSet
from reid_jax.labels import as_labels
from reid_jax.models.backbone import Architecture
from reid_jax.onnx.model import NotConvertible, OnnxModel
from reid_jax.progress import progress_bar
from reid_jax.retrieval.engines import JaxEngine, OnnxEngine, Read
from reid_jax.settings import build
from reid_jax.workdir.model_files import StoredModel

Picture = files.PathLike | Image.Image | np.ndarray
Cameras = Sequence[str] | np.ndarray | None  # Of each picture, for a model that sees cameras.


class BadImage(UserError):
    """A file cannot be read or decoded."""


class Embedded(NamedTuple):
    features: np.ndarray  # Of the good rows.
    good: np.ndarray


class Embedder:
    def __init__(self, model: StoredModel | OnnxModel, precision: str = "float32") -> None:
        self.model, self.precision = model, precision
        if isinstance(model, StoredModel):
            self.architecture = build(Architecture, model.architecture)
            self.size, self.resize = self.architecture.stored_size, self.architecture.resize
        elif precision == "float32":
            self.size, self.resize = model.size, model.card["resize"]
        else:
            raise UserError(
                f"{model.name} runs as it was saved. Leave out the precision {precision}."
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.model.fingerprint()

    @functools.cached_property
    def onnx(self) -> OnnxModel:
        if isinstance(self.model, OnnxModel):
            return self.model
        from reid_jax.onnx.convert import to_onnx

        is_own = self.architecture.has_own_parts
        try:
            proto = to_onnx(self.architecture, self.model.variables)
            model = OnnxModel.of(proto, "the model", size=self.size, resize=self.resize)
            if is_own:
                model(np.zeros((2, *self.size, 3), np.uint8))
        except Exception as error:  # A user's part may use a known operation in an unknown way.
            if is_own and not isinstance(error, NotConvertible):
                raise NotConvertible(f"The model cannot be written as ONNX ({error}).") from error
            raise
        return model

    @functools.cached_property
    def engine(self) -> OnnxEngine | JaxEngine:
        if isinstance(self.model, OnnxModel):
            return OnnxEngine(self.model)
        is_plain = self.precision == "float32" and not self.architecture.cameras
        if devices.on_cpu() and jax.device_count() == 1 and is_plain:
            with contextlib.suppress(NotConvertible):  # A user's own trunk may have any operation.
                return OnnxEngine(self.onnx)
        return self.in_jax().engine

    def in_jax(self, like: Embedder | None = None) -> Embedder:
        """Return one that runs as on an accelerator, with the compiled code of `like` if given."""
        assert isinstance(self.model, StoredModel)
        other = Embedder(self.model, self.precision)
        other.engine = JaxEngine(self.architecture, self.model.variables, self.precision)
        if like and isinstance(like.engine, JaxEngine):
            other.engine.compiled = like.engine.compiled
        return other

    def pixels(self, image: Image.Image) -> np.ndarray:
        return images.pixels(image, self.size, self.resize)

    def embed(self, pictures: Sequence[Picture], cameras: Cameras = None) -> np.ndarray:
        """Return float32 [pictures, width] for paths, PIL images or uint8 RGB arrays."""
        if isinstance(pictures, str | os.PathLike | Image.Image):
            raise UserError("Give a list of pictures, even for one: embed([picture]).")

        def read(rows: np.ndarray) -> np.ndarray:
            return np.stack([self.pixels(_as_image(pictures[r], f"pictures[{r}]")) for r in rows])

        return self.embed_rows(read, len(pictures), cameras)

    def embed_files(
        self, read: Callable[[int], bytes], count: int, skip_bad: bool, cameras: Cameras = None
    ) -> Embedded:
        """Embed the files that `read` gives for each row. With `skip_bad`, mark those that fail."""
        good = np.ones(count, bool)

        def pixels(row: int) -> np.ndarray:
            try:
                return self.pixels(images.decode(read(row), "A stored picture"))
            except UserError as error:
                if not skip_bad:
                    raise BadImage(str(error)) from error
                good[row] = False
                return np.zeros((*self.size, 3), np.uint8)

        features = self.embed_rows(
            lambda rows: np.stack(list(map(pixels, rows.tolist()))), count, cameras
        )
        return Embedded(features if good.all() else features[good], good)

    def embed_dataset(
        self, dataset: Dataset, skip_bad_images: bool = False
    ) -> tuple[FeatureSet, Dataset]:
        """Embed every split, reading and decoding each image once. Also return what was taken."""
        checksums = np.full(len(dataset), "", object)

        def read(row: int) -> bytes:
            data = dataset.file(row)
            checksums[row] = hashlib.sha256(data).hexdigest()
            return data

        try:
            features, good = self.embed_files(
                read, len(dataset), skip_bad_images, dataset.records.camera
            )
            if not good.any():
                raise BadImage
        except BadImage:
            dataset.checked(skip_bad_images=False)  # It names every bad image, not only the first.
            raise
        if not good.all():
            dataset = dataset.without(~good, "bad image(s)")
        if jax.process_count() > 1:  # This host has read only its share.
            checksums[good] = dataset.checksums()
        splits, root = (
            dataset.records.splits(checksums[good].tolist(), features),
            dataset.folder.root,
        )
        return FeatureSet(splits, root, self.fingerprint, root), dataset

    def embed_rows(self, read: Read, count: int, cameras: Cameras = None) -> np.ndarray:
        """Embed rows 0 to `count`, which `read` turns into uint8 pixels at the stored size."""
        if not count:
            raise UserError("There is nothing to embed. Give at least one image.")
        if cameras is not None and np.shape(cameras) != (count,):
            raise UserError(f"Give a list of {count:,} cameras, one for each picture.")
        plan = self.engine.plan(
            read, count, None if cameras is None else as_labels(np.asarray(cameras))
        )
        if count <= plan.rows_per_part:  # Each new thread would keep a large picture's memory.
            return np.array(plan.embed(0))  # JAX's own buffer is read-only.
        pool = ThreadPoolExecutor(plan.threads)
        try:
            with progress_bar("embedding", count, "image") as bar:
                parts = []
                for part in pool.map(plan.embed, range(0, count, plan.rows_per_part)):
                    parts.append(part)
                    bar.update(len(part))
        finally:
            pool.shutdown(cancel_futures=True)
        return np.concatenate(parts)

    def in_int8(self, read: Callable[[int], bytes], count: int) -> OnnxModel:
        """Return the model in int8, calibrated on an even sample of the files that `read` gives."""
        from reid_jax.onnx import int8

        sample = []
        for row in np.linspace(0, count - 1, min(count, int8.CROPS)).astype(int).tolist():
            with contextlib.suppress(UserError):  # Embedding will name a bad image.
                sample.append(self.pixels(images.decode(read(row), "")))
        return int8.quantised(self.onnx, np.array(sample), self.fingerprint)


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
