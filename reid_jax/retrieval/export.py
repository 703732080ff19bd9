"""Writes a model for use elsewhere: as ONNX, or as weights and a function that needs only JAX."""

import base64
import functools
import io

import jax
import numpy as np

from reid_jax import files, outputs
from reid_jax.onnx.model import OnnxModel
from reid_jax.retrieval.engines import JaxEngine
from reid_jax.retrieval.run import ONNX, Run
from reid_jax.workdir.stages import DONE

FUNCTION = "embed.jaxexport"


def export_jax(run: Run, out: files.Path) -> None:
    """The function takes uint8 RGB [batch, height, width, 3] at the model's `stored_size`."""
    run = run.with_int8(None)
    variables, architecture = run.backbone.variables, run.exact.architecture
    batch = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((*batch, *architecture.stored_size, 3), np.uint8)
    embed = functools.partial(JaxEngine(architecture, variables, "float32").apply, variables)
    with outputs.filling(out) as folder:
        exported = jax.export.export(jax.jit(embed), platforms=("cpu", "cuda", "tpu"))(pixels)
        files.write(folder / FUNCTION, bytes(exported.serialize()))
        if (done := run.stage("backbone") / DONE).exists():  # It has the training's settings.
            files.write(folder / DONE, done.read_bytes())
        run.save(folder)


def export_onnx(run: Run, out: files.Path) -> None:
    import onnx

    with outputs.filling(out) as folder:
        model = run.embedder.onnx
        if not run.int8 and run.training_signatures is not None:
            np.save(signatures := io.BytesIO(), run.training_signatures)
            card = model.card | {"trained_on": base64.b64encode(signatures.getvalue()).decode()}
            model = OnnxModel.of(onnx.load_from_string(model.graph), **card)
        files.write(folder / ONNX, model.graph)
