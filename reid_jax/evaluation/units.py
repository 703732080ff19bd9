"""What a protocol ranks: tracks wherever the data has them, and otherwise crops."""

import dataclasses
from collections.abc import Callable

import numpy as np

from reid_jax.errors import UserError
from reid_jax.evaluation.protocols import Rules
from reid_jax.features import UNKNOWN, Crops, FeatureSet
from reid_jax.matching.clips import Frames
from reid_jax.matching.tracks import pooled, track_numbers


def as_scored(
    features: FeatureSet,
    rules: Rules,
    seed: int,
    note: Callable[[str], None],
    normalize: bool = False,
) -> FeatureSet:
    """Return the set with a row for each thing that is ranked, and say what those are."""
    tracked = [name for name, crops in features.splits.items() if _has_tracks(crops)]
    if rules.frames_per_track and not tracked:
        raise UserError(f"{features.name} has no tracks. Leave frames_per_track out.")
    splits, counts = dict(features.splits), []
    for name in tracked:
        crops = splits[name]
        crops = crops[used_frames(crops, rules)] if rules.frames_per_track else crops
        splits[name] = pooled(crops) if rules.tracks else crops
        counts.append(f"{len(splits[name]):,} {name} tracks of {len(crops):,} crops")
    if tracked and rules.tracks:
        note(f"Tracks are the unit, each the mean of its crops' features: {', '.join(counts)}.")
    elif tracked:
        note("Crops are the unit: scoring does not use the `track` column to pool them.")
    if rules.frames_per_track:
        note(f"At most {rules.frames_per_track:,} evenly spaced frames of each track are used.")
    if {"query", "gallery"} <= set(tracked):
        _note_shared_tracks(splits["query"], splits["gallery"], rules, note)
    features = dataclasses.replace(features, splits=splits)
    features = features.normalized() if normalize else features  # So tracks compare by cosine.
    return features.with_more_views(seed) if rules.more_views else features


def used_frames(crops: Crops, rules: Rules, *scopes: np.ndarray) -> np.ndarray:
    """Mark the crops that `frames_per_track` keeps. `scopes` are as for `track_numbers`."""
    frames = Frames.of(track_numbers(crops, *scopes), crops.time)
    return frames.evenly_spaced(rules.frames_per_track)


def _has_tracks(crops: Crops) -> bool:
    return crops.track is not None and bool((crops.track != UNKNOWN).any())


def _note_shared_tracks(
    query: Crops, gallery: Crops, rules: Rules, note: Callable[[str], None]
) -> None:
    asking, searched = (each.with_features(each.features[:, :0]) for each in (query, gallery))
    track = track_numbers(asking + searched)
    if shared := len(np.intersect1d(track[: len(query)], track[len(query) :])):
        effect = (
            "The same-camera rule keeps each out of its own list."
            if rules.exclude_same_camera
            else "Without the same-camera rule each finds itself, which inflates the scores. "
            "Keep each track on one side."
        )
        note(f"{shared:,} track(s) are in both the queries and the gallery. {effect}")
