"""Boxes are float [..., 4]: left, top, width and height, in the pixels that a player shows."""

import contextlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from reid_jax.data import images
from reid_jax.errors import UserError

SURE = 0.5  # The score at which a box counts as a person.
SMALLEST = 4  # Pixels across a box.
LONGEST_SIDE = 384  # Of a crop's picture. No model takes more.


def overlaps(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the area that each of some boxes shares with each of some others."""
    a, b = ones[:, None], others[None]
    low, high = np.maximum(a[..., :2], b[..., :2]), np.minimum(_far(a), _far(b))
    return np.maximum(high - low, 0).prod(-1)


def iou(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return [ones, others]: each pair's intersection over its union."""
    shared = overlaps(ones, others)
    return shared / np.maximum(areas(ones)[:, None] + areas(others) - shared, 1e-9)


def areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2] * boxes[..., 3]


def centres(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., :2] + boxes[..., 2:] / 2


def clipped(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the part of each box that is in a picture of some width and height."""
    low, high = np.clip(boxes[..., :2], 0, size), np.clip(_far(boxes), 0, size)
    return np.concatenate([low, high - low], axis=-1)


def suppressed(boxes: np.ndarray, scores: np.ndarray, most_iou: float) -> np.ndarray:
    """Return the rows that non-maximum suppression keeps, best first."""
    kept, rest = [], np.argsort(-scores, kind="stable")
    while len(rest):
        kept.append(rest[0])
        rest = rest[1:][iou(boxes[rest[:1]], boxes[rest[1:]])[0] <= most_iou]
    return np.array(kept, int)


def picture(image: np.ndarray, box: np.ndarray) -> bytes:
    """Return a box's crop as a gallery keeps it."""
    left, top, width, height = whole(box)
    crop = Image.fromarray(image[top : top + height, left : left + width])
    crop.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BILINEAR)
    return images.encode(crop)


def whole(box: np.ndarray) -> tuple[int, ...]:
    """Return a box in whole pixels."""
    near, far = box[:2].round(), _far(box).round()
    return tuple(np.r_[near, far - near].astype(int).tolist())


def text(box: Iterable[float]) -> str:
    return ",".join(f"{side:g}" for side in box)


def typed(text: str) -> tuple[float, ...]:
    """Read a box as a user gives it."""
    with contextlib.suppress(ValueError):
        box = tuple(map(float, text.replace(",", " ").split()))
        if len(box) == 4 and np.isfinite(box).all():
            return box
    raise UserError(f"{text!r} is no box: give the left, top, width and height, like 120,40,32,90")


def _far(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., :2] + boxes[..., 2:]
