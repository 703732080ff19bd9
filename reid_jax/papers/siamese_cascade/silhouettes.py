"""Walkers in fixed-camera video: background subtraction, tracking, and normalised silhouettes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reid_jax.errors import import_extra
from reid_jax.footage.video import Frame, Video

SIZE = (156, 60)
WORKING_HEIGHT = 720  # Taller video is shrunk to this.
BACKGROUND_FRAMES, BACKGROUND_SECONDS = 64, 120  # The median of so many, from at most so long.
ADAPTATION = 0.02  # The share of the background that is learned anew each second.
MIN_HEIGHT = 0.07  # Of a walker, as a share of the frame's.
ASPECTS = (1.4, 5.5)  # Height over width. People who overlap are mostly wider, and are left out.
MIN_FRAMES = 8  # Or, in slow video, three that span MIN_SECONDS.
MIN_SECONDS = 1.0
MAX_GAP_SECONDS = 1.0
MAX_MISS = 0.3  # In body heights.
WALKING_SPEED = 1.0  # In body heights a second.


class Sighting(NamedTuple):
    frame: int
    time: float
    box: np.ndarray  # Centre x, centre y, height.
    silhouette: np.ndarray  # RGB on black, at SIZE.
    mask: np.ndarray

    def colours(self) -> np.ndarray:
        """Return the mean colour of the upper and of the lower half."""
        totals = self.silhouette.reshape(2, -1, 3)[:, ::7].sum(1)
        return totals / np.maximum(self.mask.reshape(2, -1, 1)[:, ::7].sum(1), 1)


@dataclass
class Track:
    sightings: list[Sighting]

    def cost(self, sighting: Sighting) -> float:
        """Return how far a sighting is from what the walker should be, in body heights."""
        earlier, last = self.sightings[-6:][0], self.sightings[-1]
        velocity = (last.box - earlier.box) / max(last.time - earlier.time, 1e-3) * [1, 1, 0]
        miss = sighting.box - last.box - velocity * (sighting.time - last.time)
        # Someone else's path may cross here, but they seldom have the same height and colours too.
        unlike = np.abs(sighting.colours() - earlier.colours()).mean() / 255
        return float(np.linalg.norm(miss * [1, 1, 1.5]) / last.box[2] + unlike)

    def reach(self, step: float) -> float:
        """Return the largest cost to accept. A new walker may step in any direction."""
        return MAX_MISS + WALKING_SPEED * step * (len(self.sightings) == 1)


def tracks(video: Video) -> Iterator[Track]:
    """Yield each walker once they have left, so memory holds only those in view."""
    cv2 = import_extra("cv2", "video")
    subtractor = _learn_background(cv2, video)
    walking: list[Track] = []
    before = -1 / video.rate
    for frame in video.frames():
        pixels, step = (
            frame.pixels(WORKING_HEIGHT),
            np.clip(frame.time - before, 0, MAX_GAP_SECONDS),
        )
        # A long gap in the video ends a track too, since anyone may have come in meanwhile.
        since = frame.time - MAX_GAP_SECONDS - step
        yield from (t for t in walking if t.sightings[-1].time < since and _walked(t))
        walking = [track for track in walking if track.sightings[-1].time >= since]
        foreground = subtractor.apply(pixels, learningRate=ADAPTATION * step) == 255  # Shadow: 127.
        _follow(walking, list(_sightings(cv2, frame, pixels, foreground)), step)
        before = frame.time
    yield from filter(_walked, walking)


def _walked(track: Track) -> bool:
    """Say whether it lasted and moved, unlike a flag in the wind."""
    boxes = np.array([sighting.box for sighting in track.sightings])
    seconds = track.sightings[-1].time - track.sightings[0].time
    lasted = len(boxes) >= MIN_FRAMES or (len(boxes) >= 3 and seconds >= MIN_SECONDS)
    return lasted and bool(np.ptp(boxes, axis=0).max() > 0.4 * boxes[:, 2].min())


def _learn_background(cv2: Any, video: Video) -> Any:
    """Start from the median frame, so that someone in the first frame leaves no ghost."""
    every = min(video.duration or BACKGROUND_SECONDS / 4, BACKGROUND_SECONDS) / BACKGROUND_FRAMES
    sample: list[np.ndarray] = []
    for frame in video.frames():
        if not sample or frame.time >= every * len(sample):
            sample.append(frame.pixels(WORKING_HEIGHT))
        if len(sample) == BACKGROUND_FRAMES:
            break
    subtractor = cv2.createBackgroundSubtractorMOG2(varThreshold=36, detectShadows=True)
    subtractor.setShadowThreshold(0.7)  # Darker than this is clothing.
    subtractor.apply(np.median(sample, axis=0).astype(np.uint8), learningRate=1)
    return subtractor


def _sightings(
    cv2: Any, frame: Frame, pixels: np.ndarray, foreground: np.ndarray
) -> Iterator[Sighting]:
    rows, columns = foreground.shape
    mask = cv2.morphologyEx(foreground.astype(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    # Taller than wide, to join a head or legs to the body without joining neighbours.
    joint = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rows // 150 | 3, rows // 50 | 1))
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, joint)
    for outline in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        x, y, width, height = cv2.boundingRect(outline)
        whole = x > 0 and y > 0 and x + width < columns and y + height < rows
        if not (
            whole and height >= MIN_HEIGHT * rows and ASPECTS[0] <= height / width <= ASPECTS[1]
        ):
            continue
        own = cv2.drawContours(
            np.zeros((height, width), np.uint8), [outline], 0, 255, -1, offset=(-x, -y)
        )
        centre = own.nonzero()[1].mean()
        colours = pixels[y : y + height, x : x + width]
        silhouette, own = (_normalised(cv2, image, centre) for image in (colours, own))
        own = own > 127
        box = np.array([x + centre, y + height / 2, height])
        yield Sighting(frame.number, frame.time, box, silhouette * own[..., None], own)


def _normalised(cv2: Any, image: np.ndarray, centre: float) -> np.ndarray:
    """Scale to the standard height, keeping the shape, with the body's centre in the middle."""
    scale = SIZE[0] / len(image)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    image = cv2.resize(image, (round(image.shape[1] * scale), SIZE[0]), interpolation=method)
    shift = np.array([[1, 0, round(SIZE[1] / 2 - centre * scale)], [0, 1, 0]], np.float32)
    return cv2.warpAffine(image, shift, SIZE[::-1])


def _follow(walking: list[Track], sightings: list[Sighting], step: float) -> None:
    """Give each sighting to the nearest free track, or start a new one with it."""
    costs = [(t.cost(s), i, j) for i, t in enumerate(walking) for j, s in enumerate(sightings)]
    free, unplaced = set(range(len(walking))), set(range(len(sightings)))
    for cost, track, sighting in sorted(costs):
        if track in free and sighting in unplaced and cost < walking[track].reach(step):
            walking[track].sightings.append(sightings[sighting])
            free.remove(track)
            unplaced.remove(sighting)
    walking += [Track([sightings[index]]) for index in sorted(unplaced)]
