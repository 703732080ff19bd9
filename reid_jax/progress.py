"""Notes and progress bars, on standard error so that tables can be piped."""

import functools
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It is slow to import, and a quick verb seldom needs it.
    from tqdm import tqdm


def note(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


note_once = functools.cache(note)  # For what is said of a file that several steps read.


def progress_bar(title: str, total: int, unit: str, initial: int = 0) -> "tqdm":
    """Return a bar with the time left. Quick jobs show none, and log files get few updates."""
    from tqdm import tqdm

    interval = 0.5 if sys.stderr.isatty() else 20
    timing = {"mininterval": interval, "delay": interval, "leave": None}  # Inner bars go.
    return tqdm(desc=title, total=total, unit=unit, initial=initial, **timing)
