"""Turns videos into a CSV data set of silhouettes and masks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from reid_jax import files
from reid_jax.data import images
from reid_jax.data.layouts import table
from reid_jax.data.layouts.listing import names
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError, listed
from reid_jax.papers.siamese_cascade.silhouettes import Track, tracks
from reid_jax.progress import progress_bar

SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".m4v", ".mpg", ".mpeg", ".webm", ".wmv", ".mts")


class Video(NamedTuple):
    path: str
    camera: str
    person: str  # Empty where the video may hold many.
    split: str


def extract(sources: Sequence[str], out: files.Path) -> Records:
    """Each source is one camera: a video, or a folder of videos that are named by person.

    The first camera is the gallery, as at an entry. The others give the queries.
    """
    cameras = [
        _videos(source, "query" if index else "gallery") for index, source in enumerate(sources)
    ]
    if len({videos[0].camera for videos in cameras}) < len(cameras):
        raise UserError(f"Two of {listed(sources)} have one name. Give each camera its own.")
    files.check_empty(out)
    videos = [video for videos in cameras for video in videos]
    rows: list[Record] = []
    try:
        with progress_bar("extracting", len(videos), "video") as bar:
            for video in videos:
                rows += _extract(video, out)
                bar.update()
    except UserError:
        out.rmtree(missing_ok=True)  # It was empty, and the same command must be able to run again.
        raise
    records = Records.of(rows)
    table.write(out / table.DEFAULT_NAME, records)
    return records


def _videos(source: str, split: str) -> list[Video]:
    path = files.absolute(source)
    if files.is_remote(source) or not path.exists():
        raise UserError(
            f"{source} is not a local file or folder. Give a video, or a folder of them."
        )
    if not path.is_dir():
        return [Video(str(path), path.stem, "", split)]
    found = [path / name for name in names(path) if name.lower().endswith(SUFFIXES)]
    if not found:
        raise UserError(f"{source} holds no videos ({listed(SUFFIXES, 20)}).")
    return [Video(str(video), path.name, video.stem, split) for video in found]


def _extract(video: Video, out: files.Path) -> list[Record]:
    found: Iterable[Track] = tracks(video.path)
    if video.person:  # The named walker is the one in view for longest; others are passers-by.
        found = filter(None, [max(found, key=lambda track: len(track.sightings), default=None)])
    rows = [
        row for number, track in enumerate(found, 1) for row in _write(video, number, track, out)
    ]
    if not rows:
        raise UserError(
            f"No walker was found in {video.path}. It needs a fixed camera, and a person who "
            "moves and is in view from head to foot."
        )
    return rows


def _write(video: Video, number: int, track: Track, out: files.Path) -> Iterator[Record]:
    name = os.path.basename(video.path) if video.person else f"{video.camera}_{number:03}"
    for sighting in track.sightings:
        path, mask = (
            f"{kind}/{video.camera}/{name}/{sighting.frame:06}.png"
            for kind in ("silhouettes", "masks")
        )
        for target, pixels in ((path, sighting.silhouette), (mask, sighting.mask)):
            files.write(out / target, images.encode(Image.fromarray(pixels), "PNG"))
        time = round(sighting.frame / track.frame_rate, 3)
        yield Record(path, video.person or name, video.camera, video.split, time, name, mask)
