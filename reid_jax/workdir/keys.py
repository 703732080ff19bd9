"""What of a dataclass of settings goes into a stage's key or a model's fingerprint."""

import dataclasses
from typing import Any

from reid_jax.workdir.source_code import source_fingerprint

# The fields that each class began with. Stored keys hold them all, so this table is fixed.
ALWAYS_KEYED = {
    "AdaptSettings": "rounds times likely people_per_batch images_per_person temperature momentum "
    "flip_average camera_proxies frozen augment",
    "Architecture": "trunk head last_stride size stored_size resize mean std unit_length "
    "flip_average",
    "Augmentation": "flip crop shift zoom colour erase",
    "BackboneSettings": "weights people_per_batch images_per_person triplet label_smoothing "
    "dropout augment",
    "FusionSettings": "width batch_size m_weight camera_order standardise",
    "Optimisation": "steps learning_rate schedule warmup weight_decay l2",
    "SiameseSettings": "people_per_batch loss muon directed stop_below also_train_on augment",
}


def keyed(settings: Any) -> dict[str, Any]:
    """Return the settings as plain values, less any later field that is at its default.

    So adding a field changes no key. Its default must mean what happened before it existed.
    """
    kinds = type(settings).__mro__
    always = {name for kind in kinds for name in ALWAYS_KEYED.get(kind.__name__, "").split()}
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name in always or value != default:
            values[field.name] = keyed(value) if dataclasses.is_dataclass(value) else value
    return values


def stage_inputs(settings: Any, name: str = "settings") -> dict[str, Any]:
    """Return what the settings give a stage's key: themselves, and any code of the user's."""
    code = source_fingerprint(settings)
    return {name: keyed(settings)} | ({"code": code} if code else {})
