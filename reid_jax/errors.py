"""The error that a user can mend, and the checks that many modules share."""

import importlib
from collections.abc import Collection, Iterable
from types import ModuleType


class UserError(Exception):
    """A fault in the user's input. The message names the file, the cause and the mend."""


class NotFound(UserError):
    """What was asked for does not exist, or no longer does."""


def listed(items: Iterable[object], limit: int = 8) -> str:
    """Join items for a message, counting those past the limit."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def left_out_note(reason: str, items: Collection[object]) -> str:
    """Say how many were left out and why. `reason` describes them, as in "junk image(s)"."""
    return printable(f"Left out {len(items):,} {reason}: {listed(items, 3)}.")


def printable(text: str) -> str:
    """Show as escapes the bytes of a file name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_utf8(path: str) -> None:
    """Refuse a file name that no CSV, JSON file or database could hold."""
    if printable(path) != path:
        raise UserError(f"The name of {printable(path)} is not UTF-8. Rename it.")


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")


def check_range(section: str, settings: object, **ranges: tuple[float, float]) -> None:
    """Refuse any named attribute of `settings` outside its closed range."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if not low <= value <= high:
            bounds = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
            raise UserError(f"{section}.{name} is {value}; it must be {bounds}.")


def check_version(path: object, found: object, supported: int) -> None:
    try:
        version = float(str(found))
    except ValueError:
        raise UserError(f"{path} has the format_version {found}; it must be a number.") from None
    if version > supported:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {supported}. "
            "Upgrade reid-jax to open it."
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs the `{extra}` extra ({error}). In the reid-jax checkout, run: "
            f"pip install '.[{extra}]'"
        ) from error
