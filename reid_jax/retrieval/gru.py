"""A trained GRU, as the plain function that evaluation and search take."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from reid_jax.errors import UserError
from reid_jax.evaluation.matchers import Method, Recurrent
from reid_jax.models.fusion import GruFusion, OnlineState
from reid_jax.workdir.model_files import StoredModel

BATCH_SIZES = (1, 32, 128, 512)  # Inputs are cut and padded to these, so few shapes are compiled.


@functools.partial(jax.jit, static_argnums=0)
def _update(model: GruFusion, variables: Any, state: OnlineState, views: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return model.apply(variables, state, views, method="update")


class Gru:
    def __init__(self, stored: StoredModel) -> None:
        self.model = GruFusion(stored.architecture["width"])
        self.variables = jax.device_put({"params": stored.variables["params"]})
        self.centre, self.scale = (stored.variables["input"][key] for key in ("centre", "scale"))

    def method(self, repeat: bool = True) -> Method:
        return functools.partial(Recurrent, self.steps, repeat=repeat)

    def steps(self, views: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Take [n, features] for each step, and yield the fused [n, width] after it."""
        states: dict[int, OnlineState] = {}
        for features in views:
            if features.shape[1] != len(self.centre):
                raise UserError(
                    f"The GRU was trained on features {len(self.centre)} wide, and these are "
                    f"{features.shape[1]}. Use the extractor that it was trained with."
                )
            for start in range(0, len(features), BATCH_SIZES[-1]):
                part = (features[start : start + BATCH_SIZES[-1]] - self.centre) / self.scale
                size = next(size for size in BATCH_SIZES if size >= len(part))
                padded = np.pad(part.astype(np.float32), ((0, size - len(part)), (0, 0)))
                state = states.get(start) or OnlineState.start(size, self.model.width)
                states[start] = _update(self.model, self.variables, state, padded)
            yield np.concatenate([state.hidden for state in states.values()])[: len(features)]
