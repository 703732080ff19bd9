"""Training the residual GRU, which starts as `unit_mean` and stops on held-out people."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from reid_jax.features import Crops, unit_length
from reid_jax.labels import codes, groups
from reid_jax.matching.methods import METHODS
from reid_jax.matching.space import principal_axes
from reid_jax.models.fusion import ResidualGruFusion
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import GruVariant, SequenceTask
from reid_jax.training.fusion_validation import FusionValidation
from reid_jax.training.trainer import Validated, Variables
from reid_jax.workdir.model_files import StoredModel

MAX_AXES = 512  # The correction keeps to this many axes, however wide the features are.
RIDGE = 0.01  # What holds whitening back, in mean eigenvalues. Few crops add to it.
EPOCHS_PER_VALIDATION = 3  # An epoch is one sequence of each person: few people overfit sooner.
LUCK = 3.0  # Over the root of the number of held-out people: the mAP that is too small a gain.
KEPT = "kept"  # A collection of ours: each variant's chosen parameters, and their record.


def fitted_input(crops: Crops) -> dict[str, np.ndarray]:
    """Return the model's `input`: how it standardises features, and whitens them."""
    centre = crops.features.mean(0, dtype=np.float64)
    centred = (crops.features - centre).astype(np.float32)
    scale = float(np.std(centred)) or 1.0
    if len(centre) > MAX_AXES:
        axes = principal_axes(centred, centred)[1][:, -MAX_AXES:]
    else:  # Adam learns a little better along the extractor's own.
        axes = np.eye(len(centre), dtype=np.float32)
    whiten = within_person_whitening(centred @ axes / scale, crops.people)
    fitted: dict[str, Any] = {"centre": centre, "scale": scale, "axes": axes, "whiten": whiten}
    return {name: np.array(value, np.float32) for name, value in fitted.items()}


def within_person_whitening(centred: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Return the matrix that evens out how one person varies, and gives unit variance overall.

    This is within-class covariance normalisation.
    """
    within = centred.copy()
    for rows in groups(codes(people)):
        within[rows] -= within[rows].mean(0)
    variances, axes = np.linalg.eigh((within.T @ within).astype(float))
    ridge = RIDGE + len(variances) / len(centred)
    whiten = (axes / np.sqrt(variances / (variances.mean() or 1) + ridge) @ axes.T).astype("f4")
    return whiten / (np.std(centred @ whiten) or 1)


class ResidualFusionTask(SequenceTask):
    """Keeps the parameters that score best on held-out people, if they clearly beat the start.

    On people whom the backbone has learned by heart, nothing can. So the start is kept there.
    """

    distance_scale = 4.0  # Unit vectors lie too close together for the soft margin.

    def __init__(
        self, variants: Sequence[GruVariant], crops: Crops, held_out: Crops | None
    ) -> None:
        settings, crops = variants[0].settings, crops.with_features(unit_length(crops.features))
        self._input = fitted_input(crops)
        model = ResidualGruFusion(settings.width, len(self._input["whiten"]))
        super().__init__(variants, crops, model)
        self._validation = FusionValidation(held_out) if held_out else None
        steps = EPOCHS_PER_VALIDATION * len(np.unique(crops.people)) / settings.batch_size
        self.validate_every = math.ceil(steps) if held_out else 1
        self._start = self._validation.mean_ap(METHODS["unit_mean"]) if self._validation else 0.0
        self._luck = LUCK / math.sqrt(len(np.unique(held_out.people))) if held_out else 0.0

    def initial_variables(self, key: Array) -> Variables:
        params = self.initial_params(input=self._input)
        record = {"step": np.int32(0), "mAP": np.float32(self._start), "waited": np.int32(0)}
        kept = [{"params": _member(params, i), **record} for i in range(len(self.variants))]
        return {"params": params, "input": self._input, KEPT: kept}

    def validate(self, variables: Variables, step: int) -> Validated:
        if not self._validation:  # Nothing could show that training helps, so the start is kept.
            return Validated(variables, {}, stop=True)
        variables, scores = jax.device_get(variables), []
        for index, kept in enumerate(variables[KEPT]):
            if kept["waited"] < self.settings.patience:  # Or it has stopped, as it would alone.
                params = _member(variables["params"], index)
                gru = Gru(self._stored(params, variables))
                scores.append(score := np.float32(self._validation.mean_ap(gru.method())))
                kept["waited"] = np.int32(kept["waited"] + 1)
                if score > max(kept["mAP"], self._start + self._luck):
                    kept.update(params=params, step=np.int32(step), mAP=score, waited=np.int32(0))
        stop = all(kept["waited"] >= self.settings.patience for kept in variables[KEPT])
        return Validated(variables, {"mAP": float(np.mean(scores))}, stop)

    def trained(self, variables: Variables) -> list[StoredModel]:
        return [self._stored(kept["params"], variables) for kept in variables[KEPT]]

    def summary(self, variables: Variables) -> list[str]:
        start = f"unit_mean's mAP of {self._start:.1f} on held-out people"
        return [
            f"Keeping the GRU of step {int(kept['step']):,}: {kept['mAP']:.1f}, against {start}."
            if kept["step"]
            else f"Training did not clearly beat {start}, so the GRU ranks as unit_mean does."
            for kept in variables[KEPT]
            if self._validation
        ]

    def _stored(self, params: Any, variables: Variables) -> StoredModel:
        card = {"width": self.settings.width, "unit_length": True, "residual": True}
        return StoredModel("fusion", card, {"params": params, "input": variables["input"]})


def _member(params: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], params)
