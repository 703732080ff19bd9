"""A whole picture with people in it: a photo, or one moment of a video."""

from __future__ import annotations  # So that `inspect.signature` works on a public class.

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from reid_jax import files, times
from reid_jax.data import images
from reid_jax.data.dataset import Folder
from reid_jax.errors import UserError
from reid_jax.footage import boxes
from reid_jax.footage.video import Video, is_video

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Detector, Named

Box = tuple[int, ...]

# A picture is taken for a crop unless it is wider than tall, or taller than the first of these and
# as wide as a phone's, or taller than the second.
TALL, PHONE_SHAPE, TALLEST_CROP = 512, 0.55, 1100
FILLED = 0.4, 0.75  # The shares of its width and height that its person takes up in a crop.


class Upload(NamedTuple):
    """A picture's file, held in memory. Its name is only for messages."""

    name: str
    data: bytes


class Scene:
    def __init__(self, path: files.PathLike | Upload, at: float | str | None = None) -> None:
        """`at` is how far into a video it is: seconds, or text like 1:05."""
        self.path, self.frame = path.name if isinstance(path, Upload) else os.fspath(path), None
        if isinstance(path, Upload):
            self.image = images.decode(path.data, path.name)
        elif is_video(self.path):
            if at is None:
                raise UserError(f"{self.path} is a video. Say when the person is in it with --at.")
            self.frame = Video(str(files.absolute(path))).frame_at(times.elapsed(at, "--at"))
            self.image = Image.fromarray(self.frame.image)
        elif at is None:
            self.image = Folder("").open(self.path)
        else:
            raise UserError(f"{self.path} is not a video. Leave --at out.")

    def __str__(self) -> str:
        return f"{self.path} at {self.frame.time:.1f} s" if self.frame else self.path

    @property
    def may_be_a_crop(self) -> bool:
        width, height = self.image.size
        is_upright_photo = height > TALLEST_CROP or (height > TALL and width > PHONE_SHAPE * height)
        return not (self.frame or width > height or is_upright_photo)

    def is_filled_by(self, box: Box) -> bool:
        """Say whether it is a loose crop of that person."""
        return not self.frame and bool((np.divide(box[2:], self.image.size) >= FILLED).all())

    def people(self, detector: Detector | Named | None = None) -> list[Box]:
        """Return each person's left, top, width and height, from left to right."""
        from reid_jax.footage.detectors import Detector, load

        detector = detector if isinstance(detector, Detector) else load(detector)
        found = detector.in_frame(self.frame) if self.frame else detector(np.asarray(self.image))
        return sorted(map(boxes.whole, found[found[:, 4] >= boxes.SURE, :4]))

    def crop(self, box: Sequence[float]) -> Image.Image:
        """Return the part within a left, top, width and height."""
        left, top, width, height = boxes.whole(boxes.clipped(np.array(box, float), self.image.size))
        if min(width, height) < boxes.SMALLEST or width * height < box[2] * box[3] / 2:
            raise UserError(
                f"The box {boxes.text(box)} is empty or mostly outside {self}, which is "
                "{}×{}. Give its left, top, width and height in pixels.".format(*self.image.size)
            )
        return self.image.crop((left, top, left + width, top + height))
