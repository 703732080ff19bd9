"""List the published models that --model and --detector take by name."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--download", metavar="NAME", help="fetch one now, and print its path")


def execute(args: argparse.Namespace) -> None:
    from reid_jax.errors import check_choice
    from reid_jax.models import published

    models = published.PUBLISHED | published.DETECTORS
    defaults = {published.DEFAULT: " (the default)", published.DETECTOR: " (the default detector)"}
    if args.download:
        check_choice("model", args.download, models)
        print(published.fetch(args.download))
        return
    for name, model in models.items():
        facts = {
            "size": f"{model.megabytes} MB" + ", downloaded" * published.path_of(name).exists(),
            "from": f"{model.repository} on {model.host}, revision {model.revision[:8]}",
            "trained on": model.trained_on,
            "licence": model.licence,
            "published": model.figures,
            "reproduced": model.reproduced or "no: we have not run this file",
        }
        print(name + defaults.get(name, ""))
        print(*(f"  {label:<12}{fact}" for label, fact in facts.items()), "", sep="\n")
    print("Other checkpoints, and ONNX networks, load as files: --model FILE.")
