"""Options that several verbs share."""

import argparse
import sys
from typing import Any

TIMES = "seconds, or a date like 2024-01-31T14:05+01:00, which is UTC if it has no zone"
MODELS = "a name from `reid-jax models`, a run, an export, a checkpoint or an .onnx file"
PUBLISHED_MODEL = "the default published one"
OWN_MODEL = f"the gallery's own, or else {PUBLISHED_MODEL}"
INT8 = "int8 is about three times as fast for a ResNet on a CPU"
NO_PICTURES = (
    "The gallery's pictures are not at hand. A feature file needs a `gallery_path` array, and "
    "--root if they have moved. A gallery folder has only those that were at hand when it was made."
)


def names(text: str) -> tuple[str, ...]:
    found = tuple(name.strip() for name in text.split(",") if name.strip())
    if not found:
        raise argparse.ArgumentTypeError("give one or more names, separated by commas")
    return found


class OnlyOnce(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: Any = None
    ) -> None:
        if getattr(args, self.dest) is not None:
            sys.exit(f"Error: {flag} is given twice. Join galleries with `reid-jax gallery add`.")
        setattr(args, self.dest, value)


def add_model(parser: argparse.ArgumentParser, default: str = OWN_MODEL) -> None:
    parser.add_argument("--model", metavar="MODEL", help=f"{MODELS} (default: {default})")
    add_imports(parser)


def add_detector(parser: argparse.ArgumentParser) -> None:
    kinds = "a YOLOX .onnx file, MOTChallenge boxes in a .txt file, or a function as MODULE:NAME"
    parser.add_argument("--detector", help=f"{kinds} (default: the gallery's own, or yolox_nano)")
    help = "the shorter side at which YOLOX sees a picture; raise it for small people"
    parser.add_argument("--detector-size", type=int, metavar="PIXELS", help=help)


def add_imports(parser: argparse.ArgumentParser) -> None:
    help = "a module or .py file that a model may take its components from; its code is run"
    parser.add_argument("--allow-import", action="append", metavar="MODULE", help=help)


def allow_imports(args: argparse.Namespace) -> None:
    """Import what `--allow-import` names, and any method of the user's own."""
    modules = vars(args).pop("allow_import", None) or ()
    methods = (getattr(args, "method", ""), *getattr(args, "methods", ()))
    if modules or any(methods):
        from reid_jax import components

        for module in modules:
            components.allow_import(module)
        for method in methods:
            components.allow_named(method)


def add_gallery(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    kinds = "a gallery folder, or a feature file (default: the run's own)"
    parser.add_argument("--gallery", action=OnlyOnce, help=kinds)
    parser.add_argument("--root", help="a feature file's images, if they have moved")
    parser.add_argument(
        "--method", default="", help="default: adaptive(_time), or unit_mean if large"
    )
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
