"""Train and evaluate a config, as `python -m reid_jax.main` does."""

import argparse
import dataclasses
import importlib.util
import json
import os

CONFIGS = ("cmc", "fsp", "vsp", "adapt", "studies", "operator_loop", "hierarchical")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="NAME[:recipe]", help=f"{', '.join(CONFIGS)}, or a file")
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change any setting with a flag such as --config.data.root=DIR."
    parser.add_argument("--workdir", default="", help="default: runs/RECIPE")
    parser.add_argument("--eval_only", action="store_true", help="never train")
    parser.add_argument("--profile", action="store_true", help="write a JAX trace of training")
    parser.add_argument("--show_config", action="store_true", help="print the settings and stop")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import hosts

    with hosts.failing_together():
        _execute(args)


def _execute(args: argparse.Namespace) -> None:
    from reid_jax.experiments.overrides import flagged, load_config
    from reid_jax.runner import run

    path, _, recipe = args.config.partition(":")
    if path in CONFIGS and (spec := importlib.util.find_spec(f"reid_jax.configs.{path}")):
        path = str(spec.origin)
    config = load_config(path, recipe, args.overrides + ["--config.train.profile"] * args.profile)
    if args.show_config:
        print(json.dumps(dataclasses.asdict(config), indent=2))
    else:
        name = os.path.splitext(os.path.basename(path))[0]
        run(config, name, args.workdir, args.eval_only, flagged(args.overrides))
