"""Write a model for use elsewhere: as ONNX, or as weights and a serialised JAX function."""

import argparse

from reid_jax.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODELS)
    parser.add_argument("--format", choices=("jax", "onnx"), default="jax", help="default: jax")
    parser.add_argument("--int8", metavar="CROPS", help="round to int8, calibrated on these crops")
    parser.add_argument("--out", required=True, metavar="DIR", help="an empty folder")
    options.add_imports(parser)


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.data.layouts import read_dataset
    from reid_jax.errors import UserError
    from reid_jax.retrieval.export import export_jax, export_onnx
    from reid_jax.retrieval.run import Run

    if args.int8 and args.format != "onnx":
        raise UserError("--int8 applies to ONNX alone. Add --format onnx.")
    run = Run.load(args.model)
    if args.int8:
        crops = read_dataset(args.int8, allow_unlabelled=True)
        run = run.calibrated(crops.file, len(crops))
    (export_onnx if args.format == "onnx" else export_jax)(run, files.absolute(args.out))
    print(f"Wrote the model to {args.out}")
