"""Two feeds that turn a sampler's rows into the same batches: resident arrays, and tf.data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from reid_jax import devices
from reid_jax.data.dataset import Dataset
from reid_jax.data.images import Size
from reid_jax.data.samplers import Batch
from reid_jax.data.tensorflow import import_tensorflow
from reid_jax.errors import UserError, check_choice

FEEDS = ("auto", "resident", "tf_data")
DEVICE_MEMORY_SHARE = 0.25  # What resident images may take, leaving the rest to the network.


@dataclass(frozen=True)
class Source:
    """The items that a task trains on: uint8 images, or features."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[np.ndarray], np.ndarray]  # Rows of any shape to their items.

    @classmethod
    def of_array(cls, items: np.ndarray) -> Self:
        return cls(items.shape, items.dtype, items.__getitem__)

    @classmethod
    def of_images(cls, dataset: Dataset, size: Size, filter: str = "bilinear") -> Self:
        return cls(
            (len(dataset), *size, 3), np.uint8, lambda rows: dataset.pixels(rows, size, filter)
        )

    @classmethod
    def joined(cls, sources: Sequence["Source"]) -> Self:
        """Return several sources' items, one source after another."""
        starts = np.cumsum([0, *(source.shape[0] for source in sources)])
        shape, dtype = sources[0].shape[1:], sources[0].dtype

        def read(rows: np.ndarray) -> np.ndarray:
            items = np.empty((*rows.shape, *shape), dtype)
            for source, start, stop in zip(sources, starts, starts[1:]):
                own = (rows >= start) & (rows < stop)
                items[own] = source.read(rows[own] - start)
            return items

        return cls((int(starts[-1]), *shape), dtype, read)


class Feed:
    """Gives chunks: the batches of `length` steps, stacked, for one compiled call.

    A resident feed keeps every item in `table`, and its chunks hold `rows`. The tf.data feed has
    no table, and its chunks hold the `items` too; each host reads only its share of them.
    """

    def __init__(self, kind: str, source: Source, sample: Callable[[int], Batch], length: int):
        check_choice("data.feed", kind, FEEDS)
        devices.check_batch(len(sample(0)["rows"]))
        self.source, self.sample, self.length = source, sample, length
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
        tf = import_tensorflow()
        example = self._sampled(0)
        names = [*example, "items"]
        dtypes = [*(array.dtype for array in example.values()), self.source.dtype]
        faults: list[UserError] = []

        def load(start: np.ndarray) -> list[np.ndarray]:
            share = self._sampled(int(start))
            try:
                return [*share.values(), self.source.read(share["rows"])]
            except UserError as fault:  # TensorFlow would wrap it in a traceback of its own.
                faults.append(fault)
                raise

        pipeline = (
            tf.data.Dataset.from_tensor_slices(np.array(starts, np.int64))
            .map(lambda start: tuple(tf.numpy_function(load, [start], dtypes)), 2)
            .prefetch(1)
        )
        try:
            for arrays in pipeline.as_numpy_iterator():
                yield dict(zip(names, arrays))
        except tf.errors.OpError as error:
            raise (faults[0] if faults else error) from None


def _should_reside(source: Source) -> bool:
    if source.dtype != np.uint8:
        return True
    memory = jax.local_devices()[0].memory_stats() or {}
    return np.prod(source.shape) <= DEVICE_MEMORY_SHARE * memory.get("bytes_limit", 0)
