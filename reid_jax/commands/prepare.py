"""Write a data set as TFDS shards, for clusters and object stores."""

import argparse
import math

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_images(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="an empty folder")
    parser.add_argument(
        "--size",
        nargs=2,
        type=int,
        default=(),
        metavar=("HEIGHT", "WIDTH"),
        help="of the decoded pixels (default: the crops' own if smaller, or else 256 128)",
    )
    parser.add_argument("--resize", default="bilinear", help="or bicubic, as `backbone.resize`")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.data import images
    from reid_jax.data.layouts import load_dataset, prepared
    from reid_jax.errors import UserError, check_choice

    check_choice("--resize", args.resize, images.FILTERS)
    if args.size and not (min(args.size) > 0 and math.prod(args.size) <= images.MAX_PIXELS):
        raise UserError(f"--size is {args.size}. Give a height and a width, such as 256 128.")
    dataset = load_dataset(args.root).checked(args.skip_bad_images)
    prepared.write(dataset, files.absolute(args.out), tuple(args.size), args.resize)
    print(*dataset.notes, f"Wrote {len(dataset):,} images to {args.out}", sep="\n")
