"""The videos that a user names: files, a folder for each camera, or a CSV of them."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reid_jax import files, times
from reid_jax.data.images import is_image
from reid_jax.data.layouts import table
from reid_jax.data.layouts.listing import HIDDEN, paths_below
from reid_jax.errors import UserError, check_utf8, left_out_note, listed
from reid_jax.footage.video import is_video
from reid_jax.labels import label
from reid_jax.progress import note

COLUMNS = {
    "path": "file filename filepath video videopath videofile clip",
    "camera": table.OTHER_NAMES["camera"],
    "start": "starttime begin time timestamp datetime",
    "boxes": "detections det dets mot",
}
THUMBNAILS = 2  # A folder with more images than this for each video is one of crops.


class Clip(NamedTuple):
    path: str  # Absolute.
    camera: str
    start: float | None = None  # The time of its first frame, on the clock that videos share.
    boxes: str = ""  # A MOTChallenge file, in place of the detector.
    listed_in: str = ""  # The folder or CSV that brought it.
    named_by_file: bool = False  # Nobody gave its camera.


def clips_in(source: files.PathLike) -> list[Clip]:
    """Return a source's videos. A source of crops has none."""
    if files.is_remote(source):
        if is_video(str(source)):
            raise UserError(f"{source} is in a bucket. Copy it to a local folder.")
        return []
    path = files.absolute(source)
    if path.is_dir():
        clips = _of_folder(path)
    elif is_video(path.name):
        clips = [Clip(str(path), label(path.stem), named_by_file=True)]
    else:
        clips = _of_table(path) if _lists_videos(path) else []
    for clip in clips:
        check_utf8(clip.path)
    return clips


def settled(
    clips: Sequence[Clip], camera: str | None, start: float | None, boxes: str
) -> list[Clip]:
    """Give the videos what was said beside them, and refuse what is ambiguous."""
    for flag, value in {"--camera": camera, "--start": start}.items():
        if value is not None and not clips:
            raise UserError(f"{flag} applies to videos, and none was given. Leave it out.")
    if camera is not None:
        if not label(camera):
            raise UserError("--camera is empty. Give a name.")
        clips = [clip._replace(camera=label(camera), named_by_file=False) for clip in clips]
    elif clash := _same_name(clips):
        raise UserError(
            f"{listed(clash)} have one name, so would be one camera. Give their folders, each of "
            "which is a camera, or --camera if they are one."
        )
    if start is not None:
        if any(clip.start is not None for clip in clips):
            raise UserError("Both --start and the CSV give a start. Leave --start out.")
        if len({clip.camera for clip in clips}) < len(clips):
            raise UserError(
                "Videos of one camera cannot all begin at --start. Add them one by one, or list "
                "them in a CSV with the columns path, camera and start."
            )
        clips = [clip._replace(start=start) for clip in clips]
    if boxes:
        if len(clips) > 1:
            raise UserError(
                f"{boxes} holds one video's boxes. For several, list the videos in a CSV with the "
                "columns path, camera and boxes."
            )
        clips = [clip._replace(boxes=boxes) for clip in clips]
    return list(clips)


def _same_name(clips: Sequence[Clip]) -> list[str]:
    """Return some videos that were given as files, and whose names are the same."""
    paths: dict[str, set[str]] = {}
    for clip in clips:
        paths.setdefault(clip.camera, set()).update([clip.path] * clip.named_by_file)
    return next((sorted(own) for own in paths.values() if len(own) > 1), [])


def _of_folder(folder: files.Path) -> list[Clip]:
    """Recorders keep a thumbnail beside a video, and people keep a video beside their crops."""
    names = [name for name in paths_below(folder) if not HIDDEN.search(name)]
    videos, images = (list(filter(kind, names)) for kind in (is_video, is_image))
    if videos and (table.DEFAULT_NAME in names or len(images) > THUMBNAILS * len(videos)):
        note(left_out_note(f"video(s) among the crops of {folder}; add them by name", videos))
        return []
    if videos and (rest := sorted({*names} - {*videos})):
        note(left_out_note(f"file(s) in {folder} that are not videos", rest))
    cameras = (name.split("/")[0] if "/" in name else folder.name for name in videos)
    return [
        Clip(str(folder / name), label(camera), listed_in=str(folder))
        for name, camera in zip(videos, cameras)
    ]


def _lists_videos(path: files.Path) -> bool:
    if path.suffix.lower() not in table.SUFFIXES or not path.exists():
        return False
    with path.open("rb") as file:
        cells = table.cells_of(file.read(1 << 14).decode(errors="ignore"))
    if any(map(is_video, cells)) and any(map(is_image, cells)):  # Thumbnails, or crops' origins.
        return is_video(next(table.rows(path, {}))[1]["path"])
    return any(map(is_video, cells))


def _of_table(source: files.Path) -> list[Clip]:
    clock, clips, unused = times.Clock(), list[Clip](), set[str]()
    lines: dict[str, tuple[int, Clip]] = {}

    def beside(name: str) -> str:
        return name and os.path.normpath(source.parent / name.replace("\\", "/"))

    for line, cells in table.rows(source, COLUMNS):
        try:
            if empty := [name for name in table.REQUIRED if not cells[name]]:
                raise ValueError(f"no {empty[0]}; add one or remove the row")
            if not is_video(cells["path"]):
                raise ValueError(
                    f"{cells['path']} is not a video; keep crops in a CSV of their own"
                )
            table.check_digits(cells)
            start = clock.seconds(cells["start"]) if cells.get("start") else None
        except ValueError as error:
            raise UserError(f"{source} line {line}: {error}.") from error
        path, boxes = beside(cells["path"]), beside(cells.get("boxes", ""))
        clips.append(Clip(path, label(cells["camera"]), start, boxes, str(source)))
        if (first := lines.setdefault(path, (line, clips[-1])))[1] != clips[-1]:
            raise UserError(f"{source} lists {path} on lines {first[0]} and {line}. Remove one.")
        unused.update(name for name in cells if cells[name] and name not in COLUMNS)
    try:
        times.check_unit(np.array([math.nan if c.start is None else c.start for c in clips]))
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from error
    if unused:
        note(f"{source}: {table.unused_note(unused)}")
    return clips
