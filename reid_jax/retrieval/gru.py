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
from reid_jax.models.fusion import GruFusion, ResidualGruFusion
from reid_jax.retrieval.batches import padded_batches
from reid_jax.workdir.model_files import StoredModel

BATCH_SIZES = (1, 32, 128, 512)


@functools.partial(jax.jit, static_argnums=0)
def _update(model: Any, variables: Any, state: Any, views: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return model.apply(variables, state, views, method="update")


class Gru:
    def __init__(self, stored: StoredModel) -> None:
        card, self._input = stored.architecture, stored.variables["input"]
        self.unit_length = card["unit_length"]  # As its training features were.
        self.model: GruFusion | ResidualGruFusion
        if card.get("residual"):
            self.model = ResidualGruFusion(card["width"], len(self._input["whiten"]))
            self.variables = jax.device_put(stored.variables)
        else:
            self.model = GruFusion(card["width"])
            self.variables = jax.device_put({"params": stored.variables["params"]})
        self._start = functools.cache(self.model.start)  # Making zeros takes as long as a step.

    def method(self, repeat: bool | None = None) -> Method:
        """The paper's GRU repeats each gallery crop, and the residual GRU does better without."""
        repeat = isinstance(self.model, GruFusion) if repeat is None else repeat
        return Method(functools.partial(Recurrent, self.steps, repeat=repeat), learned=True)

    def steps(self, views: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Take [n, features] for each step, and yield the n fused features after it."""
        states: dict[int, Any] = {}
        for features in views:
            fused = []
            for index, batch in enumerate(padded_batches(self._prepared(features), BATCH_SIZES)):
                state = states.get(index) or self._start(*batch.shape)
                states[index], output = _update(self.model, self.variables, state, batch)
                fused.append(output)
            yield np.concatenate(fused)[: len(features)]

    def _prepared(self, features: np.ndarray) -> np.ndarray:
        centre = self._input["centre"]
        if features.shape[1] != len(centre):
            raise UserError(
                f"The GRU was trained on features {len(centre)} wide, and these are "
                f"{features.shape[1]}. Use the extractor that it was trained with."
            )
        if self.unit_length:
            features = unit_length(features)
        if isinstance(self.model, GruFusion):  # The residual GRU centres them itself.
            features = (features - centre) / self._input["scale"]
        return features.astype(np.float32)
