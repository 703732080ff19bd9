"""Where in a crop a backbone's last map is active, as in Zagoruyko et al. (arXiv:1612.03928)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reid_jax.data.augment import resize
from reid_jax.labels import codes
from reid_jax.retrieval.run import Run


def activation_maps(run: Run, pixels: np.ndarray, cameras: np.ndarray) -> np.ndarray | None:
    """Return [crops, rows, columns]: the squares, summed over channels. Some trunks have no map."""
    model, variables = run.flax()
    architecture = model.architecture

    @jax.jit
    def energy(variables: Any, pixels: jax.Array, camera: jax.Array) -> jax.Array | None:
        images = resize(pixels, architecture.size)
        applied: Any = model.apply(variables, images, camera=camera, mutable="activations")
        outputs, sown = applied  # A trunk that gives a vector may sow its map.
        maps = jax.tree.leaves([sown, outputs.maps])
        return jnp.square(maps[-1]).sum(-1) if maps else None

    return jax.device_get(energy(variables, pixels, codes(cameras, np.array(architecture.cameras))))
