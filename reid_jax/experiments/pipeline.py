"""A run's data, backbone and features, each made when first asked for or reused if stored."""

import dataclasses
import functools
from typing import Any

import numpy as np

from reid_jax import files
from reid_jax.data.dataset import Dataset
from reid_jax.data.records import held_out_rows
from reid_jax.errors import UserError, listed
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import PROTOCOLS, Trials
from reid_jax.evaluation.units import as_scored, used_frames
from reid_jax.evaluation.unused_columns import columns_of, unused_notes
from reid_jax.experiments.backbone_stage import backbone_stage
from reid_jax.experiments.config import Config
from reid_jax.experiments.datasets import open_dataset
from reid_jax.experiments.earlier import TRAINING, departures
from reid_jax.features import SPLITS, FeatureSet
from reid_jax.matching.signatures import copies
from reid_jax.models.published import PUBLISHED
from reid_jax.progress import note
from reid_jax.retrieval.embedder import Embedder
from reid_jax.retrieval.run import FEATURE_FILE, Run
from reid_jax.settings import as_name
from reid_jax.training.fit import fit
from reid_jax.training.trainer import Task, Variables
from reid_jax.workdir.stages import Stage

UNKNOWN_TRAINING = (
    "{} does not say what it trained on. If on these test people, it scores too high."
)


def trained_on_test(model: Run, images: np.ndarray) -> UserError:
    return UserError(
        f"{model.name} trained on {len(images):,} of these test images ({listed(images, 3)}), "
        "which would inflate the scores. Use the split that it trained with, or other data."
    )


class NotTrained(UserError):
    """A stage is missing, and the run may not train it."""


@dataclasses.dataclass
class RunRecord:
    """What a run has used and done, for its manifest and report."""

    stages: dict[str, files.Path] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    steps_trained: int = 0
    columns_read: set[str] = dataclasses.field(default_factory=set)  # Of the optional ones.

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            note(message)


class Pipeline:
    def __init__(
        self, config: Config, workdir: files.Path, eval_only: bool, record: RunRecord | None = None
    ) -> None:
        self.config, self.workdir, self.eval_only = config, workdir, eval_only
        self.record = record or RunRecord()
        self.model = Run.load(config.model) if config.model else None
        self._trained_here = not self.model  # Whether on this data's own training split.
        if self.model:  # The new manifest stays as useful as the one that it builds on.
            stages = {role: path for role, path in self.model.stages.items() if role != "images"}
            if "features" in stages:
                stages.setdefault("home_features", stages.pop("features"))
            self.record.stages = stages | self.record.stages

    def changed(self, **sections: Any) -> Pipeline:
        """Return a pipeline with other settings, in the same workdir and on the same record."""
        config = dataclasses.replace(self.config, **sections)
        return Pipeline(config, self.workdir, self.eval_only, self.record)

    def with_trained(self, model: files.Path) -> Pipeline:
        """Return a pipeline for a model that this run has trained on its own training split.

        Copies across the split, as CUHK01 has, are then noted as in any run, and not refused.
        """
        pipeline = self.changed(model=str(model))
        pipeline._trained_here = True
        return pipeline

    def with_data(self, **settings: Any) -> Pipeline:
        return self.changed(data=dataclasses.replace(self.config.data, **settings))

    def splits(self) -> list[Pipeline]:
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
        dataset = open_dataset(self.config.data, self.workdir, self.config.knows_tracks)
        for message in dataset.notes:
            self.record.note(message)
        return dataset

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint()

    @functools.cached_property
    def labels(self) -> FeatureSet:
        """`features` less the features. It needs no training, so faults can show first."""
        return self.features if self.config.data.features else self._as_evaluated(self._labels)

    @functools.cached_property
    def features(self) -> FeatureSet:
        data = self.config.data
        if not data.features:
            return self._as_evaluated(self.embedded)
        self.record.stages["features"] = files.absolute(data.features)
        features = FeatureSet.load(data.features)
        if self.model:
            self.model.check_made(features)
            self._refuse_trained_on(self.model, features)
        self.record.notes += [each for each in features.notes if each not in self.record.notes]
        return self._as_evaluated(features)

    def trials(self, protocol: str) -> Trials:
        coverage = CameraCoverage.of(self.labels.labelled("query"), self.labels.labelled("gallery"))
        return PROTOCOLS[protocol](coverage, self.config.eval, self.config.seed)

    @functools.cached_property
    def backbone(self) -> Run:
        return self.model or Run({"backbone": backbone_stage(self).folder})

    @functools.cached_property
    def embedded(self) -> FeatureSet:
        """The data set through the backbone, row for row, less any frames that are not used."""
        self.record.stages["backbone"] = self.backbone.stage("backbone")
        # Unless told otherwise, in float32 as `search` is, so that one crop gives one vector.
        precision = self.config.train.precision.replace("auto", "float32")
        embedder = Embedder(self.backbone.model, precision)
        inputs = {
            "backbone": embedder.fingerprint,
            "precision": self.config.train.precision,
            "data": self.fingerprint,
            "held_out": files.digest(self.held_out.data),
        }
        if not (used := self._used_frames).all():
            inputs["frames"] = files.digest(used.data)
        stage = Stage(self.workdir, "features", inputs)
        if not stage.is_done():
            embedded, _ = embedder.embed_dataset(self.dataset[used])
            splits = dict(embedded.splits)
            if "train" in splits:
                held_out = self.held_out[used[self.dataset.records.split == "train"]]
                splits["train"] = dataclasses.replace(splits["train"], held_out=held_out)
            marked = dataclasses.replace(embedded, splits=splits)
            stage.finish(lambda folder: marked.save(folder / FEATURE_FILE))
        self.record.stages["features"] = stage.folder / FEATURE_FILE
        self.record.stages["images"] = files.absolute(self.dataset.folder.root)
        try:
            features = FeatureSet.load(stage.folder / FEATURE_FILE)
        except UserError as error:
            raise UserError(f"{error} Remove {stage.folder}, and the run embeds again.") from error
        if self.model and not self._trained_here:
            self._refuse_trained_on(self.model, features)
        else:
            self._note_copies(features)
        return dataclasses.replace(features, root=self.dataset.folder.root)  # It may have moved.

    @property
    def title(self) -> str:
        """The run's name in TensorBoard: its recipe, what it changes in training, and its seed."""
        changes = {k: v for k, v in departures(self.config).items() if k.startswith(TRAINING)}
        return f"{self.config.recipe or 'demo'},{as_name(changes | {'seed': self.config.seed})}"

    def fit(self, task: Task, stage: Stage, stop_below: float = -np.inf) -> Variables:
        if self.eval_only:
            raise NotTrained(
                f"--eval_only needs the checkpoint {stage.folder}, and no {task.name} has finished "
                "training with these settings and this data. Run without --eval_only, or name a "
                "finished run with --config.model=RUN."
            )
        if task.source.dtype == np.uint8 and not stage.has_begun():
            self.dataset.decodable()
        config = self.config
        variables, steps = fit(task, stage, config.train, config.data.feed, stop_below, self.title)
        self.record.steps_trained += steps
        return variables

    def unused_column_notes(self) -> list[str]:
        """Call it once the experiment has run."""
        has_masks = not self.config.data.features and (self.dataset.records.mask != "").any()
        present = columns_of(self.labels) | ({"mask"} if has_masks else set())
        return unused_notes(present - self.record.columns_read)

    def _refuse_trained_on(self, model: Run, features: FeatureSet) -> None:
        if (known := PUBLISHED.get(model.name)) and self.config.data.root:
            if self.dataset.benchmark == known.trained_on:
                raise UserError(
                    f"{model.name} trained on all of {known.trained_on}, its test people too, "
                    "which would inflate the scores. Use other data, or another model."
                )
            return
        if model.training_signatures is None:
            self.record.note(UNKNOWN_TRAINING.format(model.name))
            return
        test = features["query"] + features["gallery"]
        if len(rows := np.flatnonzero(model.trained_on(test))):
            raise trained_on_test(model, rows if test.path is None else test.path[rows])

    def _note_copies(self, features: FeatureSet) -> None:
        train, test = features.training(held_out=False), features["query"] + features["gallery"]
        if train is None or test.path is None:
            return
        if len(copied := test.path[copies(test, train)]):  # By their pixels, not their bytes.
            self.record.note(
                f"{len(copied):,} test image(s) are copies of training images, which inflates the "
                f"scores: {listed(copied, 3)}."
            )

    def _as_evaluated(self, features: FeatureSet) -> FeatureSet:
        config = self.config
        return as_scored(
            features, config.rules, config.seed, self.record.note, config.data.normalize
        )

    @functools.cached_property
    def _used_frames(self) -> np.ndarray:
        records = self.dataset.records
        return used_frames(records.crops(), self.config.rules, records.split)

    @functools.cached_property
    def _labels(self) -> FeatureSet:
        splits = {name: self.dataset.split(name).records.crops() for name in SPLITS}
        splits["train"] = dataclasses.replace(splits["train"], held_out=self.held_out)
        return FeatureSet(splits, self.dataset.folder.root)

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """Marks the rows of the training split that are kept back."""
        share = 0 if self.model else self.config.data.held_out
        return held_out_rows(self.dataset.split("train").records.person, share, self.config.seed)
