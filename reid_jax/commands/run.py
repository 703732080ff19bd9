"""Train and evaluate a config, as `python -m reid_jax.main` does."""

import argparse
import dataclasses
import json
import os

from reid_jax.commands import options
from reid_jax.errors import UserError

CONFIGS = ("cmc", "fsp", "vsp", "adapt", "studies", "operator_loop", "hierarchical")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = f"{', '.join(CONFIGS)}, or a .py or .toml file"
    parser.add_argument("config", metavar="NAME[:recipe]", help=help)
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change any setting with a flag such as --config.data.root=DIR."
    parser.add_argument("--workdir", default="", help="default: runs/RECIPE")
    parser.add_argument("--eval_only", action="store_true", help="never train")
    parser.add_argument("--profile", action="store_true", help="write a JAX trace of training")
    parser.add_argument("--show_config", action="store_true", help="print the settings and stop")
    parser.add_argument("--only", type=int, metavar="N", help="one run of a sweep, counted from 1")
    options.add_imports(parser)


def execute(args: argparse.Namespace) -> None:
    from reid_jax import hosts

    with hosts.failing_together():
        _execute(args)


def _execute(args: argparse.Namespace) -> None:
    from reid_jax.experiments.loading import plan
    from reid_jax.runner import run

    source, _, recipe = args.config.partition(":")
    runs = plan(source, recipe, args.overrides + ["--config.train.profile"] * args.profile)
    if args.only is not None:
        if not 1 <= args.only <= len(runs):
            raise UserError(f"--only is {args.only}, and this config has {len(runs)} run(s).")
        runs = [runs[args.only - 1]]
    if args.show_config:
        configs = [dataclasses.asdict(each.config) for each in runs]
        print(json.dumps(configs if len(configs) > 1 else configs[0], indent=2))
    else:
        run(runs, os.path.splitext(os.path.basename(source))[0], args.workdir, args.eval_only)
