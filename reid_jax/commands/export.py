"""Write a run's weights and a serialised function, for use elsewhere."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="a workdir, a manifest, or a torchreid checkpoint"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="an empty folder")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files
    from reid_jax.retrieval.export import export
    from reid_jax.retrieval.run import Run

    export(Run.load(args.run), files.absolute(args.out))
    print(f"Wrote the model to {args.out}")
