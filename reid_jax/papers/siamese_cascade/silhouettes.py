"""Walkers in fixed-camera video: background subtraction, tracking, and normalised silhouettes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reid_jax.errors import UserError, import_extra

SIZE = (156, 60)
WORKING_HEIGHT = 720  # Taller video is shrunk to this.
BACKGROUND_FRAMES = 64
MIN_HEIGHT = 0.07  # Of a walker, as a share of the frame's.
ASPECTS = (1.4, 5.5)  # Height over width. People who overlap are mostly wider, and are left out.
MIN_FRAMES = 8
MAX_GAP_SECONDS = 1.0


class Sighting(NamedTuple):
    frame: int
    box: np.ndarray  # Centre x, centre y, height.
    silhouette: np.ndarray  # RGB on black, at SIZE.
    mask: np.ndarray

    def colours(self) -> np.ndarray:
        """Return the mean colour of the upper and of the lower half."""
        totals = self.silhouette.reshape(2, -1, 3)[:, ::7].sum(1)
        return totals / np.maximum(self.mask.reshape(2, -1, 1)[:, ::7].sum(1), 1)


@dataclass
class Track:
    frame_rate: float
    sightings: list[Sighting] = field(default_factory=list)

    def cost(self, sighting: Sighting) -> float:
        """Return how far a sighting is from what the walker should be, in body heights."""
        earlier, last = self.sightings[-6:][0], self.sightings[-1]
        velocity = (last.box - earlier.box) / max(last.frame - earlier.frame, 1) * [1, 1, 0]
        miss = sighting.box - last.box - velocity * (sighting.frame - last.frame)
        # Someone else's path may cross here, but they seldom have the same height and colours too.
        unlike = np.abs(sighting.colours() - earlier.colours()).mean() / 255
        return float(np.linalg.norm(miss * [1, 1, 1.5]) / last.box[2] + unlike)


def tracks(path: str) -> Iterator[Track]:
    """Yield each walker once they have left, so memory holds only those in view."""
    cv2 = import_extra("cv2", "video")
    rate = cv2.VideoCapture(path).get(cv2.CAP_PROP_FPS)
    rate = rate if rate > 0 else 25.0
    subtractor = _learn_background(cv2, path)
    walking: list[Track] = []
    for number, frame in _frames(cv2, path):
        foreground = subtractor.apply(frame, learningRate=0.02 / rate) == 255  # Shadows are 127.
        _follow(walking, list(_sightings(cv2, number, frame, foreground)), rate)
        for track in [
            t for t in walking if number - t.sightings[-1].frame > MAX_GAP_SECONDS * rate
        ]:
            walking[:] = [other for other in walking if other is not track]
            yield from [track] * _walked(track)
    yield from filter(_walked, walking)


def _walked(track: Track) -> bool:
    """Say whether it lasted and moved, unlike a flag in the wind."""
    boxes = np.array([sighting.box for sighting in track.sightings])
    return len(boxes) >= MIN_FRAMES and bool(np.ptp(boxes, axis=0).max() > 0.4 * boxes[:, 2].min())


def _frames(cv2: Any, path: str, every: int = 1) -> Iterator[tuple[int, np.ndarray]]:
    video, number = cv2.VideoCapture(path), 0
    while video.grab():
        if number % every == 0 and (frame := video.retrieve()[1]) is not None:
            scale = WORKING_HEIGHT / len(frame)
            if scale < 1:
                frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            yield number, frame
        number += 1
    video.release()
    if not number:
        raise UserError(f"{path} cannot be decoded as video. Copy it again, or convert it to MP4.")


def _learn_background(cv2: Any, path: str) -> Any:
    """Start from the median frame, so that someone in the first frame leaves no ghost."""
    count = cv2.VideoCapture(path).get(cv2.CAP_PROP_FRAME_COUNT)
    every = int(np.clip(count // BACKGROUND_FRAMES, 1, 50))
    sample = [frame for _, (_, frame) in zip(range(BACKGROUND_FRAMES), _frames(cv2, path, every))]
    subtractor = cv2.createBackgroundSubtractorMOG2(varThreshold=36, detectShadows=True)
    subtractor.setShadowThreshold(0.7)  # Darker than this is clothing.
    subtractor.apply(np.median(sample, axis=0).astype(np.uint8), learningRate=1)
    return subtractor


def _sightings(
    cv2: Any, number: int, frame: np.ndarray, foreground: np.ndarray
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
        colours = frame[y : y + height, x : x + width, ::-1]
        silhouette, own = (_normalised(cv2, image, centre) for image in (colours, own))
        own = own > 127
        box = np.array([x + centre, y + height / 2, height])
        yield Sighting(number, box, silhouette * own[..., None], own)


def _normalised(cv2: Any, image: np.ndarray, centre: float) -> np.ndarray:
    """Scale to the standard height, keeping the shape, with the body's centre in the middle."""
    scale = SIZE[0] / len(image)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    image = cv2.resize(image, (round(image.shape[1] * scale), SIZE[0]), interpolation=method)
    shift = np.array([[1, 0, round(SIZE[1] / 2 - centre * scale)], [0, 1, 0]], np.float32)
    return cv2.warpAffine(image, shift, SIZE[::-1])


def _follow(walking: list[Track], sightings: list[Sighting], frame_rate: float) -> None:
    """Give each sighting to the nearest free track, or start a new one with it."""
    costs = [(t.cost(s), i, j) for i, t in enumerate(walking) for j, s in enumerate(sightings)]
    free, unplaced = set(range(len(walking))), set(range(len(sightings)))
    for cost, track, sighting in sorted(costs):
        if cost < 0.3 and track in free and sighting in unplaced:
            walking[track].sightings.append(sightings[sighting])
            free.remove(track)
            unplaced.remove(sighting)
    walking += [Track(frame_rate, [sightings[index]]) for index in sorted(unplaced)]
