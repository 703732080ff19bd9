"""The two ways to run a backbone over many crops: ONNX Runtime on a CPU, and JAX on devices."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reid_jax import devices
from reid_jax.labels import codes
from reid_jax.models.backbone import UNKNOWN_CAMERA, Architecture, Backbone
from reid_jax.onnx.model import OnnxModel

Read = Callable[[np.ndarray], np.ndarray]  # From rows to uint8 pixels at the stored size.

BATCHES_PER_CALL = 16
MAX_THREADS = 32  # Past that, they would wait for each other in Python.
PIXELS_PER_BATCH = 2**16  # So that a layer's maps stay in a core's cache.


class Plan(NamedTuple):
    """How an engine embeds a number of rows: in parts, of which some may run at once."""

    embed: Callable[[int], np.ndarray]  # The part that starts at a row.
    rows_per_part: int
    threads: int


class OnnxEngine:
    def __init__(self, model: OnnxModel) -> None:
        self.model = model

    def plan(self, read: Read, count: int, cameras: np.ndarray | None = None) -> Plan:
        threads = min(os.process_cpu_count() or 1, MAX_THREADS)
        usual = int(np.clip(PIXELS_PER_BATCH // np.prod(self.model.size), 1, 4))
        batch = self.model.fixed_batch or usual
        length = batch * int(np.clip(count // (4 * threads * batch), 1, 32 // batch or 1))

        def embed(start: int) -> np.ndarray:
            # Decoding batch by batch, threads seldom want Python at the same moment.
            rows = np.arange(start, min(start + length, count))
            batches = np.split(rows, range(batch, len(rows), batch))
            return np.concatenate([self.model(read(each)) for each in batches])

        return Plan(embed, length, threads)


class JaxEngine:
    def __init__(self, architecture: Architecture, variables: Any, precision: str) -> None:
        self.model = Backbone(architecture, dtype=devices.compute_dtype(precision))
        self._stored_variables = variables
        self.compiled = jax.jit(self._embed_batches, out_shardings=devices.replicated())

    def plan(self, read: Read, count: int, cameras: np.ndarray | None = None) -> Plan:
        batch = self._batch_per_device(count) * jax.device_count()
        grid = np.arange(BATCHES_PER_CALL * batch).reshape(BATCHES_PER_CALL, batch)
        architecture, variables = self.model.architecture, self._variables
        camera = np.full(count + grid.size, UNKNOWN_CAMERA, np.int32)
        if architecture.cameras and cameras is not None:
            camera[:count] = codes(cameras, np.array(architecture.cameras))

        def decode(start: int) -> tuple[np.ndarray, np.ndarray]:
            rows = devices.host_share(start + grid)
            pixels = np.zeros((*rows.shape, *architecture.stored_size, 3), np.uint8)
            if (real := rows < count).any():
                pixels[real] = read(rows[real])
            return pixels, camera[rows]

        def embed(start: int, decoded: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            size = min(grid.size, count - start)
            batches = np.int32(-(-size // batch))
            features = self.compiled(variables, *map(devices.shard, decoded), batches)
            return np.asarray(features).reshape(grid.size, -1)[:size]

        if jax.device_count() == 1:  # With two calls in flight, one decodes while one computes.
            return Plan(lambda start: embed(start, decode(start)), grid.size, 2)

        # Several devices must all meet the calls in one order, so only the decoding runs ahead.
        ahead: dict[int, tuple[np.ndarray, np.ndarray]] = {}

        def embed_in_order(start: int) -> np.ndarray:
            decoded, after = ahead.pop(start, None) or decode(start), start + grid.size
            with ThreadPoolExecutor(1) as pool:
                coming = pool.submit(decode, after) if after < count else None
                features = embed(start, decoded)
            ahead.update({after: coming.result()} if coming else {})
            return features

        return Plan(embed_in_order, grid.size, 1)

    def apply(self, variables: Any, pixels: Array, camera: Array | None = None) -> Array:
        # By default, accelerators round float32 products to fewer bits.
        precision = "highest" if self.model.dtype == np.float32 else "default"
        with jax.default_matmul_precision(precision):
            return jnp.asarray(self.model.apply(variables, pixels, camera, method="embed"))

    def _batch_per_device(self, count: int) -> int:
        if count <= BATCHES_PER_CALL:  # A query should not pay for a full batch.
            return 1
        return 8 if devices.on_cpu() else 256

    @functools.cached_property
    def _variables(self) -> Any:
        return devices.replicate(self._stored_variables)

    def _embed_batches(self, variables: Any, pixels: Array, camera: Array, batches: Array) -> Array:
        embed = jax.jit(self.apply)
        shape = embed.eval_shape(variables, pixels[0], camera[0]).shape

        def fill(index: Array, done: Array) -> Array:
            return done.at[index].set(embed(variables, pixels[index], camera[index]))

        return lax.fori_loop(0, batches, fill, jnp.zeros((len(pixels), *shape)))
