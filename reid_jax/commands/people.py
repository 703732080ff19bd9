"""The `people` action of `gallery`."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from reid_jax.commands.cells import as_text
from reid_jax.errors import UserError

if TYPE_CHECKING:
    from reid_jax.retrieval.sightings import Sighting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("csv", "json"), default="csv")
    parser.add_argument("--tracks", action="store_true", help="a row for each track, not each crop")
    parser.add_argument("--track", metavar="TRACK", help="only the person of this track")


def show(people: Sequence[Sequence[Sighting]], args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.labels import label
    from reid_jax.progress import note

    note(f"Found {len(people):,} people in {sum(map(len, people)):,} crops.")
    if args.track is not None:
        people = [own for own in people if label(args.track) in (each.track for each in own)]
        if not people:
            raise UserError(f"There is no track {args.track}. `reid-jax gallery list` shows them.")
        if len(people) > 1:
            note(
                f"{len(people)} people have a track {args.track}, in different cameras or sources."
            )
    rows = [_by_track(own) if args.tracks else [each._asdict() for each in own] for own in people]
    if args.format == "json":
        found = [{"person": own[0]["person"], "sightings": own} for own in rows]
        print(json.dumps(found, indent=1, ensure_ascii=False))
        return
    cells = [list(as_text(row).values()) for own in rows for row in own]
    print(files.csv_text([list(rows[0][0]), *cells]), end="")


def _by_track(sightings: Sequence[Sighting]) -> list[dict[str, Any]]:
    """Return each track's first crop, with the track's own times and its number of crops."""
    tracks: dict[object, dict[str, Any]] = {}
    for crop in sightings:
        key = (crop.source, crop.camera, crop.track) if crop.track else crop.row
        row = crop._asdict()
        row |= {"time": row.pop("first"), "until": row.pop("last"), "crops": 0}
        tracks.setdefault(key, row)["crops"] += 1
    return list(tracks.values())
