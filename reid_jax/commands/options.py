"""Options that several verbs share."""

import argparse


def names(text: str) -> tuple[str, ...]:
    found = tuple(name.strip() for name in text.split(",") if name.strip())
    if not found:
        raise argparse.ArgumentTypeError("give one or more names, separated by commas")
    return found


def add_model(parser: argparse.ArgumentParser) -> None:
    kinds = "a workdir, a manifest, an export, or a torchreid checkpoint"
    parser.add_argument("--model", required=True, metavar="RUN", help=kinds)


def add_gallery(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--gallery", metavar="FEATURES", help="default: the run's own")
    parser.add_argument("--root", help="the gallery's images, if they have moved")
    parser.add_argument("--method", default="", help="default: adaptive, or unit_mean if large")
    parser.add_argument(
        "--false-match-rate",
        type=float,
        default=0.05,
        metavar="SHARE",
        help="of searches for an absent person that may return a match (default: %(default)s)",
    )


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a folder, or a CSV")
    parser.add_argument("--skip-bad-images", action="store_true", help="drop and count them")
