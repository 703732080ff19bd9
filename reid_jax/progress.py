"""Notes and progress bars, on standard error so that tables can be piped."""

import sys

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(title: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """Return a bar with the time left. Quick jobs show none, and log files get few updates."""
    interval = 0.5 if sys.stderr.isatty() else 20
    return tqdm(
        desc=title, total=total, unit=unit, initial=initial, mininterval=interval, delay=interval
    )
