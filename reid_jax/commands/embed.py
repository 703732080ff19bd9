"""Write the features of a data set, or of any folder of crops."""

import argparse

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_images(parser)
    options.add_model(parser, options.PUBLISHED_MODEL)
    parser.add_argument("--out", required=True, metavar="FEATURES", help="an .npz file")
    parser.add_argument("--as-gallery", action="store_true", help="make every crop searchable")
    choices, help = ("float32", "bfloat16", "int8"), f"default: float32; {options.INT8}"
    parser.add_argument("--precision", choices=choices, default="float32", help=help)


def execute(args: argparse.Namespace) -> None:
    from reid_jax import devices, outputs
    from reid_jax.data.layouts import load_dataset
    from reid_jax.retrieval.feature_files import write_features
    from reid_jax.retrieval.run import Run

    dataset = load_dataset(args.root, allow_unlabelled=True)
    outputs.check(args.out, outputs.FEATURES, args.root, args.model)  # Before any download.
    run = Run.load(args.model)
    outputs.check(args.out, outputs.FEATURES, *run.stages.values())
    devices.cache_compiled_code()
    dataset = dataset.as_gallery() if args.as_gallery else dataset
    features, dataset = write_features(run, dataset, args.out, args.precision, args.skip_bad_images)
    counts = ", ".join(f"{len(crops):,} {split}" for split, crops in features.splits.items())
    print(*dataset.notes, f"Wrote the features of {counts} images to {args.out}", sep="\n")
    if len(features.splits) > 1:
        print("A search looks in the gallery alone. To search every crop, add --as-gallery.")
