"""Writes a model for use elsewhere: its weights, and a function that needs only JAX."""

import functools

import jax
import numpy as np

from reid_jax import files, outputs
from reid_jax.retrieval.run import Run
from reid_jax.workdir.stages import DONE

FUNCTION = "embed.jaxexport"


def export(run: Run, out: files.Path) -> None:
    """The function takes uint8 RGB [batch, height, width, 3] at the model's `stored_size`."""
    embedder = run.embedder
    batch = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((*batch, *embedder.architecture.stored_size, 3), np.uint8)
    function = jax.jit(functools.partial(embedder.apply, embedder.stored.variables))
    with outputs.filling(out) as folder:
        exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(pixels)
        files.write(folder / FUNCTION, bytes(exported.serialize()))
        if (done := run.stage("backbone") / DONE).exists():  # It has the training's settings.
            files.write(folder / DONE, done.read_bytes())
        run.save(folder)
