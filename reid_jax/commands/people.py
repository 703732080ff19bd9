"""The `people` action of `gallery`."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reid_jax.retrieval.sightings import Sighting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("csv", "json"), default="csv")
    parser.add_argument("--tracks", action="store_true", help="a row for each track, not each crop")


def show(people: Sequence[Sequence["Sighting"]], args: argparse.Namespace) -> None:
    from reid_jax import files, times
    from reid_jax.progress import note

    rows = [_by_track(own) if args.tracks else [each._asdict() for each in own] for own in people]
    note(f"Found {len(people):,} people in {sum(map(len, people)):,} crops.")
    if args.format == "json":
        found = [{"person": own[0]["person"], "sightings": own} for own in rows]
        print(json.dumps(found, indent=1, ensure_ascii=False))
        return
    cells = [
        [times.shown(value) if name in ("time", "until") else value for name, value in row.items()]
        for own in rows
        for row in own
    ]
    print(files.csv_text([list(rows[0][0]), *cells]), end="")


def _by_track(sightings: Sequence["Sighting"]) -> list[dict[str, Any]]:
    """Return each track's first crop, with the time of its last and the number of them."""
    tracks: dict[object, dict[str, Any]] = {}
    for crop in sightings:
        key = (crop.source, crop.camera, crop.track) if crop.track else crop.row
        track = tracks.setdefault(key, crop._asdict() | {"until": crop.time, "crops": 0})
        track["until"] = track["until"] if crop.time is None else crop.time
        track["crops"] += 1
    return list(tracks.values())
