"""Writes a model for use elsewhere: its weights, and a function that needs only JAX."""

import functools

import jax
import numpy as np

from reid_jax import files
from reid_jax.retrieval.embedder import Embedder

FUNCTION = "embed.jaxexport"


def export(embedder: Embedder, out: files.Path) -> None:
    """The function takes uint8 RGB [batch, height, width, 3] at the model's `stored_size`."""
    files.check_empty(out)
    batch = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((*batch, *embedder.architecture.stored_size, 3), np.uint8)
    function = jax.jit(functools.partial(embedder.apply, embedder.stored.variables))
    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(pixels)
    files.write(out / FUNCTION, bytes(exported.serialize()))
    embedder.stored.save(out)
