"""The stage that trains a run's backbone."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from reid_jax import devices, files
from reid_jax.data.dataset import Dataset
from reid_jax.data.feeds import Source
from reid_jax.data.records import Records
from reid_jax.errors import UserError
from reid_jax.evaluation.protocols import Unsupported
from reid_jax.evaluation.units import used_frames
from reid_jax.experiments.datasets import other_training_sets
from reid_jax.matching.clips import Frames
from reid_jax.matching.signatures import signatures
from reid_jax.matching.tracks import track_numbers
from reid_jax.models.published import PUBLISHED
from reid_jax.retrieval.embedder import Embedder
from reid_jax.retrieval.own_parts import with_witness
from reid_jax.retrieval.run import save_signatures
from reid_jax.training.backbone import BEST, BackboneTask
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.starting_weights import StartingWeights
from reid_jax.training.validation import Validation
from reid_jax.workdir.keys import stage_inputs
from reid_jax.workdir.stages import Stage

if TYPE_CHECKING:
    from reid_jax.experiments.pipeline import Pipeline

SAMPLED = 256  # Test images that are looked for among those that the starting weights trained on.


def backbone_stage(pipeline: Pipeline) -> Stage:
    """Return the trained backbone's stage, training it if need be."""
    config, note = pipeline.config, pipeline.record.note
    settings = config.backbone
    sets = [pipeline.dataset.split("train")[~pipeline.held_out]]
    sets += other_training_sets(pipeline.dataset, "backbone", settings.also_train_on, note)
    sizes = {settings.stored_size or each.stored_size(settings.size) for each in sets}
    size = sizes.pop() if len(sizes) == 1 else settings.size
    settings = dataclasses.replace(settings, stored_size=size)
    records = _joined(sets)
    frames = Frames.of(track_numbers(records.crops()), records.time)
    settings = _for_tracks(pipeline, settings, frames)
    if settings.weights:
        _note_seen_test(pipeline, StartingWeights(settings.weights))
    elif config.recipe not in ("", "demo"):
        note("No backbone.weights were given, so the backbone trains from scratch.")
    if settings.replicas > 1:
        note(
            f"{settings.replicas} batches train side by side, in fewer steps at a higher rate. "
            "backbone.replicas=1 keeps to one batch."
        )
    stage = _stage(pipeline, settings, sets)
    if not stage.is_done():
        _train(pipeline, settings, sets, frames, stage)
    return stage


def _for_tracks(pipeline: Pipeline, settings: BackboneSettings, frames: Frames) -> BackboneSettings:
    tracks, crops = len(frames.sizes), len(frames.rows)
    if tracks == crops or not pipeline.config.knows_tracks:
        if settings.clip_frames > 1:
            raise UserError(
                "backbone.clip_frames needs tracks, and no two training crops share one. Add a "
                "`track` column, or leave the setting out."
            )
        return settings
    named, settings = settings.sampler, settings.on_tracks()
    clips = f", as clips of {settings.clip_frames} frames" * (settings.clip_frames > 1)
    pipeline.record.note(
        f"Training draws from {tracks:,} tracks of {crops:,} crops{clips}."
        if settings.sampler_part().takes("track")
        else f"Training draws crops{clips}. Its sampler, {named}, does not use the `track` column, "
        "so long tracks weigh more. Set backbone.sampler=tracks to weigh them alike."
    )
    return settings


def _stage(pipeline: Pipeline, settings: BackboneSettings, sets: list[Dataset]) -> Stage:
    config = pipeline.config
    first, *others = (each.fingerprint() for each in sets)
    inputs = {"seed": config.seed, "precision": config.train.precision, "data": first}
    inputs |= {"other_data": others} if others else {}
    if settings.keep_best:
        people = _validation_people(pipeline)
        inputs["validation"] = people.fingerprint()
        if config.rules.tracks and people.records.crops().track is not None:
            inputs["validated_by"] = "tracks"
    # Content counts, and not paths. Validations change nothing unless the best is kept.
    settings = dataclasses.replace(
        settings, also_train_on=(), validations=settings.validations * settings.keep_best
    )

    def starting_from(weights: str) -> Stage:
        own = stage_inputs(dataclasses.replace(settings, weights=weights))
        return Stage(pipeline.workdir, "backbone", own | inputs)

    by_name = starting_from(settings.weights)  # As release 0.1.0 knew a hub's weights.
    if not settings.weights or by_name.folder.exists():
        return by_name
    return starting_from(StartingWeights(settings.weights).fingerprint())


def _train(
    pipeline: Pipeline,
    settings: BackboneSettings,
    sets: list[Dataset],
    frames: Frames,
    stage: Stage,
) -> None:
    config = pipeline.config
    sources = [Source.of_images(each, settings.stored_size, settings.resize) for each in sets]
    source = Source.joined(sources) if len(sets) > 1 else sources[0]
    records = _joined(sets)
    people, cameras = records.person, records.camera
    dtype = devices.compute_dtype(config.train.precision)
    validation = _validation(pipeline, dtype.name) if settings.validations else None
    task = BackboneTask(settings, source, people, config.seed, dtype, cameras, validation, frames)
    variables = pipeline.fit(task, stage)
    if best := variables.get(BEST):
        pipeline.record.note(
            f"Kept the weights of step {best['step']:,}, whose validation mAP is {best['mAP']:.1f}."
        )
    model, seen = with_witness(task.trained(variables)), None
    if len(sets) > 1:  # The run's own features will show only the first set's images.
        seen = signatures(Embedder(model).embed_rows(source.read, len(people), cameras))

    def save(folder: files.Path) -> None:
        model.save(folder)
        save_signatures(folder, seen)

    stage.finish(save)


def _joined(sets: list[Dataset]) -> Records:
    labels = {column: _apart(sets, column) for column in ("person", "camera")}
    return dataclasses.replace(Records.joined(each.records for each in sets), **labels)


def _apart(sets: list[Dataset], column: str) -> np.ndarray:
    """Return a column of labels. Data sets reuse each other's, so the later ones' are marked."""
    first, *others = (getattr(each.records, column) for each in sets)
    return np.concatenate([first, *(f"(set {n}) " + each for n, each in enumerate(others, 2))])


def _validation_people(pipeline: Pipeline) -> Dataset:
    dataset = pipeline.dataset
    if pipeline.held_out.any() or not pipeline.config.data.validation:
        people = dataset.split("train")[pipeline.held_out]
    else:
        people = dataset[dataset.records.split != "train"]  # They too are training people.
    return people[used_frames(people.records.crops(), pipeline.config.rules)]


def _validation(pipeline: Pipeline, precision: str) -> Validation | None:
    people = _validation_people(pipeline)
    query, gallery = (np.flatnonzero(people.records.split != s) for s in ("gallery", "query"))
    try:
        if len(people):
            return Validation(people, query, gallery, precision, pipeline.config.rules.tracks)
        cause = "nobody is held out. Set data.held_out to a share that makes ten people or more"
    except Unsupported:
        cause = "none of the held-out people is in two cameras"
    if pipeline.config.backbone.keep_best:
        raise UserError(f"backbone.keep_best needs a validation, but {cause}.")
    pipeline.record.note(f"There is no validation while training, as {cause}.")
    return None


def _note_seen_test(pipeline: Pipeline, start: StartingWeights) -> None:
    dataset, run = pipeline.dataset, start.run
    if known := PUBLISHED.get(start.source):
        has_seen = dataset.benchmark == known.trained_on
    elif has_seen := bool(run and run.training_signatures is not None):
        assert run
        test = dataset[dataset.records.split != "train"]
        sample = test[:: len(test) // SAMPLED + 1].as_gallery()
        has_seen = bool(run.trained_on(run.exact.embed_dataset(sample)[0]["gallery"]).any())
    if has_seen:
        pipeline.record.note(
            f"{start.source} trained on people who are scored here, which inflates the scores."
        )
