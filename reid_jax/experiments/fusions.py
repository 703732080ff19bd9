"""The fusion methods that a run compares, and the stages that train its GRUs."""

import dataclasses
import functools
from collections.abc import Sequence

from reid_jax import devices
from reid_jax.errors import UserError
from reid_jax.evaluation.unused_columns import read_by
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.features import Crops, FeatureSet
from reid_jax.matching.methods import GRUS, Method, check_usable, method_named, shortfalls
from reid_jax.progress import note
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import FusionTask, GruVariant, sequences
from reid_jax.training.fusion_validation import TOO_FEW, split_people
from reid_jax.training.residual_fusion import ResidualFusionTask
from reid_jax.workdir.keys import stage_inputs
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage


class Fusions:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.config = pipeline, pipeline.config

    def methods(self, default: Sequence[str]) -> dict[str, Method]:
        """Return the methods that the config names, or those of `default` that the data allows."""
        labels, model = self.pipeline.labels, self.pipeline.model
        gallery = labels["gallery"]
        absent = [name for name in GRUS if model and name not in model.stages]
        absent += [n for n in default if n not in GRUS and method_named(n).why_unusable(gallery)]
        usable = [name for name in default if name not in absent]
        names = self.config.eval.methods or usable
        untrained = {name: method_named(name) for name in names if name not in GRUS}
        check_usable(untrained, gallery)
        self.pipeline.record.columns_read |= read_by(untrained.values())
        for message in shortfalls(untrained, labels.training(held_out=False)):
            self.pipeline.record.note(message)
        learned = [name for name in names if name in GRUS]
        if model:
            grus = {name: model.gru(name) for name in learned}
        else:
            grus = dict(zip(learned, self.grus([self.variant(name) for name in learned])))
            self.add_to_manifest()
        return {name: grus[name].method() if name in grus else untrained[name] for name in names}

    def variant(self, name: str) -> GruVariant:
        fusion = self.config.fusion
        without = dataclasses.replace(fusion, m_weight=0.0)
        return GruVariant(without if name == "gru" else fusion, self.config.seed)

    def grus(self, variants: Sequence[GruVariant]) -> list[Gru]:
        for variant in variants:  # Refuse unusable data before the backbone trains.
            sequences(_training_crops(self.pipeline.labels), variant)
        if any(variant.settings.residual for variant in variants):
            labels = self.pipeline.labels
            if split_people(_training_crops(labels), labels.training(held_out=True))[1] is None:
                self.pipeline.record.note(TOO_FEW)
        missing = [
            variant for variant in dict.fromkeys(variants) if not self._stage(variant).is_done()
        ]
        # Side by side, small GRUs fill an accelerator. On a CPU that only adds memory traffic.
        # Clipping, and optimisers that are not element-wise, would let them sway each other.
        fusion = self.config.fusion
        alone = devices.on_cpu() or fusion.clip_norm or fusion.optimiser != "adam"
        for together in [[variant] for variant in missing] if alone else [missing]:
            if together:
                self._train(together)
        return [Gru(StoredModel.load(self._stage(variant).folder)) for variant in variants]

    def add_to_manifest(self) -> None:
        """Name any GRU that these settings have trained, now or in an earlier run."""
        if self.pipeline.features.training(held_out=False) is not None:
            for name in GRUS:
                if (stage := self._stage(self.variant(name))).is_done():
                    self.pipeline.record.stages[name] = stage.folder

    def _train(self, together: list[GruVariant]) -> None:
        stages = [self._stage(variant) for variant in together]
        sweep = Stage(self.pipeline.workdir, "sweep", {"members": [each.name for each in stages]})
        train = self._residual_grus if together[0].settings.residual else self._papers_grus
        for stage, model in zip(stages, train(together, sweep if len(together) > 1 else stages[0])):
            stage.finish(model.save)
        if len(together) > 1:
            sweep.finish()

    def _papers_grus(self, variants: list[GruVariant], stage: Stage) -> list[StoredModel]:
        task = FusionTask(variants, _training_crops(self.pipeline.features))
        card = {"width": task.settings.width, "unit_length": self.config.data.normalize}
        trained = task.trained(self.pipeline.fit(task, stage))
        return [StoredModel("fusion", card, variables) for variables in trained]

    def _residual_grus(self, variants: list[GruVariant], stage: Stage) -> list[StoredModel]:
        features = self.pipeline.features
        people = split_people(_training_crops(features), features.training(held_out=True))
        task = ResidualFusionTask(variants, *people)
        variables = self.pipeline.fit(task, stage)
        for line in task.summary(variables):
            note(line)
        return task.trained(variables)

    def _stage(self, variant: GruVariant) -> Stage:
        inputs = {**stage_inputs(variant.settings), "seed": variant.seed}
        inputs |= self.config.train.float32_key()
        if variant.settings.residual and (unseen := self.pipeline.features.training(held_out=True)):
            inputs["held_out"] = unseen.fingerprint()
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
