"""Keep a gallery in a folder: add videos or crops, list them, find people, erase or embed again."""

import argparse
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from reid_jax.commands import options, people
from reid_jax.commands.cells import as_text
from reid_jax.errors import UserError, listed

if TYPE_CHECKING:
    from reid_jax.retrieval.store import StoredGallery
    from reid_jax.retrieval.store.adding import Added

COLUMNS = (
    "id",
    "camera",
    "time",
    "track",
    "path",
    "person",
    "source",
    "frame",
    "box",
    "first",
    "last",
)
PRECISIONS = ("float32", "int8")
ADDING = (
    "model",
    "precision",
    "as_gallery",
    "skip_bad_images",
    "camera",
    "start",
    "detector",
    "detector_size",
)
SELECTORS = ("camera", "source", "track", "id")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(function: Callable[..., None]) -> argparse.ArgumentParser:
        name, summary = function.__name__.removeprefix("_"), function.__doc__
        own = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.add_argument("folder", metavar="DIR", help="the gallery's folder")
        own.set_defaults(action=function)
        return own

    add = action(_add)
    add.add_argument(
        "sources", metavar="SOURCE", nargs="+", help="a video, a folder, a CSV or a feature file"
    )
    options.add_model(add)
    add.add_argument(
        "--precision", choices=PRECISIONS, help=f"of a new gallery of crops; {options.INT8}"
    )
    add.add_argument("--as-gallery", action="store_true", help="make every crop searchable")
    add.add_argument("--skip-bad-images", action="store_true", help="drop and count them")
    add.add_argument("--camera", help="of the videos (default: each one's name, or its folder's)")
    add.add_argument("--start", metavar="TIME", help=f"of the videos; {options.TIMES}")
    options.add_detector(add)

    listing = action(_list)
    listing.add_argument("--format", choices=("csv", "json", "mot"), default="csv")
    listing.add_argument("--source", help="only this one; for mot, the video")
    listing.add_argument("--camera", help="only this one")
    listing.add_argument("--train", action="store_true", help="the training people's crops")

    remove = action(_remove)
    remove.add_argument("--before", metavar="TIME", help=options.TIMES)
    for name in SELECTORS:
        remove.add_argument(f"--{name}", action="extend", nargs="+", default=[])

    embed = action(_embed)
    options.add_model(embed, "the gallery's own")
    embed.add_argument("--precision", choices=PRECISIONS, help=f"default: its own; {options.INT8}")
    people.add_arguments(action(_people))


def execute(args: argparse.Namespace) -> None:
    from reid_jax.retrieval.store import StoredGallery

    args.action(StoredGallery(args.folder), args)


def _add(gallery: StoredGallery, args: argparse.Namespace) -> None:
    """Make or extend a gallery."""
    flags = {name: getattr(args, name) for name in ADDING}
    added = gallery.add(*args.sources, **flags, report=_report)
    if faults := [each.source for each in added if each.fault]:
        rest = " The rest are stored." * (len(faults) < len(added))
        raise UserError(f"Could not add {listed(faults)}.{rest}")


def _report(added: Added) -> None:
    from reid_jax.progress import note

    if added.fault:
        note(added.fault)
        return
    tracks = f" of {added.tracks:,} tracks" if added.tracks else ""
    train = f", and {added.train:,} of training people" * bool(added.train)
    known = f" {added.already_there:,} were already there." * bool(added.already_there)
    camera = f", as camera {added.camera}" * bool(added.camera)
    summary = f"Added {added.gallery:,} crops{tracks}{train} from {added.source}{camera}.{known}"
    print(*added.notes, summary, sep="\n", flush=True)


def _list(gallery: StoredGallery, args: argparse.Namespace) -> None:
    """Print a gallery's crops, or every box of one video."""
    from reid_jax import files

    if args.format == "mot":
        if args.train:
            raise UserError("Training people have no boxes. Leave --train out.")
        print(gallery.mot(source=args.source, camera=args.camera), end="")
        return
    entries = gallery.list(args.train, source=args.source, camera=args.camera)
    rows = [{name: getattr(entry, name) for name in COLUMNS} for entry in entries]
    rows = [row | {"box": json.loads(f"[{row['box']}]") if row["box"] else None} for row in rows]
    if args.format == "json":
        print(json.dumps(rows, indent=1, ensure_ascii=False))
    else:
        print(files.csv_text([COLUMNS, *(list(as_text(row).values()) for row in rows)]), end="")


def _remove(gallery: StoredGallery, args: argparse.Namespace) -> None:
    """Erase the crops that meet every condition given."""
    count = gallery.remove(before=args.before, **{name: getattr(args, name) for name in SELECTORS})
    print(f"Erased {count:,} crops.")


def _embed(gallery: StoredGallery, args: argparse.Namespace) -> None:
    """Embed every crop again with another model or precision. Ids and the console's log stay."""
    print(f"Embedded {gallery.embed(args.model, args.precision):,} crops.")


def _people(gallery: StoredGallery, args: argparse.Namespace) -> None:
    """Group the crops into people, and print their sightings. DIR may also be a feature file."""
    from reid_jax.features import FeatureSet
    from reid_jax.retrieval.sightings import sightings_in_file

    if gallery.folder.is_file():
        people.show(sightings_in_file(FeatureSet.load(args.folder)), args)
    else:
        people.show(gallery.people(), args)
