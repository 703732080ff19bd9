"""Rank a gallery for a person in some crops, a photo or a video."""

import argparse
import functools
import json
from typing import TYPE_CHECKING, Any

from reid_jax.commands import options
from reid_jax.commands.cells import as_text

if TYPE_CHECKING:
    from PIL.Image import Image

    from reid_jax.retrieval.gallery import Gallery
    from reid_jax.retrieval.search import Hit

IN_A_TABLE = (
    "rank",
    "person",
    "camera",
    "first",
    "last",
    "distance",
    "match",
    "track",
    "path",
    "frame",
    "box",
)
WORDS: dict[object, str] = {None: "", True: "yes", False: "no"}
VERDICTS = {
    None: 'No verdict: "no match" needs ten labelled `train` people from this site.',
    True: "A match is a lead, not an identification.",
    False: "No match: nothing is near enough to stand out from strangers.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGE", nargs="+", help="a crop, a photo or a video; several are fused")
    add("--at", metavar="TIME", help="how far into the video: seconds, or like 1:05")
    add("--box", type=_box, metavar="LEFT,TOP,WIDTH,HEIGHT", help="the person, in pixels")
    options.add_detector(parser)
    options.add_gallery(parser)
    add("--camera", help="search only this one")
    add("--exclude-camera", action="append", default=[], metavar="CAMERA", help="leave one out")
    add("--after", metavar="TIME", help=f"keep to crops from then on; {options.TIMES}")
    add("--before", metavar="TIME", help="keep to crops before then")
    add("--query-camera", metavar="CAMERA", help="where the images were taken, for adaptive_time")
    add("--query-time", metavar="TIME", help="and when")
    add("--top", type=int, default=10, help="default: %(default)s")
    add("--format", choices=("table", "json", "csv"), default="table")
    add("--strip", metavar="PNG", help="also write the matches as a picture")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import devices, outputs
    from reid_jax.progress import note
    from reid_jax.retrieval.answers import answer
    from reid_jax.retrieval.queries import Choice, query_of
    from reid_jax.retrieval.search import Search
    from reid_jax.retrieval.site import open_site

    outputs.check(args.strip, outputs.STRIP, args.gallery, *args.images)
    devices.cache_compiled_code()
    site = open_site(args.model, args.gallery, args.root, args.false_match_rate)
    detector = functools.cache(lambda: site.detector(args.detector, args.detector_size))
    choice = Choice(detector, bool(args.detector), args.at, args.box)
    query, pictures = query_of(site, args.images, choice, args.query_camera)
    search = Search(
        site.gallery,
        query,
        args.method,
        query_camera=args.query_camera,
        query_time=args.query_time,
        after=args.after,
        before=args.before,
        exclude_cameras=args.exclude_camera,
    )
    hits = search.rank(args.camera, args.top)
    found = answer(search, args.camera, hits)
    if args.strip:
        _write_strip(args.strip, pictures, site.gallery, hits)
    for message in found["notes"]:
        note(message)
    _print(args.format, found, site.gallery)


def _box(text: str) -> tuple[float, ...]:
    from reid_jax.errors import UserError
    from reid_jax.footage import boxes

    try:
        return boxes.typed(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _write_strip(path: str, queries: list[Image], gallery: Gallery, hits: list[Hit]) -> None:
    from reid_jax import files
    from reid_jax.data import images
    from reid_jax.errors import UserError
    from reid_jax.report.strips import picture_strip

    pictures = [gallery.picture(hit.row) for hit in hits]
    if None in pictures:
        raise UserError(options.NO_PICTURES)
    found = [images.decode(data or b"", hit.path) for data, hit in zip(pictures, hits)]
    strip = picture_strip(queries, found)
    files.write(path, images.signed_png(strip))


def _print(format: str, found: dict[str, Any], gallery: Gallery) -> None:
    from reid_jax import files
    from reid_jax.report.sections import Table
    from reid_jax.retrieval.answers import hit_columns

    if format == "json":
        print(json.dumps(found, indent=1, ensure_ascii=False))
        return
    has_tracks, columns = gallery.crops.track is not None, hit_columns(gallery)
    rows = list(map(as_text, found["hits"]))
    if format == "csv":
        print(files.csv_text([columns, *(list(row.values()) for row in rows)]), end="")
        return
    words = [
        row | {"distance": f"{row['distance']:.4f}", "match": WORDS[row["match"]]} for row in rows
    ]
    if has_tracks:
        columns = tuple(name for name in IN_A_TABLE if not words or any(row[name] for row in words))
    body = [[row[name] or "" for name in columns] for row in words]
    title = f"Nearest {'sightings' if has_tracks else 'crops'}, by {found['method']}"
    verdict = VERDICTS[found["match"]] if rows else "No crop is left in those cameras and times."
    print(Table(title, columns, body, verdict))
