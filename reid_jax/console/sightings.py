"""What a card opens to, and the route that a search's sightings make."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from reid_jax import times
from reid_jax.console.record import Record
from reid_jax.console.snapshot import Snapshot
from reid_jax.data import images
from reid_jax.errors import NotFound
from reid_jax.footage.video import Video
from reid_jax.retrieval.search import cell, hit_at

CROPS_SHOWN = 24
FRAME_HEIGHT = 720
OUTLINE = "#ffe14d"


def sighting(snapshot: Snapshot, id: str, blind: bool) -> dict[str, Any]:
    """Return a card, with crops from all along its track."""
    gallery, row = snapshot.gallery, snapshot.row(id)
    rows = np.flatnonzero(gallery.tracks.of_crop == gallery.tracks.of_crop[row])
    if gallery.crops.time is not None:
        rows = rows[np.argsort(gallery.crops.time[rows], kind="stable")]
    spread = rows[np.linspace(0, len(rows) - 1, min(len(rows), CROPS_SHOWN)).round().astype(int)]
    hits = (hit_at(gallery, each) for each in rows[np.isin(rows, [row, *spread])].tolist())
    others = [{"id": hit.id, "time": hit.time, "frame": hit.frame} for hit in hits]
    return snapshot.card(hit_at(gallery, row), blind) | {"others": others}


def frame_around(snapshot: Snapshot, id: str) -> bytes:
    """Return the frame that a crop was cut from, with its box. The gallery keeps no frames."""
    hit, stored = hit_at(snapshot.gallery, snapshot.row(id)), snapshot.site.stored
    video = stored.videos.of_track(hit.track or "") if stored and hit.frame else None
    if not (video and hit.box and hit.time is not None):
        raise NotFound("That crop is not from a video, so it has no frame.")
    if not video.is_in_place():
        raise NotFound(
            f"{video.path} has been moved or replaced. Add the video again from where it now lies."
        )
    frame = _opened(video.path, video.checksum).frame_at(hit.time - (video.start or 0))
    image = Image.fromarray(frame.pixels(FRAME_HEIGHT))
    left, top, width, height = np.multiply(hit.box, image.height / frame.shown_size[1])
    corners = left - 2, top - 2, left + width + 2, top + height + 2
    ImageDraw.Draw(image).rectangle(corners, outline=OUTLINE, width=2)
    return images.encode(image)


@functools.lru_cache(64)
def _opened(path: str, checksum: str) -> Video:
    """Keep what a first seek learns of a video, which may have meant reading it all."""
    return Video(path)


def route(snapshot: Snapshot, record: Record, confirmed: list[int]) -> list[dict[str, Any]]:
    """Return the query and the confirmed sightings in time order, each with the gap before it.

    Those with no time on the cameras' shared clock come first, as they were decided.
    """
    gallery, start = snapshot.gallery, record.start

    def stop(row: int) -> dict[str, Any]:
        hit, is_timed = hit_at(gallery, row), cell(gallery.tracks.time, gallery.tracks.of_crop[row])
        known = {name: getattr(hit, name) for name in ("id", "camera", "first", "last")}
        return known | {"is_query": False, "is_timed": is_timed is not None}

    query = {"id": None, "camera": start["camera"], "first": start["time"], "last": start["time"]}
    own = gallery.row_of(start["crop"])
    query = query | {"is_timed": start["time"] is not None} if own is None else stop(own)
    stops = [query | {"is_query": True}, *map(stop, confirmed)]
    stops.sort(key=lambda each: each["first"] if each["is_timed"] else -math.inf)
    for earlier, later in itertools.pairwise(stops):
        if earlier["is_timed"] and times.comparable(np.array(earlier["last"]), later["first"]):
            later["gap"] = later["first"] - earlier["last"]
    return stops
