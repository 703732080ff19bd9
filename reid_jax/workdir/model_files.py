"""A trained model on disk: `model.json` describes it, and `weights.safetensors` holds it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from flax import traverse_util

from reid_jax import files
from reid_jax.errors import UserError

FORMAT_VERSION = 1
CARD, WEIGHTS = "model.json", "weights.safetensors"


@dataclass(frozen=True)
class StoredModel:
    kind: str  # backbone, fusion or siamese.
    architecture: dict[str, Any]
    variables: dict[str, Any]
    witness: dict[str, Any] | None = None  # Of the code of a user's components, if it has any.

    def save(self, folder: files.Path) -> None:
        flat = traverse_util.flatten_dict(self.variables, sep="/")
        weights = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in flat.items()})
        files.write(folder / WEIGHTS, weights)
        card = {"kind": self.kind, "architecture": self.architecture}
        card |= {"witness": self.witness} if self.witness else {}
        checksum = files.digest(weights)
        files.write_json(
            folder / CARD, {"format_version": FORMAT_VERSION, **card, "checksum": checksum}
        )

    @classmethod
    def load(cls, folder: files.Path) -> Self:
        for name in (CARD, WEIGHTS):
            if not (folder / name).exists():
                raise UserError(f"{folder / name} is missing. Restore it, or remove {folder}.")
        card = files.read_json(folder / CARD, FORMAT_VERSION)
        weights = (folder / WEIGHTS).read_bytes()
        if files.digest(weights) != card["checksum"]:
            raise UserError(f"{folder / WEIGHTS} is damaged. Restore it, or remove {folder}.")
        variables = traverse_util.unflatten_dict(safetensors.numpy.load(weights), sep="/")
        return cls(card["kind"], card["architecture"], variables, card.get("witness"))

    def fingerprint(self) -> str:
        flat = traverse_util.flatten_dict(self.variables, sep="/")
        weights = [np.ascontiguousarray(flat[key]).data for key in sorted(flat)]
        code = [self.witness["code"]] if self.witness else []
        return files.digest(self.architecture, *weights, *code)
