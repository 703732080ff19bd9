"""MOTChallenge text: frame from 1, identity, left, top, width, height and score on each line."""

import collections
from collections.abc import Iterable

import numpy as np

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.footage.tracklets import BOX, FRAME, SCORE

FORM = "frame,id,left,top,width,height,score"
MEND = "Put commas between its numbers, and use decimal points."


def is_box_file(name: object) -> bool:
    return str(name).lower().endswith((".txt", ".csv"))


def read(path: files.Path) -> dict[int, np.ndarray]:
    """Return [people, 5] boxes and scores for each frame, counted from 0, that has any."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Correct the path of the boxes.")
    try:
        lines = files.read(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it so, as lines of {FORM}.") from error
    by_frame = collections.defaultdict(list)
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()) or line.lower().startswith(("#", "frame")):
            continue
        try:
            frame, _, left, top, width, height, *rest = map(
                float, line.strip(",").split("," if "," in line else None)
            )
            score = rest[0] if rest and rest[0] != -1 else 1.0
            if not np.isfinite([frame, left, top, width, height, score]).all() or frame % 1:
                raise ValueError
        except ValueError:
            raise UserError(f"{path} line {number} is not {FORM}. {MEND}") from None
        if frame < 1:
            raise UserError(f"{path} line {number} has frame {frame:g}. Count frames from 1.")
        by_frame[int(frame) - 1].append((left, top, width, height, score))
    if not by_frame:
        raise UserError(f"{path} holds no boxes. Give lines of {FORM}.")
    return {frame: np.array(rows) for frame, rows in by_frame.items()}


def text(tracks: Iterable[tuple[int, np.ndarray]]) -> str:
    """Return the lines of some numbered tracks' rows, by frame."""
    lines = sorted(
        (int(row[FRAME]) + 1, number, *row[BOX], row[SCORE])
        for number, rows in tracks
        for row in rows.tolist()
    )
    return "".join(
        "{},{},{:.2f},{:.2f},{:.2f},{:.2f},{:.3f},-1,-1,-1\n".format(*each) for each in lines
    )
