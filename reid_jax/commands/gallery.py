"""Keep a gallery in a folder: add crops, list them, find people, erase or embed again."""

import argparse
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from reid_jax.commands import options, people

if TYPE_CHECKING:
    from reid_jax.retrieval.store import StoredGallery

COLUMNS = ("id", "camera", "time", "track", "path", "person", "source")
PRECISIONS = ("float32", "int8")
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
        "sources", metavar="SOURCE", nargs="+", help="a folder, a CSV or a feature file"
    )
    options.add_model(add)
    add.add_argument("--precision", choices=PRECISIONS, help=f"of a new gallery; {options.INT8}")
    add.add_argument("--as-gallery", action="store_true", help="make every crop searchable")
    add.add_argument("--skip-bad-images", action="store_true", help="drop and count them")

    listing = action(_list)
    listing.add_argument("--format", choices=("csv", "json"), default="csv")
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


def _add(gallery: "StoredGallery", args: argparse.Namespace) -> None:
    """Make or extend a gallery."""
    flags = {"as_gallery": args.as_gallery, "skip_bad_images": args.skip_bad_images}
    for added in gallery.add(*args.sources, model=args.model, precision=args.precision, **flags):
        train = f", and {added.train:,} of training people" * bool(added.train)
        known = f" {added.already_there:,} were already there." * bool(added.already_there)
        print(
            *added.notes,
            f"Added {added.gallery:,} crops{train} from {added.source}.{known}",
            sep="\n",
        )


def _list(gallery: "StoredGallery", args: argparse.Namespace) -> None:
    """Print a gallery's crops."""
    from reid_jax import files, times

    rows = [{name: getattr(entry, name) for name in COLUMNS} for entry in gallery.list(args.train)]
    if args.format == "json":
        print(json.dumps(rows, indent=1, ensure_ascii=False))
    else:
        cells = (list((row | {"time": times.shown(row["time"])}).values()) for row in rows)
        print(files.csv_text([COLUMNS, *cells]), end="")


def _remove(gallery: "StoredGallery", args: argparse.Namespace) -> None:
    """Erase the crops that meet every condition given."""
    count = gallery.remove(before=args.before, **{name: getattr(args, name) for name in SELECTORS})
    print(f"Erased {count:,} crops.")


def _embed(gallery: "StoredGallery", args: argparse.Namespace) -> None:
    """Embed every crop again with another model or precision. Ids and the console's log stay."""
    print(f"Embedded {gallery.embed(args.model, args.precision):,} crops.")


def _people(gallery: "StoredGallery", args: argparse.Namespace) -> None:
    """Group the crops into people, and print their sightings. DIR may also be a feature file."""
    from reid_jax.features import FeatureSet
    from reid_jax.retrieval.sightings import sightings_in_file

    if gallery.folder.is_file():
        people.show(sightings_in_file(FeatureSet.load(args.folder)), args)
    else:
        people.show(gallery.people(), args)
