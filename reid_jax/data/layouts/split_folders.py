"""Market-1501, and DukeMTMC-reID, which copies its folders."""

import re

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.layouts.listing import parsed_images
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError, listed

FOLDERS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
NAME = re.compile(
    r"(?P<person>-1|\d+)_c(?P<camera>\d+)(s(?P<sequence>\d+)_(?P<frame>\d+)|_f(?P<duke_frame>\d+))?"
)
MARKET_FRAME_RATE = 25  # Assumed.
DUKE_FRAME_RATE = 60


def read(root: files.Path) -> Dataset | None:
    missing = [folder for folder in FOLDERS.values() if not (root / folder).is_dir()]
    if FOLDERS["train"] in missing and FOLDERS["gallery"] in missing:
        return None
    if missing:
        raise UserError(f"{root} looks like Market-1501, but lacks {listed(missing)}. Restore it.")
    names = [
        (split, name)
        for split, folder in FOLDERS.items()
        for name in parsed_images(root / folder, NAME, "0001_c1s1_000001_00.jpg")
    ]
    starts = _sequence_starts([name for _, name in names if name["frame"]])

    def time(name: re.Match) -> float:
        if name["frame"]:
            return (starts[_sequence(name)] + int(name["frame"])) / MARKET_FRAME_RATE
        return int(name["duke_frame"]) / DUKE_FRAME_RATE if name["duke_frame"] else float("nan")

    records = Records.of(
        Record(f"{FOLDERS[split]}/{n.string}", n["person"], str(int(n["camera"])), split, time(n))
        for split, n in names
    )
    is_duke = any(name["duke_frame"] for _, name in names)
    layout = "DukeMTMC-reID" if is_duke else "Market-1501"
    return Dataset(layout, Folder(str(root)), records, distractors=("0000",))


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
