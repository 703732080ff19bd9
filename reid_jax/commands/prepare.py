"""Write a data set as TFDS shards, for clusters and object stores."""

import argparse

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_images(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="an empty folder")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.data.layouts import load_dataset, prepared

    dataset = load_dataset(args.root).checked(args.skip_bad_images)
    prepared.write(dataset, files.absolute(args.out))
    print(*dataset.notes, f"Wrote {len(dataset):,} images to {args.out}", sep="\n")
