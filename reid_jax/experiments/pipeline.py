"""The stages of a run, each made when first asked for, or reused if the workdir has it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from reid_jax import devices, files
from reid_jax.data import pedestrians
from reid_jax.data.dataset import Dataset
from reid_jax.data.feeds import Source
from reid_jax.data.layouts import load_dataset, table
from reid_jax.data.records import held_out_rows
from reid_jax.errors import UserError
from reid_jax.evaluation.matchers import Method
from reid_jax.evaluation.methods import GRUS, METHODS, check_usable, obstacle
from reid_jax.evaluation.network import Network
from reid_jax.evaluation.protocols import PROTOCOLS, Plan
from reid_jax.experiments.config import Config
from reid_jax.features import SPLITS, Crops, FeatureSet
from reid_jax.models.pretrained import is_weight_file
from reid_jax.progress import note
from reid_jax.retrieval.embedder import Embedder
from reid_jax.retrieval.gru import Gru
from reid_jax.retrieval.run import FEATURE_FILE, Run
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.fit import fit
from reid_jax.training.fusion import FusionTask, Member, sequences
from reid_jax.training.trainer import Task, Variables
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage


@dataclasses.dataclass
class Ledger:
    """What a run has used and done, for its manifest and report."""

    stages: dict[str, files.Path] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    steps_trained: int = 0

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            note(message)


class Pipeline:
    def __init__(
        self, config: Config, workdir: files.Path, eval_only: bool, ledger: Ledger | None = None
    ) -> None:
        self.config, self.workdir, self.eval_only = config, workdir, eval_only
        self.ledger = ledger or Ledger()
        self.model = Run.load(config.model) if config.model else None

    def changed(self, **sections: Any) -> "Pipeline":
        """Return a pipeline with other settings, in the same workdir and on the same ledger."""
        config = dataclasses.replace(self.config, **sections)
        return Pipeline(config, self.workdir, self.eval_only, self.ledger)

    def with_data(self, **settings: Any) -> "Pipeline":
        return self.changed(data=dataclasses.replace(self.config.data, **settings))

    def splits(self) -> list["Pipeline"]:
        """Return a pipeline for each of the repeated random splits, this one first."""
        seeds = self.config.data.split_seed + np.arange(1, self.config.eval.splits)
        if len(seeds) and (self.config.data.features or not self.dataset.seeded_split):
            raise UserError(
                "eval.splits repeats a random split of images by person, and this data has a fixed "
                "one. Give data.root with --config.data.resplit to split it anew."
            )
        return [self, *(self.with_data(split_seed=int(seed)) for seed in seeds)]

    @functools.cached_property
    def dataset(self) -> Dataset:
        data = self.config.data
        root = data.root or self._generate()
        dataset = load_dataset(root, seed=data.split_seed, test_people=data.test_people)
        if data.resplit and not dataset.seeded_split:
            dataset = dataset.split_anew(data.split_seed, data.test_people)
        if data.validation:
            dataset = dataset.split("train").split_anew(data.validation_seed, data.validation)
            self.ledger.note(f"Scoring {data.validation} of the training people, not the test.")
        if data.skip_bad_images:
            dataset = dataset.checked(skip_bad_images=True)
        for message in dataset.notes:
            self.ledger.note(message)
        if dataset.seeded_split and devices.is_leader():
            table.write(
                self.workdir / "splits" / f"{files.digest(dataset.records.rows())}.csv",
                dataset.rooted(),
            )
        return dataset

    @functools.cached_property
    def labels(self) -> FeatureSet:
        """The feature set's labels, which need no training, so that faults show first."""
        if self.config.data.features:
            return self.features
        for name in SPLITS[1:]:
            if not len(self.dataset.split(name)):
                raise UserError(f"{self.dataset.folder.root} has no {name} images. Add some.")
        splits = {name: self.dataset.split(name).records.crops() for name in SPLITS}
        splits["train"] = dataclasses.replace(splits["train"], held_out=self._held_out)
        return FeatureSet(splits, self.dataset.folder.root)

    def plan(self, protocol: str) -> Plan:
        network = Network.of(self.labels.labelled("query"), self.labels.labelled("gallery"))
        return PROTOCOLS[protocol](network, self.config.eval, self.config.seed)

    @functools.cached_property
    def embedder(self) -> Embedder:
        folder = self.model.stage("backbone") if self.model else self._backbone().folder
        self.ledger.stages["backbone"] = folder
        return Embedder(Run({"backbone": folder}).backbone, self.config.train.precision)

    @functools.cached_property
    def features(self) -> FeatureSet:
        data = self.config.data
        if data.features:
            self.ledger.stages["features"] = files.absolute(data.features)
            features = FeatureSet.load(data.features)
            if self.model:
                self.model.check_made(features)
            return features.normalized() if data.normalize else features
        inputs = {
            "backbone": self.embedder.fingerprint,
            "precision": self.config.train.precision,
            "data": self.dataset.fingerprint(),
            "held_out": files.digest(self._held_out.data),
        }
        stage = Stage(self.workdir, "features", inputs)
        if not stage.is_done():
            embedded = self.embedder.embed_dataset(self.dataset)
            splits = {
                name: self.labels[name].with_features(crops.features)
                for name, crops in embedded.splits.items()
            }
            marked = dataclasses.replace(embedded, splits=splits)
            stage.finish(lambda folder: marked.save(folder / FEATURE_FILE))
        self.ledger.stages["features"] = stage.folder / FEATURE_FILE
        features = FeatureSet.load(stage.folder / FEATURE_FILE)
        return dataclasses.replace(features, root=self.dataset.folder.root)  # It may have moved.

    def methods(self, default: Sequence[str]) -> dict[str, Method]:
        """Return the methods that the config names, or those of `default` that the data allows."""
        names = list(self.config.eval.methods)
        data = self.labels["gallery"], self.labels.training(held_out=False)
        if not names:
            absent = [name for name in GRUS if self.model and name not in self.model.stages]
            names = [name for name in default if name not in absent and not obstacle(name, *data)]
        check_usable(names, *data)
        members = {name: self.member(name) for name in names if name in GRUS}
        if self.model:
            self.ledger.stages |= {name: self.model.stage(name) for name in members}
            grus = {name: self.model.gru(name) for name in members}
        else:
            grus = dict(zip(members, self.grus(list(members.values()))))
            self.name_grus()
        return {name: grus[name].method() if name in grus else METHODS[name] for name in names}

    def member(self, name: str) -> Member:
        fusion = self.config.fusion
        without = dataclasses.replace(fusion, m_weight=0.0)
        return Member(without if name == "gru" else fusion, self.config.seed)

    def grus(self, members: Sequence[Member]) -> list[Gru]:
        for member in members:
            sequences(self._fusion_crops(self.labels), member)  # Refuse before anything trains.
        stages = {member: self._fusion_stage(member) for member in members}
        missing = [member for member, stage in stages.items() if not stage.is_done()]
        # Side by side, small GRUs fill an accelerator. On a CPU that only adds memory traffic.
        teams = [[member] for member in missing] if devices.on_cpu() or not missing else [missing]
        for team in teams:
            task = FusionTask(team, self._fusion_crops(self.features))
            names = [stages[member].name for member in team]
            joint = Stage(self.workdir, "sweep", {"members": names})
            stage = joint if len(team) > 1 else stages[team[0]]
            for member, variables in zip(team, task.trained(self.fit(task, stage))):
                stored = StoredModel("fusion", {"width": member.settings.width}, variables)
                stages[member].finish(stored.save)
            if len(team) > 1:
                joint.finish()
        return [Gru(StoredModel.load(stages[member].folder)) for member in members]

    def name_grus(self) -> None:
        """Name in the manifest any GRU that these settings have trained, now or before."""
        if self.features.training(held_out=False) is not None:
            stages = {name: self._fusion_stage(self.member(name)) for name in GRUS}
            self.ledger.stages |= {name: s.folder for name, s in stages.items() if s.is_done()}

    def fit(self, task: Task, stage: Stage, stop_below: float = -np.inf) -> Variables:
        if self.eval_only:
            raise UserError(
                f"--eval_only needs the checkpoint {stage.folder}, and no {task.name} has finished "
                "training with these settings and this data. Run without --eval_only, or name a "
                "finished run with --config.model=RUN."
            )
        if task.source.dtype == np.uint8:
            self.dataset.checked(skip_bad_images=False)
        variables, steps = fit(task, stage, self.config.train, self.config.data.feed, stop_below)
        self.ledger.steps_trained += steps
        return variables

    def _generate(self) -> files.Path:
        data = self.config.data
        self.ledger.note("The data is generated pedestrians, not real people.")
        name = f"pedestrians-{data.generated_people}{'-similar' * data.similar_clothes}"
        folder = self.workdir / name
        if devices.is_leader() and not (folder / table.DEFAULT_NAME).exists():
            pedestrians.generate(
                folder, data.generated_people, similar_clothes=data.similar_clothes
            )
        devices.wait_for_hosts()
        return folder

    @functools.cached_property
    def _held_out(self) -> np.ndarray:
        share = 0 if self.model else self.config.data.held_out
        return held_out_rows(self.dataset.split("train").records.person, share, self.config.seed)

    def _backbone(self) -> Stage:
        config, train = self.config, self.dataset.split("train")[~self._held_out]
        size = config.backbone.stored_size or train.stored_size(config.backbone.size)
        settings = dataclasses.replace(config.backbone, stored_size=size)
        inputs = {
            "settings": dataclasses.asdict(settings),
            "seed": config.seed,
            "precision": config.train.precision,
            "data": train.fingerprint(),
        }
        if is_weight_file(settings.weights):
            inputs["weights"] = files.digest(files.read(settings.weights))
        elif not settings.weights and config.recipe not in ("", "demo"):
            self.ledger.note("No backbone.weights were given, so the backbone trains from scratch.")
        stage = Stage(self.workdir, "backbone", inputs)
        if not stage.is_done():
            dtype = devices.compute_dtype(config.train.precision)
            source = Source.of_images(train, size)
            task = BackboneTask(settings, source, train.records.person, config.seed, dtype)
            stage.finish(task.trained(self.fit(task, stage)).save)
        return stage

    def _fusion_crops(self, features: FeatureSet) -> Crops:
        crops = features.training(held_out=False)
        if crops is None:
            raise UserError(
                f"The GRU needs training people, and {features.name} has none. Add a train "
                "split, or leave the GRUs out, as with --config.eval.methods=single,mean."
            )
        return crops

    @functools.cached_property
    def _fusion_data(self) -> str:
        return self._fusion_crops(self.features).fingerprint()

    def _fusion_stage(self, member: Member) -> Stage:
        inputs = {"settings": dataclasses.asdict(member.settings), "seed": member.seed}
        return Stage(self.workdir, "fusion", {**inputs, "data": self._fusion_data})
