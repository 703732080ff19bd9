"""The error that a user can mend, and the checks that many modules share."""

import importlib
from collections.abc import Collection, Iterable
from types import ModuleType


class UserError(Exception):
    """A fault in the user's input. The message names the file, the cause and the mend."""


def listed(items: Iterable[object], limit: int = 8) -> str:
    """Join items for a message, counting those past the limit."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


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


def check_version(path: object, found: int, supported: int) -> None:
    if found > supported:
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
