"""The crops and videos of a stored gallery that some conditions name."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reid_jax import files
from reid_jax.errors import UserError, listed
from reid_jax.labels import label
from reid_jax.retrieval.store.catalogue import Catalogue, Entry
from reid_jax.retrieval.store.videos import StoredVideo, Videos

SPELLINGS: dict[str, Callable[[str], object]] = {"source": files.absolute, "id": str}


class Selection(NamedTuple):
    crops: Sequence[Entry]
    videos: Sequence[StoredVideo]  # Those that are named whole.


def select(catalogue: Catalogue, crops: Sequence[Entry], **conditions: Any) -> Selection:
    """Each condition is a column's value, or several of which any will do. An empty one is none."""
    store = Videos(catalogue)
    videos = store.find()
    for column, values in conditions.items():
        values = [values] if isinstance(values, str | int | os.PathLike) else values or ()
        ids, numbers = set[str](), set[int]()
        for value in (str(SPELLINGS.get(column, label)(str(each))) for each in values):
            own_ids, own_videos = catalogue.ids_with(column, value), store.having(column, value)
            if not (own_ids or own_videos):
                raise UserError(
                    f"{catalogue.path.parent} has no {column} {value}, so nothing was done. "
                    "`reid-jax gallery list` shows what it has."
                )
            ids = ids.union(own_ids, *map(store.crop_ids, own_videos))
            numbers.update(video.number for video in own_videos)
        if values:
            crops = [crop for crop in crops if crop.id in ids]
            videos = [video for video in videos if video.number in numbers]
    if conditions.get("track") not in (None, (), []) and not conditions.get("source"):
        _check_one_source(crops)
    return Selection(crops, videos)


def _check_one_source(crops: Sequence[Entry]) -> None:
    sources: dict[str, set[str]] = {}
    for crop in crops:
        if len(own := sources.setdefault(crop.track, set()) | {crop.source}) > 1:
            raise UserError(
                f"There is a track {crop.track} in each of {listed(sorted(own))}, so nothing was "
                "done. Say which with --source."
            )
        sources[crop.track] = own
