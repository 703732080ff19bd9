"""Turn fixed-camera video into silhouettes, masks and a CSV."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    each = "one for each camera, the gallery's first: a video, or a folder of them named by person"
    parser.add_argument("videos", metavar="VIDEO", nargs="+", help=each)
    parser.add_argument("--out", required=True, metavar="DIR", help="an empty folder")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.papers.siamese_cascade.extract import extract

    records, notes = extract(args.videos, files.absolute(args.out))
    walkers = len(set(zip(records.camera, records.track)))
    wrote = f"Wrote {len(records):,} silhouettes in {walkers:,} tracks to {args.out}"
    print(*notes, wrote, sep="\n")
