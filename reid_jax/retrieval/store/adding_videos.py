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
from reid_jax.retrieval.store.own_models import OwnModels
from reid_jax.retrieval.store.videos import StoredVideo, Videos

if TYPE_CHECKING:
    from reid_jax.retrieval.embedder import Embedder


def add_video(own: OwnModels, clip: Clip, detector: Detector | None, embedder: "Embedder") -> Added:
    """Hold the gallery's lock. A video that cannot be read is reported, and raises nothing."""
    if detector:
        own.keep_detector(detector)
    try:
        return _Adding(own.catalogue, clip, embedder).add(detector)
    except BadVideo as error:
        return Added(clip.path, 0, 0, 0, (), 0, str(error))


class _Adding:
    def __init__(self, catalogue: Catalogue, clip: Clip, embedder: "Embedder") -> None:
        self.catalogue, self.clip, self.embedder = catalogue, clip, embedder
        self.videos, self.notes = Videos(catalogue), list[str]()

    def add(self, detector: Detector | None) -> Added:
        clip, video = self.clip, Video(self.clip.path)
        try:
            detector = GivenBoxes(files.absolute(clip.boxes)) if clip.boxes else detector
        except UserError as error:
            raise BadVideo(str(error)) from error
        assert detector
        stored = self._stored()
        if stored.start is None:
            self.notes.append(_without_start(video))
        known, crops, tracks = len(self.videos.crop_ids(stored)), 0, 0
        if stored.tracker is not None:
            if known and not stored.tracker:
                index.erase(self.catalogue.path.parent)
                self.videos.clear(stored)
                known = 0
            tracker = Tracker(self._embed, stored.tracker)
            for finished, is_last in follow(video, detector, tracker):
                crops += self._insert(stored, finished, None if is_last else tracker.save())
                tracks += len(finished)
            self.notes += [*video.notes, *detector.notes(video.frames_read, known + crops)]
        if clip.listed_in:
            self.catalogue.note_source(self.videos.crop_ids(stored), clip.listed_in)
        return Added(clip.path, crops, 0, known, tuple(self.notes), tracks)

    def _stored(self) -> StoredVideo:
        """Return the video's record, made anew or brought up to date."""
        clip, stamp = self.clip, videos.stamp(self.clip.path)
        if not (was := self.videos.of_file(clip.path)):
            if self.videos.find("path = ?", clip.path):
                self.notes.append(f"{clip.path} has changed. What it held before is kept too.")
            known = clip.path, clip.camera, clip.start, videos.checksum(clip.path), stamp
            return self.videos.insert(StoredVideo(0, *known, ""))
        if was.camera != clip.camera:
            raise BadVideo(
                f"{clip.path} is already there, as camera {was.camera}. To make it {clip.camera}, "
                f"first remove it with --source {was.path}."
            )
        is_itself = was.path == clip.path or not os.path.exists(was.path)  # And not a copy.
        now = was._replace(path=clip.path, stamp=stamp) if is_itself else was
        if clip.start not in (None, was.start):
            now = now._replace(start=clip.start)
            self.notes.append(f"{clip.path} now starts at {times.shown(clip.start)}.")
        if now != was:
            index.erase(self.catalogue.path.parent)
            self.videos.update(was, now)
        if now.path != clip.path:
            self.catalogue.note_source(self.videos.crop_ids(now), clip.path)
        return now

    def _embed(self, pictures: Sequence[bytes]) -> np.ndarray:
        cameras = np.full(len(pictures), self.clip.camera)
        return embedded(self.embedder, pictures.__getitem__, cameras).features

    def _insert(self, video: StoredVideo, tracks: list[Track], saved: str | None) -> int:
        """Store some tracks and the tracker as one step, and return the number of crops."""
        with self.catalogue.transaction() as database:
            entries = [
                entry
                for track in tracks
                for entry in _entries(
                    video, track, videos.insert_track(database, video, track.rows)
                )
            ]
            if looks := [look for track in tracks for look in track.looks]:
                vectors = np.array([look.vector for look in looks])
                pictures = (look.picture for look in looks)
                insert_crops(database, entries, vectors, pictures, self.embedder.fingerprint)
            videos.save_tracker(database, video, saved)
        return len(entries)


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
