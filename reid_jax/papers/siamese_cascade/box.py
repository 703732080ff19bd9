"""The Siamese network alone: its training stage, its single-shot accuracy, and the paper's grid."""

import dataclasses

import numpy as np

from reid_jax import files
from reid_jax.data.dataset import Dataset
from reid_jax.data.feeds import Source
from reid_jax.data.records import Records
from reid_jax.evaluation import intervals, results
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import single_shot
from reid_jax.evaluation.results import Row
from reid_jax.evaluation.scoring import MetricSums, by_distances, sum_metrics
from reid_jax.experiments.datasets import other_training_sets
from reid_jax.experiments.pipeline import UNKNOWN_TRAINING, Pipeline, trained_on_test
from reid_jax.labels import natural_order
from reid_jax.models.siamese import SIZE
from reid_jax.papers.siamese_cascade.scorer import Siamese
from reid_jax.papers.siamese_cascade.subjects import probe_cameras
from reid_jax.retrieval.run import Run
from reid_jax.training.fit import Collapsed
from reid_jax.training.siamese import SiameseTask
from reid_jax.workdir.keys import stage_inputs
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage

TEST_PEOPLE = 100
MAX_FRAMES = 4  # Of one person in one camera and split: single shots need no more.
GRID = ((0.01, 0.025), (0.01, 0.0025), (0.01, 0.0005), (0.04, 0.0005), (0.07, 0.0005))
GRID_SPLITS = 5
TRAINED_ON = "trained_on.txt"  # In the stage: the checksums of its training images.


def siamese_stage(pipeline: Pipeline) -> files.Path:
    """Return the trained network's folder, training it if need be."""
    if pipeline.model:
        return pipeline.model.stage("siamese")
    config = pipeline.config
    roots = config.siamese.also_train_on
    others = other_training_sets(pipeline.dataset, "siamese", roots, pipeline.record.note)
    datasets = [pipeline.dataset.split("train"), *others]
    settings = dataclasses.replace(config.siamese, also_train_on=())  # Content counts, not paths.
    cameras = probe_cameras(pipeline.dataset.records) if settings.directed else []
    inputs = {**stage_inputs(settings), "seed": config.seed, "asking": cameras}
    inputs |= config.train.float32_key()
    stage = Stage(
        pipeline.workdir, "siamese", {**inputs, "data": [d.fingerprint() for d in datasets]}
    )
    if not stage.is_done():
        source = Source.joined([Source.of_images(d.decodable(), SIZE) for d in datasets])
        records = Records.of(
            row._replace(person=f"{index}/{row.person}")  # Data sets reuse each other's names.
            for index, dataset in enumerate(datasets)
            for row in dataset.records.rows()
        )
        is_probe = np.isin(records.camera, cameras) & (np.arange(len(records)) < len(datasets[0]))
        task = SiameseTask(settings, source, records, is_probe, config.seed)
        variables = task.trained(pipeline.fit(task, stage, settings.stop_below))
        card = {"size": SIZE, "mirror": settings.augment.flip > 0}
        checksums = [checksum for dataset in datasets for checksum in dataset.checksums()]

        def save(folder: files.Path) -> None:
            StoredModel("siamese", card, variables).save(folder)
            files.write(folder / TRAINED_ON, "\n".join(checksums))

        stage.finish(save)
    return stage.folder


def _refuse_trained_on(pipeline: Pipeline, model: Run) -> None:
    listing = model.stage("siamese") / TRAINED_ON
    if not listing.exists():
        pipeline.record.note(UNKNOWN_TRAINING.format(model.name))
        return
    test = pipeline.dataset[pipeline.dataset.records.split != "train"]
    if (seen := np.isin(test.checksums(), listing.read_text().split())).any():
        raise trained_on_test(model, test.records.path[seen])


def trained_siamese(pipeline: Pipeline) -> Siamese:
    return Siamese(StoredModel.load(siamese_stage(pipeline)))


def box_alone(pipeline: Pipeline) -> MetricSums:
    """Score single shots across cameras, among up to 100 unseen people."""
    rng = np.random.default_rng(pipeline.config.seed)
    pipeline.trials("cmc")  # Refuse unusable data before training.
    if pipeline.model:
        _refuse_trained_on(pipeline, pipeline.model)
    people = rng.permutation(natural_order(pipeline.labels["query"].people))[:TEST_PEOPLE]
    query, gallery = (_sample(pipeline.dataset.split(s), people, rng) for s in ("query", "gallery"))
    coverage = CameraCoverage.of(query.records.crops(), gallery.records.crops())
    trials = single_shot(coverage, pipeline.config.eval, pipeline.config.seed)
    siamese = trained_siamese(pipeline)
    maps = (siamese.encode(part.pixels(np.arange(len(part)), SIZE)) for part in (query, gallery))
    return sum_metrics(trials, by_distances((-siamese.similarity(*maps)).__getitem__))


def single_shot_row(pipeline: Pipeline) -> Row:
    by_split = [box_alone(split) for split in pipeline.splits()]
    return {
        "protocol": "single_shot",
        "method": "siamese",
        **results.row(MetricSums.of_splits(by_split), 1),
        "rank1_by_split": [round(each.means(1)["rank1"], 4) for each in by_split],
    }


def grid(pipeline: Pipeline) -> list[Row]:
    """The paper's Table 3. Validation people come from the training people, never the test."""
    config, rows = pipeline.config, []
    people = min(TEST_PEOPLE, len(natural_order(pipeline.labels["train"].people)) // 3)
    for rate, l2 in GRID:
        siamese = dataclasses.replace(config.siamese, learning_rate=rate, l2=l2, weight_decay=0.0)
        variant = pipeline.changed(siamese=siamese)
        folds = [
            variant.with_data(validation=people, validation_seed=i) for i in range(GRID_SPLITS)
        ]
        row = {"protocol": "grid", "method": "siamese", "k": 1, "learning_rate": rate, "l2": l2}
        try:
            pooled = MetricSums.of_splits([box_alone(fold) for fold in folds])
        except Collapsed:  # That is this cell's result, and the others are still wanted.
            pipeline.record.note(
                f"The grid has no row for a learning rate of {rate:g} with an l2 of {l2:g}, as "
                "the network collapsed."
            )
            continue
        rows.append(row | intervals.estimates(pooled, [1], {}))
    return rows


def _sample(dataset: Dataset, people: np.ndarray, rng: np.random.Generator) -> Dataset:
    kept: dict[tuple[str, str], list[int]] = {}
    for row in rng.permutation(np.flatnonzero(np.isin(dataset.records.person, people))):
        kept.setdefault((dataset.records.person[row], dataset.records.camera[row]), []).append(row)
    return dataset[np.sort([row for rows in kept.values() for row in rows[:MAX_FRAMES]])]
