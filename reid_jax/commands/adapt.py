"""Train a model for your own cameras, on crops with no labels."""

import argparse

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a gallery, a CSV, or a folder with one for each camera")
    options.add_model(parser)
    add("--out", required=True, metavar="RUN", help="a workdir; the same command resumes in it")
    add("--steps", type=int, default=0, metavar="N", help="default: by the number of crops")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--skip-bad-images", action="store_true", help="drop and count them")


def execute(args: argparse.Namespace) -> None:
    from reid_jax.runner import adapt

    adapt(**vars(args))
