"""The fusion methods that a run compares, and the stages that train its GRUs."""

import dataclasses
import functools
from collections.abc import Sequence

from reid_jax import devices
from reid_jax.errors import UserError
from reid_jax.evaluation.matchers import Method
from reid_jax.evaluation.methods import GRUS, METHODS, check_usable, obstacle
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import Crops, FeatureSet
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import FusionTask, Member, sequences
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage


class Fusions:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.config = pipeline, pipeline.config

    def methods(self, default: Sequence[str]) -> dict[str, Method]:
        """Return the methods that the config names, or those of `default` that the data allows."""
        labels, model = self.pipeline.labels, self.pipeline.model
        data = labels["gallery"], labels.training(held_out=False)
        absent = [name for name in GRUS if model and name not in model.stages]
        usable = [name for name in default if name not in absent and not obstacle(name, *data)]
        names = self.config.eval.methods or usable
        check_usable(names, *data)
        learned = [name for name in names if name in GRUS]
        if model:
            grus = {name: model.gru(name) for name in learned}
        else:
            grus = dict(zip(learned, self.grus([self.member(name) for name in learned])))
            self.add_to_manifest()
        return {name: grus[name].method() if name in grus else METHODS[name] for name in names}

    def member(self, name: str) -> Member:
        fusion = self.config.fusion
        without = dataclasses.replace(fusion, m_weight=0.0)
        return Member(without if name == "gru" else fusion, self.config.seed)

    def grus(self, members: Sequence[Member]) -> list[Gru]:
        for member in members:  # Refuse unusable data before the backbone trains.
            sequences(_training_crops(self.pipeline.labels), member)
        missing = [member for member in dict.fromkeys(members) if not self._stage(member).is_done()]
        # Side by side, small GRUs fill an accelerator. On a CPU that only adds memory traffic.
        for team in [[member] for member in missing] if devices.on_cpu() else [missing]:
            if team:
                self._train(team)
        return [Gru(StoredModel.load(self._stage(member).folder)) for member in members]

    def add_to_manifest(self) -> None:
        """Name any GRU that these settings have trained, now or in an earlier run."""
        if self.pipeline.features.training(held_out=False) is not None:
            for name in GRUS:
                if (stage := self._stage(self.member(name))).is_done():
                    self.pipeline.ledger.stages[name] = stage.folder

    def _train(self, team: list[Member]) -> None:
        task = FusionTask(team, _training_crops(self.pipeline.features))
        stages = [self._stage(member) for member in team]
        sweep = Stage(self.pipeline.workdir, "sweep", {"members": [each.name for each in stages]})
        trained = task.trained(self.pipeline.fit(task, sweep if len(team) > 1 else stages[0]))
        card = {"width": task.settings.width, "unit_length": self.config.data.normalize}
        for stage, variables in zip(stages, trained):
            stage.finish(StoredModel("fusion", card, variables).save)
        if len(team) > 1:
            sweep.finish()

    def _stage(self, member: Member) -> Stage:
        inputs = {"settings": dataclasses.asdict(member.settings), "seed": member.seed}
        return Stage(self.pipeline.workdir, "fusion", {**inputs, "data": self._fingerprint})

    @functools.cached_property
    def _fingerprint(self) -> str:
        return _training_crops(self.pipeline.features).fingerprint()


def _training_crops(features: FeatureSet) -> Crops:
    crops = features.training(held_out=False)
    if crops is None:
        raise UserError(
            f"The GRU needs training people, and {features.name} has none. Add a train split, "
            "or leave the GRUs out, as with --config.eval.methods=single,mean."
        )
    return crops
