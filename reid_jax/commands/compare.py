"""Put runs in one table: the settings that differ, and the mean over seeds."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help="a workdir, a folder of results, or a results.json")
    add("--against", default="", metavar="RUN", help="or a row's number (default: the first row)")
    add(
        "--method",
        dest="row",
        default="",
        metavar="METHOD",
        help="default: gru_mloss, mean or single, if every run has it",
    )
    add("--format", choices=("table", "csv", "latex"), default="table")


def execute(args: argparse.Namespace) -> None:
    from reid_jax.experiments.compare import compare

    print(getattr(compare(args.runs, args.against, args.row), args.format)(), end="")
