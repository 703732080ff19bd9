"""Writes a model for use elsewhere: its weights, and a function that needs only JAX."""

import functools

import jax
import numpy as np

from reid_jax import files, outputs
from reid_jax.retrieval.run import SIGNATURES, Run
from reid_jax.workdir.stages import DONE

FUNCTION = "embed.jaxexport"


def export(run: Run, out: files.Path) -> None:
    """The function takes uint8 RGB [batch, height, width, 3] at the model's `stored_size`."""
    with outputs.filling(out) as folder:
        _write(run, folder)


def _write(run: Run, out: files.Path) -> None:
    embedder = run.embedder
    batch = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((*batch, *embedder.architecture.stored_size, 3), np.uint8)
    function = jax.jit(functools.partial(embedder.apply, embedder.stored.variables))
    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(pixels)
    files.write(out / FUNCTION, bytes(exported.serialize()))
    if run.training_signatures is not None:
        with files.replacing(out / SIGNATURES) as file:
            np.save(file, run.training_signatures)
    if (done := run.stage("backbone") / DONE).exists():  # It has the training's settings.
        files.write(out / DONE, done.read_bytes())
    embedder.stored.save(out)
