"""Show a data set's layout, counts and faults, and which protocols it allows."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a folder, or a CSV")
    parser.add_argument("--labels-only", action="store_true", help="do not open the images")


def execute(args: argparse.Namespace) -> None:
    from reid_jax.data.layouts import load_dataset
    from reid_jax.report.inspection import describe

    dataset = load_dataset(args.root, allow_unlabelled=True)
    print(describe(dataset), flush=True)
    if not args.labels_only:
        print(f"\nAll {len(dataset.checked(skip_bad_images=False)):,} images decode.")
