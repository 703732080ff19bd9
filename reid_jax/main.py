"""Runs one experiment: python -m reid_jax.main --config=configs/fsp.py[:recipe] [flags]"""

import argparse
import sys

from reid_jax.commands import exit_on_user_error, options, run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m reid_jax.main", allow_abbrev=False)
    parser.add_argument("--config", required=True, metavar="FILE[:recipe]")
    run.add_run_options(parser)
    args, overrides = parser.parse_known_args(argv)
    with exit_on_user_error():
        options.allow_imports(args)
        run.execute(argparse.Namespace(**vars(args), overrides=overrides))


if __name__ == "__main__":
    main(sys.argv[1:])
