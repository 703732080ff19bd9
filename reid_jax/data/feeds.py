"""Two feeds that turn a sampler's rows into the same batches: resident arrays, and tf.data."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from reid_jax import devices
from reid_jax.data.dataset import Dataset
from reid_jax.data.images import Size
from reid_jax.data.pixel_files import PixelFiles
from reid_jax.data.samplers import Batch
from reid_jax.data.tensorflow import import_tensorflow
from reid_jax.errors import UserError, check_choice

FEEDS = ("auto", "resident", "tf_data")
DEVICE_MEMORY_SHARE = 0.25  # What resident images may take, leaving the rest to the network.
HOST_BYTES = 2**31  # And their limit on a CPU, where a job may own little of the machine's memory.
STEPS_AHEAD = 500  # Samplers are Python, so a stream has their rows drawn in bulk.


@dataclass(frozen=True)
class Source:
    """The items that a task trains on: uint8 images, or features."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[np.ndarray], np.ndarray]  # Rows of any shape to their items.
    decoded: PixelFiles | None = None  # The same items, where tf.data can read them by itself.

    @classmethod
    def of_array(cls, items: np.ndarray) -> Self:
        return cls(items.shape, items.dtype, items.__getitem__)

    @classmethod
    def of_images(cls, dataset: Dataset, size: Size, filter: str = "bilinear") -> Self:
        decoded = dataset.folder.decoded(dataset.records.path, size, filter)
        read = decoded.read if decoded else lambda rows: dataset.pixels(rows, size, filter)
        return cls((len(dataset), *size, 3), np.uint8, read, decoded)

    @classmethod
    def joined(cls, sources: Sequence[Source]) -> Self:
        """Return several sources' items, one source after another."""
        starts = np.cumsum([0, *(source.shape[0] for source in sources)])
        shape, dtype = sources[0].shape[1:], sources[0].dtype

        def read(rows: np.ndarray) -> np.ndarray:
            items = np.empty((*rows.shape, *shape), dtype)
            for source, start, stop in zip(sources, starts, starts[1:]):
                own = (rows >= start) & (rows < stop)
                items[own] = source.read(rows[own] - start)
            return items

        parts = [source.decoded for source in sources if source.decoded]
        decoded = PixelFiles.joined(parts) if len(parts) == len(sources) else None
        return cls((int(starts[-1]), *shape), dtype, read, decoded)


class Feed:
    """Gives chunks: the batches of `length` steps, stacked, for one compiled call.

    A resident feed keeps every item in `table`, and its chunks hold `rows`. The tf.data feed has
    no table, and its chunks hold the `items` too; each host reads only its share of them.
    """

    def __init__(self, kind: str, source: Source, sample: Callable[[int], Batch], length: int):
        check_choice("data.feed", kind, FEEDS)
        devices.check_batch(len(sample(0)["rows"]))
        self.source, self.sample, self.length = source, sample, length
        self._faults: list[UserError] = []
        resident = kind == "resident" or (kind == "auto" and _should_reside(source))
        self.table = (
            devices.replicate(source.read(np.arange(source.shape[0]))) if resident else None
        )

    def chunks(self, starts: Sequence[int]) -> Iterator[dict[str, jax.Array]]:
        shares = self._streamed(starts) if self.table is None else map(self._sampled, starts)
        return (jax.tree.map(devices.shard, share) for share in shares)

    def _sampled(self, start: int) -> Batch:
        batches = [self.sample(step) for step in range(start, start + self.length)]
        return jax.tree.map(lambda *steps: devices.host_share(np.stack(steps)), *batches)

    def _streamed(self, starts: Sequence[int]) -> Iterator[Batch]:
        tf, ahead = import_tensorflow(), math.ceil(STEPS_AHEAD / self.length)
        for first in range(0, len(starts), ahead):
            shares = [self._sampled(start) for start in starts[first : first + ahead]]
            rows = np.stack([share["rows"].ravel() for share in shares])
            stream = tf.data.Dataset.from_tensor_slices(rows).map(self._read, 2).prefetch(1)
            try:
                for share, items in zip(shares, stream.as_numpy_iterator()):
                    shape = *share["rows"].shape, *self.source.shape[1:]
                    yield {**share, "items": items.reshape(shape)}
            except tf.errors.OpError as error:
                raise (self._faults[0] if self._faults else error) from None

    @functools.cached_property
    def _read(self) -> Callable[[Any], Any]:
        """The source's `read` as a TensorFlow function, traced once for all streams."""
        tf, source, faults = import_tensorflow(), self.source, self._faults

        def in_python(rows: np.ndarray) -> np.ndarray:
            try:
                return source.read(rows)
            except UserError as fault:  # TensorFlow would wrap it in a traceback of its own.
                faults.append(fault)
                raise

        def read(rows: Any) -> Any:
            if source.decoded:
                return _gather(source.decoded, rows)
            return tf.numpy_function(in_python, [rows], source.dtype)

        return tf.function(read, autograph=False)


def _gather(pixels: PixelFiles, rows: Any) -> Any:
    """Do as `pixels.read` does for a vector of rows, in TensorFlow's own operations."""
    tf = import_tensorflow()
    # TensorFlow's one random access to a file. Each call maps it anew, so no pages pile up.
    tables = [
        tf.raw_ops.ImmutableConst(dtype=tf.uint8, shape=file.shape, memory_region_name=file.path)
        for file in pixels.files
    ]
    places = tf.gather(pixels.place, rows)
    if len(tables) == 1:  # Stitching would copy every image a second time.
        return tf.gather(tables[0], places)
    table = tf.gather(pixels.file.astype(np.int32), rows)
    return tf.dynamic_stitch(
        tf.dynamic_partition(tf.range(tf.size(rows)), table, len(tables)),
        list(map(tf.gather, tables, tf.dynamic_partition(places, table, len(tables)))),
    )


def _should_reside(source: Source) -> bool:
    if source.dtype != np.uint8:
        return True
    # Hosts may differ in memory, and must all compile one program.
    return not devices.on_any_host(math.prod(source.shape) > _room_on_a_device())[0]


def _room_on_a_device() -> float:
    if devices.on_cpu():  # Its devices each hold a copy, in one memory.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(DEVICE_MEMORY_SHARE * memory, HOST_BYTES) / jax.local_device_count()
    return DEVICE_MEMORY_SHARE * (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
