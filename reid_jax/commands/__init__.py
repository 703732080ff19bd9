"""The verbs of `reid-jax`. Each imports the library only when it runs, so that help is instant."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator

from reid_jax.commands import (
    adapt,
    compare,
    embed,
    export,
    extract,
    gallery,
    inspect,
    models,
    options,
    prepare,
    run,
    score,
    search,
    serve,
)
from reid_jax.errors import UserError

VERBS = (
    run,
    compare,
    models,
    inspect,
    score,
    prepare,
    extract,
    embed,
    gallery,
    adapt,
    search,
    serve,
    export,
)


def _report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    # After a checkpoint fails, each of its writes still in flight reports that Orbax has left.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a fault that the user can mend into one message, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names are any text, whatever the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.unraisablehook = _report_unraisable
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("reid-jax", description="Person re-identification in JAX.")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for verb in VERBS:
        name = verb.__name__.rpartition(".")[2]
        own = verbs.add_parser(
            name, help=verb.__doc__, description=verb.__doc__, allow_abbrev=False
        )
        verb.add_arguments(own)
        own.set_defaults(verb=verb)
    args, overrides = parser.parse_known_args(argv)
    verb = vars(args).pop("verb")
    if verb is run:
        args.overrides = overrides
    elif overrides:
        parser.error(f"unrecognised arguments: {' '.join(overrides)}")
    with exit_on_user_error():
        options.allow_imports(args)
        verb.execute(args)
