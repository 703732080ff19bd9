"""Adds a source's crops to a stored gallery."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from reid_jax.features import Crops, FeatureSet
from reid_jax.matching.distances import blocks
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.store.catalogue import Catalogue, Entry, insert_crops
from reid_jax.retrieval.store.sources import Source

if TYPE_CHECKING:
    from reid_jax.retrieval.embedder import Embedded, Embedder
    from reid_jax.retrieval.run import Run

CROPS_PER_COMMIT = 4096  # What an interrupted `add` has to do again.


class Added(NamedTuple):
    """The crops that a source brought. Each video is a source of its own."""

    source: str
    gallery: int
    train: int
    already_there: int
    notes: tuple[str, ...]
    camera: str = ""  # The rest is of a video.
    tracks: int = 0
    fault: str = ""  # Why it was not added.


def add_crops(catalogue: Catalogue, source: Source, run: Run | None) -> Added:
    """Hold the gallery's lock."""
    counts, known = {"gallery": 0, "train": 0}, 0
    for split, crops in source.splits.items():
        ids = crop_ids(crops)
        is_known = catalogue.known(ids.tolist(), split)
        catalogue.note_source(ids[is_known].tolist(), source.name)
        new, known = np.flatnonzero(~is_known), known + int(is_known.sum())
        # Whether the model saw a training person depends on all of their crops.
        for block in blocks(len(new), 1, len(new) if split == "train" else CROPS_PER_COMMIT):
            rows = new[block]
            counts[split] += _insert(catalogue, source, split, crops[rows], ids[rows], run)
    return Added(source.name, counts["gallery"], counts["train"], known, tuple(source.notes))


def embedded(
    embedder: Embedder,
    picture: Callable[[int], bytes],
    cameras: np.ndarray,
    skip_bad: bool = False,
) -> Embedded:
    from reid_jax import devices  # Listing and removing need no JAX.

    devices.cache_compiled_code()
    return embedder.embed_files(picture, len(cameras), skip_bad, cameras)


def _insert(
    catalogue: Catalogue,
    source: Source,
    split: str,
    crops: Crops,
    ids: np.ndarray,
    run: Run | None,
) -> int:
    """Return how many crops were taken."""
    pictures = source.pictures(crops)
    if source.features:
        model = source.features.model
    else:
        assert run
        embedder, model = run.embedder_for(split), run.embedder.fingerprint
        features, good = embedded(embedder, lambda row: pictures[row] or b"", crops.camera, True)
        crops = source.without_bad(crops, good).with_features(features)
        ids, pictures = ids[good], list(itertools.compress(pictures, good))
        if not len(crops):
            return 0
    held_out = unseen = np.zeros(len(crops), bool) if crops.held_out is None else crops.held_out
    if split == "train" and run:
        unseen = run.unseen(FeatureSet({"train": crops}))
    columns: dict[str, Any] = {"source": source.name, "split": split, "time": np.nan}
    columns |= crops.columns() | {"id": ids, "held_out": held_out, "unseen": unseen}
    names = (name for name in Entry._fields if name not in Entry._field_defaults)
    cells = (np.broadcast_to(columns.get(name, ""), len(ids)).tolist() for name in names)
    with catalogue.transaction() as database:
        insert_crops(database, list(map(Entry, *cells)), crops.features, pictures, model)
    return len(ids)
