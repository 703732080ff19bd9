"""What `backbone.weights` starts a training from: a whole re-ID model, or an ImageNet trunk."""

import dataclasses
import functools
from typing import Any

from flax import traverse_util

from reid_jax import files
from reid_jax.errors import UserError, listed
from reid_jax.models import pretrained
from reid_jax.models.backbone import Architecture
from reid_jax.models.families import Recognised, is_trunk_alone
from reid_jax.models.published import PUBLISHED
from reid_jax.retrieval.run import Run
from reid_jax.settings import build
from reid_jax.training.trainer import Variables
from reid_jax.workdir.model_files import StoredModel

# These say how a model is used, and not what it is, so a recipe keeps its own.
RECIPES_OWN = ("stored_size", "unit_length", "flip_average")


@dataclasses.dataclass(frozen=True)
class StartingWeights:
    source: str

    @functools.cached_property
    def run(self) -> Run | None:
        """The re-ID model that it names, if it names more than a trunk."""
        if pretrained.is_weight_file(self.source):
            is_model = self._recognised is not None and not is_trunk_alone(self._recognised)
        else:
            is_model = self.source in PUBLISHED or files.absolute(self.source).exists()
        return Run.load(self.source) if is_model else None

    @property
    def model(self) -> StoredModel | None:
        return self.run.backbone if self.run else None

    def architecture(self) -> dict[str, Any]:
        """Return the settings that the weights were made for, as far as they say."""
        if self.model:
            own = dataclasses.asdict(build(Architecture, self.model.architecture))
            return {name: value for name, value in own.items() if name not in RECIPES_OWN}
        found = self._recognised if pretrained.is_weight_file(self.source) else None
        return {name: found.architecture[name] for name in ("trunk", "ibn")} if found else {}

    def fingerprint(self) -> str:
        if self.model:
            return self.model.fingerprint()
        return pretrained.fingerprint(self.source)

    def applied(self, variables: Variables, architecture: Architecture) -> Variables:
        """Replace the whole trunk's variables, and the head's too if it is of the same kind."""
        if not self.model:
            return pretrained.import_trunk(variables, self.source, architecture)
        own = build(Architecture, self.model.architecture)
        flat, theirs = map(traverse_util.flatten_dict, (variables, self.model.variables))
        if (path := ("params", "trunk", "pos_embed")) in theirs:
            grids = map(pretrained.patch_grid, (own, architecture))
            theirs[path] = pretrained.resize_positions(theirs[path], *grids)
        if any(
            getattr(own, n) != getattr(architecture, n) for n in ("head", "head_width", "pooling")
        ):
            theirs = {path: value for path, value in theirs.items() if path[1] == "trunk"}
        paths = {path for path in flat if path[1] == "trunk"} | set(theirs)
        if misfits := sorted(
            ".".join(path[1:])
            for path in paths
            if path not in flat or path not in theirs or flat[path].shape != theirs[path].shape
        ):
            raise UserError(
                f"{self.source} has the trunk {own.trunk}, which does not fit these settings, at "
                f"{listed(misfits, 3)}. Leave out backbone.trunk and its options."
            )
        return traverse_util.unflatten_dict(flat | theirs)

    @functools.cached_property
    def _recognised(self) -> Recognised | None:
        return pretrained.recognised(self.source)
