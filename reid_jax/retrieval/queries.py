"""From the pictures that a user gives to a query: crops as they are, and one person of a scene."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from reid_jax import times
from reid_jax.errors import UserError
from reid_jax.features import UNKNOWN, Crops
from reid_jax.footage import boxes
from reid_jax.footage.scenes import Box, Scene, Upload
from reid_jax.footage.video import is_video
from reid_jax.matching.travel import has_times, with_times
from reid_jax.progress import note
from reid_jax.retrieval.site import Site

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Detector
    from reid_jax.retrieval.store.videos import StoredVideo

SAME_BOX = 0.5  # The intersection over union at which a box means a stored track.


class Choice(NamedTuple):
    """What tells which person of a scene is meant."""

    detector: Callable[[], Detector]  # It is loaded only if it is needed.
    must_detect: bool = False  # The user has named it.
    at: str | None = None
    box: Sequence[float] | None = None
    say: Callable[[str], None] = note  # Is told what was assumed.


def query_of(
    site: Site, paths: Sequence[str | Upload], choice: Choice, camera: str | None = None
) -> tuple[Crops, list[Image.Image]]:
    """Return a view for each picture, and its crop. `camera` is for a model that sees cameras."""
    if len(paths) > 1 and (choice.box or choice.at):
        raise UserError("--box and --at apply to one photo or video. Give only one.")
    views, pictures = zip(*(_view(site, path, choice, camera) for path in paths))
    query = sum(map(with_times, views[1:]), with_times(views[0]))
    return query if has_times(query) else Crops(query.features, query.camera), list(pictures)


def _view(
    site: Site, path: str | Upload, choice: Choice, camera: str | None
) -> tuple[Crops, Image.Image]:
    video = None
    if site.stored and not isinstance(path, Upload) and is_video(path):
        video = site.stored.videos.of_file(path)
    scene = Scene(path, _seconds_in(video, choice.at))
    tracks, time = {}, None
    if site.stored and video and scene.frame:
        tracks, camera = site.stored.videos.in_view(video, scene.frame.time), video.camera
        time = None if video.start is None else np.array([video.start + scene.frame.time])
    box = choice.box or _only_person(scene, choice, [] if choice.must_detect else list(tracks))
    picture = scene.crop(box) if box else scene.image
    if box and tracks:
        alike = boxes.iou(np.array([box], float), np.array(list(tracks), float))[0]
        row = site.gallery.row_of(list(tracks.values())[alike.argmax()])
        if alike.max() >= SAME_BOX and row is not None:
            return site.gallery.views([row]).anonymous(), picture
    features = site.run.embed([picture], None if camera is None else [camera])
    picture.thumbnail((boxes.LONGEST_SIDE,) * 2)  # Or every photo would stay in memory.
    return Crops(features, np.array([video.camera if video else UNKNOWN]), time=time), picture


def _seconds_in(video: StoredVideo | None, at: str | None) -> float | str | None:
    """A stored video's moment may also be given as a date."""
    if at is None or not times.is_date(seconds := times.elapsed(at, "--at")):
        return at
    if not (video and video.start and times.is_date(video.start)):
        raise UserError("--at is a date, but this video has none. Give the seconds into it.")
    if seconds < video.start:
        raise UserError(f"{video.path} starts at {times.shown(video.start)}. Give a later --at.")
    return seconds - video.start


def _only_person(scene: Scene, choice: Choice, stored: list[Box]) -> Box | None:
    """Return the box of the one person in a scene, or None for a picture to take whole."""
    must_find = bool(scene.frame or choice.must_detect)
    if scene.may_be_a_crop and not must_find:
        return None
    try:
        people = sorted(stored) or scene.people(choice.detector())
    except UserError as error:
        if must_find:
            raise
        choice.say(
            f"{scene} may be a whole scene, but is searched as one crop. Give --box. {error}"
        )
        return None
    if not must_find and any(map(scene.is_filled_by, people)):
        return None
    if not people and must_find:
        raise UserError(f"Nobody was found in {scene}. Give the person's --box.")
    if not people:
        choice.say(f"Nobody was found in {scene}, so it is searched as one crop. Or give --box.")
        return None
    if len(people) > 1:
        options = "".join(f"\n  --box {boxes.text(box)}" for box in people)
        raise UserError(f"{scene} shows {len(people)} people. From left to right, choose:{options}")
    choice.say(f"Searching for the one person in {scene}: --box {boxes.text(people[0])}")
    return people[0]
