"""Adds a video to a stored gallery: a few crops of each person's track, and all of its boxes."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from reid_jax import files, times
from reid_jax.errors import UserError
from reid_jax.footage import boxes
from reid_jax.footage.clips import Clip
from reid_jax.footage.detectors import Detector, GivenBoxes
from reid_jax.footage.following import follow
from reid_jax.footage.tracker import Track, Tracker
from reid_jax.footage.tracklets import BOX, FRAME, TIME
from reid_jax.footage.video import BadVideo, Video
from reid_jax.retrieval.crop_ids import crop_id
from reid_jax.retrieval.pictures import checksum_of
from reid_jax.retrieval.store import index, videos
from reid_jax.retrieval.store.adding import Added, embedded
from reid_jax.retrieval.store.catalogue import Catalogue, Entry, insert_crops
from reid_jax.retrieval.store.videos import StoredVideo, Videos

if TYPE_CHECKING:
    from reid_jax.retrieval.embedder import Embedder

ANEW = "To follow it anew, remove it with --source first."


def add_video(
    catalogue: Catalogue, clip: Clip, detector: Detector | None, embedder: Embedder
) -> Added:
    """Hold the gallery's lock. A video that cannot be read is reported, and raises nothing."""
    try:
        return _Adding(catalogue, clip, embedder).add(_detector_of(clip, detector))
    except BadVideo as error:
        return Added(clip.path, 0, 0, 0, (), clip.camera, fault=str(error))


class _Adding:
    def __init__(self, catalogue: Catalogue, clip: Clip, embedder: Embedder) -> None:
        self.catalogue, self.clip, self.embedder = catalogue, clip, embedder
        self.videos, self.notes = Videos(catalogue), list[str]()

    def add(self, detector: Detector) -> Added:
        clip, video = self.clip, Video(self.clip.path)
        was = self.videos.of_file(clip.path) or self._new(detector)
        known, crops, tracks = len(self.videos.crop_ids(was)), 0, 0
        stored = self._for(detector, self._placed(was), known)
        if stored != was:
            index.erase(self.catalogue.path.parent)
            self.videos.update(was, stored)
        for source in {clip.path, clip.listed_in} - {stored.path, ""}:
            self.videos.note_source(stored, source)
        if stored.start is None:
            self.notes.append(_without_start(video))
        if stored.tracker is not None:
            tracker = Tracker(stored.tracker)

            def embed(pictures: Sequence[bytes]) -> np.ndarray:
                cameras = np.full(len(pictures), stored.camera)
                return embedded(self.embedder, pictures.__getitem__, cameras).features

            for finished, is_last in follow(video, detector, tracker, embed):
                crops += self._insert(stored, finished, None if is_last else tracker.save())
                tracks += len(finished)
            self.notes += [*video.notes, *detector.notes(video.frames_read, known + crops)]
        return Added(clip.path, crops, 0, known, tuple(self.notes), stored.camera, tracks)

    def _new(self, detector: Detector) -> StoredVideo:
        path, camera, start = self.clip[:3]
        # Only another start shows that it is another recording, and not the same one, longer.
        if any(start in (None, old.start) for old in self.videos.find("path = ?", path)):
            raise BadVideo(
                f"{path} has changed since it was added. If it has grown, remove it with --source "
                "first. If it is another recording, give it its own start or name."
            )
        marks = videos.checksum(path), videos.stamp(path), detector.identity
        return self.videos.insert(StoredVideo(0, path, camera, start, *marks))

    def _placed(self, video: StoredVideo) -> StoredVideo:
        """Return a video's record, with where it now lies and any start that it is now given."""
        clip = self.clip
        if clip.camera != video.camera and not clip.named_by_file:
            raise BadVideo(
                f"{clip.path} is already there, as camera {video.camera}. To make it "
                f"{clip.camera}, remove it with --source first."
            )
        if video.path == clip.path or not os.path.exists(video.path):  # It is not a mere copy.
            video = video._replace(path=clip.path, stamp=videos.stamp(clip.path))
        if clip.start not in (None, video.start):
            video = video._replace(start=clip.start)
            self.notes.append(f"{clip.path} now starts at {times.shown(clip.start)}.")
        return video

    def _for(self, detector: Detector, video: StoredVideo, crops: int) -> StoredVideo:
        """Return a video's record, set back to its start if that is of use and undoes nothing."""
        is_other = detector.identity != video.detector
        may_find_more = is_other or (video.tracker is None and not detector.graph)
        if video.thinned:
            self.notes.append(f"What was erased of {video.path} stays erased. {ANEW}")
        elif may_find_more and not crops:
            return video._replace(detector=detector.identity, tracker="")
        elif is_other:
            part = "begun" if video.tracker else "followed"
            self.notes.append(f"{video.path} was {part} with another detector. {ANEW}")
        return video

    def _insert(self, video: StoredVideo, tracks: list[Track], saved: str | None) -> int:
        """Store some tracks and the tracker as one step, and return the number of crops."""
        with self.catalogue.transaction() as database:
            for track in tracks:
                entries = _entries(video, track, videos.insert_track(database, video, track.rows))
                vectors = np.array([look.vector for look in track.looks])
                pictures = (look.picture for look in track.looks)
                insert_crops(database, entries, vectors, pictures, self.embedder.fingerprint)
            videos.save_tracker(database, video, saved)
        return sum(len(track.looks) for track in tracks)


def _detector_of(clip: Clip, detector: Detector | None) -> Detector:
    if detector and not clip.boxes:
        return detector
    try:
        return GivenBoxes(files.absolute(clip.boxes))
    except UserError as error:
        raise BadVideo(str(error)) from error


def _entries(video: StoredVideo, track: Track, number: int) -> list[Entry]:
    start = video.start or 0
    first, last = (round(start + row[TIME], 3) for row in track.rows[[0, -1]].tolist())
    entries = []
    for look in track.looks:
        frame, box = int(look.row[FRAME]) + 1, boxes.text(boxes.whole(look.row[BOX]))
        checksum, name = checksum_of(look.picture), f"{video.checksum} {frame} {box}"
        entries.append(
            Entry(
                id=crop_id(video.camera, name, checksum, look.row),
                camera=video.camera,
                time=round(start + float(look.row[TIME]), 3),
                track=str(number),
                path=video.path,
                person="",
                source=video.path,
                split="gallery",
                checksum=checksum,
                held_out=False,
                unseen=False,
                frame=frame,
                box=box,
                first=first,
                last=last,
                own_clock=video.start is None,
            )
        )
    return entries


def _without_start(video: Video) -> str:
    made = f" It says that it was made at {video.made}, which may only be when it was encoded."
    return (
        f"{video.path} has no start, so its times count from its first frame, and give no travel "
        f"times.{made * bool(video.made)} To give it one, add it again with --start."
    )
