"""File names that start PERSON_cCAMERA, as in Market-1501, DukeMTMC-reID, CUHK03-NP and VeRi."""

import math
import re
from collections.abc import Sequence

NAME = re.compile(
    r"(?P<person>-0*1|\d+)_c(?P<camera>\d+)"
    r"(s(?P<sequence>\d+)_(?P<frame>\d+)|_f(?P<duke_frame>\d+))?"
)
EXAMPLE = "0001_c1s1_000001_00.jpg"
MARKET_FRAME_RATE = 25  # Assumed.
DUKE_FRAME_RATE = 60
# The frame of camera 5 at which each camera began to record, from DukeMTMC's toolkit.
DUKE_STARTS = dict(enumerate((5543, 3607, 27244, 31182, 1, 22402, 18968, 46766), 1))


def is_duke(names: Sequence[re.Match]) -> bool:
    return all(
        len(name["duke_frame"] or "") == 7 and int(name["camera"]) in DUKE_STARTS for name in names
    )


def times(names: Sequence[re.Match]) -> list[float]:
    """Return each name's time in seconds, or NaN if it holds no frame number."""
    starts = _sequence_starts([name for name in names if name["frame"]])
    camera_starts = DUKE_STARTS if is_duke(names) else {}

    def time(name: re.Match) -> float:
        if name["frame"]:
            return (starts[_sequence(name)] + int(name["frame"])) / MARKET_FRAME_RATE
        if name["duke_frame"]:
            start = camera_starts.get(int(name["camera"]), 1)
            return (start - 1 + int(name["duke_frame"])) / DUKE_FRAME_RATE
        return math.nan

    return list(map(time, names))


def _sequence(name: re.Match) -> tuple[int, int]:
    return int(name["camera"]), int(name["sequence"])


def _sequence_starts(names: list[re.Match]) -> dict[tuple[int, int], int]:
    """Lay each camera's sequences end to end, each as long as its largest frame number."""
    lengths: dict[tuple[int, int], int] = {}
    for name in names:
        sequence = _sequence(name)
        lengths[sequence] = max(lengths.get(sequence, 0), int(name["frame"]))
    return {
        (camera, number): sum(n for (c, s), n in lengths.items() if c == camera and s < number)
        for camera, number in lengths
    }
