"""Follows the people of one video: decodes it, detects in some frames, and feeds the tracker."""

import collections
import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from reid_jax.footage import boxes
from reid_jax.footage.detectors import Detector, GivenBoxes
from reid_jax.footage.tracker import Embed, Track, Tracker
from reid_jax.footage.video import Frame, Video
from reid_jax.progress import progress_bar

INTERVAL = 0.095  # The least seconds between the frames that are looked at.
STRETCH = 20.0  # Seconds of video between two rounds of linking.
MAX_THREADS = 8  # One thread decodes, and more could not be fed.


def follow(
    video: Video, detector: Detector, tracker: Tracker, embed: Embed
) -> Iterator[tuple[list[Track], bool]]:
    """Yield the tracks that each stretch finishes, and whether it is the last.

    At each yield the tracker can be saved. One that was loaded carries on where it stopped.
    """
    due = max(tracker.time, 0) + STRETCH
    title, length = os.path.basename(video.path), math.ceil(video.duration)
    with progress_bar(title, length, "s", int(max(tracker.time, 0))) as bar:
        for frame, found in _detections(video, detector, tracker):
            crop = functools.partial(_crop, frame)
            tracker.see(frame.number, frame.time, found, frame.shown_size, crop)
            bar.update(int(frame.time) - bar.n)
            if frame.time >= due:
                yield tracker.finished(embed), False
                due = frame.time + STRETCH
        yield tracker.finished(embed, at_end=True), True
        bar.update(max(length - bar.n, 0))


def _looked_at(video: Video, detector: Detector, tracker: Tracker) -> Iterator[Frame]:
    seen, time = tracker.frame, tracker.time
    for frame in video.frames():
        has_boxes = not isinstance(detector, GivenBoxes) or frame.number in detector.by_frame
        if frame.number > seen and has_boxes and frame.time - time >= INTERVAL:
            time = frame.time
            yield frame


def _detections(
    video: Video, detector: Detector, tracker: Tracker
) -> Iterator[tuple[Frame, np.ndarray]]:
    """Detect a few frames ahead of the tracker, so that decoding and detecting overlap."""

    def detect(frame: Frame) -> np.ndarray:
        try:
            return detector.in_frame(frame)
        except Exception as error:  # A user's function keeps its own traceback.
            error.add_note(f"The detector was given frame {frame.number + 1} of {video.path}.")
            raise

    threads = min(os.process_cpu_count() or 1, MAX_THREADS) if detector.graph else 1
    ahead = collections.deque[tuple[Frame, Future[np.ndarray]]]()
    with ThreadPoolExecutor(threads) as pool:
        for frame in _looked_at(video, detector, tracker):
            ahead.append((frame, pool.submit(detect, frame)))
            if len(ahead) > 2 * threads:
                frame, found = ahead.popleft()
                yield frame, found.result()
        yield from ((frame, found.result()) for frame, found in ahead)


def _crop(frame: Frame, box: np.ndarray) -> bytes:
    return boxes.picture(frame.image, box)
