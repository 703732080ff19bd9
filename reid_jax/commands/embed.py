"""Write the features of a data set, or of any folder of crops."""

import argparse
import contextlib

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_images(parser)
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FEATURES", help="an .npz file")
    parser.add_argument("--as-gallery", action="store_true", help="make every crop searchable")
    choices = ("float32", "bfloat16")
    parser.add_argument("--precision", choices=choices, default="float32", help="default: float32")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import devices, outputs
    from reid_jax.data.layouts import load_dataset
    from reid_jax.errors import UserError
    from reid_jax.features import FeatureSet
    from reid_jax.retrieval.embedder import Embedder
    from reid_jax.retrieval.log import log_beside
    from reid_jax.retrieval.run import Run

    run = Run.load(args.model)
    outputs.check(args.out, outputs.FEATURES, args.root, args.model, *run.stages.values())
    devices.cache_compiled_code()
    embedder = Embedder(run.backbone, args.precision)
    dataset = load_dataset(args.root, allow_unlabelled=True).checked(args.skip_bad_images)
    features = embedder.embed_dataset(dataset.as_gallery() if args.as_gallery else dataset)
    with contextlib.suppress(UserError):  # A log of version 1 can be read only with its own file.
        log_beside(FeatureSet.load(args.out))
    features.save(args.out)
    counts = ", ".join(f"{len(crops):,} {split}" for split, crops in features.splits.items())
    print(*dataset.notes, f"Wrote the features of {counts} images to {args.out}", sep="\n")
    if len(features.splits) > 1:
        print("A search looks in the gallery alone. To search every crop, add --as-gallery.")
