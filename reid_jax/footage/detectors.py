"""What finds people in a picture: YOLOX, a user's function, or boxes that a file gives."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from reid_jax import components, files
from reid_jax.errors import UserError
from reid_jax.footage import boxes, mot
from reid_jax.footage.video import Frame
from reid_jax.models import published

Function = Callable[[np.ndarray], Any]  # From uint8 RGB to each person's box and score.
Named = Function | files.PathLike

DUPLICATE = 0.9  # Boxes with a greater intersection over union are one.
MOST_PEOPLE = 500  # In one frame. The tracker weighs every pair.


class Detector:
    """Gives [people, 5]: each box, cut to the picture, and its score from 0 to 1."""

    def __init__(
        self, function: Function, name: str, graph: bytes = b"", size: int | None = None
    ) -> None:
        """`graph` and `size` are YOLOX's, which alone is known to be safe in several threads."""
        self.function, self.name, self.graph, self.size = function, name, graph, size
        self.identity = files.digest(graph, size) if graph else name.rpartition(":")[2]

    def __call__(self, image: np.ndarray) -> np.ndarray:
        found = self.function(image)
        try:
            rows = np.array(found if np.size(found) else np.zeros((0, 5)), float, ndmin=2)
        except TypeError, ValueError:
            rows = np.zeros(0)
        is_table = rows.ndim == 2 and rows.shape[1] in (4, 5) and np.isfinite(rows).all()
        if not is_table or (len(rows) and (0 < rows[:, :4].max() < 2 or (rows[:, 4:] > 1).any())):
            raise UserError(
                f"The detector {self.name} gave {str(found)[:80]}. It must give a row of left, "
                "top, width and height in pixels, and a score from 0 to 1, for each person."
            )
        self._check_count(rows)
        return _inside(rows, (image.shape[1], image.shape[0]))

    def in_frame(self, frame: Frame) -> np.ndarray:
        return self(frame.image)

    def notes(self, frames: int, crops: int) -> list[str]:
        """Say what is amiss, once a video of that many frames has given that many crops."""
        nobody = f"Nobody was followed for half a second, at a score of {boxes.SURE}."
        small = " If people are small in it, raise --detector-size." * bool(self.graph)
        return [] if crops else [nobody + small]

    def _check_count(self, rows: np.ndarray) -> None:
        if len(rows) > MOST_PEOPLE:
            raise UserError(
                f"{self.name} gives {len(rows):,} boxes in one picture, and the limit is "
                f"{MOST_PEOPLE}. Suppress overlapping boxes, and drop the weakest."
            )


class GivenBoxes(Detector):
    """One video's boxes, from a MOTChallenge file."""

    def __init__(self, path: files.Path) -> None:
        super().__init__(self._refuse, str(path))
        self.by_frame, self.identity = mot.read(path), files.digest(files.read(path))
        self._check_count(max(self.by_frame.values(), key=len))

    def in_frame(self, frame: Frame) -> np.ndarray:
        return _inside(self.by_frame.get(frame.number, np.zeros((0, 5))), frame.shown_size)

    def notes(self, frames: int, crops: int) -> list[str]:
        past = f"{self.name} runs to frame {max(self.by_frame) + 1:,}, and the video to {frames:,}."
        high = f"{self.name} has scores over 1, which count as 1. Drop its weak boxes yourself."
        is_high = any(rows[:, 4].max() > 1 for rows in self.by_frame.values())
        return [
            *super().notes(frames, crops),
            *[past] * (max(self.by_frame) >= frames),
            *[high] * is_high,
        ]

    def _refuse(self, image: np.ndarray) -> None:
        raise UserError(f"{self.name} holds a video's boxes. For a photo, give --box.")


def load(named: Named | None = None, size: int | None = None) -> Detector:
    """Load a published detector, a YOLOX file, a file of boxes, or a function or its MODULE:NAME.

    `size` is the shorter side at which YOLOX sees a picture.
    """
    name = published.DETECTOR if named is None else named
    if not callable(name) and (name in published.DETECTORS or str(name).lower().endswith(".onnx")):
        from reid_jax.footage.yolox import Yolox  # ONNX Runtime is slow to import.

        graph = files.read(
            published.fetch(str(name)) if name in published.DETECTORS else _file(name)
        )
        return Detector(Yolox(graph, str(name), size), str(name), graph, size)
    if size is not None:
        raise UserError("--detector-size applies to YOLOX alone. Leave it out.")
    if callable(name):
        return Detector(name, getattr(name, "__name__", repr(name)))
    if mot.is_box_file(text := os.fspath(name)):
        return GivenBoxes(_file(text))
    if ":" not in text:
        raise UserError(
            f"Unknown detector {text!r}. Give {', '.join(published.DETECTORS)}, a YOLOX .onnx "
            "file, MOTChallenge boxes in a .txt file, or a function as MODULE:NAME."
        )
    module, _, function = text.partition(":")
    module = components.allow_import(module).__name__
    part = components.find("detector", f"{module}:{function}", {})
    return Detector(part.made() if part.is_class else part, text)


def _file(name: files.PathLike) -> files.Path:
    if not (path := files.absolute(name)).exists():
        raise UserError(f"{name} does not exist. Correct the detector's path.")
    return path


def _inside(rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    box = boxes.clipped(rows[:, :4], size)
    score = rows[:, 4].clip(0, 1) if rows.shape[1] == 5 else np.ones(len(rows))
    rows = np.column_stack([box, score])[(box[:, 2:] >= boxes.SMALLEST).all(1) & (score > 0)]
    return rows[boxes.suppressed(rows[:, :4].round(), rows[:, 4], DUPLICATE)]
