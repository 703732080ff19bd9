"""A trained GRU, as the plain function that evaluation and search take."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from reid_jax.errors import UserError
from reid_jax.features import unit_length
from reid_jax.matching.fusions import Recurrent
from reid_jax.matching.methods import Method
from reid_jax.models.fusion import GruFusion, OnlineState
from reid_jax.retrieval.batches import padded_batches
from reid_jax.workdir.model_files import StoredModel

BATCH_SIZES = (1, 32, 128, 512)


@functools.partial(jax.jit, static_argnums=0)
def _update(model: GruFusion, variables: Any, state: OnlineState, views: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return model.apply(variables, state, views, method="update")


class Gru:
    def __init__(self, stored: StoredModel) -> None:
        self.model = GruFusion(stored.architecture["width"])
        self.unit_length = stored.architecture["unit_length"]  # As its training features were.
        self.variables = jax.device_put({"params": stored.variables["params"]})
        self.centre, self.scale = (stored.variables["input"][key] for key in ("centre", "scale"))

    def method(self, repeat: bool = True) -> Method:
        return Method(functools.partial(Recurrent, self.steps, repeat=repeat), learned=True)

    def steps(self, views: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Take [n, features] for each step, and yield the fused [n, width] after it."""
        states: dict[int, OnlineState] = {}
        for features in views:
            if features.shape[1] != len(self.centre):
                raise UserError(
                    f"The GRU was trained on features {len(self.centre)} wide, and these are "
                    f"{features.shape[1]}. Use the extractor that it was trained with."
                )
            scaled = unit_length(features) if self.unit_length else features
            standardised = ((scaled - self.centre) / self.scale).astype(np.float32)
            for index, batch in enumerate(padded_batches(standardised, BATCH_SIZES)):
                state = states.get(index) or OnlineState.start(len(batch), self.model.width)
                states[index] = _update(self.model, self.variables, state, batch)
            yield np.concatenate([state.hidden for state in states.values()])[: len(features)]
