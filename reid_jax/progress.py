"""Notes and progress bars, on standard error so that tables can be piped."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It is slow to import, and a quick verb seldom needs it.
    from tqdm import tqdm

FIRST_GAP, LONGEST_GAP = 20, 600  # Seconds between a log's lines. The gap doubles.


@functools.cache
def _tqdm() -> type[tqdm]:
    from tqdm import tqdm

    # Its own lock starts a helper process, which warns of a leak when this one is terminated.
    tqdm.set_lock(threading.RLock())
    return tqdm


def note(message: str) -> None:
    _tqdm().write(message, file=sys.stderr)


note_once = functools.cache(note)  # For what is said of a file that several steps read.


class LoggedProgress:
    """What stands in for a bar in a log: a plain line now and then."""

    def __init__(self, title: str, total: int, initial: int) -> None:
        self.title, self.total, self.initial, self.n = title, total, initial, initial
        self.started = self.written = monotonic()
        self.gap, self.figures = FIRST_GAP, ""

    def set_postfix(self, figures: Mapping[str, float], refresh: bool = False) -> None:
        self.figures = "".join(f", {name} {value:.3g}" for name, value in figures.items())

    def update(self, count: int = 1) -> None:
        self.n, now = self.n + count, monotonic()
        ended = count > 0 and self.n == self.total and self.written > self.started
        if now - self.written < self.gap and not ended:
            return
        self.written, self.gap = now, min(2 * self.gap, LONGEST_GAP)
        elapsed = now - self.started
        line = f"{self.title}: {self.n:,} of {self.total:,} in {timedelta(seconds=round(elapsed))}"
        if self.initial < self.n < self.total:
            left = elapsed * (self.total - self.n) / (self.n - self.initial)
            line += f", {timedelta(seconds=round(left))} left"
        note(line + self.figures)


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, unit: str, initial: int = 0
) -> Iterator[tqdm | LoggedProgress]:
    """Give a terminal a bar with the time left, and a log plain lines. Quick jobs show nothing."""
    if not sys.stderr.isatty():
        yield LoggedProgress(title, total, initial)
        return
    timing = {"mininterval": 0.5, "delay": 0.5, "leave": None}  # Inner bars go.
    with _tqdm()(desc=title, total=total, unit=unit, initial=initial, **timing) as bar:
        yield bar
